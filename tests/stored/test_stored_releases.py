"""What each release stored still loads, and gives that release's results; see stored/store.py."""

import io
import pickle
import zipfile
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
from accuracy import assert_same_bits
from meshes import ROWS, make_mesh

import jaxflash

ARCHIVES = sorted(Path(__file__).parent.glob("*.zip"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.stem)
def archive(request):
    with zipfile.ZipFile(request.param) as opened:
        yield opened


def load(archive, name):
    return pickle.loads(archive.read(name))


def assert_close(found, stored):
    """The stored results are a CPU's, so a GPU's may differ by a few 16-bit roundings."""
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(stored), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
        assert np.linalg.norm(x - y) <= 0.01 * np.linalg.norm(y)


def check_program(archive, name, platform, place=None):
    program = jax.export.deserialize(bytearray(archive.read(f"programs/{name}/{platform}")))
    case = load(archive, f"programs/{name}/case")
    arguments = jax.device_put(case["arguments"], place)
    assert_close(jax.jit(program.call)(*arguments), case["results"])
    if "gradients" in case:
        pull_back = jax.jit(lambda x, cotangents: jax.vjp(program.call, *x)[1](cotangents))
        assert_close(pull_back(arguments, case["cotangents"]), case["gradients"])


def test_there_is_a_release():
    assert ARCHIVES


@pytest.mark.parametrize("name", ["causal", "options", "masked", "packed", "paged"])
def test_programs(backend, archive, name):
    if backend == "gpu" and jax.devices("gpu")[0].compute_capability != "9.0":
        pytest.skip("the programs carry Hopper's kernels")
    check_program(archive, name, "cuda" if backend == "gpu" else "cpu")


def test_a_sharded_program(archive):
    check_program(archive, "sharded", "cpu", jax.NamedSharding(make_mesh("automatic"), ROWS))


def test_a_quantized_cache(backend, archive):
    cache, case = load(archive, "objects/cache"), load(archive, "objects/cache.case")
    assert_same_bits(jax.device_get(cache), jaxflash.Quantized(case["values"], case["scale"]))
    output = jaxflash.paged_attention(case["query"], cache, cache, **case["call"])
    assert_close(output, case["output"])


def test_a_mask(backend, archive):
    mask, case = load(archive, "objects/mask"), load(archive, "objects/mask.case")
    np.testing.assert_array_equal(mask.to_dense(case["dense"].shape[-1]), case["dense"])
    assert_close(jaxflash.dot_product_attention(*case["operands"], mask=mask), case["output"])


def test_an_equinox_layer_from_a_pickle_and_from_its_leaves(backend, archive):
    case = load(archive, "objects/layer.case")
    fresh = jaxflash.equinox.MultiheadAttention(**case["sizes"], key=jax.random.key(0))
    restored = eqx.tree_deserialise_leaves(io.BytesIO(case["leaves"]), fresh)
    for layer in (load(archive, "objects/layer"), restored):
        assert_close(layer(*[case["tokens"]] * 3), case["output"])
