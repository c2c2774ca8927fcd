"""Turns checked options into the operands of one call, and picks its route."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash._api import low_precision, max_logit
from jaxflash._api.options import Options, Settings
from jaxflash._functions.program import MAX_ARRAYS, Program, Traced
from jaxflash._masks import patterns
from jaxflash._rules import gradients, inference, meshes, primitives, tangents
from jaxflash._rules.placement import Placement
from jaxflash._spec import fused, live, sequences
from jaxflash._spec.call import Call
from jaxflash._spec.dtypes import FP8, accumulator_dtype
from jaxflash._spec.operands import Operands, Sides
from jaxflash._spec.passes import FORWARD
from jaxflash._spec.spec import Spec
from jaxflash._values import with_rank


def call(
    arrays: list[jax.Array],
    queries: sequences.Axis,
    keys: sequences.Axis,
    options: Options,
    spec: Spec,
    *,
    is_ragged: bool = True,
    is_packed: bool = False,
) -> tuple[jax.Array, ...]:
    """Gives the output and the log-sum-exp, in one layout. `arrays` are q, k and v, batched.

    With `spec.returns_max_logit`, that follows, shaped (batch or sequences, heads).
    """
    describe = partial(_describe, spec=spec, is_ragged=is_ragged, is_packed=is_packed)
    operands, spec, removed = meshes.automatically(describe, arrays, queries, keys, options)
    placement = None
    if mesh := meshes.explicit_mesh((arrays, queries, keys, options)):
        placement = Placement.of(mesh, arrays, spec.layout)
        operands = placement.operands(operands, spec.layout)
    attend = partial(_attend, spec, options.settings)
    if spec.page_size or fused.types(operands[:3], spec)[1].dtype == FP8:
        attend = inference.without_derivatives(attend, spec, removed is not None)
    out, lse, *peaks = attend(meshes.vary_alike(operands))
    lse = lse if spec.layout.heads_first else lse.swapaxes(1, 2)
    if removed:
        restore = partial(low_precision.restore, spec=spec, dtype=arrays[0].dtype)
        out, lse = meshes.automatically(restore, out, lse, removed)
    largest = [meshes.automatically(max_logit.of, x, queries if is_packed else None) for x in peaks]
    if placement:
        out, lse = placement.result(out, spec.layout), placement.result(lse, spec.layout)
        largest = [placement.per_head(x) for x in largest]
    return out, lse, *largest


def wanted(spec: Spec, out: jax.Array, lse: jax.Array, *largest: jax.Array) -> Any:
    """What a public function returns."""
    others = [*([lse] if spec.returns_residual else []), *largest]
    return (out, *others) if others else out


def for_derivatives_of(arrays: Any, options: Options) -> Options:
    """Turns `forward_mode` on under `jax.jvp`. Within a `jit`, it is too late to see that."""
    if not tangents.is_in_forward_mode((arrays, options)):
        return options
    return options._replace(settings=replace(options.settings, forward_mode=True))


def assemble(
    arrays: list[jax.Array],
    queries: sequences.Axis,
    keys: sequences.Axis,
    options: Options,
    spec: Spec,
    *,
    is_ragged: bool,
    is_packed: bool = False,
) -> tuple[Operands, Spec]:
    """Adds to the `Spec` what follows from the mask and the functions."""
    query, key, value = arrays
    sizes = fused.sizes(arrays, spec)
    examples = queries.lengths.size if is_packed else sizes.batch
    if 0 in (examples, sizes.heads, sizes.query_length, sizes.key_length):
        options = options._replace(mask=None, bias=None, score_function=None)
    if sizes.key_length == 0:  # one key past the length lets the kernels write sinks' residuals
        widths = [(0, int(axis == 4 + spec.layout.length_axis)) for axis in range(4)]
        keys = keys._replace(rows=keys.rows.at[-1].set(1) if is_packed else 1)
        key, value, is_ragged = jnp.pad(key, widths), jnp.pad(value, widths), True

    offset = options.query_offset
    offset = keys.lengths - queries.lengths if offset is None else offset.reshape(-1)
    first_new = keys.lengths - queries.lengths if spec.page_size else None
    mask = patterns.split(options.mask, offset, first_new, (examples, sizes.heads))
    score_function, mask_functions, read = _join_functions(options.score_function, mask.functions)
    spec = replace(
        spec,
        pattern=mask.nodes,
        sequences=examples + 2 if is_packed else 1,
        is_banded=bool(mask.windows),
        is_ragged=is_ragged,
        score_function=score_function,
        mask_functions=mask_functions,
    )

    def place(side: jax.Array) -> jax.Array:
        if not is_packed:
            return side[:, None]
        return (side if len(side) == 1 else sequences.with_spare_sequences(side))[None]

    key_rows = keys.rows if spec.page_size else sizes.key_length
    sides = _score_sides(options, spec, query.dtype, examples, sizes.heads)
    sides = sides._replace(
        patterns=mask.operands,
        live_queries=live.queries(options.mask),
        live_keys=live.keys(options.mask, offset, queries, keys, key_rows),
        arrays=read,
        example_numbers=_numbers(spec, "batch", (examples, 1, 1, 1)),
        head_numbers=_numbers(spec, "head", (1, sizes.heads, 1, 1)),
    )
    sides = jax.tree.map(place, sides)
    table = sequences.table(queries, keys, offset, mask.windows, is_packed)[:, None, None]
    sides = sides._replace(sequences=table[None] if is_packed else table[:, None])
    return Operands(query, key, value, sides), spec


def readable_bias(bias: jax.Array, wide: Any) -> jax.Array:
    """The kernels read one of 16-bit floats in place. Any other gets the accumulator's dtype."""
    is_read_as_it_is = bias.dtype in (jnp.float16, jnp.bfloat16) and wide == jnp.float32
    return bias if is_read_as_it_is else bias.astype(wide)


