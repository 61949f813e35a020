"""The part of a save that stalls training: taking stock, and starting the copy.

The part of a save that runs in the background: seal, write and commit, in two meetings.
"""

import gc
import math
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from ckpt.ipc import WorkerPhase
from ckpt.storage import io
from ckpt.storage.directory import INDEX, Files, Manifest, outline_name
from ckpt.storage.io import Proof, Snapshot, digests_match, in_threads
from ckpt.training import dcp_format
from ckpt.training.checkpoint_directory import CheckpointDirectory
from ckpt.training.collectives import StoreCollectives
from ckpt.training.dcp_format import (
    Notes,
    ValueRange,
    encode_index,
    pickle_notes,
    pickle_tree,
    recipe_of,
)
from ckpt.training.instrumentation import Heartbeat, OptimizerStepHook
from ckpt.training.save.plan import (
    Incomplete,
    LocalIndex,
    ReplicaDedup,
    ReplicaMismatch,
    SavePlan,
    TensorMeta,
    collect_metadata,
    merge,
    signature,
)
from ckpt.training.save.staging import (
    CopyPlan,
    SideStreams,
    StagingJob,
    StagingPool,
    TensorMutatedError,
)
from ckpt.training.state.in_place import find_views
from ckpt.training.state.objects import TrainingState
from ckpt.training.state.tensors import FlatStateDict, Form, Losses, NotFinite, key_of, leaves_of
from slurm_hooks.core.log import log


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
        self._earlier: io.PreviousSave | None = None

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
        written: list[io.WrittenFile] = []
        kept, cost, lost = self._ranks.decide(
            order.topic,
            partial(self._store, order, staged, checked, folder, written),
            partial(self._commit, order, folder, started),
            uses_storage=True,
        )
        if kept:
            self._earlier = io.PreviousSave(kept, written)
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
        written: list[io.WrittenFile],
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
                source = io.Source(memoryview(area.memory), staging.await_file, area.checksums)
                written.extend(io.write_files(folder, snapshot, source, self._earlier))

        try:
            in_threads(lambda task: task(), [seal, write])
        except NotFinite as error:
            return _Result({}, error)
        return _Result(io.checksums(written), checked.result())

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


# On GPUs, snapshots are spaced so that their work in the background takes a tenth of the time.
_BACKGROUND_WORK_AS_LOST = 0.1


