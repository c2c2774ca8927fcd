"""A sequence that lacks a token which it needs gets an error or NaN, and never another's data."""

import functools

import jax
import jax.numpy as jnp
import meshes
import numpy as np
import pytest
from accuracy import assert_same_bits
from caches import run_traced
from compiling import quick_jit
from jax import P
from kernel_choice import lowered_marks
from reference import random_array
from refusals import assert_rejected

import jaxflash
from jaxflash import masks

MIN, MAX = -(2**31), 2**31 - 1
PAGES, PAGE_SIZE, QUERIES = 12, 16, 3
SPAN = 3 * PAGE_SIZE
TABLE = np.int32([[4, 0, 7], [2, 10, 5], [9, 11, 1], [3, 6, 8]])
LENGTHS = np.int32([48, 33, 40, 20])
OFFSETS = np.int32([0, 3, 6, 9, 12])

KEYS, VALUES = random_array(2, PAGES, PAGE_SIZE, 2, 32, dtype=jnp.bfloat16)
QUERY = random_array(4, QUERIES, 4, 32, dtype=jnp.bfloat16, seed=1)
NEW = random_array(4, QUERIES, 2, 32, dtype=jnp.bfloat16, seed=2)

CALL = dict(query=QUERY, key_pages=KEYS, value_pages=VALUES, page_table=TABLE, kv_lengths=LENGTHS)
PACKED = dict(query=QUERY.reshape(-1, 4, 32), cu_seqlens_q=OFFSETS)
WRITE = dict(pages=KEYS, new=NEW, page_table=TABLE, start=LENGTHS - QUERIES)
PACKED_WRITE = dict(new=NEW.reshape(-1, 2, 32), cu_seqlens=OFFSETS)


def changed(x, index, value):
    x = x.copy()
    x[index] = value
    return x


def on_device(function, arguments):
    """Compiles once, for calls that change some of the arrays."""
    static = {name: x for name, x in arguments.items() if isinstance(x, str | int) or callable(x)}
    step = quick_jit(lambda traced: function(**static, **traced))
    traced = {name: x for name, x in arguments.items() if name not in static}
    return lambda **changes: jax.device_get(step(traced | changes))


def attention(**options):
    return on_device(jaxflash.paged_attention, CALL | options | {"return_residual": True})


def assert_spoiled(results, sound, rows):
    """Those rows are NaN throughout, and the others keep their bits."""
    for result, expected in zip(results, sound, strict=True):
        is_spoiled = changed(np.zeros(result.shape, bool), rows, True)
        assert np.isfinite(expected[is_spoiled].astype("f4")).all()
        assert np.isnan(result[is_spoiled].astype("f4")).all()
        assert_same_bits(result[~is_spoiled], expected[~is_spoiled])


def in_fp8(*names):
    return {name: jax.device_get(jaxflash.quantize(CALL[name])) for name in names}


