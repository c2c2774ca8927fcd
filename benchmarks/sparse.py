"""Times attention over lists of keys and the indexer, beside FlashMLA and fla-core's NSA.

python -m benchmarks.sparse [ROW ...]
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxflash
from benchmarks.measure import BURSTS, FIRST_WARMING_SECONDS
from benchmarks.sparse_cases import (
    INDEXER,
    LONG,
    NSA,
    SHORT,
    TOKENS,
    VIDEO,
    Case,
    Inputs,
    check_close,
    check_last_query,
    make_inputs,
    noise,
)
from benchmarks.timer import Timer
from benchmarks.workloads import MODES, Workload

PEER_SECONDS = 150  # Triton compiles and tunes fla-core's kernels within this
SAMPLE_STRIDE = 61  # between the tokens at which a peer's results are compared


def _sparse(case: Case, operands: Any, indices: jax.Array) -> jax.Array:
    query, key, value = operands[0], operands[1], None if case.value_dim else operands[2]
    options: Any = {x: getattr(case, x) for x in ("block_size", "value_dim", "is_causal")}
    return jaxflash.sparse_attention(query, key, value, indices, **options)


def _dense(case: Case, operands: Any, _: jax.Array) -> jax.Array:
    return jaxflash.dot_product_attention(*operands, is_causal=case.is_causal)


def _by_layout(case: Case, operands: Any, layout: jax.Array) -> jax.Array:
    (query, key, value), mask = operands, jaxflash.masks.blocks(layout, case.block_size)
    return jaxflash.dot_product_attention(query, key, value, mask=mask)


def _compile(case: Case, inputs: Inputs, attend: Callable, mode: str) -> Any:
    """Its results are the output, and then any gradients."""

    def step(operands: Any, indices: jax.Array, d_output: jax.Array) -> tuple[jax.Array, ...]:
        if mode == "forward":
            return (attend(case, operands, indices),)
        output, pull_back = jax.vjp(lambda *x: attend(case, x, indices), *operands)
        return output, *pull_back(d_output)

    return jax.jit(step).lower(*inputs).compile()


def _compile_all(case: Case, inputs: Inputs, **runners: Callable) -> dict[str, Any]:
    with ThreadPoolExecutor() as pool:
        started = {
            f"{name} {mode}": pool.submit(_compile, case, inputs, attend, mode)
            for name, attend in runners.items()
            for mode in MODES
        }
    return {name: x.result() for name, x in started.items()}


def _race(steps: dict[str, Any], inputs: Inputs) -> dict[str, float]:
    timer = Timer(steps, inputs, FIRST_WARMING_SECONDS)
    timer.take_turns(list(steps), BURSTS)
    return {name: timer.seconds(name) for name in steps}


def _seconds(step: Callable, *arguments: Any) -> float:
    """For long steps, whose results may not fit twice: the better of two calls."""

    def once() -> float:
        started = time.perf_counter()
        jax.block_until_ready(step(*arguments))
        return time.perf_counter() - started

    jax.block_until_ready(arguments)
    return min(once(), once())


def _bytes(step: Any) -> int:
    memory = step.memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes


def tokens(case: Case) -> Iterator[str]:
    inputs = make_inputs(case)
    steps = _compile_all(case, inputs, sparse=_sparse)
    check_last_query(case, inputs, steps["sparse forward"](*inputs)[0])
    for mode, seconds in zip(MODES, _race(steps, inputs).values(), strict=True):
        yield f"{mode} {1e3 * seconds:.3f} ms, {case.tflops(mode, seconds):.0f} TFLOP/s"


def nsa(case: Case) -> Iterator[str]:
    inputs = make_inputs(case)
    steps = _compile_all(case, inputs, sparse=_sparse, dense=_dense)
    check_last_query(case, inputs, steps["sparse forward"](*inputs)[0])
    for mode in MODES:
        own, dense = (_seconds(steps[f"{x} {mode}"], *inputs) for x in ("sparse", "dense"))
        yield (
            f"{mode} {1e3 * own:.2f} ms; dense {1e3 * dense:.2f} ms, "
            f"{dense / own:.2f} times as long"
        )


def layout(case: Case) -> Iterator[str]:
    """Each head and block of queries has its own choice of blocks."""
    listed = make_inputs(case)
    chosen = np.asarray(listed.indices[:, case.block_size - 1 :: case.block_size]).swapaxes(1, 2)
    shown = np.zeros((*chosen.shape[:3], case.keys // case.block_size), bool)
    np.put_along_axis(shown, chosen, True, -1)
    inputs = listed._replace(indices=jnp.asarray(shown))
    steps = _compile_all(case, inputs, sparse=_by_layout, dense=_dense)
    check_last_query(case, listed, steps["sparse forward"](*inputs)[0])
    for mode in MODES:
        own, dense = _race({x: steps[f"{x} {mode}"] for x in ("sparse", "dense")}, inputs).values()
        yield (
            f"{mode} {1e3 * own:.3f} ms, {case.tflops(mode, own):.0f} TFLOP/s; {shown.mean():.3f} "
            f"of the blocks in {own / dense:.3f} of the dense time"
        )


def _one_training_step(case: Case) -> tuple[float, int]:
    inputs = make_inputs(case)
    step = _compile(case, inputs, _sparse, "training")
    check_last_query(case, inputs, step(*inputs)[0])
    return _seconds(step, *inputs), _bytes(step)


def _describe_step(case: Case, seconds: float, size: int) -> str:
    return f"training at {case.queries:,} tokens {1e3 * seconds:.1f} ms, {size / 2**30:.2f} GiB"


def growth(case: Case) -> Iterator[str]:
    seconds, size = _one_training_step(case)
    yield _describe_step(case, seconds, size)
    longer = case._replace(queries=10 * case.queries, keys=10 * case.keys)
    found = _one_training_step(longer)
    yield (
        f"{_describe_step(longer, *found)}: {found[0] / seconds:.2f} times the time and "
        f"{found[1] / size:.2f} times the memory"
    )


def long(case: Case) -> Iterator[str]:
    yield _describe_step(case, *_one_training_step(case))


def indexer(case: Case) -> Iterator[str]:
    """The target is that of GLM-5's attention: as many heads, of size 576."""
    (query, key, *_), indices, _ = make_inputs(case)
    main_shapes = (case.queries, case.heads, SHORT.dim), (case.keys, 1, SHORT.dim)
    main, weights = jax.jit(
        lambda: ([noise(4, *x) for x in main_shapes], noise(5, case.queries, case.heads))
    )()

    def squares(*arguments: Any) -> jax.Array:
        return (jaxflash.indexer_scores(*arguments).clip(-1e9) ** 2).sum()

    calls: dict[str, tuple[Callable, Any]] = {
        "top_keys": (partial(jaxflash.top_keys, k=case.k, is_causal=True), (query, key, weights)),
        "indexer_scores and its gradient": (
            jax.value_and_grad(squares, (0, 1, 2)),
            (query, key, weights, indices),
        ),
        "sparse_weights": (jaxflash.sparse_weights, (*main, indices)),
    }
    with ThreadPoolExecutor() as pool:
        steps = pool.map(lambda x: jax.jit(x[0]).lower(*x[1]).compile(), calls.values())
    for (name, (_, arguments)), step in zip(calls.items(), steps, strict=True):
        yield f"{name} {1e3 * _seconds(step, *arguments):.2f} ms, {_bytes(step) / 2**30:.2f} GiB"


