"""The one accuracy rule, and the runs that it compares.

Against a wider reference on the same inputs, the largest error may be 2 times and the mean error
1.5 times that of plain jax.numpy attention in the same dtype, plus a floor. The floor allows for
cancellation: it is one rounding of the terms that were summed (see `reference.Exact`).
"""

import jax
import jax.numpy as jnp
import numpy as np
from reference import exact_attention, plain_attention, replay_plain_attention, residual_dtype

import jaxflash

ERROR_FACTORS = {"largest": (np.max, 2.0), "mean": (np.mean, 1.5)}


def rounding_unit(dtype):
    """16-bit results are summed in float32 and rounded once; wider ones round at every step."""
    return float(jnp.finfo(dtype).eps) * (1 if np.dtype(dtype).itemsize == 2 else 4)


def run_jaxflash(problem):
    """Returns results and gradients by name, from one jitted call on the default device."""

    def in_layout(x):
        return x.swapaxes(1, 2) if problem.layout == "BNTH" and np.ndim(x) > 2 else x

    with_residual = problem.d_residual is not None
    options = {
        "scale": problem.scale,
        "is_causal": problem.is_causal,
        "return_residual": with_residual,
        "query_offset": problem.query_offset,
        "layout": problem.layout,
        "reproducible": problem.reproducible,
    }
    traced = {name: x for name, x in options.items() if isinstance(x, np.ndarray)}

    @jax.jit
    def step(operands, traced, cotangents):
        def attend(query, key, value, scale):
            given = options | traced | ({} if scale is None else {"scale": scale})
            results = jaxflash.dot_product_attention(query, key, value, **given)
            return results if with_residual else (results, None)

        results, pullback = jax.vjp(attend, *operands, traced.get("scale"))
        return *results, *pullback(cotangents)

    operands = [in_layout(x) for x in (problem.query, problem.key, problem.value)]
    cotangents = in_layout(problem.d_output), in_layout(problem.d_residual)
    with jax.enable_x64(problem.query.dtype == np.float64):
        results = _by_name(step(operands, traced, cotangents))
    return {name: in_layout(x) for name, x in results.items()}


def run_baseline(problem):
    """Returns the same from plain attention, without compiling where it can."""
    is_16_bit = problem.query.dtype.itemsize == 2
    return replay_plain_attention(problem) if is_16_bit else run_plain_attention(problem)


def run_plain_attention(problem, visible=None):
    """Returns the same from jax.numpy on the CPU, under `visible` if that is given."""
    wide = residual_dtype(problem.query.dtype)
    d_residual = problem.d_residual
    if d_residual is None:
        d_residual = np.zeros(problem.query.shape[:3], wide)
    operands = problem.query, problem.key, problem.value, np.asarray(problem.scale_value, wide)
    visible = problem.visible() if visible is None else visible
    with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64(wide == np.float64):
        return _by_name(_plain_step(operands, visible, (problem.d_output, d_residual)))


def violations(problem, results):
    """Returns a message for each of `results` that breaks the rule, by name."""
    exact, baseline = exact_attention(problem), run_baseline(problem)
    found = {}
    for name, result in results.items():
        unit = rounding_unit(result.dtype if name == "residual" else problem.query.dtype)
        if message := _violation(result, exact[name], baseline[name], unit):
            found[name] = message
    return found


def assert_accurate(problem, results=None):
    """Checks `results` against the rule and returns them. By default they are jaxflash's."""
    results = run_jaxflash(problem) if results is None else results
    found = violations(problem, results)
    assert not found, "\n".join(f"{name}: {message}" for name, message in found.items())
    return results


def _plain_step(operands, visible, cotangents):
    results, pullback = jax.vjp(lambda *x: plain_attention(*x, visible), *operands)
    return *results, *pullback(cotangents)


# XLA may skip roundings to 16 bits, which would make the bar depend on how it fuses. Most of a
# small case's time goes on compiling, which the lower optimisation level shortens.
_plain_step = jax.jit(
    _plain_step,
    compiler_options={"xla_allow_excess_precision": False, "xla_backend_optimization_level": 0},
)


def _by_name(results):
    names = ("output", "residual", "dq", "dk", "dv", "dscale")
    return {name: np.asarray(x) for name, x in zip(names, results, strict=True) if x is not None}


def _violation(result, exact, baseline, unit):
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
