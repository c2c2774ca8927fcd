"""Bad arguments fail while tracing, and the message names the argument, its value and a remedy."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from refusals import array, assert_rejected, integers, trace, trace_packed

from jaxflash import masks


def all_operands(*shape, **options):
    return dict.fromkeys(("query", "key", "value"), array(*shape, **options))


def key_and_value(*shape):
    return dict.fromkeys(("key", "value"), array(*shape))


AXES = "(batch, length, heads, dim)"

# The arguments, then what the message must hold: the argument, its value and the remedy.
WRONG_VALUES = {
    "no_splits": ({"num_splits": 0}, "`num_splits`", "0", "Pass None"),
    "no_axes": ({"query": array()}, "`query`", "()", AXES),
    "ids_per_head": ({"segment_ids": integers(2, 6, 9)}, "`segment_ids`", "(2, 6, 9)", "(2, 9)"),
    "remedy_follows_the_layout": (
        {"value": array(8), "layout": "BNTH"},
        *("`value`", "(8,)", "(batch, heads, length, dim)"),
    ),
    "other_batch": (key_and_value(5, 11, 3, 16), "`key`", "(5, 11, 3, 16)", AXES),
    "value_length": ({"value": array(2, 12, 3, 8)}, "`value`", "(2, 12, 3, 8)", AXES),
    "value_heads": ({"value": array(2, 11, 6, 8)}, "`value`", "(2, 11, 6, 8)", AXES),
    "key_head_size": ({"key": array(2, 11, 3, 24)}, "`key`", "head size 24", AXES),
    "heads_do_not_divide": (key_and_value(2, 11, 4, 16), "`key`", "4 heads", "axis order"),
    "more_key_heads": (key_and_value(2, 11, 12, 16), "`key`", "12 heads", "axis order"),
    "no_key_heads": (key_and_value(2, 11, 0, 16), "`key`", "0 heads", "axis order"),
    "layout_does_not_fit": ({"layout": "BNTH"}, "`key`", "11 heads", "axis order"),
    "head_empty": (all_operands(2, 9, 6, 0), "`query`", "size 0", "axis order"),
    "value_empty": ({"value": array(2, 11, 3, 0)}, "`value`", "size 0", "axis order"),
    "unknown_layout": ({"layout": "bhsd"}, "`layout`", "'bhsd'", "'BNTH'"),
    "unknown_alignment": ({"query_offset": "start"}, "`query_offset`", "'start'", "'end'"),
    "offset_per_query": (
        {"query_offset": array(2, 9, dtype=jnp.int32)},
        *("`query_offset`", "(2, 9)", "one for each example"),
    ),
    "offset_of_another_batch": (
        {"query_offset": np.arange(3)},
        *("`query_offset`", "(3,)", "batch size is 2"),
    ),
    "unknown_implementation": ({"implementation": "flash"}, "`implementation`", "'flash'", "Leave"),
    "bias_transposed": ({"bias": array(11, 9)}, "`bias`", "(11, 9)", "that size or 1"),
    "bias_by_key_head": ({"bias": array(3, 9, 11)}, "`bias`", "(3, 9, 11)", "(2, 6, 9, 11)"),
    "bias_of_five_axes": ({"bias": array(1, 2, 6, 9, 11)}, "`bias`", "(1, 2, 6, 9, 11)", "Give"),
    "mask_without_heads": (
        {"mask": array(2, 9, 11, dtype=bool)},
        "`mask`",
        "(2, 9, 11)",
        "leading",
    ),
    "array_within_a_mask": (
        {"mask": masks.causal() | np.ones((9, 9), bool)},
        *("`mask`", "(9, 9)", "that size or 1"),
    ),
    "too_many_parts": (
        {"mask": functools.reduce(operator.or_, map(masks.chunks, range(1, 18)))},
        *("`mask`", "17 parts", "from_function"),
    ),
    "prefix_of_another_batch": ({"mask": masks.prefix([1, 2, 3])}, "`lengths`", "(3,)", "Give"),
    "too_few_blocks": (
        {"mask": masks.blocks(np.ones((2, 2), bool), 4)},
        *("`layout`", "(2, 2)", "(3, 3)", "partial block"),
    ),
    "blocks_that_do_not_divide_the_heads": (
        {"mask": masks.blocks(np.ones((4, 3, 3), bool), 4)},
        *("`layout`", "(4, 3, 3)", "heads or key heads", "that size or 1"),
    ),
    **{
        f"{name}_of_another_batch": ({name: integers(3)}, f"`{name}`", "(3,)", "shape (2,)")
        for name in ("query_seq_lengths", "key_value_seq_lengths")
    },
    "window_of_three": (
        {"local_window_size": (1, 2, 3)},
        "`local_window_size`",
        "3 entries",
        "left",
    ),
    "ids_for_queries_only": ({"segment_ids": integers(2, 9)}, "`segment_ids`", "(2, 9)", "pair"),
    **{
        f"cap_of_{cap}": ({"logits_soft_cap": cap}, "`logits_soft_cap`", f"is {cap}", "Pass None")
        for cap in (0, -1.0, np.inf, np.nan)
    },
    **{
        f"{name}_by_key_head": ({name: array(3)}, f"`{name}`", "(3,)", "query's heads")
        for name in ("alibi_slopes", "sinks")
    },
    **{
        f"rate_of_{rate}": ({"dropout_rate": rate}, "`dropout_rate`", f"is {rate}", "share to drop")
        for rate in (-0.1, 10, np.nan)
    },
}

WRONG_TYPES = {
    "not_an_array": ({"query": [[[1.0]]]}, "`query`", "[[[1.0]]]", "jnp.asarray"),
    "none": ({"value": None}, "`value`", "None", "jnp.asarray"),
    "integers": (all_operands(2, 9, 6, 16, dtype=jnp.int32), "`query`", "int32", "astype"),
    "complex": (all_operands(2, 9, 6, 16, dtype=jnp.complex64), "`query`", "complex64", "astype"),
    "float8": (all_operands(2, 9, 6, 16, dtype=jnp.float8_e5m2), "`query`", "e5m2", "astype"),
    "mixed_dtypes": (
        {"key": array(2, 11, 3, 16, dtype=jnp.float32)},
        *("`key`", "float32", "key.astype(query.dtype)"),
    ),
    "scale_per_head": ({"scale": array(6)}, "`scale`", "(6,)", "Pass a number"),
    "scale_as_text": ({"scale": "auto"}, "`scale`", "'auto'", "Pass a number"),
    "complex_scale": ({"scale": 1j}, "`scale`", "1j", "Pass a number"),
    "fractional_offset": ({"query_offset": 1.5}, "`query_offset`", "1.5", "Pass an int"),
    "float_offsets": ({"query_offset": array(2)}, "`query_offset`", "bfloat16", "Pass an int"),
    "fractional_splits": ({"num_splits": 2.5}, "`num_splits`", "2.5", "Python int"),
    "flag_as_text": ({"reproducible": "no"}, "`reproducible`", "'no'", "True or False"),
    **{
        f"traced_{flag}": ({flag: array(dtype=bool)}, f"`{flag}`", "an array", "static_argnames")
        for flag in ("is_causal", "return_residual", "reproducible", "dropout_broadcast")
    },
    "mask_as_bias": ({"bias": masks.causal()}, "`bias`", "Window", "`mask=`"),
    "complex_bias": ({"bias": array(11, dtype=jnp.complex64)}, "`bias`", "complex64", "floats"),
    "additive_mask": ({"mask": array(9, 11)}, "`mask`", "bfloat16", "as `bias`"),
    "mask_of_ones": ({"mask": np.ones((9, 11))}, "`mask`", "float64", "mask != 0"),
    "mask_as_text": ({"mask": "causal"}, "`mask`", "'causal'", "jaxflash.masks"),
    **{
        f"float_{name}": ({name: array(2)}, f"`{name}`", "bfloat16", "Pass an integer array")
        for name in ("query_seq_lengths", "key_value_seq_lengths")
    },
    "fractional_window": ({"local_window_size": 2.5}, "`local_window_size`", "2.5", "or None"),
    "window_per_example": (
        {"local_window_size": (np.arange(2), 0)},
        *("`local_window_size`", "(2,)", "number of keys"),
    ),
    "float_ids": ({"segment_ids": array(2, 9)}, "`segment_ids`", "bfloat16", "pair"),
    **{
        f"traced_{name}": ({name: array()}, f"`{name}`", "an array", "static_argnames")
        for name in ("logits_soft_cap", "dropout_rate")
    },
    **{
        f"{name}_as_flag": ({name: True}, f"`{name}`", "bool", "one number for each")
        for name in ("alibi_slopes", "sinks")
    },
    **{
        f"dropout_with_{case}": (
            {"dropout_rate": 0.1, "dropout_rng": rng},
            *("`dropout_rng`", shown, "jax.random.key(0)"),
        )
        for case, rng, shown in [
            ("no_key", None, "None"),
            ("a_seed", 42, "42"),
            ("many_keys", array(3, 2, dtype=jnp.uint32), "(3, 2)"),
        ]
    },
}

WRONG_PACKED_CALLS = {
    "batched": (ValueError, {"query": array(2, 9, 6, 16)}, "`query`", "(2, 9, 6, 16)", "jax.vmap"),
    "other_count": (ValueError, {"cu_seqlens_k": integers(4)}, "`cu_seqlens_k`", "(4,)", "Repeat"),
    "scalar": (ValueError, {"cu_seqlens_q": 9}, "`cu_seqlens_q`", "()", "start of each"),
    "matrix": (ValueError, {"cu_seqlens_q": integers(1, 3)}, "`cu_seqlens_q`", "(1, 3)", "start"),
    "floats": (TypeError, {"cu_seqlens_q": array(3)}, "`cu_seqlens_q`", "bfloat16", "start"),
    "falling": (ValueError, {"cu_seqlens_q": [0, 5, 4]}, "`cu_seqlens_q`", "[0 5 4]", "start"),
    "negative": (ValueError, {"cu_seqlens_k": [-1, 5, 9]}, "`cu_seqlens_k`", "-1", "start"),
    "falling_unsigned": (
        ValueError,
        {"cu_seqlens_q": np.array([0, 5, 4], np.uint32)},
        *("`cu_seqlens_q`", "[0 5 4]", "start"),
    ),
    "past_the_end": (ValueError, {"cu_seqlens_k": [0, 5, 12]}, "`cu_seqlens_k`", "12", "11 tokens"),
    "offsets": (
        ValueError,
        {"query_offset": integers(3)},
        "`query_offset`",
        "(3,)",
        "each example",
    ),
    "implementation": (ValueError, {"implementation": "flash"}, "`implementation`", "'flash'"),
    "forward_mode": (TypeError, {"forward_mode": "yes"}, "`forward_mode`", "'yes'"),
    "array_mask": (TypeError, {"mask": array(9, 11, dtype=bool)}, "`mask`", "(9, 11)", "`causal`"),
    "segments": (
        TypeError,
        {"mask": masks.causal() & masks.segments(np.arange(9))},
        *("`mask`", "Segments", "segment_ids"),
    ),
}

WRONG_MASKS = {
    "fractional_side": (TypeError, lambda: masks.window(1.5, 0), "`left`", "1.5", "or None"),
    "side_as_flag": (TypeError, lambda: masks.window(1, True), "`right`", "True", "or None"),
    "empty_chunks": (ValueError, lambda: masks.chunks(0), "`size`", "is 0", "token count"),
    "traced_size": (TypeError, lambda: jax.jit(masks.chunks)(4), "`size`", "int32", "static_argn"),
    "float_prefix": (TypeError, lambda: masks.prefix(0.5), "`lengths`", "0.5", "Pass an int"),
    "prefix_matrix": (
        ValueError,
        lambda: masks.prefix([[1]]),
        "`lengths`",
        "(1, 1)",
        "Pass an int",
    ),
    "float_ids": (TypeError, lambda: masks.segments([0.5]), "`ids`", "float64", "pair"),
    "three_block_sizes": (ValueError, lambda: masks.blocks([[True]], (1, 2, 3)), "`size`", "pair"),
    "layout_of_ones": (TypeError, lambda: masks.blocks([[1.0]], 4), "`layout`", "float64", "!= 0"),
    "flat_layout": (TypeError, lambda: masks.blocks([True], 4), "`layout`", "(1,)", "2 to 4 axes"),
    "block_size": (ValueError, lambda: masks.blocks([[True]], (4, -4)), "`size`", "-4", "count"),
    "keyword_and": (TypeError, lambda: masks.causal() and masks.chunks(4), "truth", "& and |"),
    "and_floats": (TypeError, lambda: masks.causal() & np.ones(3), "`mask`", "float64", "`bias`"),
    "dense_length": (
        ValueError,
        lambda: masks.causal().to_dense(-1),
        "`query_length`",
        "-1",
        "Pass",
    ),
}


def test_the_call_that_the_cases_change_is_valid():
    assert trace().shape == (2, 9, 6, 8)
    assert trace_packed().shape == (9, 6, 8)


@pytest.mark.parametrize("case", WRONG_VALUES)
def test_wrong_values(case):
    assert_rejected(ValueError, *WRONG_VALUES[case])


@pytest.mark.parametrize("name", ["query", "key"])
@pytest.mark.parametrize(("call", "batch"), [(trace, (2,)), (trace_packed, ())])
def test_the_longest_length_is_taken_and_the_next_refused(name, call, batch):
    def of_length(length):
        shape = *batch, length, 3, 16
        return key_and_value(*shape) if name == "key" else {"query": array(*shape)}

    longest = 2**30 - 1024
    call(**of_length(longest))
    fragments = f"`{name}`", str(longest + 1), str(longest), "Split"
    assert_rejected(ValueError, of_length(longest + 1), *fragments, call=call)


def test_a_function_may_not_read_an_array_of_2_to_the_31_elements():
    def call(table):
        return jax.eval_shape(lambda x: trace(score_mod=lambda s, b, h, q, k: s + x[q, k]), table)

    call(array(2**16 - 1, 2**15))
    fragments = "`score_mod`", "(65536, 32768)", "as `bias`"
    assert_rejected(ValueError, {"table": array(2**16, 2**15)}, *fragments, call=call)


@pytest.mark.parametrize("case", WRONG_TYPES)
def test_wrong_types(case):
    assert_rejected(TypeError, *WRONG_TYPES[case])


@pytest.mark.parametrize("case", WRONG_PACKED_CALLS)
def test_wrong_packed_calls(case):
    assert_rejected(*WRONG_PACKED_CALLS[case], call=trace_packed)


@pytest.mark.parametrize("case", WRONG_MASKS)
def test_wrong_masks(case):
    error, make_mask, *fragments = WRONG_MASKS[case]
    assert_rejected(error, {}, *fragments, call=make_mask)
