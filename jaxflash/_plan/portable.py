"""Plans for the kernels in csrc/kernels/sm80, fitted to a card's shared memory."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from jaxflash._plan import splits
from jaxflash._plan.plans import BackwardPlan, ForwardPlan, Tiling
from jaxflash._plan.request import Request
from jaxflash._values import ceil_div

_SPARE_BYTES = 768  # for the work item, and for alignment
_RESERVED_BYTES = 1024  # by the driver, for each block
_TILE_REGISTERS = 200  # of 255; the rest hold addresses and blocks of operands


class Home(enum.IntEnum):
    """Where a product finds an operand; see operand.cuh."""

    REGISTERS = 0
    SHARED = 1
    GLOBAL = 2


@dataclass(frozen=True)
class _PortableTiling(Tiling):
    family = "sm80"
    is_persistent = False

    kept_home: int
    streamed_home: int
    # Those of a gradient or of the output that this launch writes.
    first_key_channel: int = 0
    key_channels: int = 0
    first_value_channel: int = 0
    value_channels: int = 0


class _Load(NamedTuple):
    """What a kernel holds for each token."""

    kept: tuple[int, ...]  # channels of the operands that stay
    streamed: tuple[int, ...]  # and of those that go by
    sums: int  # channels that it accumulates
    scores: int  # tiles of scores that it needs at once
    keeps_keys: bool = False  # then the queries' row terms go by too
    finds_dq: bool = False  # through an exchange of d_scores


class _Shape(NamedTuple):
    bands: int  # of 16 kept tokens, for each warp
    warps: int
    streamed: int  # tokens in a step
    kept_home: Home = Home.SHARED
    streamed_home: Home = Home.SHARED

    @property
    def kept(self) -> int:
        return 16 * self.bands * self.warps


def _shared_bytes(request: Request, load: _Load, shape: _Shape) -> int:
    kept = request.row_bytes(*load.kept) * (shape.kept_home is Home.SHARED)
    streamed = request.row_bytes(*load.streamed) * (shape.streamed_home is Home.SHARED)
    streamed += 12 * load.keeps_keys + 2 * request.features.terms * shape.kept * load.finds_dq
    return shape.kept * kept + 2 * shape.streamed * streamed + _SPARE_BYTES


def _registers(request: Request, load: _Load, shape: _Shape) -> int:
    """An estimate, which tests/test_kernel_builds.py holds against the compiler."""
    features = request.features
    per_score = load.scores + 0.5 * (features.terms - 1) + 0.25 * features.count
    kept = features.terms * sum(load.kept) // 4 * (shape.kept_home is Home.REGISTERS)
    band = load.sums // 2 + shape.streamed // 2 * per_score + kept + 4 * features.count
    in_global = 16 * (Home.GLOBAL in (shape.kept_home, shape.streamed_home))
    return int(shape.bands * band + (12 + in_global) * features.terms - 12)


def _shapes(request: Request, load: _Load) -> Iterator[_Shape]:
    """From the fastest down. The last needs no shared memory."""
    for bands, streamed in (2, 64), (2, 32), (1, 64), (1, 32), (1, 16):
        small = _Shape(bands, 4, streamed)
        if 2 * _shared_bytes(request, load, small) + _RESERVED_BYTES <= request.card.shared_limit:
            yield small  # two blocks overlap better than one of twice the size
        yield _Shape(bands, 8, streamed)
    for streamed in 32, 16:
        yield _Shape(1, 4, streamed)
    for streamed in 32, 16:
        yield _Shape(1, 8, streamed, Home.GLOBAL)
    yield _Shape(1, 4, 16, Home.GLOBAL, Home.GLOBAL)


def _choose(request: Request, load: _Load) -> _Shape:
    *shapes, last = _shapes(request, load)
    fitting = (
        shape
        for shape in shapes
        if _shared_bytes(request, load, shape) <= request.card.shared_limit
        and _registers(request, load, shape) <= _TILE_REGISTERS
    )
    return next(fitting, last)


def _tiling(request: Request, load: _Load, shape: _Shape, **channels: int) -> Tiling:
    tiles = (shape.streamed, shape.kept) if load.keeps_keys else (shape.kept, shape.streamed)
    homes = int(shape.kept_home), int(shape.streamed_home)
    room = _shared_bytes(request, load, shape)
    return _PortableTiling(*tiles, 32 * shape.warps, room, *homes, **channels)


def _most_sums(request: Request) -> int:
    return 256 if request.features.terms <= 2 else 192


def _runs(request: Request, channels: int) -> list[tuple[int, int]]:
    """The first channel and the count of each launch. Runs start on a panel."""
    launches = ceil_div(channels, _most_sums(request))
    width = 64 * ceil_div(channels, 64 * launches)
    return [(first, min(width, channels - first)) for first in range(0, channels, width)]


def forward(request: Request) -> ForwardPlan:
    head_dim, runs = request.sizes.head_dim, _runs(request, request.sizes.value_dim)
    width = runs[0][1]
    load = _Load((head_dim,), (head_dim, width), width, scores=1)
    shape = _choose(request, load)
    return ForwardPlan(
        tuple(
            _tiling(request, load, shape, first_value_channel=first, value_channels=count)
            for first, count in runs
        )
    )


def _query_launches(request: Request) -> tuple[Tiling, ...]:
    dims = request.sizes.head_dim, request.sizes.value_dim
    runs = _runs(request, dims[0])
    load = _Load(dims, dims, runs[0][1], scores=2)
    shape = _choose(request, load)
    return tuple(
        _tiling(request, load, shape, first_key_channel=first, key_channels=count)
        for first, count in runs
    )


def _key_launches(request: Request, finds_dq: bool) -> tuple[Tiling, ...]:
    head_dim, value_dim = dims = request.sizes.head_dim, request.sizes.value_dim
    if head_dim + value_dim <= _most_sums(request):
        runs = [dict(key_channels=head_dim, value_channels=value_dim)]
    else:
        runs = [dict(first_key_channel=x, key_channels=n) for x, n in _runs(request, head_dim)]
        runs += [
            dict(first_value_channel=x, value_channels=n) for x, n in _runs(request, value_dim)
        ]
    sums = max(run.get("key_channels", 0) + run.get("value_channels", 0) for run in runs)
    load = _Load(dims, dims, sums, scores=2, keeps_keys=True, finds_dq=finds_dq)
    shape = _choose(request, load)
    return tuple(_tiling(request, load, shape, **run) for run in runs)


def _keys_can_find_dq(request: Request) -> bool:
    """That saves two of seven products, but adds in no fixed order."""
    dims = request.sizes.head_dim, request.sizes.value_dim
    if request.variant.reproducible or sum(dims) > _most_sums(request) or request.widest > 128:
        return False
    load = _Load(dims, dims, sum(dims), scores=2, keeps_keys=True, finds_dq=True)
    return _choose(request, load).kept_home is Home.SHARED


def backward(request: Request) -> BackwardPlan:
    finds_dq = _keys_can_find_dq(request)
    key_launches = _key_launches(request, finds_dq)
    parts = splits.group_splits(request, key_launches[0])
    return BackwardPlan(
        key_launches=key_launches,
        query_launches=() if finds_dq else _query_launches(request),
        group_splits=parts,
        keeps_parts_apart=parts > 1,
        section=splits.section(request, key_launches[0], parts),
        sums_dq=finds_dq,
    )


def bias_gradient(request: Request) -> Tiling:
    row_bytes = request.row_bytes(request.sizes.head_dim, request.sizes.value_dim)
    for tile_kv in (64, 32, 16) if request.features.count <= 2 else (32, 16):
        room = tile_kv * row_bytes + _SPARE_BYTES
        if room <= request.card.shared_limit // 2:
            return _PortableTiling(64, tile_kv, 128, room, int(Home.GLOBAL), int(Home.SHARED))
    return _PortableTiling(64, 16, 128, _SPARE_BYTES, int(Home.GLOBAL), int(Home.GLOBAL))
