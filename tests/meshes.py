"""Meshes of four devices, and what a program that was compiled for one does on each."""

import math
import re

import jax
import numpy as np
from accuracy import ARRAYS
from jax import P
from jax.sharding import AxisType

KINDS = {
    "automatic": (AxisType.Auto, AxisType.Auto),
    "explicit": (AxisType.Explicit, AxisType.Explicit),
    "mixed": (AxisType.Explicit, AxisType.Auto),
}
ROWS = P("batch", None, "heads")


def make_mesh(kind, shape=(2, 2), devices=None):
    devices = np.reshape(jax.devices("cpu")[:4] if devices is None else devices, shape)
    return jax.sharding.Mesh(devices, ("batch", "heads"), axis_types=KINDS[kind])


def natural_spec(name, x):
    """Shards every batch and head axis of one of `make_step`'s arguments."""
    if name in ARRAYS:
        axes = ROWS
    elif name in ("alibi_slopes", "sinks"):
        axes = ("heads",)
    elif name == "dropout_rng":
        axes = ()
    else:
        axes = ("batch", "heads") if np.ndim(x) == 4 else ("batch",)
    return P(*(axis if size > 1 else None for axis, size in zip(axes, np.shape(x), strict=False)))


def shardings_of(mesh, arguments, **specs):
    """`specs` are those that differ from the natural ones."""

    def sharding(path, x):
        name = path[0].key
        return jax.NamedSharding(mesh, specs.get(name, natural_spec(name, x)))

    return jax.tree.map_with_path(sharding, arguments)


def kernel_operands(text):
    """The shapes of the operands of each of our calls in compiled HLO."""
    calls = re.findall(r'custom_call_target="jaxflash_\w+", operand_layout_constraints=(.*?}})', text)
    return [[(*map(int, x.split(",")),) for x in re.findall(r"\[([\d,]+)\]", y)] for y in calls]


def assert_stays_local(text, query_size, calls=2):
    """No operand is gathered, and each kernel sees a quarter of the queries."""
    assert not re.search("all-gather|all-to-all|collective-permute", text)
    assert [4 * math.prod(query) for query, *_ in kernel_operands(text)] == [query_size] * calls
