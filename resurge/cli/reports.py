"""Defines `resurge status`, `logs`, `why`, `report` and `plan`, on top of requeue.reports."""

import gc
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import click
import msgspec
from rich import filesize

from ckpt.runs.record import NO_JOB
from requeue.ledger.ledger import Ledger, ledger_path
from requeue.reports import format
from requeue.reports import nodes as nodes_report
from requeue.reports import status as status_report
from requeue.reports import why as why_report
from requeue.reports.format import local_time
from requeue.reports.logs import RunLogs
from requeue.reports.plan import SPARES_CONFIDENCE, Estimate, Plan, PlanInputs, Unknown, make_plan
from requeue.reports.report import Report, make_report
from requeue.reports.summary import RunSummary
from resurge.cli.main import config_option, json_option, parse_with
from resurge.cli.output import print_json, print_table
from resurge.site.files import shipped_path
from slurm_hooks.core.config import load_config
from slurm_hooks.core.config_parser import Price, parse_value
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Event, Kind, one_line
from slurm_hooks.core.hostlist import format_host_list
from slurm_hooks.core.units import parse_count, parse_duration, parse_speed
from slurm_hooks.slurm.client import Slurm

_HOUR = 3600
_WATCH_SECONDS = 2
_MAX_PERIOD = 20 * 365 * 86400
# Past this loss, failures often strike during a save or a recovery, which `plan` leaves out.
_ROUGH_PERCENT = 25


@click.command()
@click.option("--watch", "-w", is_flag=True, help="Refresh every two seconds, until Ctrl-C.")
@json_option
@config_option
def status(watch: bool, as_json: bool) -> None:
    """Show how your runs are doing, and the drained nodes.

    It covers your jobs in Slurm, and every run that was started in this directory.
    """
    config = load_config()
    slurm, ledger = Slurm(config.slurm), Ledger.if_readable(ledger_path(config.controller))
    reader = status_report.StatusReader(slurm, ledger)
    if not watch:
        report = reader.read()
        print_json(report) if as_json else _print_status(report, has_slurm=reader.has_slurm)
        return
    with suppress(KeyboardInterrupt):
        while True:
            report = reader.read()
            if as_json:
                click.echo(msgspec.json.encode(report))
            else:
                click.clear()
                _print_status(report, has_slurm=reader.has_slurm)
            time.sleep(_WATCH_SECONDS)


def _print_status(report: status_report.Status, *, has_slurm: bool) -> None:
    if report.runs:
        _print_runs(report.runs)
    else:
        click.echo(f"No runs. Start one with `resurge {'sbatch' if has_slurm else 'run'}`.")
    if has_slurm:
        _print_nodes(report)


def _print_runs(runs: list[RunSummary]) -> None:
    now = time.time()
    table = format.status_table(runs, now)
    print_table([column.upper() for column in table.columns], table.rows, has_prose=False)
    if notes := [f"{run.run}: {note}" for run in runs if (note := format.status_note(run, now))]:
        click.echo("\n".join(["", *map(one_line, notes)]))


def _print_nodes(report: status_report.Status) -> None:
    click.echo()
    if report.drained:
        rows = [(node.node, local_time(node.since), node.reason) for node in report.drained]
        print_table(["DRAINED NODE", "SINCE", "REASON"], rows)
    else:
        click.echo("No node is drained by Resurge.")
    if report.on_probation:
        click.echo(f"On probation: {', '.join(report.on_probation)}")
    if report.in_outage:
        click.echo(f"Down, or drained by others: {format_host_list(report.in_outage)}")
    if report.paused:
        click.echo("Resurge is paused; `resurge unpause` ends that.")


