"""Which GPU the kernels are for."""

import os
import re
from typing import Any, NamedTuple

import jax

# By compute capability: KiB of shared memory for one block, and multiprocessors.
_CARDS = {
    80: (163, 108),
    86: (99, 84),
    87: (163, 16),
    89: (99, 142),
    90: (227, 132),
    100: (227, 148),
    103: (227, 160),
    120: (99, 188),
}
OLDEST = 80  # that has kernels
RESERVED_BYTES = 1024  # of shared memory, which the driver keeps for each block
_ADA, _HOPPER = 89, 90
_UNLISTED = _CARDS[86]  # no card since the oldest has less shared memory


class Card(NamedTuple):
    capability: int  # such as 86 for compute capability 8.6
    shared_limit: int  # bytes for one block
    multiprocessors: int  # of the largest such card; a hint only
    adds_vectors: bool  # four floats at once, atomically
    converts_fp8: bool
    runs_hopper_kernels: bool

    @property
    def starts_early(self) -> bool:
        """Whether a kernel can start while the last one ends; see follow_last_kernel in ptx.cuh."""
        return self.capability >= 90

    @property
    def architecture(self) -> str:
        """As NVRTC names it. Hopper's own instructions need the suffix."""
        return f"sm_{self.capability}{'a' if self.capability == 90 else ''}"


def capability() -> int | None:
    """That of JAXFLASH_ARCH, or else of the local GPU, however old. None if there is neither."""
    if named := _setting("JAXFLASH_ARCH", oldest=0):
        return named
    try:
        found = list(map(capability_of, jax.local_devices(backend="cuda")))
    except RuntimeError:
        return None
    return next((x for x in found if x >= OLDEST), found[0])


def is_too_old(capability: int | None) -> bool:
    return capability is not None and capability < OLDEST


def card() -> Card:
    own = capability()
    if own is None:
        raise RuntimeError(
            "jaxflash is lowering for CUDA, but finds no GPU to compile for. "
            "Set JAXFLASH_ARCH to an architecture such as sm_90 to lower without one."
        )
    if is_too_old(own):
        raise NotImplementedError(
            f"The GPU is an sm_{own}, but jaxflash's kernels need sm_{OLDEST} (Ampere) or later."
        )
    forced = _setting("JAXFLASH_PORTABLE", OLDEST)
    both = own, forced or own
    return Card(
        capability=own,
        shared_limit=1024 * min(_CARDS.get(x, _UNLISTED)[0] for x in both),
        multiprocessors=_CARDS.get(own, _UNLISTED)[1],
        adds_vectors=min(both) >= _HOPPER,
        converts_fp8=min(both) >= _ADA,
        runs_hopper_kernels=own == _HOPPER and not forced,
    )


def capability_of(gpu: Any) -> int:
    return int(gpu.compute_capability.replace(".", ""))


def _setting(name: str, oldest: int) -> int | None:
    if not (text := os.environ.get(name)):
        return None
    match = re.fullmatch(r"sm_?([1-9]\d{1,2})a?", text)
    if not match or int(match[1]) < oldest:
        limit = f" from sm_{oldest} on" if oldest else ""
        raise ValueError(
            f"{name} is {text!r}, but must name an architecture{limit}, such as 'sm_86'. "
            "Correct or unset it."
        )
    return int(match[1])
