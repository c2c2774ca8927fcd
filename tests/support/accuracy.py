"""The one accuracy rule, and the runs that it compares.

Against a wider reference on the same inputs, the largest error may be 2 times and the mean error
1.5 times that of plain jax.numpy attention in the same dtype, plus a floor. The floor allows for
cancellation: it is one rounding of the terms that were summed (see `reference.Exact`).
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from compiling import QUICKLY, default_platform, quick_jit
from mask_recipes import Recipe
from reference import (
    GRADIENT_NAMES,
    ScoreRecipe,
    exact_attention,
    plain_attention,
    plain_constants,
    replay_plain_attention,
    residual_dtype,
)

import jaxflash

ERROR_FACTORS = {"largest": (np.max, 2.0), "mean": (np.mean, 1.5)}
ARRAYS = ("query", "key", "value", "d_output", "d_residual")
_PER_KEY = ("key", "value", "dk", "dv")
_OPTION_GRADIENTS = GRADIENT_NAMES | {"table": "dtable"}


def rounding_unit(dtype):
    """16-bit results are summed in float32 and rounded once; wider ones round at every step."""
    return float(jnp.finfo(dtype).eps) * (1 if np.dtype(dtype).itemsize == 2 else 4)


def product_unit(problem):
    """At the default precision, a GPU multiplies 16 bits of a float32. TF32 has 11."""
    is_short = problem.query.dtype == np.float32 and problem.precision is None
    return 2.0**-14 if is_short and default_platform() == "gpu" else 0.0


def options_of(problem):
    """The keyword arguments of its call to `dot_product_attention`."""
    names = {field.name for field in dataclasses.fields(problem)}
    options = {name: getattr(problem, name) for name in names - {*ARRAYS, "constant", "spare_rows"}}
    for name in ("precision", "score_mod", "table"):
        if options[name] is None:
            del options[name]
    if isinstance(problem.mask, Recipe):
        options["mask"] = problem.mask.build(jaxflash.masks)
    return options | {"return_residual": problem.d_residual is not None}


def with_score_mod(options):
    """Builds the function from its recipe and its table."""
    options = dict(options)
    if isinstance(recipe := options.get("score_mod"), ScoreRecipe):
        options["score_mod"] = recipe.build(options.pop("table", None))
    return options


def make_step(problem, attention=jaxflash.dot_product_attention, options=None):
    """Returns a function that gives results and gradients by name, and its one argument.

    That is a dict of the problem's arrays and traced options.
    """
    options = options_of(problem) if options is None else options
    traced = {
        name: x
        for name, x in options.items()
        if any(isinstance(leaf, np.ndarray | np.generic) for leaf in jax.tree.leaves(x))
    }
    gradient_names = {"query": "dq", "key": "dk", "value": "dv"} | {
        option: name
        for option, name in _OPTION_GRADIENTS.items()
        if isinstance(options.get(option), np.ndarray) and option not in problem.constant
    }

    def step(arguments):
        given = options | arguments
        cotangents = given.pop("d_output"), given.pop("d_residual")

        def attend(moving):
            results = attention(**with_score_mod(given | moving))
            return results if options["return_residual"] else (results, None)

        (output, residual), pullback = jax.vjp(attend, {x: given[x] for x in gradient_names})
        results = {gradient_names[x]: d_x for x, d_x in pullback(cotangents)[0].items()}
        return results | {"output": output} | ({} if residual is None else {"residual": residual})

    return step, {name: getattr(problem, name) for name in ARRAYS} | traced


def run_jaxflash(problem):
    """Returns results and gradients by name, from one jitted call on the default device."""
    with jax.enable_x64(problem.query.dtype == np.float64):
        return _run_padded(problem) if problem.spare_rows is None else _run_packed(problem)


def _with_rows(arrays):
    return {name: x for name, x in arrays.items() if name not in _OPTION_GRADIENTS.values()}


def _run_padded(problem):
    def in_layout(x):
        return x.swapaxes(1, 2) if problem.layout == "BNTH" and x is not None else x

    step, arguments = make_step(problem)
    arguments |= {name: in_layout(arguments[name]) for name in ARRAYS}
    results = jax.device_get(quick_jit(step)(arguments))
    return results | {name: in_layout(x) for name, x in _with_rows(results).items()}


def make_packed_step(problem):
    """Like `make_step`, for a problem with `spare_rows`. Those hold NaN."""
    before, after = problem.spare_rows
    options = options_of(problem)
    for name in ("bias", "segment_ids"):
        assert options.pop(name) is None, f"packed tokens take no {name}"
    for name in ("query_seq_lengths", "key_value_seq_lengths", "layout"):
        del options[name]
    for name, lengths in zip(("cu_seqlens_q", "cu_seqlens_k"), problem.lengths(), strict=True):
        options[name] = np.cumsum([before, *lengths], dtype=np.int32)

    def pack(name, x):
        tokens = x[problem.within_lengths()[name in _PER_KEY]]
        return np.pad(tokens, [(before, after)] + [(0, 0)] * (x.ndim - 2), constant_values=np.nan)

    step, arguments = make_step(problem, jaxflash.varlen_attention, options)
    return step, arguments | {x: pack(x, arguments[x]) for x in ARRAYS if arguments[x] is not None}


def _run_packed(problem):
    """Spare rows must come out empty. The results are padded again."""
    before, after = problem.spare_rows

    def unpack(name, x):
        used, end = problem.within_lengths()[name in _PER_KEY], len(x) - after
        empty = -np.inf if name == "residual" else 0
        assert (x[:before] == empty).all(), f"{name} is not {empty} before the first sequence"
        assert (x[end:] == empty).all(), f"{name} is not {empty} after the last sequence"
        padded = np.full(used.shape + x.shape[1:], empty, x.dtype)
        padded[used] = x[before:end]
        return padded

    step, arguments = make_packed_step(problem)
    results = jax.device_get(quick_jit(step)(arguments))
    return results | {name: unpack(name, x) for name, x in _with_rows(results).items()}


def run_baseline(problem, with_gradients=True):
    """Returns the same from plain attention, without compiling where it can."""
    if problem.query.dtype.itemsize == 2 or problem.score_mod:
        return replay_plain_attention(problem, with_gradients)
    return run_plain_attention(problem)


def run_plain_attention(problem):
    """Returns the same from jax.numpy on the CPU."""
    wide = residual_dtype(problem.query.dtype)
    d_residual = problem.d_residual
    if d_residual is None:
        d_residual = np.zeros(problem.query.shape[:3], wide)
    operands = problem.query, problem.key, problem.value, np.asarray(problem.scale_value, wide)
    operands += problem.bias, problem.alibi_slopes, problem.sinks
    constants = plain_constants(problem)
    with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64(wide == np.float64):
        return _by_name(_plain_step(operands, constants, (problem.d_output, d_residual)))


def violations(problem, results):
    """Returns a message for each of `results` that breaks the rule, by name."""
    has_gradients = not results.keys() <= {"output", "residual"}
    exact, baseline = (x(problem, has_gradients) for x in (exact_attention, run_baseline))
    found = {}
    for name, result in results.items():
        unit = rounding_unit(result.dtype if name == "residual" else problem.query.dtype)
        if message := violation(
            result, exact[name], baseline[name], max(unit, product_unit(problem))
        ):
            found[name] = message
    return found


def assert_accurate(problem, results=None):
    """Checks `results` against the rule and returns them. By default they are jaxflash's."""
    results = run_jaxflash(problem) if results is None else results
    found = violations(problem, results)
    assert not found, "\n".join(f"{name}: {message}" for name, message in found.items())
    return results


