"""The sanitizer's replay imports no jaxflash, so its copy of the format could fall behind."""

from sanitizer import interpreter

from jaxflash._backends.cuda.launch import launch_list


def test_replay_knows_every_instruction():
    assert interpreter.VERSION == launch_list.VERSION
    assert interpreter.Op.__members__ == launch_list.Op.__members__
