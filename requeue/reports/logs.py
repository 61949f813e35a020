"""Computes `resurge logs`: the output of all of a run's attempts, as one stream."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ckpt.runs.output import OutputFiles, default_pattern, escape
from ckpt.runs.progress import RunProgress
from ckpt.runs.record import NO_JOB, History, RunRecord
from requeue.reports.report import user_name
from requeue.reports.status import SLURM_POLL_SECONDS
from requeue.reports.summary import milestones, summarize
from requeue.resubmit.lookup import job_of_run
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import EXIT_INTERRUPTED
from slurm_hooks.slurm.client import Slurm, SlurmError
from slurm_hooks.slurm.model import Job

_POLL_SECONDS, _RECORD_POLL_SECONDS = 0.25, 2
_CHUNK_BYTES = 1 << 16


class LogFile(NamedTuple):
    """Names a file of output, and the first job that wrote to it."""

    job: int | None
    path: Path


class RunLogs:
    """Finds and reads one run's output files."""

    def __init__(self, slurm: Slurm, record: RunRecord) -> None:
        self._slurm, self._record = slurm, record
        self._offsets: dict[Path, int] = {}
        self._job: Job | None = None  # the latest, when Slurm was last asked
        self._asked_at, self._asked_after = -math.inf, object()
        self._history = record.history()
        self._output = OutputFiles.load(record) or self._output_from_slurm()

    def files(self) -> list[LogFile]:
        """Return the files that exist, oldest first."""
        output = OutputFiles.load(self._record) or self._output
        handle, user = self._record.id.partition("-")[0], user_name(os.geteuid())
        jobs: dict[Path, int | None] = {}
        for job in self._history.jobs or [NO_JOB]:
            for path in output.find(job, handle, user):
                jobs.setdefault(path, job or None)
        return [LogFile(job, path) for path, job in jobs.items()]

    def why_empty(self) -> ResurgeError:
        """Return the error for a run without files."""
        run, patterns = self._record.id, self._output.patterns
        if not patterns:
            return ResurgeError(
                f"the output of run {run} went to a terminal or a pipe, so it was not kept; "
                "next time, end the command with `>> train.log 2>&1`"
            )
        hint = "; if its job has yet to start, wait for it with -f" if self._history.jobs else ""
        return ResurgeError(f"run {run} has no file at {os.fsdecode(patterns[0])}{hint}")

    def read(self, *, follow: bool, lines: int | None) -> Iterator[tuple[Path, bytes]]:
        """Yield the output in chunks: all or the last `lines`, and with `follow` until it ends."""
        files = self.files()
        if not (files or (follow and (self._output.patterns or self._history.jobs))):
            raise self.why_empty()
        if lines is not None:
            self._skip_to_last(lines, files)
        yield from self._read_new(files)
        while follow:
            self._history = self._record.history()
            follow, files = not self._is_over(), self.files()
            for _ in range(round(_RECORD_POLL_SECONDS / _POLL_SECONDS) if follow else 1):
                time.sleep(_POLL_SECONDS)
                yield from self._read_new(files)
        if not files:
            raise self.why_empty()

    def _output_from_slurm(self) -> OutputFiles:
        """Find the patterns of a run that has not stored them, or else assume Slurm's default."""
        if not (jobs := self._history.jobs):
            return OutputFiles(patterns=[])
        with suppress(SlurmError):
            if job := job_of_run(self._slurm, self._record, jobs[-1]):
                return OutputFiles.of(self._slurm, job)
        work_dir, name = self._record.directory.parents[1], default_pattern(self._record.id)
        return OutputFiles(patterns=[os.fsencode(f"{escape(work_dir)}/{name}")])

    def _is_over(self) -> bool:
        history, now = self._history, time.monotonic()
        if not history.jobs:
            return not RunProgress.load(self._record).is_live()
        # A job outlives its result by a moment, so the end is worth asking about more often.
        has_result = history.result(history.attempts[-1]) and self._job and not self._job.ended
        seconds = SLURM_POLL_SECONDS / 6 if has_result else SLURM_POLL_SECONDS
        if milestones(history) == self._asked_after and now < self._asked_at + seconds:
            return False
        self._asked_at, self._asked_after = now, milestones(history)
        try:
            self._job = job_of_run(self._slurm, self._record, history.jobs[-1])
        except SlurmError:
            return False
        # The job may have named its successor since the record was read.
        is_current = milestones(self._record.history()) == self._asked_after
        return is_current and is_over(history, self._job)

    def _skip_to_last(self, lines: int, files: list[LogFile]) -> None:
        for _, path in reversed(files):
            with path.open("rb") as file:
                self._offsets[path], lines = _start_of_last(file, lines)

    def _read_new(self, files: list[LogFile]) -> Iterator[tuple[Path, bytes]]:
        for _, path in files:
            # Only opening it again makes NFS show what another host has added.
            with suppress(FileNotFoundError), path.open("rb") as file:
                offset = self._offsets.get(path, 0)
                file.seek(offset if offset <= file.seek(0, os.SEEK_END) else 0)  # else emptied
                self._offsets[path] = file.tell()
                while chunk := file.read(_CHUNK_BYTES):
                    self._offsets[path] += len(chunk)
                    yield path, chunk


def is_over(history: History, job: Job | None) -> bool:
    """Return whether no more output is to come, given the latest job if Slurm remembers it."""
    state = summarize(history, {job.id: job} if job else {}).state
    if job and not job.ended:
        return state == "failed" and job.pending  # Slurm holds it instead of ending it
    if job and state == "ended":  # a controller may yet resubmit it
        return not (job.ended_by_slurm or job.exit_code == EXIT_INTERRUPTED)
    return state != "interrupted" or job is None


def _start_of_last(file: BinaryIO, lines: int) -> tuple[int, int]:
    """Return where a file's last `lines` begin, and how many more an earlier file must give."""
    size = file.seek(0, os.SEEK_END)
    if not (lines and size):
        return size, lines
    end = size - 1  # a final newline begins no line
    while end:
        start = file.seek(max(end - _CHUNK_BYTES, 0))
        chunk, at = file.read(end - start), end - start
        while (at := chunk.rfind(b"\n", 0, at)) >= 0:
            if not (lines := lines - 1):
                return start + at + 1, 0
        end = start
    return 0, lines - 1