@click.command()
@click.argument("name", metavar="RUN")
@click.option("--follow", "-f", is_flag=True, help="Print new output too, until the run is over.")
@click.option(
    "--lines", "-n", type=click.IntRange(0), metavar="N", help="Begin with the last N lines."
)
@json_option
@config_option
def logs(name: str, follow: bool, lines: int | None, as_json: bool) -> None:
    """Print a run's output, from all of its jobs.

    RUN is the id of a run, or of any of its jobs. With --json, it lists the files instead.
    """
    if as_json and (follow or lines is not None):
        raise ResurgeError("--json only lists the files; leave out --follow and --lines")
    slurm = Slurm(load_config().slurm)
    _, record = status_report.find_run(slurm, None, name)
    assert record  # without a ledger, only a record has events
    run_logs = RunLogs(slurm, record)
    if as_json:
        paths = (
            (job, os.fsencode(path).decode(errors="replace")) for job, path in run_logs.files()
        )
        print_json({"run": record.id, "files": [{"job": job, "path": path} for job, path in paths]})
        return
    current = None
    with suppress(KeyboardInterrupt):
        for path, chunk in run_logs.read(follow=follow, lines=lines):
            if path != current:
                click.secho(f"==> {one_line(str(current := path))} <==", err=True, bold=True)
            click.echo(chunk, nl=False)


@click.command()
@click.argument("name", metavar="JOB|HOSTLIST")
@json_option
@config_option
def why(name: str, as_json: bool) -> None:
    """Show what happened to a run or a node, and why.

    JOB is the id of a run, or of any of its jobs. HOSTLIST is a node's name in Slurm, or up to 100
    such as gpu[01-16].
    """
    config = load_config()
    slurm, ledger = Slurm(config.slurm), Ledger.if_readable(ledger_path(config.controller))
    trails: list[why_report.EventTrail] = (
        [why_report.run_trail(slurm, ledger, config, name)]
        if why_report.is_run(name)
        else [*why_report.node_trails(slurm, ledger, config.node, name)]
    )
    for trail in (trail for trail in trails if trail.runbook):
        trail.runbook = str(shipped_path(f"docs/runbooks/{trail.runbook}.md"))
    if as_json:
        reports = [nodes_report.as_json(trail) for trail in trails]
        is_list = len(trails) > 1 or "[" in name
        print_json({"nodes": reports} if is_list else reports[0])
        return
    for index, trail in enumerate(_fold(trails)):
        if index:
            click.echo()
        _print_trail(trail)


def _fold(trails: list[why_report.EventTrail]) -> Iterator[why_report.EventTrail]:
    """Yield one trail for all nodes of which the same is to be said."""
    groups = defaultdict(list)
    for trail in trails:
        events = [(event.time, event.reason) for event in trail.events]
        fields = msgspec.structs.asdict(trail) | {"subject": "", "node": "", "events": events}
        groups[msgspec.json.encode(fields)].append(trail)
    for first, *others in groups.values():
        if others:
            hosts = format_host_list(trail.subject.split()[1] for trail in (first, *others))
            first.subject = f"nodes {hosts}"
            first.events = [msgspec.structs.replace(event, node=hosts) for event in first.events]
        yield first


def _print_trail(trail: why_report.EventTrail) -> None:
    click.echo(one_line(f"{trail.subject}: {trail.state} ({trail.reason})"))
    if isinstance(trail, why_report.NodeTrail):
        _print_health(trail)
    if trail.events:
        click.echo()
        rows = []
        for event in _without_repeated_progress(trail.events):
            rows.append((local_time(event.time), _who(event), event.kind.value, event.reason))
        print_table(["TIME", "WHO", "EVENT", "REASON"], rows)
    if trail.runbook:
        click.echo(f"\nRunbook: {trail.runbook}")


