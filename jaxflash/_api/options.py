"""Checks the options that the entry points share, and sorts them into arrays and a `Spec`."""

import contextlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxflash import _masks, _values
from jaxflash._api import checks
from jaxflash._functions import trace
from jaxflash._functions.program import Traced
from jaxflash._masks import makers
from jaxflash._spec.dtypes import accumulator_dtype
from jaxflash._spec.layout import Layout, Sizes
from jaxflash._spec.spec import Spec
from jaxflash._values import as_array, describe, is_array, is_real

_CAP_RANGE = 1e-30, 1e30  # within which the cap neither vanishes nor overflows in float32

# The dot algorithms that keep more than 16 bits of each operand.
_WIDE_PRESETS = (
    "F32_F32_F32",
    "F64_F64_F64",
    "TF32_TF32_F32_X3",
    "BF16_BF16_F32_X6",
    "BF16_BF16_F32_X9",
)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Settings:
    """The static options that no back end sees."""

    dropout_broadcast: bool = False
    forward_mode: bool = False
    is_plain_jax: bool = False
    low_precision: bool = False


class Options(NamedTuple):
    """What is not part of the `Spec`. An option that is off is None."""

    scale: Any
    query_offset: Any  # None stands for "end"
    mask: _masks.Mask | None
    bias: Any
    slopes: Any
    sinks: Any
    dropout_rng: Any
    head_scales: tuple[Any, ...] = (None, None, None)  # of a quantized query, key and value
    page_table: Any = None
    kv_lengths: Any = None  # see Sides
    lists: Any = None  # (examples or 1, queries, key heads or 1, entries)
    score_function: Traced | None = None
    settings: Settings = Settings()


def check(
    sizes: Sizes,
    examples: int,
    dtype: Any,
    *,
    is_causal: Any,
    query_offset: Any,
    scale: Any = None,
    local_window_size: Any = None,
    return_residual: Any = False,
    logits_soft_cap: Any = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    precision: Any = None,
    reproducible: Any = False,
    layout: str = "BTNH",
    head_scales: tuple[Any, ...] = (None, None, None),
    bias: Any = None,
    mask: Any = None,
    segment_ids: Any = None,
    score_mod: Any = None,
    dropout_rate: Any = 0.0,
    dropout_rng: Any = None,
    dropout_broadcast: Any = False,
    implementation: Any = None,
    num_splits: Any = None,
    forward_mode: Any = False,
    low_precision: Any = False,
    return_max_logit: Any = False,
    spare_multiprocessors: Any = 0,
) -> tuple[Options, Spec]:
    """Every entry point has the options without a default. The others are off where it has not."""
    flags = dict(
        dropout_broadcast=dropout_broadcast,
        reproducible=reproducible,
        return_residual=return_residual,
        return_max_logit=return_max_logit,
        forward_mode=forward_mode,
        low_precision=low_precision,
    )
    checks.check_implementation(implementation)
    checks.check_flags(is_causal=is_causal, **flags)
    scores = examples, sizes.heads, sizes.query_length, sizes.key_length
    rate, wide = _dropout_rate(dropout_rate), accumulator_dtype(dtype)
    scale = _scale(sizes.head_dim**-0.5 if scale is None else scale, dtype)
    window, has_minus_one = _window(local_window_size)
    if has_minus_one is not None:
        scale = jnp.where(has_minus_one, np.nan, scale.astype(wide))
    options = Options(
        scale=scale,
        query_offset=_values.check_query_offset(query_offset, examples),
        mask=_mask(scores, mask, is_causal, window, segment_ids),
        bias=_bias(bias, scores),
        slopes=_per_head("alibi_slopes", alibi_slopes, sizes.heads),
        sinks=_per_head("sinks", sinks, sizes.heads),
        dropout_rng=dropout_key(rate, dropout_rng),
        head_scales=head_scales,
        score_function=None if score_mod is None else trace.score_function(score_mod, wide),
        settings=Settings(
            bool(dropout_broadcast),
            bool(forward_mode),
            implementation == "xla",
            bool(low_precision),
        ),
    )
    _values.check_near_offset(query_offset, _position_readers(options))
    return options, Spec(
        layout=Layout[layout],
        soft_cap=_soft_cap(logits_soft_cap),
        dropout_rate=rate,
        highest_precision=_is_highest(precision) and dtype == np.float32,
        num_splits=_num_splits(num_splits),
        reproducible=bool(reproducible),
        spare_multiprocessors=_spare_multiprocessors(spare_multiprocessors),
        returns_residual=bool(return_residual),
        returns_max_logit=bool(return_max_logit),
    )


