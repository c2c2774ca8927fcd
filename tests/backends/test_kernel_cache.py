"""The cache of compiled kernels on disk: damage, races, eviction and permissions."""

import errno
import hashlib
import logging
import os
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from fresh_process import run_python

from jaxflash._backends.cuda.jit import build, cache, eviction, nvrtc, source

KEYS = [f"{number:064x}" for number in range(4)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXFLASH_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.setattr(cache, "_memory", {})
    return tmp_path / "kernels"


@pytest.fixture
def default_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("JAXFLASH_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cache, "_memory", {})
    return tmp_path / "jaxflash"


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def make_old(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def in_a_new_process(key, fresh):
    cache._memory.clear()
    cache._swept.clear()
    eviction._room.clear()
    return cache.get_or_create(key, lambda: fresh)


def test_an_entry_outlives_the_process(folder):
    assert in_a_new_process("a", b"first") == b"first"
    assert in_a_new_process("a", b"second") == b"first"
    assert in_a_new_process("b", b"third") == b"third"
    assert names_in(folder) == ["a.cubin", "b.cubin"]
    assert folder.stat().st_mode & 0o077 == 0
    assert (folder / "a.cubin").stat().st_mode & 0o077 == 0


def test_an_entry_of_the_first_format_is_read(default_folder):
    default_folder.mkdir(mode=0o700)
    (default_folder / "a.cubin").touch(mode=0o600)
    (default_folder / "a.cubin").write_bytes(hashlib.sha256(b"afirst").digest() + b"first")
    assert in_a_new_process("a", b"second") == b"first"


@pytest.mark.parametrize(
    "damage",
    [lambda entry: b"", lambda entry: entry[:-1], lambda entry: entry[:-1] + b"?"],
    ids=["emptied", "truncated", "altered"],
)
def test_a_damaged_entry_is_replaced(folder, damage):
    in_a_new_process("a", b"first")
    path = folder / "a.cubin"
    path.write_bytes(damage(path.read_bytes()))
    assert in_a_new_process("a", b"second") == b"second"
    assert in_a_new_process("a", b"third") == b"second"


def test_an_entry_under_another_name_is_ignored(folder):
    in_a_new_process("a", b"first")
    (folder / "a.cubin").rename(folder / "b.cubin")
    assert in_a_new_process("b", b"second") == b"second"


def test_an_unwritable_folder_costs_one_warning(folder):
    folder.write_text("a file where the folder should be")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert cache.get_or_create("a", lambda: b"first") == b"first"
        assert cache.get_or_create("b", lambda: b"second") == b"second"
        assert cache.get_or_create("a", lambda: b"third") == b"first"
    assert len(caught) == 1
    assert "JAXFLASH_CACHE_DIR" in str(caught[0].message)


def test_a_read_only_folder_still_serves_its_entries(folder, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    in_a_new_process("a", b"first")
    for module, name in [(tempfile, "mkstemp"), (os, "utime"), (os, "unlink"), (os, "mkdir")]:
        monkeypatch.setattr(module, name, refuse)  # root may write whatever the mode says
    with pytest.warns(UserWarning, match="Read-only.*JAXFLASH_CACHE_DIR") as caught:
        assert in_a_new_process("a", b"second") == b"first"
        assert not caught
        assert in_a_new_process("b", b"third") == b"third"
        assert in_a_new_process("c", b"fourth") == b"fourth"
    assert len(caught) == 1


def test_a_folder_that_is_deleted_during_a_compilation_comes_back(folder):
    assert cache.get_or_create("a", lambda: shutil.rmtree(folder) or b"first") == b"first"
    assert in_a_new_process("a", b"second") == b"first"


def test_a_user_with_no_home_gets_no_folder_named_tilde(default_folder, tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    monkeypatch.setattr(cache, "_warned", set())
    monkeypatch.chdir(tmp_path)
    with pytest.warns(UserWarning, match="no home folder"):
        assert in_a_new_process("a", b"first") == b"first"
    assert not names_in(tmp_path)


# One interpreter forks all the processes, which saves importing JAX in each.
PROCESSES = """
import os, resource, signal, warnings
from jaxflash._backends.cuda.jit import cache

def start(job, folder):
    if pid := os.fork():
        return pid
    os.environ["JAXFLASH_CACHE_DIR"] = os.path.join(os.environ["ROOT"], folder)
    try:
        job()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)

def finish(*pids):
    print(*(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids))

def race():
    warnings.simplefilter("error")
    os.read(gate, 1)
    for key in [f"{number:064x}" for number in range(4)] * 5:
        cache._memory.clear()
        assert cache.get_or_create(key, lambda: key.encode() * 4000) == key.encode() * 4000

def race_for_room():
    os.environ["JAXFLASH_CACHE_MAX_MB"] = "0"
    race()

def write_too_much(on_limit):
    signal.signal(signal.SIGXFSZ, on_limit)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    with warnings.catch_warnings(record=True) as caught:
        assert cache.get_or_create("a", lambda: bytes(2000)) == bytes(2000)
        assert cache.get_or_create("b", lambda: bytes(90000)) == bytes(90000)
    assert len(caught) == 1

for job in race, race_for_room:
    gate, opener = os.pipe()
    racers = [start(job, job.__name__ + "/kernels") for _ in range(8)]
    os.write(opener, bytes(8))
    finish(*racers)
finish(start(lambda: write_too_much(signal.SIG_DFL), "killed"))
finish(start(lambda: write_too_much(signal.SIG_IGN), "full"))
"""


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    """For each scene, its folder and the exit codes of its processes."""
    root = tmp_path_factory.mktemp("processes")
    lines = run_python(PROCESSES, ROOT=root).splitlines()
    folders = "race/kernels", "race_for_room/kernels", "killed", "full"
    return {
        name.partition("/")[0]: (root / name, [*map(int, line.split())])
        for name, line in zip(folders, lines, strict=True)
    }


def test_eight_processes_start_cold_at_once(processes, folder):
    left, codes = processes["race"]
    assert codes == [0] * 8
    shutil.copytree(left, folder)
    assert names_in(folder) == [f"{key}.cubin" for key in KEYS]
    assert all(in_a_new_process(key, b"again") == key.encode() * 4000 for key in KEYS)


def test_eight_processes_evict_each_others_entries(processes):
    left, codes = processes["race_for_room"]
    assert codes == [0] * 8
    assert not names_in(left)


def test_a_kill_in_mid_write_leaves_no_entry_and_is_cleaned_up_later(processes, folder):
    left, codes = processes["killed"]
    assert codes == [-signal.SIGXFSZ]
    (partial,) = shutil.copytree(left, folder).iterdir()
    assert partial.stat().st_size == 1000
    assert in_a_new_process("a", b"first") == b"first"
    assert partial.exists()  # so young a file may have a live writer
    make_old(partial, 3600)
    assert in_a_new_process("a", b"second") == b"first"
    assert names_in(folder) == ["a.cubin"]


def test_a_full_disk_costs_one_warning_and_leaves_nothing(processes):
    left, codes = processes["full"]
    assert codes == [0]
    assert not names_in(left)


def test_the_entries_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setenv("JAXFLASH_CACHE_MAX_MB", "1")
    for key in KEYS[:3]:
        in_a_new_process(key, bytes(300_000))
    for key, age in zip(KEYS, (300, 200, 100), strict=False):
        # A read later than the last write, after which most mounts record no more.
        os.utime(folder / f"{key}.cubin", (time.time() - age, 0))
    in_a_new_process(KEYS[0], b"unused")
    in_a_new_process(KEYS[3], bytes(300_000))
    assert names_in(folder) == [f"{KEYS[number]}.cubin" for number in (0, 2, 3)]


def test_a_full_cache_is_listed_rarely_and_never_passes_its_limit(folder, monkeypatch):
    monkeypatch.setenv("JAXFLASH_CACHE_MAX_MB", "1")
    for key in KEYS[:2]:
        in_a_new_process(key, bytes(490_000))
    listings, entries = [], eviction.entries
    monkeypatch.setattr(eviction, "entries", lambda x: listings.append(x) or entries(x))
    for number in range(100, 140):
        cache.get_or_create(f"{number:064x}", lambda: bytes(1000))
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 10**6
    assert len(listings) == 4


def test_other_files_in_the_folder_are_left_alone(folder, monkeypatch):
    monkeypatch.setenv("JAXFLASH_CACHE_MAX_MB", "0")
    folder.mkdir()
    for name in "download.partial", "mine.cubin":
        (folder / name).write_text("the user's")
        make_old(folder / name, 3600)
    assert in_a_new_process(KEYS[0], b"first") == b"first"
    assert names_in(folder) == ["download.partial", "mine.cubin"]


@pytest.mark.parametrize("value", ["1GB", "-1"])
def test_a_limit_that_is_no_size_is_refused(folder, monkeypatch, value):
    monkeypatch.setenv("JAXFLASH_CACHE_MAX_MB", value)
    with pytest.raises(ValueError, match=f"JAXFLASH_CACHE_MAX_MB is '{value}'.*megabytes"):
        in_a_new_process("a", b"first")


def give_away(path, monkeypatch):
    if os.geteuid() == 0:
        os.chown(path, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)


OPENINGS = {
    "group": lambda path, _: path.chmod(0o770),
    "everyone": lambda path, _: path.chmod(0o707),
    "owner": give_away,
}


@pytest.mark.parametrize("opening", OPENINGS)
def test_a_folder_open_to_others_is_used_only_if_named(default_folder, monkeypatch, opening):
    in_a_new_process("a", b"planted")
    OPENINGS[opening](default_folder, monkeypatch)
    with pytest.warns(UserWarning, match="another user.*mode 700.*JAXFLASH_CACHE_DIR") as caught:
        assert in_a_new_process("a", b"compiled") == b"compiled"
        assert in_a_new_process("b", b"compiled") == b"compiled"
    assert len(caught) == 1
    assert names_in(default_folder) == ["a.cubin"]
    monkeypatch.setenv("JAXFLASH_CACHE_DIR", str(default_folder))
    assert in_a_new_process("a", b"compiled") == b"planted"


def test_an_entry_open_to_others_is_replaced(default_folder):
    in_a_new_process("a", b"planted")
    (default_folder / "a.cubin").chmod(0o666)
    assert in_a_new_process("a", b"compiled") == b"compiled"
    assert in_a_new_process("a", b"again") == b"compiled"


@pytest.mark.parametrize(("folder_mode", "mode"), [(0o755, 0o600), (0o775, 0o640), (0o777, 0o644)])
def test_only_those_who_may_write_to_the_folder_may_read_entries(folder, folder_mode, mode):
    folder.mkdir()
    folder.chmod(folder_mode)
    in_a_new_process("a", b"first")
    assert (folder / "a.cubin").stat().st_mode & 0o777 == mode


def test_threads_compile_each_kernel_once_and_different_ones_together(folder):
    all_asking, both_compiling = threading.Barrier(8), threading.Barrier(2)
    compiled = []

    def ask(key):
        def create():
            compiled.append(key)
            both_compiling.wait(timeout=60)
            return key.encode()

        all_asking.wait(timeout=60)
        return cache.get_or_create(key, create)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, "aaaabbbb")) == [b"a"] * 4 + [b"b"] * 4
    assert sorted(compiled) == ["a", "b"]


def test_a_failed_compilation_is_tried_again(folder):
    with pytest.raises(ZeroDivisionError):
        cache.get_or_create("a", lambda: 1 / 0)
    assert cache.get_or_create("a", lambda: b"first") == b"first"


@pytest.mark.skipif(sys.platform != "linux", reason="NVRTC needs Linux")
def test_threads_share_the_compiler_and_each_compilation_is_logged(folder, caplog, monkeypatch):
    header = """
    namespace jaxflash { template <class Config> void tiny(int* x) { *x = Config::kThreads; } }
    void follow_last_kernel() {}
    using Params = int*;
    """
    monkeypatch.setattr(source, "headers", lambda kernel: {"tiny.cuh": header})

    def cubin(threads):
        kernel = source.Instance("tiny.cuh", "tiny", "Params", {"kThreads": threads, "kTile": 8})
        return build.cubin(kernel, {}, "sm_80")

    with caplog.at_level(logging.INFO, "jaxflash"), ThreadPoolExecutor(4) as pool:
        first, second, *again = pool.map(cubin, [32, 64, 32, 64])
        cache._memory.clear()
        assert again == [first, second] == [cubin(32), cubin(64)]
    assert first != second
    line = rf"Compiled jaxflash_tiny for sm_80 in \S+ s with NVRTC {nvrtc.find().version}"
    logged = [re.match(rf"{line}: kThreads=(\d+) kTile=8", text)[1] for text in caplog.messages]
    assert sorted(logged) == ["32", "64"]