class Saver:
    """One save is in flight at a time. Every rank starts and settles the same ones."""

    def __init__(
        self,
        state: TrainingState,
        ranks: StoreCollectives,
        home: CheckpointDirectory,
        heartbeat: Heartbeat,
        *,
        blocking: bool,
    ) -> None:
        self._state, self._ranks, self._blocking = state, ranks, blocking
        self._heartbeat, self._home = heartbeat, home
        self.areas = StagingPool(home.path)
        self._replicas = ReplicaDedup(ranks)
        self.committer = Committer(ranks, home, self.areas, self._replicas)
        self.job: Future[SaveResult | None] | None = None
        self._serial = 0
        self._copier = ThreadPoolExecutor(1, "resurge-copier")
        self._writer = ThreadPoolExecutor(1, "resurge-writer")
        self._signature: list[Any] = []
        self._items: list[TensorMeta] = []
        self._changes: dict[str, tuple[Any, Any]] = {}
        self._in_dicts: set[int] = set()  # the items that lie in plain dicts
        self._has_saved_in_doubt = False  # with gradients that the loop may turn out to clear
        self._warned_of: set[str] = set()
        self._side_streams = SideStreams()
        self._layout: SavePlan | None = None
        self._courses: dict[bool, CopyPlan] = {}
        self._staging: StagingJob | None = None
        self.updates = OptimizerStepHook(state, self._await_copy)

    @property
    def has_plan(self) -> bool:
        """Whether the ranks know what each saves. It is the same on every rank."""
        return self._layout is not None and not self._replicas.is_stale

    def reserve(self, size: int) -> None:
        """Make memory ready in the background. A save will say so if there is none."""
        with suppress(OSError):
            self.areas.reserve(size, next(iter(self._state.gpus), None))

    @torch.no_grad()
    def prepare(self, extras: dict[str, Any]) -> None:
        """Do in the background what a first save would stall for. The last save must be settled."""
        with self._heartbeat.during(WorkerPhase.SAVING):
            gradients = self.updates.gradients(assume_cleared=True).needed
            leaves, parts, _ = self._take_stock(self._state.capture(gradients), extras)
            marks = self._replicas.fingerprint(self._items, parts)
        gpus = {item.device for item in self._items if item.device.type == "cuda"}
        on_side_streams, local_keys = self._side_streams.after_this_step(gpus), _local_keys(leaves)

        def plan() -> None:
            with on_side_streams():
                self._replicas.plan("the plan for saving", self._items, marks, local_keys)
            layout = self._course(at_once=False).layout
            with suppress(OSError):
                self.areas.reserve(layout.size, layout.gpu)

        self.job = self._writer.submit(plan)

    def start(self, order: SaveRequest) -> None:
        """The last save must be settled."""
        started, was_collecting = time.monotonic(), gc.isenabled()
        self._serial += 1
        gc.disable()  # the many short-lived tuples would set off collections for nothing
        try:
            with self._heartbeat.during(WorkerPhase.SAVING):
                staged = self._stage(order)
        finally:
            if was_collecting:
                gc.enable()
        # Last of all, since from here on the threads compete with us.
        stall = time.monotonic() - started
        checked = self._copier.submit(self._copy_and_check, order, staged, started, stall)
        self.job = self._writer.submit(self.committer.finish, order, staged, checked, started)

    def settle(self) -> SaveResult | None:
        """Wait for the save in flight, if there is one."""
        if self.job is None:
            return None
        with self._heartbeat.during(WorkerPhase.SAVING):
            self.job.exception()  # Ctrl-C in here leaves the job to be waited for again
        job, self.job, self._staging = self.job, None, None
        return job.result()

    def unseal(self) -> None:
        """Keep the launcher from writing out what is in memory."""
        for buffer in self.areas.buffers:
            buffer.unseal()

    def close(self, *, leave_to_launcher: bool) -> None:
        self._copier.shutdown()
        self._writer.shutdown()
        self.updates.close()
        self.areas.close(leave_to_launcher=leave_to_launcher)

    def _await_copy(self) -> None:
        if staging := self._staging:
            with self._heartbeat.during(WorkerPhase.SAVING):
                staging.await_copy()

    @torch.no_grad()
    def _stage(self, order: SaveRequest) -> Staged | OSError:
        gradients, applied, are_in_doubt = self.updates.gradients()
        if self._has_saved_in_doubt and not are_in_doubt:
            self.areas.reconsider()
        self._has_saved_in_doubt = are_in_doubt
        tree, replicas = self._state.capture(gradients), self._replicas
        leaves, parts, pickled = self._take_stock(tree, order.extras)
        if plans := order.must_succeed or replicas.is_stale:
            before, marks = replicas.local_keys, replicas.fingerprint(self._items, parts)
            replicas.plan(order.topic, self._items, marks, _local_keys(leaves))
            if replicas.local_keys != before:
                leaves, parts, pickled = self._take_stock(tree, order.extras)
        # An optimizer in a CUDA graph steps without its hook, and so would not wait for the copy.
        may_defer = self.updates.ended_with_update and not (order.must_succeed or self._blocking)
        course = self._course(at_once=not may_defer)
        notes = Notes(
            recipes=[recipe_of(*pair) for pair in leaves.composites_by_key().items()],
            views=find_views(parts, self._in_dicts),
            rebound=self._state.origins.rebound(parts),
            changes=self._changes,
            applied=applied,
        )
        outline = course.layout.entries + pickle_notes(notes) + pickled
        small_files = {outline_name(self._ranks.rank): outline}
        ranges: list[dcp_format.ValueRange] = []
        if self._ranks.rank == 0:
            small_files[dcp_format.VALUES_FILE], ranges = dcp_format.encode_values(leaves.values)
        try:
            area = self.areas.next(course.layout)
        except OSError as error:  # the other ranks learn of it at the meeting
            return error
        self._staging = StagingJob(
            course, area, leaves.tensors, parts, order.losses, self._side_streams, compare=not plans
        )
        return Staged(self._serial, self._staging, small_files, ranges, plans)

    def _take_stock(
        self, tree: Mapping[str, Any], extras: dict[str, Any]
    ) -> tuple[FlatStateDict, list[torch.Tensor], bytes]:
        """Return the tree's leaves, their local parts, and the pickle of all the rest."""
        leaves = leaves_of(tree, self._replicas.local_keys)
        pickled = pickle_tree((tree, extras), leaves)
        parts = leaves.local_parts()
        groups = [len(each.optimizer.param_groups) for each in self._state.optimizers.values()]
        if (current := [*signature(leaves, parts), groups]) != self._signature:
            self._signature, self._items = current, collect_metadata(leaves, parts, self._state)
            self._in_dicts = {n for n, at in enumerate(leaves.routes) if at[0] in self._state.dicts}
            self._changes = self._state.changes()
            self._warn_of_additions(tree)
        return leaves, parts, pickled

    def _warn_of_additions(self, tree: Mapping[str, Any]) -> None:
        if added := sorted(set(self._state.added_for_good(tree)) - self._warned_of):
            self._warned_of.update(added)
            self._home.warn(
                f"{added[0]} was made after training began, and a restore cannot make it; "
                "to resume from here on, the script must build it before restore()"
            )

    def _course(self, *, at_once: bool) -> CopyPlan:
        layout, groups = self._layout, self._replicas.groups
        if not layout or layout.items is not self._items or layout.groups != groups:
            layout = self._layout = SavePlan(
                self._items, groups, self._ranks.rank, self._ranks.size
            )
            self._courses = {flag: CopyPlan(layout, at_once=flag) for flag in (False, True)}
        return self._courses[at_once]

    def _copy_and_check(
        self, order: SaveRequest, staged: Staged | OSError, started: float, stall: float
    ) -> Checks:
        if isinstance(staged, OSError):
            raise staged
        staging = staged.staging
        try:
            proof = staging.finish()
        except TensorMutatedError as mixed:
            self._blocking = True
            log.warning(
                "%s changed outside an optimizer's step, so a snapshot was dropped and copies "
                "block from now on; pass blocking=True to have that from the start",
                mixed,
            )
            raise
        staging.require_finite(order.manifest.step)
        seconds = lost = time.monotonic() - started  # on CPUs, all of it competes with training
        if staging.is_on_gpus:
            lost = max(
                stall + staging.seconds_lost, staging.seconds_worked * _BACKGROUND_WORK_AS_LOST
            )
        return Checks(proof, seconds, lost)


def _local_keys(leaves: FlatStateDict) -> set[str]:
    return {key_of(found.route) for found in leaves.composites if found.parts.form is Form.LOCAL}
