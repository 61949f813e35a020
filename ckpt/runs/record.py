"""Reads and writes a run's record: its owner's private files under the job's working directory.

.resurge/job-<job id>              which run a job belongs to
.resurge/command-<digest>          outside Slurm, the latest run of a command
.resurge/<run>/events.<host>.jsonl what happened
.resurge/<run>/submission.json     what `resurge sbatch` was given
.resurge/<run>/progress.json       the current step, and the loss history
.resurge/<run>/output.json         which files the output goes to
.resurge/<run>/after-<attempt>/    that attempt's successor, its script, and claims on making it
.resurge/<run>/compile-cache/      what torch.compile has built, for other nodes
"""

import os
import re
import socket
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import msgspec

from ckpt.storage.directory import revalidate
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt, Event, Kind, decode_event, one_line
from slurm_hooks.core.files import atomic_write, decode_versioned
from slurm_hooks.core.payloads import CheckpointInfo, Payload, Resubmission, to_attributes
from slurm_hooks.slurm.model import Job

RESULTS = (Kind.INTERRUPTED, Kind.FAILED, Kind.FINISHED)  # a launcher's, least final first
RESUBMISSIONS = (Kind.RESUBMITTED, Kind.REQUEUED, Kind.SLURM_REQUEUED)
COMPILE_STORE_VARIABLE = "RESURGE_COMPILE_CACHE"
NO_JOB = 0  # in the attempts of a run outside Slurm
_ROOT = ".resurge"
_LINK_VERSION = 1
_TAIL_BYTES = 8192  # holds a few events
# Any other error may pass, and must not be taken to mean that a job has no record.
_NOT_OURS = (FileNotFoundError, NotADirectoryError, PermissionError)
_SUCCESSOR_SCRIPT = re.compile(r"/\.resurge/([^/]+)/after-([0-9]{1,10})\.([0-9]{1,9})/script/")


class History:
    """Answers questions about a run from its events."""

    def __init__(self, events: Iterable[Event]) -> None:
        """Order events by sequence. One without follows those that are older by the clock."""
        by_time = sorted(events, key=lambda event: event.time)
        highest = accumulate((event.sequence or 0 for event in by_time), max)
        pairs = zip(by_time, highest, strict=True)
        self.events = [event for event, _ in sorted(pairs, key=lambda p: p[0].sequence or p[1])]

    def all(self, *kinds: Kind, attempt: Attempt | None = None) -> list[Event]:
        """Return the events of these kinds, oldest first, of one attempt or of all."""
        return [e for e in self.events if e.kind in kinds and attempt in (None, e.attempt)]

    def last(self, *kinds: Kind, attempt: Attempt | None = None) -> Event | None:
        """Return the newest event of these kinds, of one attempt or of all."""
        return next(reversed(self.all(*kinds, attempt=attempt)), None)

    def result(self, attempt: Attempt) -> Event | None:
        """Return the launcher's result for an attempt, or None if it died without one.

        A batch script may start several launchers. Then the least final result counts.
        """
        results = self.all(*RESULTS, attempt=attempt)
        worst = min(results, key=lambda event: RESULTS.index(event.kind), default=None)
        is_complete = len(results) >= len(self.all(Kind.STARTED, attempt=attempt))
        return worst if worst and (is_complete or worst.kind is Kind.INTERRUPTED) else None

    @property
    def saved_step(self) -> int | None:
        """Return the step from which the next attempt should resume."""
        event = self.last(Kind.SAVED, Kind.RESTORED)
        return event.payload(CheckpointInfo).step if event else None

    @property
    def successors(self) -> dict[int, int]:
        """Map each job that was resubmitted to the job that took its place."""
        return {
            event.attempt.job: successor
            for event in self.all(Kind.RESUBMITTED)
            if event.attempt and (successor := event.payload(Resubmission).successor)
        }

    @property
    def jobs(self) -> list[int]:
        """List the run's job ids, from the first to the latest."""
        return list(dict.fromkeys(a.job for a in self.attempts if a.job != NO_JOB))

    @property
    def attempts(self) -> list[Attempt]:
        """List every attempt, from the first to one that may still be pending."""
        successors = self.successors
        seen = [event.attempt for event in self.events if event.attempt]
        seen += [Attempt(job) for job in successors.values()]
        seen += [
            Attempt(event.attempt.job, event.attempt.restarts + 1)
            for event in self.all(Kind.REQUEUED, Kind.SLURM_REQUEUED)
            if event.attempt
        ]
        order = {job: index for index, job in enumerate(successors.values(), 1)}
        return sorted(set(seen), key=lambda attempt: (order.get(attempt.job, 0), attempt.restarts))


