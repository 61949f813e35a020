"""Detects hangs, stragglers and a start from scratch, from the workers' heartbeats and step times.

The leader's thread owns the detectors. ckpt/diagnosis/hangs.py finds the rank behind a hang.
"""

import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from ckpt.diagnosis import hangs
from ckpt.ipc import WorkerActivity
from ckpt.launcher.options import LaunchOptions
from ckpt.launcher.protocol import WorkerState
from ckpt.runs.record import History
from slurm_hooks.core.events import Kind
from slurm_hooks.core.log import log
from slurm_hooks.core.payloads import Payload, Progress, StepTime

# The first step compiles, and the next ones show how long a step takes.
_WARMUP_STEPS = 3
_LONGEST_STEP_FACTOR = 5
# A long stretch that the script has not marked looks like a hang each time, so the timeout grows.
_FACTOR_AFTER_A_HANG = 4

# A straggler's own work takes this many times the median, in so many windows in a row.
WARNING_RATIO, _WINDOWS_UNTIL_WARNING = 1.2, 3
REPLACE_RATIO, _WINDOWS_UNTIL_REPLACING = 2.0, 6
_WINDOW_SECONDS = 5
# Where ranks mostly wait for the network, their own work is too small a part to matter.
_MIN_SHARE_OF_A_STEP = 0.05

_FIRST_REPORT_SECONDS, _REPORT_SECONDS = 60, 600
_MIN_STEPS_TO_REPORT = 10
# Dense BF16 TFLOP/s, from the makers' data sheets. The first name that matches counts.
_PEAK_TFLOPS = {
    "H100 NVL": 835, "H100 PCIe": 756, "H100": 989, "H200 NVL": 835, "H200": 989, "GB200": 2500,
    "B200": 2250, "A100": 312, "L40S": 362, "MI300X": 1307, "MI325X": 1307,
}  # fmt: skip


class TimeoutFactor(IntEnum):
    """How many times --hang-timeout each part of training may go without a heartbeat."""

    STEP = 1
    SAVE = 10
    START = 30
    PHASE = 60


class Hang(NamedTuple):
    """What the workers have failed to do, and whether that calls for more than a warning."""

    symptom: str
    should_restart: bool


