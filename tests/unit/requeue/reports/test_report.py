"""`resurge report`, on events whose results are worked out by hand."""

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from requeue.reports import page
from requeue.reports.report import KIND_OF, Period, make_report
from requeue.reports.timeline import TimeCategory
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config, ReportConfig
from slurm_hooks.core.events import Attempt, Event, Kind
from slurm_hooks.node.drill import DRILL

GPUS = 3600  # so that a second is a GPU-hour
ZERO = 1_000_000


def at(when, kind, cause=None, job=7, **figures):
    fields = {"kind": kind, "cause": cause, "attributes": figures, "reason": "as it happened"}
    return Event(time=ZERO + when, run="7-1", attempt=Attempt(job), **fields)


def started(seconds, since, **more):
    return at(seconds, Kind.STARTED, **{"since": ZERO + since, "gpus": GPUS, "ranks": 8} | more)


def progress(step, seconds, noticed, saving=0):
    times = {"stepped": ZERO + seconds, "noticed": ZERO + noticed}
    return {"reached": step, "saving": saving, **times}


BEGINNING = [at(0, Kind.SUBMITTED), started(15, 10), at(20, Kind.TRAINING, step=1)]
# A step takes 1 s. It fails after step 101, and goes on from step 81.
ONE_FAULT = [
    *BEGINNING,
    at(101, Kind.SAVED, step=81),
    at(130, Kind.INTERRUPTED, Cause.GPU_FAULT, node="n1", **progress(101, 120, 127, saving=10)),
    at(131, Kind.RESUBMITTED, Cause.GPU_FAULT),
    started(175, 170, job=8),
    at(180, Kind.TRAINING, job=8, step=82),
    at(282, Kind.FINISHED, job=8, **progress(182, 280, 282)),
]


def report_of(*runs, since=-1, **rules):
    entries = [(event, owner) for owner, events in enumerate(runs) for event in events]
    period = Period(entries, ZERO + since, ZERO + 3600)
    return make_report("the test", period, Config(report=ReportConfig(**rules)))


def parts(found):
    return found.detection, found.queue, found.restart, found.lost_work


def test_a_recovery_is_split_into_its_parts_and_priced():
    report = report_of(ONE_FAULT, price_per_gpu_hour=2)
    (row,) = report.recoveries
    assert (row.kind, row.p50, parts(row)) == ("hardware", 80, (7, 40, 13, 20))
    hours = {
        category.value: round(hours, 6) for category, hours in report.gpu_hours.items() if hours
    }
    assert hours == {
        "training": 172,
        "saving": 8,
        "start_and_end": 12,
        "detection": 7,
        "restart": 13,
        "lost_work": 20,
    }
    assert (report.cost.gpu_hours, report.cost.money) == pytest.approx((40, 80))
    assert report.cost.assumed_saved_gpu_hours == 45 * 60
    assert report.failure_rate.gpu_hours_between == pytest.approx(232)
    assert [(node.node, node.failures) for node in report.worst_nodes] == [("n1", 1)]
    assert [stretch.category.value for stretch in report.runs[0].timeline] == [
        *("queue", "start_and_end", "training", "lost_work", "detection"),
        *("restart", "queue", "restart", "training", "start_and_end"),
    ]


def test_only_the_period_counts():
    report = report_of(ONE_FAULT, since=230)
    assert (report.recoveries, sum(report.gpu_hours.values())) == ([], pytest.approx(52))


def test_a_failure_during_a_recovery_lengthens_it_and_can_name_its_cause():
    restart = at(122, Kind.RESTARTED, Cause.UNKNOWN, gpus=GPUS, **progress(101, 120, 121))
    drain = at(130, Kind.INTERRUPTED, Cause.GPU_FAULT, noticed=ZERO + 127)
    (row,) = report_of([*BEGINNING, restart, drain, *ONE_FAULT[5:]]).recoveries
    assert (row.kind, row.count, parts(row)) == ("hardware", 1, (1, 40, 19, 20))


def test_an_end_without_a_result_is_counted_but_not_estimated():
    report = report_of([event for event in ONE_FAULT if event.kind is not Kind.INTERRUPTED])
    (row,) = report.recoveries
    assert (row.count, row.measured, row.p95, parts(row)) == (1, 0, None, (None,) * 4)
    assert report.gpu_hours[TimeCategory.UNKNOWN] == pytest.approx(111)
    assert report.objectives.recovery_p95.state == report.objectives.mfu.state == "unknown"


def test_a_script_that_shows_no_steps_has_unknown_time():
    report = report_of([started(15, 10), at(110, Kind.FINISHED)])
    assert {category for category, hours in report.gpu_hours.items() if hours} == {
        TimeCategory.UNKNOWN
    }


def test_a_preemption_is_no_failure():
    events = [msgspec.structs.replace(e, cause=e.cause and Cause.PREEMPTED) for e in ONE_FAULT]
    report = report_of(events)
    assert [row.kind for row in report.recoveries] == ["scheduled"]
    assert report.failure_rate.failures == report.objectives.recovery_p95.samples == 0


