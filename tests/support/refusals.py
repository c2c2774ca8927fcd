"""Traces calls from shapes alone, and checks what their errors say."""

import jax
import jax.numpy as jnp
import pytest

import jaxflash


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def integers(*shape):
    return array(*shape, dtype=jnp.int32)


def trace(**arguments):
    """Traces a valid call with these arguments changed. Those made by `array` are tracers."""
    valid = {"query": array(2, 9, 6, 16), "key": array(2, 11, 3, 16), "value": array(2, 11, 3, 8)}
    return trace_call(jaxflash.dot_product_attention, valid | arguments)


def trace_packed(**arguments):
    valid = {"query": array(9, 6, 16), "key": array(11, 3, 16), "value": array(11, 3, 8)}
    offsets = {"cu_seqlens_q": integers(3), "cu_seqlens_k": integers(3)}
    return trace_call(jaxflash.varlen_attention, valid | offsets | arguments)


def trace_call(function, arguments):
    traced = {name: x for name, x in arguments.items() if isinstance(x, jax.ShapeDtypeStruct)}
    return jax.eval_shape(lambda x: function(**arguments | x), traced)


def assert_rejected(error, arguments, *fragments, call=trace):
    with pytest.raises(error) as caught:
        call(**arguments)
    for fragment in fragments:
        assert fragment in str(caught.value)