class _Link(msgspec.Struct):
    run: str
    # Job ids are reused, by a new cluster or a second one. The submit time tells them apart.
    submit_time: int
    version: int = _LINK_VERSION


@dataclass(frozen=True)
class RunRecord:
    """Gives access to one run's directory under `.resurge/`."""

    directory: Path

    @property
    def id(self) -> str:
        """Return the run's id."""
        return self.directory.name

    @property
    def submission_file(self) -> Path:
        """Return the file that exists if the run came from `resurge sbatch`."""
        return self.directory / "submission.json"

    @classmethod
    def of(cls, job: Job) -> "RunRecord | None":
        """Return a job's record, if it has one and it is ours."""
        root = Path(job.work_dir) / _ROOT
        # A successor can start before its link is written, but its script lies in the record.
        tag = predecessor_of(job)
        if tag and (record := cls._owned(root / tag[0])):
            return record
        link = _read_link(root, job.id)
        if link is None:
            return None
        # A requeue resets the submit time, and 0 means that Slurm could not be asked.
        comparable = job.restarts == 0 and job.submit_time and link.submit_time
        if comparable and link.submit_time != job.submit_time:
            return None
        return cls._owned(root / link.run)

    @classmethod
    def of_afresh(cls, job: Job) -> "RunRecord | None":
        """Like `of`, but past a cached miss. Raise OSError if the working directory is closed."""
        revalidate(Path(job.work_dir))
        with suppress(*_NOT_OURS):
            revalidate(Path(job.work_dir) / _ROOT)
        return cls.of(job)

    @classmethod
    def find(cls, work_dir: Path, name: str) -> "RunRecord | None":
        """Look up a run's id, or the id of any of its jobs, without Slurm."""
        link = _read_link(work_dir / _ROOT, name)
        return cls._owned(work_dir / _ROOT / (link.run if link else name))

    @classmethod
    def all_in(cls, work_dir: Path) -> list["RunRecord"]:
        """Return all our records under a working directory."""
        return [record for path in (work_dir / _ROOT).glob("*") if (record := cls._owned(path))]

    @classmethod
    def open(cls, job: Job) -> "RunRecord":
        """Return a job's record, creating it if there is none."""
        if record := cls.of(job):
            return record
        root = make_root(Path(job.work_dir))
        # `resurge sbatch` and the launcher may both get here, and must choose the same id.
        path = root / f"{job.handle}-{job.submit_time:x}"
        path.mkdir(mode=0o700, exist_ok=True)
        record = cls._owned(path)
        if record is None:
            raise ResurgeError(f"{path} belongs to someone else; use another working directory")
        record.link(job)
        return record

    @classmethod
    def _owned(cls, path: Path) -> "RunRecord | None":
        """Return the record only if it is ours, or we could be made to submit another's script."""
        try:
            status = path.lstat()
        except _NOT_OURS:
            return None
        return cls(path) if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() else None

    def link(self, job: Job) -> None:
        """Mark a job as part of this run."""
        link = _Link(self.id, job.submit_time)
        write_private(self.directory.parent / f"job-{job.id}", msgspec.json.encode(link))

    def after(self, attempt: Attempt) -> Path:
        """Return the directory for an attempt's resubmission."""
        return self.directory / f"after-{attempt}"

    def successor_of(self, attempt: Attempt) -> int | None:
        """Return the job that was named as an attempt's successor. Its own id means a requeue."""
        try:
            return int((self.after(attempt) / "successor").readlink().name)
        except FileNotFoundError:
            return None

    def name_successor(self, attempt: Attempt, job_id: int) -> int:
        """Name the successor by an atomic symlink, and return whichever job was named first."""
        with suppress(FileExistsError):
            (self.after(attempt) / "successor").symlink_to(str(job_id))
        return self.successor_of(attempt) or job_id

    def withdraw_successor(self, attempt: Attempt) -> None:
        """Remove the name of a successor that can no longer run."""
        (self.after(attempt) / "successor").unlink(missing_ok=True)

    def append(
        self,
        kind: Kind,
        attempt: Attempt,
        reason: str,
        cause: Cause | None = None,
        payloads: Iterable[Payload] = (),
    ) -> Event:
        """Create an event of this run, and store it."""
        text, fields = one_line(reason), to_attributes(*payloads)
        return self.store(
            Event(
                run=self.id, attempt=attempt, kind=kind, cause=cause, reason=text, attributes=fields
            )
        )

    def store(self, event: Event) -> Event:
        """Write an event, numbered so that it follows all that any host has written."""
        last = max(map(_last_sequence, self._event_files()), default=0)
        event = msgspec.structs.replace(event, sequence=last + 1)
        # One file for each host, because appends from several are not atomic on NFS.
        path = self.directory / f"events.{socket.gethostname()}.jsonl"
        with os.fdopen(os.open(path, os.O_CREAT | os.O_RDWR | os.O_APPEND, 0o600), "ab") as file:
            size = file.tell()
            is_torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write((b"\n" if is_torn else b"") + msgspec.json.encode(event) + b"\n")
            file.flush()
            os.fsync(file.fileno())
        return event

    def history(self) -> History:
        """Read the events of all hosts."""
        return History(e for path in self._event_files() for e in _events_in(path.read_bytes()))

    def _event_files(self) -> list[Path]:
        # Not glob, which takes a directory that it cannot read for an empty one.
        return [path for path in self.directory.iterdir() if path.match("events.*.jsonl")]


