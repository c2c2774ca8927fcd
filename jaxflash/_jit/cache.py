"""Cubins in memory and on disk. There are no locks: two processes may both compile a kernel."""

import contextlib
import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

_CHECKSUM_BYTES = 32
_memory: dict[str, bytes] = {}
_unwritable: set[Path] = set()


def directory() -> Path:
    if setting := os.environ.get("JAXFLASH_CACHE_DIR"):
        return Path(os.path.expanduser(setting))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "jaxflash"


def get_or_create(key: str, create: Callable[[], bytes]) -> bytes:
    if key not in _memory:
        path = directory() / f"{key}.cubin"
        cubin = _read(path, key)
        if cubin is None:
            cubin = create()
            _write(path, _checksum(key, cubin) + cubin)
        _memory[key] = cubin
    return _memory[key]


def _checksum(key: str, cubin: bytes) -> bytes:
    return hashlib.sha256(key.encode() + cubin).digest()


def _read(path: Path, key: str) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    checksum, cubin = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return cubin if checksum == _checksum(key, cubin) else None


def _write(path: Path, entry: bytes) -> None:
    temporary = None
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=".partial")
        with os.fdopen(descriptor, "wb") as file:
            file.write(entry)
        os.replace(temporary, path)
    except OSError as error:
        if temporary:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
        if path.parent not in _unwritable:
            _unwritable.add(path.parent)
            warnings.warn(
                f"jaxflash cannot write its kernel cache in {path.parent} ({error}), so every "
                "process compiles its kernels again. Set JAXFLASH_CACHE_DIR to a writable folder.",
                stacklevel=1,
            )
