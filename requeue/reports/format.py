"""Formats a report and a status as sentences and tables, for the terminal and the HTML page."""

import time
from typing import NamedTuple

from requeue.reports.report import Cost, FailureRate, Objective, Report
from requeue.reports.summary import RunSummary
from requeue.reports.timeline import TimeCategory
from slurm_hooks.core.hostlist import expand
from slurm_hooks.core.units import format_duration

UNKNOWN = "unknown"
CATEGORY_NAMES = {
    TimeCategory.TRAINING: "training",
    TimeCategory.SAVING: "stalled by saves",
    TimeCategory.START_AND_END: "starting and ending",
    TimeCategory.SPARE: "spare nodes",
    TimeCategory.DETECTION: "detection",
    TimeCategory.QUEUE: "queue",
    TimeCategory.RESTART: "restart",
    TimeCategory.LOST_WORK: "lost work",
    TimeCategory.UNKNOWN: UNKNOWN,
}
_PARTS = ["Detection", "Queue", "Restart", "Lost work"]
_MAX_INTERRUPTIONS, _MAX_HOST_LIST = 20, 60
_STALL_SECONDS, _STALL_STEPS = 60, 5


class Table(NamedTuple):
    """Holds a table whose cells are text already."""

    title: str
    columns: list[str]
    rows: list[list[str]]
    if_empty: str = ""


def duration(seconds: float | None) -> str:
    """Format seconds that may be unknown."""
    return UNKNOWN if seconds is None else format_duration(seconds)


def amount(number: float) -> str:
    """Format a number to three digits, or in full from 100 on."""
    return f"{number:,.0f}" if number >= 100 else f"{round(number, 4):.3g}"


def local_time(seconds: float) -> str:
    """Format a Unix time as a local date and time."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def heading(report: Report) -> str:
    """Return the line that says which runs and which period a report covers."""
    runs = f"{report.run_count:,} {'run' if report.run_count == 1 else 'runs'}"
    return f"{runs} from {local_time(report.since)} to {local_time(report.until)}"


def summary(report: Report) -> list[str]:
    """Return the sentences on the failure rate and the cost."""
    if not any(report.gpu_hours.values()):
        return [_rate(report.failure_rate), "No GPU time was recorded, so the cost is unknown."]
    return [_rate(report.failure_rate), *_cost(report.cost)]


def tables(report: Report) -> dict[str, Table]:
    """Return the report's tables by name, in the order in which they are printed."""
    return {
        "objectives": _objectives(report),
        "gpu_hours": _gpu_hours(report),
        "recoveries": _recoveries(report),
        "runs": _runs(report),
        "interruptions": _interruptions(report),
        "nodes": _nodes(report),
        "outages": _outages(report),
        "drift": _drift(report),
    }


def status_table(runs: list[RunSummary], now: float) -> Table:
    """Return the runs of `resurge status`, without the columns that none has a value for."""
    rows = [_status_cells(run, now) for run in runs]
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    return Table("Runs", columns, [[row[column] or "-" for column in columns] for row in rows])


def status_note(run: RunSummary, now: float) -> str | None:
    """Return what the table does not say of a run: why it is not training."""
    if run.state == "finished":
        return None
    if run.state != "running" or run.cause:
        return run.reason
    idle = now - (run.stepped_at or now)
    is_stalled = idle > max(_STALL_SECONDS, _STALL_STEPS * (run.step_seconds or 0))
    return f"no step for {duration(idle)}" if is_stalled else None


def _status_cells(run: RunSummary, now: float) -> dict[str, str]:
    step = "" if run.current_step is None else str(run.current_step)
    saved = run.checkpoint
    age = f", {duration(max(now - saved.time, 0))} ago" if saved and saved.time else ""
    return {
        "Run": run.run,
        "Name": run.name,
        "Job": str(run.jobs[-1]) if run.jobs else "",
        "State": run.state,
        "Step": f"{step}/{run.total_steps}" if step and run.total_steps else step,
        "Loss": f"{run.loss:.4g}" if isinstance(run.loss, float) else run.loss or "",
        "Step time": _step_time(run.step_seconds) if run.step_seconds else "",
        "ETA": "" if run.eta_seconds is None else duration(run.eta_seconds),
        "Saved": f"{saved.step}{age}" if saved else "",
        "Nodes": str(run.nodes or ""),
        "Restarts": str(run.restarts),
    }


def _step_time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{amount(seconds * 1000)} ms"


def _rate(rate: FailureRate) -> str:
    if not rate.failures:
        return "No failures."
    count = f"{rate.failures:,} {'failure' if rate.failures == 1 else 'failures'}"
    if rate.gpu_hours_between is None:
        return f"{count}, at an unknown rate."
    return (
        f"{count}: one in {amount(rate.gpu_hours_between)} GPU-hours, "
        f"where the config assumes one in {rate.configured:,}."
    )


