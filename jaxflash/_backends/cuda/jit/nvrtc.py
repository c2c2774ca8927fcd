"""Finds NVRTC, and compiles text to a cubin with it."""

import ctypes
import functools
import importlib.metadata
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

# For each CUDA version: the wheel, and where it puts the library.
WHEELS = {
    13: ("nvidia-cuda-nvrtc", "nvidia/cu13/lib/libnvrtc.so.13"),
    12: ("nvidia-cuda-nvrtc-cu12", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"),
}
_OLDEST = 12, 8  # as in the cuda12 extra
_RTLD_DI_ORIGIN, _PATH_MAX = 6, 4096


class Compiled(NamedTuple):
    cubin: bytes
    log: str


@dataclass(frozen=True)
class Compiler:
    path: Path
    version: str  # tells builds apart in the cache's keys, so it is finer than `cuda_version`

    def cuda_version(self) -> tuple[int, int]:
        major, minor = ctypes.c_int(), ctypes.c_int()
        _load(self.path).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        return major.value, minor.value

    def capabilities(self) -> list[int]:
        """Those that it can compile for, such as 86 for compute capability 8.6."""
        library, count = _load(self.path), ctypes.c_int()
        library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
        found = (ctypes.c_int * count.value)()
        library.nvrtcGetSupportedArchs(found)
        return list(found)

    def compile(
        self, source: str, headers: Mapping[str, str], flags: Sequence[str], form: str = "CUBIN"
    ) -> Compiled:
        """The `form` may also be "PTX"."""
        library = _load(self.path)
        program = ctypes.c_void_p()
        # Beside a driver, NVRTC keeps a cache of its own, whose results come without their logs.
        flags = [*flags, "--no-cache"] if self.cuda_version() >= (12, 9) else flags

        def call(function: str, *arguments: object) -> None:
            if code := getattr(library, function)(*arguments):
                raise RuntimeError(f"{function}: {library.nvrtcGetErrorString(code).decode()}")

        def fetch(what: str) -> bytes:
            size = ctypes.c_size_t()
            call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
            buffer = ctypes.create_string_buffer(size.value)
            call(f"nvrtcGet{what}", program, buffer)
            return buffer.raw

        includes = len(headers), _strings(list(headers.values())), _strings(list(headers))
        call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"kernel.cu", *includes)
        try:
            code = library.nvrtcCompileProgram(program, len(flags), _strings(flags))
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
            if code:
                raise RuntimeError(
                    f"NVRTC {self.version} could not compile a jaxflash kernel "
                    f"({library.nvrtcGetErrorString(code).decode()}).\n\n{log}\nSource:\n{source}"
                )
            return Compiled(fetch(form), log)
        finally:
            library.nvrtcDestroyProgram(ctypes.byref(program))


def _strings(texts: Sequence[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


@functools.cache
def _load(path: Path) -> ctypes.CDLL:
    try:
        # NVRTC opens its builtins by name, and the loader may not look in the same folder.
        for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(builtins))
        library = ctypes.CDLL(str(path))
        library.nvrtcGetErrorString.restype = ctypes.c_char_p
    except (OSError, AttributeError) as error:
        raise RuntimeError(
            f"Cannot load NVRTC from {path}: {error}. Reinstall jaxflash's cuda12 or cuda13 "
            "extra, or set JAXFLASH_NVRTC to the path of a working libnvrtc.so."
        ) from error
    return library


@functools.cache
def _distribution(name: str) -> importlib.metadata.Distribution | None:
    try:
        return importlib.metadata.distribution(name)
    except importlib.metadata.PackageNotFoundError:
        return None


@functools.cache
def from_wheel(cuda_version: int) -> Compiler | None:
    name, library = WHEELS[cuda_version]
    wheel = _distribution(name)
    if wheel and (path := Path(str(wheel.locate_file(library)))).is_file():
        return Compiler(path, wheel.version)
    return None


@functools.cache
def from_system(cuda_version: int) -> Compiler | None:
    """Where the loader looks, as for JAX's local CUDA: LD_LIBRARY_PATH, conda and the system."""
    name = Path(WHEELS[cuda_version][1]).name
    try:
        library = ctypes.CDLL(name)
    except OSError:
        return None
    folder = ctypes.create_string_buffer(_PATH_MAX)
    ctypes.CDLL("libdl.so.2").dlinfo(ctypes.c_void_p(library._handle), _RTLD_DI_ORIGIN, folder)
    return _from_file(Path(os.fsdecode(folder.value), name))


def _from_file(path: Path) -> Compiler:
    path = path.resolve()
    return Compiler(path, f"{path.name} of {path.stat().st_size} bytes")


def _installed() -> Iterator[Compiler]:
    """In order of preference."""
    # A driver that runs JAX's CUDA 12 plugin may be too old for cubins from version 13.
    only_12 = _distribution("jax-cuda12-plugin") and not _distribution("jax-cuda13-plugin")
    for look in from_wheel, from_system:
        yield from filter(None, map(look, (12, 13) if only_12 else (13, 12)))


def _from_setting(setting: str) -> Compiler:
    if not Path(setting).is_file():
        raise RuntimeError(
            f"JAXFLASH_NVRTC is {setting!r}, which is not a file. "
            "Set it to the path of libnvrtc.so, or unset it."
        )
    return _from_file(Path(setting))


def find(architecture: str | None = None) -> Compiler:
    """The first that can compile for the architecture, such as "sm_90a", if one is given."""
    setting = os.environ.get("JAXFLASH_NVRTC")
    reasons = {}  # by path, since the loader also finds a wheel's library once that is loaded
    for compiler in [_from_setting(setting)] if setting else _installed():
        known = [f"sm_{x}" for x in compiler.capabilities()]
        if not setting and compiler.cuda_version() < _OLDEST:
            reason = "is older than {}.{}, which jaxflash needs".format(*_OLDEST)
        elif architecture and architecture.removesuffix("a") not in known:
            reason = f"cannot compile for {architecture} (it has {', '.join(known)})"
        else:
            return compiler
        path = compiler.path.resolve()
        reasons[path] = "NVRTC {}.{} at {} {}.".format(*compiler.cuda_version(), path, reason)
    if not reasons:
        raise RuntimeError(
            "jaxflash compiles its GPU kernels with NVRTC, which is not installed. Install "
            "jaxflash's cuda13 or cuda12 extra, whichever matches your JAX, or set JAXFLASH_NVRTC "
            "to the path of libnvrtc.so."
        )
    remedy = (
        "JAXFLASH_NVRTC chose it. Unset that, or set it"
        if setting
        else "Upgrade with `pip install --upgrade nvidia-cuda-nvrtc` (nvidia-cuda-nvrtc-cu12 for "
        "a driver before 580), or set JAXFLASH_NVRTC"
    )
    raise RuntimeError(f"{' '.join(reasons.values())} {remedy} to the path of a newer libnvrtc.so.")
