"""Reading the kernel log onward from where the last reader stopped."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from slurm_hooks.core.scan import spans
from slurm_hooks.health.kernel_messages import KEYWORDS

_RECORD_BYTES = 8192
_CHUNK_BYTES = 1 << 18
_NEEDLES = [keyword.encode() for keyword in KEYWORDS]


class Cursor(NamedTuple):
    position: int = 0  # a sequence number in /dev/kmsg, an offset in a file
    inode: int = 0


class KernelLog:
    """/dev/kmsg, or a text file."""

    def __init__(self, path: Path, cursor: Cursor | None = None) -> None:
        self.cursor = cursor or Cursor()
        self._path = path
        self._device = None
        if stat.S_ISCHR(path.stat().st_mode):
            self._device = os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def new_lines(self) -> Iterator[str]:
        """Those with a keyword."""
        for text in self.new_text():
            for start, end in spans(text, _NEEDLES):
                yield text[start : min(end, start + _RECORD_BYTES)].decode(errors="replace")

    def new_text(self) -> Iterator[bytes]:
        """In pieces that end with a newline."""
        return self._chunks() if self._device is None else self._records(self._device)

    def close(self) -> None:
        if self._device is not None:
            os.close(self._device)

    def _records(self, device: int) -> Iterator[bytes]:
        while True:
            try:
                record = os.read(device, _RECORD_BYTES)
            except BrokenPipeError:  # the ring overtook us; the next read gives its oldest record
                continue
            except BlockingIOError:
                return
            if not record:
                return
            sequence = int(record.split(b",", 2)[1])
            if sequence >= self.cursor.position:
                self.cursor = Cursor(sequence + 1)
                yield record.partition(b"\n")[0] + b"\n"

    def _chunks(self) -> Iterator[bytes]:
        with self._path.open("rb", buffering=0) as file:
            status, position = os.fstat(file.fileno()), self.cursor.position
            if status.st_ino != self.cursor.inode or status.st_size < position:  # rotated
                position = 0
            while True:
                self.cursor = Cursor(position, status.st_ino)
                chunk = os.pread(file.fileno(), _CHUNK_BYTES, position)
                end = chunk.rfind(b"\n") + 1
                if not end and len(chunk) < _CHUNK_BYTES:
                    return  # the rest of this line is yet to be written
                position += end or len(chunk)
                yield chunk[:end]
