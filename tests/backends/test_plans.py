"""Plans keep within their card's limits, cover every channel once, and split keys when asked."""

import functools
import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from calls import calls_of, equations, training_calls

import jaxflash
from jaxflash._backends.cuda import device, registry
from jaxflash._backends.cuda.backend import BACKEND
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._spec.passes import BACKWARD, FORWARD

# From the CUDA programming guide's table of compute capabilities.
KIBIBYTES_FOR_A_BLOCK = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_100": 227, "sm_120": 99}

CHANNELS = 16, 64, 80, 128, 192, 256, 272, 512, 576, 1024
EVERY_OPTION = dict(
    bias=np.zeros((1000, 1000), np.float32),
    segment_ids=np.zeros(1000, np.int32),
    logits_soft_cap=30.0,
    dropout_rate=0.1,
    dropout_rng=np.zeros(2, np.uint32),
)


def attention(**options):
    return functools.partial(jaxflash.dot_product_attention, **options)


def plan(pass_name, request):
    return registry.choose(pass_name, request).plan(request)


def resized(request, spec=None, **sizes):
    call = replace(request.call, spec=replace(request.spec, **spec or {}))
    return replace(request, call=call, sizes=request.sizes._replace(**sizes))


def requests():
    """Pairs, of a forward and a backward."""
    formats = (jnp.bfloat16, None), (jnp.float32, None), (jnp.float32, "highest")
    for (dtype, precision), options in itertools.product(formats, ({}, EVERY_OPTION)):
        calls = training_calls(attention(precision=precision, **options), dtype=dtype)
        pair = [Request.of(call, 1, device.card()) for call in calls]
        for head_dim, value_dim, is_fixed in itertools.product(CHANNELS, CHANNELS, (False, True)):
            sizes = dict(head_dim=head_dim, value_dim=value_dim)
            yield [resized(x, dict(reproducible=is_fixed), **sizes) for x in pair]


def channels_of(launches):
    return [x.config.kFirstChannel + i for x in launches for i in range(x.config.kChannels)]


@pytest.mark.parametrize("architecture", KIBIBYTES_FOR_A_BLOCK)
def test_portable_plans_fit(monkeypatch, architecture):
    """Each kernel asserts, as it compiles, that it needs no more than its plan says."""
    monkeypatch.setenv("JAXFLASH_ARCH", architecture)
    for of_forward, request in requests():
        forward, backward = plan("forward", of_forward), plan("backward", request)
        for_dq, for_bias = plan("query_gradient", request), plan("bias_gradient", request)
        for tiling in (*forward.launches, backward.tiling, *for_dq, for_bias):
            assert tiling.shared_bytes <= 1024 * KIBIBYTES_FOR_A_BLOCK[architecture], request
            assert tiling.threads * 255 <= 2**16, "a block's registers must fit a multiprocessor"
        assert channels_of(forward.launches) == list(range(request.sizes.value_dim))
        assert channels_of(for_dq) == list(range(request.sizes.head_dim))
        assert not (backward.sums_dq and request.spec.reproducible)


@pytest.fixture(params=["sm90", "sm80"])
def family(request, monkeypatch):
    """Its kernels, on an H100."""
    monkeypatch.setenv("JAXFLASH_ARCH", "sm_90")
    monkeypatch.setenv("JAXFLASH_PORTABLE", "sm_90" if request.param == "sm80" else "")
    return request.param


def forward_plan(batch, queries, keys, **spec):
    call, _ = training_calls(attention(), batch, (queries, keys), (32, 8), (128, 128))
    request = Request.of(call, 1, device.card())
    return plan("forward", resized(request, dict(is_ragged=True, keeps_remainder=False, **spec)))


def backward_request(*sizes, **spec):
    return resized(Request.of(training_calls(attention(), *sizes)[1], 1, device.card()), spec)


def test_few_queries_pack_their_group_and_split_their_keys(family):
    decoding, prefill = (forward_plan(2, queries, 8192) for queries in (1, 8192))
    assert decoding.launches[0].template.name == f"{family}/forward"
    assert decoding.launches[0].packed_heads == 4 and decoding.splits.most_parts > 1
    assert prefill.launches[0].packed_heads == 1 and prefill.splits is None
    assert forward_plan(2, 1, 8192, num_splits=1).splits is None
    assert forward_plan(2, 8192, 8192, num_splits=3).splits.most_parts == 3


