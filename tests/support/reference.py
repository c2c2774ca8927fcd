"""Dense attention that shares no code with jaxflash: exact in NumPy, and plain in jax.numpy."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import dropout_reference
import jax
import jax.numpy as jnp
import mask_recipes
import numpy as np
from compiling import QUICKLY

# The options that have a gradient, and its name among the results.
GRADIENT_NAMES = {"scale": "dscale", "bias": "dbias", "alibi_slopes": "dslopes", "sinks": "dsinks"}
# On some platforms, NumPy has nothing finer to judge float64 by.
CAN_JUDGE_FLOAT64 = np.finfo(np.longdouble).eps < np.finfo(np.float64).eps


class ScoreRecipe(NamedTuple):
    """A score function that reads at most one element of `Problem.table` for each score."""

    build: Callable  # from the table to the `score_mod` under test
    formula: Callable  # of (score, element, batch, head, query, key): whole arrays, in jax.numpy
    offsets: Callable | None = None  # of (batch, head, query, key): into the flat table, in NumPy


@functools.partial(jax.jit, static_argnums=0, compiler_options=QUICKLY)
def _with_slopes(formula, scores, elements, *indices):
    values, pullback = jax.vjp(lambda *x: formula(*x, *indices), scores, elements)
    return values, *pullback(jnp.ones_like(values))


@dataclass(frozen=True)
class Problem:
    """One call and its cotangents. Arrays are (batch, length, heads, dim) whatever `layout` is.

    Options that are NumPy arrays are traced, and get a gradient if they can, unless `constant`
    names them. The residual is asked for when it has a cotangent.

    With `spare_rows`, the call goes to `varlen_attention`: the examples are cut to their lengths
    and laid end to end, with that many unused rows before and after them.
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
    bias: np.ndarray | None = None
    mask: np.ndarray | mask_recipes.Recipe | None = None
    query_seq_lengths: np.ndarray | None = None
    key_value_seq_lengths: np.ndarray | None = None
    local_window_size: int | tuple | None = None
    segment_ids: np.ndarray | tuple | None = None
    logits_soft_cap: float | None = None
    alibi_slopes: np.ndarray | None = None
    sinks: np.ndarray | None = None
    score_mod: ScoreRecipe | None = None
    table: np.ndarray | None = None
    dropout_rate: float = 0.0
    dropout_rng: np.ndarray | None = None
    dropout_broadcast: bool = False
    implementation: str | None = None
    precision: str | None = None
    constant: tuple[str, ...] = ()
    spare_rows: tuple[int, int] | None = None

    @property
    def scale_value(self):
        return self.query.shape[-1] ** -0.5 if self.scale is None else float(self.scale)

    @property
    def dropout_gain(self):
        return 1 / (1 - self.dropout_rate) if self.dropout_rate < 1 else 0.0

    def lengths(self):
        """Of each example's queries, and of its keys."""
        pairs = (self.query_seq_lengths, self.query), (self.key_value_seq_lengths, self.key)
        return [
            np.full(len(x), x.shape[1] if given is None else given, np.int64).clip(0, x.shape[1])
            for given, x in pairs
        ]

    def within_lengths(self):
        """Booleans shaped (batch, query length), and (batch, key length)."""
        pairs = zip((self.query, self.key), self.lengths(), strict=True)
        return [np.arange(x.shape[1]) < lengths[:, None] for x, lengths in pairs]

    def positions(self):
        """Of the queries among the keys, shaped (batch, 1, query length, 1)."""
        query_lengths, key_lengths = self.lengths()
        at_end = isinstance(self.query_offset, str)
        offset = key_lengths - query_lengths if at_end else self.query_offset
        offsets = np.full(len(self.query), offset, np.int64)
        return offsets[:, None, None, None] + np.arange(self.query.shape[1])[:, None]

    def visible(self):
        """Which keys each query sees, shaped (batch, heads or 1, query length, key length)."""
        recipes = [mask_recipes.causal()] if self.is_causal else []
        if (window := self.local_window_size) is not None:
            sides = window if isinstance(window, tuple) else (window, window)
            recipes.append(mask_recipes.window(*sides))
        if self.segment_ids is not None:
            recipes.append(mask_recipes.segments(self.segment_ids))
        if self.mask is not None:
            is_recipe = isinstance(self.mask, mask_recipes.Recipe)
            recipes.append(self.mask if is_recipe else mask_recipes.array(self.mask))
        if self.bias is not None:
            recipes.append(mask_recipes.array(self.bias != -np.inf))
        queries, keys = self.within_lengths()
        visible = queries[:, None, :, None] & keys[:, None, None]
        for recipe in recipes:
            visible = visible & recipe.visible(self.positions(), self.key.shape[1])
        return visible

    def distances(self, dtype):
        return abs(self.positions() - np.arange(self.key.shape[1])).astype(dtype)

    @functools.cached_property
    def kept(self):
        """Which scores survive dropout."""
        seeds_shape = (1, 1) if self.dropout_broadcast else self.query.shape[::2]
        return dropout_reference.kept(
            self.dropout_rng, self.dropout_rate, seeds_shape, self.positions(), self.key.shape[1]
        )