def assert_same_bits(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for (path, a), b in zip(jax.tree.leaves_with_path(first), jax.tree.leaves(second), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), path
        as_bytes = (np.frombuffer(x.tobytes(), np.uint8) for x in (a, b))
        np.testing.assert_array_equal(*as_bytes, err_msg=str(path))


def _plain_step(operands, constants, cotangents):
    results, pullback = jax.vjp(functools.partial(plain_attention, **constants), *operands)
    return *results, *pullback(cotangents)


# XLA may skip roundings to 16 bits, which would make the bar depend on how it fuses.
_plain_step = jax.jit(_plain_step, compiler_options=QUICKLY | {"xla_allow_excess_precision": False})


def _by_name(results):
    names = ("output", "residual", "dq", "dk", "dv", *GRADIENT_NAMES.values())
    return {name: np.asarray(x) for name, x in zip(names, results, strict=True) if x is not None}


def violation(result, exact, baseline, unit):
    if (result.shape, result.dtype) != (baseline.shape, baseline.dtype):
        return f"is {result.dtype}{result.shape}, not {baseline.dtype}{baseline.shape}"
    if result.size == 0:
        return None
    result, baseline = result.astype(np.float64), baseline.astype(np.float64)

    # Where nothing was summed, as for a query that sees no key, there is no rounding to excuse.
    empty_sum = exact.magnitude == 0
    if (wrong := np.where(empty_sum, result != exact.value, ~np.isfinite(result))).any():
        at = _index_of_largest(wrong)
        return f"{wrong.sum()} elements such as {result[at]} at {at}, for {exact.value[at]}"

    def errors(x):
        return abs(np.where(empty_sum, 0, x) - np.where(empty_sum, 0, exact.value))

    error, baseline_error = errors(result), errors(baseline)
    assert np.isfinite(baseline_error).all(), "the baseline overflows, so the rule sets no bar"
    for label, (reduce, factor) in ERROR_FACTORS.items():
        floor = unit * reduce(exact.magnitude)
        if reduce(error) > factor * reduce(baseline_error) + floor:
            return (
                f"{label} error {reduce(error):.3g} exceeds {factor} x {reduce(baseline_error):.3g}"
                f" + {floor:.3g}; worst at {_index_of_largest(error)} of {error.shape}"
            )
    return None


def _index_of_largest(x):
    return tuple(int(i) for i in np.unravel_index(np.argmax(x), np.shape(x)))