def _against_peer(step_class: str, mode: str, case: Case) -> Iterator[str]:
    from benchmarks import sparse_peers

    inputs = make_inputs(case)
    workload = Workload(
        "sparse",
        1,
        case.queries,
        case.heads,
        case.dim,
        value_size=case.value_dim or 0,
        block_size=case.block_size,
        platform=jax.default_backend(),
    )
    d_output = inputs.d_output if mode == "training" else inputs.d_output[:, :1]
    peer = getattr(sparse_peers, step_class)(workload, mode, *inputs[:2], d_output)
    step = _compile(case, inputs, _sparse, mode)
    for theirs, ours in zip(peer.sampled_results(SAMPLE_STRIDE), step(*inputs), strict=True):
        check_close("the peer's result", theirs, ours[:, ::SAMPLE_STRIDE])
    own, other = _race(dict(jaxflash=step, peer=peer), inputs).values()
    yield (
        f"{mode} {1e3 * other:.3f} ms, {case.tflops(mode, other):.0f} TFLOP/s; jaxflash "
        f"{1e3 * own:.3f} ms, {other / own:.2f} times as fast"
    )


ROWS: dict[str, tuple[Callable[[Case], Iterator[str]], Case]] = {
    # The peers come first, while this process holds none of the device's memory.
    "flash-mla": (partial(_against_peer, "FlashMlaSparseStep", "forward"), TOKENS),
    "fla": (partial(_against_peer, "FlaNsaStep", "training"), NSA),
    "tokens": (tokens, TOKENS),
    "nsa": (nsa, NSA),
    "layout": (layout, VIDEO),
    "growth": (growth, SHORT),
    "long": (long, LONG),
    "indexer": (indexer, INDEXER),
}
PEERS = {"flash-mla": ("flash_mla", "sgl-flash-mla"), "fla": ("fla", "fla-core")}


def _run_here(name: str) -> bool:
    measure, case = ROWS[name]
    try:
        for line in measure(case):
            print(f"{name}: {line}", flush=True)
    except Exception as error:  # such as a lack of memory, which the other rows may not meet
        print(f"{name}: failed with {type(error).__name__}: {str(error)[:1000]}", flush=True)
        return False
    return True


def _run_apart(name: str) -> bool:
    module, package = PEERS[name]
    if not importlib.util.find_spec(module):
        print(f"{name}: left out, since it needs `pip install {package}`", flush=True)
        return True
    command = sys.executable, "-m", "benchmarks.sparse", "--in-process", name
    shared = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    try:
        code = subprocess.run(command, env=shared, timeout=PEER_SECONDS).returncode
    except subprocess.TimeoutExpired:
        print(f"{name}: stopped after {PEER_SECONDS} s", flush=True)
        return False
    if code:
        print(f"{name}: its process ended with status {code}", flush=True)
    return code == 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sparse", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(ROWS)} (default: all)")
    parser.add_argument("--in-process", action="store_true", help="start no process for a peer")
    options = parser.parse_args(arguments)
    if unknown := [x for x in options.rows if x not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}; choose from {', '.join(ROWS)}")
    passed = [
        _run_apart(name) if name in PEERS and not options.in_process else _run_here(name)
        for name in ROWS
        if name in (options.rows or ROWS)
    ]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
