"""The results and the launches of a forward."""

from dataclasses import dataclass

from jaxflash._backends.cuda.jit import structs
from jaxflash._backends.cuda.launch.call import UNSET_TENSOR, GpuCall
from jaxflash._backends.cuda.launch.launch_list import Params, address_or_null
from jaxflash._backends.cuda.plan import scoring
from jaxflash._backends.cuda.plan.plans import ForwardPlan
from jaxflash._backends.cuda.work import query_pass
from jaxflash._backends.cuda.work.pieces import NO_SPLIT, Pieces
from jaxflash._backends.protocol import names
from jaxflash._spec import remainders
from jaxflash._spec.operands import Results

CACHES = names("page_size page_table kv_lengths value_dim") | names(
    "key:float8_e4m3fn key:int8 value_scale token_scales"
)
SUPPORTS = (
    scoring.SUPPORTS
    | names("layout sinks reproducible num_splits has_partial_rows fused_kv_heads")
    | names("returns_residual keeps_remainder spare_multiprocessors low_precision")
    | CACHES
)
# For a kernel whose softmax tracks the peak, or whose maximum never lags.
PEAKS = names("returns_max_logit")


@dataclass(frozen=True, kw_only=True)
class Config:
    kHalvesLastWave: bool
    kSettlesEvery: int  # tiles of keys, or 0 for never


def allocate(call: GpuCall) -> Results:
    """Peaks are one more column of the stats."""
    query, sizes, has_peaks = call.operands.query, call.sizes, call.spec.returns_max_logit
    out, stats, remainder = call.tokens_like(query, sizes.value_dim), None, None
    if call.request.writes_stats:
        stats = call.per_head(sizes.query_length, structs.stats_words(has_peaks))
    if call.spec.keeps_remainder:
        remainder = call.tokens_like(query, sizes.value_dim, remainders.DTYPE)
    return Results(out, stats, remainder)


def result_params(call: GpuCall, results: Results) -> Params:
    return dict(
        out=call.tensor(results.out),
        remainder=call.tensor(results.remainder),
        stats=address_or_null(results.stats),
    )


def cache_params(call: GpuCall) -> Params:
    caches = zip(("key_cache", "value_cache"), call.operands[1:3], strict=True)
    scales = zip(("key_scales", "value_scales"), call.token_scales, strict=True)
    return {
        **{
            name: call.tensor(x, in_columns=True) if call.spec.page_size else UNSET_TENSOR
            for name, x in caches
        },
        **{name: call.tensor(x) for name, x in scales},
    }


def launch(call: GpuCall, plan: ForwardPlan) -> Results:
    buffers = call.once("results", lambda: allocate(call))
    results = result_params(call, buffers)
    if call.operands.sides.kv_lengths and plan.splits and plan.splits.has_list:
        call = call.changed(call.spec, sinks=call.for_each_sequence(1, 1))  # see split_keys.cuh
    pieces = Pieces.listed(call, plan.launches[0], plan.splits) if plan.splits else None
    split = pieces.params if pieces else NO_SPLIT
    params: Params = dict(**cache_params(call), **results, split=split)
    for tiling in plan.launches:
        config = Config(
            kHalvesLastWave=bool(plan.splits and plan.splits.halves_last_wave),
            kSettlesEvery=call.request.settled_keys // tiling.tile_kv,
        )
        query_pass.launch(call, tiling, config, params, plan.query_shift, pieces)
    if pieces:
        pieces.merge(results)
    return buffers
