"""What the forward and backward primitives compute, in a form that JAX can differentiate."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._operands import Gradients, Operands, Outcome, Wanted
from jaxflash._tiled.block import Block
from jaxflash._tiled.loop import map_blocks
from jaxflash._variant import Sizes, Variant, accumulator_dtype, output_dtype


def forward(operands: Operands, variant: Variant) -> list[jax.Array]:
    """Gives out and stats. A row's largest score is a constant: the log of the sum moves alone."""
    query, key, value, _ = operands
    dtype = output_dtype(query.dtype)
    if query.size == 0:
        sizes = Sizes.of(variant, query, key, value)
        return [
            jnp.zeros_like(query, dtype, (*query.shape[:-1], sizes.value_dim)),
            jnp.zeros_like(query, accumulator_dtype(query.dtype), sizes.stats_shape),
        ]
    out, stats = map_blocks(_attend, operands, variant)
    return [_swap_layout(out, variant).astype(dtype), stats.swapaxes(-3, -2)]


def _attend(block: Block) -> tuple[jax.Array, jax.Array]:
    scores, sinks = block.scores(), block.sinks()
    row_max = lax.stop_gradient(jnp.maximum(scores.max(-1, keepdims=True), sinks))
    is_empty = row_max == -jnp.inf
    row_max = jnp.where(is_empty, 0, row_max)
    weights = jnp.exp(_below_max(scores, row_max))
    row_sum = jnp.where(is_empty, 1, weights.sum(-1, keepdims=True) + jnp.exp(sinks - row_max))
    out = block.mix_values(weights / row_sum)
    stats = jnp.concatenate([row_max, jnp.where(is_empty, -jnp.inf, jnp.log(row_sum))], -1)
    # The `where` keeps whatever cotangent an empty row has from the values.
    return jnp.where(is_empty.swapaxes(0, 1), 0, out), stats.swapaxes(0, 1)


def _below_max(scores: jax.Array, row_max: jax.Array) -> jax.Array:
    """Exactly 0 at the largest score, with the derivative of a difference.

    A compiler may fuse the scale into the subtraction. That leaves the score's rounding error,
    which for a huge score overflows the exponential.
    """
    differences = scores - row_max
    return differences - lax.stop_gradient(jnp.where(scores == row_max, differences, 0))


def backward(operands: Operands, outcome: Outcome, variant: Variant, wanted: Wanted) -> Gradients:
    """Like the kernels, it takes `outcome` as given, even if that covers more keys than these."""
    query, key, value, sides = operands
    wide, sizes = accumulator_dtype(query.dtype), Sizes.of(variant, query, key, value)
    if wanted.scale:
        # A query past its length may hold NaN, which the scale's cotangent would pick up.
        query = jnp.where(_swap_layout(_is_empty(outcome), variant), 0, query)
        query = query.astype(wide) * sides.scale[..., 0]
        sides = sides._replace(scale=jnp.ones_like(sides.scale))
    slopes = None
    if wanted.slopes:
        slopes = jnp.broadcast_to(sides.slopes[..., 0, :, 0, 0], sizes.stats_shape[:-2])
    key, value = (jnp.broadcast_to(x, sizes.batch_shape + x.shape[-3:]) for x in (key, value))
    bias = None
    if wanted.bias:
        bias = jnp.broadcast_to(sides.bias, wanted.bias_shape(sizes.batch_shape, sides.bias))
    arrays = tuple(
        jnp.broadcast_to(x[..., 0, :, 0, :].astype(wide), (*sizes.stats_shape[:-2], x.shape[-1]))
        for x in (sides.arrays[number] for number in wanted.arrays)
    )
    moving = Gradients(query, key, value, bias, slopes, arrays)
    if query.size == 0:
        return jax.tree.map(jnp.zeros_like, moving)
    row_terms = _row_terms(outcome, variant)

    def total(x: Gradients) -> jax.Array:
        rows = dict(zip(wanted.arrays, (y[..., None, :, None, :] for y in x.arrays), strict=True))
        own = sides._replace(
            bias=x.bias if wanted.bias else sides.bias,
            slopes=x.slopes[..., None, :, None, None] if wanted.slopes else sides.slopes,
            arrays=tuple(rows.get(number, y) for number, y in enumerate(sides.arrays)),
        )
        moved = Operands(x.query, x.key, x.value, own)
        return map_blocks(_potential, moved, variant, *row_terms).sum()

    return jax.grad(total)(moving)


def _is_empty(outcome: Outcome) -> jax.Array:
    """Which rows see nothing, shaped (*batch, query length, heads, 1)."""
    return outcome.stats.swapaxes(-3, -2)[..., 1:] == -jnp.inf


def _row_terms(outcome: Outcome, variant: Variant) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Stats, d_out and delta, with length before heads, and zeros for rows that see nothing."""
    stats, is_empty = outcome.stats.swapaxes(-3, -2), _is_empty(outcome)
    out, d_out = (
        jnp.where(is_empty, 0, _swap_layout(x, variant).astype(stats.dtype))
        for x in (outcome.out, outcome.d_out)
    )
    delta = jnp.sum(out * d_out, -1, keepdims=True)
    if outcome.d_lse is not None:
        delta -= jnp.where(is_empty, 0, outcome.d_lse.swapaxes(-2, -1)[..., None])
    return jnp.where(is_empty, 0, stats), d_out, delta


def _potential(block: Block, stats: jax.Array, d_out: jax.Array, delta: jax.Array) -> jax.Array:
    """Its gradient in a score is probability * (d_out . value - delta): the backward pass."""
    row_max, log_sum = jnp.split(stats.swapaxes(0, 1), 2, -1)
    exponents = _below_max(block.scores(), row_max) - log_sum
    # A huge score may round higher here than it did in the kernel that wrote the stats.
    probs = jnp.exp(exponents - lax.stop_gradient(jnp.maximum(exponents, 0)))
    mixed = jnp.sum(block.mix_values(probs) * d_out, -1, keepdims=True)
    return mixed - delta * probs.sum(-1, keepdims=True).swapaxes(0, 1)


def _swap_layout(x: jax.Array, variant: Variant) -> jax.Array:
    """Between the operands' layout and length before heads."""
    return x.swapaxes(-3, -2) if variant.heads_first else x
