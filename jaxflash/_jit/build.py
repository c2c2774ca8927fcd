"""A kernel's cubin, from the cache or from the compiler."""

import hashlib
from collections.abc import Mapping

from jaxflash._jit import cache, nvrtc, source


def flags(architecture: str) -> list[str]:
    return [f"-arch={architecture}", "-std=c++20", "-default-device", "--ptxas-options=-v"]


def cubin(kernel: source.Kernel, param_offsets: Mapping[str, int], architecture: str) -> bytes:
    compiler = nvrtc.find()
    text, headers = source.entry_point(kernel, param_offsets), source.headers(kernel)
    options = flags(architecture)
    parts = [compiler.version, *options, text, *headers.keys(), *headers.values()]
    key = hashlib.sha256("\0".join(parts).encode()).hexdigest()
    return cache.get_or_create(key, lambda: compiler.compile(text, headers, options).cubin)
