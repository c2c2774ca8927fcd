"""Dense attention that shares no code with jaxflash: exact in NumPy, and plain in jax.numpy."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


@dataclass(frozen=True)
class Problem:
    """One call and its cotangents. Arrays are (batch, length, heads, dim) whatever `layout` is.

    A `scale` or `query_offset` that is a NumPy array is traced, and such a scale gets a gradient.
    The residual is asked for when it has a cotangent.
    """

    query: np.ndarray
    key: np.ndarray
    value: np.ndarray
    d_output: np.ndarray
    d_residual: np.ndarray | None = None
    scale: float | np.ndarray | None = None
    is_causal: bool = False
    query_offset: int | str | np.ndarray = 0
    layout: str = "BTNH"
    reproducible: bool = False

    @property
    def scale_value(self):
        return self.query.shape[-1] ** -0.5 if self.scale is None else float(self.scale)

    def visible(self):
        """Which keys each query sees, shaped (batch, query length, key length)."""
        (batch, query_length), key_length = self.query.shape[:2], self.key.shape[1]
        if not self.is_causal:
            return np.ones((batch, query_length, key_length), bool)
        at_end = isinstance(self.query_offset, str)
        offset = key_length - query_length if at_end else self.query_offset
        offsets = np.broadcast_to(np.asarray(offset, np.int64), (batch,))
        positions = offsets[:, None] + np.arange(query_length)
        return np.arange(key_length) <= positions[:, :, None]


def residual_dtype(dtype):
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def random_problem(
    batch,
    query_length,
    heads,
    head_size,
    *,
    key_length=None,
    key_heads=None,
    value_size=None,
    dtype=jnp.bfloat16,
    with_residual=True,
    seed=0,
    **options,
):
    """Standard normal operands and cotangents. Sizes that are not given follow the query's."""
    key_length = query_length if key_length is None else key_length
    key_heads, value_size = key_heads or heads, value_size or head_size
    rng = np.random.default_rng(seed)

    def normal(*shape, dtype=dtype):
        return rng.standard_normal(shape, residual_dtype(dtype)).astype(dtype)

    rows = (batch, query_length, heads)
    return Problem(
        query=normal(*rows, head_size),
        key=normal(batch, key_length, key_heads, head_size),
        value=normal(batch, key_length, key_heads, value_size),
        d_output=normal(*rows, value_size),
        d_residual=normal(*rows, dtype=residual_dtype(dtype)) if with_residual else None,
        **options,
    )


