"""The functions of `functions.py`, written for PyTorch's `flex_attention`."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from benchmarks.workloads import DILATION, T5_BUCKETS, T5_MAX_DISTANCE, Workload
from examples.score_functions import t5_buckets

Function = Callable[..., Tensor]


def score_mod_maker(workload: Workload, mode: str, device: str) -> Callable[..., Function | None]:
    """The result belongs in the timed call. It takes the operands that follow the value."""
    match workload.score_function:
        case "t5_bias":
            # The backward adds each score's gradient to its entry atomically. With an entry for
            # every distance, the far scores of a head do not all queue for the same two.
            reach = workload.query_length - 1 if mode == "training" else T5_MAX_DISTANCE
            distances = np.arange(-reach, reach + 1).clip(-T5_MAX_DISTANCE, T5_MAX_DISTANCE)
            buckets = torch.tensor(t5_buckets(distances, T5_BUCKETS, T5_MAX_DISTANCE)).to(device)
            return lambda table: _relative_bias(table.index_select(1, buckets), reach)
        case "alibi":
            slopes = torch.tensor(workload.slopes(), device=device)
            return lambda: _alibi(slopes)
        case "soft_cap":
            cap = workload.soft_cap
            assert cap
            return lambda: _soft_cap(cap)
    return lambda: None


def make_block_mask(workload: Workload, device: str) -> BlockMask | None:
    """It is shared by the heads, and by the examples unless they differ."""
    batch = None
    if workload.mask_function == "prefix_lm":
        visible = _prefix_lm(torch.tensor(workload.prefix_lengths(), device=device))
        batch = workload.batch
    elif workload.mask_function == "neighbourhood":
        visible = _neighbourhood(workload.side, workload.near_size)
    elif workload.mask_function == "dilated_window":
        visible = _dilated_window(workload.reach, DILATION)
    elif workload.is_causal:
        visible = _causal
    else:
        return None
    return create_block_mask(
        visible, batch, None, workload.query_length, workload.key_length, device=device
    )


def _relative_bias(by_distance: Tensor, reach: int) -> Function:
    def score_mod(score: Tensor, batch: Tensor, head: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return score + by_distance[head, torch.clamp(kv - q, -reach, reach) + reach]

    return score_mod


def _alibi(slopes: Tensor) -> Function:
    return lambda score, batch, head, q, kv: score - slopes[head] * torch.abs(q - kv)


def _soft_cap(cap: float) -> Function:
    return lambda score, batch, head, q, kv: cap * torch.tanh(score / cap)


def _causal(batch: Tensor, head: Tensor, q: Tensor, kv: Tensor) -> Tensor:
    return kv <= q


def _prefix_lm(lengths: Tensor) -> Function:
    return lambda batch, head, q, kv: (kv <= q) | (kv < lengths[batch])


def _neighbourhood(side: int, size: int) -> Function:
    def is_near(q: Tensor, kv: Tensor) -> Tensor:
        first = torch.clamp(q - size // 2, 0, side - size)
        return (first <= kv) & (kv < first + size)

    return lambda batch, head, q, kv: is_near(q // side, kv // side) & is_near(q % side, kv % side)


def _dilated_window(reach: int, dilation: int) -> Function:
    return lambda batch, head, q, kv: (torch.abs(q - kv) <= reach) & ((q - kv) % dilation == 0)
