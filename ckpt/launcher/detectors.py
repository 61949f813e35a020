"""The chair's eye on running workers: whether they hang, and whether one is slow."""

from collections import deque
from collections.abc import Iterable, Sequence

from ckpt.diagnosis import hangs, stragglers
from ckpt.diagnosis.hangs import TrainingStage
from ckpt.diagnosis.stragglers import StepTiming, Straggler
from ckpt.ipc import WorkerPhase
from ckpt.launcher.options import Options
from ckpt.launcher.protocol import WorkerState, progress
from slurm_hooks.core.events import one_line
from slurm_hooks.core.log import log
from slurm_hooks.core.payloads import (
    Payload,
    StepTime,
)

# The first step compiles, and the next ones show how long a step takes.
_STEPS_OF_START_UP = 3
_SHOWN_STACKS, _SHOWN_FRAMES = 8, 12
_FIRST_REPORT_SECONDS, _REPORT_SECONDS = 60, 600
_LEAST_STEPS_TO_REPORT = 10


class HangDetector:
    """What it learns about the steps holds for the whole job."""

    def __init__(self, options: Options) -> None:
        self.longest_step = 0.0
        self.has_seen_a_step = False
        self._options = options
        self.start(0)

    def start(self, hangs_here: int) -> None:
        self._quiet, self._hangs_here = 0.0, hangs_here
        self._excused = 0.0

    def excuse(self, workers: Sequence[WorkerState]) -> None:
        """The silence so far is no hang, and no step to learn from either."""
        self._excused = min((w.idle_seconds for w in workers if w.exit_code is None), default=0)

    def poll(self, workers: Sequence[WorkerState]) -> str | None:
        """Return in what way they hang, if they do."""
        least = self._options.hang_timeout
        self.has_seen_a_step |= any(worker.steps for worker in workers)
        running = [worker for worker in workers if worker.exit_code is None]
        stopped = max((worker.stopped_seconds for worker in running), default=0)
        if least and stopped > min(least, self._options.peer_timeout):
            return f"no progress for {stopped:.0f} s"
        if (stage := self._stage(running)) is None:
            return None
        # While any rank gets on, the others may just be waiting for it.
        quiet = min(worker.idle_seconds for worker in running)
        if quiet < self._excused:
            self._quiet = self._excused = 0
        if quiet < self._quiet:  # only a silence that has ended was a step
            self.longest_step = max(self.longest_step, self._quiet)
        is_a_step = stage in (TrainingStage.START, TrainingStage.STEP) and all(
            w.steps for w in running
        )
        self._quiet = quiet if is_a_step else 0
        if not least or quiet - self._excused <= hangs.hang_timeout(
            stage, least, self.longest_step, self._hangs_here
        ):
            return None
        where = next((f"in phase {w.phase!r}" for w in running if w.phase), "outside any phase()")
        return f"no progress for {quiet:.0f} s after step {running[0].step}, {where}"

    def _stage(self, running: Sequence[WorkerState]) -> TrainingStage | None:
        activities = {worker.activity for worker in running}
        if not any(activity.is_open for activity in activities):
            # Before its Checkpointer, a script is known to have one only from an earlier start.
            is_starting = activities == {WorkerPhase.UNKNOWN} and self.has_seen_a_step
            return TrainingStage.START if is_starting and not running[0].steps else None
        if WorkerPhase.PHASE in activities:
            return TrainingStage.PHASE
        if min(worker.steps for worker in running) < _STEPS_OF_START_UP:
            return TrainingStage.START
        return TrainingStage.STEP if activities == {WorkerPhase.TRAINING} else TrainingStage.SAVE


def show_stacks(groups: Iterable[hangs.StackGroup]) -> None:
    for group in list(groups)[:_SHOWN_STACKS]:
        frames = "".join(f"\n    {one_line(f)}" for f in group.stack.splitlines()[:_SHOWN_FRAMES])
        log.warning("%s:%s", one_line(hangs.format_ranks(group.ranks)), frames)


class StragglerDetector:
    """For one start of the workers."""

    def __init__(self, peak_tflops: float | None) -> None:
        self._peak_tflops = peak_tflops
        self._windows: deque[dict[int, StepTiming]] = deque(
            maxlen=stragglers.WINDOWS_UNTIL_REPLACING
        )
        self._before: Sequence[WorkerState] = []
        self._reported = WorkerState(0, steps=1)

    def straggler(self, workers: Sequence[WorkerState]) -> Straggler | None:
        """At the end of each window."""
        if not all(worker.steps > _STEPS_OF_START_UP for worker in workers):
            self._before = []
            return None
        self._before = self._before or workers
        pairs = list(zip(self._before, workers, strict=True))
        if any(new.seconds - old.seconds < stragglers.WINDOW_SECONDS for old, new in pairs):
            return None
        self._before = workers
        self._windows.append({new.rank: _lap(old, new) for old, new in pairs})
        return stragglers.find_straggler(list(self._windows))

    def report(
        self, first: WorkerState, ranks: int, *, is_last: bool
    ) -> tuple[str, list[Payload]] | None:
        """A sentence and its payloads, when it is time for them."""
        old = self._reported
        pause = _REPORT_SECONDS if old.seconds else _FIRST_REPORT_SECONDS
        is_due = is_last or first.seconds - old.seconds >= pause
        if not is_due or first.steps - old.steps + 1 < _LEAST_STEPS_TO_REPORT:
            return None
        self._reported, seconds = first, _lap(old, first).seconds
        peak = self._peak_tflops or stragglers.peak_tflops(first.device)
        tflops = first.flops_per_step / seconds / ranks / 1e12
        speed = StepTime(
            seconds, tflops / peak if tflops and peak else None, first.save_cost or None
        )
        return stragglers.describe_step_time(seconds, tflops, peak), [progress(first), speed]


def _lap(old: WorkerState, new: WorkerState) -> StepTiming:
    steps = max(new.steps - old.steps, 1)
    seconds = max(new.seconds - old.seconds, 1e-9)
    return StepTiming(seconds / steps, (new.own_seconds - old.own_seconds) / steps)
