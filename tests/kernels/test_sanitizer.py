"""The sanitizer runs by hand, so its cases and its copy of the format could fall behind."""

import jax
import pytest
from sanitizer import capture, interpreter
from sanitizer.cases import CASES

from jaxflash._backends.cuda.launch import launch_list


def test_replay_knows_every_instruction():
    assert interpreter.VERSION == launch_list.VERSION
    assert interpreter.Op.__members__ == launch_list.Op.__members__


@pytest.mark.parametrize("name", CASES)
def test_each_case_is_a_valid_call(name):
    case = CASES[name]()
    arrays = capture.traced_arguments(case)
    results = jax.eval_shape(lambda x: case.function(**case.arguments | x), arrays | case.hostile)
    assert all(x.size > 0 for x in jax.tree.leaves(results))