def residual_dtype(dtype):
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def random_array(*shape, dtype=np.float32, seed=1):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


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

    if options.get("dropout_rate"):
        options.setdefault("dropout_rng", dropout_reference.dropout_key(seed))
    rows = (batch, query_length, heads)
    return Problem(
        query=normal(*rows, head_size),
        key=normal(batch, key_length, key_heads, head_size),
        value=normal(batch, key_length, key_heads, value_size),
        d_output=normal(*rows, value_size),
        d_residual=normal(*rows, dtype=residual_dtype(dtype)) if with_residual else None,
        **options,
    )


def _sum_to(x, shape):
    """Undoes a broadcast of `shape` to the scores."""
    full = (1,) * (4 - len(shape)) + shape
    return x.sum(tuple(axis for axis in range(4) if full[axis] == 1)).reshape(shape)


def _per_head(values, dtype):
    return values.astype(dtype)[:, None, None]


class Dense:
    """Attention and its gradients in `dtype`, heads first, with key heads repeated.

    `narrow` is applied where plain attention holds an intermediate in the inputs' dtype.
    """

    def __init__(self, problem, dtype, narrow=lambda x: x, with_gradients=True):
        def heads_first(x):
            return np.ascontiguousarray(x.swapaxes(1, 2), dtype)

        self.problem, self.dtype = problem, dtype
        self.group = problem.query.shape[2] // problem.key.shape[2]
        self.q, self.d_out = heads_first(problem.query), heads_first(problem.d_output)
        self.k = heads_first(problem.key).repeat(self.group, axis=1)
        self.v = heads_first(problem.value).repeat(self.group, axis=1)
        self.d_lse = 0 if problem.d_residual is None else heads_first(problem.d_residual)[..., None]
        self.scale = dtype(problem.scale_value)
        self.dots = self.q @ self.k.mT
        self._softmax(self._scores())
        self.weights = narrow(self.drop(self.probs))
        self.output = self.weights @ self.v
        self.results = self.like_operands(output=self.output, residual=self.lse)
        if with_gradients:
            self._differentiate(narrow)

    def _scores(self):
        problem, scores = self.problem, self.scale * self.dots
        if cap := problem.logits_soft_cap:
            self.tanh = np.tanh(scores / cap)
            scores = cap * self.tanh
        if problem.bias is not None:
            scores += problem.bias.astype(self.dtype)
        if problem.alibi_slopes is not None:
            self.distances = problem.distances(self.dtype)
            scores -= _per_head(problem.alibi_slopes, self.dtype) * self.distances
        if problem.score_mod:
            scores = self._modify(scores)
        np.copyto(scores, -np.inf, where=~problem.visible())
        return scores

    def _modify(self, scores):
        problem, elements = self.problem, np.zeros_like(scores)
        batch, head, _, key = np.ix_(*map(np.arange, scores.shape))
        indices = [x.astype(np.int32) for x in (batch, head, problem.positions(), key)]
        if problem.table is not None:
            self.offsets = np.broadcast_to(problem.score_mod.offsets(*indices), scores.shape)
            elements = problem.table.astype(self.dtype).ravel()[self.offsets]
        with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64(self.dtype == np.float64):
            found = jax.device_get(
                _with_slopes(problem.score_mod.formula, scores, elements, *indices)
            )
        counts = problem.visible() & (found[0] != -np.inf)
        self.modified, self.slope, self.element_slope = (np.where(counts, x, 0) for x in found)
        return found[0].copy()

    def _softmax(self, scores):
        sinks = self.dtype(-np.inf)
        if self.problem.sinks is not None:
            has_sink = self.problem.within_lengths()[0][:, None, :, None]
            sinks = np.where(has_sink, _per_head(self.problem.sinks, self.dtype), sinks)
        row_max = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sinks)
        shift = np.where(row_max > -np.inf, row_max, 0)
        scores -= shift
        weights, sink_weights = np.exp(scores, out=scores), np.exp(sinks - shift)
        row_sum = np.where(row_max > -np.inf, weights.sum(-1, keepdims=True) + sink_weights, 1)
        weights /= row_sum
        self.probs, self.sink_probs = weights, sink_weights / row_sum
        self.lse = (row_max + np.log(row_sum))[..., 0]

    def drop(self, x):
        problem = self.problem
        return x * problem.kept * problem.dropout_gain if problem.dropout_rate else x

    def cap_derivative(self):
        return 1 - self.tanh**2

    def _differentiate(self, narrow):
        problem, d_probs = self.problem, self.drop(narrow(self.d_out @ self.v.mT))
        delta = np.vecdot(self.probs, d_probs)[..., None]
        d_scores = self.probs * (d_probs - delta + self.d_lse)
        d_elements = d_scores * self.element_slope if problem.score_mod else None
        d_scores = d_scores * self.slope if problem.score_mod else d_scores
        d_logits = d_scores * self.cap_derivative() if problem.logits_soft_cap else d_scores
        self.d_logits = d_logits
        self.results |= self.like_operands(
            dq=self.scale * (d_logits @ self.k),
            dk=self.scale * (d_logits.mT @ self.q),
            dv=self.weights.mT @ self.d_out,
        )
        self.results["dscale"] = np.array(np.vecdot(d_logits, self.dots).sum())
        if problem.bias is not None:
            self.results["dbias"] = np.array(_sum_to(d_scores, problem.bias.shape))
        if problem.alibi_slopes is not None:
            self.results["dslopes"] = -np.vecdot(d_scores, self.distances).sum((0, 2))
        if problem.sinks is not None:
            self.results["dsinks"] = (self.sink_probs * (self.d_lse - delta)).sum((0, 2, 3))
        if problem.table is not None:
            self.results["dtable"] = self.by_element(d_elements).sum((0, 1, 2))

    def by_element(self, terms):
        """Sums each row's terms by the element that they read: (batch, heads, rows, *table)."""
        rows, table = terms.shape[:3], self.problem.table
        bins = self.offsets + table.size * np.arange(np.prod(rows)).reshape(*rows, 1)
        sums = np.bincount(bins.ravel(), terms.ravel(), np.prod(rows) * table.size)
        return sums.astype(terms.dtype).reshape(rows + table.shape)

    def like_operands(self, **arrays):
        """Sums the key heads' repeats, and puts length before heads again."""
        for name in arrays.keys() & {"dk", "dv"}:
            batch, heads, *rest = arrays[name].shape
            arrays[name] = (
                arrays[name].reshape(batch, heads // self.group, self.group, *rest).sum(2)
            )
        return {name: x.swapaxes(1, 2) for name, x in arrays.items()}


class Exact(NamedTuple):
    """A result in float64 or wider, and the size of the terms summed to make each element."""

    value: np.ndarray
    magnitude: np.ndarray


def exact_attention(problem, with_gradients=True):
    """Returns an `Exact` for the output, the residual and each gradient, by name."""
    # A float64 reference would round just as a float64 baseline does, and hide that one's error.
    dtype = np.longdouble if problem.query.dtype == np.float64 else np.float64
    dense = Dense(problem, dtype, with_gradients=with_gradients)
    magnitudes = _forward_magnitudes(problem, dense)
    if with_gradients:
        magnitudes |= _gradient_magnitudes(problem, dense)
    return {name: Exact(x, magnitudes[name]) for name, x in dense.results.items()}


def _norms(x):
    return np.linalg.norm(x, axis=-1, keepdims=True)


def _typical_dots(a, b):
    """The size of each row of `a` times each row of `b`, were their directions random."""
    return _norms(a) / np.sqrt(a.shape[-1]) * _norms(b).mT


def _forward_magnitudes(problem, dense):
    q, k, v, probs = (np.asarray(x, np.float64) for x in (dense.q, dense.k, dense.v, dense.probs))

    # The residual moves by the weighted mean of its scores' errors, by the relative error of the
    # sum (the 1), and by its own rounding.
    lse = abs(problem.scale_value) * np.vecdot(abs(q), probs @ abs(k)) + 1 + abs(dense.lse)
    if problem.bias is not None:
        lse += (probs * abs(np.nan_to_num(problem.bias.astype(np.float64), neginf=0))).sum(-1)
    if problem.alibi_slopes is not None:
        slopes = abs(problem.alibi_slopes.astype(np.float64))
        lse += slopes[:, None] * np.vecdot(probs, dense.distances)
    if problem.score_mod:
        lse += np.vecdot(probs, abs(dense.modified))

    return dense.like_operands(
        output=dense.drop(probs) @ abs(v), residual=np.where(dense.lse > -np.inf, lse, 0)
    )


def _gradient_magnitudes(problem, dense):
    arrays = dense.q, dense.k, dense.v, dense.d_out, dense.probs, abs(dense.d_lse)
    q, k, v, d_out, probs, d_lse = (np.asarray(x, np.float64) for x in arrays)
    scale, weights, dtype = abs(problem.scale_value), dense.drop(probs), problem.query.dtype

    # A dropped score counts too, since the row's delta reaches it.
    d_scores = probs * (_typical_dots(problem.dropout_gain * d_out, v) + d_lse)
    d_elements = d_scores * abs(dense.element_slope) if problem.score_mod else None
    d_logits = d_scores = d_scores * abs(dense.slope) if problem.score_mod else d_scores
    if problem.logits_soft_cap:
        # 1 - tanh**2 cancels, but in the accumulator's precision.
        finer = float(jnp.finfo(residual_dtype(dtype)).eps) / float(jnp.finfo(dtype).eps)
        d_logits = d_scores * np.float64(dense.cap_derivative() + finer * dense.tanh**2)

    magnitudes = dense.like_operands(
        dq=scale * (d_logits @ abs(k)),
        dk=scale * (d_logits.mT @ abs(q)),
        dv=weights.mT @ abs(d_out),
    )

    # In the other gradients, a row's errors share a cause, but rows are independent and add in
    # quadrature. A plain sum over rows would soon allow an error as large as the gradient.
    def over_rows(rows, shape):
        return np.sqrt(_sum_to(rows**2, shape))

    per_head = (q.shape[1], 1, 1)
    dots = np.maximum(abs(dense.dots), _typical_dots(q, k))
    magnitudes["dscale"] = over_rows(np.vecdot(d_logits, dots)[..., None], ())
    if problem.bias is not None:
        spans_keys = problem.bias.shape[-1:] not in ((), (1,))
        rows = d_scores if spans_keys else d_scores.sum(-1, keepdims=True)
        magnitudes["dbias"] = over_rows(rows, problem.bias.shape)
    if problem.alibi_slopes is not None:
        rows = np.vecdot(d_scores, dense.distances)[..., None]
        magnitudes["dslopes"] = over_rows(rows, per_head).ravel()
    if problem.sinks is not None:
        # Delta comes from the output, which has its own rounding and those of its weights.
        output = _norms(dense.output) + _norms(weights * _norms(v).mT)
        delta = _norms(d_out) / np.sqrt(v.shape[-1]) * output
        magnitudes["dsinks"] = over_rows(dense.sink_probs * (delta + d_lse), per_head).ravel()
    if problem.table is not None:
        magnitudes["dtable"] = np.sqrt((dense.by_element(d_elements) ** 2).sum((0, 1, 2)))
    return magnitudes


def replay_plain_attention(problem, with_gradients=True):
    """The results of `plain_attention` and its gradients for 16-bit inputs, rounding for rounding.

    XLA takes a second to compile each new shape, which would be most of the suite's time.
    """
    dtype = problem.query.dtype
    dense = Dense(problem, np.float32, lambda x: x.astype(dtype).astype(np.float32), with_gradients)
    dtypes = dict.fromkeys(("output", "dq", "dk", "dv"), dtype)
    for option in ("bias", "alibi_slopes", "sinks"):
        if (given := getattr(problem, option)) is not None:
            dtypes[GRADIENT_NAMES[option]] = given.dtype
    if problem.table is not None:
        dtypes["dtable"] = problem.table.dtype
    return {name: x.astype(dtypes.get(name, x.dtype)) for name, x in dense.results.items()}


def plain_constants(problem):
    """What `plain_attention` needs beside the arguments that have gradients."""
    wide = residual_dtype(problem.query.dtype)
    return {
        "visible": problem.visible(),
        "has_sink": problem.within_lengths()[0][:, None, :, None],
        "cap": problem.logits_soft_cap,
        "distances": None if problem.alibi_slopes is None else problem.distances(wide),
        "gains": problem.kept * wide.type(problem.dropout_gain) if problem.dropout_rate else None,
    }


def plain_attention(
    query, key, value, scale, bias, slopes, sinks, *, visible, has_sink, cap, distances, gains
):
    """Attention as `jax.nn` computes it, but with zeros for a query that sees no key.

    Returns the output and the residual. Logits and softmax are in float32 or wider.
    """
    (batch, length, heads, size), (_, key_length, key_heads, _) = query.shape, key.shape
    group, wide = heads // key_heads, residual_dtype(query.dtype)

    def product(spec, a, b):
        # Widened by hand, because XLA on the CPU lacks some products of bfloat16 into float32.
        return jnp.einsum(spec, a.astype(wide), b.astype(wide))

    grouped = query.reshape(batch, length, key_heads, group, size)
    scores = scale * product("btkgd,bskd->bkgts", grouped, key)
    scores = scores.reshape(batch, heads, length, key_length)
    if cap is not None:
        scores = cap * jnp.tanh(scores / cap)
    if bias is not None:
        scores += bias.astype(wide)
    if slopes is not None:
        scores -= _per_head(slopes, wide) * distances
    scores = jnp.where(visible, scores, -jnp.inf)
    if sinks is not None:
        scores = jnp.concatenate([scores, jnp.where(has_sink, _per_head(sinks, wide), -jnp.inf)], 3)

    has_terms = (scores > -jnp.inf).any(-1, keepdims=True)
    scores = jnp.where(has_terms, scores, 0)
    probs = jnp.where(has_terms, jax.nn.softmax(scores), 0)[..., :key_length]
    residual = jnp.where(has_terms[..., 0], jax.nn.logsumexp(scores, axis=-1), -jnp.inf)
    probs = (probs if gains is None else probs * gains).astype(value.dtype)
    probs = probs.reshape(batch, key_heads, group, length, key_length)

    output = product("bkgts,bskd->btkgd", probs, value).astype(value.dtype)
    return output.reshape(batch, length, heads, value.shape[-1]), residual.swapaxes(1, 2)
