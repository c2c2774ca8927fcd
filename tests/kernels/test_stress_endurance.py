"""Ten thousand calls of many kinds in a random order, over outputs and scratch that hold NaN."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import quantizing
from accuracy import assert_accurate, make_step, run_jaxflash
from caches import paginate
from compiling import default_platform, quick_jit
from jax import lax
from memory_use import bytes_in_use
from reference import random_array, random_problem

import jaxflash
from jaxflash._backends.cuda.launch.launch_list import LaunchList, Op, apply
from jaxflash._backends.cuda.plan import splits
from jaxflash._backends.cuda.work import prepare

pytestmark = [pytest.mark.stress, pytest.mark.usefixtures("stress")]

WARM_UP_ROUNDS, ROUNDS = 2, 10


@pytest.fixture
def poison(fresh_traces, monkeypatch):
    """Each launch list first sets every bit of its results, among which is all its scratch.

    That makes a NaN of any float, and a counter that is past all work.
    """
    write = LaunchList.attributes

    def write_with_poison(self, architecture):
        results = self.buffers[len(jax.tree.leaves(self.arguments)) :]
        self.statements[:0] = [apply(Op.FILL, x.address, 0xFF, x.bytes) for x in results]
        return write(self, architecture)

    monkeypatch.setattr(LaunchList, "attributes", write_with_poison)


# A kind of call is a function, its argument, a check of its results, and the names of those that
# are summed in no fixed order.
def training(problem, attention=jaxflash.dot_product_attention):
    unordered = () if problem.reproducible else ("dq", "dk", "dv")
    return *make_step(problem, attention), functools.partial(assert_accurate, problem), unordered


def packed(offsets, tokens):
    """It equals one example with a segment for each sequence, and padding around them."""
    ids = np.searchsorted(offsets, np.arange(tokens), "right") - 1
    ids = np.where(ids < len(offsets) - 1, ids, -1).astype(np.int32)

    def attention(query, key, value, **_):
        results = jaxflash.varlen_attention(
            query[0], key[0], value[0], offsets, offsets, is_causal=True, return_residual=True
        )
        return tuple(x[None] for x in results)

    return training(random_problem(1, tokens, 4, 64, is_causal=True, segment_ids=ids), attention)


def decoding(problem):
    def step(arguments):
        output, residual = jaxflash.paged_attention(**arguments, return_residual=True)
        return {"output": output, "residual": residual}

    return step, paginate(problem, 16), functools.partial(assert_accurate, problem), ()


def in_fp8(problem):
    operands, restored = quantizing.quantized(problem)

    def step(arguments):
        return {"output": jaxflash.dot_product_attention(**arguments, is_causal=problem.is_causal)}

    return step, operands, lambda x: quantizing.assert_accurate(restored, x["output"]), ()


def kinds(length):
    def problem(heads=4, head_size=64, length=length, **options):
        return random_problem(2, length, heads, head_size, **options)

    ids = np.int32([np.arange(length) // 300, np.arange(length) // 70 - 1])
    bias = random_array(1, 4, length // 3, length // 3, dtype=jnp.bfloat16)
    lengths = np.int32([4 * length, 33])
    return {
        "dense": training(problem(length=length // 2 + 1, heads=40, key_length=400)),
        "causal": training(problem(is_causal=True, query_offset=np.int32([0, -200]))),
        "grouped": training(problem(key_heads=1, is_causal=True)),
        "segments": training(problem(segment_ids=ids)),
        "packed": packed([3, 3, 4, length // 3, length - 5], length),
        "own_dq_pass": training(problem(2, 256, length // 3, is_causal=True)),
        "reproducible": training(problem(key_heads=2, reproducible=True)),
        "bias_and_dropout": training(problem(length=length // 3, bias=bias, dropout_rate=0.1)),
        "float32": training(problem(2, length=length // 2, dtype=np.float32)),
        "few_queries": training(problem(length=3, key_length=2 * length)),
        "few_keys": training(problem(key_length=77)),
        "paged": decoding(
            problem(8, 128, 1, key_length=4 * length, key_heads=2, key_value_seq_lengths=lengths)
        ),
        "fp8": in_fp8(problem(2, 128, is_causal=True)),
    }


def differs(result, first, is_unordered):
    """Another order of a float32 sum moves it a little, and so perhaps its final rounding."""
    bits = (lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}") for x in (result, first))
    if not is_unordered:
        return jnp.not_equal(*bits).any()
    unit = float(jnp.finfo(first.dtype).eps)
    result, first = result.astype(jnp.float32), first.astype(jnp.float32)
    return ~(abs(result - first) <= unit * abs(first) + 2.0**-18 * abs(first).max()).all()


class Repeater:
    """Counts, on the device, the calls whose results differ from those of a first, checked one."""

    def __init__(self, step, arguments, check, unordered):
        def compare(arguments, first, counts):
            results = lax.optimization_barrier(step(arguments))
            return results, {
                name: counts[name] + differs(x, first[name], name in unordered)
                for name, x in results.items()
            }

        self.compare, self.arguments = quick_jit(compare), jax.device_put(arguments)
        types = jax.eval_shape(step, arguments)
        blank = jax.device_put(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), types))
        self.counts = jax.device_put(dict.fromkeys(types, np.int32(0)))
        self.first, counts = self.compare(self.arguments, blank, self.counts)
        assert all(jax.device_get(counts).values()), "the comparison misses a difference"
        check(jax.device_get(self.first))

    def __call__(self):
        _, self.counts = self.compare(self.arguments, self.first, self.counts)


def test_mixed_calls_stay_right_and_memory_stays_level(poison, stress, sized):
    with ThreadPoolExecutor(sized(12, 2)) as pool:
        pending = {name: pool.submit(Repeater, *x) for name, x in kinds(sized(1000, 90)).items()}
    failures = {name: x.exception() for name, x in pending.items() if x.exception()}
    assert not failures, "\n".join(f"{name}: {error!r}" for name, error in failures.items())
    repeaters = {name: x.result() for name, x in pending.items()}

    stress()  # the driver's meter counts other processes too
    rng, calls, readings = np.random.default_rng(0), list(repeaters.values()), []
    for _ in range(WARM_UP_ROUNDS + ROUNDS):
        for number in rng.integers(len(calls), size=sized(1000, 10)):
            calls[number]()
        counts = jax.device_get({name: x.counts for name, x in repeaters.items()})
        assert not any(jax.tree.leaves(counts)), f"results that changed: {counts}"
        readings.append(bytes_in_use(jax.devices()[0]))

    # A leak of 256 bytes a call, XLA's least, exceeds the first. On a CPU, results blur the last.
    # On a GPU, any JAX program takes about 100 bytes of the host's a call, and frees them in bulk.
    most_growth = {"allocator": 2**20, "driver": 2**22, "host": sized(2**25, 2**26)}
    for meter in readings[0]:
        series = [x[meter] for x in readings]
        print(meter, series)
        # A buffer that is freed late may raise one reading, but a leak raises all the last ones.
        growth = min(series[-2:]) - series[WARM_UP_ROUNDS - 1]
        assert series[0] > 0 and growth <= most_growth[meter], f"{meter}: {series}"


@pytest.fixture
def grouped(poison, monkeypatch):
    """Several blocks add to its float32 sums of dk and dv."""
    if default_platform() != "gpu":
        pytest.skip("only a GPU has launch lists")
    monkeypatch.setattr(splits, "_PARTS_IN_L2", 0)
    return random_problem(2, 1000, 4, 64, key_heads=1, is_causal=True)


def test_without_the_kernels_the_poison_is_all_that_comes_out(grouped, monkeypatch):
    monkeypatch.setattr(LaunchList, "_start", lambda *_: None)
    results = run_jaxflash(grouped)
    for name in ("output", "dq"):
        assert (results[name].view(np.uint16) == 0xFFFF).all(), name


def test_sums_that_are_not_zeroed_show_the_poison_in_scratch(grouped, monkeypatch):
    launch = prepare.launch
    monkeypatch.setattr(prepare, "launch", lambda *arguments: launch(*arguments[:-1], ()))
    results = run_jaxflash(grouped)
    assert np.isnan(results.pop("dk")).all() and np.isnan(results.pop("dv")).all()
    assert_accurate(grouped, results)