def _scale(scale: Any, dtype: Any) -> Any:
    if not is_real(scale) or np.ndim(scale) > 0:
        raise TypeError(
            f"`scale` is {describe(scale)}, but must be a real scalar. Pass a number, or None "
            "for 1/sqrt(head size); multiply any other scale into `query`."
        )
    return scale if isinstance(scale, jax.Array) else np.asarray(scale, accumulator_dtype(dtype))


def _mask(
    scores: _masks.ScoreShape, mask: Any, is_causal: bool, window: Any, segment_ids: Any
) -> _masks.Mask | None:
    parts = [makers.causal()] if is_causal else []
    if window is not None:
        parts.append(window)
    if segment_ids is not None:
        parts.append(makers.make_segments("segment_ids", segment_ids, scores[0]))
    if mask is not None:
        parts.append(_masks.as_mask(mask))
    for leaf in (x for part in parts for x in part._leaves()):
        leaf._check(scores)
    return _masks.all_of(parts)


def _window(size: Any) -> tuple[_masks.Mask | None, jax.Array | None]:
    """Also gives whether a traced side is -1. That cannot raise, so the results must be NaN."""
    if size is None:
        return None, None
    size = jax.tree.map(lambda x: jax.device_get(x) if _is_concrete(x) else x, size)
    is_pair = isinstance(size, tuple | list) or (is_array(size) and size.ndim == 1)
    if is_pair and len(size) != 2:
        raise ValueError(
            f"`local_window_size` has {len(size)} entries. Pass (left, right), or one integer for "
            "both."
        )
    given = size if is_pair else (size, size)
    sides = [makers.check_side("local_window_size", x) for x in given]
    _refuse_minus_one(*sides)
    has_minus_one = None
    for index, side in enumerate(sides):
        if isinstance(side, jax.Array):
            has_minus_one = side == -1 if has_minus_one is None else has_minus_one | (side == -1)
            # Open, as the caller meant: a query that saw no key would give 0 and not NaN.
            sides[index] = jnp.where(side == -1, _values.MAX_SHIFT - 1, side)
    return makers.make_window(("local_window_size",) * 2, *sides), has_minus_one


def _is_concrete(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)


def _refuse_minus_one(*sides: Any) -> None:
    """FlashAttention means an open side by it, and `jax.nn` a distance."""
    known = [x for x in sides if _values.is_static_int(x)]
    if -1 not in known:
        return
    shown = ", ".join("..." if isinstance(x, jax.Array) else str(x) for x in sides)
    hidden = "every key" if len(known) == 2 and sum(known) < 0 else "each query's own key"
    raise ValueError(
        f"The window of `local_window_size`, ({shown}), hides {hidden}, since -1 counts as a "
        "distance. For an open side, pass None. For a shifted window, give `jaxflash.masks.window` "
        "as `mask`, or move `query_offset`."
    )


def _position_readers(options: Options) -> list[str]:
    parts = [] if options.mask is None else options.mask._leaves()
    readers = [x for part in parts for x in part._position_readers()]
    if options.slopes is not None:
        readers.append("`alibi_slopes`")
    if options.score_function and options.score_function.program.uses("query"):
        readers.append("`score_mod`")
    return readers


