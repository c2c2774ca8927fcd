"""On a fused array, a GPU runs the kernels of three arrays with other addresses and strides."""

import re
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sanitizer import interpreter

import jaxflash
from jaxflash._backends import custom_call
from jaxflash._backends.cuda.jit import build

SPACING = 2**40  # between the buffers' addresses
PARTS = dict(q=0, k=1, v=2, dq=0, dk=1, dv=2)


def launches_of(monkeypatch, attend, *types):
    """A training step's StableHLO, and what each of its launches is given."""
    compiled, found, call = [], [], custom_call.call

    def launch(buffers, image, blocks, threads, params, starts_early):
        kernel, offsets = compiled[image.cubin[0]]
        words = partial(np.frombuffer, bytes(params), np.int64)
        found.append(
            SimpleNamespace(
                kernel=(kernel, offsets, blocks, threads),
                offsets=offsets,
                words=words,
                buffers=buffers,
            )
        )

    def tensor_map(address, element, swizzle, promotion, extents, strides, box):
        return np.int64([address, *extents[1:], *strides[1:]]).tobytes()  # but the channels'

    def interpret(name, arguments, buffers, **attributes):
        driver = SimpleNamespace(multiprocessors=132, fill=lambda *_: None, tensor_map=tensor_map)
        driver.launch = partial(launch, buffers)
        shapes = dict(arguments=[dict(shape=x.shape) for x in buffers], results=[])
        program = dict(program=attributes["program"].tobytes())
        interpreter.run(driver, attributes | shapes | program, range(0, 99 * SPACING, SPACING))
        return call(name, arguments, buffers, **attributes)

    def step(*arrays):
        out, pull_back = jax.vjp(attend, *arrays)
        return pull_back(out)

    with monkeypatch.context() as patch:
        patch.setattr(
            build,
            "cubin",
            lambda *kernel: compiled.append(kernel[:2]) or bytes([len(compiled) - 1]),
        )
        patch.setattr(custom_call, "call", interpret)
        return jax.jit(step).trace(*types).lower(lowering_platforms=("cuda",)).as_text(), found


def assert_views(launch, name, counts, layout):
    """The parameter `name` is its own heads of a fused buffer. Tells whether the launch has it."""
    if name in launch.offsets:  # a tensor map
        address, *axes = launch.words(7, launch.offsets[name])
        found = {*zip(axes[:3], axes[3:], strict=True)}
    elif f"{name}.data" in launch.offsets:
        address, *strides = launch.words(4, launch.offsets[f"{name}.data"])
    else:
        return False
    number, start = divmod(address, SPACING)
    buffer, part = launch.buffers[number], PARTS[name]
    assert (number == 0) == (name in "qkv")
    if name in ("dk", "dv") and buffer.shape[layout.index("N")] != sum(counts):
        assert (start, buffer.dtype) == (0, np.float32)  # sums of parts
        return False
    whole = np.empty(buffer.shape, buffer.dtype)
    view = np.split(whole, np.cumsum(counts)[:2], layout.index("N"))[part]
    view = view.transpose([layout.index(axis) for axis in "BNTH"])
    assert start == view.ctypes.data - whole.ctypes.data
    if name in launch.offsets:
        assert found == {*zip(view.shape[:3], view.strides, strict=False)}
    else:
        assert [x * whole.itemsize for x in strides] == [*view.strides[:3]]
    return True


@pytest.mark.parametrize("architecture", ["sm_90a", "sm_80"])
@pytest.mark.parametrize(
    ("batch", "length", "heads", "dim", "sums_parts", "options"),
    [
        (32, 1024, (12, 12), 64, False, {}),
        (4, 4096, (16, 16), 128, False, {}),
        (8, 2048, (32, 8), 64, False, dict(layout="BNTH")),
        (2, 300, (6, 2), 256, True, dict(reproducible=True)),
        (300, 20, (4, 1), 64, False, {}),
        (8, 1024, (8, 8), 512, False, {}),
        (2, 300, (4, 1), 20, True, dict(dtype=np.float32)),
    ],
)
def test_only_addresses_and_strides_differ(
    monkeypatch, architecture, batch, length, heads, dim, sums_parts, options
):
    monkeypatch.setenv("JAXFLASH_ARCH", architecture)
    monkeypatch.delenv("JAXFLASH_PORTABLE", raising=False)
    options, counts = dict(layout="BTNH", is_causal=True) | options, (*heads, heads[1])
    dtype, layout = options.pop("dtype", jnp.bfloat16), options["layout"]
    qkv, *three = (
        jax.ShapeDtypeStruct([dict(B=batch, T=length, N=count, H=dim)[x] for x in layout], dtype)
        for count in (sum(counts), *counts)
    )
    attend = partial(jaxflash.qkv_attention, num_kv_heads=heads[1], **options)
    text, ours = launches_of(monkeypatch, attend, qkv)
    other_text, theirs = launches_of(
        monkeypatch, partial(jaxflash.dot_product_attention, **options), *three
    )

    assert [x.kernel for x in ours] == [x.kernel for x in theirs]
    for own, other in zip(ours, theirs, strict=True):
        for offset in (x for name, x in own.offsets.items() if name.endswith(("heads", "rows"))):
            assert own.words(1, offset).astype("i4") == other.words(1, offset).astype("i4")
    viewed = {name for x in ours for name in PARTS if assert_views(x, name, counts, layout)}
    assert viewed == {*PARTS}
    assert any("dk_sums.data" in x.offsets for x in ours) == sums_parts
    if dtype == jnp.bfloat16:
        own, other = ({*re.findall(r"stablehlo\.(\w+).*xbf16>", x)} for x in (text, other_text))
        assert own <= other
        assert own.isdisjoint({"slice", "pad", "concatenate", "transpose"})
