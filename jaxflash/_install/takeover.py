"""Decides whether jaxflash or the original function runs a call, and logs which."""

import functools
import inspect
import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash._adapters import shared
from jaxflash._backends.cuda import backend, device
from jaxflash._rules import meshes

logger = logging.getLogger("jaxflash.install")

# These say how the kernels work, so the original function means the same without them.
KERNEL_OPTIONS = {
    "forward_mode",
    "implementation",
    "num_splits",
    "precision",
    "reproducible",
    "spare_multiprocessors",
}

_TUNED = 90  # the newest compute capability that has kernels of its own


class Takeover:
    """One call to a replaced function. Until it is committed, a refusal runs the original."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = dict(options)
        self.changes_results = not KERNEL_OPTIONS.issuperset(options)
        # The original would ignore such options, so then there is no way back.
        self.is_committed = self.changes_results

    def attend(self, query: Any, key: Any, value: Any, **given: Any) -> Any:
        options = self.fit(query, key, value, on_scores=(given.get("bias"), given.get("mask")))
        return shared.attend(query, key, value, **shared.join(given, options))

    def fit(self, *operands: Any, on_scores: Any) -> dict[str, Any]:
        """The installed options, for a call that our kernels take or that must run anyway."""
        if self.options.get("implementation") == "xla":
            return self.options
        if not (reason := _why_not(operands, on_scores)):
            return self.options
        if not self.is_committed:
            raise NotImplementedError(reason)
        logger.warning("An attention call runs in plain JAX: %s.", reason)
        return self.options | {"implementation": "xla"}

    def leave_to_cudnn(self) -> None:
        """For a call that would otherwise run cuDNN."""
        if not self.is_committed and _is_for_gpu() and (device.capability() or 0) > _TUNED:
            raise NotImplementedError("it may use cuDNN, and the card is newer than Hopper")


def dispatch(
    name: str,
    take: Callable[..., Any],
    options: Mapping[str, Any],
    original: Callable[..., Any],
    *arguments: Any,
    **keywords: Any,
) -> Any:
    """`take` is given a `Takeover`, and those of the original's arguments that it names."""
    takeover, signature = Takeover(options), _signature(original)
    try:
        given = signature.bind(*arguments, **keywords)
        given.apply_defaults()
        known = _signature(take).parameters
        for unknown in given.arguments.keys() - known:
            if given.arguments.pop(unknown) is not signature.parameters[unknown].default:
                raise NotImplementedError(f"jaxflash cannot fuse {name}'s `{unknown}`")
        result = take(takeover, **given.arguments)
    except (NotImplementedError, TypeError, ValueError) as error:
        if takeover.is_committed:
            error.add_note(f"`jaxflash.install` took this call to {name}.")
            raise
        logger.info("Left a call to %s: %s", name, error)
    else:
        logger.info("Took a call to %s, giving %s", name, jax.typeof(jax.tree.leaves(result)[0]))
        return result
    return original(*arguments, **keywords)


_signature = functools.lru_cache(32)(inspect.signature)


def _platform() -> str:
    """Tracing cannot know where a program will run, so this is where it runs by default."""
    chosen = jax.default_device.value
    return getattr(chosen, "platform", chosen) or jax.default_backend()


def _is_for_gpu() -> bool:
    return _platform() == "gpu" or bool(os.environ.get("JAXFLASH_ARCH"))


def _is_sharded(arrays: Any, axes: slice) -> bool:
    explicit = (x for x in jax.tree.leaves(arrays) if meshes.explicit_mesh(x))
    return any(any(tuple(jax.typeof(x).sharding.spec)[axes]) for x in explicit)


def _why_not(operands: tuple[Any, ...], on_scores: Any) -> str | None:
    if any(jax.export.is_symbolic_dim(size) for x in operands for size in x.shape):
        return "its shapes are symbolic"
    if _is_sharded(operands, slice(-3, None, 2)) or _is_sharded(on_scores, slice(-2, None)):
        return "its sequence or its channels are sharded, and the kernels would gather them"
    if not _is_for_gpu():
        return None if _platform() == "cpu" else f"there are no kernels for a {_platform()}"
    if (device.capability() or 0) < device.OLDEST:
        return "there are kernels only for NVIDIA's GPUs from Ampere on"
    if jnp.result_type(*operands) == jnp.float64:
        return "the GPU kernels take no float64"
    if (size := max(x.shape[-1] for x in operands)) > backend.MAX_HEAD_DIM:
        return f"its head size is {size}, and the GPU kernels take at most {backend.MAX_HEAD_DIM}"
    return None
