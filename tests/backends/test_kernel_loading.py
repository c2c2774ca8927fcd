"""How the launch handler loads kernels, against a mock of the driver."""

import functools
import re
import struct
import sys
import zipfile

import jax
import jax.numpy as jnp
import pytest
from checkout import ROOT
from mock_process import run_over_mock
from sanitizer.interpreter import read_kernels

import jaxflash
from jaxflash._backends.cuda.jit import nvrtc

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the handler needs Linux")

HOPPERS = "jaxflash_sm90_forward"


@pytest.fixture
def run(tmp_path_factory):
    return functools.partial(run_over_mock, tmp_path_factory.getbasetemp(), "mock_driver")


def refusals(run, kernels, card=(90, 227)):
    outcomes = run(f"set_card{card}\nresult = [load(**x) for x in {kernels}]")
    return [x for x in outcomes if isinstance(x, str)]


# The first GPU's load ends only when the second has launched, as behind a collective.
BESIDE_A_WAITING_LOAD = """
import threading

known = load("known", context=2)
loading, launched, was_freed = threading.Event(), threading.Event(), []

@while_loading
def wait_for_the_other_gpu():
    if threading.current_thread() is first:
        loading.set()
        was_freed.append(launched.wait(30))

first = threading.Thread(target=load, args=["new"])
first.start()
loading.wait(30)
others = [load("known", context=2), load("new", context=2)]
launched.set()
first.join()
result = dict(was_freed=was_freed, known=known, others=others)
"""


def test_a_load_that_waits_for_its_gpu_holds_up_no_other(run):
    result = run(BESIDE_A_WAITING_LOAD)
    assert result["was_freed"] == [True]
    found, new = result["others"]
    assert found == result["known"] != new
    assert isinstance(new, int)


RACE = """
import threading
from concurrent.futures import ThreadPoolExecutor

both_loading, arrivals = threading.Barrier(2), []
while_loading(lambda: arrivals.append(both_loading.wait(30)))
with ThreadPoolExecutor(2) as pool:
    kernels = [*pool.map(load, ["same"] * 2)]
result = dict(kernels=[*kernels, load("same")], loads=len(arrivals), met=not both_loading.broken)
"""


def test_threads_that_load_one_kernel_together_both_get_it(run):
    result = run(RACE)
    assert (result["loads"], result["met"]) == (2, True)
    (kernel,) = {*result["kernels"]}
    assert isinstance(kernel, int)


def test_a_cubin_that_the_driver_refuses_names_both_gpus(run):
    (text,) = refusals(run, [dict(threads="damaged")], card=(86, 99))
    assert re.search("compiled for sm_90a, on GPU 0, an sm_86: CUDA_ERROR.*Lower the program", text)


def test_a_kernel_that_needs_more_shared_memory_than_the_card_has_is_refused(run):
    sizes = [(0, 101376), (16, 101360), (0, 166912), (16, 101376)]
    kernels = [dict(architecture="sm_80", static_bytes=x, shared_bytes=y) for x, y in sizes]
    remedy = "JAXFLASH_ARCH=sm_86.*JAXFLASH_PORTABLE=sm_86"
    for text, needed in zip(refusals(run, kernels, (86, 99)), (166912, 101392), strict=True):
        assert re.search(f"sm_80.*sm_86: it needs {needed} bytes.* has 101376.*{remedy}", text)


@pytest.mark.parametrize(("groups", "needed"), [(3, 168), (4, 128), (5, 96)])
def test_a_hopper_kernel_with_too_few_registers_is_refused_every_time(run, groups, needed):
    counts = needed, needed - 7, needed - 8, needed - 8  # they are allocated in eights
    kernels = [dict(name=HOPPERS, threads=128 * groups, registers=x) for x in counts]
    first, again = refusals(run, kernels)
    assert first == again
    assert re.search(f"{HOPPERS}.* {needed - 8} registers.* {needed} .*hang.*PORTABLE=sm_90", first)


def test_kernels_that_trade_no_registers_may_have_few(run):
    kernels = [(HOPPERS, 256), ("jaxflash_sm80_forward", 512), ("jaxflash_rank_keys", 1024)]
    assert not refusals(run, [dict(name=x, threads=y, registers=24) for x, y in kernels])


def resources_of(cubin):
    """What the driver reads in the .nv.info sections: records of a format, a kind and a size."""
    (table,) = struct.unpack_from("<Q", cubin, 0x28)
    entry_bytes, sections = struct.unpack_from("<HH", cubin, 0x3A)
    records = {}
    for index in range(sections):
        type_, at, size = struct.unpack_from("<4xI16xQQ", cubin, table + index * entry_bytes)
        end = at + size
        while type_ == 0x70000000 and at < end:
            format_, kind, size = struct.unpack_from("<BBH", cubin, at)
            records[kind] = at + 4
            at += 4 + (size if format_ == 4 else 0)
    (threads,) = struct.unpack_from("<I", cubin, records[0x05])  # EIATTR_MAX_THREADS
    (registers,) = struct.unpack_from("<4xI", cubin, records[0x2F])  # EIATTR_REGCOUNT
    return dict(threads=threads, registers=registers)


def kernels_in(program):
    """From a program's text, in which MLIR writes most bytes as a backslash and two digits."""
    for text in re.findall(r'kernels = "([^"]*)"', program):
        pairs = re.findall(r"\\([0-9A-F]{2})|\\?(.)", text)
        for image in read_kernels(bytes(int(x, 16) if x else ord(y) for x, y in pairs)):
            names = dict(name=image.name.decode(), shared_bytes=image.shared_bytes)
            yield names | resources_of(image.cubin)


def test_a_real_cubin_with_too_few_registers_is_refused(run):
    source = "__global__ void __launch_bounds__(384, 1) kernel(int* x) { *x = 1; }"
    cubin, log = nvrtc.find("sm_90a").compile(source, {}, ["-arch=sm_90a", "--ptxas-options=-v"])
    (text,) = refusals(run, [dict(name=HOPPERS, **resources_of(cubin))])
    assert f"384 threads {re.search('Used (.*? registers)', log)[1]}" in text


@pytest.mark.parametrize(
    ("groups", "length", "head_size"), [(3, 3072, 128), (4, 3072, 64), (5, 256, 64)]
)
def test_real_hopper_kernels_load(run, hopper, groups, length, head_size):
    x = jax.ShapeDtypeStruct((16, length, 16, head_size), jnp.bfloat16)
    jax.clear_caches()
    traced = jax.jit(jaxflash.dot_product_attention).trace(x, x, x)
    kernels = [*kernels_in(traced.lower(lowering_platforms=("cuda",)).as_text())]
    assert (HOPPERS, 128 * groups) in [(x["name"], x["threads"]) for x in kernels]
    assert not refusals(run, kernels)


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/stored/*.zip")), ids=lambda path: path.stem
)
def test_the_kernels_of_stored_programs_load(run, path):
    kernels = []
    with zipfile.ZipFile(path) as archive:
        for name in filter(lambda name: name.endswith("/cuda"), archive.namelist()):
            program = jax.export.deserialize(bytearray(archive.read(name)))
            for part in [program, program.vjp()] if program.has_vjp() else [program]:
                kernels += kernels_in(part.mlir_module())
    assert {HOPPERS, "jaxflash_sm90_backward"} <= {x["name"] for x in kernels if x["threads"] > 256}
    assert not refusals(run, kernels)
