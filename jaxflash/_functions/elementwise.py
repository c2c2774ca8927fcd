"""JAX's elementwise primitives, as nodes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from jaxflash._functions import operations
from jaxflash._functions.builder import Builder
from jaxflash._functions.program import Node

_SHORT_FLOATS = ("bfloat16", "float16")
_INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES = ("bool", *_INTEGERS, *_SHORT_FLOATS, "float32", "float64")

_RENAMED = {"add_any": "add", **{name: f"bit_{name}" for name in ("and", "or", "xor", "not")}}

# They say where a value lies or what it is called, and leave it as it is.
_IDENTITIES = """
copy name pvary reshard sharding_constraint device_put optimization_barrier
""".split()  # noqa: SIM905

Rule = Callable[[Builder, list[int], Any], int]


def held_in(dtype: Any) -> str:
    """The dtype of the nodes that stand for values of this one."""
    return "float32" if str(dtype) in _SHORT_FLOATS else str(dtype)


def rounded(build: Builder, x: int, dtype: Any) -> int:
    x = build.convert(x, held_in(dtype))
    return build.apply(f"round_to_{dtype}", x) if str(dtype) in _SHORT_FLOATS else x


def _direct(op: str) -> Rule:
    # The exponent of `pow` may be an integer.
    return lambda build, xs, _: build.apply(op, *(build.convert(x, build.dtype(xs[0])) for x in xs))


def _power(build: Builder, x: int, exponent: int) -> int:
    one = build.constant(1, build.dtype(x))
    if exponent <= 0:
        return _power(build, build.apply("div", one, x), -exponent) if exponent else one
    rest = _power(build, build.apply("mul", x, x), exponent // 2)
    return build.apply("mul", rest, x) if exponent % 2 else rest


def _one_minus_square(build: Builder, xs: list[int], params: Any) -> int:
    one = build.constant(1, build.dtype(xs[0]))
    return build.apply("mul", build.apply("add", one, *xs), build.apply("sub", one, *xs))


def _polynomial(build: Builder, xs: list[int], params: Any) -> int:
    x, *coefficients, total = xs
    for coefficient in reversed(coefficients):
        total = build.apply("add", build.apply("mul", total, x), coefficient)
    return total


def _select_n(build: Builder, xs: list[int], params: Any) -> int:
    which, value, *others = xs
    for number, other in enumerate(others, 1):
        is_bool = build.dtype(which) == "bool"
        is_reached = which if is_bool else build.with_number("ge", which, number)
        value = build.apply("select", is_reached, other, value)
    return value


def _round(build: Builder, xs: list[int], params: Any) -> int:
    is_away = params["rounding_method"] == lax.RoundingMethod.AWAY_FROM_ZERO
    return build.apply("round_away" if is_away else "round_even", *xs)


def _bitcast(build: Builder, xs: list[int], params: Any) -> int:
    return build.add(Node("bitcast", np.dtype(params["new_dtype"]).name, (xs[0],)))


def _multiply(build: Builder, xs: list[int], params: Any) -> int:
    if (dtype := params.get("out_dtype")) is not None:
        xs = [build.convert(x, held_in(np.dtype(dtype))) for x in xs]
    return build.apply("mul", *xs)


# Their results need no rounding, even in 16 bits.
CHOICES: dict[str, Rule] = {
    **dict.fromkeys(_IDENTITIES, lambda build, xs, _: xs[0]),
    **{name: _direct(name) for name in ("neg", "abs", "min", "max", "stop_gradient")},
    "select_n": _select_n,
}

RULES: dict[str, Rule] = {
    **{name: _direct(name) for name in (*operations.PRIMITIVES, "log2")},
    **{name: _direct(op) for name, op in _RENAMED.items()},
    **CHOICES,
    "convert_element_type": lambda build, xs, _: xs[0],  # every result is rounded to its dtype
    "bitcast_convert_type": _bitcast,
    "integer_pow": lambda build, xs, params: _power(build, xs[0], params["y"]),
    "square": lambda build, xs, _: _power(build, xs[0], 2),
    "one_minus_square": _one_minus_square,
    "polynomial": _polynomial,
    "round": _round,
    "mul": _multiply,
}
