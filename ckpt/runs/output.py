"""Remembers which files a run's output goes to, since Slurm forgets a job soon after its end."""

import glob
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from ckpt.runs.record import RunRecord, write_private
from slurm_hooks.core.files import decode_versioned
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.model import Job

_FILE, _VERSION = "output.json", 1
_NO_ARRAY_TASK = 4294967294  # Slurm's %a outside an array
_MAX_PADDING = 10


class OutputFiles(msgspec.Struct, frozen=True, kw_only=True):
    """Holds sbatch's filename patterns for a run, which are the same for each of its jobs."""

    version: int = _VERSION
    patterns: list[bytes]  # absolute paths, which need not be UTF-8
    job_name: bytes = b""

    @classmethod
    def load(cls, record: RunRecord) -> "OutputFiles | None":
        """Return what has been stored, if anything."""
        path = record.directory / _FILE
        with suppress(FileNotFoundError, ValueError):
            return decode_versioned(path.read_bytes(), cls, _VERSION, path)
        return None

    @classmethod
    def of(cls, slurm: Slurm, job: Job) -> "OutputFiles":
        """Ask Slurm. A job that is no batch job has no files."""
        # For a job without --output, squeue shows nothing or this, even in an array.
        unset = "", "N/A", "(null)", f"{job.work_dir}/slurm-{job.id}.out"
        given = slurm.output_patterns(job) if job.batch else []
        default = default_pattern(job.handle)
        names = [n for n in given[:1] if n not in unset] or [default] * job.batch
        names += [name for name in given[1:] if name not in (*unset, *names)]
        patterns = [os.fsencode(Path(escape(job.work_dir), name)) for name in names]
        return cls(patterns=patterns, job_name=os.fsencode(job.name))

    def store(self, record: RunRecord) -> None:
        """Write it into the run's record."""
        write_private(record.directory / _FILE, msgspec.json.encode(self))

    def find(self, job_id: int, handle: str, user: str) -> list[Path]:
        """Return one job's files that exist. `handle` is as in "7_0" for an array's task."""
        array, _, task = handle.partition("_") if "_" in handle else (str(job_id), "", "")
        task_id = int(task or _NO_ARRAY_TASK)
        numbers = {"j": job_id, "J": job_id, "A": int(array), "a": task_id, "b": task_id % 10}
        numbers |= {"n": 0, "t": 0}
        texts = {"%": "%", "u": user, "x": os.fsdecode(self.job_name), "s": "batch"}

        def to_glob(match: re.Match[str]) -> str:
            padding, letter = match.groups()
            if letter in numbers:
                return str(numbers[letter]).zfill(min(int(padding or 0), _MAX_PADDING))
            return "*" if letter == "N" else glob.escape(texts.get(letter, match[0]))

        found: list[Path] = []
        for pattern in map(os.fsdecode, self.patterns):
            if "\\" in pattern:  # which turns the replacements off
                wanted = glob.escape(pattern.replace("\\", ""))
            else:
                wanted = re.sub(r"%([0-9]*)(.)", to_glob, glob.escape(pattern))
            paths = map(Path, glob.glob(wanted))  # noqa: PTH207
            found += sorted(filter(Path.is_file, paths), key=lambda path: path.stat().st_mtime)
        return found


def default_pattern(handle: str) -> str:
    """Return the name of the output of a job without --output."""
    return "slurm-%A_%a.out" if "_" in handle else "slurm-%j.out"


def escape(path: str | Path) -> str:
    """Return the pattern that stands for just this path."""
    return str(path).replace("%", "%%")


def remember_job_output(record: RunRecord, slurm: Slurm, job: Job) -> None:
    """Store a job's patterns, unless the run has them already."""
    if not (stored := OutputFiles.load(record)) or (job.batch and not stored.patterns):
        OutputFiles.of(slurm, job).store(record)


def remember_own_output(record: RunRecord) -> None:
    """Add the files that this process's stdout and stderr are redirected to, if any."""
    stored = OutputFiles.load(record)
    numbers = sys.stdout.fileno(), sys.stderr.fileno()  # the launcher's stderr is no longer 2
    paths = (Path(f"/proc/self/fd/{number}").resolve() for number in numbers)
    own = [os.fsencode(escape(path)) for path in paths if path.is_file()]
    earlier = stored.patterns if stored else []
    OutputFiles(patterns=list(dict.fromkeys(earlier + own))).store(record)
