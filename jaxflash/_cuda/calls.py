"""Custom calls to the GPU kernels, with their scratch as extra results."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash import _native, _plan  # type: ignore[attr-defined]
from jaxflash._cuda import device, launches
from jaxflash._cuda.launch_list import LaunchList
from jaxflash._jit import source
from jaxflash._variant import Sizes, Variant

_WORK_COUNTER = jax.ShapeDtypeStruct((1,), jnp.uint32)
_MAX_TILES = 2**31 - 1

for _name, _stages in _native.cuda_handlers.items():
    jax.ffi.register_ffi_target(_name, _stages, platform="CUDA")


def _aligned(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The copy engine needs rows of a multiple of 16 bytes."""
    return (*shape[:-1], shape[-1] + -shape[-1] % 8)


def _pad(x: jax.Array) -> jax.Array:
    if x.shape == _aligned(x.shape):
        return x
    return jnp.pad(x, [(0, 0)] * 3 + [(0, -x.shape[-1] % 8)])


def _describe(
    variant: Variant, query: jax.Array, key: jax.Array, value: jax.Array
) -> launches.Call:
    if str(query.dtype) not in source.DTYPES:
        raise TypeError(
            f"`query` has dtype {query.dtype}, but on a GPU it must be bfloat16 or float16. Cast "
            "`query`, `key` and `value`, for example with `query.astype(jnp.bfloat16)`."
        )
    sizes = Sizes.of(variant, query, key, value)
    tiles = (
        sizes.batch * sizes.heads * _plan.ceil_div(max(sizes.query_length, sizes.key_length), 64)
    )
    if tiles > _MAX_TILES:
        raise ValueError(
            f"`query` of shape {query.shape} and `key` of shape {key.shape} make {tiles} tiles of "
            f"64 tokens, but one call takes at most {_MAX_TILES}. Split the batch."
        )
    return launches.Call(variant, sizes, str(query.dtype))


def _run(
    launch_list: LaunchList, operands: Sequence[jax.Array], results: Sequence[Any]
) -> Sequence[jax.Array]:
    attributes = launch_list.attributes(device.architecture())
    return jax.ffi.ffi_call("jaxflash_cuda_launch", results)(*operands, **attributes)


def forward(
    operands: list[jax.Array], results: list[jax.ShapeDtypeStruct], variant: Variant
) -> list[jax.Array]:
    inputs = [_pad(x) for x in operands[:3]]
    call = _describe(variant, *inputs)
    launch_list = launches.forward(call, _plan.plan_forward(call.sizes, variant))
    wanted, stats_type = results
    types = [jax.ShapeDtypeStruct(_aligned(wanted.shape), wanted.dtype), stats_type, _WORK_COUNTER]
    out, stats, _ = _run(launch_list, [*inputs, *operands[3:]], types)
    return [out[..., : wanted.shape[-1]], stats]


def backward(
    operands: list[jax.Array], results: list[jax.ShapeDtypeStruct], variant: Variant, raw_dq: bool
) -> list[jax.Array]:
    query, key, value, scale, query_offset, out, stats, d_out, *d_lse = operands
    inputs = [_pad(query), _pad(key), _pad(value)]
    call = _describe(variant, *inputs)
    sizes, plan = call.sizes, _plan.plan_backward(call.sizes, variant)
    launch_list = launches.backward(call, plan, has_d_lse=bool(d_lse), raw_dq=raw_dq)

    key_dtype = jnp.float32 if plan.group_splits > 1 else key.dtype
    dtypes = results[0].dtype, key_dtype, key_dtype
    types = [jax.ShapeDtypeStruct(x.shape, dtype) for x, dtype in zip(inputs, dtypes, strict=True)]
    tiles = sizes.batch, sizes.heads, _plan.ceil_div(sizes.query_length, plan.tile_q)
    for words in launches.words_per_query_tile(sizes, plan).values():
        types.append(jax.ShapeDtypeStruct((*tiles, words), jnp.uint32))
    inputs += [scale, query_offset, _pad(out), stats, _pad(d_out), *d_lse]
    gradients = _run(launch_list, inputs, [*types, _WORK_COUNTER])[:3]
    return [
        x[..., : wanted.shape[-1]].astype(wanted.dtype)
        for x, wanted in zip(gradients, results, strict=True)
    ]
