"""Gives a run outside Slurm a record, which only the reports read.

A command that has not finished and is started again in the same directory continues its run.
"""

import hashlib
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from ckpt.runs.identity import RUN_ID_VARIABLE
from ckpt.runs.progress import RunProgress
from ckpt.runs.record import NO_JOB, RunRecord, make_root, write_private
from slurm_hooks.core.events import Attempt, Kind

LOCAL_RUN_ID = re.compile(r"local-[1-9][0-9]{0,8}")


def open_local_run(work_dir: Path, command: Sequence[str]) -> tuple[RunRecord, Attempt]:
    """Return the record and the attempt for this start of a command."""
    root = make_root(work_dir)
    words = str(os.geteuid()), os.environ.get(RUN_ID_VARIABLE, ""), *command
    link = root / f"command-{hashlib.sha256(os.fsencode(chr(0).join(words))).hexdigest()[:16]}"
    if earlier := _continue(work_dir, link):
        return earlier
    taken = (path.name for path in root.iterdir() if LOCAL_RUN_ID.fullmatch(path.name))
    numbers = count(max((int(name.partition("-")[2]) for name in taken), default=0) + 1)
    while not _claim(directory := root / f"local-{next(numbers)}"):
        pass
    try:
        write_private(link, directory.name.encode())
    except OSError:
        directory.rmdir()  # or on a full disk each new try would leave another
        raise
    return RunRecord(directory), Attempt(NO_JOB)


def _continue(work_dir: Path, link: Path) -> tuple[RunRecord, Attempt] | None:
    name = ""
    with suppress(FileNotFoundError, PermissionError):
        name = link.read_text(errors="replace")
    if not (LOCAL_RUN_ID.fullmatch(name) and (record := RunRecord.find(work_dir, name))):
        return None
    progress, history = RunProgress.load(record), record.history()
    if not progress.attempt or progress.is_live() or history.last(Kind.FINISHED):
        return None
    is_ours = _claim(record.after(progress.attempt))  # and not that of a twin started beside us
    return (record, Attempt(NO_JOB, progress.attempt.restarts + 1)) if is_ours else None


def _claim(directory: Path) -> bool:
    try:
        directory.mkdir(mode=0o700)
    except FileExistsError:
        return False
    return True
