"""Runs of the benchmark command, on tiny workloads on the CPU. Nothing depends on a timing."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from tiny_workloads import DECODE, PREFILL, SPARSE, TINY, TINY_FP8, WITH_FUNCTIONS, WITH_OPTIONS

from benchmarks import companions, entries, measure, programs, results, runners, suites
from benchmarks.__main__ import main
from benchmarks.foreign import ForeignPeer, ForeignStep
from benchmarks.workloads import FP8


@pytest.fixture
def run(brief_timer, monkeypatch, tmp_path):
    """Runs the command on the tiny workload, and returns its exit status and its rows."""
    monkeypatch.setattr(measure, "FIRST_WARMING_SECONDS", 0)
    monkeypatch.setattr(measure, "BURSTS_IF_BEHIND", 1)
    monkeypatch.setattr(measure, "BURSTS", 1)
    monkeypatch.setitem(companions.COPY_SOURCE_BYTES, "cpu", 1024)

    def run(*arguments, workload=TINY):
        monkeypatch.setitem(suites.SUITES, "small", [workload])
        status = main(["tiny", "--json", str(tmp_path / "rows.json"), *arguments])
        return status, results.load(tmp_path / "rows.json")

    return run


def without_the_mask(workload, *operands, extras):
    return runners.run_xla(replace(workload, is_causal=False), *operands)


def without_dk(workload, query, key, value, extras):
    return runners.run_xla(workload, query, jax.lax.stop_gradient(key), value)


def with_one_nan(workload, *operands, extras):
    return runners.run_xla(workload, *operands).at[1, 5, 2, 3].set(jnp.nan)


def without_dropout(workload, *operands, extras):
    return runners.run_xla(replace(workload, dropout_rate=0.0), *operands, extras=extras)


def without_the_layout(workload, *operands, extras):
    return runners.run_jaxflash(workload, *operands)


def raising(workload, *operands, extras):
    raise RuntimeError("no kernel")


@pytest.mark.parametrize("name", WITH_OPTIONS)
def test_each_option_reaches_both_jaxflash_and_the_peer(run, name):
    status, (row,) = run("--mode", "training", "--peers", "xla", workload=WITH_OPTIONS[name])
    assert (status, row.doubts) == (0, {})
    assert row.measurements.keys() == {"jaxflash", "xla"}


def test_dropout_is_checked_without_it_and_by_its_noise(run, monkeypatch):
    monkeypatch.setitem(runners.PEERS, "xla", without_dropout)
    workload = replace(WITH_OPTIONS["padded"], dropout_rate=0.1)
    status, (row,) = run("--mode", "training", "--peers", "xla", workload=workload)
    assert (status, row.unchecked) == (0, [])
    assert row.doubts == {"xla": "dropout changes output by 0, not by about 0.33"}


def test_a_sparse_row_is_checked_and_compared_with_the_dense_time(run, monkeypatch, capsys):
    monkeypatch.setitem(runners.OURS, "jaxflash-reproducible", without_the_layout)
    _, (row,) = run("--mode", "training", "--peers", "xla,jaxflash-reproducible", workload=SPARSE)
    assert row.measurements.keys() == {"jaxflash"}
    assert "differs from plain JAX's" in row.failures["jaxflash-reproducible"]
    share = row.measurements["jaxflash"].seconds / row.companion_seconds[results.DENSE]
    assert f"{share:.3f} of the dense time" in capsys.readouterr().out


@pytest.mark.parametrize("name", WITH_FUNCTIONS)
def test_function_rows_are_checked_and_compared_with_any_built_in(run, name):
    status, (row,) = run("--mode", "training", "--peers", "xla", workload=WITH_FUNCTIONS[name])
    assert (status, row.unchecked, list(row.skipped)) == (0, [], ["xla"])
    has_built_in = name in ("fn-alibi", "fn-soft-cap", "fn-d64-causal")
    assert list(row.companion_seconds) == ([results.BUILT_IN] if has_built_in else [])


def test_the_gradient_of_t5s_table_is_checked(run, monkeypatch):
    def without_it(workload, query, key, value, table, extras):
        table = jax.lax.stop_gradient(table)
        return runners.run_jaxflash(workload, query, key, value, table, extras=extras)

    monkeypatch.setitem(runners.OURS, "jaxflash", without_it)
    _, (row,) = run("--mode", "training", "--peers", "", workload=WITH_FUNCTIONS["fn-t5-bias"])
    assert "dbias differs from plain JAX's" in row.failures["jaxflash"]


@pytest.mark.parametrize(("factor", "doubted"), [(1, []), (2, ["flex"])])
def test_a_foreign_peer_is_ready_early_checked_and_awaited(run, monkeypatch, factor, doubted):
    events = []

    class Step(ForeignStep):
        def __init__(self, workload, mode, make_inputs):
            events.append("prepared")
            self.output = runners.run_xla(workload, *make_inputs()[0])

        def __call__(self, *inputs):
            return self

        def block_until_ready(self):
            events.append("awaited")

        def results(self):
            return (factor * self.output,)

        def peak_and_scratch_bytes(self):
            return 5, 3

    measure_row = measure.measure_row
    monkeypatch.setattr(measure, "measure_row", lambda *x: events.append("row") or measure_row(*x))
    monkeypatch.setitem(runners.PEERS, "flex", ForeignPeer(Step))
    status, (row,) = run("--mode", "forward", "--peers", "flex,xla")
    assert (status, list(row.doubts), row.measurements["flex"].peak_bytes) == (0, doubted, 5)
    assert events[:3] == ["prepared", "row", "awaited"]


@pytest.mark.parametrize(
    ("workload", "peers", "timed_beside"),
    [
        (DECODE, {"xla"}, {results.COPY, results.FP8_CACHE}),
        (replace(DECODE, page_size=1, cache_dtype=FP8), set(), {results.COPY}),
        (
            replace(DECODE, page_size=16, value_size=48, is_latent=True),
            set(),
            {results.COPY, results.FP8_CACHE},
        ),
        (
            replace(DECODE, query_length=4, is_causal=True, page_size=16),
            set(),
            {results.COPY, results.FP8_CACHE},
        ),
        (PREFILL, set(), set()),
        (replace(PREFILL, page_size=0, window=5, soft_cap=2.0), set(), set()),
    ],
    ids=["decode", "fp8-pages", "latent", "draft", "paged-prefill", "prefill"],
)
def test_serving_rows_are_forward_only_and_checked(run, workload, peers, timed_beside):
    status, (row,) = run("--peers", "xla", workload=workload)
    assert (status, row.mode, row.doubts, row.unchecked) == (0, "forward", {}, [])
    assert row.measurements.keys() == {"jaxflash", *peers}
    assert row.companion_seconds.keys() == timed_beside
    assert row.cache_bytes == (workload.cache_bytes() if workload.is_decoding else 0)
    assert row.copied_bytes == (2048 if workload.is_decoding else 0)


def test_an_fp8_row_takes_a_peers_fp8_output_and_times_pages(run, monkeypatch):
    def rounding(workload, *operands, extras):
        widened = (x.astype(jnp.float32) for x in operands)
        return runners.run_xla(replace(workload, dtype="float32"), *widened).astype(FP8)

    monkeypatch.setitem(runners.PEERS, "cudnn", rounding)
    status, (row,) = run("--peers", "cudnn,xla", workload=TINY_FP8)
    assert (status, row.doubts, row.skipped) == (0, {}, {"xla": "has no FP8"})
    assert row.companion_seconds.keys() == {results.PAGED}


def with_reversed_pages(workload, *operands, extras):
    extras = extras._replace(page_table=extras.page_table[:, ::-1])
    return runners.run_jaxflash(workload, *operands, extras=extras)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(with_reversed_pages, "output differs from jaxflash's"), (raising, "no kernel")],
)
def test_a_faulty_companion_fails_the_run_but_leaves_the_row(run, monkeypatch, fault, reason):
    monkeypatch.setattr(programs, "run_jaxflash", fault)
    status, (row,) = run("--peers", "xla", workload=TINY_FP8)
    assert (status, row.companion_seconds) == (1, {})
    assert reason in row.failures[results.PAGED]
    assert "jaxflash" in row.measurements


def test_a_later_run_adds_to_the_file_and_can_leave_what_is_there(run, monkeypatch):
    _, (training,) = run("--mode", "training", "--peers", "xla")
    with monkeypatch.context() as patch:
        patch.setitem(runners.OURS, "jaxflash", raising)
        status, (failed, kept) = run("--missing", "--peers", "xla")
    assert (status, failed.mode, kept) == (1, "forward", training)
    status, (forward, kept) = run("--missing", "--peers", "xla")
    assert (status, forward.failures, kept) == (0, {}, training)
    _, (kept, replaced) = run("--mode", "training", "--peers", "")
    assert (kept, replaced.measurements.keys()) == (forward, {"jaxflash"})


@pytest.mark.parametrize(("flags", "timed"), [([], False), (["--exhaustive"], True)])
def test_a_spared_peer_runs_on_request(run, monkeypatch, flags, timed):
    monkeypatch.setattr(entries, "spared", lambda *_: {"xla": "is behind", "triton": "is behind"})
    _, (row,) = run("--mode", "forward", "--peers", "xla", *flags)
    assert ("xla" in row.measurements) == timed
    assert row.skipped == ({} if timed else {"xla": "is behind (--exhaustive runs it)"})


def test_a_run_measures_those_that_can_run_and_names_the_rest(run, monkeypatch, capsys):
    monkeypatch.setitem(
        runners.PEERS, "fa3", lambda *_, extras: runners.import_peer("no_such_peer")
    )
    monkeypatch.setitem(runners.PEERS, "mosaic", raising)
    status, rows = run()
    printed = capsys.readouterr().out

    assert status == 0
    assert [row.mode for row in rows] == ["forward", "training"]
    operand_bytes = sum(x.nbytes for x in TINY.make_inputs()[0])
    for row in rows:
        assert row.flops == TINY.flops(row.mode)
        assert row.measurements.keys() == {"jaxflash", "xla"}
        assert row.measurements["jaxflash"].peak_bytes > operand_bytes
        assert not row.unchecked
        assert f"small {row.mode}, jaxflash: geometric mean {row.ratio():.3f}" in printed
        assert row.errors == {"mosaic": "RuntimeError: no kernel"}
    assert printed.count("mosaic FAILED: RuntimeError: no kernel") == 2
    for name, reason in {"cudnn": "GPU only", "fa3all": "GPU only", "fa3": "not installed"}.items():
        assert f"Skipped {name} on tiny forward, tiny training: {reason}" in printed


@pytest.mark.parametrize(
    ("fault", "mode", "reason"),
    [
        (without_the_mask, "forward", "output differs from xla's"),
        (with_one_nan, "forward", "output differs from xla's"),
        (without_dk, "training", "dk differs from xla's"),
        (raising, "forward", "RuntimeError: no kernel"),
    ],
)
def test_a_fault_of_ours_fails_the_run_untimed(run, monkeypatch, capsys, fault, mode, reason):
    for name in runners.OURS:  # the two agree, which must count for nothing
        monkeypatch.setitem(runners.OURS, name, fault)
    status, (row,) = run("--mode", mode, "--peers", "xla,jaxflash-reproducible")
    assert status == 1
    assert row.failures.keys() == runners.OURS.keys()
    assert not row.measurements.keys() & runners.OURS.keys()
    assert f"jaxflash FAILED: {reason}" in capsys.readouterr().out


def test_a_wrong_peer_is_timed_with_a_note(run, monkeypatch, capsys):
    monkeypatch.setitem(runners.PEERS, "cudnn", without_the_mask)
    status, (row,) = run("--mode", "forward", "--peers", "cudnn,xla")
    assert status == 0
    assert row.measurements.keys() == {"jaxflash", "cudnn", "xla"}
    assert row.doubts.keys() == {"cudnn"}
    assert "cudnn is timed, but looks wrong: output differs" in capsys.readouterr().out


def test_a_result_with_no_peer_is_called_unchecked(run, capsys):
    _, (row,) = run("--mode", "forward", "--peers", "jaxflash-reproducible")
    assert row.ratio() is None
    assert "unchecked" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["dence"], "'dence' is no suite"),
        (["cpu", "--peers", "fa9"], "--peers names fa9"),
        (["serving", "--mode", "training"], "forward only"),
        (["cpu", "--jobs", "0"], "--jobs is 0"),
        (["cpu", "--missing"], "--missing needs --json"),
        (["cpu", "--json", __file__], "cannot read benchmark results from"),
    ],
)
def test_unknown_names_are_refused(capsys, arguments, message):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err
