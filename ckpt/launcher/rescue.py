"""Writing out the newest snapshot that all ranks completed, once the workers are dead."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import msgspec

from ckpt.launcher.supervise import collect
from ckpt.launcher.team import Team
from ckpt.store import directory, files, lease
from ckpt.store.buffer import Buffer, Proof, Snapshot, all_alike
from ckpt.store.failures import Failures
from ckpt.store.manifest import Files
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.log import log

T = TypeVar("T")


class Sealed(msgspec.Struct, frozen=True, order=True):
    """Names one snapshot, of which each rank has a share."""

    step: int
    serial: int
    token: str
    world_size: int


class _Order(msgspec.Struct):
    sealed: Sealed | None = None
    folder: str = ""


class _Result(msgspec.Struct):
    files: Files
    error: str = ""


def newest_complete(shares: Iterable[tuple[Sealed, Proof]]) -> Sealed | None:
    """Each of `shares` is a snapshot that one rank has sealed."""
    proofs = defaultdict(list)
    for sealed, proof in shares:
        proofs[sealed].append(proof)
    complete = (s for s in proofs if len(proofs[s]) == s.world_size and all_alike(proofs[s]))
    return max(complete, default=None)


class Rescue:
    """Every launcher makes one. The first leads, and the others follow."""

    def __init__(self, team: Team, buffers: Sequence[Buffer]) -> None:
        self._team = team
        found = ((buffer.snapshot(), buffer) for buffer in buffers)
        self._held = [(s, buffer) for s, buffer in found if s and s.manifest.name is None]
        team.post(f"sealed/{team.rank}", [(_name(s), s.proof) for s, _ in self._held])

    def lead(self) -> tuple[int, str] | None:
        """Return the step and its directory, if one was written."""
        lists, _ = collect(self._team, "sealed", list[tuple[Sealed, Proof]])
        sealed = newest_complete(share for shares in lists for share in shares)
        try:
            return self._commit(sealed) if sealed else None
        except (OSError, ResurgeError) as error:
            log.warning("cannot write out the snapshot in the workers' memory: %s", error)
            return None
        finally:
            self._team.post("rescue", _Order())  # unless a real one stands
            for snapshot, _ in self._held:
                lease.release(snapshot.writer.path, snapshot.writer.token)

    def follow(self) -> None:
        order = self._team.wait_for("rescue", _Order)
        if order.sealed:
            self._write(order.sealed, Path(order.folder))

    def _commit(self, sealed: Sealed) -> tuple[int, str] | None:
        first = next(s for s, _ in self._held if _name(s) == sealed)
        writer = first.writer
        if any(
            (checkpoint.step or 0) >= sealed.step for checkpoint in directory.steps(writer.path)
        ):
            return None
        folder = self._patiently(lambda: writer.begin(first.manifest.label))
        self._team.post("rescue", _Order(sealed, str(folder)))
        self._write(sealed, folder)
        results, lost = collect(self._team, "rescued", _Result)
        errors = [result.error for result in results if result.error]
        if errors or lost:
            self._patiently(writer.sweep)
            raise ResurgeError(errors[0] if errors else f"lost contact with {lost[0]}")
        sums = {name: blocks for result in results for name, blocks in result.files.items()}
        manifest = msgspec.structs.replace(first.manifest, files=sums)
        self._patiently(lambda: writer.commit(folder, manifest))
        Failures(writer.path).forget_before(sealed.step)
        return sealed.step, writer.place

    def _write(self, sealed: Sealed, folder: Path) -> None:
        def write() -> _Result:
            try:
                sums = files.checksums(
                    file
                    for snapshot, buffer in self._held
                    if _name(snapshot) == sealed
                    for file in files.write_files(folder, snapshot, files.Source(buffer.view()))
                )
            except OSError as error:
                return _Result({}, str(error))
            return _Result(sums)

        self._team.post(f"rescued/{self._team.rank}", self._patiently(write))

    def _patiently(self, work: Callable[[], T]) -> T:
        """In a thread, so that this launcher goes on showing that it is alive."""
        with ThreadPoolExecutor(1) as thread:
            future = thread.submit(work)
            while not future.done():
                self._team.pause()
            return future.result()


def _name(snapshot: Snapshot) -> Sealed:
    manifest = snapshot.manifest
    return Sealed(manifest.step, snapshot.serial, snapshot.writer.token, manifest.world_size)
