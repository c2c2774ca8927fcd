"""What the two kernels for short sequences share: when they suit, and how their blocks fit."""

from jaxflash._backends.cuda.device import RESERVED_BYTES
from jaxflash._backends.cuda.plan.plans import Template
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.cuda.plan.scoring import Bias
from jaxflash._backends.cuda.sm80 import family
from jaxflash._backends.cuda.work import forward_pass
from jaxflash._values import ceil_div

# They know one sequence to an example, and read no cache.
LACKS = forward_pass.CACHES | {"sequences"}

_MOST_TOKENS = 128
_STAGES_THAT_FIT, _LEAST_BLOCKS = 6, 10  # on each multiprocessor
_SCHEDULERS, _LANE_REGISTERS = 4, 512  # of a multiprocessor, and of each of those
_MOST_BLOCKS = 16  # that every card takes


def template(name: str, params_type: str) -> Template:
    return family.template(name, params_type)._replace(has_table=False)


def padded(count: int) -> int:
    return 16 * ceil_div(count, 16)


def _length(request: Request) -> int:
    return max(request.sizes.query_length, request.sizes.key_length)


def is_short(request: Request) -> bool:
    """Hopper's kernels are faster once their tiles are nearly full, unless XLA splits floats."""
    has_rival = request.card.runs_hopper_kernels and request.features.terms == 1
    most = _MOST_TOKENS - 16 if has_rival and request.widest > 32 else _MOST_TOKENS
    return _length(request) <= most


def is_busy(request: Request, resident: int) -> bool:
    """Nothing loads while a lone block computes, but the other kernels would waste more."""
    return resident >= (2 if _length(request) > 64 else 1)


def tile_bytes(request: Request, rows: int, *channels: int) -> int:
    """See short/padded_tile.cuh."""
    return sum(rows * (2 * request.features.terms * padded(count) + 16) for count in channels)


def bias_registers(request: Request, keys: int) -> int:
    """See short/held_bias.cuh."""
    return keys * request.features.bias_bytes // 8


def resident_blocks(request: Request, threads: int, shared_bytes: int, registers: float) -> int:
    """On one multiprocessor."""
    by_memory = (request.card.shared_limit + RESERVED_BYTES) // (shared_bytes + RESERVED_BYTES)
    warps = _SCHEDULERS * (_LANE_REGISTERS // (8 * ceil_div(min(int(registers), 256), 8)))
    return min(by_memory, 32 * warps // threads, _MOST_BLOCKS, 1536 // threads)


def examples_in_turn(request: Request, blocks_for_each: int, stage_bytes: int) -> int:
    """Several, where a block can then keep their bias, or where one is too little work to be worth
    looking up alone. The card must still get a few waves."""
    is_worth_it = request.features.bias is not Bias.NONE or request.widest <= 32
    if not is_worth_it or _STAGES_THAT_FIT * stage_bytes > request.card.shared_limit:
        return 1
    blocks = request.sizes.batch * blocks_for_each // request.partition.devices
    most = blocks // (_LEAST_BLOCKS * request.card.multiprocessors)
    return next((n for n in (16, 4) if n <= most), 1)


def work_bytes(examples: int) -> int:
    """See short/examples.cuh. The kernel asserts that it is enough."""
    return 256 * examples
