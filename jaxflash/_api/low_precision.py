"""Inference in FP8 from wider operands, for calls with one sequence to an example.

Rounding errs in proportion to each element, so the keys and values first lose their means. The
softmax ignores the keys' mean, and the values' comes out whole. Two changes then keep the
products of queries and keys: each channel is made as large in both, and a rotation spreads an
outlier over all channels.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash._api import quantizing
from jaxflash._masks import Dense, Mask, reach
from jaxflash._rules import inference
from jaxflash._spec import live
from jaxflash._spec.dtypes import FP8
from jaxflash._spec.operands import Operands
from jaxflash._spec.sequences import Sequence
from jaxflash._spec.spec import SCORE_STEP, Spec
from jaxflash._values import describe, with_rank

_SAMPLE = 1024  # tokens, roughly
_MOST_GAIN = 2.0**127  # which only a channel that stays under 1e-35 asks for
# On the norms of rounded vectors. Their products fit float16, even if all elements round up.
_QUERY_NORM, _KEY_NORM = 448, 120


class Removed(NamedTuple):
    """What the kernel's results lack. Each broadcasts to (batch, length, heads, value dim)."""

    score_shift: jax.Array  # of all of a row's scores
    value_mean: jax.Array
    value_scale: jax.Array
    sinks: jax.Array | None


def check(key_name: str, key: Any, spec: Spec, given: dict[str, Any]) -> None:
    if str(jax.dtypes.canonicalize_dtype(key.dtype)) not in ("bfloat16", "float16", "float32"):
        raise TypeError(
            f"`{key_name}` has dtype {key.dtype}, but `low_precision` is True, which rounds "
            "operands of 16 or 32 bits itself. Pass those, or leave `low_precision` out."
        )
    conflicts = dict(
        logits_soft_cap=spec.soft_cap,
        score_mod=given["score_mod"] is not None,
        dropout_rate=spec.dropout_rate,
        return_max_logit=spec.returns_max_logit,
        precision=spec.highest_precision and given["precision"] is not None,
    )
    for name, is_on in conflicts.items():
        if is_on:
            raise ValueError(
                f"`{name}` is {describe(given[name])}, but `low_precision` is True, which centres "
                "and rounds the operands, and so would change its effect. Leave one of them out."
            )


