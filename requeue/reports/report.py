"""Computes `resurge report`: what failures have cost over a period.

The structs are its `--json` output. Times are in seconds, and None means not measured.
"""

import heapq
import math
import pwd
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import itemgetter

import msgspec

from requeue.fleet.outages import OUTAGE_KINDS, nodes_of
from requeue.ledger.drills import is_drill
from requeue.reports.loss_curve import LossCurve
from requeue.reports.timeline import FailureCost, RunTimeline, TimeCategory
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config, ReportConfig
from slurm_hooks.core.events import Event, Kind
from slurm_hooks.core.payloads import OutageInfo

SCHEDULED = "scheduled"  # which is no failure, and counts for no objective
KINDS = {
    "hardware": (Cause.GPU_FAULT, Cause.NODE_FAILURE, Cause.STRAGGLER, Cause.SILENT_CORRUPTION),
    "network": (Cause.NETWORK, Cause.COLLECTIVE_TIMEOUT, Cause.RENDEZVOUS),
    "software": (Cause.USER_ERROR, Cause.GPU_OOM, Cause.HOST_OOM, Cause.HANG, Cause.NUMERICS),
    "infrastructure": (Cause.STORAGE, Cause.SIGNAL),
    "unknown": (Cause.UNKNOWN, Cause.PEER_DIED, Cause.CANCELLED),
    SCHEDULED: (
        Cause.PREEMPTED,
        Cause.TIME_LIMIT,
        Cause.RESIZED,
        Cause.LOSS_SPIKE,
        Cause.EVACUATED,
    ),
}
KIND_OF = {cause: kind for kind, causes in KINDS.items() for cause in causes}
WASTE = (TimeCategory.DETECTION, TimeCategory.RESTART, TimeCategory.LOST_WORK)
MAX_RUNS, MAX_NODES, MAX_OUTAGES = 50, 10, 20
_ALLOCATED: list[TimeCategory] = [
    category for category in TimeCategory if category is not TimeCategory.QUEUE
]
_DRIFT = 0.05


class Objective(msgspec.Struct):
    """Compares a measured value with its target and its alert level."""

    value: float | None
    target: float
    alert: float
    state: str  # met, missed, alert or unknown
    samples: int


class Objectives(msgspec.Struct):
    """Holds the three service-level objectives."""

    mfu: Objective
    unattended: Objective
    recovery_p95: Objective


class Recoveries(msgspec.Struct):
    """Sums up the times to recover from one kind of interruption."""

    kind: str
    count: int
    measured: int
    p50: float | None
    p95: float | None
    p99: float | None
    # Means
    detection: float | None
    queue: float | None
    restart: float | None
    lost_work: float | None


class FailureRate(msgspec.Struct):
    """Compares the measured GPU-hours between failures with the config's assumption."""

    failures: int
    gpu_hours_between: float | None
    configured: int


class Cost(msgspec.Struct):
    """Prices the GPU time that was wasted, and what automatic recovery saved."""

    price: float | None
    currency: str
    gpu_hours: float
    money: float | None
    assumed_manual_recovery: float
    assumed_saved_gpu_hours: float
    assumed_saved_money: float | None


class BadNode(msgspec.Struct):
    """Counts a node's drains and outages, and the failures that were attributed to it."""

    node: str
    drains: int = 0
    hours_out: float = 0
    failures: int = 0
    reason: str = ""
    outages: int = 0


class Outage(msgspec.Struct):
    """Describes nodes that went down together, or that someone else drained together."""

    time: float
    nodes: str  # a host list
    reason: str


class Drift(msgspec.Struct):
    """Describes a run whose steps have grown slower."""

    run: str
    name: str
    step_seconds_before: float
    step_seconds_now: float


class Stretch(msgspec.Struct):
    """Joins adjacent spans of one category."""

    start: float
    end: float
    category: TimeCategory = msgspec.field(name="use")


