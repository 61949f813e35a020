"""Takes the callbacks' asynchronous saves and snapshots.

Training stalls while the framework writes each rank's files into a directory in memory. A thread
then moves them into the rank's snapshot buffer, seals it and, for a save, writes and commits them.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from ckpt.ipc import WorkerActivity, own_status_block
from ckpt.storage import io, memory_limit
from ckpt.storage.directory import Checksums, Manifest
from ckpt.storage.snapshot import Shard, SnapshotId
from ckpt.training.checkpoint_runtime import CheckpointRuntime, SaveResult
from ckpt.training.frameworks.memory_directory import MemoryDirectory
from ckpt.training.save.staging import StagingPool, await_peer_copy
from slurm_hooks.core.errors import ResurgeError

_MIN_COPIES = 2  # of a rank's files in memory: one in the directory, and one in a buffer


class CannotStage(Exception):
    """Some rank cannot hold its files in memory, so all must save straight to disk."""


class AsyncSaver:
    """Takes one save or snapshot at a time. Collective: every rank makes the same calls.

    `write` must put this rank's files into an empty directory, which no other rank sees.
    """

    def __init__(self, runtime: CheckpointRuntime, write: Callable[[Path], None]) -> None:
        self._runtime, self._ranks, self._write = runtime, runtime.collectives, write
        self._pool = pool = StagingPool(runtime.directory.path)
        self._cgroup = memory_limit.Cgroup()
        self._memory: MemoryDirectory | None = None
        self._writer = ThreadPoolExecutor(1, "resurge-writer")
        self._is_awaited = threading.Event()  # so a snapshot does not wait for its peer copy
        self._buffer_error: OSError | None = None
        self._serial = self._size = 0
        self.job: Future[SaveResult] | None = None  # the save or the snapshot in flight
        self.is_job_durable = False
        # Whether every rank's buffers outlive it
        self.can_snapshot: bool = self._ranks.gather_broadcast(
            "the start of training", lambda: pool.is_launcher_owned, all
        )

    def start(self, manifest: Manifest, started: float, *, is_durable: bool) -> None:
        """Have the files written into memory, and hand them to the thread, or raise CannotStage."""
        assert self.job is None
        op_name = f"the save of {manifest.label}"
        self._ranks.gather_broadcast(op_name, self._stage, _require_distinct, uses_storage=True)
        self._serial += 1
        self.job = self._writer.submit(self._finish, manifest, started, is_durable)
        self.is_job_durable = is_durable

    def wait(self, *, needs_peer_copy: bool = False) -> None:
        """Wait for the job in flight, if there is one, and record its result."""
        if self.job is None:
            return
        if not needs_peer_copy:
            self._is_awaited.set()
        with self._runtime.heartbeat.during(WorkerActivity.SAVING):
            self.job.exception()  # Ctrl-C in here leaves the job to be waited for again
        job, self.job = self.job, None
        self._is_awaited.clear()
        self._runtime.record_result(job.result())

    def discard_snapshots(self) -> None:
        """Keep the launcher from flushing them."""
        self._pool.unseal()

    def close(self, *, leave_to_launcher: bool) -> bool:
        """Free the memory. Return whether it has left the snapshots to the launcher."""
        leave_to_launcher &= self._pool.is_launcher_owned
        self._is_awaited.set()
        self._writer.shutdown()
        self._pool.close(leave_to_launcher=leave_to_launcher)
        if self._memory:
            self._memory.close()
        return leave_to_launcher

    def _stage(self) -> list[str]:
        """Have this rank's files written into memory, and return their names."""
        held = sum(buffer.size_in_memory() for buffer in self._pool.buffers)
        free = memory_limit.snapshot_budget(held, self._cgroup) - held
        if own_status_block().is_short_of_memory or self._size > memory_limit.usable(free):
            raise CannotStage("memory is short")
        if self._buffer_error:
            raise CannotStage(str(self._buffer_error))
        try:
            # The first save's size is unknown, so the file system's limit has to stop it in time.
            self._memory = self._memory or MemoryDirectory(memory_limit.usable(free) // _MIN_COPIES)
            self._memory.path.mkdir()
            self._write(self._memory.path)
            return io.list_files(self._memory.path)
        except ResurgeError:
            raise
        except Exception as error:  # if memory is not its cause, the save to disk raises it again
            raise CannotStage(str(error)) from None

    def _finish(self, manifest: Manifest, started: float, is_durable: bool) -> SaveResult:
        """Collective, in the thread: seal the snapshot and, for a save, write and commit it."""
        directory, sources = self._runtime.directory, []
        collective = partial(self._ranks.gather_broadcast, f"the save of {manifest.label}")

        def seal() -> bool:
            sources.append(self._seal(manifest))
            return self._pool.is_launcher_owned

        def begin(outlive_workers: list[bool]) -> tuple[bool, float, Path | None]:
            cost = time.monotonic() - started
            return all(outlive_workers), cost, directory.begin(manifest) if is_durable else None

        def write(path: Path) -> Checksums:
            return io.checksums(io.write_files(path, sources[0]))

        try:
            self.can_snapshot, cost, path = collective(seal, begin, uses_storage=True)
            if path:
                commit = partial(directory.commit, started=started)
                collective(partial(write, path), commit, uses_storage=True)
            else:
                collective(partial(await_peer_copy, self._is_awaited), bool, uses_storage=True)
            self._pool.rotate(discard_older=is_durable)
            return SaveResult(manifest, is_durable, cost, cost)
        except OSError as error:
            return self._runtime.abort_save(manifest, error, is_durable=is_durable)
        finally:
            self._pool.release()

    def _seal(self, manifest: Manifest) -> io.BufferSource:
        """Move the files from the directory into a buffer, and seal that."""
        assert self._memory
        path, directory = self._memory.path, self._runtime.directory
        try:
            extents = io.lay_out_files(path)
            self._size = max(extent.edges[-1] for extent in extents.values())
            target = self._pool.acquire(self._size, None)
            target.buffer.unseal()
            source = io.read_files(path, extents, memoryview(target.memory))
            token = directory.writer.token
            shard = Shard(
                id=SnapshotId(manifest.step, self._serial, token, manifest.world_size),
                rank=self._ranks.rank,
                destination=directory.destination(manifest),
                extents=extents,
                checksums={name: source.file(name)[1] for name in extents},
                digests={},
            )
            self._pool.seal(target, shard)
        except OSError as error:
            self._buffer_error = error
            raise
        finally:
            self._memory.clear()
        return source


def _require_distinct(names_by_rank: list[list[str]]) -> None:
    counts = Counter(name for names in names_by_rank for name in names)
    if shared := [name for name, count in counts.items() if count > 1]:
        raise CannotStage(f"several ranks write {shared[0]}")
