"""Writes what users of the installed release may have stored, with the results that it gave.

    python -P tests/stored/store.py tests/stored/RELEASE.zip

An archive is written once, by its release, and never again. It needs no GPU.
"""

import io
import os
import pickle
import sys
import zipfile
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import nvidia.cuda_nvrtc

import jaxflash
from jaxflash import masks

TARGETS = "jaxflash_cpu_forward", "jaxflash_cpu_backward", "jaxflash_cuda_launch"
ALLOWED = [jax.export.DisabledSafetyCheck.custom_call(name) for name in TARGETS]
LENGTH = 40

rng = np.random.default_rng(0)


def normal(*shape, dtype=jnp.bfloat16):
    return rng.standard_normal(shape).astype(dtype)


def operands(*rows, dtype=jnp.bfloat16):
    return [normal(*rows, heads, 16, dtype=dtype) for heads in (4, 2, 2)]


def mask_of_every_kind():
    ids = np.arange(LENGTH) // 25
    layout, array = rng.random((5, 5)) < 0.3, rng.random((LENGTH, LENGTH)) < 0.9
    near = masks.window(3, 1) | masks.chunks(8) | masks.prefix(2) | masks.blocks(layout, 8)
    return near & masks.segments(ids) & array & masks.window(30, None)


def causal(query, key, value):
    return jaxflash.dot_product_attention(query, key, value, is_causal=True)


def options(query, key, value, bias, slopes, sinks, scale):
    return jaxflash.dot_product_attention(
        *(x.swapaxes(1, 2) for x in (query, key, value)),
        bias,
        scale=scale,
        alibi_slopes=slopes,
        sinks=sinks,
        logits_soft_cap=5.0,
        dropout_rate=0.25,
        dropout_rng=jax.random.key(1),
        key_value_seq_lengths=np.array([LENGTH, 17]),
        layout="BNTH",
        return_residual=True,
    )


def masked(query, key, value, mask=mask_of_every_kind()):  # noqa: B008
    return jaxflash.dot_product_attention(query, key, value, mask=mask)


def packed(query, key, value):
    offsets = np.array([0, 9, 9, 37])
    return jaxflash.varlen_attention(query, key, value, offsets, offsets, is_causal=True)


def paged(query, new, keys, values):
    table, lengths = np.array([[4, 0, 2], [1, 3, -1]]), np.array([21, 12])
    keys, values = (jaxflash.write_pages(x, new, table, lengths - 3) for x in (keys, values))
    tree = np.array([[1, 0, 0], [1, 1, 0], [1, 0, 1]], bool)
    return jaxflash.paged_attention(query, keys, values, table, lengths, mask=tree)


def store_program(archive, function, arguments, platforms=("cpu", "cuda"), name=None, order=1):
    folder = f"programs/{name or function.__name__}"
    for platform in platforms:
        export = jax.export.export(jax.jit(function), platforms=[platform], disabled_checks=ALLOWED)
        archive.writestr(f"{folder}/{platform}", bytes(export(*arguments).serialize(order)))
    case = dict(arguments=arguments, results=function(*arguments))
    if order:
        case["cotangents"] = jax.tree.map(
            lambda x: normal(*x.shape, dtype=x.dtype), case["results"]
        )
        case["gradients"] = jax.vjp(function, *arguments)[1](case["cotangents"])
    archive.writestr(f"{folder}/case", pickle.dumps(jax.device_get(case)))


def store_programs(archive):
    store_program(archive, causal, operands(2, LENGTH))
    scores = normal(4, LENGTH, LENGTH, dtype=np.float32), *normal(2, 4, dtype=np.float32) / 8
    store_program(
        archive, options, [*operands(2, LENGTH, dtype=np.float16), *scores, np.float32(0.3)]
    )
    store_program(archive, masked, operands(1, LENGTH, dtype=np.float32))
    store_program(archive, packed, operands(LENGTH))
    caches = [jaxflash.quantize(normal(5, 8, 2, 16)) for _ in range(2)]
    store_program(archive, paged, [normal(2, 3, 4, 16), normal(2, 3, 2, 16), *caches], order=0)
    mesh = jax.make_mesh((2, 2), ("batch", "heads"), (jax.sharding.AxisType.Auto,) * 2)
    shards = jax.device_put(
        operands(2, LENGTH), jax.NamedSharding(mesh, jax.P("batch", None, "heads"))
    )
    store_program(archive, causal, shards, ["cpu"], "sharded")


def store_objects(archive):
    def store(name, thing, **case):
        archive.writestr(f"objects/{name}", pickle.dumps(thing))
        archive.writestr(f"objects/{name}.case", pickle.dumps(jax.device_get(case)))

    cache, query = jaxflash.quantize(normal(5, 8, 2, 16)), normal(1, 1, 4, 16)
    call = dict(page_table=np.array([[3, 1]]), kv_lengths=np.array([13]))
    output = jaxflash.paged_attention(query, cache, cache, **call)
    store(
        "cache",
        cache,
        values=cache.values,
        scale=cache.scale,
        query=query,
        call=call,
        output=output,
    )

    reach = jnp.asarray(rng.integers(1, 9, LENGTH))
    function = masks.from_function(lambda b, h, i, j: abs(i - j) % 11 <= reach[i])
    mask = mask_of_every_kind() & (function | function.classify(LENGTH) & masks.causal())
    arrays = operands(1, LENGTH)
    output = jaxflash.dot_product_attention(*arrays, mask=mask)
    store("mask", mask, dense=mask.to_dense(LENGTH), operands=arrays, output=output)

    sizes = dict(num_heads=4, query_size=32, num_kv_heads=2, use_query_bias=True)
    layer = jaxflash.equinox.MultiheadAttention(**sizes, key=jax.random.key(2))
    x, leaves = normal(LENGTH, 32, dtype=np.float32), io.BytesIO()
    eqx.tree_serialise_leaves(leaves, layer)
    store("layer", layer, sizes=sizes, leaves=leaves.getvalue(), tokens=x, output=layer(x, x, x))


if __name__ == "__main__":
    # Every driver that jaxflash supports loads what CUDA 12 compiles.
    compiler = Path(*nvidia.cuda_nvrtc.__path__, "lib", "libnvrtc.so.12")
    os.environ.update(JAXFLASH_ARCH="sm_90a", JAXFLASH_NVRTC=str(compiler))
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_traceback_in_locations_limit", 0)  # or programs hold local paths
    with zipfile.ZipFile(sys.argv[1], "x", zipfile.ZIP_LZMA) as archive:
        store_programs(archive)
        store_objects(archive)