def make_root(work_dir: Path) -> Path:
    """Return the directory of all records under a working directory, creating it if need be."""
    root = work_dir / _ROOT
    with suppress(FileExistsError):
        root.mkdir()
        root.chmod(stat.S_IMODE(work_dir.stat().st_mode))  # colleagues share directories
    # Environments hold tokens. The disk may have been full when the directory was made.
    if not (ignore := root / ".gitignore").exists():
        with suppress(PermissionError):
            atomic_write(ignore, b"*\n", mode=None)
    return root


def predecessor_of(job: Job) -> tuple[str, Attempt] | None:
    """Return the run and the attempt that a successor's script path names, or None."""
    tag = _SUCCESSOR_SCRIPT.search(job.command)
    return (tag[1], Attempt(int(tag[2]), int(tag[3]))) if tag else None


def write_private(path: Path, content: bytes) -> None:
    """Write a file atomically and durably, for its owner's eyes only."""
    atomic_write(path, content, 0o600, fsync=True)


def _events_in(text: bytes) -> Iterator[Event]:
    for line in text.splitlines():
        with suppress(ValueError):  # torn by a crash or a full disk
            yield decode_event(line)


def _last_sequence(path: Path) -> int:
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        return max((event.sequence or 0 for event in _events_in(file.read())), default=0)


def _read_link(root: Path, job: int | str) -> _Link | None:
    path = root / f"job-{job}"
    try:
        if path.lstat().st_uid != os.geteuid():
            return None
        return decode_versioned(path.read_bytes(), _Link, _LINK_VERSION, path)
    except (*_NOT_OURS, ValueError):
        return None
