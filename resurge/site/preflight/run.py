"""Judging what all nodes did together, against the run that is to come. Pure."""

from collections.abc import Iterator

from ckpt.preflight.messages import Trial
from ckpt.store.interval import Interval
from requeue.reports.wording import duration
from resurge.site.preflight.nodes import COULD_NOT_CHECK, FAULTY, HEALTHY, WARNING
from resurge.site.preflight.results import Outcome, Results, Wishes
from resurge.site.preflight.wording import amount, name_nodes
from slurm_hooks.core.config import Config
from slurm_hooks.core.findings import Finding

_NOTICE_SECONDS = 120  # that `resurge sbatch` asks Slurm for
_CHECKPOINTS_ON_DISK = 4  # three are kept, and one is being written
_MEND_THE_REST = "Mend the other findings, and run preflight again."


def judge_run(results: Results, wishes: Wishes, config: Config) -> Iterator[Finding]:
    yield _group(
        Trial.ALL_REDUCE, results.all_reduce, "right", "Run it again with NCCL_DEBUG_FILE set."
    )
    advice = f"Check the quota and the room in {results.folder}, or choose another file system."
    yield _group(Trial.CHECKPOINT, results.checkpoint, "written and restored", advice)

    speed, size = results.checkpoint.speed if results.checkpoint else 0, wishes.state_bytes
    save = size / speed if size and speed else None
    interval = wishes.every
    if save and not interval:
        gpus = sum(found.gpus or 1 for found in results.surroundings().values())
        between_failures = config.checkpoint.gpu_hours_between_failures * 3600 / gpus
        interval = max(Interval().seconds_until_due(save, between_failures), save)
    yield _storage_speed(save, interval, wishes)
    yield from _room(results, size)
    yield _watchdog(interval, wishes)


def _group(trial: Trial, outcome: Outcome | None, success: str, advice: str) -> Finding:
    if not outcome:
        what = "run", trial.value, "no node got that far"
        return Finding(COULD_NOT_CHECK, *what, advice=_MEND_THE_REST)
    subject = name_nodes(outcome.nodes)
    if outcome.error or outcome.wrong:
        reading = outcome.error or f"{outcome.wrong:,} wrong numbers"
        return Finding(FAULTY, subject, trial.value, reading, advice=advice)
    is_alone = trial is Trial.ALL_REDUCE and not outcome.nodes[1:]  # maybe with a single rank
    reading = success + f", at {amount(outcome.speed, 'B/s')}" * (not is_alone)
    return Finding(HEALTHY, subject, trial.value, reading)


def _storage_speed(save: float | None, interval: float | None, wishes: Wishes) -> Finding:
    check = "storage speed"
    if not wishes.state_bytes:
        advice = "Give --state-size. With Adam, a checkpoint takes 10 to 14 bytes a parameter."
        return Finding(COULD_NOT_CHECK, "run", check, "the state's size is unknown", advice=advice)
    if not (save and interval):
        return Finding(COULD_NOT_CHECK, "run", check, "nothing was saved", advice=_MEND_THE_REST)
    reading = f"a save of {amount(wishes.state_bytes, 'B')} takes {duration(save)}"
    if save > interval:
        advice = "Save less often, or choose a faster file system."
        return Finding(FAULTY, "run", check, reading, duration(interval), advice=advice)
    limit = duration(min(interval, _NOTICE_SECONDS))
    if save > _NOTICE_SECONDS:
        advice = f"For the last save before the time limit: #SBATCH --signal=USR1@{2 * save:.0f}"
        return Finding(WARNING, "run", check, reading, limit, advice=advice)
    return Finding(HEALTHY, "run", check, reading, limit)


def _room(results: Results, size: float | None) -> Iterator[Finding]:
    replies = results.replies(Trial.FOLDER).values()
    free = min((m.values["free"] for reply in replies for m in reply.measurements), default=None)
    if size and free is not None:
        wanted = size * _CHECKPOINTS_ON_DISK
        verdict = HEALTHY if free >= wanted else WARNING if free >= 2 * size else FAULTY
        advice = "Make room for keep= checkpoints and one more." * (verdict is not HEALTHY)
        reading = f"{amount(free, 'B')} free in {results.folder}"
        yield Finding(verdict, "run", "storage room", reading, amount(wanted, "B"), advice=advice)


def _watchdog(interval: float | None, wishes: Wishes) -> Finding:
    """A hang that is noticed late costs more than the work since the last checkpoint."""
    if not interval:
        reading, advice = "the checkpoint interval is unknown", "Give --every, or --state-size."
        return Finding(COULD_NOT_CHECK, "run", "watchdog", reading, advice=advice)
    limit = f"{'' if wishes.every else 'about '}{duration(interval)}, the interval"
    what = "run", "watchdog", duration(wishes.watchdog), limit
    if wishes.watchdog < interval:
        return Finding(HEALTHY, *what)
    advice = "Lower --hang-timeout of `resurge run`, or timeout= of init_process_group()."
    return Finding(FAULTY if wishes.every else WARNING, *what, advice=advice)
