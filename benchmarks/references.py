"""Plain JAX for the rows that may have no peer to check them. It is never timed."""

import jax
import jax.numpy as jnp

from benchmarks.extras import Extras
from benchmarks.functions import make_score_mod
from benchmarks.workloads import Workload


def run_sparse_reference(workload: Workload, *operands: jax.Array, extras: Extras) -> jax.Array:
    """Takes one head at a time, so that the scores fit in memory."""
    assert extras.layout is not None
    mask = extras.layout.repeat(workload.block_size, 0).repeat(workload.block_size, 1)

    @jax.checkpoint
    def one_head(head: list[jax.Array]) -> jax.Array:
        query, key, value = (x[:, :, None] for x in head)
        output = jax.nn.dot_product_attention(query, key, value, mask=mask, implementation="xla")
        return output[:, :, 0]

    return jnp.moveaxis(jax.lax.map(one_head, [jnp.moveaxis(x, 2, 0) for x in operands]), 0, 2)


def run_function_reference(workload: Workload, *operands: jax.Array, extras: Extras) -> jax.Array:
    """Takes one head at a time in float32, and applies the functions to whole arrays."""
    query, key, value, *learned = operands
    score_mod = make_score_mod(workload, extras.slopes, *learned)
    examples, positions = jnp.arange(workload.batch), jnp.arange(workload.query_length)
    is_visible = None
    if extras.function_mask is not None:
        dense = extras.function_mask.to_dense(workload.query_length, batch=workload.batch)
        is_visible = dense[:, 0]
    elif workload.is_causal:
        is_visible = positions <= positions[:, None]

    @jax.checkpoint
    def one_head(head: jax.Array) -> jax.Array:
        key_head = head // (workload.heads // workload.key_heads)
        parts = query[:, :, head], key[:, :, key_head], value[:, :, key_head]
        q, k, v = (x.astype(jnp.float32) for x in parts)
        scores = jnp.einsum("bqd,bkd->bqk", q, k) * workload.head_size**-0.5
        if score_mod:
            scores = score_mod(scores, examples[:, None, None], head, positions[:, None], positions)
        return jax.nn.softmax(scores, where=is_visible) @ v

    output = jax.lax.map(one_head, jnp.arange(workload.heads))
    return jnp.moveaxis(output, 0, 2).astype(workload.output_dtype)


def run_inference_reference(
    workload: Workload, query: jax.Array, *cache: jax.Array, extras: Extras
) -> jax.Array:
    """Takes one key head of one example at a time, in float32."""
    assert extras.lengths is not None and extras.query_lengths is not None
    if extras.page_table is not None:
        cache = tuple(x[extras.page_table].reshape(workload.batch, -1, *x.shape[2:]) for x in cache)
    grouped = query.reshape(*query.shape[:2], workload.key_heads, -1, workload.head_size)
    # The last array is the keys again where they hold the values.
    operands = grouped, cache[0], cache[-1][..., : workload.value_size]
    keys = jnp.arange(workload.key_length)

    def one_example(example: tuple[jax.Array, ...]) -> jax.Array:
        length, query_length, *arrays = example
        positions = jnp.arange(workload.query_length)[:, None] + length - query_length
        is_visible = (keys < length) & (keys <= positions if workload.is_causal else True)
        if workload.window:
            is_visible &= keys >= positions - workload.window

        def one_head(head: list[jax.Array]) -> jax.Array:
            query, key, value = (x.astype(jnp.float32) for x in head)
            scores = jnp.einsum("qgd,kd->gqk", query, key) * workload.head_size**-0.5
            if cap := workload.soft_cap:
                scores = cap * jnp.tanh(scores / cap)
            return jnp.einsum("gqk,kd->qgd", jax.nn.softmax(scores, where=is_visible), value)

        return jax.lax.map(one_head, [x.swapaxes(0, 1) for x in arrays]).swapaxes(0, 1)

    output = jax.lax.map(one_example, (extras.lengths, extras.query_lengths, *operands))
    return output.reshape(*query.shape[:-1], -1).astype(workload.output_dtype)
