"""The elementwise operations of a program. operations.h has each under the same name."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

# Their names are those of JAX's primitives, and of their functions in jax.lax.
PRIMITIVES = """
neg abs sign add sub mul div rem min max clamp pow sqrt rsqrt cbrt exp exp2 expm1 log log1p logistic
tanh sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh erf erfc floor ceil is_finite
eq ne lt le gt ge shift_left shift_right_logical shift_right_arithmetic population_count clz
stop_gradient
""".split()  # noqa: SIM905

PREDICATES = frozenset(("is_finite", "eq", "ne", "lt", "le", "gt", "ge"))

IN_JAX: dict[str, Callable[..., Any]] = {
    **{name: getattr(lax, name) for name in PRIMITIVES},
    "log2": jnp.log2,
    "bit_and": lax.bitwise_and,
    "bit_or": lax.bitwise_or,
    "bit_xor": lax.bitwise_xor,
    "bit_not": lax.bitwise_not,
    "select": jnp.where,
    "round_away": partial(lax.round, rounding_method=lax.RoundingMethod.AWAY_FROM_ZERO),
    "round_even": partial(lax.round, rounding_method=lax.RoundingMethod.TO_NEAREST_EVEN),
    "round_to_bfloat16": lambda x: x.astype(jnp.bfloat16).astype(x.dtype),
    "round_to_float16": lambda x: x.astype(jnp.float16).astype(x.dtype),
}

# For folding constants. These mean the same in NumPy, for every dtype that JAX allows them.
IN_NUMPY: dict[str, Callable[..., Any]] = {
    "neg": np.negative,
    "abs": np.abs,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "bit_and": np.bitwise_and,
    "bit_or": np.bitwise_or,
    "bit_xor": np.bitwise_xor,
    "bit_not": np.invert,
    "sign": lambda x: x if x == 0 else np.sign(x),
    "stop_gradient": lambda x: x,
}
