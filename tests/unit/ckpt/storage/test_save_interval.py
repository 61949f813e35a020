"""The intervals that `every="auto"` chooses."""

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
