"""A workload's score and mask functions in JAX. They are those of the example."""

from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.workloads import DILATION, T5_MAX_DISTANCE, Workload
from examples import score_functions
from jaxflash import masks


def make_score_mod(
    workload: Workload, slopes: Any, *learned: jax.Array
) -> score_functions.ScoreFunction | None:
    """`learned` are the operands that follow the query, key and value."""
    match workload.score_function:
        case "t5_bias":
            return score_functions.t5_bias(learned[0], T5_MAX_DISTANCE)
        case "alibi":
            return score_functions.alibi(slopes)
        case "soft_cap":
            assert workload.soft_cap
            return score_functions.soft_cap(workload.soft_cap)
    return None


def make_classified_mask(workload: Workload) -> masks.Mask | None:
    match workload.mask_function:
        case "causal":
            mask = masks.from_function(lambda batch, head, q, kv: kv <= q)
        case "prefix_lm":
            mask = score_functions.prefix_lm(jnp.asarray(workload.prefix_lengths()))
        case "neighbourhood":
            mask = score_functions.neighbourhood(workload.side, workload.side, workload.near_size)
        case "dilated_window":
            mask = score_functions.dilated_window(workload.reach, DILATION)
        case None:
            return None
    return mask.classify(workload.query_length, batch=workload.batch)
