"""How the portable kernels fit a card's shared memory and registers.

Each kernel has a list of shapes from the fastest down, and takes the first that fits. The last
reads its operands from global memory, and always does.
"""

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxflash._backends.cuda.device import RESERVED_BYTES
from jaxflash._backends.cuda.plan.plans import Template, Tiling
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.protocol import dtypes, names

DTYPES = dtypes("bfloat16", "float16", "float32") | names("highest_precision")

_SPARE_BYTES = 768  # for the work item, and for alignment
# Of 255. The rest hold addresses and operands; test_kernel_builds.py checks that they do.
_TILE_REGISTERS = 192


class Home(enum.IntEnum):
    """Where a product finds an operand; see operand.cuh."""

    SHARED = 0
    GLOBAL = 1


@dataclass(frozen=True, kw_only=True)
class Homes:
    kKeptHome: int
    kStreamedHome: int


def template(name: str, params_type: str) -> Template:
    return Template(f"sm80/{name}", f"sm80::{params_type}", is_persistent=False, uses_tma=False)


def suits(request: Request) -> bool:
    """Some shape fits every card and every size."""
    return True


class Shape(NamedTuple):
    kept: int  # tokens that stay in a block
    streamed: int  # tokens that go by in a step
    warps: int
    kept_home: Home = Home.SHARED
    streamed_home: Home = Home.SHARED
    needs_company: bool = False  # is only fast where two blocks fit a multiprocessor

    def tile_bytes(self, kept_row: int, streamed_row: int) -> int:
        kept = self.kept * kept_row * (self.kept_home is Home.SHARED)
        streamed = 2 * self.streamed * streamed_row * (self.streamed_home is Home.SHARED)
        return kept + streamed + _SPARE_BYTES

    @property
    def homes(self) -> Homes:
        return Homes(kKeptHome=int(self.kept_home), kStreamedHome=int(self.streamed_home))

    def tiling(
        self, template: Template, config: Any, room: int, keeps_keys: bool = False
    ) -> Tiling:
        return Tiling(
            template=template,
            config=config,
            tile_q=self.streamed if keeps_keys else self.kept,
            tile_kv=self.kept if keeps_keys else self.streamed,
            threads=32 * self.warps,
            shared_bytes=room,
        )


def first_that_fits(
    request: Request,
    shapes: Iterable[Shape],
    shared_bytes: Callable[[Shape], int],
    registers: Callable[[Shape], float],
) -> Shape:
    def fits(shape: Shape) -> bool:
        blocks = 2 if shape.needs_company else 1
        used = blocks * shared_bytes(shape) + (blocks - 1) * RESERVED_BYTES
        terms, is_in_global = request.features.terms, shape.kept_home is Home.GLOBAL
        operands = 20 * (terms - 1) + 8 * terms * is_in_global
        return used <= request.card.shared_limit and registers(shape) + operands <= _TILE_REGISTERS

    *others, last = shapes
    return next(filter(fits, others), last)


def extra_registers(request: Request) -> int:
    """The same code takes a few more from sm_100 on."""
    return 5 if request.card.capability >= 100 else 0


def score_registers(request: Request, scores: float, bands: int, tiles: int) -> float:
    """For a thread that has this many `scores`, in `tiles` arrays at once."""
    features = request.features
    return scores * (tiles + 0.5 * (features.terms - 1) + 0.3 * features.count) + (
        4 * bands * features.count
    )
