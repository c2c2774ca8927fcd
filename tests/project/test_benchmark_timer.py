"""How many bursts the benchmarks give each runner. The times are made up."""

import itertools

import pytest

from benchmarks import measure, results, timer

pytestmark = pytest.mark.usefixtures("brief_timer")


@pytest.mark.parametrize(("ours", "bursts"), [(0.99, 11), (1.01, 11), (0.9, 5), (1.1, 5)])
def test_a_close_row_is_timed_for_longer_whoever_leads(monkeypatch, ours, bursts):
    monkeypatch.setattr(timer, "time_burst", lambda seconds, *_: seconds)
    seconds = {"jaxflash": ours, results.COPY: 3.0, "fa3": 1.05, "fa3all": 1.0, "triton": 1.5}
    race = timer.Timer(seconds, (), 0)
    measure.race(race, ["fa3", "fa3all", "triton"])
    assert [len(times) for times in race.bursts.values()] == [bursts, 5, bursts, bursts, 2]
    assert {name: race.seconds(name) for name in seconds} == seconds


def test_one_slow_burst_does_not_put_a_peer_out_of_the_race(monkeypatch):
    monkeypatch.setattr(timer, "time_burst", lambda seconds, *_: next(seconds))
    slow_start = itertools.chain([9.0] * 3, itertools.repeat(1.0))  # two of them warm it up
    race = timer.Timer({"cudnn": itertools.repeat(2.0), "fa3all": slow_start}, (), 0)
    measure.race(race, ["cudnn", "fa3all"])
    assert race.seconds("fa3all") == 1.0


def test_calls_that_the_host_bounds_are_all_timed_for_longer(monkeypatch):
    monkeypatch.setattr(timer, "time_burst", lambda seconds, *_: seconds)
    race = timer.Timer({"jaxflash": 5e-5, "fa3": 6e-5, "cudnn": 9e-5}, (), 0)
    measure.race(race, ["fa3", "cudnn"])
    assert [len(times) for times in race.bursts.values()] == [21, 21, 21]