@pytest.mark.parametrize("cancelled_at", [125, 131])
def test_a_cancellation_is_no_failure_whether_it_is_recorded_before_its_signal_or_after(
    cancelled_at,
):
    ending = [
        at(cancelled_at, Kind.CANCELLED, Cause.CANCELLED),
        at(130, Kind.INTERRUPTED, Cause.SIGNAL, **progress(101, 120, 127)),
        at(132, Kind.STOPPED, Cause.SIGNAL),
    ]
    report = report_of([*BEGINNING, *sorted(ending, key=lambda event: event.time)])
    assert (report.runs[0].state, report.failure_rate.failures) == ("cancelled", 0)
    assert report.gpu_hours[TimeCategory.TRAINING] == pytest.approx(100)


def test_a_drill_is_no_failure_of_a_run_or_of_a_node():
    reason = f"n1 was drained: {DRILL.reason}"
    run = [msgspec.structs.replace(e, reason=reason) if e.cause else e for e in ONE_FAULT]
    drain = Event(time=ZERO, node="n1", kind=Kind.DRAINED, reason=f"drained: {DRILL.reason}")
    report = report_of(run, [drain])
    assert (report.run_count, report.recoveries, report.worst_nodes) == (0, [], [])


def test_the_share_of_runs_that_needed_no_person():
    def ended(cause):
        return [*BEGINNING, at(130, Kind.FAILED, cause, **progress(101, 120, 127))]

    def resumed(cause):
        return [*ended(cause), at(160, Kind.RESUBMITTED, cause, by_hand=1), *ONE_FAULT[6:]]

    alone = [ONE_FAULT, resumed(Cause.USER_ERROR)]
    helped = [ended(Cause.NETWORK), resumed(Cause.NETWORK), ended(Cause.STORAGE)]
    left_out = [ended(Cause.USER_ERROR), ended(Cause.CANCELLED), BEGINNING]
    goal = report_of(*alone, *helped, *left_out).objectives.unattended
    assert (goal.value, goal.samples, goal.state) == (2 / 5, 5, "alert")
    assert report_of(ended(Cause.NETWORK)).gpu_hours[TimeCategory.LOST_WORK] == pytest.approx(100)


def test_percentiles_are_times_that_occurred():
    def waiting(seconds):
        back = at(140 + seconds, Kind.TRAINING, job=8, step=82)
        return [*ONE_FAULT[:6], started(135 + seconds, 130 + seconds, job=8), back]

    report = report_of(*(waiting(10 * n) for n in range(1, 101)))
    (row,) = report.recoveries
    assert (row.p50, row.p95, row.p99) == (540, 990, 1030)
    assert report.objectives.recovery_p95.state == "missed"
    assert (report.run_count, len(report.runs)) == (100, 50)


def test_mfu_is_weighted_by_gpu_time_and_drift_is_found():
    def timed(ranks, mfu, *seconds):
        samples = (at(120 + 100 * n, Kind.PACE, seconds=s, mfu=mfu) for n, s in enumerate(seconds))
        return [started(15, 10, ranks=ranks), at(20, Kind.TRAINING, step=1), *samples]

    report = report_of(timed(3, 0.7, 1, 1, 1.02, 1.04), timed(1, 0.3, 2, 2, 2.3, 2.5))
    assert report.objectives.mfu.value == pytest.approx(0.6)
    assert [(d.step_seconds_before, d.step_seconds_now) for d in report.drift] == [(2, 2.4)]


def test_the_worst_nodes_come_first():
    steps = [("a", 0, Kind.DRAINED), ("b", 0, Kind.DRAINED), ("b", 900, Kind.RETURNED)]
    steps += [("b", 901, Kind.RETURNED), ("b", 2700, Kind.DRAINED)]
    events = [Event(time=ZERO + t, node=node, kind=kind, reason="") for node, t, kind in steps]
    nodes = report_of(events).worst_nodes
    assert [(n.node, n.drains, n.hours_out) for n in nodes] == [("b", 2, 0.5), ("a", 1, 1)]


def test_every_cause_has_a_kind():
    assert set(KIND_OF) == set(Cause)


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(Kind),
            st.none() | st.sampled_from(Cause),
            st.integers(7, 8),
            st.dictionaries(
                st.sampled_from(["step", "reached", "saving", "seconds", "mfu", "gpus", "by_hand"]),
                st.integers(0, 9),
            ),
            st.dictionaries(
                st.sampled_from(["since", "stepped", "noticed"]), st.integers(ZERO, ZERO + 300)
            ),
        ),
        max_size=25,
    )
)
def test_any_events_make_a_page_and_no_second_counts_twice(steps):
    events = [
        at(10 * n, kind, cause, job, **counts, **times)
        for n, (kind, cause, job, counts, times) in enumerate(steps)
    ]
    report = report_of(events)
    assert "</html>" in page.render(report)
    assert min(report.gpu_hours.values()) >= 0
    assert sum(report.gpu_hours.values()) <= 9 * 250 / 3600


def test_a_jobs_name_stays_text():
    html = page.render(report_of([started(15, 10, name='"><script>x</script>'), *ONE_FAULT[2:5]]))
    assert "<script" not in html
    assert "&#34;&gt;&lt;script&gt;" in html