class Interruption(msgspec.Struct):
    """Describes one interruption of a run, and the parts of its recovery."""

    time: float
    kind: str
    cause: Cause
    reason: str
    recovered: bool
    by_hand: bool
    seconds: float | None
    detection: float | None
    queue: float | None
    restart: float | None
    lost_work: float | None


class RunReport(msgspec.Struct):
    """Describes one run."""

    run: str
    name: str
    user: str
    jobs: list[int]
    state: str
    gpu_hours: float
    wasted_gpu_hours: float
    timeline: list[Stretch]
    interruptions: list[Interruption]
    loss: LossCurve | None


class Report(msgspec.Struct):
    """Holds every section of the report."""

    subject: str
    since: float
    until: float
    objectives: Objectives
    recoveries: list[Recoveries]
    gpu_hours: dict[TimeCategory, float]
    failure_rate: FailureRate
    cost: Cost
    worst_nodes: list[BadNode]
    outages: list[Outage]  # the latest
    drift: list[Drift]
    run_count: int
    runs: list[RunReport]  # those that have wasted most


class Period:
    """Holds the timelines of the runs, and the events of the nodes, between two times."""

    def __init__(self, entries: Iterable[tuple[Event, int | None]], since: float, until: float):
        self.since, self.until = since, until
        self.node_events: list[Event] = []
        self.curves: dict[RunTimeline, LossCurve | None] = {}  # of the runs whose records we have
        timelines: dict[tuple[str, int | None], RunTimeline] = {}
        for event, owner in entries:
            if event.run:
                if not (timeline := timelines.get((event.run, owner))):
                    timeline = timelines[event.run, owner] = RunTimeline(event.run, owner)
                timeline.add(event)
            elif (event.node and not is_drill(event)) or (
                event.kind in OUTAGE_KINDS and owner is None
            ):
                self.node_events.append(event)
        recent = (run for run in timelines.values() if run.last_event_time > since)
        self.timelines = [run for run in recent if not run.is_drill]
        for timeline in self.timelines:
            timeline.close()
        self.failures = [f for run in self.timelines for f in run.failures if f.time > since]
        self.unplanned = [f for f in self.failures if KIND_OF[f.cause] != SCHEDULED]


def make_report(subject: str, period: Period, config: Config) -> Report:
    """Compute the report for a period."""
    by_run = [_gpu_hours(timeline, period.since) for timeline in period.timelines]
    gpu_hours = {category: math.fsum(map(itemgetter(category), by_run)) for category in _ALLOCATED}
    failures = len(period.unplanned)
    in_use = sum(gpu_hours.values()) - gpu_hours[TimeCategory.SPARE]
    between = in_use / failures if failures and in_use else None
    shown = heapq.nlargest(
        MAX_RUNS,
        zip(period.timelines, by_run, strict=True),
        key=lambda pair: (_wasted(pair[1]), pair[0].last_event_time),
    )
    drifts = filter(None, map(_drift, period.timelines))
    return Report(
        subject=subject,
        since=period.since,
        until=period.until,
        objectives=objectives(period, config.report),
        recoveries=recoveries(period),
        gpu_hours=gpu_hours,
        failure_rate=FailureRate(failures, between, config.checkpoint.gpu_hours_between_failures),
        cost=_cost(_wasted(gpu_hours), period.unplanned, config.report),
        worst_nodes=_worst_nodes(period),
        outages=[
            Outage(event.time, event.payload(OutageInfo).nodes, event.reason)
            for event in period.node_events
            if event.kind is Kind.OUTAGE
        ][-MAX_OUTAGES:],
        drift=heapq.nlargest(
            MAX_RUNS, drifts, key=lambda d: d.step_seconds_now / d.step_seconds_before
        ),
        run_count=len(period.timelines),
        runs=[_run_report(timeline, hours, period) for timeline, hours in shown],
    )


