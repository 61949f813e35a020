"""Catches a launcher in the middle of copying its partner's snapshot."""

import os
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from ckpt.storage.snapshot import SnapshotBuffer


def freeze_during_copy(source, partner, timeout=60):
    """Stop the launcher `source` while `partner` is copying from it, and return whether it did."""
    deadline = time.monotonic() + timeout
    with ExitStack() as stack:
        buffers, were_sealed = {}, set()
        own = {inode for child in partner.children() for inode in _buffer_paths(child)}
        while time.monotonic() < deadline:
            for inode, path in _buffer_paths(partner).items():
                if inode not in own and inode not in buffers:
                    buffers[inode] = SnapshotBuffer(stack.enter_context(path.open("rb")).fileno())
            for _ in range(200):
                # A copy begins by unsealing the buffer, and ends by sealing it.
                are_sealed = {buffer for buffer in buffers.values() if buffer.shard()}
                if begun := were_sealed - are_sealed:
                    source.suspend()
                    time.sleep(0.2)  # for a copy that needs no more from the source to end
                    if not all(buffer.shard() for buffer in begun):
                        return True
                    source.resume()
                were_sealed = are_sealed
                time.sleep(0.002)
    return False


def _buffer_paths(process):
    paths = {}
    for path in Path(f"/proc/{process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if "resurge-snapshot" in os.fspath(path.readlink()):
                paths[path.stat().st_ino] = path
    return paths
