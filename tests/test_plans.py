"""Every portable plan keeps within its card's limits, and covers every channel once."""

import itertools

import pytest

from jaxflash._cuda import device
from jaxflash._plan import portable
from jaxflash._plan.request import Bias, Features, Request
from jaxflash._variant import Partition, Sizes, Variant

# From the CUDA programming guide's table of compute capabilities.
KIBIBYTES_FOR_A_BLOCK = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_100": 227, "sm_120": 99}

CHANNELS = 16, 64, 80, 128, 192, 256, 272, 512, 576
EVERY_OPTION = dict(bias=Bias.MATRIX, has_pattern=True, has_cap=True, has_dropout=True)


def requests():
    choices = CHANNELS, CHANNELS, (1, 2, 3), ({}, EVERY_OPTION), (False, True)
    for head_dim, value_dim, terms, options, reproducible in itertools.product(*choices):
        sizes = Sizes((2,), 8, 2, 1000, 1000, head_dim, value_dim)
        features = Features(terms=terms, **options)
        yield Request(
            sizes, Variant(reproducible=reproducible), features, Partition(), device.card()
        )


def channels_of(launches):
    return [x.first_channel + i for x in launches for i in range(x.channels)]


@pytest.mark.parametrize("architecture", KIBIBYTES_FOR_A_BLOCK)
def test_portable_plans_fit(monkeypatch, architecture):
    """Each kernel asserts, as it compiles, that it needs no more than its plan says."""
    monkeypatch.setenv("JAXFLASH_ARCH", architecture)
    for request in requests():
        forward, backward = portable.forward(request), portable.backward(request)
        tilings = *forward.launches, backward.key_launch, *backward.query_launches
        for tiling in (*tilings, portable.bias_gradient(request)):
            assert tiling.shared_bytes <= 1024 * KIBIBYTES_FOR_A_BLOCK[architecture], request
            assert tiling.threads * 255 <= 2**16, "a block's registers must fit a multiprocessor"
        assert channels_of(forward.launches) == list(range(request.sizes.value_dim))
        if backward.sums_dq:
            assert not (backward.query_launches or request.variant.reproducible)
        else:
            assert channels_of(backward.query_launches) == list(range(request.sizes.head_dim))
