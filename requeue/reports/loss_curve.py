"""Joins a run's loss history with the events that explain its shape. It does no I/O."""

from collections.abc import Iterable, Iterator, Sequence

import msgspec

from ckpt.runs.progress import LossPoint, split_undone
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
    kept, undone = split_undone(losses)
    points, *others = (
        [CurvePoint(p.first, p.last, p.mean if p.finite else None, p.peak) for p in line]
        for line in (kept, *undone)
    )
    marks = sorted(_find_marks(events), key=lambda mark: mark.time)
    return LossCurve(points, others, marks) if points else None


def _find_marks(events: Iterable[Event]) -> Iterator[Mark]:
    """Yield the marks. A restart or a rollback is at the step that the run went on from."""
    saved = resumed = 0
    ends: list[Event] = []  # of the workers that have been replaced since the last step
    result: Event | None = None
    has_started, spikes = False, set()
    for event in events:
        info, spike = event.payload(CheckpointInfo), event.payload(SpikeInfo)
        match event.kind:
            case Kind.SAVED:
                saved = resumed = info.step
            case Kind.RESTORED:
                resumed = info.step
                if info.by_hand:
                    yield Mark("rollback", saved := resumed, event.time, event.reason)
            case Kind.RESTARTED:
                ends.append(event)
            case Kind.INTERRUPTED | Kind.FAILED:
                result = event
            case Kind.STARTED:
                ends += [result or event] if has_started else []
                result, has_started = None, True
            case Kind.TROUBLE if spike.spike_step is not None and event.cause is Cause.LOSS_SPIKE:
                if spike.skipped:
                    yield Mark("skip", spike.spike_step, event.time, event.reason)
                elif spike.spike_step not in spikes:  # a replay meets it again
                    spikes.add(spike.spike_step)
                    yield Mark("spike", spike.spike_step, event.time, event.reason)
            case Kind.TRAINING if info.step:
                resumed = info.step - 1
                yield from (_restart_mark(end, resumed) for end in ends)
                if 0 < resumed < saved and all(end.cause is not Cause.LOSS_SPIKE for end in ends):
                    reason = f"went back to step {resumed}, after step {saved} had been saved"
                    yield Mark("rollback", resumed, event.time, reason)
                ends, saved = [], min(saved, resumed)
    yield from (_restart_mark(end, resumed) for end in ends)


def _restart_mark(end: Event, step: int) -> Mark:
    kind = "rollback" if end.cause is Cause.LOSS_SPIKE else "restart"
    return Mark(kind, step, end.time, end.reason)