def _print_health(trail: why_report.NodeTrail) -> None:
    """Print what the first line and the events do not say."""
    is_said = len(trail.findings) == 1 and trail.findings[0].reading in trail.reason
    lines = [] if is_said else [nodes_report.describe_finding(found) for found in trail.findings]
    if not any(event.kind is Kind.OBSERVED for event in trail.events):
        lines += map(nodes_report.describe_observation, trail.observed)
    for line in lines:
        click.echo(f"    {one_line(line)}")
    if trail.lemon and trail.lemon.evidence:
        click.echo(f"\nIt has a {trail.lemon.reason}:")
        rows = (
            (
                *(local_time(each["time"]), each["job"], each["user"], each["cause"].value),
                *(each["nodes"], "yes" if each["was_named"] else "no", f"{each['weight']:.2f}"),
            )
            for each in trail.lemon.evidence
        )
        print_table(["TIME", "JOB", "USER", "CAUSE", "NODES", "NAMED", "WEIGHT"], rows)


def _who(event: Event) -> str:
    if not event.node and event.attempt and event.attempt.job == NO_JOB:
        return f"attempt {event.attempt.restarts + 1}"
    return event.node or f"job {event.attempt}".removesuffix(".0")


def _without_repeated_progress(events: list[Event]) -> Iterator[Event]:
    """Keep only the last save and the last step time of each stretch without other events."""
    for is_progress, stretch in groupby(events, lambda e: e.kind in (Kind.SAVED, Kind.PACE)):
        if is_progress:
            yield from sorted({e.kind: e for e in stretch}.values(), key=lambda e: e.time)
        else:
            yield from stretch


@click.command()
@click.argument("job", required=False)
@click.option("--user", metavar="NAME", help="Cover only this user's runs.")
@click.option(
    "--since",
    metavar="DURATION",
    callback=parse_with(parse_duration),
    help="How far back to look. Default: 7d.",
)
@click.option(
    "--price",
    metavar="PRICE",
    callback=parse_with(lambda text: parse_value(Price, text, "a GPU-hour's price")),
    help="A GPU-hour's price. Default: report.price_per_gpu_hour.",
)
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the report to FILE, as a web page.",
)
@json_option
@config_option
def report(
    job: str | None,
    user: str | None,
    since: float | None,
    price: float | None,
    html: Path | None,
    as_json: bool,
) -> None:
    """Show what failures have cost one run, a user or the cluster.

    JOB is the id of a run, or of any of its jobs. Without it, the report covers your own runs, or
    for root on the controller's host the whole cluster.
    """
    if job and (user or since):
        raise ResurgeError("a run's report covers that whole run; leave out --user and --since")
    gc.disable()  # a year's events make millions of objects, and no garbage
    config = load_config()
    if price is not None:
        section = msgspec.structs.replace(config.report, price_per_gpu_hour=price)
        config = msgspec.structs.replace(config, report=section)
    slurm, ledger = Slurm(config.slurm), Ledger.if_readable(ledger_path(config.controller))
    seconds = min(since or 7 * 86400, _MAX_PERIOD)
    subject, period = (
        status_report.period_of_run(slurm, ledger, job)
        if job
        else status_report.period_of_all(slurm, ledger, user, seconds)
    )
    result = make_report(subject, period, config)
    if html:
        from requeue.reports import page  # which loads jinja2

        try:
            html.write_text(page.render(result), encoding="utf-8")
        except OSError as error:
            problem = f"cannot write {html}: {error.strerror}"
            raise ResurgeError(f"{problem}; name another file") from None
        click.echo(f"Wrote {html}", err=True)
    if as_json:
        print_json(result)
    elif not html:
        _print_report(result)


def _print_report(report: Report) -> None:
    click.echo(one_line(f"Resurge: {report.subject}"))
    click.echo("\n".join([format.heading(report), "", *format.summary(report)]))
    for table in format.tables(report).values():
        if table.rows or table.if_empty:
            click.secho(f"\n{table.title}", bold=True)
        if table.rows:
            print_table([column.upper() for column in table.columns], table.rows)
        elif table.if_empty:
            click.echo(table.if_empty)


def _parse_int(text: str) -> float:
    if (count := round(parse_count(text), 6)) % 1:
        raise ValueError(f"{text!r} is not a whole number")
    return count


