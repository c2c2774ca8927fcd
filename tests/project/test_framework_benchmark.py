"""The benchmark of `install` switches what it times."""

import re

import jax
import pytest

from benchmarks import frameworks


def test_it_times_the_same_model_before_and_after(on_cpu, brief_timer, monkeypatch):
    case = frameworks.CASES[-1]._replace(shape=(1, 8, 64))
    with monkeypatch.context() as patch:
        patch.setattr(jax, "clear_caches", lambda: None)
        with pytest.raises(RuntimeError, match="did not switch"):  # as its traces are now stale
            frameworks.compare([case], ["float32"])
    lines = frameworks.compare([case], ["float32"])
    assert [re.sub(": .*fast", "", x) for x in lines] == [
        f"linen-masked, length 8, float32, {mode}, 0.00% apart" for mode in ("forward", "training")
    ]