def _bias(bias: Any, scores: _masks.ScoreShape) -> Any:
    if bias is None:
        return None
    bias = as_array(bias, "bias")
    if not is_real(bias) and not (is_array(bias) and bias.dtype == bool):
        remedy = "as `mask=`" if isinstance(bias, _masks.Mask) else "as an array of floats"
        raise TypeError(f"`bias` is {describe(bias)}, but must be real. Pass it {remedy}.")
    _values.check_broadcast("bias", np.shape(bias), scores, _masks.SCORE_AXES)
    return _values.as_real(bias)


def _per_head(name: str, values: Any, heads: int) -> Any:
    if values is None:
        return None
    values, remedy = as_array(values, name), "Pass one number for each of the query's heads."
    if not is_real(values):
        raise TypeError(f"`{name}` is {describe(values)}, but must be real. {remedy}")
    if np.shape(values) != (heads,):
        raise ValueError(
            f"`{name}` has shape {np.shape(values)}, but must have {(heads,)}. {remedy}"
        )
    return _values.as_real(values)


def _is_highest(given: Any) -> bool:
    precision = jax.default_matmul_precision.value if given is None else given
    name = precision.name if isinstance(precision, lax.DotAlgorithmPreset) else precision
    if name is None or (isinstance(name, str) and name in lax.DotAlgorithmPreset.__members__):
        return name in _WIDE_PRESETS
    pair = precision if isinstance(precision, tuple) and len(precision) == 2 else (precision,)
    if all(isinstance(x, str | lax.Precision) for x in pair):
        with contextlib.suppress(ValueError):
            return lax.Precision.HIGHEST in [lax.Precision(x) for x in pair]
    raise ValueError(
        f"`precision` is {describe(given)}, but must be None, a `jax.lax.Precision` or a "
        "`jax.lax.DotAlgorithmPreset`, or the name of one. For all of float32's bits, pass "
        "`jax.lax.Precision.HIGHEST`."
    )


def _num_splits(count: Any) -> int:
    if count is None:
        return 0
    if _values.check_static_int("num_splits", count) < 1:
        raise ValueError(
            f"`num_splits` is {count}, but must be at least 1. Pass None to let jaxflash choose."
        )
    return int(count)


def _spare_multiprocessors(count: Any) -> int:
    """The GPU back end knows how many are too many."""
    if _values.check_static_int("spare_multiprocessors", count) < 0:
        raise ValueError(
            f"`spare_multiprocessors` is {count}, but must be at least 0. Pass 0 to let attention "
            "take the whole GPU."
        )
    return int(count)


def _static_number(name: str, x: Any) -> float:
    if not is_real(x) or np.ndim(x) > 0 or isinstance(x, jax.core.Tracer):
        raise TypeError(
            f"`{name}` is {describe(x)}, but must be a Python number. Under `jax.jit`, list it in "
            "`static_argnames`."
        )
    return float(x)


def _soft_cap(cap: Any) -> float | None:
    if cap is None:
        return None
    least, greatest = _CAP_RANGE
    if not least <= _static_number("logits_soft_cap", cap) <= greatest:
        raise ValueError(
            f"`logits_soft_cap` is {cap}, but must lie between {least} and {greatest}. "
            "Pass None for no cap."
        )
    return float(cap)


def _dropout_rate(rate: Any) -> float:
    if not 0 <= _static_number("dropout_rate", rate) <= 1:
        raise ValueError(
            f"`dropout_rate` is {rate}, but must lie between 0 and 1. Pass the share to drop."
        )
    return float(rate)


def dropout_key(rate: Any, rng: Any) -> Any:
    """None if nothing is dropped."""
    if not _dropout_rate(rate):
        return None
    if is_array(rng):
        if jnp.issubdtype(rng.dtype, jax.dtypes.prng_key) and rng.ndim == 0:
            return rng
        if rng.dtype == np.uint32 and rng.shape == jax.eval_shape(jax.random.PRNGKey, 0).shape:
            return rng
    raise TypeError(
        f"`dropout_rng` is {describe(rng)}, but `dropout_rate` is {rate}, so it must be one random "
        "key. Pass one such as `jax.random.key(0)`, or set the rate to 0."
    )
