"""The results of a backward that keeps a tile of keys, and what it hands on to later kernels."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxflash._backends.cuda.jit import source
from jaxflash._backends.cuda.launch.call import GpuCall
from jaxflash._backends.cuda.launch.launch_list import Buffer, Params
from jaxflash._backends.cuda.plan.plans import BackwardPlan
from jaxflash._backends.cuda.work.scratch import Scratch, ScratchLayout
from jaxflash._spec import fused
from jaxflash._spec.operands import Gradients


@dataclass(frozen=True, kw_only=True)
class QueryGradient:
    """What a kernel that may write dq asks of a Config."""

    scratch: ScratchLayout
    QueryGradient: str
    kAppliesScale: bool
    kFindsSlopes: bool


class KeyPass(NamedTuple):
    """What it hands on to the kernels that find dq and the bias's gradient.

    The gradients of the slopes are not summed.
    """

    gradients: Gradients
    left_scratch: Scratch | None  # None if it leaves them nothing to do
    has_dq: bool
    key_sums: tuple[Buffer, ...] = ()  # of dk and dv, if several items have a part in them

    @property
    def key_targets(self) -> tuple[Buffer, ...]:
        """What the main kernel writes."""
        return self.key_sums or (self.gradients.key, self.gradients.value)

    @property
    def scratch(self) -> Scratch:
        assert self.left_scratch
        return self.left_scratch

    def dq_config(self, call: GpuCall, finds_slopes: bool) -> QueryGradient:
        return QueryGradient(
            scratch=self.scratch.layout,
            QueryGradient=source.type_name(self.gradients.query.dtype),
            kAppliesScale=not call.wanted.scale,
            kFindsSlopes=finds_slopes,
        )

    def dq_params(self, call: GpuCall) -> Params:
        return dict(dq=call.tensor(self.gradients.query), scratch=self.scratch.params())


def sum_type(sums: Buffer, is_shared: bool) -> str:
    """The C++ type of a result's elements. Several blocks add to a shared one."""
    return "SharedSum<kAddsVectors>" if is_shared else source.type_name(sums.dtype)


def token_gradients(call: GpuCall, has_sums: bool = False) -> Gradients:
    """The results dq, dk and dv. Sums that other devices will add to are not rounded yet."""
    (query, key, value, _), sizes = call.operands, call.sizes
    dq = call.tokens_like(query.whole, sizes.head_dim, np.float32 if call.wanted.scale else None)
    if call.spec.fused_kv_heads:
        dq, dk, dv = dq.split_heads(fused.head_counts(dq, call.spec))
        return Gradients(dq, dk, dv)
    is_shared = sizes.kv_heads < call.request.partition.head_groups
    like = partial(call.tokens_like, dtype=np.float32 if has_sums and is_shared else None)
    return Gradients(dq, like(key, sizes.head_dim), like(value, sizes.value_dim))


def key_sums(call: GpuCall, plan: BackwardPlan) -> tuple[Buffer, ...]:
    """In float32, shaped like dk and dv. Parts that are kept apart take their head's place."""
    if plan.parts_apart == 1 and not plan.shares_sums:
        return ()
    sizes, axis = call.sizes, call.spec.layout.head_axis
    tokens = [*sizes.batch_shape, *call.operands.key.shape[-3:-1]]
    tokens[axis + 1] *= plan.parts_apart
    return tuple(
        call.launches.result((*tokens, channels), np.float32, axis if sizes.kv_heads > 1 else None)
        for channels in (sizes.head_dim, sizes.value_dim)
    )
