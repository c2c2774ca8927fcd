"""What Hopper's kernels have in common."""

from collections.abc import Iterable

from jaxflash._backends.cuda.device import RESERVED_BYTES
from jaxflash._backends.cuda.plan.plans import Template
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.cuda.plan.scoring import Bias
from jaxflash._backends.protocol import dtypes
from jaxflash._values import ceil_div

SHARED_BYTES = 227 * 1024
ROOM = 224 * 1024  # for tiles; the rest holds barriers, work items and values for each row

# Not "highest_precision": exact sums need an addition after every product.
DTYPES = dtypes("bfloat16", "float16", "float32")


def cheapest_tile(length: int, tiles: Iterable[int]) -> int:
    """The first of those that cost least. A step costs about as much as 24 more tokens."""
    return min(tiles, key=lambda tile: ceil_div(length, tile) * (tile + 24))


def shared_bytes(resident: int) -> int:
    """For each of so many blocks on a multiprocessor."""
    return (SHARED_BYTES + RESERVED_BYTES) // resident - RESERVED_BYTES


def template(name: str, params_type: str) -> Template:
    return Template(f"sm90/{name}", f"sm90::{params_type}", is_persistent=True, uses_tma=True)


def suits(request: Request) -> bool:
    """Wider rows outgrow shared memory."""
    return request.card.runs_hopper_kernels and request.features.terms * request.widest <= 256


def may_pair(request: Request) -> bool:
    """Whether two blocks of one computing group fit a multiprocessor. They overlap each other."""
    features = request.features
    is_plain = features.terms == 1 and not (features.has_8_bit_keys or features.works_per_score)
    is_small = request.widest <= 128 and features.bias is Bias.NONE
    return is_plain and is_small and not request.spec.spare_multiprocessors
