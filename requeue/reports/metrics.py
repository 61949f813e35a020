"""Exports the last week's report, and the state of each running run, to Prometheus."""

import heapq
import sqlite3
import time
from collections.abc import Callable, Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from requeue.ledger.ledger import Ledger, ledger_path
from requeue.reports.report import Period, objectives, recoveries, user_name
from requeue.reports.timeline import RunTimeline
from slurm_hooks.core.config import Config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.log import log

_WEEK = 7 * 86400
_MAX_RUNS = 500
_RUN_GAUGES = {
    "checkpoint_age_seconds": "Time since its last save, or since it began to train.",
    "save_cost_seconds": "The most training time that its last save can have cost.",
    "step_seconds": "Its latest mean step time.",
    "mfu_ratio": "Its latest MFU.",
    "gpus": "The GPUs that it trains on.",
}


class ReportMetrics(Collector):
    """Collects metrics from the ledger, in the server's threads. Unknown values are left out."""

    def __init__(self, config: Config, is_running: Callable[[int], bool]) -> None:
        self._config, self._is_running = config, is_running
        self._period = Period([], 0, 0)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yield the metrics for one scrape."""
        period = self._read()
        goals = objectives(period, self._config.report)
        for name, meaning, goal in (
            ("mfu_ratio", "MFU, weighted by GPU time", goals.mfu),
            ("unattended_ratio", "Runs that finished without a person", goals.unattended),
            ("recovery_p95_seconds", "P95 of the time to recover", goals.recovery_p95),
        ):
            yield GaugeMetricFamily(f"resurge_{name}", f"{meaning}, last 7 days.", goal.value)
        yield from _recovery_gauges(period)
        unfinished = (run for run in period.timelines if run.state == "running")
        running = (run for run in unfinished if self._is_running(run.jobs[-1]))
        yield from _run_gauges(heapq.nlargest(_MAX_RUNS, running, key=lambda run: run.gpus))

    def _read(self) -> Period:
        """Return the last week, cached since the ledger changes only when jobs are polled."""
        now, controller = time.time(), self._config.controller
        if now - self._period.until > controller.follow_interval / 5:
            try:
                ledger = Ledger.if_readable(ledger_path(controller))
                self._period = Period(ledger.since(now - _WEEK) if ledger else [], now - _WEEK, now)
            except (ResurgeError, sqlite3.Error, ValueError) as error:
                log.error("cannot read the ledger, so there are no metrics of runs: %s", error)
                self._period = Period([], now, now)
        return self._period


def _recovery_gauges(period: Period) -> Iterator[GaugeMetricFamily]:
    counts = GaugeMetricFamily("resurge_recoveries", "Interruptions, last 7 days.", labels=["kind"])
    seconds = GaugeMetricFamily(
        "resurge_recovery_seconds", "Time to recover, last 7 days.", labels=["kind", "percentile"]
    )
    for row in recoveries(period):
        counts.add_metric([row.kind], row.count)
        for percentile, value in {"50": row.p50, "95": row.p95, "99": row.p99}.items():
            if value is not None:
                seconds.add_metric([row.kind, percentile], value)
    yield from (counts, seconds)


def _run_gauges(timelines: list[RunTimeline]) -> Iterator[GaugeMetricFamily]:
    gauges = [
        GaugeMetricFamily(f"resurge_run_{name}", meaning, labels=["run", "user"])
        for name, meaning in _RUN_GAUGES.items()
    ]
    for timeline in timelines:
        sample = timeline.samples[-1] if timeline.samples else None
        labels = [timeline.run, user_name(timeline.owner)]
        age = timeline.safe_since and max(time.time() - timeline.safe_since, 0)
        seconds, mfu = (sample.seconds, sample.mfu) if sample else (None, None)
        values = age, timeline.save_cost, seconds, mfu, timeline.gpus
        for gauge, value in zip(gauges, values, strict=True):
            if value is not None:
                gauge.add_metric(labels, value)
    yield from gauges
