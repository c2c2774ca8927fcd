"""The benchmark of tangents and second derivatives times only runners that agree."""

import jax
import pytest

from benchmarks import derivatives
from benchmarks.workloads import Workload


def test_it_times_only_steps_that_agree(on_cpu, brief_timer, monkeypatch):
    monkeypatch.setattr(derivatives, "FIRST_WARMING_SECONDS", 0)
    case = Workload("tiny", 1, 8, 2, 8, is_causal=True)
    _, *lines = derivatives.compare(case, ["xla"])
    assert ["; xla" in x for x in lines] == [False, False, True, True, True]
    monkeypatch.setitem(
        derivatives.RUNNERS, "xla", lambda *x, **_: jax.nn.dot_product_attention(*x)
    )
    with pytest.raises(RuntimeError, match="jvp by xla differs"):
        list(derivatives.compare(case, ["xla"]))
