"""The loss history: how it is thinned, marked and drawn."""

import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_history

from ckpt.runs.progress import LossPoint, split_undone, thin
from requeue.reports import page
from requeue.reports.loss_chart import HEIGHT, WIDTH, LossChart
from requeue.reports.loss_curve import make_curve
from requeue.reports.report import Period, make_report
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config
from slurm_hooks.core.events import Kind


def point(step, loss=1.0):
    is_finite = math.isfinite(loss)
    return LossPoint(step, step, 1, loss, loss) if is_finite else LossPoint(step, step, 0, 0, None)


def event(kind, cause=None, **figures):
    return kind, {"run": "7-1", "cause": cause, "attributes": figures, "reason": "<b>why</b>"}


def marks(*events):
    curve = make_curve([point(1)], make_history(*events).events)
    return [(mark.kind, mark.step) for mark in curve.marks]


def test_a_long_history_stays_small_and_keeps_its_mean_and_its_spikes():
    points, spikes = [], {777: 1e13, 15_001: math.nan}
    for step in range(1, 20_001):
        points = thin([*points, point(step, spikes.get(step, 2.0))], 100)
    assert 30 < len(points) <= 100
    assert [p.first for p in points] == [1, *(p.last + 1 for p in points[:-1])]
    assert [p.peak for p in points if p.peak != 2] == [1e13, None]
    assert sum(p.mean * p.finite for p in points) == pytest.approx(1e13 + 2 * 19_998, abs=1)


def test_any_number_of_restarts_fits():
    points = []
    for start in range(1, 5000, 10):
        points = thin(points + [point(step) for step in range(start, start + 15)], 100)
        assert len(points) <= 100
    kept, _ = split_undone(points)
    assert (kept[0].first, kept[-1].last) == (1, 5005)


BEGINNING = event(Kind.STARTED), event(Kind.TRAINING, step=1), event(Kind.SAVED, step=50)
SPIKE = event(Kind.TROUBLE, Cause.LOSS_SPIKE, spike_step=61)
CRASH, NEXT_JOB = event(Kind.RESTARTED), (event(Kind.INTERRUPTED), event(Kind.STARTED))


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([], []),
        ([CRASH], [("restart", 50)]),
        ([CRASH, *NEXT_JOB, event(Kind.TRAINING, step=58)], [("restart", 57)] * 2),
        ([*NEXT_JOB, event(Kind.TRAINING, step=21)], [("restart", 20), ("rollback", 20)]),
        (
            [event(Kind.RESTORED, step=20, by_hand=1), *NEXT_JOB, event(Kind.TRAINING, step=21)],
            [("rollback", 20), ("restart", 20)],
        ),
        (
            [
                SPIKE,
                event(Kind.RESTARTED, Cause.LOSS_SPIKE),
                event(Kind.TRAINING, step=41),
                SPIKE,
                event(Kind.TROUBLE, Cause.LOSS_SPIKE, spike_step=61, skipped=1),
            ],
            [("spike", 61), ("rollback", 40), ("skip", 61)],
        ),
    ],
)
def test_each_restart_rollback_and_skip_is_marked_once(events, expected):
    assert marks(*BEGINNING, *events) == expected


@given(st.lists(st.tuples(st.integers(0, 10**9), st.floats()), min_size=1, max_size=12))
def test_any_losses_are_drawn_inside_the_plot(losses):
    curve = make_curve([point(step, loss) for step, loss in losses], [])
    chart = LossChart(curve)
    for line in (curve.points, *curve.undone):
        for field in ("mean", "peak"):
            for x, y in (pair.split(",") for pair in chart.line(line, field).split()):
                assert 0 <= float(x) <= WIDTH and 0 <= float(y) <= HEIGHT
    assert chart.step_ticks() and chart.loss_ticks()


def test_a_spike_is_labelled_and_flattens_nothing_and_a_reason_stays_text():
    events = make_history(*BEGINNING, SPIKE).events
    losses = [point(step, 1.8e13 if step == 61 else 3 - step / 100) for step in range(1, 101)]
    period = Period([(event, 0) for event in events], -1, 9)
    curve = period.curves[period.timelines[0]] = make_curve(losses, events)
    assert LossChart(curve).y(2) - LossChart(curve).y(2.99) > HEIGHT * 0.8
    html = page.render(make_report("the test", period, Config()))
    assert "↑ 1.8e+13" in html
    assert re.search(r"spike at step 61, .*: &lt;b&gt;why", html) and "<b>why" not in html
