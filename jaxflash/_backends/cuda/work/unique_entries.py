"""Cleans lists of keys with unique_entries.cuh, which is several times as fast as two sorts."""

import math
from dataclasses import dataclass

import jax

from jaxflash._backends.cuda import device
from jaxflash._backends.cuda.launch import arguments, configs
from jaxflash._backends.cuda.launch.launch_list import Int32, LaunchList
from jaxflash._backends.custom_call import BufferType
from jaxflash._backends.listed import lists
from jaxflash._values import ceil_div

_MOST_BITS = 2**19  # which every GPU's shared memory holds
_BITS_EACH = 512  # for each entry. More would take longer to read out than the entries to sort.
_WRITTEN_EACH = 8  # by a thread at once


@dataclass(frozen=True, kw_only=True)
class Config:
    kThreads: int
    kWordsEach: int
    kEntriesAtOnce: int
    kSharedBytes: int


def unique(devices: int, entries: jax.Array, count: int) -> jax.Array:
    """A `lists.Unique`, once it has the number of devices."""
    columns = entries.shape[-1]
    if count > min(_BITS_EACH * columns, _MOST_BITS):
        return lists.unique_by_sorting(entries, count)
    threads = 32 if columns <= 128 else 256
    each = 2 ** (ceil_div(count, 32 * threads) - 1).bit_length() | 1
    at_once = _WRITTEN_EACH * threads
    room = 4 * (threads * each + at_once) + 32
    config = Config(kThreads=threads, kWordsEach=each, kEntriesAtOnce=at_once, kSharedBytes=room)
    groups = (*(math.gcd(x, devices) for x in entries.shape[:-2]), 1)
    type_ = BufferType(entries.shape, entries.dtype, None, groups if max(groups) > 1 else ())
    launches = LaunchList(type_, device.card().starts_early)
    clean = launches.result(entries.shape, entries.dtype, None)
    launches.launch(
        configs.helper_kernel("unique_entries", "UniqueEntriesParams", config),
        clean.size(*range(entries.ndim - 1)),
        dict(entries=launches.arguments.address, clean=clean.address, columns=Int32(columns)),
    )
    return arguments.run(launches, device.card(), [entries], clean)
