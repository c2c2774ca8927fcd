"""From a primitive to a back end's call, which sees one batch axis and no empty one.

A back end is a module with two functions:

  forward(operands, variant) -> out, stats
  backward(operands, outcome, variant, wanted) -> Gradients
"""

import math
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from jaxflash import _cpu
from jaxflash._cuda import calls as _cuda
from jaxflash._operands import Operands
from jaxflash._variant import Partition, Variant

BACK_ENDS: dict[str, ModuleType] = {"cpu": _cpu, "cuda": _cuda}


def spread_side(side: jax.Array, examples: tuple[int, ...]) -> jax.Array:
    """Runs of examples can share an entry, so only broadcast axes before a full one are copied."""
    spanned = max((axis + 1 for axis, size in enumerate(side.shape[:-3]) if size > 1), default=0)
    return jnp.broadcast_to(side, examples[:spanned] + side.shape[spanned:])


def _flatten_side(side: jax.Array, examples: tuple[int, ...]) -> jax.Array:
    side = spread_side(side, examples)
    return side.reshape(math.prod(side.shape[:-4]), *side.shape[-4:])


def _lower(function: Any, ctx: Any, *values: Any, tree: Any, variant: Variant, **rest: Any) -> Any:
    def lowered(*leaves: jax.Array) -> list[jax.Array]:
        (*arrays, sides), *outcome = tree.unflatten(leaves)
        if arrays[0].size == 0:  # keys never are empty
            return [jnp.zeros(x.shape, x.dtype) for x in ctx.avals_out]
        batch_shape = arrays[0].shape[:-3]
        arrays, outcome = jax.tree.map(
            lambda x: x.reshape(-1, *x.shape[len(batch_shape) :]), (arrays, outcome)
        )
        sides = jax.tree.map(lambda x: _flatten_side(x, (*batch_shape, variant.sequences)), sides)
        if "wanted" in rest and rest["wanted"].bias:
            rest["wanted"] = rest["wanted"]._replace(bias_axes=int(len(sides.bias) > 1))
        results = function(Operands._make([*arrays, sides]), *outcome, variant, Partition(), **rest)
        pairs = zip(jax.tree.leaves(results), ctx.avals_out, strict=True)
        return [x.reshape(like.shape) for x, like in pairs]

    return mlir.lower_fun(lowered, multiple_results=True)(ctx, *values)


def lower_forward(back_end: ModuleType, ctx: Any, *values: Any, **params: Any) -> Any:
    return _lower(back_end.forward, ctx, *values, **params)


def lower_backward(back_end: ModuleType, ctx: Any, *values: Any, **params: Any) -> Any:
    return _lower(back_end.backward, ctx, *values, **params)


def refuse_platform(ctx: Any, *values: Any, **params: Any) -> Any:
    raise NotImplementedError(
        f"jaxflash has no kernels for the platform {', '.join(ctx.module_context.platforms)}. "
        'Run on a CPU or an NVIDIA Hopper GPU, or pass `implementation="xla"`.'
    )
