"""`return_max_logit`: exact on every forward, and the same under every transformation."""

import re
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import meshes
import numpy as np
import pytest
from accuracy import assert_accurate, make_step
from compiling import quick_jit
from kernel_choice import chosen_kernels
from reference import Dense, ScoreRecipe, random_array, random_problem

import jaxflash
from jaxflash._api import call, dense
from jaxflash._backends.cuda import device
from jaxflash._rules import primitives
from jaxflash._spec import sequences
from jaxflash._spec.call import Call
from jaxflash._spec.passes import FORWARD

FP8 = jnp.float8_e4m3fn
attend = partial(jaxflash.dot_product_attention, return_max_logit=True)


def hills(queries=200, keys=1100, group=1, dim=128, dtype=jnp.bfloat16, **options):
    """Scores rise by 1 towards the middle key, which a lagging maximum misses from either side.

    The four key heads have offsets that leave them positive, around zero, negative and huge. All
    products are small integers, so that every back end has exactly the same scores.
    """
    problem = random_problem(2, queries, 4 * group, dim, key_length=keys, key_heads=4, **options)
    rng = np.random.default_rng(0)
    query, key = (np.zeros(x.shape) for x in (problem.query, problem.key))
    query[..., :2] = 8, 64
    key[..., 0] = np.round(8 - 8 * abs(np.linspace(-1, 1, keys)))[:, None]
    key[..., 1] = 0, -1, -3, -20 if dtype == FP8 else 320
    for x in (query, key):
        x[..., -6:] = rng.integers(-1, 2, x[..., -6:].shape)
    query, key, value = (x.astype(dtype) for x in (query, key, problem.value))
    return replace(problem, query=query, key=key, value=value, scale=1 / 64)


class Scores(Dense):
    def _softmax(self, scores):
        self.peaks = scores.max(-1, initial=-np.inf)
        super()._softmax(scores)


def exact_peaks(problem):
    return Scores(problem, np.float64, with_gradients=False).peaks


def options_of(problem):
    names = "scale is_causal query_offset bias mask query_seq_lengths key_value_seq_lengths"
    names += " local_window_size segment_ids logits_soft_cap alibi_slopes sinks precision"
    names += " dropout_rate dropout_rng implementation"
    score_mod = problem.score_mod and problem.score_mod.build(None)
    return {name: getattr(problem, name) for name in names.split()} | dict(score_mod=score_mod)


def operands(problem):
    return problem.query, problem.key, problem.value


def largest(problem, **options):
    return jax.jit(partial(attend, **options_of(problem) | options))(*operands(problem))[-1]


def row_peaks(monkeypatch, problem, is_for_backward=False, **options):
    """A head's maximum would hide an error in all but one of its rows."""

    def of_rows(arrays, lengths, options, spec):
        axes = (sequences.padded(x.shape[1], n) for x, n in zip(arrays[:2], lengths, strict=True))
        is_ragged = any(x is not None for x in lengths)
        operands, spec = call.assemble(arrays, *axes, options, spec, is_ragged=is_ragged)
        if is_for_backward:
            return [primitives.forward_for_backward(Call(spec, operands)).peaks]
        return [primitives.run(FORWARD, Call(spec, operands, reads_stats=False)).peaks]

    monkeypatch.setattr(dense, "_attention", of_rows)
    return largest(problem, **options)


LENGTHS = dict(query_seq_lengths=np.int32([150, 0]), key_value_seq_lengths=np.int32([700, 1100]))
SINKS = np.float32([1e4, 2, -np.inf, 0])