OPTIONS = {
    "plain": dict,
    "packed": lambda: PACKED | {"is_causal": True},
    "sinks": lambda: {"sinks": np.float32([0, -np.inf, 1e4, -3])},
    "packed_sinks_xla": lambda: PACKED | {"sinks": np.arange(4), "implementation": "xla"},
    "xla": lambda: {"implementation": "xla", "is_causal": True},
    "fp8_cache": lambda: in_fp8("key_pages", "value_pages"),
    "fp8": lambda: in_fp8("query", "key_pages", "value_pages"),
    "constant_scores": lambda: {"score_mod": lambda s, b, h, i, j: jnp.zeros_like(s)},
    "latent": lambda: {"value_pages": None, "value_dim": 16},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_a_missing_page_spoils_its_sequence_alone(backend, name):
    options = OPTIONS[name]()
    attend = attention(**options)
    sound, rows = attend(), np.s_[3:6] if "cu_seqlens_q" in options else 1
    for column, number in [(1, -1), (0, PAGES), (2, MAX), (2, MIN)]:
        assert_spoiled(attend(page_table=changed(TABLE, (1, column), number)), sound, rows)
    for length in (SPAN + 1, MAX):
        assert_spoiled(attend(kv_lengths=changed(LENGTHS, 1, length)), sound, rows)


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_queries_that_see_no_key_are_spoiled_too(backend, implementation):
    attend = attention(is_causal=True, implementation=implementation)
    sound, absent = attend(), changed(TABLE, 1, -1)
    for length in (MIN, -1, 1):
        results = attend(page_table=absent, kv_lengths=changed(LENGTHS, 1, length))
        assert_spoiled(results, sound, 1)


@pytest.mark.parametrize("column", [0, 100, 255])
def test_likewise_where_a_gpu_splits_the_keys(backend, column):
    table = np.random.default_rng(0).integers(PAGES, size=(4, 256), dtype=np.int32)
    attend = attention(page_table=table, kv_lengths=np.int32([4096] * 4), num_splits=4)
    assert_spoiled(attend(page_table=changed(table, (2, column), -1)), attend(), 2)


@pytest.mark.parametrize("columns", [100, 1500])
def test_likewise_where_the_launch_that_splits_them_checks_the_pages(backend, columns):
    table = np.random.default_rng(0).integers(PAGES, size=(11, columns), dtype=np.int32)
    span = columns * PAGE_SIZE
    lengths, query = np.int32([span] * 10 + [20]), np.resize(QUERY, (11, *QUERY.shape[1:]))
    call = dict(query=query, page_table=table, kv_lengths=lengths)
    assert "kReadsLengths=True" in lowered_marks(
        lambda x: jaxflash.paged_attention(**x), CALL | call
    )
    attend = attention(**call, is_causal=True)
    sound = attend()
    for row, column, number in [(0, 0, -1), (7, 77, PAGES), (8, columns - 1, MAX), (10, 1, MIN)]:
        assert_spoiled(attend(page_table=changed(table, (row, column), number)), sound, row)
    assert_same_bits(attend(page_table=changed(table, np.s_[10, 2:], -1)), sound)
    for length in (span + 1, MAX):
        assert_spoiled(attend(kv_lengths=changed(lengths, 9, length)), sound, 9)
    for length in (-1, MIN):
        out, residual = attend(kv_lengths=changed(lengths, 10, length))
        assert np.isnan(out[10].astype("f4")).all() and np.isnan(residual[10]).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize("heads", [8, 64])
def test_likewise_where_the_latent_kernels_check_the_pages(backend, heads, dtype):
    table = np.random.default_rng(0).integers(PAGES, size=(3, 80), dtype=np.int32)
    lengths, tokens = np.int32([1280, 1265, 20]), random_array(1, 192, 1, 576, dtype=jnp.bfloat16)
    empty = jaxflash.empty_pages((PAGES, PAGE_SIZE, 1, 576), dtype)
    attend = attention(
        query=random_array(3, 2, heads, 576, dtype=jnp.bfloat16),
        key_pages=jaxflash.write_pages(empty, tokens, np.arange(PAGES)[None], 0),
        value_pages=None,
        value_dim=512,
        page_table=table,
        kv_lengths=lengths,
        is_causal=True,
    )
    sound = attend()
    for column, number in [(0, -1), (33, PAGES), (47, MAX), (79, MIN)]:
        assert_spoiled(attend(page_table=changed(table, (1, column), number)), sound, 1)
    assert_spoiled(attend(page_table=changed(table, (2, 1), -1)), sound, 2)
    assert_same_bits(attend(page_table=changed(table, np.s_[2, 2:], -1)), sound)
    for length in (1281, MAX):
        assert_spoiled(attend(kv_lengths=changed(lengths, 0, length)), sound, 0)
    for length in (-1, MIN):
        assert_spoiled(attend(kv_lengths=changed(lengths, 2, length)), sound, 2)


def test_padded_queries_stay_empty_and_their_lengths_must_fit(backend):
    counts = np.int32([3, 2, 3, 0])
    attend = attention(query_seq_lengths=counts)
    sound = attend()
    assert_spoiled(attend(page_table=changed(TABLE, np.s_[1::2], -1)), sound, np.s_[1, :2])
    for count in (-1, MIN, QUERIES + 1):
        assert_spoiled(attend(query_seq_lengths=changed(counts, 2, count)), sound, 2)
    for length in (-1, SPAN + 1):
        assert_same_bits(attend(kv_lengths=changed(LENGTHS, 3, length)), sound)


@pytest.mark.parametrize(
    ("offsets", "rows"),
    [
        ([0, 3, 6, 9, 13], np.s_[9:]),
        ([-1, 3, 6, 9, 12], np.s_[:3]),
        ([0, 3, 10, 9, 12], np.s_[3:]),  # the second takes rows of the third and the fourth
        ([0, 3, 2, 9, 12], np.s_[:9]),
    ],
)
def test_wrong_offsets_spoil_the_rows_that_they_may_misplace(backend, offsets, rows):
    attend = attention(**PACKED)
    assert_spoiled(attend(cu_seqlens_q=np.int32(offsets)), attend(), rows)


def reaches(mask, offset, lengths, counts, page_size, columns):
    """Which pages hold a key that a query sees, from the dense mask."""
    dense = mask.to_dense(QUERIES, page_size * columns, query_offset=offset)[:, 0]
    dense = np.asarray(dense) & (np.arange(QUERIES)[:, None] < counts[:, None, None])
    seen = dense.any(1) & (np.arange(page_size * columns) < lengths[:, None])
    return seen.reshape(-1, columns, page_size).any(-1)


MASKS = {
    "causal": masks.causal(),
    "window": masks.window(6, 0),
    "shifted": masks.window(9, -4),
    "chunks": masks.causal() & masks.chunks(10),
    "negated": ~(masks.window(-1, None) | masks.prefix(np.int32([8, 4, 0, 1]))),
    "streaming": masks.causal() & (masks.window(4, 0) | masks.prefix(np.int32([5, 4, 0, 1]))),
}


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("offset", ["end", np.int32([7, 12, -2, 30])], ids=["end", "given"])
def test_exactly_the_pages_that_a_query_sees_are_needed(backend, name, offset):
    lengths, counts = np.int32([48, 33, 40, 21]), np.int32([3, 1, 2, 3])
    table = np.arange(48, dtype=np.int32).reshape(4, 12)
    pages = {name: CALL[name].reshape(48, 4, 2, 32) for name in ("key_pages", "value_pages")}
    options = pages | dict(page_table=table, kv_lengths=lengths, query_seq_lengths=counts)
    options |= dict(mask=MASKS[name], query_offset=offset)
    first = lengths - counts if isinstance(offset, str) else offset
    is_needed = reaches(MASKS[name], first, lengths, counts, 4, 12)
    assert is_needed.any()

    def on_host(table):
        jax.eval_shape(lambda: jaxflash.paged_attention(**CALL | options | {"page_table": table}))

    attend, freed = attention(**options), np.where(is_needed, table, -1)
    assert_same_bits(attend(page_table=freed), attend())
    on_host(freed)
    for n, column in np.argwhere(is_needed):
        _, residual = attend(page_table=changed(freed, (n, column), -1))
        assert np.isnan(residual).any((1, 2)).tolist() == [i == n for i in range(4)]
        with pytest.raises(ValueError, match=f"row {n}, column {column}"):
            on_host(changed(freed, (n, column), -1))


def test_a_window_on_the_device_decides_there(backend):
    table = changed(TABLE, (0, 0), -1)

    @quick_jit
    def attend(left):
        arguments = CALL | {"page_table": table, "local_window_size": (left, 0)}
        return jaxflash.paged_attention(**arguments).astype("f4")

    assert np.isfinite(attend(29)).all()
    assert np.isnan(attend(30)).any((1, 2, 3)).tolist() == [True, False, False, False]


def test_vmap(backend):
    def step(table):
        return jaxflash.paged_attention(**CALL | {"page_table": table}, return_residual=True)

    mapped = quick_jit(jax.vmap(step))
    tables = np.stack([TABLE] * 3)
    results, sound = jax.device_get([mapped(changed(tables, (2, 1, 0), -1)), mapped(tables)])
    assert_spoiled(results, sound, (2, 1))


@pytest.mark.parametrize("kind", [*meshes.KINDS, "manual"])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_sharding(on_cpu, kind, has_sinks):
    arguments = CALL | ({"sinks": np.float32([0, 1, 2, 3])} if has_sinks else {})
    heads = P(None, None, "heads")
    specs = dict(query=meshes.ROWS, key_pages=heads, value_pages=heads, sinks=P("heads"))
    specs = {name: specs.get(name, P("batch")) for name in arguments}
    mesh = meshes.make_mesh(kind.replace("manual", "explicit"))

    def step(arguments):
        return jaxflash.paged_attention(**arguments, return_residual=True)

    sound = jax.device_get(quick_jit(step)(arguments))
    if kind == "manual":
        step = jax.shard_map(step, mesh=mesh, in_specs=(specs,), out_specs=meshes.ROWS)
    arguments["page_table"] = changed(TABLE, (2, 1), -1)
    arguments = jax.device_put(arguments, meshes.shardings_of(mesh, arguments, **specs))
    compiled = quick_jit(step).lower(arguments).compile()
    assert_spoiled(jax.device_get(compiled(arguments)), sound, 2)
    if kind in ("explicit", "manual"):
        meshes.assert_stays_local(compiled.as_text(), QUERY.size, calls=1)


@pytest.mark.parametrize("without_jit", [False, True])
def test_sound_calls_pass_the_checks_for_nan_and_infinity(backend, without_jit):
    calls = jax.device_put([CALL, CALL | PACKED, WRITE, WRITE | PACKED_WRITE])
    with jax.debug_nans(True), jax.debug_infs(True), jax.disable_jit(without_jit):
        results = [jaxflash.paged_attention(**x) for x in calls[:2]]
        results += [jaxflash.write_pages(**x) for x in calls[2:]]
    assert all(np.isfinite(np.asarray(x, "f4")).all() for x in results)


def slots_of(sequence, positions):
    return TABLE[sequence, positions // PAGE_SIZE], positions % PAGE_SIZE


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_token_without_a_slot_spoils_its_sequence_alone(backend, dtype, is_packed):
    pages = KEYS.astype(dtype)
    write = on_device(
        jaxflash.write_pages, WRITE | {"pages": pages} | (PACKED_WRITE if is_packed else {})
    )
    sound = write()
    attend = attention(key_pages=sound, value_pages=None, value_dim=32, is_causal=True)
    for start, number, landed in [
        (SPAN - 1, 5, [SPAN - 1]),
        (31, PAGES, [31]),
        (31, -1, [31]),
        (-1, 5, [0, 1]),
    ]:
        table, starts = changed(TABLE, (1, 2), number), changed(WRITE["start"], 1, start)
        written = write(page_table=table, start=starts)
        expected = changed(sound, TABLE[1], pages[TABLE[1]])
        own = slots_of(1, np.array(landed))
        assert_same_bits(changed(written, own, 0), changed(expected, own, 0))
        results = attend(key_pages=written, page_table=table, kv_lengths=starts + QUERIES)
        # With a start of -1, the first query lies before every key.
        assert_spoiled([x[:, 1:] for x in results], [x[:, 1:] for x in attend()], 1)


@pytest.mark.parametrize(
    ("offsets", "marked", "left_out"),
    [
        ([0, 3, 6, 9, 13], [3], []),
        ([0, 3, 6, 12, 14], [3], []),  # it has no row at all
        ([-1, 3, 6, 9, 12], [0], []),
        ([0, 3, 10, 9, 12], [1, 3], [2]),
    ],
)
def test_wrong_offsets_leave_one_nan_and_no_tokens(backend, offsets, marked, left_out):
    start, tokens = np.int32([30, 14, 7, 3]), PACKED_WRITE["new"]
    arguments = WRITE | dict(new=tokens, start=start, cu_seqlens=np.int32(offsets))
    expected = KEYS.astype("f4")
    for n in {0, 1, 2, 3} - {*marked, *left_out}:
        own = tokens[offsets[n] : offsets[n + 1]]
        expected[slots_of(n, start[n] + np.arange(len(own)))] = own
    expected[slots_of(marked, start[marked])] = np.nan
    written = run_traced(jaxflash.write_pages, arguments)
    np.testing.assert_array_equal(written.astype("f4"), expected)


def under_jit(function, valid, as_lists, **changes):
    """The caller's integers are constants."""
    arguments = valid | changes
    if as_lists:
        integers = {name: x for name, x in arguments.items() if np.asarray(x).dtype.kind == "i"}
        arguments |= {name: np.asarray(x).tolist() for name, x in integers.items()}
    return jax.eval_shape(lambda: function(**arguments))


read = functools.partial(under_jit, jaxflash.paged_attention, CALL)
write = functools.partial(under_jit, jaxflash.write_pages, WRITE)


def table_with(number):
    return {"page_table": changed(TABLE, (1, 2), number)}


ERRORS = {
    "no_page": (read, table_with(-1), "`page_table` has -1 in row 1, column 2", "Give it a page"),
    "far_page": (read, PACKED | table_with(12), "`page_table` has 12", "0 to 11", "`kv_lengths`"),
    "long": (read, {"kv_lengths": changed(LENGTHS, 2, 49)}, "`kv_lengths` is 49", "48", "columns"),
    "huge": (read, {"kv_lengths": 2**32 + 1}, "`kv_lengths` is 4294967297", "columns"),
    "negative": (read, {"kv_lengths": changed(LENGTHS, 2, -1)}, "`kv_lengths` is -1", "Pass 0"),
    "few_queries": (read, {"query_seq_lengths": -1}, "`query_seq_lengths` is -1", "Pass 0"),
    "many_queries": (read, {"query_seq_lengths": np.arange(1, 5)}, "is 4 for sequence 3", "Pass"),
    "late": (write, {"start": 46}, "`start` is 46", "3 new tokens", "48", "more columns"),
    "late_packed": (write, PACKED_WRITE | {"start": LENGTHS - 2}, "`start` is 46", "columns"),
    "early": (write, {"start": np.int32([0, -1, 0, 0])}, "`start` is -1 for sequence 1", "pack"),
    "far_slot": (write, table_with(12), "`page_table` has 12 in row 1, column 2", "-1 to write"),
}


@pytest.mark.parametrize("as_lists", [False, True])
@pytest.mark.parametrize("case", ERRORS)
def test_values_on_the_host_are_errors(case, as_lists):
    call, *rest = ERRORS[case]
    assert_rejected(ValueError, *rest, call=functools.partial(call, as_lists))


def test_a_length_on_the_host_needs_no_table_there():
    def call(table):
        return read(False, page_table=table, kv_lengths=SPAN + 1)

    with pytest.raises(ValueError, match="`kv_lengths` is 49"):
        jax.eval_shape(call, TABLE)


@pytest.mark.parametrize("as_lists", [False, True])
def test_what_no_token_needs_is_no_error(as_lists):
    idle, absent = np.int32([0, 3, 3, 9, 12]), changed(TABLE, 1, 99)
    for length in (-1, 20, 99):
        lengths = changed(LENGTHS, 1, length)
        read(as_lists, **PACKED | dict(cu_seqlens_q=idle, page_table=absent, kv_lengths=lengths))
        start = changed(lengths - 6, 1, length)
        write(as_lists, **PACKED_WRITE | dict(cu_seqlens=idle, page_table=absent, start=start))
    read(as_lists, **table_with(99), kv_lengths=32)
    write(as_lists, **table_with(99), start=29)
    write(as_lists, page_table=changed(TABLE, (1, 0), 99), start=16)
    write(as_lists, **table_with(-1))


def test_a_page_that_is_missing_anywhere_in_a_long_table():
    """Such rows are folded before they are summed."""
    columns = 4096
    table = np.tile(np.arange(columns, dtype=np.int32) % PAGES, (4, 1))
    attend = attention(page_table=table, kv_lengths=np.int32([columns * PAGE_SIZE] * 4))
    sound = attend()
    for column in (0, 2100, columns - 1):
        assert_spoiled(attend(page_table=changed(table, (2, column), -1)), sound, 2)