class _Dense:
    """Attention and its gradients in `dtype`, heads first, with key heads repeated.

    `narrow` is applied where plain attention holds an intermediate in the inputs' dtype.
    """

    def __init__(self, problem, dtype, narrow=lambda x: x):
        def heads_first(x):
            return np.ascontiguousarray(x.swapaxes(1, 2), dtype)

        self.group = problem.query.shape[2] // problem.key.shape[2]
        self.q, self.d_out = heads_first(problem.query), heads_first(problem.d_output)
        self.k = heads_first(problem.key).repeat(self.group, axis=1)
        self.v = heads_first(problem.value).repeat(self.group, axis=1)
        self.d_lse = 0 if problem.d_residual is None else heads_first(problem.d_residual)[..., None]
        scale = dtype(problem.scale_value)

        self.dots = self.q @ self.k.mT
        logits = np.where(problem.visible()[:, None], scale * self.dots, -np.inf)
        row_max = logits.max(-1, keepdims=True, initial=-np.inf)
        weights = np.exp(logits - np.where(row_max > -np.inf, row_max, 0))
        row_sum = np.where(row_max > -np.inf, weights.sum(-1, keepdims=True), 1)
        self.probs = weights / row_sum
        self.lse = (row_max + np.log(row_sum))[..., 0]

        narrow_probs, d_probs = narrow(self.probs), narrow(self.d_out @ self.v.mT)
        d_logits = self.probs * (d_probs - np.vecdot(self.probs, d_probs)[..., None] + self.d_lse)
        self.results = self.by_name(
            output=narrow_probs @ self.v,
            residual=self.lse,
            dq=scale * (d_logits @ self.k),
            dk=scale * (d_logits.mT @ self.q),
            dv=narrow_probs.mT @ self.d_out,
            dscale=np.vecdot(d_logits, self.dots).sum(),
        )

    def by_name(self, dscale, **arrays):
        """Sums the key heads' repeats, and puts length before heads again."""
        for name in ("dk", "dv"):
            batch, heads, *rest = arrays[name].shape
            arrays[name] = (
                arrays[name].reshape(batch, heads // self.group, self.group, *rest).sum(2)
            )
        return {name: x.swapaxes(1, 2) for name, x in arrays.items()} | {"dscale": np.array(dscale)}


class Exact(NamedTuple):
    """A result in float64 or wider, and the size of the terms summed to make each element."""

    value: np.ndarray
    magnitude: np.ndarray


def exact_attention(problem):
    """Returns an `Exact` for each of output, residual, dq, dk, dv and dscale."""
    # A float64 reference would round just as a float64 baseline does, and hide that one's error.
    dense = _Dense(problem, np.longdouble if problem.query.dtype == np.float64 else np.float64)
    arrays = dense.q, dense.k, dense.v, dense.d_out, dense.probs
    q, k, v, d_out, probs = (np.asarray(x, np.float64) for x in arrays)
    scale = abs(problem.scale_value)

    def typical_dots(a, b):
        """The size of each row of `a` times each row of `b`, were their directions random."""
        a_norms, b_norms = (np.linalg.norm(x, axis=-1, keepdims=True) for x in (a, b))
        return a_norms / np.sqrt(a.shape[-1]) * b_norms.mT

    d_logit_sizes = probs * (typical_dots(d_out, v) + np.float64(abs(dense.d_lse)))
    # The residual moves by the weighted mean of its logits' errors, by the relative error of the
    # sum (the 1), and by its own rounding.
    lse_sizes = scale * np.vecdot(abs(q), probs @ abs(k)) + 1 + abs(dense.lse)
    # In the scale's gradient, a row's errors share a cause, but rows are independent and add in
    # quadrature. A plain sum over rows would soon allow an error as large as the gradient.
    d_scale_rows = np.vecdot(d_logit_sizes, np.maximum(abs(dense.dots), typical_dots(q, k)))

    magnitudes = dense.by_name(
        output=probs @ abs(v),
        residual=np.where(dense.lse > -np.inf, lse_sizes, 0),
        dq=scale * (d_logit_sizes @ abs(k)),
        dk=scale * (d_logit_sizes.mT @ abs(q)),
        dv=probs.mT @ abs(d_out),
        dscale=np.linalg.norm(d_scale_rows.ravel()),
    )
    return {name: Exact(x, magnitudes[name]) for name, x in dense.results.items()}


def replay_plain_attention(problem):
    """The results of `plain_attention` and its gradients for 16-bit inputs, rounding for rounding.

    XLA takes a second to compile each new shape, which would be most of the suite's time.
    """
    dtype = problem.query.dtype
    results = _Dense(problem, np.float32, lambda x: x.astype(dtype).astype(np.float32)).results
    return results | {name: results[name].astype(dtype) for name in ("output", "dq", "dk", "dv")}


def plain_attention(query, key, value, scale, visible):
    """Attention as `jax.nn` computes it, but with zeros for a query that sees no key.

    Returns the output and the residual. Logits and softmax are in float32 or wider.
    """
    batch, length, heads, size = query.shape
    key_heads = key.shape[2]
    grouped = query.reshape(batch, length, key_heads, heads // key_heads, size)

    def product(spec, a, b):
        # Widened by hand, because XLA on the CPU lacks some products of bfloat16 into float32.
        wide = residual_dtype(a.dtype)
        return jnp.einsum(spec, a.astype(wide), b.astype(wide))

    visible = visible[:, None, None]
    sees_keys = visible.any(-1, keepdims=True)
    logits = scale * product("btkgd,bskd->bkgts", grouped, key)
    logits = jnp.where(visible | ~sees_keys, logits, -jnp.inf)
    probs = jnp.where(sees_keys, jax.nn.softmax(logits), 0).astype(value.dtype)
    residual = jnp.where(sees_keys[..., 0], jax.nn.logsumexp(logits, axis=-1), -jnp.inf)

    output = product("bkgts,bskd->btkgd", probs, value).astype(value.dtype)
    return (
        output.reshape(batch, length, heads, value.shape[-1]),
        jnp.moveaxis(residual, -1, 1).reshape(batch, length, heads),
    )
