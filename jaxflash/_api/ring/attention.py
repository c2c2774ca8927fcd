"""The entry point for sequences that are sharded over devices."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxflash import _masks, _values
from jaxflash._api import call, checks, max_logit, quantizing
from jaxflash._api import options as _options
from jaxflash._api.options import Options
from jaxflash._api.ring import checks as ring_checks
from jaxflash._api.ring import masks, reach, schedules
from jaxflash._api.ring.passes import Ring
from jaxflash._api.ring.softmax import swap_rows
from jaxflash._masks import Mask
from jaxflash._rules import as_one, gradients, meshes
from jaxflash._spec.dtypes import accumulator_dtype
from jaxflash._spec.layout import Sizes
from jaxflash._spec.operands import Operands, Sides
from jaxflash._spec.spec import Spec

_SPARE_MULTIPROCESSORS = 8  # or the transfers would wait for the kernels to end


def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | Mask | None = None,
    *,
    axis_name: Hashable | tuple[Hashable, ...],
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None = None,
    return_residual: bool = False,
    return_max_logit: bool = False,
    implementation: Literal["xla", "cudnn"] | None = None,
    query_offset: ArrayLike | Literal["end"] = 0,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    logits_soft_cap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    score_mod: Callable[..., ArrayLike] | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: ArrayLike | None = None,
    dropout_broadcast: bool = False,
    layout: Literal["BTNH", "BNTH"] = "BTNH",
    precision: jax.lax.PrecisionLike = None,
    reproducible: bool = False,
    spare_multiprocessors: int | None = None,
) -> Any:
    """Gives this device's shard of `dot_product_attention` over a sharded sequence.

    Call it inside `jax.shard_map` or `jax.pmap`. Device n along `axis_name` holds the nth run of
    tokens, of queries and of keys. Keys travel from device to device, so each needs memory linear
    in its own length, for gradients too. Causal work is balanced between the devices, and a block
    of keys that the mask hides from all of a device's queries runs no kernel.

    Args:
      query: this device's shard, shaped as for `dot_product_attention`.
      key: likewise. Its length may differ from the query's.
      value: likewise.
      bias: this device's rows of the bias, with all their keys. It broadcasts to (batch, heads,
        this device's query length, whole key length), and has a gradient.
      mask: an array of such rows, or a mask from `jaxflash.masks`. In that, `segments` takes this
        device's ids, and all else counts in the whole sequence.
      axis_name: the mesh axis that the sequence is sharded over, or a tuple of them in the order of
        the `PartitionSpec`. Static.
      segment_ids: this device's shard of the ids, or a (query, key) pair of shards.
      spare_multiprocessors: how many of a Hopper GPU's to leave free for the transfers. By default
        8, or none if the ring has one device. Static.

    The other options are those of `dot_product_attention`. They must be the same all along
    `axis_name`, and lengths, offsets, windows and functions' positions count in the whole sequence.
    Dropout has the pattern of the unsharded call. Other mesh axes may shard the batch and the
    heads.

    Returns:
      This device's shard of the output. With `return_residual`, also that of the log-sum-exp. With
      `return_max_logit`, last, each head's largest score in the whole sequence: (batch, heads), and
      the same all along `axis_name`.

    Example:
      >>> import functools, jax, jax.numpy as jnp, jaxflash
      >>> mesh = jax.make_mesh((jax.device_count(),), ("tokens",))
      >>> spec = jax.P(None, "tokens")
      >>> x = jnp.ones((1, 8 * mesh.size, 2, 16), jnp.bfloat16)
      >>> x = jax.device_put(x, jax.NamedSharding(mesh, spec))
      >>> attend = functools.partial(jaxflash.ring_attention, axis_name="tokens", is_causal=True)
      >>> jax.shard_map(attend, mesh=mesh, out_specs=spec)(x, x, x).shape == x.shape
      True
    """
    checks.check_layout(layout)
    quantizing.refuse("`ring_attention` takes no FP8", query=query, key=key, value=value)
    sizes = checks.check_padded(layout, query, key, value)
    ring_checks.check_one_batch_axis(query=query, key=key, value=value)
    axes = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    devices = ring_checks.count_devices(axis_name, axes)
    ring_checks.check_whole_lengths(sizes, devices)
    ring_checks.check_rows("bias", bias, sizes, devices)
    if spare_multiprocessors is None:
        spare_multiprocessors = _SPARE_MULTIPROCESSORS if devices > 1 else 0
    options, spec = _options.check(
        sizes._replace(key_length=devices * sizes.key_length),
        sizes.batch,
        jnp.result_type(query),
        layout=layout,
        bias=bias,
        scale=scale,
        is_causal=is_causal,
        local_window_size=local_window_size,
        return_residual=return_residual,
        return_max_logit=return_max_logit,
        implementation=implementation,
        query_offset=query_offset,
        logits_soft_cap=logits_soft_cap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        score_mod=score_mod,
        dropout_rate=dropout_rate,
        dropout_rng=dropout_rng,
        dropout_broadcast=dropout_broadcast,
        precision=precision,
        reproducible=reproducible,
        spare_multiprocessors=spare_multiprocessors,
    )
    lengths = checks.check_lengths(sizes.batch, query_seq_lengths, key_value_seq_lengths)
    given = ring_checks.check_masks(mask, segment_ids, query_offset, sizes, devices)
    options = options._replace(mask=_masks.all_of([*masks.parts(options.mask), *given]))
    if options.query_offset is None:
        options = options._replace(query_offset=_end_offset(sizes, devices, *lengths))
    schedule = _plan(axes, sizes, options)
    return _ring_attention([query, key, value], options, lengths, schedule, spec)


def _plan(axes: tuple[Hashable, ...], sizes: Sizes, options: Options) -> schedules.Schedule:
    devices = lax.axis_size(axes)
    meets = reach.shards_that_meet(options.mask, options.query_offset, sizes, devices)
    # A bias would have to follow its queries, which costs more than an uneven load.
    may_mirror = np.shape(options.bias)[-2:-1] in ((), (1,))
    may_mirror &= reach.is_lopsided(options.mask, devices * sizes.key_length)
    return schedules.plan({x: lax.axis_size(x) for x in axes}, sizes, meets, may_mirror)


def _end_offset(sizes: Sizes, devices: int, query_lengths: Any, key_lengths: Any) -> Any:
    def clipped(lengths: Any, tokens: int) -> Any:
        return np.int32(tokens) if lengths is None else lengths.clip(0, tokens)

    keys = clipped(key_lengths, devices * sizes.key_length)
    return keys - clipped(query_lengths, devices * sizes.query_length)


def _sides(options: Options, wide: Any) -> Sides:
    """What may have a gradient. A sum over blocks or devices is rounded only once."""
    bias = None if options.bias is None else _values.with_rank(options.bias, 4)[:, None]
    if bias is not None:
        is_summed = 1 in bias.shape[-2:]
        bias = bias.astype(wide) if is_summed else call.readable_bias(bias, wide)
    per_head = Sides(options.scale, None, slopes=options.slopes, sinks=options.sinks)
    sides = jax.tree.map(lambda x: x.astype(wide).reshape(1, 1, x.size, 1, 1), per_head)
    arrays = options.score_function.arrays if options.score_function else ()
    return sides._replace(bias=bias, arrays=tuple(_values.with_rank(x, 5) for x in arrays))


@as_one.jit(3, 4)
def _ring_attention(
    arrays: list[Any],
    options: Options,
    lengths: list[Any],
    schedule: schedules.Schedule,
    spec: Spec,
) -> Any:
    rows, sides = arrays[0].shape[:-1], _sides(options, accumulator_dtype(arrays[0].dtype))
    if options.score_function:
        spec = replace(spec, score_function=options.score_function.program)
    options = options._replace(scale=None, bias=None, slopes=None, sinks=None, score_function=None)
    given = arrays, sides, options, lengths, schedule.position()
    arrays, sides, options, lengths, _ = meshes.vary_alike(given)

    length_axis = spec.layout.length_axis
    query, key, value = (schedule.deal(_values.with_rank(x, 4), length_axis) for x in arrays)
    mask = masks.deal(options.mask, schedule)
    ring = Ring(schedule, spec, options._replace(mask=None), mask, lengths)
    pieces = gradients.attend(ring, Operands(query, key, value, sides))
    outs, lses, *peaks = zip(*pieces, strict=True)

    out = schedule.collect(outs, length_axis).reshape(*rows, arrays[2].shape[-1])
    lse: Any = None  # collecting it may take a transfer
    if spec.returns_residual:
        lse = swap_rows(schedule.collect(lses, -1), spec.layout).reshape(rows)
    largest = (_max_logit(x, schedule.axes) for x in peaks)
    return call.wanted(spec, out, lse, *(x if len(rows) == 3 else x[0] for x in largest))


def _max_logit(peaks: Sequence[jax.Array], axes: tuple[Hashable, ...]) -> jax.Array:
    own = max_logit.of(jnp.concatenate(peaks, -1), None)
    # A collective's maximum may drop a NaN.
    largest, is_nan = lax.pmax(jnp.stack([own, jnp.isnan(own).astype(own.dtype)]), axes)
    return jnp.where(is_nan > 0, jnp.nan, largest)
