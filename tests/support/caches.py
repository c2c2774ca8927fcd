"""Lays a `Problem`'s keys and values out in pages, and runs `paged_attention` on them."""

import jax
import numpy as np
from accuracy import options_of
from compiling import quick_jit
from reference import random_problem

import jaxflash

SPARE_ROWS = 2  # before and after ragged queries
_NOT_PAGED = (
    *("bias", "segment_ids", "layout", "key_value_seq_lengths"),
    *("dropout_rate", "dropout_rng", "dropout_broadcast"),
)


def ragged_problem(query_lengths, key_lengths, heads=4, head_size=32, **options):
    options = {"key_heads": 2, "query_offset": "end"} | options
    return random_problem(
        len(key_lengths),
        max(query_lengths),
        heads,
        head_size,
        key_length=max(key_lengths),
        query_seq_lengths=np.int32(query_lengths),
        key_value_seq_lengths=np.int32(key_lengths),
        **options,
    )


def over_all_keys(problem, among_new, size, cached=0):
    """The dense mask that `among_new` stands for."""
    batch, queries, heads, _ = problem.query.shape
    dense = np.ones((batch, heads, queries, problem.key.shape[1]), bool)
    among_new = np.broadcast_to(among_new, (batch, heads, size, cached + size))
    for example, (new, keys) in enumerate(zip(*problem.lengths(), strict=True)):
        for place in range(max(new - keys, -cached), min(new, size)):
            column = among_new[example, :, :queries, cached + place]
            dense[example, :, :size, keys - new + place] = column
    return dense


def paginate(problem, page_size, filler=np.nan):
    """The arrays of a paged call, by name. Pages are shuffled, and equal ones are stored once.

    Unused slots hold `filler`. Unused table entries name an unused page, or are far out of range.
    """
    (batch, length), lengths = problem.key.shape[:2], problem.lengths()[1]
    columns = -(-length // page_size)
    free = iter(np.random.default_rng(0).permutation(batch * columns + 1))
    table = np.resize(np.int32([next(free), -(2**31), 2**31 - 1]), (batch, columns))
    arrays = problem.key, problem.value
    pools = [np.full((table.size + 1, page_size, *x.shape[2:]), filler, x.dtype) for x in arrays]
    stored = {}
    for example, own_length in enumerate(lengths):
        for column, first in enumerate(range(0, own_length, page_size)):
            tokens = [x[example, first : min(first + page_size, own_length)] for x in arrays]
            page = stored.setdefault(b"".join(x.tobytes() for x in tokens), next(free))
            table[example, column] = page
            for pool, x in zip(pools, tokens, strict=True):
                pool[page, : len(x)] = x
    return {
        "query": problem.query,
        "key_pages": pools[0],
        "value_pages": pools[1],
        "page_table": table,
        "kv_lengths": lengths.astype(np.int32),
    }


def run_traced(function, arguments):
    """Calls `function` under jit, with those arguments traced that hold NumPy arrays."""
    traced = {
        name: x
        for name, x in arguments.items()
        if any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(x))
    }
    return jax.device_get(quick_jit(lambda x: function(**arguments | x))(traced))


def run_paged(problem, page_size, is_ragged=False, **changes):
    """The output and the residual by name, padded as the problem is."""
    options = {name: x for name, x in options_of(problem).items() if name not in _NOT_PAGED}
    arguments = options | paginate(problem, page_size) | changes | {"return_residual": True}
    if not is_ragged:
        out, residual = run_traced(jaxflash.paged_attention, arguments)
        return {"output": out, "residual": residual}

    used = problem.within_lengths()[0]
    widths = (SPARE_ROWS, SPARE_ROWS), (0, 0), (0, 0)
    arguments |= {
        "query": np.pad(problem.query[used], widths, constant_values=np.nan),
        "cu_seqlens_q": np.cumsum([SPARE_ROWS, *problem.lengths()[0]], dtype=np.int32),
        "query_seq_lengths": None,
    }

    def padded(x, empty):
        assert (np.delete(x, np.s_[SPARE_ROWS:-SPARE_ROWS], 0) == empty).all()
        full = np.full(used.shape + x.shape[1:], empty, x.dtype)
        full[used] = x[SPARE_ROWS:-SPARE_ROWS]
        return full

    out, residual = run_traced(jaxflash.paged_attention, arguments)
    return {"output": padded(out, 0), "residual": padded(residual, -np.inf)}