def objectives(period: Period, config: ReportConfig) -> Objectives:
    """Measure MFU, the share of unattended runs and the time to recover against their targets."""
    samples = (sample for run in period.timelines for sample in run.samples)
    weighted = [
        (sample.mfu, sample.covers * sample.ranks)
        for sample in samples
        if sample.time > period.since and sample.mfu is not None
    ]
    weight = sum(weight for _, weight in weighted)
    mfu = sum(mfu * weight for mfu, weight in weighted) / weight if weight else None
    outcomes = [found for found in map(_was_unattended, period.timelines) if found is not None]
    unattended = sum(outcomes) / len(outcomes) if outcomes else None
    times = sorted(f.seconds for f in period.unplanned if f.seconds is not None)
    mfu_limits = config.mfu_target_percent / 100, config.mfu_alert_percent / 100
    run_limits = config.unattended_target_percent / 100, config.unattended_alert_percent / 100
    time_limits = config.recovery_target, config.recovery_alert
    return Objectives(
        _judge(mfu, *mfu_limits, len(weighted)),
        _judge(unattended, *run_limits, len(outcomes)),
        _judge(_percentile(times, 95), *time_limits, len(times), up=-1),
    )


def recoveries(period: Period) -> list[Recoveries]:
    """Return the times to recover for each kind of interruption that occurred."""
    by_kind = defaultdict(list)
    for failure in period.failures:
        by_kind[KIND_OF[failure.cause]].append(failure)
    return [_recoveries(kind, by_kind[kind]) for kind in KINDS if kind in by_kind]


def user_name(uid: int | None) -> str:
    """Return a user's login name, or the uid as text if this host does not know it."""
    try:
        return "" if uid is None else pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _judge(value: float | None, target: float, alert: float, count: int, up: int = 1) -> Objective:
    """Rate a value against its limits. `up` is -1 where less is better."""
    state = "unknown"
    if value is not None:
        is_met, is_bad = up * value >= up * target, up * value < up * alert
        state = "met" if is_met else "alert" if is_bad else "missed"
    return Objective(value, target, alert, state, count)


def _was_unattended(timeline: RunTimeline) -> bool | None:
    """Return whether a run needed no person; None if it is not over, or its own bug ended it."""
    if timeline.state == "finished":
        return not any(f.by_hand and f.cause.worth_retrying for f in timeline.failures)
    # Only a launcher reports success, so the failures of other jobs would bias the share.
    was_avoidable = timeline.state == "failed" and timeline.failures[-1].cause.worth_retrying
    return False if was_avoidable and timeline.has_launcher else None


def _percentile(ordered: Sequence[float], percent: int) -> float | None:
    """Return a percentile by nearest rank, so that it is a time that occurred."""
    return ordered[math.ceil(len(ordered) * percent / 100) - 1] if ordered else None


def _recoveries(kind: str, failures: list[FailureCost]) -> Recoveries:
    measured = [failure for failure in failures if failure.seconds is not None]
    times = sorted(failure.seconds or 0 for failure in measured)
    means = (
        statistics.fmean(getattr(failure, part) for failure in measured) if measured else None
        for part in ("detection", "queue", "restart", "lost_work")
    )
    percentiles = (_percentile(times, percent) for percent in (50, 95, 99))
    return Recoveries(kind, len(failures), len(measured), *percentiles, *means)


def _gpu_hours(timeline: RunTimeline, since: float) -> dict[TimeCategory, float]:
    hours = dict.fromkeys(_ALLOCATED, 0.0)
    saving = spare = 0.0
    queue = TimeCategory.QUEUE  # looking it up takes longer than the rest of the loop
    for span in timeline.spans:
        if span.end > since and span.category is not queue:
            length = (span.end - (span.start if span.start > since else since)) / 3600
            hours[span.category] += length * span.gpus * (1 - span.saving_share)
            saving += length * span.gpus * span.saving_share
            spare += length * span.spare_gpus
    hours[TimeCategory.SAVING], hours[TimeCategory.SPARE] = saving, spare
    return hours