# The kernel that Hopper takes, the problem, and more arguments. Keys are split only where they say.
FORWARDS = {
    "plain": ("sm90/forward", {}, {}),
    "training": ("sm90/forward", dict(queries=130, keys=4200), dict(is_for_backward=True)),
    "padding and sinks": ("sm90/forward", dict(dim=64, sinks=SINKS, **LENGTHS), {}),
    "packed heads": ("sm90/forward", dict(group=2, is_causal=True, query_offset="end"), {}),
    "no lag": ("sm90/forward", dict(dim=256, dropout_rate=0.5, dtype=jnp.float16), {}),
    "split": ("sm90/forward", dict(sinks=SINKS, **LENGTHS), dict(num_splits=3)),
    "decoding": ("sm90/forward", dict(queries=1, keys=5200, group=2), dict(num_splits=40)),
    "float32": ("sm90/forward", dict(dim=64, dtype=np.float32), {}),
    "fp8": ("sm90/forward_fp8", dict(dtype=FP8, sinks=SINKS), {}),
    "short": ("sm80/short_forward", dict(queries=49, keys=49, dim=32, sinks=SINKS), {}),
    "wide": ("sm90/sliced_forward", dict(dim=320, sinks=SINKS, **LENGTHS), {}),
    "highest": ("sm80/forward", dict(dim=64, dtype=np.float32, precision="highest"), {}),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_every_row_is_exact(backend, monkeypatch, name):
    kernel, sizes, options = FORWARDS[name]
    problem = hills(**sizes)
    with chosen_kernels() as chosen:
        peaks = row_peaks(monkeypatch, problem, **dict(num_splits=1) | options)
    np.testing.assert_array_equal(peaks, exact_peaks(problem))
    if backend == "gpu" and device.card().runs_hopper_kernels:
        assert kernel in chosen


def halved(score, element, batch, head, query, key):
    return jnp.where(key % 7 == 0, -jnp.inf, score / 2 + head)


HALVED = ScoreRecipe(lambda _: lambda score, *at: halved(score, None, *at), halved)
SCORE_OPTIONS = {
    "every term": dict(
        logits_soft_cap=20.0,
        bias=random_array(4, 70, 300),
        alibi_slopes=np.float32([0.5, 0.1, 0.01, 0]),
        segment_ids=(np.int32([np.arange(70) // 30 - 1] * 2), np.int32([np.arange(300) % 2] * 2)),
        sinks=np.full(4, 50, np.float32),
    ),
    "score_mod": dict(score_mod=HALVED, scale=-0.3),
}


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("name", SCORE_OPTIONS)
def test_it_is_the_largest_finished_score(backend, name, implementation):
    problem = random_problem(2, 70, 4, 64, key_length=300, key_heads=2, **SCORE_OPTIONS[name])
    problem.key[0, 36] *= 8  # an outlier
    found = largest(problem, implementation=implementation)
    assert (found.shape, found.dtype) == ((2, 4), np.float32)
    # Of a float32 sum of 64 products. The hardware's tanh would err by 5e-4.
    np.testing.assert_allclose(found, exact_peaks(problem).max(-1), rtol=1e-5)


@pytest.mark.parametrize(
    "options", [dict(num_splits=1), dict(num_splits=2), dict(implementation="xla")], ids=str
)
def test_nothing_visible_nan_and_the_lowest_float(backend, options):
    lowest = np.finfo(np.float32).min
    bias = np.zeros((4, 1, 300), np.float32)
    bias[0], bias[1], bias[2, :, 200] = -np.inf, lowest, np.nan
    problem = hills(70, 300, dim=64, bias=bias, sinks=SINKS, query_seq_lengths=np.int32([60, 0]))
    problem.query[:, 60:] = np.nan
    expected = [[-np.inf, lowest, np.nan, exact_peaks(problem)[0, 3].max()], [-np.inf] * 4]
    np.testing.assert_array_equal(largest(problem, **options), expected)


def test_the_other_results_stay_accurate(backend):
    problem = random_problem(2, 200, 4, 128, key_length=600, is_causal=True, query_offset="end")
    problem = replace(problem, sinks=np.float32([3, 2, -1, 0]))
    problem.query[..., 0], problem.key[..., :2, 0] = 4, -12  # two heads' maxima are negative
    step, arguments = make_step(problem, lambda **given: attend(**given)[:2])
    assert_accurate(problem, jax.device_get(quick_jit(step)(arguments)))


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_packed_sequences_have_a_row_each(backend, implementation):
    offsets = np.int32([3, 4, 4, 128, 130, 600, 640])
    query, key, value = (x[0] for x in operands(hills(650, 650, dim=64)))
    # Every run of rows holds some sequence's largest.
    query[[3, 127, 128, 300, 639], :, 0] = np.array([[16], [32], [24], [64], [40]])
    query[:3], query[640:] = np.nan, np.nan
    varlen = partial(jaxflash.varlen_attention, scale=1 / 64, implementation=implementation)
    run = jax.jit(lambda x: varlen(query, key, value, x, x, return_max_logit=True)[1])
    scores = np.einsum("qhd,khd->hqk", query.astype(float), key.astype(float), optimize=True) / 64
    spans = map(slice, offsets[:-1], offsets[1:])
    expected = [scores[:, x, x].max((1, 2), initial=-np.inf) for x in spans]
    np.testing.assert_array_equal(run(offsets), expected)
    assert np.isnan(run(offsets + 20)).all()  # past the last token


@pytest.fixture(scope="module")
def small():
    problem = hills(24, 24, dim=16, dtype=np.float32, is_causal=True)
    return problem, exact_peaks(problem).max(-1)


SMALL = dict(scale=1 / 64, is_causal=True)


def test_shapes_follow_the_batch_axes(on_cpu, small):
    problem, expected = small
    arrays, equal = operands(problem), np.testing.assert_array_equal
    out, residual, found = attend(*(x[0] for x in arrays), return_residual=True, **SMALL)
    assert (out.shape, residual.shape) == ((24, 4, 16), (24, 4))
    equal(found, expected[0])
    assert found.shape == (4,)
    stacked = (np.stack([x, x[::-1]]).swapaxes(-3, -2) for x in arrays)
    equal(attend(*stacked, layout="BNTH", **SMALL)[1], [expected, expected[::-1]])
    fused = partial(jaxflash.qkv_attention, return_max_logit=True, **SMALL)
    equal(fused(np.concatenate(arrays, 2))[1], expected)
    assert fused(np.concatenate(arrays, 2)[0])[1].shape == (4,)
    for rows in ((0, 24), (24, 0)):
        empty = arrays[0][:, : rows[0]], *(x[:, : rows[1]] for x in arrays[1:])
        equal(attend(*empty)[1], np.full((2, 4), -np.inf))


@pytest.mark.parametrize(
    "options", [{}, dict(forward_mode=True), dict(implementation="xla")], ids=str
)
def test_it_has_no_gradient(on_cpu, small, options):
    problem, expected = small

    def loss(query, return_max_logit):
        results = attend(
            query, *operands(problem)[1:], return_max_logit=return_max_logit, **SMALL, **options
        )
        out, found = results if return_max_logit else (results, 0)
        return jnp.sum(out**2) + jnp.sum(found), found

    step = jax.grad(jax.checkpoint(loss, static_argnums=1), has_aux=True)
    (dq, found), (plain_dq, _) = jax.jit(lambda x: (step(x, True), step(x, False)))(problem.query)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(dq, plain_dq)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
def test_nor_a_tangent(backend, small, dtype):
    problem, expected = small
    query, key, value = (x.astype(dtype) for x in operands(problem))

    def loss(query):
        out, found = attend(query, key, value, **SMALL)
        return jnp.sum(out**2), found

    @jax.jit
    def tangents(x):
        return [jax.jvp(f, [x], [x]) for f in (loss, jax.grad(loss, has_aux=True))]

    for (_, found), (moved, tangent) in tangents(query):
        np.testing.assert_array_equal(found, expected)
        assert moved.any() and not tangent.any()


def test_a_policy_still_spares_the_second_forward(on_cpu, small):
    policy = jax.checkpoint_policies.save_only_these_names("jaxflash_output", "jaxflash_stats")

    @partial(jax.checkpoint, policy=policy)
    def loss(x):
        out, found = attend(x, x, x)
        return jnp.sum(out**2) * found.max()

    text = jax.jit(jax.grad(loss)).lower(small[0].query).as_text()
    assert text.count("custom_call @jaxflash_cpu_forward") == 1


def test_rows_that_see_nothing_do_not_trip_debug_infs(on_cpu, small):
    def loss(x):
        out, found = attend(x, x, x, query_seq_lengths=np.int32([5, 9]))
        return out.sum(), found

    with jax.debug_infs(True):
        assert np.isfinite(jax.grad(loss, has_aux=True)(small[0].query)[1]).all()


@pytest.mark.parametrize("kind", ["automatic", "explicit"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_shards_exchange_nothing(small, kind, is_packed):
    (problem, expected), mesh = small, meshes.make_mesh(kind, (1, 4) if is_packed else (2, 2))
    arrays, function, spec = operands(problem), attend, jax.P("batch", "heads")
    if is_packed:
        offsets = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], np.int32([0, 24, 48]))
        function = partial(jaxflash.varlen_attention, return_max_logit=True, **offsets)
        arrays, spec = [x.reshape(48, 4, 16) for x in arrays], jax.P(None, "heads")

    def loss(*arrays):
        out, found = function(*arrays, **SMALL)
        return out.sum(), found

    with jax.set_mesh(mesh):
        arrays = jax.device_put(arrays, spec if is_packed else meshes.ROWS)
        step = jax.jit(jax.grad(loss, has_aux=True)).lower(*arrays).compile()
        found = step(*arrays)[1]
    np.testing.assert_array_equal(found, expected)
    assert found.sharding.is_equivalent_to(jax.NamedSharding(mesh, spec), 2)
    assert not re.search(f"{meshes.GATHERS}|all-reduce", step.as_text())


def test_what_it_refuses(small):
    arrays = operands(small[0])
    with pytest.raises(ValueError, match="`return_max_logit` is True, but `low_precision` is True"):
        attend(*arrays, low_precision=True)
    with pytest.raises(TypeError, match="`return_max_logit` is"):
        attend(*arrays, return_max_logit="yes")
