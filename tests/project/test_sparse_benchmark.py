"""The benchmark of sparse attention times only right results, and a failure costs only its row."""

import sys

import numpy as np
import pytest

import jaxflash
from benchmarks import sparse
from benchmarks.sparse import Case

LATENT = Case(8, 8, 2, 1, 16, 4, value_dim=8)
BLOCKS = Case(32, 32, 2, 2, 8, 3, block_size=4)
CAUSAL = BLOCKS._replace(is_causal=True)


@pytest.fixture
def tiny(on_cpu, brief_timer, monkeypatch):
    monkeypatch.setattr(sparse, "FIRST_WARMING_SECONDS", 0)
    cases = dict(tokens=LATENT, nsa=CAUSAL, layout=BLOCKS, growth=LATENT, long=LATENT)
    for name, case in (cases | dict(indexer=LATENT)).items():
        monkeypatch.setitem(sparse.ROWS, name, (sparse.ROWS[name][0], case))


def test_every_row_of_our_own_prints_its_lines(tiny, capsys):
    assert sparse.main([x for x in sparse.ROWS if x not in sparse.PEERS]) == 0
    names = [x.partition(":")[0] for x in capsys.readouterr().out.splitlines()]
    assert names == [*np.repeat(["tokens", "nsa", "layout", "growth"], 2), "long", *["indexer"] * 3]


def test_lists_are_as_full_as_causality_allows_and_have_no_repeats(on_cpu):
    for query, lists in enumerate(np.asarray(sparse.make_inputs(CAUSAL).indices[0])):
        for blocks in lists:
            assert blocks[0] == blocks.max() == query // 4
            assert len({*blocks} - {-1}) == (blocks >= 0).sum() == min(query // 4 + 1, 3)


def test_a_wrong_result_or_a_peer_that_dies_loses_only_its_row(tiny, monkeypatch, capsys):
    monkeypatch.setattr(jaxflash, "sparse_attention", lambda query, *_, **__: query[..., :8])
    monkeypatch.setattr(sparse, "PEERS", {"flash-mla": ("absent", "a"), "fla": ("sys", "b")})
    monkeypatch.setattr(sys, "executable", "false")
    assert sparse.main(["flash-mla", "fla", "tokens", "long"]) == 1
    absent, dead, *wrong = capsys.readouterr().out.splitlines()
    assert "needs `pip install a`" in absent and dead == "fla: its process ended with status 1"
    assert ["output differs" in x for x in wrong] == [True, True]
