"""Where a worker's output goes. Its last words are kept, for a death without an exception."""

import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

from ckpt.launcher.options import Logs

_NAMES = {1: "stdout.log", 2: "stderr.log"}
_TAIL_BYTES = 1 << 17  # faulthandler's stacks of all threads come after NCCL's last words
_LONGEST_LINE = 8192
_DRAIN_SECONDS = 1


class Stream:
    """Give `descriptor` to the worker, then call `hand_over`."""

    def __init__(self, number: int, logs: Logs, role: str, local_rank: int, folder: Path) -> None:
        self.tail = b""
        console = (sys.stdout if number == 1 else sys.stderr).fileno()
        is_teed, is_redirected = (
            choice.get(local_rank, choice.get(None, 0)) & number
            for choice in (logs.tee, logs.redirects)
        )
        is_shown = logs.shown_ranks is None or local_rank in logs.shown_ranks
        self._console = console if is_shown and (is_teed or not is_redirected) else None
        self._prefix = f"[{role}{local_rank}]:".encode() if is_teed else b""
        self._file = None
        if is_teed or is_redirected or (not is_shown and logs.folder):
            self._file = (folder / _NAMES[number]).open("ab", buffering=0)
        self._pump: threading.Thread | None = None
        if self._console and not self._file and (number == 1 or os.isatty(console)):
            self.descriptor = os.dup(console)
        else:
            reader, self.descriptor = os.pipe()
            self._pump = threading.Thread(target=self._copy, args=[reader], daemon=True)
            self._pump.start()

    def hand_over(self) -> None:
        os.close(self.descriptor)

    def drain(self) -> None:
        if self._pump:
            self._pump.join(_DRAIN_SECONDS)

    def _copy(self, reader: int) -> None:
        unfinished = b""
        while chunk := os.read(reader, 1 << 16):
            self.tail = (self.tail + chunk)[-_TAIL_BYTES:]
            if self._file:
                _write(self._file.fileno(), chunk)
            if self._prefix:  # whole lines, so that ranks do not mix
                *lines, unfinished = (unfinished + chunk).splitlines(keepends=True)
                if unfinished.endswith((b"\n", b"\r")) or len(unfinished) > _LONGEST_LINE:
                    lines, unfinished = [*lines, unfinished], b""
                chunk = b"".join(self._prefix + line for line in lines)
            self._show(chunk)
        self._show(unfinished and self._prefix + unfinished + b"\n")
        os.close(reader)
        if self._file:
            self._file.close()

    def _show(self, text: bytes) -> None:
        if self._console:
            _write(self._console, text)


def _write(descriptor: int, text: bytes) -> None:
    with suppress(OSError):  # a full disk costs the log, not the training
        while text:
            text = text[os.write(descriptor, text) :]
