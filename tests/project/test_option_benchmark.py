"""The benchmark of the options times each against a plain call with the same output."""

import re

import pytest

from benchmarks import options


def test_it_times_only_steps_that_agree(on_cpu, brief_timer, monkeypatch):
    monkeypatch.setattr(options, "FIRST_WARMING_SECONDS", 0)
    monkeypatch.setattr(options, "BURSTS_IF_CLOSE", 1)
    case = options.Case(1, 8, 2, 8, is_causal=True, has_backward=True)
    assert re.findall(r"(\w[\w ]*) [\d.]+ ms", options.compare(case)) == [*options.OPTIONS]
    monkeypatch.setitem(options.OPTIONS, "max logit", dict(scale=9.0))
    with pytest.raises(RuntimeError, match="outputs differ"):
        options.compare(case)
