"""Writes programs as C++ structs over operations.h, for use within namespace jaxflash.

Only numbers and the names of operations reach the text. `a` is any object with
`a.template read<T, kArray>(int offset)`, where kArray counts in `Sides.arrays`, and with
`a.difference(query, key)` and `a.real_difference(query, key)`, which a kernel may know already.
"""

from collections.abc import Sequence

import numpy as np

from jaxflash._functions.derivatives import differentiate
from jaxflash._functions.program import ARGUMENTS, MOST_ROUGH_TANH_GAIN, Node, Program

TYPES = {
    "bool": "bool",
    "int8": "op::i8",
    "int16": "short",
    "int32": "int",
    "int64": "i64",
    "uint8": "op::u8",
    "uint16": "op::u16",
    "uint32": "u32",
    "uint64": "u64",
    "float32": "float",
    "float64": "double",
}

_QUICK = ("div", "exp", "log", "logistic", "tanh")  # their float32 versions may be inexact
_LIBRARY = (
    *("exp", "expm1", "log", "log2", "log1p", "logistic", "sqrt", "rsqrt", "cbrt", "erf", "erfc"),
    *("asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
_SHORT = 16  # instructions, up to which a mask has the registers for all of them at once
_LONG = 120  # instructions, past which a copy for each of a thread's scores compiles too slowly
_INDICES = "int batch, int head, int query, int key"


def score_struct(program: Program, wanted: tuple[int, ...] = (), may_be_rough: bool = False) -> str:
    """`struct ScoreFunction`. `wanted` is `Wanted.arrays`. A rough tanh suits 16-bit results.

    Kernels multiply before and after the function anyway. So its methods take the score times
    kInner, and `value` leaves out the factor kOuter. The derivatives are the whole function's.
    """
    gains = program.gains if may_be_rough else {}
    rough = frozenset(i for i, gain in gains.items() if gain <= MOST_ROUGH_TANH_GAIN)
    full, slope, sites = differentiate(program, wanted)
    real = TYPES[program.nodes[program.result].dtype]
    parameters = f"const A& a, {real} score, {_INDICES}"

    # Were the derivative's comparisons to count, the value would differ between the passes.
    exact = program.decisive | {i for i in full.decisive if i >= len(program.nodes)}
    full, inner = _without_inner_factor(full, exact)
    value, outer = _scaling(full, full.result) or (full.result, 1.0)

    def method(signature: str, results: Sequence[int], ending: Sequence[str]) -> list[str]:
        return _method(signature, full, exact, results, ending, rough)

    is_relative = all(_is_relative(full, site.offset) for site in sites)
    additions = [
        f"add.template to<{number}, {site.array}>"
        f"({_name(full, site.offset)}, d_value * {_name(full, site.slope)});"
        for number, site in enumerate(sites)
    ]
    members = [
        f"static constexpr {real} kInner = {inner.hex()}, kOuter = {outer.hex()};",
        f"static constexpr int kSites = {len(sites)};",
        f"static constexpr bool kIsRelative = {str(is_relative).lower()};",
        f"static constexpr bool kIsLong = {str(_instructions(full) > _LONG).lower()};",
        "template <class A>",
        *method(f"{real} value({parameters})", [value], [_return(full, value)]),
        "template <class A>",
        *method(f"{real} slope({parameters})", [slope], [_return(full, slope)]),
        "template <class A, class Add>",
        *method(
            f"void pull_back({parameters}, {real} d_value, Add& add)",
            [x for site in sites for x in (site.offset, site.slope)],
            additions,
        ),
    ]
    return _struct("ScoreFunction", members)


def _scaling(program: Program, index: int) -> tuple[int, float] | None:
    """The node and the moderate, positive constant whose product this node is."""
    node = program.nodes[index]
    if not node.is_float or node.op not in ("mul", "div"):
        return None
    for source, other in [node.inputs] if node.op == "div" else [node.inputs, node.inputs[::-1]]:
        constant = program.nodes[other]
        if constant.op == "constant" and 2.0**-16 < constant.value < 2.0**16:
            return source, float(constant.value if node.op == "mul" else 1 / constant.value)
    return None


def _without_inner_factor(program: Program, exact: frozenset[int]) -> tuple[Program, float]:
    """Where all that uses the score is one product with a constant, that becomes the argument."""
    nodes = list(program.nodes)
    users = [i for i, x in enumerate(nodes) if any(nodes[j].op == "score" for j in x.inputs)]
    if len(users) != 1 or users[0] in exact or not (found := _scaling(program, users[0])):
        return program, 1.0
    nodes[users[0]] = nodes[found[0]]
    return Program(tuple(nodes), program.result), found[1]


def _instructions(program: Program) -> int:
    """Roughly. Trigonometric functions carry a slow path for huge arguments."""

    def of(node: Node) -> int:
        if node.op in ("sin", "cos", "tan", "pow") or (node.op == "rem" and node.is_float):
            return _LONG + 1
        if node.op in ("div", "rem"):
            return 4 if program.nodes[node.inputs[1]].op == "constant" else 25
        return 25 if node.op in _LIBRARY else node.op not in ("constant", *ARGUMENTS)

    return sum(map(of, program.nodes))


def mask_struct(program: Program, number: int) -> str:
    """`struct MaskFunction<number>`."""
    signature, result = f"bool visible(const A& a, {_INDICES})", program.result
    method = _method(signature, program, program.decisive, [result], [_return(program, result)])
    size = f"static constexpr bool kIsShort = {str(_instructions(program) <= _SHORT).lower()};"
    return _struct(f"MaskFunction{number}", [size, "template <class A>", *method])


def _struct(name: str, members: Sequence[str]) -> str:
    return "\n".join([f"struct {name} {{", *(f"  {line}" for line in members), "};\n"])


def _method(
    signature: str,
    program: Program,
    exact: frozenset[int],
    results: Sequence[int],
    ending: Sequence[str],
    rough: frozenset[int] = frozenset(),
) -> list[str]:
    lines = [
        f"const {TYPES[program.nodes[i].dtype]} v{i} = "
        f"{_expression(program, i, i in exact, i in rough)};"
        for i in program.needed_for(results)
        if program.nodes[i].op not in ("constant", *ARGUMENTS)
    ]
    return [f"static JF_INLINE {signature} {{", *(f"  {x}" for x in (*lines, *ending)), "}"]


def _name(program: Program, index: int) -> str:
    node = program.nodes[index]
    if node.op == "constant":
        return _literal(node)
    return node.op if node.op in ARGUMENTS else f"v{index}"


def _return(program: Program, index: int) -> str:
    return f"return {_name(program, index)};"


def _expression(program: Program, index: int, is_exact: bool, is_rough: bool) -> str:
    node = program.nodes[index]
    op, inputs = node.op, [_name(program, i) for i in node.value_inputs]
    if op == "read":
        return f"a.template read<{TYPES[node.dtype]}, {node.number}>({inputs[0]})"
    if op in ("with_rule", "stop_gradient"):
        return inputs[0]
    if sign := _sign_of_difference(program, index):
        return "a.difference(query, key)" if sign > 0 else "op::neg(a.difference(query, key))"
    if (op, node.dtype) == ("convert", "float32") and not is_exact:
        if sign := _sign_of_difference(program, node.inputs[0]):
            return f"{'-' if sign < 0 else ''}a.real_difference(query, key)"
        source = program.nodes[node.inputs[0]]
        if source.op == "abs" and _sign_of_difference(program, source.inputs[0]):
            return "op::abs(a.real_difference(query, key))"
    if op in ("convert", "bitcast"):
        return f"op::{op}<{TYPES[node.dtype]}>({inputs[0]})"
    if op in ("div", "rem") and (divisor := program.nodes[node.inputs[1]]).op == "constant":
        if not node.is_float and divisor.value > 0:
            return f"{inputs[0]} {'/' if op == 'div' else '%'} {inputs[1]}"
        if node.is_float and op == "div" and (factor := _reciprocal(divisor, is_exact)):
            return f"{inputs[0]} * {_literal(factor)}"
    if node.dtype == "float32" and op in _QUICK and not is_exact:
        op = "rough_tanh" if op == "tanh" and is_rough else f"quick_{op}"
    if node.is_float and op == "mul" and is_exact:
        op = "unfused_mul"
    return f"op::{op}({', '.join(inputs)})"


def _sign_of_difference(program: Program, index: int) -> int:
    """1 for query - key, -1 for key - query, and otherwise 0."""
    node = program.nodes[index]
    names = tuple(program.nodes[i].op for i in node.inputs) if node.op == "sub" else ()
    return (names == ("query", "key")) - (names == ("key", "query"))


def _is_relative(program: Program, index: int) -> bool:
    """Whether a node has one value along each diagonal of a head's scores."""
    needed = program.needed_for([index])
    others = (i for i in needed if not _sign_of_difference(program, i))
    sources = (program.nodes[j].op for i in others for j in program.nodes[i].value_inputs)
    return not {program.nodes[index].op, *sources} & {"score", "query", "key"}


def _reciprocal(divisor: Node, is_exact: bool) -> Node | None:
    """Unless it would lose too many bits, or any where the quotient must be exact."""
    size = abs(float(divisor.value))
    if not 2.0**-120 < size < 2.0**120 or (is_exact and np.frexp(size)[0] != 0.5):
        return None
    return Node.constant(1 / divisor.value, divisor.dtype)


def _literal(node: Node) -> str:
    value = node.value
    if not node.is_float:
        fits_int = -(2**31) < int(value) < 2**31
        return f"{TYPES[node.dtype]}({int(value) if fits_int else f'{node.number:#x}ull'})"
    if np.isfinite(value):
        return float(value).hex() + ("f" if node.dtype == "float32" else "")
    return f"{TYPES[node.dtype]}(op::from_bits({Node.constant(value, 'float32').number:#x}u))"
