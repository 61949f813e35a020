"""Attempts that failed without getting anywhere, counted beside the checkpoints.

A checkpoint can pass every check and still lead to the same failure each time.
"""

import re
from contextlib import suppress
from pathlib import Path

from ckpt.store.lease import FOLDER
from ckpt.store.paths import exists

_MARK = re.compile(r"failed\.([0-9]+)\.\w+")
_WENT_BACK = "failed.went-back"


class CrashLoopGuard:
    def __init__(self, directory: Path) -> None:
        self.folder = directory / FOLDER

    def count(self) -> int:
        """Several ranks of one attempt may leave a mark. They share the lease's token."""
        return len({path.suffix for path in self._marks()})

    @property
    def went_back(self) -> bool:
        return exists(self.folder / _WENT_BACK)

    def note_going_back(self) -> None:
        (self.folder / _WENT_BACK).touch()

    def note(self, step: int, token: str) -> None:
        with suppress(OSError):
            (self.folder / f"failed.{step}.{token}").touch()

    def forget_before(self, step: float) -> None:
        """A checkpoint past the step of a failure shows that the run has got over it."""
        with suppress(OSError):
            for path, failed_at in self._marks().items():
                if failed_at < step:
                    path.unlink()
            if not self._marks():
                (self.folder / _WENT_BACK).unlink(missing_ok=True)

    def _marks(self) -> dict[Path, int]:
        matches = ((path, _MARK.fullmatch(path.name)) for path in self.folder.glob("failed.*"))
        return {path: int(match[1]) for path, match in matches if match}
