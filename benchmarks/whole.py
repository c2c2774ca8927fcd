"""Times whole programs with each attention in them: a loop of small calls, and a model's step.

python -m benchmarks.whole --peers cudnn,fa3all,fa3,mosaic
"""

import argparse
import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import llama
from benchmarks.extras import make_extras
from benchmarks.foreign import ForeignPeer
from benchmarks.measure import BURSTS, FIRST_WARMING_SECONDS
from benchmarks.runners import OURS, PEERS, Runner, Skip
from benchmarks.timer import Timer
from benchmarks.workloads import Workload

SMALL, SMALL_CALLS = Workload("small-call", 1, 128, 8, 64), 32
MODEL = Workload("llama", 2, 8192, 16, 128, is_causal=True, key_heads=4, documents="segment_ids")
VOCABULARY = 32_000
MODEL_BURSTS = 15  # attention is a seventh of the step, so the differences are small
# FlashAttention-3 always takes offsets, and cuDNN has no other way than a mask.
DOCUMENTS_FOR: dict[str, Any] = {"cudnn": "mask", "jaxflash-varlen": "offsets"}

# Gives a program, and its inputs. The program's first result is compared between runners.
Maker = Callable[[str, Runner], tuple[Callable[..., Any], Any]]


def small_calls(workload: Workload, unroll: bool) -> Maker:
    operands, _ = workload.make_inputs()

    def make(name: str, runner: Runner) -> tuple[Callable[..., Any], Any]:
        def loop(query: jax.Array, key: jax.Array, value: jax.Array) -> tuple[jax.Array]:
            def layer(_: int, x: jax.Array) -> jax.Array:
                return runner(workload, x, key, value)

            return (jax.lax.fori_loop(0, SMALL_CALLS, layer, query, unroll=unroll),)

        return loop, operands

    return make


def model_step(workload: Workload, vocabulary: int) -> Maker:
    weights = jax.jit(functools.partial(llama.make_weights, workload, vocabulary))()
    shape = workload.batch, workload.query_length
    tokens = jax.random.randint(jax.random.key(0), shape, 0, vocabulary)

    def make(name: str, runner: Runner) -> tuple[Callable[..., Any], Any]:
        own = replace(workload, documents=DOCUMENTS_FOR.get(name, workload.documents))

        def step(weights: Any, tokens: jax.Array, extras: Any) -> Any:
            attend = functools.partial(runner, own, extras=extras)
            return llama.step(weights, tokens, attend, workload.head_size)

        return step, (weights, tokens, make_extras(own))

    return make


def compare(title: str, make: Maker, runners: Mapping[str, Runner], bursts: int = BURSTS) -> str:
    """Each runner's time, and how far its result is from that of the first."""
    jobs: dict[str, tuple[Future[Any], Any]] = {}
    lines = []
    with ThreadPoolExecutor() as pool:
        for name, runner in runners.items():
            program, inputs = make(name, runner)
            try:
                job = pool.submit(jax.jit(program).lower(*inputs).compile)
            except Skip as reason:
                lines.append(f"  {name}: skipped, {reason}")
                continue
            if not jobs:  # the others reuse its tuning, and so differ only in their attention
                job.result()
            jobs[name] = job, inputs
    steps = {name: functools.partial(job.result(), *inputs) for name, (job, inputs) in jobs.items()}
    results = [step()[0].astype(jnp.float32) for step in steps.values()]
    timer = Timer(steps, (), FIRST_WARMING_SECONDS)
    timer.take_turns(list(steps), bursts)
    for name, result in zip(steps, results, strict=True):
        time = timer.seconds(name)
        distance = jnp.linalg.norm((result - results[0]).ravel()) / jnp.linalg.norm(result.ravel())
        lines.append(f"  {name}: {1e3 * time:.3f} ms, {distance:.1%} from the first result")
    return "\n".join([title, *lines])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.whole", description=__doc__)
    parser.add_argument("--peers", default="cudnn,fa3all,fa3,mosaic", help="default: %(default)s")
    names = ["jaxflash", *parser.parse_args(arguments).peers.replace(",", " ").split()]
    known = {name: x for name, x in (OURS | PEERS).items() if not isinstance(x, ForeignPeer)}
    if unknown := [name for name in names if name not in known]:
        parser.error(f"--peers names {', '.join(unknown)}; choose among {', '.join(known)}")
    if jax.default_backend() != "gpu":
        parser.error("JAX finds no GPU")
    runners = {name: known[name] for name in names}
    for unroll, form in (False, "in a loop"), (True, "unrolled"):
        print(compare(f"{SMALL_CALLS} small calls, {form}", small_calls(SMALL, unroll), runners))
    runners["jaxflash-varlen"] = runners["jaxflash"]
    print(compare("A training step", model_step(MODEL, VOCABULARY), runners, MODEL_BURSTS))


if __name__ == "__main__":
    main()