class HangDetector:
    """Detects that no rank makes progress, or that one stays stopped, as by SIGSTOP."""

    def __init__(self, options: LaunchOptions) -> None:
        self.longest_step = 0.0
        self.has_seen_a_step = False  # one that a Checkpointer, a callback or a Monitor reported
        self._is_timeout_given = options.is_hang_timeout_given
        self._hang_timeout, self._peer_timeout = options.hang_timeout, options.peer_timeout
        self.reset(0)

    def reset(self, earlier_hangs: int) -> None:
        """Begin a generation. `earlier_hangs` counts those since the last new checkpoint."""
        self._growth = float(_FACTOR_AFTER_A_HANG) ** min(earlier_hangs, 10)
        self._step_so_far = self._excused = 0.0
        self._has_warned = False  # of the current stretch without progress
        self._has_met_debugger = False

    def excuse(self, workers: Sequence[WorkerState]) -> None:
        """Count the idle time so far neither as a hang nor as a step to learn from."""
        self._excused = min((w.idle_seconds for w in workers if w.exit_code is None), default=0)

    def excuse_debugger(
        self, groups: Sequence[hangs.StackGroup], workers: Sequence[WorkerState]
    ) -> bool:
        """Excuse the workers if a rank is in a debugger, and return whether one is."""
        if ranks := next((g.ranks for g in groups if hangs.is_in_debugger(g.stack)), None):
            if not self._has_met_debugger:
                log.info("%s: in a debugger, so not treated as hung", hangs.format_ranks(ranks))
            self._has_met_debugger = True
            self.excuse(workers)
        return bool(ranks)

    def poll(self, workers: Sequence[WorkerState]) -> Hang | None:
        """Return the hang, if the workers hang, and learn how long steps take."""
        self.has_seen_a_step |= any(worker.steps and worker.activity for worker in workers)
        running = [worker for worker in workers if worker.exit_code is None]
        stopped = max((worker.stopped_seconds for worker in running), default=0)
        if self._hang_timeout and stopped > min(self._hang_timeout, self._peer_timeout):
            return Hang(f"no progress for {stopped:.0f} s", should_restart=True)
        if (factor := self._timeout_factor(running)) is None:
            return None
        # While any rank makes progress, the others may just be waiting for it.
        idle = min(worker.idle_seconds for worker in running)
        if idle < self._excused:
            self._step_so_far = self._excused = 0
        if idle < self._step_so_far:  # a heartbeat came, so the last idle time was a step
            self.longest_step = max(self.longest_step, self._step_so_far)
        is_step = factor in (TimeoutFactor.START, TimeoutFactor.STEP)
        self._step_so_far = idle if is_step and all(w.steps for w in running) else 0
        timeout = max(self._hang_timeout * factor, self.longest_step * _LONGEST_STEP_FACTOR)
        is_hung = self._hang_timeout > 0 and idle - self._excused > timeout * self._growth
        has_warned, self._has_warned = self._has_warned, is_hung
        if not is_hung:
            return None
        symptom = f"no progress for {idle:.0f} s after step {running[0].step}"
        if self.has_seen_a_step or any(worker.activity for worker in running):
            phases = (f"in phase {worker.phase!r}" for worker in running if worker.phase)
            return Hang(f"{symptom}, {next(phases, 'outside any phase()')}", should_restart=True)
        if has_warned and not self._is_timeout_given:
            return None
        return Hang(symptom, should_restart=self._is_timeout_given)

    def _timeout_factor(self, running: Sequence[WorkerState]) -> TimeoutFactor | None:
        """Return None where no heartbeats are expected."""
        activities = {worker.activity for worker in running}
        if any(activity.has_checkpointer for activity in activities):
            is_starting = min(worker.steps for worker in running) < _WARMUP_STEPS
        elif activities != {WorkerActivity.UNKNOWN}:
            return None
        elif running[0].is_observed:
            activities, is_starting = set(), not any(worker.steps for worker in running)
        else:  # before its Checkpointer, a script is known to have one only from an earlier start
            return TimeoutFactor.START if self.has_seen_a_step and not running[0].steps else None
        activities |= {worker.long_call for worker in running if worker.long_call}
        if WorkerActivity.PHASE in activities:
            return TimeoutFactor.PHASE
        if is_starting:
            return TimeoutFactor.START
        return TimeoutFactor.STEP if activities <= {WorkerActivity.TRAINING} else TimeoutFactor.SAVE


class StepTiming(NamedTuple):
    """One rank's mean step time in one window, and the part of it not spent waiting."""

    seconds: float
    own_seconds: float


class Straggler(NamedTuple):
    """A rank that holds the others up."""

    rank: int
    ratio: float  # to the median, in the window in which it was least slow
    should_replace: bool


