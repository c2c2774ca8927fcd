"""Ring attention, on four virtual CPU devices."""

import dataclasses
import functools
import itertools
import math
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import assert_accurate
from calls import equations
from compiling import quick_jit
from fresh_process import run_python
from rings import (
    PER_HEAD,
    documents,
    loops,
    mesh_of,
    over_mesh,
    problem_of,
    run,
    run_mapped,
    training_step,
)

import jaxflash
from jaxflash import _masks
from jaxflash._api.ring import reach, schedules
from jaxflash._spec.layout import Sizes

pytestmark = pytest.mark.usefixtures("on_cpu")

CASES = {
    "no mask, other keys": dict(key_length=4 * 11, with_residual=False, dtype=np.float16),
    "causal, odd length, every option": dict(
        is_causal=True,
        segment_ids=documents(4 * 19),
        scale=np.array(-0.3, np.float32),
        logits_soft_cap=3.0,
        layout="BNTH",
        dtype=np.float32,
        **PER_HEAD,
    ),
    "causal, one token each": dict(length=4, is_causal=True, dtype=np.float64),
    "window on both sides": dict(
        local_window_size=(19, 1), segment_ids=(documents(4 * 19), documents(4 * 19)[::-1])
    ),
    "only another device's keys": dict(local_window_size=0, query_offset=-38),
    "traced window and offsets": dict(
        local_window_size=(np.array(25), np.array(3)), query_offset=np.array([-30, 41])
    ),
    "nothing visible": dict(local_window_size=2, query_offset=1000, sinks=PER_HEAD["sinks"]),
    "no keys": dict(key_length=0, is_causal=True),
}


@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients_are_those_of_the_whole_sequence(case):
    problem = problem_of(**CASES[case])
    assert_accurate(problem, run(problem))


def test_several_tiles_on_an_odd_ring(backend):
    """An axis of vmap stands for the devices, so that one GPU can run it."""
    problem = problem_of(3 * 150, is_causal=True, reproducible=True)
    results = run_mapped(problem, lambda step: quick_jit(jax.vmap(step, axis_name="ring")))
    assert_accurate(problem, results)


def test_what_lies_past_a_length_has_no_effect():
    problem = problem_of(
        key_length=4 * 24,
        local_window_size=(40, 0),
        query_offset="end",
        query_seq_lengths=np.array([30, 100], np.int32),
        key_value_seq_lengths=np.array([85, 50], np.int32),
        scale=np.array(0.2, np.float32),
        sinks=PER_HEAD["sinks"],
    )
    queries, keys = (x[..., None, None] for x in problem.within_lengths())
    used = dict(query=queries, d_output=queries, key=keys, value=keys)
    spoiled = {
        name: np.where(x, getattr(problem, name), np.array(np.nan, jnp.bfloat16))
        for name, x in used.items()
    }
    assert_accurate(problem, run(dataclasses.replace(problem, **spoiled)))


def test_huge_scores_keep_their_weights():
    """At 2**30, a float32 log-sum-exp cannot tell how many keys a block has."""
    problem = problem_of(dtype=np.float32, scale=2.0**26, local_window_size=(20, 0))
    ones = dict(query=np.ones_like(problem.query), key=np.ones_like(problem.key))
    problem = dataclasses.replace(problem, **ones)
    results = run(problem)
    assert_accurate(problem, {name: results[name] for name in ("output", "residual", "dv")})


def test_a_tuple_of_axes_keeps_its_own_order():
    problem = problem_of(local_window_size=(25, 0))
    assert_accurate(problem, run(problem, over_mesh(mesh_of(x=2, y=2), tokens=("y", "x"))))


@pytest.mark.parametrize("other_axis", ["batch", "heads"])
def test_another_axis_may_shard_the_rest(other_axis):
    problem = problem_of(
        scale=np.array(0.3, np.float32), query_offset=np.array([3, -5]), **PER_HEAD
    )
    attention = over_mesh(mesh_of(ring=2, other=2), **{other_axis: "other"})
    assert_accurate(problem, run(problem, attention))


def test_pmap_with_vmap_for_the_batch():
    problem = problem_of(length=3 * 7, local_window_size=(5, 0), with_residual=False)
    devices = jax.devices("cpu")[:3]
    results = run_mapped(problem, lambda step: jax.pmap(jax.vmap(step), "ring", devices=devices))
    assert_accurate(problem, results)


def test_devices_only_pass_shards_on():
    text = training_step(is_causal=True).lower().compile().as_text()
    assert "collective-permute" in text
    assert not re.search("all-gather|all-to-all|all-reduce", text)
    assert not re.search(r"[\[,]4096[\],]", text)


SCRATCH_BYTES = """
from rings import training_step
for devices in (4, 8):
    compiled = training_step(devices, is_causal=True).lower().compile()
    print(compiled.memory_analysis().temp_size_in_bytes)
"""


def test_memory_does_not_grow_with_the_number_of_devices():
    small_bytes, large_bytes = map(int, run_python(SCRATCH_BYTES, JAX_NUM_CPU_DEVICES=8).split())
    block_of_keys = 2 * 1024 * 2 * 64 * 2
    assert large_bytes < small_bytes + block_of_keys / 2


