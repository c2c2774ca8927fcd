"""The text and the chart of a benchmark run."""

from dataclasses import replace

import pytest

from benchmarks import chart, report, results, runners, workloads
from benchmarks.results import Measurement, Row


def row_with(workload="w", mode="forward", **seconds):
    measured = {name.replace("_", "-"): Measurement(x, 2**20, 0) for name, x in seconds.items()}
    return Row("dense", workload, mode, "H100", 6e14, measured)


def test_a_function_is_reported_as_a_share_of_the_built_ins_speed():
    rows = [
        replace(row_with(name, jaxflash=1.0), companion_seconds={results.BUILT_IN: seconds})
        for name, seconds in (("a", 0.25), ("b", 1.0))
    ]
    assert report.format_row(rows[0], ["jaxflash"]).endswith("0.25 of the built-in's speed")
    assert "built-in speed: geometric mean 0.500, worst 0.250 (a forward)" in report.summary(rows)


def test_companions_are_reported_in_proportion_to_jaxflash():
    seconds = {results.COPY: 0.5, results.FP8_CACHE: 1.25, results.PAGED: 2.5}
    row = replace(
        row_with(jaxflash=2.0), cache_bytes=18e9, copied_bytes=5e9, companion_seconds=seconds
    )
    assert " ".join(report.format_row(row, ["jaxflash"]).split()) == (
        "w forward GB/s 9 (1) 0.90 of the copy's 10 GB/s 1.60x as fast with an FP8 cache "
        "pages keep 0.80 of the speed"
    )
    assert "share of the copy bandwidth: geometric mean 0.900" in report.summary([row])
    panels = chart.draw([row, row_with("prefill", jaxflash=1.0)]).axes
    assert [axes.get_ylabel() for axes in panels] == ["GB/s", "TFLOP/s"]


def test_ratios_are_to_the_fastest_peer():
    rows = [
        row_with("a", jaxflash=1.0, jaxflash_reproducible=0.1, cudnn=3.0, fa3=2.0),
        row_with("b", jaxflash=8.0, cudnn=1.0),
    ]
    assert report.format_row(rows[0], ["jaxflash"]).endswith(
        " 600 (1)  2.00 of fa3  reproducible takes 0.10x"
    )
    assert "geometric mean 0.500, worst 0.125 (b forward), rows 2" in report.summary(rows)


def test_the_summary_pools_the_modes():
    rows = [
        row_with("a", "forward", jaxflash=1.0, jaxflash_reproducible=1.0, cudnn=8.0),
        row_with("a", "training", jaxflash=1.0, jaxflash_reproducible=4.0, cudnn=2.0),
    ]
    summary = report.summary(rows)
    assert "pooled, jaxflash: geometric mean 4.000, worst 2.000 (a training)" in summary
    assert "pooled, time of reproducible: geometric mean 2.000, worst 4.000 (a training)" in summary


@pytest.mark.parametrize(("suffix", "signature"), [("svg", b"<svg"), ("png", b"\x89PNG")])
def test_the_charts_format_follows_its_name(tmp_path, suffix, signature):
    rows = [row_with(mode=mode, jaxflash=1.0, cudnn=1.5) for mode in workloads.MODES]
    results.save(rows, tmp_path / "rows.json")
    chart.main([str(tmp_path / "rows.json"), str(tmp_path / f"chart.{suffix}")])
    assert signature in (tmp_path / f"chart.{suffix}").read_bytes()[:300]


def test_the_charts_bars_are_the_rates():
    figure = chart.draw([row_with(jaxflash=1.0, cudnn=1.5, fa3=2.0, fa3all=1.2)])
    assert [bar.get_height() for bar in figure.axes[0].patches] == [600, 500, 300, 400]
    labels = [text.get_text() for text in figure.legends[0].texts]
    assert labels == ["jaxflash", "full FA3", "old FA3", "cuDNN"]


def test_every_runner_has_a_label_and_a_colour():
    assert results.LABELS.keys() == chart.COLOURS.keys() == (runners.OURS | runners.PEERS).keys()
