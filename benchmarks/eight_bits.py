"""Times 8-bit caches from `empty_pages`, and `low_precision=True`, against bfloat16.

python -m benchmarks.eight_bits
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxflash
from benchmarks.checks import TOLERANCES
from benchmarks.measure import BURSTS_IF_CLOSE, FIRST_WARMING_SECONDS
from benchmarks.timer import Timer
from benchmarks.workloads import FP8


class Case(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    dim: int
    page_size: int = 0  # 0 for `low_precision`
    value_dim: int | None = None
    is_packed: bool = False  # with `cu_seqlens_q`


CASES = {
    "decode": Case(64, 1, 8192, 32, 8, 128, page_size=16),
    "prefill": Case(4, 2048, 8192, 32, 8, 128, page_size=16),
    "packed": Case(4, 2048, 8192, 32, 8, 128, page_size=16, is_packed=True),
    "latent": Case(128, 1, 4096, 16, 1, 576, page_size=64, value_dim=512),
    "video": Case(1, 32768, 32768, 12, 12, 128),
    "video-8k": Case(4, 8192, 8192, 12, 12, 128),
    "video-4k": Case(8, 4096, 4096, 12, 12, 128),
    "video-d64": Case(1, 32768, 32768, 24, 24, 64),
}


def _paged_steps(case: Case, query: jax.Array, *tokens: jax.Array) -> dict[str, Callable]:
    pages = case.batch * case.keys // case.page_size
    table = jax.random.permutation(jax.random.key(3), pages).reshape(case.batch, -1)
    attend = jax.jit(partial(jaxflash.paged_attention, is_causal=True, value_dim=case.value_dim))
    lengths, offsets = jnp.full(case.batch, case.keys), None
    if case.is_packed:
        query, offsets = jax.lax.collapse(query, 0, 2), case.queries * jnp.arange(case.batch + 1)
    steps: dict[str, Callable] = {}
    for dtype in "bfloat16", "int8", FP8:
        empty = jaxflash.empty_pages((pages, case.page_size, case.kv_heads, case.dim), dtype)
        keys, values = (jaxflash.write_pages(empty, x, table, 0) for x in tokens)
        steps[dtype] = partial(
            attend,
            query,
            keys,
            None if case.value_dim else values,
            table,
            lengths,
            cu_seqlens_q=offsets,
        )
    return steps


def _dense_steps(*operands: jax.Array) -> dict[str, Callable]:
    attend = jax.jit(jaxflash.dot_product_attention, static_argnames="low_precision")
    return {
        "bfloat16": partial(attend, *operands),
        "low_precision": partial(attend, *operands, low_precision=True),
    }


def compare(case: Case) -> str:
    shapes = (case.queries, case.heads), *[(case.keys, case.kv_heads)] * 2
    operands = (
        jax.random.normal(jax.random.key(seed), (case.batch, *shape, case.dim), jnp.bfloat16)
        for seed, shape in enumerate(shapes)
    )
    steps = _paged_steps(case, *operands) if case.page_size else _dense_steps(*operands)
    outputs: dict[str, Any] = {name: step().astype(jnp.float32) for name, step in steps.items()}
    base = outputs["bfloat16"]
    errors = {
        name: jnp.linalg.norm(x - base) / jnp.linalg.norm(base) for name, x in outputs.items()
    }
    if not all(x < TOLERANCES[FP8] for x in errors.values()):
        raise RuntimeError(f"the outputs differ for {case}: {errors}")
    timer = Timer(steps, (), FIRST_WARMING_SECONDS)
    timer.take_turns(list(steps), BURSTS_IF_CLOSE)
    return ", ".join(
        f"{x} {1e3 * timer.seconds(x):.3f} ms "
        f"({timer.seconds('bfloat16') / timer.seconds(x):.2f}x, error {errors[x]:.1%})"
        for x in steps
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.eight_bits", description=__doc__)
    parser.add_argument("--only", choices=CASES, help="default: all")
    only = parser.parse_args(arguments).only
    for name in [only] if only else CASES:
        print(f"{name}: {compare(CASES[name])}", flush=True)


if __name__ == "__main__":
    main()
