"""The part of a save that runs in the background: seal, write and commit, in two meetings."""

import math
import time
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ckpt.store import files
from ckpt.store.buffer import Proof, Snapshot, digests_match
from ckpt.store.directory import INDEX
from ckpt.store.manifest import Files, Manifest
from ckpt.store.threads import in_threads
from ckpt.training.areas import StagingPool
from ckpt.training.dcp_format import ValueRange, encode_index
from ckpt.training.finite import Losses, NotFinite
from ckpt.training.home import CheckpointDirectory
from ckpt.training.layout import Incomplete, LocalIndex, SavePlan, merge
from ckpt.training.ranks import StoreCollectives
from ckpt.training.replicas import ReplicaDedup, ReplicaMismatch
from ckpt.training.stager import StagingJob, TensorMutatedError


class Checks(NamedTuple):
    """Of a rank's finished copy."""

    proof: Proof
    seconds: float  # since the save began
    lost: float  # the part of them that training has lost


Checked = Future[Checks]


class SaveRequest(NamedTuple):
    manifest: Manifest
    extras: dict[str, Any]
    losses: Losses
    is_durable: bool
    # It cannot be taken again later, so nothing is left to be found out in the background.
    must_succeed: bool

    @property
    def topic(self) -> str:
        return f"the save of {self.manifest.label}"


class Staged(NamedTuple):
    serial: int
    staging: StagingJob
    small_files: dict[str, bytes]
    value_ranges: list[ValueRange]
    is_freshly_planned: bool


class SaveResult(NamedTuple):
    """The same on every rank."""

    order: SaveRequest
    cost: float = 0  # in seconds of training time, at most
    problem: OSError | TensorMutatedError | ReplicaMismatch | None = None
    failed_at: float = 0  # by rank 0's clock
    snapshot_cost: float = 0  # the training time that its copy has taken

    @classmethod
    def failure(
        cls,
        order: SaveRequest,
        problem: OSError | TensorMutatedError | ReplicaMismatch,
        ranks: StoreCollectives,
    ) -> "SaveResult":
        """A meeting."""
        return cls(order, problem=problem, failed_at=ranks.first(order.topic, time.monotonic))


class _Offer(NamedTuple):
    share: LocalIndex | None  # None if rank 0 has it already
    has_news: bool
    outlives_us: bool


class _Result(NamedTuple):
    files: Files
    checks: Checks | NotFinite


class Committer:
    def __init__(
        self,
        ranks: StoreCollectives,
        home: CheckpointDirectory,
        areas: StagingPool,
        replicas: ReplicaDedup,
    ) -> None:
        self._ranks, self._home, self._areas, self._replicas = ranks, home, areas, replicas
        self.snapshots_are_useful = areas.outlive_us
        self._announced: SavePlan | None = None
        self._shares: dict[int, LocalIndex] = {}
        self._index: tuple[list[ValueRange] | None, bytes] = None, b""
        self._earlier: files.PreviousSave | None = None

    def finish(
        self, order: SaveRequest, staged: Staged | OSError, checked: Checked, started: float
    ) -> SaveResult:
        try:
            cost, lost = self._finish(order, staged, checked, started)
            return SaveResult(order, cost, snapshot_cost=lost)
        except (OSError, TensorMutatedError, ReplicaMismatch) as problem:
            self._replicas.is_stale |= isinstance(problem, ReplicaMismatch)
            self._home.sweep()
            return SaveResult.failure(order, problem, self._ranks)
        except NotFinite:
            self._home.sweep()
            raise
        finally:
            checked.exception()  # the next save reuses its area
            self._areas.finish()

    def _finish(
        self, order: SaveRequest, staged: Staged | OSError, checked: Checked, started: float
    ) -> tuple[float, float]:
        folder, self._replicas.is_stale, self.snapshots_are_useful = self._ranks.decide(
            order.topic, partial(self._offer, staged), partial(self._open, order, staged)
        )
        assert isinstance(staged, Staged)
        self._announced = staged.staging.layout
        written: list[files.Written] = []
        kept, cost, lost = self._ranks.decide(
            order.topic,
            partial(self._store, order, staged, checked, folder, written),
            partial(self._commit, order, folder, started),
            uses_storage=True,
        )
        if kept:
            self._earlier = files.PreviousSave(kept, written)
        if order.manifest.name is None:
            self._areas.rotate()
        return cost, lost

    def _offer(self, staged: Staged | OSError) -> _Offer:
        if isinstance(staged, OSError):
            raise staged
        layout = staged.staging.layout
        share = None if layout is self._announced else layout.share
        return _Offer(share, self._replicas.has_news(layout.items), self._areas.outlive_us)

    def _open(
        self, order: SaveRequest, staged: Staged | OSError, offers: list[_Offer]
    ) -> tuple[Path | None, bool, bool]:
        assert isinstance(staged, Staged)
        if news := {rank: offer.share for rank, offer in enumerate(offers) if offer.share}:
            self._shares, self._index = self._shares | news, (None, b"")
        if staged.value_ranges != self._index[0]:
            try:
                tensors = merge([self._shares[rank] for rank in range(len(offers))])
            except Incomplete:
                if staged.is_freshly_planned:
                    raise
                raise ReplicaMismatch from None
            self._index = staged.value_ranges, encode_index(tensors, staged.value_ranges)
        staged.small_files[INDEX] = self._index[1]
        folder = self._home.begin(order.manifest) if order.is_durable else None
        return folder, any(o.has_news for o in offers), all(o.outlives_us for o in offers)

    def _store(
        self,
        order: SaveRequest,
        staged: Staged,
        checked: Checked,
        folder: Path | None,
        written: list[files.Written],
    ) -> _Result:
        """The seal does not wait for the write, nor the write for the checks. The commit does."""
        staging, area = staged.staging, staged.staging.area
        snapshot = Snapshot(
            serial=staged.serial,
            manifest=order.manifest,
            writer=self._home.writer,
            spans=staging.layout.spans,
            small_files=staged.small_files,
        )

        def seal() -> None:
            proof = checked.result().proof
            area.buffer.seal(msgspec.structs.replace(snapshot, proof=proof), len(area.memory))

        def write() -> None:
            if folder:
                source = files.Source(memoryview(area.memory), staging.await_file, area.checksums)
                written.extend(files.write_files(folder, snapshot, source, self._earlier))

        try:
            in_threads(lambda task: task(), [seal, write])
        except NotFinite as error:
            return _Result({}, error)
        return _Result(files.checksums(written), checked.result())

    def _commit(
        self, order: SaveRequest, folder: Path | None, started: float, results: list[_Result]
    ) -> tuple[Path | None, float, float]:
        if errors := [r.checks for r in results if isinstance(r.checks, NotFinite)]:
            raise min(errors, key=lambda error: error.since or math.inf)  # where it began
        checks = [result.checks for result in results if isinstance(result.checks, Checks)]
        if not digests_match(found.proof for found in checks):
            raise ReplicaMismatch
        if folder:
            sums = {name: blocks for result in results for name, blocks in result.files.items()}
            manifest = msgspec.structs.replace(order.manifest, files=sums)
            folder = self._home.commit(folder, manifest, started)
        # The checksums of a durable save take about as long again.
        cost = max(found.seconds for found in checks) * (2 if folder else 1)
        return folder, cost, max(found.lost for found in checks)