_seconds, _minutes, _hours = (partial(parse_duration, bare_unit=unit) for unit in "smh")
_speed = partial(parse_speed, bare_unit="GB/s")


def _plan_option(
    *names: str,
    parse: Callable[[str], float],
    within: tuple[str, str],
    example: str,
    **settings: Any,
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Make an option of `plan`. Its value must lie `within` a range, and is Unknown if absent."""
    flag = names[0]
    low, high = within

    def callback(_context: click.Context, _option: click.Parameter, text: str | None) -> Estimate:
        if text is None:
            return Unknown(flag)
        with suppress(ValueError):
            if parse(low) <= (value := parse(text)) <= parse(high):
                return value
        raise ResurgeError(
            f"{flag} cannot be {text[:40]!r}; give from {low} to {high}, such as {example}"
        )

    if default := settings.get("default"):
        settings["help"] += f" Default: {default}."
    return click.option(*names, callback=callback, metavar=example, **settings)


@click.command()
@_plan_option("--gpus", parse=_parse_int, within=("1", "10M"), example="4,096", help="GPU count.")
@_plan_option(
    "--hours", "duration", parse=_hours, within=("1m", "3650d"), example="72",
    help="How long the run lasts. A bare number is hours; 30d works too.",
)  # fmt: skip
@_plan_option(
    "--gpu-mtbf", parse=_hours, within=("1h", "1e9h"), example="150,000",
    help="One GPU's mean time between failures. A bare number is hours. "
    "Default: checkpoint.gpu_hours_between_failures.",
)  # fmt: skip
@_plan_option(
    "--params", parse=_parse_int, within=("10k", "1000T"), example="70B",
    help="The number of parameters in the model.",
)  # fmt: skip
@_plan_option(
    "--bytes-per-param", parse=parse_count, within=("0.1", "100"), example="14", default="10",
    help="The checkpoint's bytes for each parameter. BF16 weights with FP32 Adam take 10, "
    "and FP32 master weights 4 more.",
)  # fmt: skip
@_plan_option(
    "--storage-speed", parse=_speed, within=("1MB/s", "1000TB/s"), example="5GB/s",
    help="How fast all ranks together write. A bare number is GB/s; Gb/s is bits.",
)  # fmt: skip
@_plan_option(
    "--save-time", parse=_seconds, within=("1ms", "1d"), example="2m",
    help="How long a save stalls training. A bare number is seconds. "
    "Default: the checkpoint's size over the storage's speed.",
)  # fmt: skip
@_plan_option(
    "--price", parse=parse_count, within=("0.001", "1M"), example="2.50",
    help="A GPU-hour's price, in report.currency. Default: report.price_per_gpu_hour.",
)  # fmt: skip
@_plan_option(
    "--manual-recovery", parse=_minutes, within=("1s", "30d"), example="45m",
    help="The time from a failure until a person has restarted the run. A bare number is minutes. "
    "Default: report.manual_recovery.",
)  # fmt: skip
@_plan_option(
    "--automatic-recovery", parse=_minutes, within=("1s", "30d"), example="90s", default="5m",
    help="The time from a failure until Resurge has restarted the run. A bare number is minutes.",
)  # fmt: skip
@_plan_option(
    "--repair-time", parse=_hours, within=("1m", "365d"), example="3d", default="24h",
    help="How long a failed node is out of service. A bare number is hours.",
)  # fmt: skip
@json_option
@config_option
def plan(as_json: bool, **flags: Any) -> None:
    """Estimate a run's failures, save interval, spares and cost.

    Give what you know. A result that needs more is shown as unknown, with the flags that it needs.
    """
    config = load_config()
    defaults = {
        "gpu_mtbf": config.checkpoint.gpu_hours_between_failures * _HOUR,
        "manual_recovery": float(config.report.manual_recovery),
        "price": config.report.price_per_gpu_hour,
    }
    flags |= {k: value for k, value in defaults.items() if value and isinstance(flags[k], Unknown)}
    inputs = PlanInputs(**flags)
    currency = one_line(config.report.currency)
    result = make_plan(inputs)
    assumptions = list(_assumptions(inputs, result, currency))
    if as_json:
        values = msgspec.structs.asdict(result)
        needs = {name: f.flags for name, f in values.items() if isinstance(f, Unknown)}
        notes = {"currency": currency, "needs": needs, "assumptions": assumptions}
        print_json(values | dict.fromkeys(needs) | notes)
        return
    print_table(["FIGURE", "VALUE"], _plan_rows(result, currency))
    click.echo("\nAssumptions:")
    for assumption in assumptions:
        click.echo(f"- {assumption}")


def _plan_rows(result: Plan, currency: str) -> Iterator[tuple[str, str]]:
    def percent(value: float) -> str:
        return f"{_format_number(value)}% of the time"

    def money(value: float) -> str:
        return f"{_format_number(value)} {currency}"

    rows: list[tuple[str, Estimate, Callable[[float], str]]] = [
        ("A failure every", result.hours_between_failures, lambda h: _format_time(h * _HOUR)),
        ("Expected failures", result.expected_failures, _format_number),
        ("Spare nodes", result.spare_nodes, _format_number),
        ("Checkpoint size", result.checkpoint_bytes, _format_size),
        ("A save takes", result.save_seconds, _format_time),
        ("Best interval", result.interval_seconds, _format_time),
        ("Overhead: saves and lost work", result.overhead_percent, percent),
        ("Lost to recovery by hand", result.manual_loss_percent, percent),
        ("Lost to recovery by Resurge", result.automatic_loss_percent, percent),
        ("GPU-hours at stake", result.gpu_hours_at_stake, _format_number),
        ("Money at stake", result.money_at_stake, money),
        ("Cost of the run", result.run_cost, money),
    ]
    for name, value, show in rows:
        if isinstance(value, Unknown):
            yield name, f"unknown; give {', '.join(value.flags)}"
        else:
            yield name, show(value)


def _assumptions(inputs: PlanInputs, result: Plan, currency: str) -> Iterator[str]:
    yield (
        f"A GPU fails every {_format_time(inputs.gpu_mtbf)}, at random, and stops the whole run "
        "(--gpu-mtbf)."
    )
    yield (
        f"Each failure takes one node out for {_format_time(inputs.repair_time)} (--repair-time). "
        f"The spares suffice {SPARES_CONFIDENCE:.0%} of the time."
    )
    if not isinstance(inputs.params, Unknown):
        yield f"A parameter takes {inputs.bytes_per_param:g} bytes (--bytes-per-param)."
    if not isinstance(result.save_seconds, Unknown):
        yield "Training waits for each save. A Checkpointer's background saves cost less."
    yield (
        f"Recovery takes {_format_time(inputs.manual_recovery)} by hand (--manual-recovery), and "
        f"{_format_time(inputs.automatic_recovery)} by Resurge (--automatic-recovery). "
        "What is at stake is the difference."
    )
    if not isinstance(inputs.price, Unknown):
        yield f"A GPU-hour costs {inputs.price:g} {currency} (--price)."
    losses = result.overhead_percent, result.manual_loss_percent, result.automatic_loss_percent
    if any(not isinstance(loss, Unknown) and loss > _ROUGH_PERCENT for loss in losses):
        yield (
            "No failure strikes during a save or a recovery. Here many would, so a loss over "
            f"{_ROUGH_PERCENT}% is only rough."
        )


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _format_size(size: float) -> str:
    return filesize.decimal(int(size)).replace(".0 ", " ")


def _format_time(seconds: float) -> str:
    if seconds < 300:
        return f"{_format_number(seconds)} s"
    if seconds < 2 * _HOUR:
        return f"{_format_number(seconds / 60)} min"
    return f"{_format_number(seconds / _HOUR)} h"
