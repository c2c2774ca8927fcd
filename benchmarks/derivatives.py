"""Times tangents and second derivatives, beside plain XLA and the package jvp-flash-attention.

python -m benchmarks.derivatives
"""

import argparse
import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxflash
from benchmarks.measure import BURSTS, FIRST_WARMING_SECONDS
from benchmarks.timer import Timer
from benchmarks.workloads import Workload

MOST_DIFFERENCE = 0.03  # between two runners' results, relative to their size

Attend = Callable[..., jax.Array]


CASES = [
    Workload("d128-causal-4096", 2, 4096, 16, 128, is_causal=True),
    Workload("d64-full-1024", 32, 1024, 12, 64),
]


def _squares(arrays: Any) -> jax.Array:
    return jnp.stack([(x.astype(jnp.float32) ** 2).sum() for x in jax.tree.leaves(arrays)]).sum()


def _grad(function: Callable[..., Any]) -> Callable[..., Any]:
    """Of the sum of its results' squares."""
    return jax.grad(lambda *x: _squares(function(*x)), (0, 1, 2))


DERIVATIVES: dict[str, Callable[[Attend, Any, Any], Any]] = {
    "forward": lambda f, x, dx: f(*x),
    "grad": lambda f, x, dx: _grad(f)(*x),
    "jvp": lambda f, x, dx: jax.jvp(f, x, dx),
    "grad of grad": lambda f, x, dx: _grad(_grad(f))(*x),
    "grad of jvp": lambda f, x, dx: _grad(lambda *y: jax.jvp(f, y, dx))(*x),
}
_BASES = {"jvp": "forward", "grad of grad": "grad", "grad of jvp": "grad"}
RUNNERS: dict[str, Attend] = {
    "jaxflash": jaxflash.dot_product_attention,
    "xla": jax.nn.dot_product_attention,
    "jaxflash-xla": functools.partial(jaxflash.dot_product_attention, implementation="xla"),
}


def _check(name: str, found: Any, expected: Any) -> None:
    for x, y in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        x, y = (np.asarray(z[:1], np.float32) for z in (x, y))
        if not np.linalg.norm(x - y) <= MOST_DIFFERENCE * np.linalg.norm(y):
            raise RuntimeError(f"{name} differs from jaxflash's")


def compare(case: Workload, peers: Sequence[str]) -> Iterator[str]:
    shape = case.batch, case.query_length, case.heads, case.head_size
    noise = np.random.default_rng(0).standard_normal((6, *shape), np.float32)
    arrays = [jnp.asarray(x.astype(jnp.bfloat16)) for x in noise]
    inputs = tuple(arrays[:3]), tuple(arrays[3:])

    def compiled(derivative: str, runner: str) -> Any:
        attend = functools.partial(RUNNERS[runner], is_causal=case.is_causal)
        return jax.jit(functools.partial(DERIVATIVES[derivative], attend)).lower(*inputs).compile()

    pairs = [(x, "jaxflash") for x in DERIVATIVES] + [
        (x, y) for x in _BASES for y in peers if y in RUNNERS
    ]
    with ThreadPoolExecutor() as pool:
        started = {" by ".join(pair): pool.submit(compiled, *pair) for pair in pairs}
    steps = {name: x.result() for name, x in started.items()}
    if "jvp-flash" in peers:
        from benchmarks.jvp_flash import JvpFlashStep

        steps["jvp by jvp-flash"] = peer = JvpFlashStep(case, *inputs)
        _check("jvp by jvp-flash", peer.results(), steps["jvp by jaxflash"](*inputs))
    for derivative, runner in pairs[len(DERIVATIVES) :]:
        name = f"{derivative} by {runner}"
        _check(name, steps[name](*inputs), steps[f"{derivative} by jaxflash"](*inputs))
    timer = Timer(steps, inputs, FIRST_WARMING_SECONDS / len(steps))
    timer.take_turns(list(steps), BURSTS)

    yield f"{shape}{', causal' * case.is_causal}"
    for derivative in DERIVATIVES:
        own = timer.seconds(f"{derivative} by jaxflash")
        line = f"  {derivative:13}{1e3 * own:8.3f} ms"
        if base := _BASES.get(derivative):
            line += f", {own / timer.seconds(f'{base} by jaxflash'):.2f} times the {base}"
        for name in (x for x in peers if f"{derivative} by {x}" in steps):
            theirs = timer.seconds(f"{derivative} by {name}")
            line += f"; {name} {1e3 * theirs:.2f} ms ({theirs / own:.1f} times)"
        yield line


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.derivatives", description=__doc__)
    parser.add_argument("--length", type=int, help="of every case (default: 4096 and 1024)")
    parser.add_argument(
        "--peers",
        nargs="*",
        default=["xla"],
        choices=["xla", "jaxflash-xla", "jvp-flash"],
        help="jaxflash-xla is the plain JAX back end (default: xla)",
    )
    options = parser.parse_args(arguments)
    if "jvp-flash" in options.peers and not importlib.util.find_spec("jvp_flash_attention"):
        parser.error("the peer jvp-flash needs `pip install jvp-flash-attention`")
    for case in CASES:
        lines = compare(
            replace(case, query_length=options.length or case.query_length, key_length=0),
            options.peers,
        )
        print(*lines, sep="\n", flush=True)


if __name__ == "__main__":
    main()
