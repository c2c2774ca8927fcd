"""Prefill from a cache whose tokens have scales; see widen_pages.cuh.

Every tile of queries would otherwise widen every key again, which takes longer than its products.
"""

from dataclasses import dataclass, replace
from typing import Any

from jaxflash._backends.cuda.jit import structs
from jaxflash._backends.cuda.jit.structs import COPIED_PAGE_SIZE
from jaxflash._backends.cuda.launch import configs
from jaxflash._backends.cuda.launch.call import GpuCall
from jaxflash._backends.cuda.launch.configs import Elements
from jaxflash._backends.cuda.launch.launch_list import Buffer, Int32, Params
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.cuda.work import query_pass
from jaxflash._values import ceil_div

_LEAST_ROWS = 1024  # that read each key; about twice as many as repay the copy
_MOST_BYTES, _MOST_QUERIES = 2**28, 8  # the copy may take that much, or so many times the query
_TOKENS = 16  # of a block


@dataclass(frozen=True, kw_only=True)
class Config:
    elements: Elements
    Cached: str
    kPageSize: int
    kTokens: int = _TOKENS
    kThreads: int = 256


@dataclass(frozen=True, kw_only=True)
class ChoiceConfig:
    kThreads: int = 256


def pays(request: Request) -> bool:
    """Unless sequences are packed, the copy needs room for all that the table spans."""
    spec, sizes, features = request.spec, request.sizes, request.features
    if not features.has_token_scales or features.terms > 1 or request.is_batch_invariant:
        return False
    is_packed = spec.sequences > 1
    fits = _room(request) >= (COPIED_PAGE_SIZE if is_packed else sizes.batch * sizes.key_length)
    sequences = _given_sequences(request)
    longest = sizes.query_length - (sequences - 1)  # if each of the others has one query
    is_prefill = sequences > 0 and longest * request.group >= _LEAST_ROWS
    return fits and is_prefill and not spec.value_dim and request.widest <= 256


def launch(call: GpuCall) -> list[GpuCall]:
    """Gives the forwards that then make up the call. They write the same results."""
    return _copy_chosen(call) if call.spec.sequences > 1 else [_copy_all(call)]


def _given_sequences(request: Request) -> int:
    """In each batch element, without the two that `sequences.packed` adds."""
    count = request.spec.sequences
    return count - 2 if count > 1 else 1


def _room(request: Request) -> int:
    """For so many tokens."""
    sizes = request.sizes
    query = 2 * sizes.batch * sizes.query_length * sizes.heads * sizes.head_dim
    token = 2 * sizes.kv_heads * (sizes.head_dim + sizes.value_dim)
    return max(_MOST_BYTES, _MOST_QUERIES * query) // token


def _copy_all(call: GpuCall) -> GpuCall:
    copies = _allocate(call, call.sizes.batch_shape, call.sizes.key_length)
    blocks = ceil_div(call.sizes.key_length, _TOKENS)
    kernel = configs.helper_kernel("widen_pages", "WidenPagesParams", _config(call))
    call.launches.launch(kernel, call.batch * blocks, _params(call, copies, blocks))
    return _on_copies(call, copies, 0, page_table=None)


def _copy_chosen(call: GpuCall) -> list[GpuCall]:
    """Only the device knows which sequences are long; see choose_widened.cuh."""
    sizes, request = call.sizes, call.request
    least_queries = ceil_div(_LEAST_ROWS, request.group)
    columns = ceil_div(sizes.key_length, COPIED_PAGE_SIZE)
    most_long = sizes.batch * min(sizes.query_length // least_queries, _given_sequences(request))
    room = min(_room(request) // COPIED_PAGE_SIZE, most_long * columns)
    of_copy, in_place, page_table = (
        call.for_each_sequence(call.spec.sequences, words)
        for words in (structs.words("Sequence"), structs.words("Sequence"), columns)
    )
    pages = call.words(room * structs.words("CopiedPage")).address
    choice: Params = dict(
        of_copy=of_copy.address,
        in_place=in_place.address,
        page_table=page_table.address,
        pages=pages,
        columns=Int32(columns),
        room=Int32(room),
        least_queries=Int32(least_queries),
        problem=call.problem(),
    )
    kernel = configs.helper_kernel("choose_widened", "ChooseWidenedParams", ChoiceConfig())
    call.launches.launch(kernel, 1, choice)

    copies = _allocate(call, (1,) * len(sizes.batch_shape), room * COPIED_PAGE_SIZE)
    blocks = COPIED_PAGE_SIZE // _TOKENS
    kernel = configs.helper_kernel("widen_chosen", "WidenChosenParams", _config(call))
    params: Params = dict(arrays=_params(call, copies, blocks), pages=pages)
    call.launches.launch(kernel, room * blocks, params)
    return [
        _on_copies(call, copies, COPIED_PAGE_SIZE, sequences=of_copy, page_table=page_table),
        call.changed(call.spec, sequences=in_place),
    ]


def _allocate(call: GpuCall, batch_shape: tuple[int, ...], rows: int) -> list[Buffer]:
    tokens, dtype = (*batch_shape, rows, call.sizes.kv_heads), call.operands.query.dtype
    return [
        call.launches.result((*tokens, x), dtype, call.spec.layout.head_axis)
        for x in (call.sizes.head_dim, call.sizes.value_dim)
    ]


def _config(call: GpuCall) -> Config:
    cached = query_pass.cached_type(call)
    return Config(elements=Elements.of(call), Cached=cached, kPageSize=call.spec.page_size)


def _params(call: GpuCall, copies: list[Buffer], blocks_each: int) -> Params:
    names = "key_cache", "value_cache", "key_scales", "value_scales", "keys", "values"
    buffers = *call.operands[1:3], *call.token_scales, *copies
    return dict(
        **{name: call.tensor(x) for name, x in zip(names, buffers, strict=True)},
        blocks_each=Int32(blocks_each),
        problem=call.problem(),
    )


def _on_copies(call: GpuCall, copies: list[Buffer], page_size: int, **sides: Any) -> GpuCall:
    spec, (key, value) = replace(call.spec, page_size=page_size), copies
    return replace(call.changed(spec, key=key, value=value, **sides), token_scales=(None, None))
