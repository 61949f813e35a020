"""The intervals that `every="auto"` chooses."""

import time
from types import SimpleNamespace

import pytest

from ckpt.storage import save_interval
from ckpt.storage.save_interval import Interval


def test_auto_follows_young_and_daly_up_to_half_an_hour():
    auto = Interval.parse("auto")
    assert auto.seconds_until_due(2, 150_000 * 3600 / 10_000) == pytest.approx(465, abs=1)
    assert auto.seconds_until_due(2, 150_000 * 3600 / 8) == 1800


@pytest.mark.parametrize("cost", [0.001, 0.2, 8])
@pytest.mark.parametrize("gpus", [1, 1000, 100_000])
def test_snapshots_and_saves_together_cost_under_two_percent(cost, gpus):
    between_saves = Interval.parse("auto").seconds_until_due(cost, 150_000 * 3600 / gpus)
    assert cost / between_saves + cost / save_interval.seconds_until_snapshot(cost) < 0.02


def pace_after(*costs, known=0, mtbf=0, every="auto"):
    pace = save_interval.SnapshotPace(Interval.parse(every), known, mtbf)
    for cost in costs:
        pace.record(cost)
    return pace.seconds_until_next()


def test_snapshots_are_paced_by_their_steady_cost_and_not_by_one_off_work():
    assert pace_after(9, 9) == 1
    assert pace_after(9, 9, 0.1, 5) == pytest.approx(10)
    assert pace_after(9, 9, 0.1, 5, 5, 5) == 500
    assert pace_after(9, known=0.1) == pytest.approx(10)


def test_a_job_that_keeps_failing_takes_more_snapshots_unless_told_their_pace():
    assert pace_after(0.2, known=0.2, mtbf=40) == pytest.approx(4)
    assert pace_after(0.2, known=0.2, mtbf=1e6) == pytest.approx(20)
    assert pace_after(0.2, known=0.2, mtbf=40, every="30s") == 30


def test_a_burst_of_failures_is_forgotten_as_the_job_runs_on(monkeypatch):
    pace = save_interval.SnapshotPace(Interval(), 0.2, 10)
    pace.record(0.2)
    later = time.monotonic() + 3600
    monkeypatch.setattr(save_interval, "time", SimpleNamespace(monotonic=lambda: later))
    assert pace.seconds_until_next() == pytest.approx(20)