def quantize(operands: Operands, spec: Spec, mask: Mask | None) -> tuple[Operands, Spec, Removed]:
    """The scales differ by example and head, and those of the values by channel too."""
    sides = operands.sides
    query, key, value = (_length_first(x, spec).astype(jnp.float32) for x in operands[:3])
    sequence = Sequence.of(sides.sequences[:, 0, 0, 0])
    is_query = is_key = None
    if spec.is_ragged or spec.is_banded or spec.pattern:
        is_query = live.tokens(sides.live_queries, sequence.query_length, query.shape[1])
        is_key = live.tokens(sides.live_keys, sequence.key_length, key.shape[1])
        is_query, is_key = is_query & _is_shown(mask, across=3), is_key & _is_shown(mask, across=2)

    def for_queries(x: jax.Array) -> jax.Array:
        return jnp.repeat(x, query.shape[2] // x.shape[2], 2)

    key_mean, value_mean = _rough_mean(key, is_key), _rough_mean(value, is_key)
    key, value = _only(key - key_mean, is_key), _only(value - value_mean, is_key)
    query, scale = _only(query, is_query), _length_first_side(sides.scale)
    score_shift = scale * (query * for_queries(key_mean)).sum(-1, keepdims=True)
    query_spread, key_spread = _largest(query), _largest(key)
    query_factor, key_factor = _balance(
        _size(query, is_query, query_spread), _size(key, is_key, key_spread)
    )
    query_gains, query_scale = _fitted(query_spread, for_queries(query_factor), _QUERY_NORM)
    key_gains, key_scale = _fitted(key_spread, key_factor, _KEY_NORM)
    steps = scale * query_scale * for_queries(key_scale) / SCORE_STEP
    whole_steps = jnp.maximum(jnp.ceil(abs(steps)), 1)
    query, key = _rotated(query, query_gains * (steps / whole_steps)), _rotated(key, key_gains)
    value_scale = quantizing.fitting_scale(_largest(value))
    value *= 1 / value_scale
    value_mean += _mean(_rounding_error(value), is_key) * value_scale
    scale = (whole_steps * SCORE_STEP).swapaxes(1, 2)[:, None]

    sinks, spec = None, replace(spec, highest_precision=False, low_precision=True)
    if sides.sinks is not None:  # their share comes from the residual, which must then be accurate
        has_sink = live.tokens(None, sequence.query_length, query.shape[1])[..., None, None]
        sinks = jnp.where(has_sink, _length_first_side(sides.sinks), -np.inf)
        sinks = inference.without_derivatives(lambda x: x, spec, is_rounded=True)(sinks)
        spec = replace(spec, returns_residual=True)
    arrays = (_length_first(x, spec) for x in (query, key, value.astype(FP8)))
    removed = Removed(score_shift, for_queries(value_mean), for_queries(value_scale), sinks)
    return Operands._make([*arrays, sides._replace(scale=scale, sinks=None)]), spec, removed


def restore(
    out: jax.Array, lse: jax.Array, removed: Removed, spec: Spec, dtype: Any
) -> tuple[jax.Array, jax.Array]:
    """Both are in the call's layout."""
    out, lse = _length_first(out, spec), _length_first(lse[..., None], spec)
    is_empty = lse == -np.inf
    out = out.astype(jnp.float32) * removed.value_scale + removed.value_mean
    lse = jnp.where(is_empty, lse, lse + removed.score_shift)
    if removed.sinks is not None:
        out, lse = out * jax.nn.sigmoid(lse - removed.sinks), jnp.logaddexp(lse, removed.sinks)
    largest = float(jnp.finfo(dtype).max)  # which rounding may have passed
    out = jnp.where(is_empty, 0, out).clip(-largest, largest).astype(dtype)
    return _length_first(out, spec), _length_first(lse, spec)[..., 0]


def _length_first(x: jax.Array, spec: Spec) -> jax.Array:
    """Or back."""
    return x.swapaxes(1, 2) if spec.layout.heads_first else x


def _length_first_side(x: jax.Array) -> jax.Array:
    return x[:, 0].swapaxes(1, 2)


def _is_shown(mask: Mask | None, across: int) -> Any:
    """(examples or 1, tokens or 1): whether the mask's arrays show a token any score."""

    def of_part(part: Any) -> Any:
        return with_rank(part.values, 4).any((1, across)) if isinstance(part, Dense) else True

    return reach.by_parts(mask, of_part)


def _used(x: jax.Array, is_live: jax.Array) -> jax.Array:
    """A token that examples share is used if it is live in any."""
    return (is_live.any(0, keepdims=True) if len(x) == 1 else is_live)[..., None, None]


def _only(x: jax.Array, is_live: jax.Array | None) -> jax.Array:
    return x if is_live is None else jnp.where(_used(x, is_live), x, 0)


def _finite(x: jax.Array) -> jax.Array:
    """The rest stays out of the statistics, and so spoils only the queries that see it."""
    return jnp.where(jnp.isfinite(x), x, 0)


def _mean(x: jax.Array, is_live: jax.Array | None) -> jax.Array:
    if is_live is None:
        return (_finite(x) * (1 / max(x.shape[1], 1))).sum(1, keepdims=True)
    tokens = _used(x, is_live).sum(1, keepdims=True, dtype=jnp.float32)
    return (_finite(_only(x, is_live)) * (1 / jnp.maximum(tokens, 1))).sum(1, keepdims=True)


def _rough_mean(x: jax.Array, is_live: jax.Array | None) -> jax.Array:
    """Of a sample, where all tokens are live."""
    step = x.shape[1] // _SAMPLE | 1 if is_live is None else 1
    return _mean(x[:, step // 2 :: step], is_live)  # the first token is often a sink


def _largest(x: jax.Array) -> jax.Array:
    return abs(_finite(x)).max(1, keepdims=True, initial=0)


def _size(x: jax.Array, is_live: jax.Array | None, largest: jax.Array) -> jax.Array:
    """A channel's mean magnitude, which is at least the share of its largest."""
    return jnp.maximum(_rough_mean(abs(x), is_live), largest * (1 / max(x.shape[1], 1)))


def _balance(query_size: jax.Array, key_size: jax.Array) -> list[jax.Array]:
    """A factor for each, by the keys' example, head and channel, that gives both the same size.

    A channel that is 0 in one adds to no score. Both lose it, or it would be rotated into the rest.
    """
    examples, _, heads, channels = key_size.shape
    grouped = query_size.reshape(len(query_size), heads, query_size.shape[2] // heads, channels)
    query_size = grouped.max((0, 2) if examples == 1 else 2, keepdims=True, initial=0)
    roots = jnp.sqrt(query_size.swapaxes(1, 2)), jnp.sqrt(key_size)
    return [other / jnp.where(own > 0, own, np.inf) for own, other in (roots, roots[::-1])]


def _rotation(size: int) -> np.ndarray:
    """Sines and cosines, which unlike Hadamard's transform exist at every size. Mixed signs keep
    them from gathering a smooth vector into one channel. At an even size, each row has a zero."""
    half_turns = np.outer(np.arange(1, size + 1, 2), np.arange(size)) / size
    waves = np.concatenate([np.cos(np.pi * half_turns), np.sin(np.pi * half_turns)]).round(9)[:size]
    signs = np.random.RandomState(0).choice([-1, 1], (size, 1))
    return (signs * waves / np.linalg.norm(waves, axis=1, keepdims=True)).astype(np.float32)


def _fitted(spreads: jax.Array, factors: jax.Array, norm: float) -> tuple[jax.Array, jax.Array]:
    """The factors divided by a scale that keeps every vector within `norm`, and that scale."""
    scale = quantizing.fitting_scale(_bound(spreads * factors), norm)
    return jnp.minimum(factors / scale, _MOST_GAIN), scale


def _rotated(x: jax.Array, gains: jax.Array) -> jax.Array:
    """`x * gains`, rotated and rounded. One product does it all, in one pass."""
    matrices = gains[:, 0, :, :, None] * _rotation(x.shape[-1])[None, None]
    axes = ((3,), (2,)), ((0, 2), (0, 1))
    # A cast within a product may saturate an infinity. A zero makes it NaN without a pass over x.
    if x.shape[-1] % 2:
        x = jnp.where(abs(x) < np.inf, x, np.nan)
    rotated = jax.lax.dot_general(x.astype(jnp.bfloat16), matrices.astype(jnp.bfloat16), axes)
    return rotated.astype(FP8).swapaxes(1, 2)


def _bound(spreads: jax.Array) -> jax.Array:
    """On the norms of vectors. FP8 has enough range that a tight one, which would take a pass,
    gains nothing."""
    largest = quantizing.fitting_scale(spreads.max(-1, keepdims=True), 1)
    return largest * jnp.linalg.norm(spreads / largest, axis=-1, keepdims=True)


def _rounding_error(x: jax.Array) -> jax.Array:
    """Its mean is not 0 where x takes few values, and may exceed an output over many keys."""
    # XLA may drop a cast to FP8 and back.
    return x - jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=3)
