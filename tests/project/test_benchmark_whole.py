"""The benchmark of whole programs compares each runner's result with the first's."""

from dataclasses import replace

import pytest
from tiny_workloads import TINY

from benchmarks import runners, timer, whole


@pytest.mark.parametrize("program", ["small", "model"])
def test_whole_programs_show_a_runner_that_is_wrong(on_cpu, brief_timer, monkeypatch, program):
    monkeypatch.setattr(whole, "FIRST_WARMING_SECONDS", 0)
    monkeypatch.setattr(timer, "time_burst", lambda *_: 1.0)
    monkeypatch.setattr(whole.llama, "LAYERS", 1)

    def unmasked(workload, *operands, **extras):
        return runners.run_xla(replace(workload, is_causal=False), *operands, **extras)

    make = whole.small_calls(TINY, False) if program == "small" else whole.model_step(TINY, 50)
    own = dict(ours=runners.run_jaxflash, xla=runners.run_xla, wrong=unmasked)
    _, skipped, *lines = whole.compare("", make, own | {"fa3": runners.PEERS["fa3"]}).split("\n")
    assert "skipped, GPU only" in skipped
    assert [", 0.0% from" in line for line in lines] == [True, True, False]


@pytest.mark.parametrize("peer", ["flex", "fa2", "flashmla"])
def test_a_peer_that_jax_cannot_trace_is_refused(capsys, peer):
    with pytest.raises(SystemExit):
        whole.main(["--peers", peer])
    assert f"--peers names {peer}" in capsys.readouterr().err
