"""Programs that outlive their process: `jax.export` and JAX's compilation cache."""

import pickle

import jax
import numpy as np
from accuracy import assert_accurate
from exporting import export_for
from fresh_process import run_python
from meshes import ROWS, make_mesh
from reference import random_problem

import jaxflash

RUN_EXPORTED = """
import os, pathlib, pickle
import jax, jaxflash
from meshes import KINDS, ROWS, make_mesh

jax.config.update("jax_num_cpu_devices", 4)
path = pathlib.Path(os.environ["EXCHANGE"])
programs, arrays = pickle.loads(path.read_bytes())
results = []
for kind, program in programs.items():
    place = jax.NamedSharding(make_mesh(kind), ROWS) if kind in KINDS else jax.devices(kind)[0]
    *operands, d_output = jax.device_put(arrays, place)

    @jax.jit
    def step(operands, d_output):
        output, pullback = jax.vjp(jax.export.deserialize(program).call, *operands)
        return dict(zip(("output", "dq", "dk", "dv"), (output, *pullback(d_output))))

    results.append(jax.device_get(step(operands, d_output)))
path.write_bytes(pickle.dumps(results))
"""


def export(arrays, backend):
    attend = jax.jit(lambda *x: jaxflash.dot_product_attention(*x, is_causal=True))
    return export_for(backend, attend)(*arrays)


def test_an_exported_gradient_needs_neither_kernel_cache_nor_compiler(backend, tmp_path):
    problem = random_problem(2, 150, 4, 64, key_heads=2, is_causal=True, with_residual=False)
    operands = [problem.query, problem.key, problem.value]
    placed = {backend: operands}
    for kind in ("automatic", "explicit") if backend == "cpu" else ():
        placed[kind] = jax.device_put(operands, jax.NamedSharding(make_mesh(kind), ROWS))
    programs = {kind: export(x, backend).serialize(vjp_order=1) for kind, x in placed.items()}
    exchange, cache = tmp_path / "exchange", tmp_path / "cache"
    exchange.write_bytes(pickle.dumps((programs, [*operands, problem.d_output])))

    missing = tmp_path / "missing.so"
    run_python(RUN_EXPORTED, EXCHANGE=exchange, JAXFLASH_CACHE_DIR=cache, JAXFLASH_NVRTC=missing)
    assert not cache.exists()
    for _, results in zip(programs, pickle.loads(exchange.read_bytes()), strict=True):
        assert_accurate(problem, results)


def test_every_call_carries_its_format_version(backend):
    exported = export([np.zeros((2, 150, 4, 64), jax.numpy.bfloat16)] * 3, backend)
    lines = exported.vjp().mlir_module().splitlines()
    calls = [line for line in lines if "custom_call @jaxflash" in line]
    assert len(calls) == 2
    assert all("version = 1 : i64" in call for call in calls)


COUNT_CACHE_EVENTS = """
import hashlib, os
import jax, jaxflash
from meshes import ROWS, make_mesh
from reference import random_array

jax.config.update("jax_num_cpu_devices", 4)
events, digest = [], hashlib.sha256()
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
places = [jax.devices(os.environ["BACKEND"])[0]]
if os.environ["BACKEND"] == "cpu":
    places += [jax.NamedSharding(make_mesh(kind), ROWS) for kind in ("automatic", "explicit")]
attend = jax.jit(lambda x: jaxflash.dot_product_attention(x, x, x, is_causal=True))
for place in places:
    x = jax.device_put(random_array(2, 150, 4, 64, dtype=jax.numpy.bfloat16), place)
    digest.update(jax.device_get(attend(x)).tobytes())
print(events.count("cache_hits"), events.count("cache_misses"), digest.hexdigest())
"""


def test_a_second_process_finds_its_programs_in_the_compilation_cache(backend, tmp_path):
    settings = dict(
        BACKEND=backend,
        JAX_COMPILATION_CACHE_DIR=tmp_path,
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0,
        JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES=-1,
    )
    first, second = (run_python(COUNT_CACHE_EVENTS, **settings).split() for _ in range(2))
    hits, misses, digest = first
    assert hits == "0" != misses
    assert second == [misses, "0", digest]
