"""`hlo.moves_around`, on which the tests of copies rest, finds those in a made-up module."""

import hlo
import pytest

MODULE = """HloModule step, entry_computation_layout={(bf16[8,64]{1,0})->bf16[8,64]{1,0}}

%producer (p: bf16[8,64], ids: s32[7]) -> bf16[8,64] {
  %p = bf16[8,64]{1,0} parameter(0)
  %ids = s32[7]{0} parameter(1)
  %small = s32[8]{0} pad(%ids, %ids), padding=0_1
  %inner = bf16[8,64]{1,0} FIRST(%p), metadata={op_name="jit(step)/transpose(jvp())/pad"}
  ROOT %root = bf16[8,64]{1,0} SECOND(%inner)
}

%consumer (p: bf16[512]) -> f32[] {
  %p = bf16[512]{0} parameter(0)
  %inner = bf16[512]{0} FOURTH(%p)
  ROOT %root = f32[] reduce(%inner, %p), dimensions={0}, to_apply=%add
}

ENTRY %main (x: bf16[8,64], ids: s32[7]) -> f32[] {
  %x = bf16[8,64]{1,0} parameter(0)
  %ids = s32[7]{0} parameter(1)
  %far = bf16[8,64]{1,0} copy(%x)
  %made = bf16[8,64]{1,0} fusion(%far, %ids), kind=kLoop, calls=%producer
  %call = (bf16[8,64]{1,0}, /*index=1*/u32[1]{0}) custom-call(%made), custom_call_target="ours"
  %out = bf16[8,64]{1,0} get-tuple-element(%call), index=0
  %after = bf16[512]{0} THIRD(%out)
  ROOT %used = f32[] fusion(%after), kind=kInput, calls=%consumer
}
"""


@pytest.mark.parametrize(
    ("opcodes", "expected"),
    [
        ("slice negate bitcast negate", []),
        ("transpose negate bitcast negate", ["%inner"]),
        ("negate negate copy negate", ["%after"]),
        ("negate negate bitcast pad", ["%inner"]),
        ("negate negate negate pad", []),
    ],
)
def test_moves_are_found_beside_a_call_and_nowhere_else(opcodes, expected):
    text = MODULE
    for place, opcode in zip(("FIRST", "SECOND", "THIRD", "FOURTH"), opcodes.split(), strict=True):
        text = text.replace(place, opcode)
    (moves,) = hlo.moves_around(text, "ours", least_size=512)
    assert [line.split()[0] for line in moves] == expected


def test_a_fusion_that_only_slices_is_a_copy():
    text = MODULE.replace("FIRST", "slice").replace("SECOND", "bitcast")
    (moves,) = hlo.moves_around(text, "ours", least_size=512)
    assert [line.split()[0] for line in moves] == ["%made", "%far"]
