"""Joins a run's loss history with the events that explain its shape. It does no I/O."""

from collections.abc import Iterable, Iterator, Sequence

import msgspec

from ckpt.runs.progress import LossPoint, split_branches
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import Event, Kind
from slurm_hooks.core.payloads import CheckpointInfo, SpikeInfo


class CurvePoint(msgspec.Struct):
    """Holds the mean and the highest loss of some steps. None means not finite."""

    first: int
    last: int
    mean: float | None
    peak: float | None


class Mark(msgspec.Struct):
    """Describes something that happened to a run at one step."""

    kind: str  # restart, rollback, spike or skip
    step: int
    time: float
    reason: str


class LossCurve(msgspec.Struct):
    """Holds the losses that led to the run's state, and those of steps that it has undone."""

    points: list[CurvePoint]
    undone: list[list[CurvePoint]]
    marks: list[Mark]


def make_curve(losses: Sequence[LossPoint], events: Iterable[Event]) -> LossCurve | None:
    """Return a run's curve, or None if it has reported no loss."""
    kept: list[CurvePoint] = []
    undone = []
    for branch in split_branches(losses):
        if lost := [point for point in kept if point.last >= branch[0].first]:
            undone.append(lost)
            del kept[-len(lost) :]
        kept += [CurvePoint(p.first, p.last, p.mean if p.finite else None, p.peak) for p in branch]
    return LossCurve(kept, undone, list(find_marks(events))) if kept else None


def find_marks(events: Iterable[Event]) -> Iterator[Mark]:
    """Yield the marks in order of time. A restart or a rollback is at the step it resumed from."""
    saved = 0
    has_trained = False
    end: Event | None = None  # of the last workers, until the next ones have taken a step
    for event in events:
        step, spike = event.payload(CheckpointInfo).step, event.payload(SpikeInfo)
        match event.kind:
            case Kind.SAVED:
                saved = step
            case Kind.RESTARTED | Kind.INTERRUPTED | Kind.FAILED:
                end = end if end and end.kind is not Kind.STARTED else event
            case Kind.STARTED if has_trained:
                end = end or event
            case Kind.TROUBLE if spike.spike_step is not None and event.cause is Cause.LOSS_SPIKE:
                kind = "skip" if spike.skipped else "spike"
                yield Mark(kind, spike.spike_step, event.time, event.reason)
            case Kind.TRAINING:
                resumed, has_trained = step - 1, True
                if end and end.cause is Cause.LOSS_SPIKE:
                    yield Mark("rollback", resumed, end.time, end.reason)
                elif 0 < resumed < saved:
                    reason = f"went back to step {resumed}, after step {saved} had been saved"
                    yield Mark("rollback", resumed, event.time, reason)
                elif end:
                    yield Mark("restart", resumed, end.time, end.reason)
                end, saved = None, min(saved, resumed)
