"""Asks NVIDIA's driver directly, so that it can be told from JAX's view of it."""

import ctypes
from typing import NamedTuple

LIBRARY = "libcuda.so.1"


class Driver(NamedTuple):
    cuda_version: tuple[int, int]  # the newest that it runs
    error: str | None  # why it does not start, such as CUDA_ERROR_NO_DEVICE


def find() -> Driver | None:
    try:
        library = ctypes.CDLL(LIBRARY)
    except OSError:
        return None
    version, name = ctypes.c_int(), ctypes.c_char_p()
    library.cuDriverGetVersion(ctypes.pointer(version))
    error = None
    if code := library.cuInit(0):
        library.cuGetErrorName(code, ctypes.pointer(name))
        error = name.value.decode() if name.value else f"error {code}"
    return Driver((version.value // 1000, version.value % 1000 // 10), error)
