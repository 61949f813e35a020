"""Spreads each upload to the mirror over the nodes, so that it has all their bandwidth."""

import atexit
import itertools
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from ckpt.storage.mirror import Mirror
from ckpt.training.collectives import StoreCollectives

_POLL_SECONDS = 0.1
_CLOSE_SECONDS = 1
_DONE, _FAILED, _CLOSED = b"done", b"failed", b"closed"


class _Part(msgspec.Struct):
    """Some files of a checkpoint, for one node to upload."""

    source: bytes
    target: str
    names: Sequence[str]


class UploadDispatcher:
    """Rank 0: hands each node its part, and uploads itself whatever a node has failed to."""

    def __init__(self, collectives: StoreCollectives, mirror: Mirror, ranks: Sequence[int]) -> None:
        self._messages, self._mirror, self._ranks = collectives.connect("mirror"), mirror, ranks
        self._numbers = itertools.count()

    def upload(self, source: Path, target: Path, names: Sequence[str]) -> None:
        """Return once all files are in the mirror. The mirror's thread calls it."""
        number, count = next(self._numbers), len(self._ranks) + 1
        parts = {rank: names[index::count] for index, rank in enumerate(self._ranks, 1)}
        for rank, part in parts.items():
            text = msgspec.json.encode(_Part(os.fsencode(source), str(target), part))
            self._messages.put_if_absent(f"{rank}/{number}", text)
        try:
            self._mirror.upload_files(source, target, names[::count])
        finally:  # no node may still be writing when a retry deletes the copy
            failed = [rank for rank in parts if self._await_result(rank, number) != _DONE]
        self._mirror.upload_files(source, target, [n for rank in failed for n in parts[rank]])

    def _await_result(self, rank: int, number: int) -> bytes:
        name, get = f"{rank}/{number}", self._messages.get
        while not (result := get(f"{name}/result") or get(f"{rank}/closed")):
            time.sleep(_POLL_SECONDS)
        for key in (name, f"{name}/result") if result != _CLOSED else ():
            self._messages.store.delete_key(key)
        return result


class NodeUploader:
    """The first rank of every other node: uploads its parts, in a thread of its own."""

    def __init__(self, collectives: StoreCollectives, url: str) -> None:
        self._rank, self._url = collectives.rank, url
        self._own = collectives.connect("mirror")
        self._shared = collectives.connect("mirror", for_main_thread=True)
        self._number, self._is_closed = 0, False
        self._thread = threading.Thread(target=self._run, name="resurge-mirror", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # Python's shutdown aborts a thread in torch's C++

    def close(self) -> None:
        """Stop, and leave any unfinished part to rank 0."""
        atexit.unregister(self.close)
        if not self._is_closed:
            self._is_closed = True
            with suppress(RuntimeError):  # the store is gone, and the thread with it
                self._shared.put(f"{self._rank}/closed", _CLOSED)
                self._shared.put_if_absent(f"{self._rank}/{self._number}", _CLOSED)
            self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        with suppress(RuntimeError):
            while not self._is_closed:
                name = f"{self._rank}/{self._number}"
                if (text := self._own.wait_for(name)) == _CLOSED:
                    return
                result = self._upload(msgspec.json.decode(text, type=_Part))
                self._number += 1
                if not self._is_closed:
                    self._own.put(f"{name}/result", result)

    def _upload(self, part: _Part) -> bytes:
        try:
            source = Path(os.fsdecode(part.source))
            Mirror(self._url).upload_files(source, Path(part.target), part.names)
        except Exception:  # rank 0 tries it, and reports its own error
            return _FAILED
        return _DONE
