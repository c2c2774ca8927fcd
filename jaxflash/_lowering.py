"""From a primitive to a back end's call, which sees one batch axis and no empty one."""

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from jaxflash import _cpu
from jaxflash._cuda import calls as _cuda
from jaxflash._variant import Sizes, Variant

BACK_ENDS: dict[str, ModuleType] = {"cpu": _cpu, "cuda": _cuda}
PER_EXAMPLE = (3, 4)  # scale and query_offset, whose batch axes may have size 1


def _with_one_batch_axis(
    call: Callable[..., list[jax.Array]],
    operands: Sequence[jax.Array],
    results: Sequence[Any],
    **options: Any,
) -> list[jax.Array]:
    batch_shape = operands[0].shape[:-3]

    def flat_shape(x: Any) -> tuple[int, ...]:
        return (math.prod(batch_shape), *x.shape[len(batch_shape) :])

    def flatten(index: int, x: jax.Array) -> jax.Array:
        if index not in PER_EXAMPLE:
            return x.reshape(flat_shape(x))
        return (x if x.size == 1 else jnp.broadcast_to(x, batch_shape)).reshape(-1)

    flat_results = call(
        [flatten(index, x) for index, x in enumerate(operands)],
        [jax.ShapeDtypeStruct(flat_shape(x), x.dtype) for x in results],
        **options,
    )
    return [x.reshape(like.shape) for x, like in zip(flat_results, results, strict=True)]


def _has_no_scores(variant: Variant, operands: Sequence[jax.Array]) -> bool:
    sizes = Sizes.of(variant, *operands[:3])
    return 0 in (sizes.batch, sizes.heads, sizes.query_length, sizes.key_length)


def lower_forward(back_end: ModuleType, ctx: Any, *values: Any, variant: Variant) -> Any:
    def forward(*operands: jax.Array) -> list[jax.Array]:
        if _has_no_scores(variant, operands):
            out, stats = ctx.avals_out
            no_keys = jnp.array([jnp.finfo(stats.dtype).min, -jnp.inf], stats.dtype)
            return [jnp.zeros(out.shape, out.dtype), jnp.broadcast_to(no_keys, stats.shape)]
        return _with_one_batch_axis(back_end.forward, operands, ctx.avals_out, variant=variant)

    return mlir.lower_fun(forward, multiple_results=True)(ctx, *values)


def lower_backward(
    back_end: ModuleType, ctx: Any, *values: Any, variant: Variant, raw_dq: bool
) -> Any:
    def backward(*operands: jax.Array) -> list[jax.Array]:
        if _has_no_scores(variant, operands):
            return [jnp.zeros(x.shape, x.dtype) for x in ctx.avals_out]
        return _with_one_batch_axis(
            back_end.backward, operands, ctx.avals_out, variant=variant, raw_dq=raw_dq
        )

    return mlir.lower_fun(backward, multiple_results=True)(ctx, *values)


def refuse_platform(ctx: Any, *values: Any, **params: Any) -> Any:
    raise NotImplementedError(
        f"jaxflash has no kernels for the platform {', '.join(ctx.module_context.platforms)}. "
        "Run on a CPU or an NVIDIA Hopper GPU, or use `jax.nn.dot_product_attention` there."
    )