def _cost(cost: Cost) -> list[str]:
    def with_money(gpu_hours: float, money: float | None) -> str:
        price = "" if money is None else f" ({money:,.2f} {cost.currency})"
        return f"{amount(gpu_hours)} GPU-hours{price}"

    hint = " Give --price for the money." if cost.price is None else ""
    spent = f"Interruptions cost {with_money(cost.gpu_hours, cost.money)}.{hint}"
    saved = (
        f"Assuming that each failure would have waited {duration(cost.assumed_manual_recovery)} "
        f"for a person, Resurge saved "
        f"{with_money(cost.assumed_saved_gpu_hours, cost.assumed_saved_money)}."
    )
    return [spent, saved] if cost.assumed_saved_gpu_hours else [spent]


def _objectives(report: Report) -> Table:
    def share(name: str, goal: Objective) -> list[str]:
        value = UNKNOWN if goal.value is None else f"{goal.value:.1%}"
        return [name, value, f"over {goal.target:.0%}", f"under {goal.alert:.0%}", goal.state]

    goals, last = report.objectives, report.objectives.recovery_p95
    limits = [f"under {duration(last.target)}", f"over {duration(last.alert)}"]
    rows = [
        share("MFU", goals.mfu),
        share("Runs finished without a person", goals.unattended),
        ["Time to recover, P95", duration(last.value), *limits, last.state],
    ]
    return Table("Objectives", ["Objective", "Value", "Target", "Alert", "State"], rows)


def _gpu_hours(report: Report) -> Table:
    total = sum(report.gpu_hours.values())
    rows = [
        [CATEGORY_NAMES[category], amount(hours), f"{hours / total:.2%}"]
        for category, hours in report.gpu_hours.items()
        if hours
    ]
    return Table("Where GPU time went", ["Use", "GPU-hours", "Share"], rows, "None was recorded.")


def _recoveries(report: Report) -> Table:
    rows = [
        [
            *(r.kind, f"{r.count:,}", f"{r.measured:,}"),
            *map(duration, (r.p50, r.p95, r.p99, r.detection, r.queue, r.restart, r.lost_work)),
        ]
        for r in report.recoveries
    ]
    columns = ["Kind", "Count", "Measured", "P50", "P95", "P99", *_PARTS]
    return Table("Time to recover, and the mean of each part", columns, rows, "No interruptions.")


def _runs(report: Report) -> Table:
    rows = [
        [
            *(run.run, run.user or UNKNOWN, run.state, str(len(run.interruptions))),
            *(amount(run.gpu_hours), amount(run.wasted_gpu_hours), run.name),
        ]
        for run in report.runs
    ]
    title = "Runs" if len(rows) == report.run_count else f"The {len(rows)} runs that wasted most"
    columns = ["Run", "User", "State", "Interruptions", "GPU-hours", "Wasted", "Name"]
    return Table(title, columns, rows, "None has reported. Start one with `resurge sbatch`.")


def _interruptions(report: Report) -> Table:
    found = [(i, run.run) for run in report.runs for i in run.interruptions]
    found.sort(key=lambda pair: pair[0].time)
    is_one_run = report.run_count == 1
    shown = found if is_one_run else found[-_MAX_INTERRUPTIONS:]
    rows = []
    for i, run in shown:
        took = duration(i.seconds) if i.recovered else "not recovered"
        parts = map(duration, (i.detection, i.queue, i.restart, i.lost_work))
        cells = [took, *parts] if is_one_run else [run, took]
        reason = f"{i.reason}; resumed by hand" if i.by_hand else i.reason
        rows.append([local_time(i.time), *cells, reason])
    columns = ["Time", "Took", *_PARTS] if is_one_run else ["Time", "Run", "Took"]
    title = "Interruptions" if shown == found else f"Their last {len(shown)} interruptions"
    return Table(title, [*columns, "Reason"], rows)


def _nodes(report: Report) -> Table:
    rows = [
        [
            *(node.node, str(node.failures), str(node.drains or "-"), str(node.outages or "-")),
            *(duration(node.hours_out * 3600) if node.drains or node.outages else "-", node.reason),
        ]
        for node in report.worst_nodes
    ]
    columns = ["Node", "Failures", "Drains", "Outages", "Out for", "Latest reason"]
    return Table("Worst nodes", columns, rows)


def _outages(report: Report) -> Table:
    rows = [
        [local_time(outage.time), f"{_shorten(outage.nodes)} {outage.reason}"]
        for outage in report.outages
    ]
    return Table("Latest outages, and drains by others", ["Time", "Nodes and reason"], rows)


def _shorten(hosts: str) -> str:
    return hosts if len(hosts) <= _MAX_HOST_LIST else f"{len(expand(hosts)):,} nodes"


def _drift(report: Report) -> Table:
    rows = [
        [
            *(d.run, f"{d.step_seconds_before:.3g} s", f"{d.step_seconds_now:.3g} s"),
            *(f"{d.step_seconds_now / d.step_seconds_before - 1:+.1%}", d.name),
        ]
        for d in report.drift
    ]
    columns = ["Run", "At first", "Now", "Change", "Name"]
    return Table("Steps that have grown slower", columns, rows)
