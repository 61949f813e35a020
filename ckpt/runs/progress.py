"""Stores how far a run has got, and its loss history, in one file of bounded size."""

import math
import os
import socket
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain, groupby
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil

from ckpt.runs.record import RunRecord
from slurm_hooks.core.events import Attempt
from slurm_hooks.core.files import atomic_write, decode_versioned

MAX_POINTS = 800
HEARTBEAT_SECONDS = 30  # the longest time between two writes of a live leader
_FILE, _VERSION = "progress.json", 1


class LossPoint(NamedTuple):
    """Sums up the losses of consecutive steps."""

    first: int
    last: int
    finite: int  # how many of the losses were
    mean: float  # of those
    peak: float | None  # the highest loss, or None if any was not finite


class Writer(NamedTuple):
    """Identifies the process that writes a progress file."""

    host: str  # with its pid namespace, since a container may have its host's name
    pid: int

    @classmethod
    def own(cls) -> "Writer":
        """Return this process."""
        return cls(f"{socket.gethostname()} {Path('/proc/self/ns/pid').stat().st_ino}", os.getpid())


class RunProgress(msgspec.Struct, frozen=True, kw_only=True):
    """Holds the leader's latest view of training."""

    version: int = _VERSION
    time: float = 0
    writer: Writer | None = None  # None once it has closed the file
    attempt: Attempt | None = None
    nodes: int | None = None
    step: int | None = None
    stepped_at: float = 0
    saving: float = 0  # seconds for which saves have stalled the current workers
    step_seconds: float | None = None
    total_steps: int | None = None
    loss: str | None = None  # as text, since JSON has no NaN
    losses: list[LossPoint] = []  # in order of time, so their steps go back after a restart

    @classmethod
    def load(cls, record: RunRecord) -> "RunProgress":
        """Read a run's progress, which is empty if the file is missing or corrupt."""
        path = record.directory / _FILE
        with suppress(FileNotFoundError, ValueError):
            return decode_versioned(path.read_bytes(), cls, _VERSION, path)
        return cls()

    def store(self, record: RunRecord) -> None:
        """Replace the run's progress file."""
        atomic_write(record.directory / _FILE, msgspec.json.encode(self), 0o600)

    def is_live(self) -> bool:
        """Return whether its writer still runs. On another host, only the file's age tells."""
        if not self.writer:
            return False
        if self.writer.host != Writer.own().host:
            return time.time() - self.time < 4 * HEARTBEAT_SECONDS
        with suppress(psutil.Error, ValueError):
            process = psutil.Process(self.writer.pid)
            is_same = process.create_time() < self.time + 2  # pids are reused
            return is_same and process.status() != psutil.STATUS_ZOMBIE
        return False


def thin(points: list[LossPoint], limit: int = MAX_POINTS) -> list[LossPoint]:
    """Merge neighbours, keeping their peak, until at most `limit` points are left."""
    if len(points) <= limit:
        return points
    merged = _merge_evenly(_split_branches(points), limit)
    if len(merged) <= limit * 3 // 4:
        return merged
    kept, _ = split_undone(points)  # there were too many restarts to keep what each has undone
    return _merge_evenly([kept], limit)


def split_undone(points: Iterable[LossPoint]) -> tuple[list[LossPoint], list[list[LossPoint]]]:
    """Return the points that led to the run's state, and each stretch that it has gone back on."""
    kept: list[LossPoint] = []
    undone = []
    for branch in _split_branches(points):
        if lost := [point for point in kept if point.last >= branch[0].first]:
            undone.append(lost)
            del kept[-len(lost) :]
        kept += branch
    return kept, undone


def _split_branches(points: Iterable[LossPoint]) -> list[list[LossPoint]]:
    branches: list[list[LossPoint]] = []
    for point in points:
        if not branches or point.first <= branches[-1][-1].last:
            branches.append([])
        branches[-1].append(point)
    return branches


def _merge_evenly(branches: list[list[LossPoint]], limit: int) -> list[LossPoint]:
    steps = max(sum(branch[-1].last - branch[0].first + 1 for branch in branches), 1)
    # A power of two, so that points which were merged earlier stay whole
    width = 1 << (steps * 3 // (2 * limit)).bit_length()
    groups = (groupby(branch, lambda point: point.first // width) for branch in branches)
    return [_merge(list(group)) for _, group in chain.from_iterable(groups)]


def _merge(points: Sequence[LossPoint]) -> LossPoint:
    finite = sum(point.finite for point in points)
    mean = sum(point.mean * (point.finite / finite) for point in points) if finite else 0.0
    peak = max(math.inf if point.peak is None else point.peak for point in points)
    first, last = points[0].first, points[-1].last
    return LossPoint(first, last, finite, mean, None if peak == math.inf else peak)