class StragglerDetector:
    """Measures one generation's step times, to find stragglers and to report its throughput."""

    def __init__(self, peak_tflops: float | None) -> None:
        self._peak_tflops = peak_tflops
        self._windows: deque[dict[int, StepTiming]] = deque(maxlen=_WINDOWS_UNTIL_REPLACING)
        self._window_start: Sequence[WorkerState] = []
        self._reported = WorkerState(0, steps=1)

    def poll(self, workers: Sequence[WorkerState]) -> Straggler | None:
        """Return the worst straggler, if there is one, at the end of each window."""
        if not all(worker.steps > _WARMUP_STEPS for worker in workers):
            self._window_start = []
            return None
        self._window_start = self._window_start or workers
        pairs = list(zip(self._window_start, workers, strict=True))
        if any(new.seconds - old.seconds < _WINDOW_SECONDS for old, new in pairs):
            return None
        self._window_start = workers
        self._windows.append({new.rank: _timing_between(old, new) for old, new in pairs})
        return find_straggler(list(self._windows))

    def report(
        self, workers: Sequence[WorkerState], *, is_last: bool
    ) -> tuple[str, list[Payload]] | None:
        """Return the text and payloads of an event on the step time, when one is due."""
        old, new = self._reported, workers[0]
        interval = _REPORT_SECONDS if old.seconds else _FIRST_REPORT_SECONDS
        is_due = is_last or new.seconds - old.seconds >= interval
        if not is_due or new.steps - old.steps + 1 < _MIN_STEPS_TO_REPORT:
            return None
        self._reported = new
        seconds = _timing_between(old, new).seconds
        peak = self._peak_tflops or peak_tflops(new.device)
        tflops = new.flops_per_step / seconds / len(workers) / 1e12
        mfu = tflops / peak if tflops and peak else None
        payloads = [new.progress, StepTime(seconds, mfu, new.save_cost or None)]
        return describe_step_time(seconds, tflops, peak), payloads


def find_straggler(windows: Sequence[Mapping[int, StepTiming]]) -> Straggler | None:
    """Return the rank that was slowest throughout the last windows, if it was slow enough."""
    ratios = [_ratios_to_median(window) for window in windows[-_WINDOWS_UNTIL_REPLACING:]]
    limits = (_WINDOWS_UNTIL_REPLACING, REPLACE_RATIO), (_WINDOWS_UNTIL_WARNING, WARNING_RATIO)
    for count, limit in limits:
        if len(ratios) >= count:
            ratio, rank = max((min(r[rank] for r in ratios[-count:]), rank) for rank in ratios[-1])
            if ratio >= limit:
                return Straggler(rank, ratio, limit == REPLACE_RATIO)
    return None


def starting_over_warning(history: History, found_step: int) -> str | None:
    """Return a warning for workers whose optimizer is new, if the run had trained before them.

    `found_step` is that of the checkpoint which they were expected to load, or 0.
    """
    finished = history.last(Kind.FINISHED)  # what came before was an earlier stage
    events = history.events[history.events.index(finished) + 1 :] if finished else history.events
    reached = max((event.payload(Progress).reached or 0 for event in events), default=0)
    if max(reached, found_step) <= _WARMUP_STEPS + 1:
        return None
    past = f"step {found_step} is saved" if found_step else f"it had reached step {reached}"
    return (
        f"THE SCRIPT SEEMS TO BE STARTING OVER: {past}, but its optimizer has no state from "
        "before; have it load its newest checkpoint at every start, or it may overwrite that"
    )


def peak_tflops(device: str) -> float | None:
    """Return the peak throughput of the GPU with that name, if it is known."""
    return next((peak for name, peak in _PEAK_TFLOPS.items() if name in device), None)


def describe_step_time(seconds: float, tflops: float, peak: float | None) -> str:
    """Return the step time in words, with the throughput and MFU if they are known."""
    duration = f"{seconds * 1000:.4g} ms" if seconds < 1 else f"{seconds:.1f} s"
    if not tflops:
        return f"a step takes {duration}"
    mfu = f"MFU {tflops / peak:.1%}" if peak else "give --peak-tflops for the MFU"
    return f"a step takes {duration}, {tflops:.4g} TFLOP/s a rank, {mfu}"


def _timing_between(old: WorkerState, new: WorkerState) -> StepTiming:
    steps = max(new.steps - old.steps, 1)
    seconds = max(new.seconds - old.seconds, 1e-9)
    return StepTiming(seconds / steps, (new.own_seconds - old.own_seconds) / steps)


def _ratios_to_median(window: Mapping[int, StepTiming]) -> dict[int, float]:
    # The lower of two, or one rank of a pair could never be twice the median.
    median = max(statistics.median_low(timing.own_seconds for timing in window.values()), 1e-6)
    return {
        rank: own / median if own - median > seconds * _MIN_SHARE_OF_A_STEP else 1
        for rank, (seconds, own) in window.items()
    }
