"""Writes the wgmma wrappers. Inline assembly takes no variable operand list, so each width needs
its own."""

import functools

HEADER = "sm90/wgmma_instructions.cuh"
_PTX_TYPES = dict(Bfloat16="bf16", Float16="f16", Float8="e4m3")


def _wrapper(width: int, element: str, *, left_in_registers: bool) -> str:
    count, is_fp8 = width // 2, element == "e4m3"
    if left_in_registers:
        flags = ["kTransposeRight"]
        left_parameter, left_inputs = "const u32* left", [f'"r"(left[{i}])' for i in range(4)]
    else:
        flags = ["kTransposeLeft", "kTransposeRight"]
        left_parameter, left_inputs = "u64 left", ['"l"(left)']
    inputs = [*left_inputs, '"l"(right)', '"r"(int(add))', *(f'"n"({flag})' for flag in flags)]
    names = [f"%{i}" for i in range(count + len(inputs))]
    sums, left = names[:count], names[count : count + len(left_inputs)]
    right, add, *transposes = names[count + len(left_inputs) :]
    operands = [
        "{" + ",".join(sums) + "}",
        "{" + ",".join(left) + "}" if left_in_registers else left[0],
        right,
        "p, 1, 1",
        *([] if is_fp8 else transposes),  # only 16-bit operands can be transposed
    ]
    outputs = ",".join(f'"+f"(to[{i}])' for i in range(count))
    return f"""  template <{", ".join(f"int {flag}" for flag in flags)}>
  static JF_INLINE void run(float* to, {left_parameter}, u64 right, bool add) {{
    asm volatile("{{.reg .pred p; setp.ne.b32 p, {add}, 0; "
        "wgmma.mma_async.sync.aligned.m64n{width}k{32 if is_fp8 else 16}.f32.{element}.{element} "
        "{", ".join(operands)};}}" : {outputs} : {", ".join(inputs)});
  }}
"""


def _wrapper_for_float16_sums(width: int) -> str:
    """Of FP8 operands in shared memory."""
    count = width // 4
    sums = ",".join(f"%{i}" for i in range(count))
    outputs = ",".join(f'"+r"(to[{i}])' for i in range(count))
    return f"""  static JF_INLINE void run(u32* to, u64 left, u64 right, bool add) {{
    asm volatile("{{.reg .pred p; setp.ne.b32 p, %{count + 2}, 0; "
        "wgmma.mma_async.sync.aligned.m64n{width}k32.f16.e4m3.e4m3 "
        "{{{sums}}}, %{count}, %{count + 1}, p, 1, 1;}}"
        : {outputs} : "l"(left), "l"(right), "r"(int(add)));
  }}
"""


@functools.cache
def instructions_header(*elements: str) -> str:
    """`elements` are types of elements.cuh. The first is that of products within shared memory."""
    shapes = (
        f"template <> struct Wgmma<{width}, {element}> {{\n"
        + _wrapper(width, _PTX_TYPES[element], left_in_registers=False)
        + _wrapper(width, _PTX_TYPES[element], left_in_registers=True)
        + (_wrapper_for_float16_sums(width) if element == "Float8" else "")
        + "};\n"
        for element in dict.fromkeys(elements)
        for width in range(8, 257, 8)
    )
    opening = "#pragma once\nnamespace jaxflash::sm90 {\n"
    opening += f"template <int kWidth, class Element = {elements[0]}> struct Wgmma;\n"
    return opening + "".join(shapes) + "}\n"
