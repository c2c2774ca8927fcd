"""Small calls that between them reach every kernel. Lengths end within tiles, where overruns are.

A hostile twin replaces a case's integers with wild ones, and so runs the same kernels.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxflash
from jaxflash import masks

MIN, MAX = -(2**31), 2**31 - 1
QKV = "query", "key", "value"


class Case(NamedTuple):
    function: Callable
    arguments: dict  # arrays among them are traced, so no check on the host sees their values
    hostile: dict
    gradients: tuple[str, ...] = ()
    multiprocessors: int = 0  # that the plan counts on, if not the card's
    has_tangents: bool = False  # of the gradients, along the point itself
    is_first_order: bool = False  # then those of the results instead


def ints(*values):
    return np.array(values, np.int32)


def floats(seed, shape, dtype=jnp.bfloat16):
    """Four levels, so that they compress. In float32, each fills all three bfloat16 terms."""
    levels = np.array([-1.37, -0.41, 0.53, 1.29], np.float32).astype(dtype)
    return levels[np.random.default_rng(seed).integers(4, size=shape)]


def spoiled(numbers, limit):
    """Every other entry is out of range. Rows are offset, so that every column has both kinds."""
    wild = np.resize(ints(MIN, MAX, -1, limit, limit + 1, 2**30, -limit), numbers.shape)
    return np.where(np.indices(numbers.shape).sum(0) % 2, numbers, wild)


def tokens(query_rows, key_rows, heads, dim, dtype, fp8):
    """The first `fp8` of value, key and query are quantized."""
    shapes = (*query_rows, heads[0], dim), *[(*key_rows, heads[1], dim)] * 2
    arrays = [floats(seed, shape, dtype) for seed, shape in enumerate(shapes)]
    return arrays[: 3 - fp8] + [jaxflash.quantize(x) for x in arrays[3 - fp8 :]]


def dense(
    batch, lengths, heads, dim, dtype=jnp.bfloat16, *, fp8=0, gradients=(), ragged=True, **options
):
    """`lengths` and `heads` are those of the query and of the key."""
    queries, keys = lengths
    arrays = tokens((batch, queries), (batch, keys), heads, dim, dtype, fp8)
    arguments, hostile = dict(zip(QKV, arrays, strict=True)), {}
    if ragged:
        # The last example is whole, so that it reaches the end of each buffer.
        arguments["query_seq_lengths"] = ints(1, queries * 2 // 3 + 1, queries)[-batch:]
        arguments["key_value_seq_lengths"] = ints(0, keys // 2 + 1, keys)[-batch:]
        hostile["query_seq_lengths"] = ints(MIN, MAX, queries + 1)[-batch:]
        hostile["key_value_seq_lengths"] = ints(keys + 1, -7, MAX)[-batch:]
    if options.get("is_causal"):
        arguments["query_offset"] = np.full(batch, keys - queries, np.int32)
        hostile["query_offset"] = np.resize(ints(MAX, MIN, 1 - queries), batch)[::-1]
    return Case(jaxflash.dot_product_attention, arguments | options, hostile, gradients)


training = partial(dense, gradients=QKV)


def fused(batch, length, heads, dim, **options):
    """The last value head ends the buffer, so a read past a view's end is one past the buffer's."""
    case = dense(batch, (length, length), heads, dim, **options)
    arguments = {name: x for name, x in case.arguments.items() if name not in QKV}
    qkv = np.concatenate([case.arguments[name] for name in QKV], -2)
    arguments |= dict(qkv=qkv, num_kv_heads=heads[1])
    return Case(jaxflash.qkv_attention, arguments, case.hostile, ("qkv",))


def every_option(queries=150, keys=203, dim=64):
    batch, heads = 3, 4
    ids = [np.tile(np.arange(n, dtype=np.int32) * 3 // n, (batch, 1)) for n in (queries, keys)]
    layout = masks.blocks(floats(4, (heads, -(-queries // 32), -(-keys // 32))) > -1, 32)
    case = dense(
        batch,
        (queries, keys),
        (heads, 2),
        dim,
        gradients=(*QKV, "bias", "scale", "alibi_slopes", "sinks"),
        bias=floats(3, (1, heads, queries, keys)),
        mask=layout & (floats(5, (queries, keys)) > -1),
        scale=np.array(0.1, np.float32),
        is_causal=True,
        local_window_size=(np.array(90, np.int32), None),
        segment_ids=tuple(ids),
        logits_soft_cap=20.0,
        alibi_slopes=np.linspace(0.01, 0.04, heads, dtype=np.float32),
        sinks=floats(6, heads, np.float32),
        dropout_rate=0.1,
        dropout_rng=jax.random.key(0),
        return_residual=True,
    )
    case.hostile["segment_ids"] = tuple(spoiled(x, 3) for x in ids)
    case.hostile["local_window_size"] = np.array(MAX, np.int32), None
    # One moderate offset keeps scores in the window, or the ids would go unread.
    case.hostile["query_offset"] = ints(MIN, MAX, keys + 70)
    return case


def documents():
    ids = np.tile(np.arange(333, dtype=np.int32) // 100, (2, 1))
    case = training(2, (333, 333), (2, 1), 64, ragged=False, segment_ids=ids, reproducible=True)
    return case._replace(hostile=dict(segment_ids=spoiled(ids, 4)))


def padded_documents():
    places = np.tile(np.arange(333, dtype=np.int32), (2, 1))
    ids = np.where(places % 150 < 101, places // 150, -1)
    case = training(2, (333, 333), (2, 1), 128, segment_ids=ids)
    case.hostile["segment_ids"] = spoiled(ids, 3)
    return case


def on_a_small_card(make, *arguments, **options):
    """It orders and divides work as a real one does for far larger calls."""
    return make(*arguments, **options)._replace(multiprocessors=4)


def longest_items():
    case = training(1, (2100, 2100), (2, 2), 128, ragged=False, is_causal=True)
    return case._replace(multiprocessors=24)


def with_tangents(make, *arguments, **options):
    case = make(*arguments, **options)
    gradients = tuple(x for x in case.gradients if x not in ("scale", "alibi_slopes"))
    return case._replace(gradients=gradients, has_tangents=True)


def with_jvp(make, *arguments, **options):
    return make(*arguments, **options)._replace(gradients=QKV, is_first_order=True)


def found_documents():
    """The twin's ids are no documents, so it takes the other branch."""
    places = np.tile(np.arange(2100, dtype=np.int32), (2, 1))
    ids = np.where(places % 700 < 650, places // 700, -1)
    case = training(2, (2100, 2100), (2, 1), 24, is_causal=True, segment_ids=ids)
    case.hostile["segment_ids"] = spoiled(ids, 2)
    return case


def ranked_documents():
    ids = np.tile(np.arange(601, dtype=np.int32) // 350, (2, 1))
    case = training(2, (601, 601), (2, 1), 128, is_causal=True, segment_ids=ids)
    case.hostile["segment_ids"] = spoiled(ids, 2)
    case.hostile["query_offset"] = ints(MAX, 70)
    return case


def varlen(dim=64):
    arguments = dict(zip(QKV, tokens((401,), (523,), (4, 2), dim, jnp.bfloat16, 0), strict=True))
    arguments["cu_seqlens_q"] = ints(3, 4, 4, 140, 171, 300, 401)
    arguments["cu_seqlens_k"] = ints(0, 70, 90, 290, 290, 390, 523)
    hostile = dict(
        cu_seqlens_q=ints(MIN, 130, 20, -1, 399, MAX, 7),
        cu_seqlens_k=ints(-9, 200, MIN, 333, 524, 100, MAX),
    )
    return Case(jaxflash.varlen_attention, arguments | dict(is_causal=True), hostile, QKV)


def paged(page_size, queries, heads, dim, dtype=jnp.bfloat16, *, fp8=0, packed=False, **options):
    """Four sequences share a cache of about 700 rows, and the longest has about 1,100 keys."""
    pages, columns = -(-700 // page_size), -(-1100 // page_size)
    span, rows = columns * page_size, (queries,) if packed else (4, queries)
    arrays = tokens(rows, (pages, page_size), heads, dim, dtype, fp8)
    table = np.random.default_rng(0).integers(pages, size=(4, columns), dtype=np.int32)
    table[:, 0], table[-1, -1] = 0, pages - 1  # both ends of the cache
    arguments = dict(zip(("query", "key_pages", "value_pages"), arrays, strict=True))
    arguments |= dict(page_table=table, kv_lengths=ints(0, 301, 77, span), is_causal=True)
    # The second sequence leaves most of its row unused.
    hostile = dict(page_table=spoiled(table, pages), kv_lengths=ints(MIN, 301, span + 1, MAX))
    if packed:
        arguments["cu_seqlens_q"] = ints(0, 1, queries - 3, queries - 1, queries)
        hostile["cu_seqlens_q"] = ints(MIN, 5, queries // 2, 2, MAX)
    else:
        arguments["query_seq_lengths"] = ints(queries, queries // 2 + 1, 0, queries)
        hostile["query_seq_lengths"] = ints(MAX, queries + 1, -1, MAX)
    return Case(jaxflash.paged_attention, arguments | options, hostile)


def by_lengths(*arguments, **options):
    """The kernels then check the lengths and the pages themselves."""
    case = paged(*arguments, **options)
    del case.arguments["query_seq_lengths"], case.hostile["query_seq_lengths"]
    return case


def by_token(stored, *arguments, **options):
    """Its cache has a scale for each token and head."""
    case = paged(*arguments, **options)
    for name in "key_pages", "value_pages":
        if (pages := case.arguments[name]) is not None:
            sized = pages * (floats(7, (*pages.shape[:-1], 1)) + 2)
            empty = jaxflash.empty_pages(pages.shape, stored)
            table = np.arange(len(pages))[:, None]
            case.arguments[name] = jaxflash.write_pages(empty, sized, table, 0)
    return case


def paged_offsets():
    case = paged(64, 70, (2, 1), 128, query_offset=ints(0, 200, 7, 1000), local_window_size=300)
    case.hostile["query_offset"] = ints(0, MIN, MAX, 1400)
    return case


def tree():
    ancestors = np.eye(11, dtype=bool)
    for node in range(1, len(ancestors)):
        ancestors[node] |= ancestors[(node - 1) // 2]
    return paged(16, len(ancestors), (4, 1), 128, mask=ancestors)


def score_table():
    def attend(table, shift, **arguments):
        def score_mod(score, batch, head, p, j):
            return score + table[head, p - j + shift[batch]]

        return jaxflash.dot_product_attention(**arguments, score_mod=score_mod)

    own = dict(table=floats(3, (2, 352), np.float32), shift=ints(202, 202, 149))
    case = dense(3, (150, 203), (2, 1), 64, is_causal=True, **own)
    case.hostile["shift"] = ints(MAX, MIN, 300)
    return case._replace(function=attend, gradients=(*QKV, "table"))


def mask_function():
    def attend(ids, groups, **arguments):
        mask = masks.from_function(lambda batch, head, p, j: groups[ids[p]] >= groups[ids[j]])
        return jaxflash.dot_product_attention(**arguments, mask=mask.classify(333))

    ids = np.arange(333, dtype=np.int32) // 140
    own = dict(ids=ids, groups=ints(1, 0, 2), query_offset=ints(0, 0, 0))
    case = training(3, (333, 333), (2, 1), 64, **own)
    case.hostile.update(ids=spoiled(ids, 3), query_offset=ints(MIN, MAX, -100))
    return case._replace(function=attend)


def with_lists(case, keys, entries, block_size, heads):
    shape = *case.arguments["query"].shape[:-2], heads, entries
    blocks = -(-keys // block_size)
    lists = np.random.default_rng(0).integers(-1, blocks, shape, np.int32)
    case.arguments.update(indices=lists, block_size=block_size)
    case.hostile["indices"] = spoiled(lists, blocks)
    return case


def sparse(lengths, heads, dim, entries, block_size=1, value_dim=None, has_ids=False, **options):
    case = training(2, lengths, heads, dim, **options)._replace(function=jaxflash.sparse_attention)
    for name in "query_seq_lengths", "key_value_seq_lengths":  # or few entries would be read
        case.hostile[name] = ints(MAX, MAX)
    if value_dim:
        case.arguments.update(value=None, value_dim=value_dim)
        case = case._replace(gradients=QKV[:2])
    if has_ids:
        ids = np.tile(np.arange(lengths[0], dtype=np.int32) // 100, (2, 1))
        case.arguments["segment_ids"], case.hostile["segment_ids"] = ids, spoiled(ids, 2)
    return with_lists(case, lengths[1], entries, block_size, heads[1])


def scattered_blocks():
    layout = np.random.default_rng(0).random((2, 10, 10)) < 0.2
    return training(2, (601, 601), (2, 1), 128, mask=masks.blocks(layout, 64))


CASES = dict(
    sparse_latent=partial(sparse, (3, 301), (72, 1), 576, 150, value_dim=512),
    sparse_many_keys=partial(sparse, (70, 30_000), (2, 1), 576, 150, value_dim=512),
    sparse_tokens=partial(sparse, (21, 301), (6, 2), 72, 50),
    sparse_blocks=partial(sparse, (133, 301), (32, 2), 128, 3, 64),
    sparse_latent_sinks=partial(
        sparse, (9, 300), (32, 1), 576, 70, value_dim=512, sinks=np.zeros(32, np.float32)
    ),
    sparse_documents=partial(sparse, (150, 150), (3, 1), 40, 2, 128, has_ids=True, is_causal=True),
    sparse_pages=lambda: with_lists(paged(16, 2, (8, 2), 128), 1100, 40, 4, 2),
    scattered_blocks=scattered_blocks,
    train_64=partial(training, 3, (333, 333), (2, 2), 64, ragged=False, is_causal=True),
    train_128=partial(training, 2, (150, 401), (2, 1), 128),
    train_128_reproducible=partial(training, 2, (150, 401), (2, 1), 128, reproducible=True),
    train_64_hopeful=partial(training, 2, (380, 701), (1, 1), 64),
    train_128_hopeful=partial(training, 2, (250, 701), (1, 1), 128),
    train_256=partial(training, 2, (150, 203), (2, 1), 256, jnp.float16, is_causal=True),
    # More items than multiprocessors, so that persistent blocks claim a second.
    train_many_heads=partial(training, 3, (21, 137), (24, 24), 40, ragged=False),
    train_few_keys=partial(training, 3, (1500, 77), (1, 1), 64),
    few_keys_last_wave=partial(on_a_small_card, training, 1, (1930, 100), (5, 5), 24, ragged=False),
    train_72=partial(training, 2, (185, 203), (2, 1), 72),
    train_160=partial(training, 2, (150, 203), (2, 1), 160, is_causal=True),
    train_152=partial(training, 2, (150, 401), (2, 2), 152, is_causal=True),
    train_184=partial(training, 1, (150, 2100), (1, 1), 184),
    float32=partial(training, 2, (150, 203), (2, 1), 64, np.float32, is_causal=True),
    float32_highest=partial(training, 2, (70, 133), (2, 1), 64, np.float32, precision="highest"),
    fused_72=partial(fused, 2, 203, (2, 2), 72, is_causal=True),
    fused_short=partial(fused, 3, 21, (4, 2), 40),
    fused_groups=partial(fused, 2, 150, (4, 2), 128),
    every_option=every_option,
    short=partial(training, 3, (49, 49), (2, 2), 40, is_causal=True),
    short_groups=partial(training, 3, (21, 35), (6, 2), 136),
    short_float32=partial(training, 3, (23, 17), (2, 1), 24, np.float32),
    short_every_option=partial(every_option, 27, 29, 32),
    short_in_turn=partial(on_a_small_card, training, 83, (18, 19), (2, 2), 16, ragged=False),
    wide=partial(training, 2, (150, 333), (2, 1), 328, is_causal=True),
    wide_float32=partial(training, 1, (150, 203), (1, 1), 192, np.float32),
    wide_every_option=partial(every_option, dim=264),
    wide_varlen=partial(varlen, 320),
    wide_panels=partial(on_a_small_card, training, 2, (270, 140), (2, 1), 264),
    tangents=partial(with_tangents, training, 2, (150, 333), (4, 2), 128, is_causal=True),
    tangents_narrow=partial(with_tangents, training, 2, (150, 333), (4, 2), 40, is_causal=True),
    tangents_every_option=partial(with_tangents, every_option),
    tangents_key_bias=partial(
        with_tangents, dense, 2, (150, 203), (2, 2), 40, gradients=QKV, bias=floats(3, (203,))
    ),
    tangents_varlen=partial(with_tangents, varlen),
    jvp=partial(with_jvp, training, 2, (150, 333), (4, 2), 128, is_causal=True),
    jvp_every_option=partial(with_jvp, every_option),
    jvp_varlen=partial(with_jvp, varlen),
    documents=documents,
    padded_documents=padded_documents,
    keys_left_behind=partial(
        training, 2, (70, 601), (2, 1), 64, is_causal=True, local_window_size=(100, 0)
    ),
    settled_sums=partial(training, 1, (130, 9000), (1, 1), 64, ragged=False, num_splits=1),
    held_sums=partial(training, 1, (130, 9000), (1, 1), 128, ragged=False, num_splits=1),
    train_three_splits=partial(training, 2, (150, 900), (2, 1), 128, num_splits=3),
    varlen=varlen,
    found_documents=partial(on_a_small_card, found_documents),
    ranked_documents=partial(on_a_small_card, ranked_documents),
    ranked_varlen=partial(on_a_small_card, varlen),
    ranked_runs=partial(on_a_small_card, training, 1, (3000, 300), (1, 1), 128),
    backward_last_wave=partial(
        on_a_small_card, training, 2, (970, 1030), (2, 1), 128, ragged=False
    ),
    backward_many_parts=partial(training, 2, (150, 133), (19, 1), 40),
    wide_items_in_turn=partial(training, 3, (21, 150), (48, 48), 200, ragged=False),
    backward_longest=longest_items,
    backward_no_turns=partial(training, 1, (1550, 1600), (1, 1), 72),
    forward_last_wave=partial(on_a_small_card, dense, 1, (601, 2500), (1, 1), 128, ragged=False),
    decode_one_sequence=partial(dense, 1, (2, 4500), (16, 8), 64, is_causal=True),
    decode_paired=partial(on_a_small_card, dense, 1, (1, 150), (512, 512), 16),
    decode_group_3=partial(dense, 2, (1, 2500), (3, 1), 128),
    decode_group_4=partial(dense, 2, (5, 2477), (8, 2), 64, is_causal=True),
    decode_reproducible=partial(dense, 2, (2, 2500), (4, 1), 128, reproducible=True),
    three_splits=partial(dense, 2, (300, 900), (2, 1), 64, is_causal=True, num_splits=3),
    pages_1=partial(paged, 1, 1, (4, 1), 128),
    pages_3_packed=partial(paged, 3, 150, (4, 2), 64, packed=True),
    pages_16_tree=tree,
    pages_64_offsets=paged_offsets,
    pages_256_packed=partial(paged, 256, 150, (3, 1), 128, packed=True),
    pages_latent=partial(paged, 64, 2, (16, 1), 576, value_pages=None, value_dim=512),
    pages_latent_pairs=partial(paged, 16, 1, (128, 1), 576, value_pages=None, value_dim=512),
    pages_latent_lengths=partial(by_lengths, 64, 2, (8, 1), 576, value_pages=None, value_dim=512),
    pages_latent_uncut=partial(
        on_a_small_card,
        *(by_lengths, 64, 1, (16, 1), 576),
        kv_lengths=ints(1100, 1090, 1152, 1085),
        value_pages=None,
        value_dim=512,
    ),
    pages_latent_lengths_pairs=partial(
        by_lengths, 16, 1, (128, 1), 576, value_pages=None, value_dim=512
    ),
    pages_lengths=partial(by_lengths, 16, 2, (8, 2), 128),
    pages_lengths_1=partial(by_lengths, 1, 1, (4, 1), 64),
    pages_latent_1=partial(
        paged,
        1,
        70,
        (3, 1),
        512,
        value_pages=None,
        value_dim=512,
        packed=True,
        local_window_size=(300, 0),
        num_splits=1,
    ),
    pages_latent_few_rows=partial(paged, 5, 2, (7, 1), 576, value_pages=None, value_dim=512),
    pages_latent_fp8=partial(paged, 3, 2, (96, 2), 448, fp8=2, value_pages=None, value_dim=384),
    pages_float32=partial(paged, 16, 3, (4, 2), 64, np.float32),
    pages_fp8_query=partial(paged, 16, 3, (4, 1), 128, fp8=3),
    pages_fp8_cache=partial(paged, 16, 3, (4, 1), 128, fp8=2),
    pages_int8=partial(by_token, np.int8, 16, 3, (8, 2), 128, local_window_size=(200, 0)),
    pages_int8_1=partial(by_token, np.int8, 1, 1, (4, 1), 80, jnp.float16),
    pages_int8_float32=partial(by_token, np.int8, 3, 2, (4, 2), 64, np.float32),
    pages_int8_latent=partial(
        by_token, np.int8, 64, 1, (16, 1), 576, value_pages=None, value_dim=512
    ),
    pages_int8_latent_many_rows=partial(
        by_token, np.int8, 16, 2, (40, 1), 576, value_pages=None, value_dim=512
    ),
    pages_int8_chosen=partial(
        by_token, np.int8, 3, 150, (8, 1), 80, packed=True, local_window_size=(90, 0)
    ),
    pages_int8_widened=partial(by_token, np.int8, 3, 150, (8, 1), 80, local_window_size=(90, 0)),
    pages_scaled_fp8=partial(by_token, jnp.float8_e4m3fn, 16, 150, (4, 2), 128, packed=True),
    low_precision=partial(dense, 2, (384, 333), (2, 1), 128, low_precision=True),
    fp8_128=partial(dense, 2, (384, 333), (2, 1), 128, fp8=3),
    fp8_256=partial(dense, 2, (150, 203), (2, 1), 256, fp8=3, is_causal=True),
    max_logit=partial(training, 2, (150, 401), (2, 1), 128, return_max_logit=True),
    max_logit_splits=partial(
        dense, 2, (5, 2477), (8, 2), 64, is_causal=True, return_max_logit=True
    ),
    max_logit_short=partial(dense, 3, (49, 49), (2, 2), 40, return_max_logit=True),
    max_logit_wide=partial(dense, 2, (150, 333), (2, 1), 328, return_max_logit=True),
    max_logit_fp8=partial(dense, 2, (384, 333), (2, 1), 128, fp8=3, return_max_logit=True),
    spare_multiprocessors=partial(training, 2, (333, 401), (4, 2), 128, spare_multiprocessors=3),
    score_table=score_table,
    mask_function=mask_function,
)
