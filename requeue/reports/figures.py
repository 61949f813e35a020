"""What a report holds, which is also its JSON. Times are in seconds, and None is not measured."""

import msgspec

from requeue.reports.course import TimeCategory
from slurm_hooks.core.causes import Cause


class Objective(msgspec.Struct):
    value: float | None
    target: float
    alert: float
    state: str  # met, missed, alert or unknown
    samples: int


class Objectives(msgspec.Struct):
    mfu: Objective
    unattended: Objective
    recovery_p95: Objective


class Recoveries(msgspec.Struct):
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
    failures: int
    gpu_hours_between: float | None
    configured: int


class Cost(msgspec.Struct):
    price: float | None
    currency: str
    gpu_hours: float
    money: float | None
    assumed_manual_recovery: float
    assumed_saved_gpu_hours: float
    assumed_saved_money: float | None


class BadNode(msgspec.Struct):
    node: str
    drains: int = 0
    hours_out: float = 0
    failures: int = 0
    reason: str = ""


class Drift(msgspec.Struct):
    run: str
    name: str
    step_seconds_before: float
    step_seconds_now: float


class Stretch(msgspec.Struct):
    start: float
    end: float
    use: TimeCategory


class Interruption(msgspec.Struct):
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
    run: str
    name: str
    user: str
    jobs: list[int]
    state: str
    gpu_hours: float
    wasted_gpu_hours: float
    timeline: list[Stretch]
    interruptions: list[Interruption]


class Report(msgspec.Struct):
    subject: str
    since: float
    until: float
    objectives: Objectives
    recoveries: list[Recoveries]
    gpu_hours: dict[TimeCategory, float]
    failure_rate: FailureRate
    cost: Cost
    worst_nodes: list[BadNode]
    drift: list[Drift]
    run_count: int
    runs: list[RunReport]  # those that have wasted most
