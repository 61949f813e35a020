"""Computes `resurge plan`: what failures will cost a run that has yet to start."""

import math
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from ckpt.storage.save_interval import best_interval

SPARES_CONFIDENCE = 0.99
_HOUR = 3600


class Unknown:
    """Stands for a value that cannot be worked out until these flags are given."""

    def __init__(self, *flags: str) -> None:
        self.flags = list(dict.fromkeys(flags))


Estimate = float | Unknown


class PlanInputs(NamedTuple):
    """Holds what the user has said about the run. Times are in seconds."""

    gpus: Estimate
    duration: Estimate
    gpu_mtbf: float
    params: Estimate
    bytes_per_param: float
    storage_speed: Estimate
    save_time: Estimate
    price: Estimate
    manual_recovery: float
    automatic_recovery: float
    repair_time: float


class Plan(msgspec.Struct):
    """Holds the estimates. It is the command's `--json` output."""

    hours_between_failures: Estimate
    expected_failures: Estimate
    spare_nodes: Estimate
    checkpoint_bytes: Estimate
    save_seconds: Estimate
    interval_seconds: Estimate
    overhead_percent: Estimate
    manual_loss_percent: Estimate
    automatic_loss_percent: Estimate
    gpu_hours_at_stake: Estimate
    run_cost: Estimate
    money_at_stake: Estimate


def make_plan(given: PlanInputs) -> Plan:
    """Estimate all that the inputs allow."""
    mtbf = _derive(lambda gpus: given.gpu_mtbf / gpus, given.gpus)
    size = _derive(lambda params: round(params * given.bytes_per_param), given.params)
    save = given.save_time
    if isinstance(save, Unknown):
        save = _derive(lambda size, speed: size / speed, size, given.storage_speed)
    if isinstance(save, Unknown) and len(save.flags) > 1:
        save = given.save_time  # one flag is less to ask for than two
    interval = _derive(best_interval, save, mtbf)
    manual = _derive(_percent, given.manual_recovery, mtbf)
    automatic = _derive(_percent, given.automatic_recovery, mtbf)
    gpu_hours = _derive(lambda gpus, seconds: gpus * seconds / _HOUR, given.gpus, given.duration)
    at_stake = _derive(lambda total, m, a: total * (m - a) / 100, gpu_hours, manual, automatic)
    return Plan(
        hours_between_failures=_derive(lambda mtbf: mtbf / _HOUR, mtbf),
        expected_failures=_derive(lambda mtbf, seconds: seconds / mtbf, mtbf, given.duration),
        spare_nodes=_derive(lambda mtbf: poisson_bound(given.repair_time / mtbf), mtbf),
        checkpoint_bytes=size,
        save_seconds=save,
        interval_seconds=interval,
        overhead_percent=_derive(_overhead_percent, save, interval, mtbf),
        manual_loss_percent=manual,
        automatic_loss_percent=automatic,
        gpu_hours_at_stake=at_stake,
        run_cost=_derive(lambda hours, price: hours * price, gpu_hours, given.price),
        money_at_stake=_derive(lambda hours, price: hours * price, at_stake, given.price),
    )


def poisson_bound(mean: float) -> int:
    """Return the least count that a Poisson variable stays within, with SPARES_CONFIDENCE."""
    count = max(0, int(mean - 6 * math.sqrt(mean)))  # lower counts are too unlikely to matter
    chance = math.exp(count * math.log(mean) - mean - math.lgamma(count + 1))
    total = chance
    while total < SPARES_CONFIDENCE:
        count += 1
        chance *= mean / count
        total += chance
    return count


def _derive(formula: Callable[..., float], *estimates: Estimate) -> Estimate:
    missing = [
        flag for estimate in estimates if isinstance(estimate, Unknown) for flag in estimate.flags
    ]
    return Unknown(*missing) if missing else formula(*estimates)


def _overhead_percent(save: float, interval: float, mtbf: float) -> float:
    """Add up the saves themselves, and the half of an interval that each failure undoes."""
    return min(_percent(save, interval) + _percent(interval / 2, mtbf), 100)


def _percent(part: float, whole: float) -> float:
    return min(100 * part / whole, 100)
