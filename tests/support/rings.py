"""Runs a `Problem` through `ring_attention`, over a mesh of CPU devices or an axis of vmap."""

import functools
import inspect
import math

import jax
import jax.numpy as jnp
import numpy as np
from accuracy import ARRAYS, make_step, options_of
from calls import equations
from compiling import quick_jit
from jax import P
from reference import random_array, random_problem

import jaxflash
from jaxflash import _masks

OFFERED = inspect.signature(jaxflash.ring_attention).parameters
PER_EXAMPLE = "query_seq_lengths", "key_value_seq_lengths", "query_offset"


def mesh_of(**sizes):
    devices = jax.devices("cpu")[: math.prod(sizes.values())]
    return jax.sharding.Mesh(np.reshape(devices, (*sizes.values(),)), (*sizes,))


def score_specs(x, tokens):
    """For a bias or a mask. Arrays are sharded by their rows, and segment ids by their tokens."""

    def along(axis, array):
        is_whole = np.ndim(array) < -axis or array.shape[axis] == 1
        return P() if is_whole else P(*[None] * (array.ndim + axis), tokens)

    def of_part(part):
        axis = {_masks.Dense: -2, _masks.Segments: -1}.get(type(part))
        return jax.tree.map(lambda array: along(axis, array) if axis else P(), part)

    return x._map(of_part) if isinstance(x, _masks.Mask) else along(-2, x)


def over_mesh(mesh, tokens="ring", batch=None, heads=None):
    """`ring_attention` as a function of whole arrays."""

    def attention(**arguments):
        is_heads_first = arguments.get("layout") == "BNTH"
        rows = P(batch, heads, tokens) if is_heads_first else P(batch, tokens, heads)
        specs = dict.fromkeys(("query", "key", "value"), rows) | {"segment_ids": P(batch, tokens)}
        specs |= dict.fromkeys(PER_EXAMPLE, P(batch))
        specs |= dict.fromkeys(("alibi_slopes", "sinks"), P(heads))
        specs |= {x: score_specs(arguments.get(x), tokens) for x in ("bias", "mask")}
        others = dict(return_residual=rows, return_max_logit=P(batch, heads))
        results = rows, *(spec for name, spec in others.items() if arguments.get(name))
        traced = {
            name: x
            for name, x in arguments.items()
            if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x))
        }
        return jax.shard_map(
            lambda shards: jaxflash.ring_attention(**arguments | shards, axis_name=tokens),
            mesh=mesh,
            in_specs=({name: specs.get(name, P()) for name in traced},),
            out_specs=results if len(results) > 1 else rows,
        )(traced)

    return attention


def step_of(problem, attention):
    options = {name: x for name, x in options_of(problem).items() if name in (*OFFERED, "table")}
    return make_step(problem, attention, options)


def run(problem, attention=None):
    def in_layout(name, x):
        has_rows = np.ndim(x) > 2 and name not in ("dbias", "dtable")
        return x.swapaxes(1, 2) if problem.layout == "BNTH" and has_rows else x

    step, arguments = step_of(problem, attention or over_mesh(mesh_of(ring=4)))
    arguments |= {name: in_layout(name, arguments[name]) for name in ARRAYS}
    with jax.enable_x64(problem.query.dtype == np.float64):
        results = jax.device_get(quick_jit(step)(arguments))
    return {name: in_layout(name, x) for name, x in results.items()}


def problem_of(length=4 * 19, **options):
    return random_problem(2, length, 4, 16, key_heads=2, value_size=8, **options)


def documents(length):
    """Documents that cross shards, one of them in two parts, and padding."""
    ids = np.array([[0, 0, 1, 1, 1, 2, 2, -1], [3, 1, 1, 1, 1, -1, 3, 3]], np.int32)
    return ids[:, np.arange(length) * 8 // length]


PER_HEAD = dict(alibi_slopes=abs(random_array(4)) / 16, sinks=random_array(4, seed=2))


def run_mapped(problem, transform):
    """Over three shards. `transform` maps a function over a leading axis that it names "ring"."""
    step, arguments = step_of(problem, functools.partial(jaxflash.ring_attention, axis_name="ring"))

    def shard(x):
        return np.stack(np.split(x, 3, 1) if x.ndim > 1 else [x] * 3)

    results = transform(step)(jax.tree.map(shard, arguments))
    return jax.tree.map(lambda x: np.concatenate(np.array(x), 1), results)


@functools.cache
def training_step(devices=4, length=1024, **options):
    """Traced, with `length` tokens on each device."""
    mesh = mesh_of(ring=devices)

    def step(*operands):
        def attend(query, key, value):
            return over_mesh(mesh)(query=query, key=key, value=value, **options)

        out, pullback = jax.vjp(attend, *operands)
        return out, pullback(out)

    sharding = jax.NamedSharding(mesh, P(None, "ring"))
    x = jax.ShapeDtypeStruct((2, devices * length, 2, 64), jnp.bfloat16, sharding=sharding)
    return quick_jit(step).trace(x, x, x)


def loops(**options):
    return [x for x in equations(training_step(**options).jaxpr) if x.primitive.name == "scan"]