def _describe(
    arrays: list[jax.Array],
    queries: sequences.Axis,
    keys: sequences.Axis,
    options: Options,
    **others: Any,
) -> tuple[Operands, Spec, low_precision.Removed | None]:
    operands, spec = assemble(arrays, queries, keys, options, **others)
    if not options.settings.low_precision:
        return operands, spec, None
    return low_precision.quantize(operands, spec, options.mask if spec.pattern else None)


def _attend(spec: Spec, settings: Settings, operands: Operands) -> tuple[jax.Array, ...]:
    if settings.is_plain_jax:
        results = primitives.run_inline(FORWARD, Call(spec, operands))
        return gradients.with_log_sum_exp(gradients.name_results(results))
    if settings.forward_mode:
        return tangents.attend(spec, operands)
    return gradients.attend(gradients.Direct(spec), operands)


def _score_sides(options: Options, spec: Spec, dtype: Any, examples: int, heads: int) -> Sides:
    wide = accumulator_dtype(dtype)

    def per_head(x: jax.Array | None) -> Any:
        return None if x is None else x.astype(wide).reshape(1, x.size, 1, 1)

    bias, sinks, seeds = options.bias, options.sinks, None
    if sinks is not None:  # (heads,), or (examples, heads or 1)
        sinks = with_rank(sinks.astype(wide), 2)[..., None, None]
    if bias is not None:
        bias = with_rank(readable_bias(bias, wide), 4)
    if spec.dropout_rate:
        shape = (1, 1) if options.settings.dropout_broadcast else (examples, heads)
        seeds = jax.random.bits(options.dropout_rng, shape, jnp.uint32)[..., None, None]
    scale = per_head(options.scale)
    *factors, value_scale = (per_head(_for_query_heads(x, heads)) for x in options.head_scales)
    for factor in factors:
        scale = scale if factor is None else factor * scale
    return Sides(
        scale=scale,
        sequences=None,
        bias=bias,
        slopes=per_head(options.slopes),
        sinks=sinks,
        seeds=seeds,
        page_table=None if options.page_table is None else options.page_table[:, None, None],
        kv_lengths=None if options.kv_lengths is None else options.kv_lengths.reshape(-1, 1, 1, 1),
        value_scale=value_scale,
        lists=None if options.lists is None else options.lists.swapaxes(1, 2),
    )


def _join_functions(
    score: Traced | None, masks: list[Traced]
) -> tuple[Program | None, tuple[Program, ...], tuple[jax.Array, ...]]:
    """The programs, renumbered to read one list of arrays, and that list."""
    arrays, programs = list(score.arrays) if score else [], []
    for mask in masks:
        programs.append(mask.program.after_arrays(len(arrays)))
        arrays += jax.lax.stop_gradient(mask.arrays)
    if len(arrays) > MAX_ARRAYS:
        raise ValueError(
            f"`score_mod` and the functions in `mask` read {len(arrays)} arrays, but one call "
            f"takes at most {MAX_ARRAYS}. Stack some into one, and index that in one step, as in "
            "`x[0, i]`."
        )
    return score.program if score else None, tuple(programs), tuple(with_rank(x, 4) for x in arrays)


def _numbers(spec: Spec, argument: str, shape: tuple[int, ...]) -> jax.Array | None:
    """A shard cannot ask where it is, so its examples and heads carry their numbers."""
    if not any(program.uses(argument) for program in spec.functions):
        return None
    return jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)


def _for_query_heads(scales: jax.Array | None, heads: int) -> jax.Array | None:
    if scales is None or scales.size in (1, heads):
        return scales
    return jnp.repeat(scales.ravel(), heads // scales.size)
