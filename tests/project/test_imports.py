"""Imports run one way between layers, never in a circle, and into no private part of JAX."""

import ast
import functools
import graphlib
import re
import subprocess
import sys

import pytest
from checkout import KERNELS, ROOT

PACKAGE = ROOT / "jaxflash"

# For each folder, its layers from the lowest. A file may use its own part and those of lower
# layers, but no other part of its own layer. "*" holds whatever is not named, as one part.
PYTHON_LAYERS = {
    ".": [
        "_values _quantized _native",
        "_functions",
        "_masks",
        "_spec",
        "_backends",
        "_rules",
        "_api",
        "_adapters",
        "_install",
        "*",
    ],
    "_backends": ["*", "listed", "cpu cuda tiled", "registry"],
    "_backends/cuda": ["device", "jit", "plan", "launch", "work", "sm80 sm90", "*"],
}
HEADER_LAYERS = {".": ["semantics", "core", "math", "work", "helpers async", "sm80 sm90"]}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@functools.cache
def python_graph():
    """Modules are tuples of names."""
    paths = {x.relative_to(PACKAGE).with_suffix("").parts: x for x in PACKAGE.rglob("*.py")}
    modules = {name[:-1] if name[-1] == "__init__" else name: x for name, x in paths.items()}

    def home(name):
        return name if name in modules or name == ("_native",) else home(name[:-1])

    def used(path):
        names = (tuple(x.split(".")) for x in imported_names(path))
        return {home(x[1:]) for x in names if x[0] == "jaxflash"}

    # The package imports its public names back, for type checkers.
    return {name: used(path) for name, path in modules.items() if name}


def header_graph():
    def used(path):
        names = re.findall(r'^#include ["<](.*?)[">]', path.read_text("utf-8"), re.MULTILINE)
        return {tuple(x.split("/")) for x in names}

    return {x.relative_to(KERNELS).parts: used(x) for x in KERNELS.rglob("*.*")}


def place(layers, name):
    """The height of a part's layer, and the part."""
    heights = {part: height for height, layer in enumerate(layers) for part in layer.split()}
    part = name if name in heights else "*"
    return heights[part], part


def wrong_way(graph, layers_by_folder):
    found = set()
    for folder, layers in layers_by_folder.items():
        prefix = () if folder == "." else tuple(folder.split("/"))
        for pair in ((user, x) for user, used in graph.items() for x in used):
            if all(x[: len(prefix)] == prefix for x in pair):
                own, other = (place(layers, (*x, "*")[len(prefix)]) for x in pair)
                if own != other and own[0] <= other[0]:
                    found.add(pair)
    return found


@pytest.mark.parametrize(
    ("graph", "layers"), [(python_graph, PYTHON_LAYERS), (header_graph, HEADER_LAYERS)]
)
def test_imports_run_one_way(graph, layers):
    assert wrong_way(graph(), layers) == set()
    graphlib.TopologicalSorter(graph()).prepare()  # raises on a circle


@pytest.mark.parametrize(
    ("user", "used"),
    [
        ("_spec.new", "_rules.lowering"),
        ("_backends.tiled.new", "_backends.cpu"),
        ("_backends.cuda.sm90.new", "_backends.cuda.sm80.forward"),
        ("_backends.cuda.jit.new", ""),
    ],
)
def test_a_new_file_is_held_to_its_layer(user, used):
    user, used = (tuple(filter(None, x.split("."))) for x in (user, used))
    assert wrong_way(python_graph() | {user: {used}}, PYTHON_LAYERS) == {(user, used)}


def test_the_cpu_kernels_share_only_the_semantics():
    sources = "".join(x.read_text("utf-8") for x in (ROOT / "csrc/cpu").rglob("*.*"))
    assert {*re.findall(r'#include "kernels/(\w+)', sources)} == {"semantics"}


def test_no_private_part_of_jax_is_imported():
    names = {x for path in PACKAGE.rglob("*.py") for x in imported_names(path)}
    assert "jax.numpy" in names
    assert not [x for x in names if x.startswith("jax._src")]


def test_frameworks_are_imported_only_on_demand():
    script = """
import sys
import jaxflash
from jaxflash import *
assert not {"flax", "equinox", "haiku", "keras"} & set(sys.modules)
assert not hasattr(jaxflash, "keras")
assert [x for x in dir(jaxflash) if x[0] != "_"] == sorted(jaxflash.__all__)
assert callable(jaxflash.flax.attention_fn) and "equinox" not in sys.modules
assert callable(jaxflash.equinox.MultiheadAttention)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