def test_many_brief_rows_stay_whole(family):
    assert forward_plan(64, 1, 1024).splits is None
    assert forward_plan(2, 1, 1024).splits and forward_plan(64, 1, 4096).splits


@pytest.mark.parametrize("architecture", ["sm_90", *KIBIBYTES_FOR_A_BLOCK])
def test_short_sequences_have_kernels_of_their_own_on_every_card(monkeypatch, architecture):
    monkeypatch.setenv("JAXFLASH_ARCH", architecture)
    for length, size in (8, 16), (49, 32), (64, 64), (20, 256):
        calls = training_calls(attention(), 1000, (length, length), (4, 2), (size, size))
        for name, call in zip(("forward", "backward"), calls, strict=True):
            kernel = registry.choose(name, Request.of(call, 1, device.card()))
            assert kernel.name == f"sm80/short_{name}"


def test_the_scratch_of_wide_heads_is_linear_in_length(hopper):
    def scratch(length):
        calls = training_calls(attention(), 1, (length, length), (8, 1), (512, 512))
        requests = (Request.of(call, 1, device.card()) for call in calls)
        plans = map(plan, ("forward", "backward"), requests)
        return np.array([x.heads * x.slots * x.key_tiles * x.tile_bytes for x in plans])

    assert (scratch(2**15) < 0.52 * 2**30).all()
    assert (scratch(2**20) <= 16 * scratch(2**16)).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_a_latent_tile_holds_whole_products_at_any_width(hopper, dtype):
    pages = jax.eval_shape(lambda: jaxflash.empty_pages((8, 64, 1, 576), dtype))
    call = calls_of(
        lambda q, pages: jaxflash.paged_attention(q, pages, None, [[0]], [9], value_dim=512),
        *(jax.ShapeDtypeStruct((1, 1, 16, 576), "bfloat16"), pages),
    )[FORWARD]
    for head_dim, value_dim in itertools.product(range(512, 1025, 16), (128, 512)):
        sizes = dict(head_dim=head_dim, value_dim=value_dim)
        request = resized(Request.of(call, 1, device.card()), dict(value_dim=value_dim), **sizes)
        assert all(x.tile_kv % 16 == 0 for x in plan("forward", request).launches)


def test_a_reproducible_paged_plan_ignores_the_batch(family):
    calls = (1, 1, 8192, 1), (300, 1, 65536, 1), (4, 2000, 8192, 1), (1, 4096, 16384, 66)
    plans = {
        forward_plan(*sizes, sequences=sequences, page_size=16, reproducible=True)
        for *sizes, sequences in calls
    }
    assert len(plans) == 1


def test_few_long_items_divide_their_queries(family):
    def splits(batch, queries):
        request = backward_request(batch, (queries, 100), (2, 2), (128, 128))
        return plan("backward", request).splits.query_splits

    assert splits(1, 8192) > 16
    assert splits(1, 128) == splits(1000, 8192) == 1


@pytest.mark.parametrize(("devices", "key_heads"), [(1, 1), (2, 1), (2, 2)])
def test_xla_takes_float32_sums_of_keys_only_to_add_over_devices(
    family, no_compiler, devices, key_heads
):
    _, call = training_calls(attention(), 1, heads=(8, key_heads))
    jaxpr = jax.make_jaxpr(lambda x: BACKEND.run(BACKWARD, x, devices))(call).jaxpr
    summed = [x.invars[0].aval for x in equations(jaxpr) if x.primitive.name == "reduce_sum"]
    of_keys = [x.dtype for x in summed if x.shape[-3:] == (1000, 1, 64)]
    assert of_keys == ([np.float32] * 2 if devices > key_heads else [])


@pytest.mark.parametrize("is_partial", [False, True])
def test_a_block_of_a_longer_row_takes_delta_from_the_output(family, is_partial):
    request = backward_request(2, (500, 77), (2, 2), has_partial_rows=is_partial)
    assert plan("backward", request).reads_output == (is_partial or family == "sm80")
