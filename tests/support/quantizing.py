"""8-bit operands and caches for a `Problem`, and the accuracy rule for attention over them."""

from dataclasses import replace

import accuracy
import jax
import jax.numpy as jnp
import numpy as np
from caches import paginate, run_paged
from compiling import quick_jit
from reference import Dense, exact_attention, random_array

import jaxflash
from jaxflash import Quantized

FP8 = jnp.float8_e4m3fn


def restored(x):
    return x.values.astype(np.float32) * x.scale if isinstance(x, Quantized) else x


def quantized(problem, query_dtype=FP8):
    """Gives operands whose heads differ in scale, and the float32 problem that they stand for."""

    def rounded(x, least, most):
        scale = np.geomspace(least, most, x.shape[2], dtype=np.float32)[:, None] / 64
        return Quantized((x.astype(np.float32) * 64).clip(-448, 448).astype(FP8), scale)

    is_fp8 = query_dtype == FP8
    operands = {
        "query": rounded(problem.query, 2, 0.5) if is_fp8 else problem.query.astype(query_dtype),
        "key": rounded(problem.key, 0.7, 1.5),
        "value": rounded(problem.value, 3, 1.1),
    }
    wide = {name: restored(x).astype(np.float32) for name, x in operands.items()}
    return operands, replace(problem, **wide)


def assert_accurate(problem, out, query_dtype=FP8):
    """The accuracy rule, with a baseline that rounds its probabilities to the query's dtype.

    It spreads each row's over FP8's range first, or it would lose most of them and set no bar.
    """
    dense = Dense(problem, np.float32, with_gradients=False)
    weights = dense.weights
    unit = np.maximum(weights.max(-1, keepdims=True), 1e-30) / 256
    baseline = ((weights / unit).astype(query_dtype).astype(np.float32) * unit) @ dense.v
    dtype = jnp.bfloat16 if query_dtype == FP8 else query_dtype
    exact = exact_attention(problem, with_gradients=False)["output"]
    baseline = baseline.swapaxes(1, 2).astype(dtype)
    unit = max(accuracy.rounding_unit(dtype), accuracy.product_unit(problem))
    assert not accuracy.violation(np.asarray(out), exact, baseline, unit)


def filled(stored, tokens):
    """A cache whose pages are the first axis of `tokens`."""
    write = quick_jit(jaxflash.write_pages)
    empty = jaxflash.empty_pages(tokens.shape, stored)
    return jax.device_get(write(empty, tokens, np.arange(len(tokens))[:, None], 0))


def assert_is_over_restored_tokens(problem, stored, page_size, is_latent=False, is_ragged=True):
    """Unused slots have NaN scales. The tokens differ in size, and one channel is an outlier."""
    dtype = problem.query.dtype
    sizes = np.exp(random_array(*problem.key.shape[:3], 1) / 2).astype(np.float32)
    key, value = problem.key * sizes, problem.value * sizes[::-1]
    key[..., 3] += 6
    value = key[..., :512] if is_latent else value
    pages = paginate(replace(problem, key=key, value=value), page_size)
    given = {name: filled(stored, pages[name]) for name in ("key_pages", "value_pages")}
    given |= dict(value_pages=None, value_dim=512) if is_latent else {}
    found = run_paged(problem, page_size, is_ragged, page_table=pages["page_table"], **given)

    key, value = (restored(filled(stored, x)) for x in (key, value))
    value = key[..., :512] if is_latent else value
    exact = exact_attention(replace(problem, key=key, value=value), with_gradients=False)
    rounded = replace(problem, key=key.astype(dtype), value=value.astype(dtype))
    unit = max(accuracy.rounding_unit(dtype), accuracy.product_unit(problem))
    baseline = accuracy.run_baseline(rounded, with_gradients=False)["output"]
    assert not accuracy.violation(found["output"], exact["output"], baseline, unit)
