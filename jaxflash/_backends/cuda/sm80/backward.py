"""The portable backward, whose Config is a shape's `Homes`."""

from collections.abc import Iterable

from jaxflash._backends.cuda.launch.kernel import Kernel
from jaxflash._backends.cuda.plan import splits
from jaxflash._backends.cuda.plan.plans import BackwardPlan, Tiling
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.cuda.sm80 import family
from jaxflash._backends.cuda.sm80.family import (
    Home,
    Shape,
    extra_registers,
    first_that_fits,
    score_registers,
)
from jaxflash._backends.cuda.work import key_pass
from jaxflash._values import ceil_div

_TEMPLATE = family.template("backward", "BackwardParams")
_SHORT_ROW = 128


def _key_shapes() -> Iterable[Shape]:
    yield Shape(128, 128, 8)
    yield Shape(128, 32, 4, needs_company=True)
    for keys, queries in (128, 64), (64, 64), (128, 32), (64, 32), (128, 16), (32, 64), (32, 32):
        yield Shape(keys, queries, 8)
    yield from (Shape(64, 16, 8), Shape(32, 16, 8), Shape(16, 16, 8))
    for keys in 32, 16:
        yield Shape(keys, 32, 8, Home.GLOBAL)
    yield Shape(16, 32, 8, Home.GLOBAL, Home.GLOBAL)


def _tiling(request: Request) -> Tiling:
    dims = request.sizes.head_dim, request.sizes.value_dim
    row = request.row_bytes(*dims)

    def shared_bytes(shape: Shape) -> int:
        exchange = 4 * request.features.terms * shape.kept * shape.streamed
        return shape.tile_bytes(row, row) + exchange + 24 * shape.streamed

    def registers(shape: Shape) -> float:
        def share(rows: int, cols: int) -> int:
            return 8 * ceil_div(ceil_div(rows, 16) * ceil_div(cols, 16), shape.warps)

        scores = score_registers(request, share(shape.kept, shape.streamed), 1, 2)
        dq = share(dims[0], shape.streamed) * _keys_find_dq(request, shape.kept)
        dk, dv = (share(shape.kept, dim) for dim in dims)
        return (
            dk + dv * (1 + request.features.is_exact) + max(scores, dq) + extra_registers(request)
        )

    shape = first_that_fits(request, _key_shapes(), shared_bytes, registers)
    return shape.tiling(_TEMPLATE, shape.homes, shared_bytes(shape), keeps_keys=True)


def _keys_find_dq(request: Request, keys: int) -> bool:
    """That saves two of seven products. But it adds in no fixed order, and with few keys, often.
    Nor can it correct the rounding of short rows; see row_rounding.cuh."""
    is_short = request.sizes.key_length <= _SHORT_ROW and request.features.terms == 1
    return keys >= 64 and not request.spec.reproducible and not is_short


def _plan(request: Request) -> BackwardPlan:
    tiling = _tiling(request)
    finds_dq, parts = _keys_find_dq(request, tiling.tile_kv), splits.query_splits(request, tiling)
    section = splits.section(request, tiling, parts)
    return BackwardPlan(
        tiling,
        parts,
        section,
        finds_dq,
        sums_dq=finds_dq,
        keeps_parts_apart=splits.keeps_parts_apart(request, tiling, parts),
    )


KERNEL = Kernel(
    name="sm80/backward",
    supports=key_pass.SUPPORTS | family.DTYPES,
    suits=family.suits,
    plan=_plan,
    launch=key_pass.launch,
)