def _wasted(gpu_hours: dict[TimeCategory, float]) -> float:
    return sum(map(gpu_hours.__getitem__, WASTE))


def _cost(wasted: float, failures: Iterable[FailureCost], config: ReportConfig) -> Cost:
    gpus = sum(failure.gpus for failure in failures if failure.recovered and not failure.by_hand)
    saved, price = gpus * config.manual_recovery / 3600, config.price_per_gpu_hour
    return Cost(
        price=price,
        currency=config.currency,
        gpu_hours=wasted,
        money=price and price * wasted,
        assumed_manual_recovery=config.manual_recovery,
        assumed_saved_gpu_hours=saved,
        assumed_saved_money=price and price * saved,
    )


def _worst_nodes(period: Period) -> list[BadNode]:
    nodes: dict[str, BadNode] = {}
    for failure in period.unplanned:
        if failure.node:
            node = nodes.setdefault(failure.node, BadNode(failure.node))
            node.failures, node.reason = node.failures + 1, failure.reason
    for start, end in ((Kind.DRAINED, Kind.RETURNED), OUTAGE_KINDS):
        out_since: dict[str, float] = {}
        for event in (event for event in period.node_events if event.kind in (start, end)):
            for name in [event.node] if event.node else nodes_of(event):
                if event.kind is start and name not in out_since:
                    node, out_since[name] = nodes.setdefault(name, BadNode(name)), event.time
                    if start is Kind.DRAINED:
                        node.drains += 1
                        node.reason = event.reason.removeprefix("drained: ")
                    else:
                        node.outages += 1
                        node.reason = node.reason if node.drains else event.reason
                elif event.kind is end and name in out_since:
                    nodes[name].hours_out += (event.time - out_since.pop(name)) / 3600
        for name, time in out_since.items():
            nodes[name].hours_out += max(period.until - time, 0) / 3600
    return heapq.nlargest(MAX_NODES, nodes.values(), lambda n: (n.drains, n.failures, n.outages))


def _drift(timeline: RunTimeline) -> Drift | None:
    """Compare a run's first quarter with its last, at the size that it has now."""
    samples = timeline.samples
    seconds = [sample.seconds for sample in samples if sample.ranks == samples[-1].ranks]
    if len(seconds) < 4 or max(seconds) <= min(seconds) * (1 + _DRIFT):
        return None
    count = max(2, len(seconds) // 4)
    before, now = statistics.median(seconds[:count]), statistics.median(seconds[-count:])
    return Drift(timeline.run, timeline.name, before, now) if now > before * (1 + _DRIFT) else None


def _run_report(
    timeline: RunTimeline, gpu_hours: dict[TimeCategory, float], period: Period
) -> RunReport:
    since = period.since
    stretches: list[Stretch] = []
    for span in sorted((s for s in timeline.spans if s.end > since), key=lambda s: s.start):
        if stretches and stretches[-1].category is span.category:
            stretches[-1].end = span.end
        else:
            stretches.append(Stretch(max(span.start, since), span.end, span.category))
    return RunReport(
        run=timeline.run,
        name=timeline.name,
        user=user_name(timeline.owner),
        jobs=timeline.jobs,
        state=timeline.state,
        gpu_hours=sum(gpu_hours.values()),
        wasted_gpu_hours=_wasted(gpu_hours),
        timeline=stretches,
        interruptions=[_interruption(f) for f in timeline.failures if f.time > since],
        loss=period.curves.get(timeline),
    )


def _interruption(failure: FailureCost) -> Interruption:
    return Interruption(
        time=failure.time,
        kind=KIND_OF[failure.cause],
        cause=failure.cause,
        reason=failure.reason,
        recovered=failure.recovered,
        by_hand=failure.by_hand,
        seconds=failure.seconds,
        detection=failure.detection,
        queue=failure.queue if failure.recovered else None,
        restart=failure.restart if failure.recovered else None,
        lost_work=failure.lost_work,
    )
