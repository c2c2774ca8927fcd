"""Bad arguments fail while tracing, and the message names the argument, its value and a remedy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def trace(**arguments):
    """Traces a valid call with these arguments changed. Those made by `array` are tracers."""
    valid = {"query": array(2, 9, 6, 16), "key": array(2, 11, 3, 16), "value": array(2, 11, 3, 8)}
    arguments = valid | arguments
    traced = {name: x for name, x in arguments.items() if isinstance(x, jax.ShapeDtypeStruct)}
    return jax.eval_shape(lambda x: jaxflash.dot_product_attention(**arguments | x), traced)


def all_operands(*shape, **options):
    return dict.fromkeys(("query", "key", "value"), array(*shape, **options))


def key_and_value(*shape):
    return dict.fromkeys(("key", "value"), array(*shape))


AXES = "(batch, length, heads, dim)"

# The arguments, then what the message must hold: the argument, its value and the remedy.
WRONG_VALUES = {
    "too_few_axes": ({"query": array(9, 16)}, "`query`", "(9, 16)", AXES),
    "too_many_axes": ({"key": array(1, 2, 11, 3, 16)}, "`key`", "(1, 2, 11, 3, 16)", "jax.vmap"),
    "remedy_follows_the_layout": (
        {"value": array(8), "layout": "BNTH"},
        *("`value`", "(8,)", "(batch, heads, length, dim)"),
    ),
    "other_batch": (key_and_value(5, 11, 3, 16), "`key`", "(5, 11, 3, 16)", AXES),
    "broadcast_batch": (key_and_value(1, 11, 3, 16), "`key`", "(1, 11, 3, 16)", AXES),
    "missing_batch": ({"value": array(11, 3, 8)}, "`value`", "(11, 3, 8)", AXES),
    "value_length": ({"value": array(2, 12, 3, 8)}, "`value`", "(2, 12, 3, 8)", AXES),
    "value_heads": ({"value": array(2, 11, 6, 8)}, "`value`", "(2, 11, 6, 8)", AXES),
    "key_head_size": ({"key": array(2, 11, 3, 24)}, "`key`", "head size 24", AXES),
    "heads_do_not_divide": (key_and_value(2, 11, 4, 16), "`key`", "4 heads", "axis order"),
    "more_key_heads": (key_and_value(2, 11, 12, 16), "`key`", "12 heads", "axis order"),
    "no_key_heads": (key_and_value(2, 11, 0, 16), "`key`", "0 heads", "axis order"),
    "layout_does_not_fit": ({"layout": "BNTH"}, "`key`", "11 heads", "axis order"),
    "head_too_large": (all_operands(2, 9, 6, 257), "`query`", "257", "1 to 256"),
    "head_empty": (all_operands(2, 9, 6, 0), "`query`", "size 0", "1 to 256"),
    "value_too_large": ({"value": array(2, 11, 3, 512)}, "`value`", "512", "1 to 256"),
    "too_long": (key_and_value(2, 2**30, 3, 16), "`key`", str(2**30), "Split"),
    "unknown_layout": ({"layout": "bhsd"}, "`layout`", "'bhsd'", "'BNTH'"),
    "unknown_alignment": ({"query_offset": "start"}, "`query_offset`", "'start'", "'end'"),
    "offset_per_query": (
        {"query_offset": array(2, 9, dtype=jnp.int32)},
        *("`query_offset`", "(2, 9)", "shape (2,)"),
    ),
    "offset_of_another_batch": (
        {"query_offset": np.arange(3)},
        *("`query_offset`", "(3,)", "shape (2,)"),
    ),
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
    "flag_as_text": ({"reproducible": "no"}, "`reproducible`", "'no'", "True or False"),
    **{
        f"traced_{flag}": ({flag: array(dtype=bool)}, f"`{flag}`", "an array", "static_argnames")
        for flag in ("is_causal", "return_residual", "reproducible")
    },
}


def assert_rejected(error, arguments, *fragments):
    with pytest.raises(error) as caught:
        trace(**arguments)
    for fragment in fragments:
        assert fragment in str(caught.value)


def test_the_call_that_the_cases_change_is_valid():
    assert trace().shape == (2, 9, 6, 8)


@pytest.mark.parametrize("case", WRONG_VALUES)
def test_wrong_values(case):
    assert_rejected(ValueError, *WRONG_VALUES[case])


@pytest.mark.parametrize("case", WRONG_TYPES)
def test_wrong_types(case):
    assert_rejected(TypeError, *WRONG_TYPES[case])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_wide_dtypes_are_refused_for_a_gpu(dtype, monkeypatch):
    """The platform is known only when lowering, which needs no GPU."""
    monkeypatch.setenv("JAXFLASH_ARCH", "sm_90a")
    with jax.enable_x64(dtype == "float64"):
        traced = jax.jit(jaxflash.dot_product_attention).trace(
            *[array(2, 9, 6, 16, dtype=dtype)] * 3
        )
        with pytest.raises((TypeError, ValueError), match=f"(?s)`query`.*{dtype}.*bfloat16"):
            traced.lower(lowering_platforms=("cuda",))


def test_a_second_derivative_is_refused_with_a_remedy():
    def loss(x):
        return jaxflash.dot_product_attention(x, x, x).sum()

    with pytest.raises(NotImplementedError, match=r"jax\.nn\.dot_product_attention"):
        jax.eval_shape(jax.grad(lambda x: jax.grad(loss)(x).sum()), array(2, 9, 6, 16))
