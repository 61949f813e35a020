"""Reading the kernel log onward from where the last reader stopped."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path

_RECORD_BYTES = 8192


class KernelLog:
    """/dev/kmsg, where the cursor is a sequence number, or a text file, where it is an offset."""

    def __init__(self, path: Path, cursor: int = 0) -> None:
        self.cursor = cursor
        self._path = path
        self._device = None
        if stat.S_ISCHR(path.stat().st_mode):
            self._device = os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def new_lines(self) -> Iterator[str]:
        lines = self._file_lines() if self._device is None else self._records(self._device)
        return (line.decode(errors="replace") for line in lines)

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
            if sequence >= self.cursor:
                self.cursor = sequence + 1
                yield record

    def _file_lines(self) -> Iterator[bytes]:
        with self._path.open("rb") as file:
            if os.fstat(file.fileno()).st_size < self.cursor:  # rotated
                self.cursor = 0
            file.seek(self.cursor)
            while (line := file.readline(_RECORD_BYTES)).endswith(b"\n") or (
                len(line) == _RECORD_BYTES
            ):
                self.cursor += len(line)
                yield line
