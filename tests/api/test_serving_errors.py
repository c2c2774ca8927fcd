"""What calls with pages or FP8 refuse. Each message names the argument, its value and a remedy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from refusals import array, assert_rejected, integers, trace_call

import jaxflash
from jaxflash import Quantized, masks

FP8 = jnp.float8_e4m3fn
PAGED = {
    "query": array(2, 3, 6, 16),
    "key_pages": array(7, 4, 3, 16),
    "value_pages": array(7, 4, 3, 8),
    "page_table": integers(2, 5),
    "kv_lengths": integers(2),
}
DENSE = {name: array(2, 9, 3, 16, dtype=FP8) for name in ("query", "key", "value")}
WRITTEN = {"pages": array(7, 4, 3, 8), "new": array(2, 3, 3, 8), "page_table": integers(2, 5)}
RAGGED = {"query": array(9, 6, 16), "cu_seqlens_q": integers(3)}


def paged(**arguments):
    return trace_call(jaxflash.paged_attention, PAGED | arguments)


def dense(**arguments):
    return trace_call(jaxflash.dot_product_attention, DENSE | arguments)


def write(**arguments):
    return trace_call(jaxflash.write_pages, WRITTEN | {"start": 0} | arguments)


def quantize(**arguments):
    return trace_call(jaxflash.quantize, {"x": array(9, 3, 16)} | arguments)


def ring(**arguments):
    return trace_call(jaxflash.ring_attention, DENSE | {"axis_name": "x"} | arguments)


def flax(**arguments):
    return trace_call(jaxflash.flax.attention_fn, DENSE | arguments)


def fused(**arguments):
    return trace_call(jaxflash.qkv_attention, arguments)


def scaled(*shape, dtype=FP8):
    return Quantized(np.zeros((2, 9, 3, 16), dtype), np.ones(shape, np.float32))


def empty(**arguments):
    return trace_call(jaxflash.empty_pages, {"shape": (7, 4, 3, 8), "dtype": "int8"} | arguments)


def rounded(**arguments):
    return dense(
        **dict.fromkeys(DENSE, array(2, 9, 3, 16, dtype="f4")), low_precision=True, **arguments
    )


def cache(dtype, scale_shape):
    return Quantized(np.zeros((7, 4, 3, 8), dtype), np.ones(scale_shape, np.float32))


STACKED = {"pages": array(2, 7, 4, 3, 8)}
UNLIKE = {"key_pages": array(7, 4, 3, 16, dtype=FP8), "value_pages": cache(FP8, (7, 4, 3, 1))}
DROPOUT = {"dropout_rate": 0.1, "dropout_rng": np.zeros(2, np.uint32)}

WRONG_VALUES = {
    "flat_cache": (paged, {"key_pages": array(28, 3, 16)}, "`key_pages`", "(28, 3, 16)", "Pass"),
    "no_pages": (paged, {"key_pages": array(0, 4, 3, 16)}, "`key_pages`", "(0, 4, 3, 16)", "Pass"),
    "huge_cache": (paged, {"key_pages": array(2**28, 4, 3, 16)}, "`key_pages`", "slots", "Split"),
    "page_sizes": (paged, {"value_pages": array(7, 2, 3, 8)}, "`value_pages`", "(7, 2,", "Pass"),
    "head_size": (paged, {"query": array(2, 3, 6, 8)}, "`key_pages`", "size 16", "Pass pages"),
    "no_values": (paged, {"value_pages": None}, "`value_pages` is None", "`value_dim`", "Pass"),
    "values_twice": (paged, {"value_dim": 8}, "`value_dim` is 8", "exactly one"),
    "wide_values": (paged, {"value_pages": None, "value_dim": 17}, "`value_dim` is 17", "pass"),
    "table_rows": (paged, {"page_table": integers(3, 5)}, "`page_table`", "(3, 5)", "Pass a row"),
    "empty_table": (paged, {"page_table": integers(2, 0)}, "`page_table`", "(2, 0)", "Pass a row"),
    "long_table": (paged, {"page_table": integers(2, 2**28)}, "`page_table`", "(2, 26", "Drop"),
    "lengths": (paged, {"kv_lengths": integers(3)}, "`kv_lengths`", "(3,)", "shape (2,)"),
    "no_offsets": (paged, {"query": array(9, 6, 16)}, "`query`", "(9, 6, 16)", "`cu_seqlens_q`"),
    "falling": (paged, RAGGED | {"cu_seqlens_q": [0, 5, 4]}, "`cu_seqlens_q`", "[0 5 4]", "Pass"),
    "two_lengths": (paged, RAGGED | {"query_seq_lengths": 1}, "`query_seq_lengths` is 1", "Leave"),
    "narrow_mask": (paged, {"mask": np.ones((3, 2), bool)}, "`mask`", "(3, 2)", "(2, 6, 3, 3)"),
    "tall_mask": (paged, RAGGED | {"mask": np.ones((4, 2), bool)}, "`mask`", "(2, 6, 4, 4)"),
    "flat_layer": (paged, {"layer": 0}, "`layer` is 0", "(7, 4, 3, 16)", "only with"),
    "no_layer": (write, STACKED, "`layer` is None", "(2, 7, 4, 3, 8)", "Pass `layer`"),
    "late_layer": (write, STACKED | {"layer": 2}, "`layer` is 2", "2 layers", "0 to 1"),
    "negative_layer": (write, STACKED | {"layer": -1}, "`layer` is -1", "0 to 1"),
    "scales_by_page": (write, {"pages": cache(FP8, (7, 1, 3, 1))}, "`pages`", "(7, 1,", "empty_p"),
    "cache_axes": (empty, {"shape": (4, 3, 8)}, "`shape` is (4, 3, 8)", "Pass ([layers,]"),
    "no_slots": (empty, {"shape": (0, 4, 3, 8)}, "`shape` is (0, 4, 3, 8)", "Pass"),
    "too_many_slots": (empty, {"shape": (2**10, 2**20, 4, 1, 8)}, "`shape`", "slots", "Split"),
    "rounded_cap": (rounded, {"logits_soft_cap": 5.0}, "`logits_soft_cap` is 5.0", "Leave one"),
    "rounded_function": (rounded, {"score_mod": lambda x, *_: x}, "`score_mod`", "`low_prec"),
    "rounded_dropout": (rounded, DROPOUT, "`dropout_rate` is 0.1", "`low_precision`"),
    "rounded_highest": (rounded, {"precision": "highest"}, "`precision` is 'highest'", "Leave"),
    "new_heads": (write, {"new": array(2, 3, 6, 8)}, "`new`", "(2, 3, 6, 8)", "axis order"),
    "new_tokens": (write, {"new": array(6, 3, 8)}, "`new`", "(6, 3, 8)", "with `cu_seqlens`"),
    "starts": (write, {"start": integers(3)}, "`start`", "(3,)", "Pass an int"),
    "token_scales": (dense, {"key": scaled(9, 1, 1)}, "`key`", "(9, 1, 1)", "`layout`"),
    "matrix": (quantize, {"x": array(3, 16)}, "`x`", "(3, 16)", "Give it"),
    "e5m2": (quantize, {"dtype": jnp.float8_e5m2}, "`dtype`", "e5m2", "Leave it out"),
    "layout": (quantize, {"layout": "TNH"}, "`layout`", "'TNH'", "'BNTH'"),
}

WRONG_TYPES = {
    "float_table": (paged, {"page_table": array(2, 5)}, "`page_table`", "bfloat16", "Pass a row"),
    "no_lengths": (paged, {"kv_lengths": None}, "`kv_lengths` is None", "Pass"),
    "traced_dim": (paged, {"value_pages": None, "value_dim": integers()}, "`value_dim`", "static_"),
    "dtypes": (paged, {"query": array(2, 3, 6, 16, dtype="f4")}, "`key_pages`", "float32", "Cast"),
    "segments": (paged, {"mask": masks.segments(np.arange(3))}, "`mask`", "Segments", "`window`"),
    "integer_tokens": (write, {"new": integers(2, 3, 3, 8)}, "`new`", "int32", "Convert"),
    "wide_value": (dense, {"value": array(2, 9, 3, 16)}, "`value`", "bfloat16", "quantize(value)"),
    "wide_values": (dense, {"key": scaled(3, 1, dtype="f4")}, "`key`", "float32", "quantize"),
    "ring": (ring, {}, "`query`", "float8_e4m3fn", "astype"),
    "quantized_ring": (ring, {"key": scaled(3, 1)}, "`key` is a `Quantized`", "made from"),
    "quantized_flax": (flax, {"key": scaled(3, 1)}, "`key` is a `Quantized`", "made from"),
    "quantized_qkv": (fused, {"qkv": scaled(3, 1)}, "`qkv` is a `Quantized`", "made from"),
    "quantized_tokens": (write, {"new": scaled(3, 1)}, "`new` is a `Quantized`", "made from"),
    "quantized_twice": (quantize, {"x": scaled(3, 1)}, "`x` is a `Quantized`", "made from"),
    "two_layers": (write, STACKED | {"layer": integers(2)}, "`layer`", "(2,)", "Pass an int"),
    "bare_int8": (write, {"pages": array(7, 4, 3, 8, dtype="i1")}, "`pages`", "int8", "empty_p"),
    "fixed_int8": (write, {"pages": cache("i1", (3, 1))}, "`pages`", "(7, 4, 3, 1)", "empty_p"),
    "unlike_scales": (paged, UNLIKE, "`value_pages` has a scale", "`key_pages`", "Make both"),
    "cache_dtype": (empty, {"dtype": jnp.int4}, "`dtype`", "int4", "`jnp.int8`"),
    "cache_shape": (empty, {"shape": 7}, "`shape` is 7", "Pass"),
    "rounded_twice": (dense, {"low_precision": True}, "`key`", "float8", "`low_precision` out"),
    "rounded_flag": (dense, {"low_precision": "fp8"}, "`low_precision` is 'fp8'", "Pass"),
    "integers": (quantize, {"x": integers(9, 3, 16)}, "`x`", "int32", "Convert"),
}


def test_the_calls_that_the_cases_change_are_valid():
    assert paged().shape == (2, 3, 6, 8)
    assert paged(**RAGGED).shape == (9, 6, 8)
    assert dense(key=scaled(3, 1)).dtype == jnp.bfloat16
    assert write().shape == (7, 4, 3, 8)
    assert write(**STACKED, layer=1).shape == (2, 7, 4, 3, 8)
    assert empty().scale.shape == (7, 4, 3, 1)
    assert rounded().dtype == np.float32
    assert quantize().scale.shape == (3, 1)


@pytest.mark.parametrize("case", WRONG_VALUES)
def test_wrong_values(case):
    call, *rest = WRONG_VALUES[case]
    assert_rejected(ValueError, *rest, call=call)


@pytest.mark.parametrize("case", WRONG_TYPES)
def test_wrong_types(case):
    call, *rest = WRONG_TYPES[case]
    assert_rejected(TypeError, *rest, call=call)


def test_float64_queries_over_fp8():
    with jax.enable_x64():
        arguments = {"query": array(2, 9, 3, 16, dtype="f8")}
        assert_rejected(TypeError, arguments, "`query`", "float64", "astype", call=dense)


def over_pages(x, **options):
    return jaxflash.paged_attention(x, x, x, np.zeros((2, 1), np.int32), 3, **options)


def over_fp8(x, **options):
    return jaxflash.dot_product_attention(x, *[jaxflash.quantize(x)] * 2, **options)


def in_low_precision(x):
    return jaxflash.dot_product_attention(x, x, x, low_precision=True)


@pytest.mark.parametrize(
    ("attend", "message"),
    [
        (in_low_precision, "`low_precision` is True.*no derivatives. Leave it out"),
        (over_pages, "`paged_attention` has no derivatives.*`dot_product_attention`"),
        (functools.partial(over_pages, implementation="xla"), "no derivatives"),
        (over_fp8, "`key` has dtype float8_e4m3fn.*no derivatives.*16 or 32 bits"),
        (functools.partial(over_fp8, forward_mode=True), "no derivatives"),
    ],
)
def test_there_are_no_gradients(attend, message):
    x = array(2, 4, 3, 16)
    with pytest.raises(TypeError, match=f"{message}.*stop_gradient"):
        jax.eval_shape(jax.grad(lambda x: attend(x).sum()), x)
    way_out = jax.grad(lambda x: (x * attend(jax.lax.stop_gradient(x))).sum())
    assert jax.eval_shape(way_out, x).shape == x.shape
