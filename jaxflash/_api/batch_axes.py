"""Runs a call that has several batch axes as a vmap over one that has only the last.

Merging the axes instead would copy what they share, and could gather a sharded one.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash import _masks, _values
from jaxflash._api import checks
from jaxflash._api import options as _options
from jaxflash._masks import makers
from jaxflash._rules import meshes
from jaxflash._spec.layout import Sizes

Attend = Callable[[list[Any], dict[str, Any]], Any]

_POSITIONS = "query_seq_lengths", "key_value_seq_lengths", "query_offset"
# How many axes each array has in a call with one batch axis. Any more in front are mapped.
_RANKS = dict.fromkeys(_POSITIONS, 1) | {"bias": 4, "step": 4}
_RANKS_IN_MASKS = {_masks.Dense: 4, _masks.Segments: 2}


def over(attend: Attend, operands: Sequence[Any], options: dict[str, Any], sizes: Sizes) -> Any:
    """Calls `attend(operands, options)` with at most one batch axis. The operands are checked.

    An option `step` is the position of a decoding step, whose arrays may have a row for each key.
    """
    batch = sizes.batch_shape
    if len(batch) <= 1:
        return attend(list(operands), options)
    options = options | _joined_mask(options, sizes) | _checked_arrays(options, sizes)
    ranks = {x: rank for x, rank in _RANKS.items() if _values.is_array(options.get(x))}
    if (mask := options["mask"]) is not None:
        ranks["mask"] = mask._map(_ranks_in)
    rng = _options.dropout_key(options.get("dropout_rate", 0), options.get("dropout_rng"))
    checks.check_flags(dropout_broadcast=options.get("dropout_broadcast", False))
    if rng is not None and not options.get("dropout_broadcast"):
        options["dropout_rng"], ranks["dropout_rng"] = jax.random.split(rng, batch[:-1]), rng.ndim
    if "bias" in ranks and "forward_mode" in options:
        checks.check_flags(forward_mode=options["forward_mode"])
        # Without the custom_vjp, the kernel sums a shared bias's gradient over vmap's items.
        options["forward_mode"] = True
    operands = [_values.with_rank(x, 4) for x in operands]
    leaves, tree = jax.tree.flatten((operands, {name: options[name] for name in ranks}))

    def attend_to_last_axis(leaves: list[Any]) -> Any:
        operands, own = jax.tree.unflatten(tree, leaves)
        return attend(operands, options | own)

    leaf_ranks = jax.tree.leaves(([4] * len(operands), ranks))
    return _mapped(attend_to_last_axis, batch[:-1], leaves, leaf_ranks)


def with_whole_batch(query: jax.Array, *others: jax.Array) -> jax.Array:
    """The kernels share keys and values among examples, but never a query. All have four axes."""
    larger = next((x for x in others if len(x) != 1), None)
    if len(query) != 1 or larger is None:
        return query
    copies = jnp.broadcast_to(meshes.unshard(query, 0), (len(larger), *query.shape[1:]))
    return meshes.lead_like(copies, larger)


def result_rows(query: Any, batch: int) -> tuple[int, ...]:
    """As in jax.nn, a result lacks the axes that the query lacks, unless the keys need them."""
    return query.shape[:-1] if batch == 1 else (batch, *(1, 1, *query.shape)[-3:-1])


def _ranks_in(part: Any) -> Any:
    return jax.tree.map(lambda _: _RANKS_IN_MASKS.get(type(part), math.inf), part)


def _joined_mask(options: dict[str, Any], sizes: Sizes) -> dict[str, Any]:
    mask, ids = options.get("mask"), options.get("segment_ids")
    parts = [] if mask is None else [_masks.as_mask(mask)]
    parts += (
        [] if ids is None else [makers.make_segments("segment_ids", ids, sizes.batch_shape[-1])]
    )
    for part in (x for mask in parts for x in mask._leaves()):
        if isinstance(part, _masks.Dense):
            _check_scores("mask", part.values, options, sizes)
        if isinstance(part, _masks.Segments):
            for x in (part.query_ids, part.key_ids):
                full = *sizes.batch_shape, x.shape[-1]
                _values.check_broadcast(part.name, x.shape, full, "batch..., length")
    return dict(mask=_masks.all_of(parts), segment_ids=None)


def _checked_arrays(options: dict[str, Any], sizes: Sizes) -> dict[str, Any]:
    """Checks shapes while they are as the caller gave them, and integers before vmap wraps them."""
    arrays = {name: _values.as_array(options.get(name), name) for name in ("bias", *_POSITIONS)}
    arrays = {name: x for name, x in arrays.items() if _values.is_array(x)}
    if "bias" in arrays:
        _check_scores("bias", arrays["bias"], options, sizes)
        arrays["bias"] = _values.as_real(arrays["bias"])
    for name, x in arrays.items():
        if name in _POSITIONS and _values.is_integer(x) and x.ndim:
            _values.check_broadcast(name, x.shape, sizes.batch_shape, "batch...")
            if name == "query_offset" and x.ndim > 1:
                _values.check_near_offset(x, ["a call with several batch axes"])
            # What stays on the host keeps its bits, for the inner call's checks.
            x = x if x.ndim == 1 and _values.is_on_host(x) else _values.as_position(x)
            examples = sizes.batch_shape[-1]
            arrays[name] = (
                x if x.shape[-1] == examples else meshes.unshard(x, -1).repeat(examples, -1)
            )
    return arrays


def _check_scores(name: str, x: Any, options: dict[str, Any], sizes: Sizes) -> None:
    has_every_row = options.get("step") is not None and x.shape[-2:-1] == (sizes.key_length,)
    rows = sizes.key_length if has_every_row else sizes.query_length
    scores = *sizes.batch_shape, sizes.heads, rows, sizes.key_length
    _values.check_broadcast(name, x.shape, scores, "batch..., heads, query length, key length")


def _mapped(
    function: Callable[[list[Any]], Any], axes: tuple[int, ...], leaves: list[Any], ranks: list[Any]
) -> Any:
    if not axes:
        return function(leaves)
    having = [i for i, x in enumerate(leaves) if np.ndim(x) == ranks[i] + len(axes)]
    mapped = [i for i in having if len(leaves[i]) == axes[0]]
    shared = [x[0] if i in having and i not in mapped else x for i, x in enumerate(leaves)]

    def of_item(*items: Any) -> Any:
        own = dict(zip(mapped, items, strict=True))
        return _mapped(function, axes[1:], [own.get(i, x) for i, x in enumerate(shared)], ranks)

    return jax.vmap(of_item)(*(meshes.lead_like(leaves[i], leaves[mapped[0]]) for i in mapped))
