"""What a timed program takes besides its operands. As arguments, no compiler can fold them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.functions import make_classified_mask
from benchmarks.workloads import Workload
from jaxflash.masks import Mask


class Extras(NamedTuple):
    """None where the workload has no such option. Each runner takes the form that suits it."""

    lengths: jax.Array | None = None  # of the keys; inference has them even without padding
    segment_ids: jax.Array | None = None
    offsets: jax.Array | None = None  # of the documents, with the batch laid end to end
    mask: jax.Array | None = None
    layout: jax.Array | None = None
    dropout_rng: jax.Array | None = None
    query_lengths: jax.Array | None = None  # wherever there are `lengths`
    page_table: jax.Array | None = None
    slopes: jax.Array | None = None  # no operand, so they get no gradient
    function_mask: Mask | None = None


NO_EXTRAS = Extras()


def same_document(segment_ids: jax.Array) -> jax.Array:
    return segment_ids[:, None, :, None] == segment_ids[:, None, None, :]


def make_extras(workload: Workload) -> Extras:
    has_lengths = workload.is_padded or workload.is_inference
    extras = Extras(
        lengths=jnp.asarray(workload.lengths()) if has_lengths else None,
        query_lengths=jnp.asarray(workload.query_lengths()) if has_lengths else None,
        page_table=jnp.asarray(workload.page_table()) if workload.page_size else None,
        layout=jnp.asarray(workload.block_layout()) if workload.block_share else None,
        dropout_rng=jax.random.key(1) if workload.dropout_rate else None,
        slopes=jnp.asarray(workload.slopes()) if workload.has_alibi else None,
        function_mask=make_classified_mask(workload),
    )
    if workload.documents is None:
        return extras
    segment_ids = jnp.asarray(workload.segment_ids())
    if workload.documents == "mask":
        mask = same_document(segment_ids)
        if workload.is_causal:
            mask &= jnp.tri(workload.query_length, dtype=bool)
        return extras._replace(mask=mask)
    offsets = jnp.asarray(np.cumsum([0, *workload.document_lengths()]), jnp.int32)
    return extras._replace(segment_ids=segment_ids, offsets=offsets)
