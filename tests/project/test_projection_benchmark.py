"""The benchmark of `qkv_attention` times three ways to the same output."""

import re

import pytest

import jaxflash
from benchmarks import projections


def test_it_times_only_steps_that_agree(on_cpu, brief_timer, monkeypatch):
    monkeypatch.setattr(projections, "FIRST_WARMING_SECONDS", 0)
    case = projections.Case(1, 8, 2, 1, 8)
    assert re.findall(r"(\w[\w ]*) [\d.]+ ms", projections.compare(case)) == [
        "three arrays",
        "in place",
        "sliced",
    ]
    monkeypatch.setattr(jaxflash, "qkv_attention", lambda qkv, **_: qkv[:, :, :2])
    with pytest.raises(RuntimeError, match="outputs differ"):
        projections.compare(case)
