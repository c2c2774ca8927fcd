"""Which back end runs a pass on each platform."""

import functools
import logging
import warnings

import jax

from jaxflash._backends import cpu
from jaxflash._backends.cuda import backend as cuda
from jaxflash._backends.cuda import device
from jaxflash._backends.protocol import Backend
from jaxflash._backends.tiled import backend as tiled
from jaxflash._spec.call import Call
from jaxflash._spec.passes import Pass

PLAIN_JAX = tiled.BACKEND
_logger = logging.getLogger("jaxflash")

# From the fastest. The CPU's kernels are compiled in advance, so they cannot run a user's function.
BY_PLATFORM = {"cpu": (cpu.BACKEND, PLAIN_JAX), "cuda": (cuda.BACKEND,)}


def _lacks_kernels(platform: str, call: Call) -> str | None:
    """What there are none for, whatever the pass."""
    if platform not in BY_PLATFORM:
        return f"the platform {platform}"
    if platform == "cuda" and device.is_too_old(capability := device.capability()):
        return f"sm_{capability}, which is older than Ampere"
    if any(map(jax.export.is_symbolic_dim, call.sizes.batch_shape)):  # which vmap may add
        return "a symbolic batch size"
    return None


def has_kernel(platform: str, pass_: Pass, call: Call) -> bool:
    return not _lacks_kernels(platform, call) and BY_PLATFORM[platform][0].takes(pass_, call)


def choose(platform: str, pass_: Pass, call: Call) -> Backend:
    """The first that takes the call, or else the last, which will say why it does not."""
    if lacking := _lacks_kernels(platform, call):
        return _fall_back(lacking)
    backends = BY_PLATFORM[platform]
    if pass_.tangent_of and not backends[0].takes(pass_, call):  # slower is better than none
        log_plain_derivative(f"the {pass_.name} pass", _why_not(backends[0], pass_, call))
        return PLAIN_JAX
    return next((x for x in backends if x.takes(pass_, call)), backends[-1])


def log_plain_derivative(what: str, reason: str) -> None:
    _logger.info("Running %s in plain JAX, since %s.", what.replace("_", " "), reason)


def _why_not(backend: Backend, pass_: Pass, call: Call) -> str:
    if pass_ not in backend.passes:
        return "it has no kernel"
    if lacking := call.needs - backend.passes[pass_].supports:
        return f"{backend.name} for it lack {', '.join(sorted(lacking))}"
    return f"{backend.name} for it do not suit this device, head size or bias"


@functools.cache  # so that it warns once
def _fall_back(lacking: str) -> Backend:
    warnings.warn(
        f"jaxflash has no kernels for {lacking}, so attention runs in plain JAX there, which "
        'is slower. To silence this warning, pass `implementation="xla"`, or filter it.',
        stacklevel=1,
    )
    return PLAIN_JAX
