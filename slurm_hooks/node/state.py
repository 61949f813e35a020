"""What a node remembers until it reboots, shared by its hooks and its agent."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec


class NodeState(msgspec.Struct):
    boot_id: str
    cursor: int = 0
    bus_ids: list[str] = []
    # The first fatal XID stays open, though its line is read once, until an admin resumes the node.
    open_fault: str = ""
    seen_out_of_service: bool = False


@contextmanager
def node_state(run_dir: Path) -> Iterator[NodeState]:
    """Lock and load the state, and store it again even if the caller fails midway."""
    path = run_dir / "state.json"
    with os.fdopen(os.open(run_dir / "state.lock", os.O_CREAT | os.O_WRONLY, 0o600), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        state = NodeState(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        with suppress(FileNotFoundError, msgspec.DecodeError):
            stored = msgspec.json.decode(path.read_bytes(), type=NodeState)
            if stored.boot_id == state.boot_id:
                state = stored
        try:
            yield state
        finally:
            replace_file(path, msgspec.json.encode(state))


def replace_file(path: Path, content: bytes) -> None:
    """Write a file that anyone may read, and that is never seen half written."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_bytes(content)
    draft.chmod(0o644)
    draft.replace(path)