@pytest.mark.parametrize(("names", "trips"), [(("jaxflash_output", "jaxflash_stats"), 2), ((), 3)])
def test_a_checkpoint_policy_spares_the_second_forward_trip(names, trips):
    @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names(*names))
    def loss(x):
        return over_mesh(mesh_of(ring=4))(query=x, key=x, value=x).sum()

    jaxpr = jax.make_jaxpr(jax.value_and_grad(loss))(np.zeros((1, 8, 1, 8), np.float32))
    assert sum(x.primitive.name == "scan" for x in equations(jaxpr)) == trips


def test_within_a_step_transfers_and_kernels_do_not_wait_for_each_other():
    forward, backward = loops(is_causal=True)
    for loop, transfers in ((forward, 4), (backward, 8)):
        made_by, seen = {}, []
        for equation in loop.params["jaxpr"].eqns:
            before = set().union(*(made_by.get(id(x), ()) for x in equation.invars))
            name = equation.primitive.name
            own = {name} & {"ppermute", "cond"}  # each kernel is in a cond, and adds to its sums
            assert not (own and before - (own & {"cond"})), f"{name} waits for {before}"
            made_by |= {id(x): before | own for x in equation.outvars}
            seen += own
        assert (seen.count("ppermute"), len(seen)) == (transfers, transfers + 4)


@pytest.mark.parametrize(("left", "steps"), [(0, 1), (1024, 2), (1025, 3)])
def test_steps_that_a_window_hides_are_not_run(left, steps):
    """The last step of each pass follows its loop."""
    found = [x.params["length"] + 1 for x in loops(is_causal=True, local_window_size=(left, None))]
    assert found == ([steps, steps] if steps > 1 else [])


def visible_scores(devices, query_length, key_length, left, right, offset=0):
    """How many the schedule gives each device at each step, and how many there are in all."""
    sizes = Sizes((2,), 2, 2, query_length, key_length, 8, 8)
    window = _masks.Window(*(None if x == math.inf else x for x in (left, right)))
    meets = reach.shards_that_meet(window, offset, sizes, devices)
    may_mirror = reach.is_lopsided(window, devices * key_length)
    schedule = schedules.plan({"ring": devices}, sizes, meets, may_mirror)
    queries, keys = np.indices((devices * query_length, devices * key_length))
    visible = (queries + offset - left <= keys) & (keys <= queries + offset + right)

    def tokens(device, length):
        spans = schedule.spans(device % devices, length)
        return np.concatenate([x.start + np.arange(x.size) for x in spans])

    counts = [
        visible[tokens(device, query_length)][:, tokens(device - shift, key_length)].sum()
        for shift in schedule.shifts
        for device in range(devices)
    ]
    return np.reshape(counts, (-1, devices)), visible.sum()


@pytest.mark.parametrize("devices", [2, 3, 4, 8])
@pytest.mark.parametrize("length", [32, 33])
def test_causal_work_is_balanced_at_every_step(devices, length):
    counts, total = visible_scores(devices, length, length, math.inf, 0)
    assert counts.sum() == total
    one_row = length * (length % 2)
    assert (np.ptp(counts, axis=1) <= one_row).all()


def test_schedules_cover_every_visible_score_once_and_neither_start_nor_end_idle():
    sides = -4, 0, 1, 3, 4, 7, math.inf
    for case in itertools.product((1, 2, 5), (1, 3), (3, 4), sides, sides, (-7, 0, 2)):
        if case[3] + case[4] < 0:  # such a window is refused
            continue
        counts, total = visible_scores(*case)
        assert counts.sum() == total, case
        if 0 < len(counts) < case[0]:
            assert counts[0].any() and counts[-1].any(), case


@pytest.mark.skipif(sys.platform != "linux", reason="the CUDA handler needs Linux")
def test_it_lowers_for_cuda(hopper, no_compiler):
    text = training_step(is_causal=True).lower(lowering_platforms=("cuda",)).as_text()
    assert "custom_call @jaxflash_cuda_launch" in text
    assert "collective_permute" in text
    assert "jaxflash_cpu" not in text


@pytest.mark.parametrize(
    ("axis_name", "message"),
    [
        ("rung", "'rung', but no such axis"),
        (None, "None, but no such axis"),
        ((), r"\(\), but must name one or more"),
        (["ring"], r"\['ring'\], but must name"),
        (("ring", "ring"), ".* different axes"),
    ],
)
def test_a_wrong_axis_name_is_named(axis_name, message):
    x = np.zeros((4, 2, 8, 2, 8), np.float32)
    attend = functools.partial(jaxflash.ring_attention, axis_name=axis_name)
    with pytest.raises(ValueError, match=f"`axis_name` is {message}.*inside `jax.shard_map`"):
        jax.vmap(attend, axis_name="ring")(x, x, x)


def test_a_sequence_too_long_in_all_is_refused():
    with pytest.raises(ValueError, match="`query` has length 268435456 on each of 4 devices"):
        training_step(length=2**28)
