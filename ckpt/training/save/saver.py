"""Saves the Checkpointer's state, in three stages that each have a thread.

The main thread captures the state and starts the copy to a staging buffer, which stalls training.
The copier thread finishes and checks the copy. The writer thread seals, writes and commits it.
"""

import gc
import math
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from ckpt.ipc import WorkerActivity
from ckpt.storage import io
from ckpt.storage.directory import (
    INDEX,
    VALUES_FILE,
    Checksums,
    Manifest,
    chunk_list_name,
    skeleton_name,
)
from ckpt.storage.io import in_threads
from ckpt.storage.snapshot import ReplicaDigests, Shard, SnapshotId, digests_match
from ckpt.training import dcp_format
from ckpt.training.checkpoint_runtime import CheckpointRuntime, SaveBackend, SaveResult
from ckpt.training.data.resume import DataloaderResume
from ckpt.training.dcp_format import RestoreHints, ValueRange
from ckpt.training.instrumentation import OptimizerStepHook
from ckpt.training.save.plan import (
    IncompleteTensorError,
    LocalIndex,
    SavePlan,
    TensorMeta,
    collect_metadata,
    merge_indexes,
    metadata_signature,
)
from ckpt.training.save.replicas import ReplicaDedup, ReplicaMismatch
from ckpt.training.save.staging import (
    CopyPlan,
    SideStreams,
    StagingJob,
    StagingPool,
    TensorMutatedError,
    await_peer_copy,
)
from ckpt.training.state.in_place import find_views
from ckpt.training.state.objects import TrainingState, get_rng_state
from ckpt.training.state.tensors import (
    CompositeKind,
    FlatStateDict,
    NonFiniteError,
    to_fqn,
)
from slurm_hooks.core.log import log

# On GPUs, snapshots are spaced so that their work in the background takes a tenth of the time.
_BACKGROUND_WORK_AS_LOST = 0.1
_NON_FINITE_STEPS = 16  # by when NaN in the state must have shown in the loss
_Copied = Future["_CopyResult"]


class SaveRequest(NamedTuple):
    """Describes a save or a snapshot that is about to be taken."""

    manifest: Manifest
    started: float
    is_durable: bool
    # It cannot be retried later, so it copies and compares at once instead of in the background.
    must_succeed: bool
    is_loss_applied: bool  # whether the last step's loss has surely reached the weights

    @property
    def op_name(self) -> str:
        """What errors call the collectives of this save."""
        return f"the save of {self.manifest.label}"


class _StagedSave(NamedTuple):
    serial: int
    staging: StagingJob
    files: io.BufferSource
    value_ranges: list[ValueRange]
    is_freshly_planned: bool


class _CopyResult(NamedTuple):
    digests: ReplicaDigests
    seconds: float  # since the save began
    seconds_lost: float  # the part of them that training has lost


class _RankPlan(NamedTuple):
    local_index: LocalIndex | None  # None if rank 0 has it already
    has_new_tensors: bool
    outlives_worker: bool


class _JobPlan(NamedTuple):
    path: Path | None  # None for a snapshot
    time: float  # rank 0's, which ties the ranks' manifests together
    has_new_tensors: bool
    outlives_workers: bool


class _RankResult(NamedTuple):
    files: Checksums
    copy: _CopyResult | NonFiniteError


class Saver(SaveBackend):
    """Takes one save at a time. Every rank makes the same calls, from its main thread."""

    def __init__(
        self,
        runtime: CheckpointRuntime,
        state: TrainingState,
        data: DataloaderResume,
        config: dict[str, str] | None,
        blocking: bool,
    ) -> None:
        self._runtime, self._heartbeat = runtime, runtime.heartbeat
        self._state, self._data, self._config, self._blocking = state, data, config, blocking
        self._per_rank = sorted(state.bound_to_world_size())
        self._pool = StagingPool(runtime.directory.path)
        under_ddp = [name for name, module in state.modules.items() if module.is_under_ddp]
        self._replicas = ReplicaDedup(runtime.collectives, under_ddp, runtime.reporter.warn)
        self._committer = _Committer(runtime, self._pool, self._replicas)
        self.job: Future[SaveResult | None] | None = None  # the save or the plan in flight
        self.is_job_durable = False
        # After this step a spike's review takes the run back, so a save with NaN is only dropped.
        self.tolerates_non_finite_after = math.inf
        self._non_finite_since: int | None = None
        self._serial = 0
        self._copier = ThreadPoolExecutor(1, "resurge-copier")
        self._writer = ThreadPoolExecutor(1, "resurge-writer")
        self._signature: list[Any] = []
        self._metas: list[TensorMeta] = []
        self._changes: dict[str, tuple[Any, Any]] = {}
        self._in_dicts: set[int] = set()  # the indices of the tensors that lie in plain dicts
        self._saved_provisional_gradients = False
        self._warned_of: set[str] = set()
        self._side_streams = SideStreams()
        self._plan: SavePlan | None = None
        self._copy_plans: dict[bool, CopyPlan] = {}
        self._staging: StagingJob | None = None
        self.optimizer_hook = OptimizerStepHook(state, runtime.reporter, self._await_copy)

    def can_snapshot(self) -> bool:
        """Return whether a launcher could use a snapshot, and the buffers are ready for one."""
        return self._committer.all_outlive_workers and not self._pool.pending_allocations

    def has_plan(self) -> bool:
        """Return whether the ranks have agreed which of them saves each tensor."""
        self.wait_for_save()  # or ranks could differ in how far the plan has got
        return self._plan is not None and not self._replicas.is_stale

    def would_drop_gradients(self) -> bool:
        """Return whether FSDP holds unreduced gradients, which it has no way to load back."""
        # What is left after a full update is never applied, and must not hold up saves for good.
        if self.optimizer_hook.have_all_stepped():
            return False
        return any(module.fsdp.has_unreduced_gradients() for module in self._state.modules.values())

    def is_worth_a_snapshot(self) -> bool:
        """Wait for the last one and its copy, and return whether the next would outlive us all."""
        self.wait_for_save(needs_peer_copy=True)
        return self._committer.all_outlive_workers

    def reserve(self, size: int) -> None:
        """Allocate the staging buffers in the background. If that fails, a save will report it."""
        with suppress(OSError):
            self._pool.reserve(size, next(iter(self._state.gpus), None))

    def prepare(self) -> None:
        """Collective: do in the background the planning that a first save would stall for."""
        self.wait_for_save()
        extras = self._extras()
        with self._heartbeat.during(WorkerActivity.SAVING), torch.no_grad():
            gradients = self.optimizer_hook.gradients(assume_cleared=True).needed
            flat, shards, _ = self._flatten(self._state.state_dict(gradients), extras)
            fingerprints = self._replicas.fingerprint(self._metas, shards)
        gpus = {tensor.device for tensor in self._metas if tensor.device.type == "cuda"}
        on_side_streams = self._side_streams.after_this_step(gpus)
        rank_local = _rank_local_fqns(flat)

        def make_plan() -> None:
            with on_side_streams():
                self._replicas.plan("the plan for saving", self._metas, fingerprints, rank_local)
            save_plan = self._copy_plan(at_once=False).save_plan
            with suppress(OSError):
                self._pool.reserve(save_plan.size, save_plan.gpu)

        self.job, self.is_job_durable = self._writer.submit(make_plan), False

    def start(
        self, *, name: str | None = None, is_durable: bool = True, must_succeed: bool = True
    ) -> None:
        """Collective: stage the state, and hand it to the background threads."""
        self.wait_for_save()
        modules = list(self._state.modules)
        manifest = self._runtime.new_manifest(name=name, config=self._config, modules=modules)
        self._warn_if_inexact(manifest.label, must_succeed)
        extras, was_collecting = self._extras(), gc.isenabled()
        is_applied = self.optimizer_hook.ended_with_applied_loss
        request = SaveRequest(manifest, time.monotonic(), is_durable, must_succeed, is_applied)
        self._serial += 1
        gc.disable()  # the many short-lived tuples would set off collections for nothing
        try:
            with self._heartbeat.during(WorkerActivity.SAVING):
                staged = self._stage(request, extras)
        finally:
            if was_collecting:
                gc.enable()
        # Last of all, since from here on the threads compete with us.
        stall = time.monotonic() - request.started
        copied = self._copier.submit(self._copy_and_check, request, staged, stall)
        self.job = self._writer.submit(self._committer.run, request, staged, copied)
        self.is_job_durable = is_durable

    def save_now(self) -> None:
        self.start()
        self.wait_for_save()

    def wait_for_save(self, *, needs_peer_copy: bool = False) -> None:
        if self.job is None:
            return
        if not needs_peer_copy:
            self._committer.is_awaited.set()
        with self._heartbeat.during(WorkerActivity.SAVING):
            self.job.exception()  # Ctrl-C in here leaves the job to be waited for again
        job, self.job, self._staging = self.job, None, None
        self._committer.is_awaited.clear()
        try:
            result = job.result()
        except NonFiniteError as error:
            since = self._non_finite_since = self._non_finite_since or error.step
            if self.tolerates_non_finite_after < error.step < since + _NON_FINITE_STEPS:
                manifest = Manifest(step=error.step, world_size=self._runtime.collectives.size)
                self._runtime.record_result(SaveResult(manifest, self.is_job_durable, error=error))
                return
            self._pool.unseal()  # the snapshot before was close to going wrong too
            self._runtime.record_crash(error)
            raise
        if result:
            self._runtime.record_result(result)

    def discard_unsaved(self) -> None:
        """Forget the snapshots and the losses of a state that a restore has replaced."""
        self._pool.unseal()
        self._runtime.losses.forget()

    def discard_snapshots_after(self, step: int) -> None:
        """Forget the snapshots of later steps."""
        self._pool.unseal(after=step)

    def shut_down(self, *, leave_to_launcher: bool) -> bool:
        leave_to_launcher &= self._pool.is_launcher_owned
        self._committer.is_awaited.set()
        self._copier.shutdown()
        self._writer.shutdown()
        self.optimizer_hook.close()
        self._pool.close(leave_to_launcher=leave_to_launcher)
        return leave_to_launcher

    def _await_copy(self) -> None:
        if staging := self._staging:
            with self._heartbeat.during(WorkerActivity.SAVING):
                staging.await_copy()

    def _extras(self) -> dict[str, Any]:
        """Return what is saved beside the script's own state, for `CheckpointLoader._apply`."""
        return {
            "rng": get_rng_state(self._state.gpus),
            "epochs": self._data.state_dict(),
            "per_rank": self._per_rank,
            "gradients": self.optimizer_hook.policies(),
            "spikes": self._runtime.spikes.state_dict(),
            "accelerators": self._state.accelerators.state(),
        }

    def _warn_if_inexact(self, label: str, must_succeed: bool) -> None:
        if not self._data.is_at_epoch_end:
            self.optimizer_hook.check_save(label, is_mid_batch=self._data.awaits_step)
        if must_succeed and self.would_drop_gradients():
            self._runtime.reporter.warn(
                f"{label} lacks the gradients that FSDP has not reduced yet, so a run "
                "that resumes from it drops those micro-batches; save after an optimizer's step"
            )

    @torch.no_grad()
    def _stage(self, request: SaveRequest, extras: dict[str, Any]) -> _StagedSave | OSError:
        gradients, applied, is_provisional = self.optimizer_hook.gradients()
        if self._saved_provisional_gradients and not is_provisional:
            self._pool.reset_fallback()
        self._saved_provisional_gradients = is_provisional
        state_dict, replicas = self._state.state_dict(gradients), self._replicas
        flat, shards, pickled = self._flatten(state_dict, extras)
        if replan := request.must_succeed or replicas.is_stale:
            before = replicas.rank_local_fqns
            fingerprints = replicas.fingerprint(self._metas, shards)
            replicas.plan(request.op_name, self._metas, fingerprints, _rank_local_fqns(flat))
            if replicas.rank_local_fqns != before:
                flat, shards, pickled = self._flatten(state_dict, extras)
        # An optimizer in a CUDA graph steps without its hook, and so would not wait for the copy.
        is_hooked = self.optimizer_hook.ended_with_update
        copy_plan = self._copy_plan(at_once=request.must_succeed or self._blocking or not is_hooked)
        hints = RestoreHints(
            composite_entries=[
                dcp_format.composite_entry(*pair) for pair in flat.composites_by_fqn().items()
            ],
            views=find_views(shards, self._in_dicts),
            rebound=self._state.initial_objects.rebound(shards),
            changes=self._changes,
            applied=applied,
        )
        rank = self._runtime.collectives.rank
        skeleton = copy_plan.save_plan.entries + dcp_format.pickle_hints(hints) + pickled
        small_files = {skeleton_name(rank): skeleton}
        if chunk_list := copy_plan.save_plan.chunk_list:
            small_files[chunk_list_name(rank)] = chunk_list
        ranges: list[ValueRange] = []
        if rank == 0:
            small_files[VALUES_FILE], ranges = dcp_format.encode_values(flat.values)
        try:
            buffer = self._pool.acquire(copy_plan.save_plan.size, copy_plan.save_plan.gpu)
            buffer.lay_out(copy_plan.save_plan)
        except OSError as error:  # the writer thread raises it on all ranks, in its collective
            return error
        self._staging = StagingJob(
            copy_plan,
            buffer,
            flat.tensors,
            shards,
            self._runtime.losses,
            self._side_streams,
            compare=not replan,
        )
        extents, await_file = copy_plan.save_plan.extents, self._staging.await_file
        files = io.BufferSource(memoryview(buffer.memory), extents, buffer.checksums, await_file)
        for name, text in small_files.items():
            files.add_small_file(name, text)
        return _StagedSave(self._serial, self._staging, files, ranges, replan)

    def _flatten(
        self, state_dict: Mapping[str, Any], extras: dict[str, Any]
    ) -> tuple[FlatStateDict, list[torch.Tensor], bytes]:
        """Return the flat state dict, its local tensors, and the pickle of all the rest."""
        flat = FlatStateDict(state_dict, self._replicas.rank_local_fqns)
        pickled = dcp_format.pickle_state_dict((state_dict, extras), flat)
        shards = flat.local_tensors()
        groups = [len(each.optimizer.param_groups) for each in self._state.optimizers.values()]
        if (current := [*metadata_signature(flat, shards), groups]) != self._signature:
            self._signature, self._metas = current, collect_metadata(flat, shards, self._state)
            self._in_dicts = {n for n, at in enumerate(flat.paths) if at[0] in self._state.dicts}
            self._changes = self._state.changes()
            added = sorted(set(self._state.unrestorable_additions(state_dict)) - self._warned_of)
            if added:
                self._warned_of.update(added)
                self._runtime.reporter.warn(
                    f"{added[0]} was made after training began, and a restore cannot make it; "
                    "to resume from here on, the script must build it before restore()"
                )
        return flat, shards, pickled

    def _copy_plan(self, *, at_once: bool) -> CopyPlan:
        plan, groups, ranks = self._plan, self._replicas.groups, self._runtime.collectives
        if not plan or plan.metas is not self._metas or plan.groups != groups:
            plan = self._plan = SavePlan(self._metas, groups, ranks.rank, ranks.size)
            self._copy_plans = {flag: CopyPlan(plan, at_once=flag) for flag in (False, True)}
        return self._copy_plans[at_once]

    def _copy_and_check(
        self, request: SaveRequest, staged: _StagedSave | OSError, stall: float
    ) -> _CopyResult:
        """Finish the copy, check that it is finite, and checksum it, in the copier thread."""
        staging = _unwrap(staged).staging
        try:
            digests = staging.finish()
        except TensorMutatedError as error:
            self._blocking = True
            log.warning(
                "%s changed outside an optimizer's step, so a snapshot was dropped and copies "
                "block from now on; pass blocking=True to have that from the start",
                error,
            )
            raise
        staging.require_finite(request.manifest.step, is_loss_applied=request.is_loss_applied)
        in_threads(_unwrap(staged).files.file, staging.save_plan.extents)  # for their checksums
        seconds = lost = time.monotonic() - request.started  # on CPUs, all of it is lost
        if staging.is_on_gpus:
            background = staging.seconds_worked * _BACKGROUND_WORK_AS_LOST
            lost = max(stall + staging.seconds_lost, background)
        return _CopyResult(digests, seconds, lost)


class _Committer:
    """Takes a staged save through two collectives, begin and commit, in the writer thread."""

    def __init__(
        self, runtime: CheckpointRuntime, pool: StagingPool, replicas: ReplicaDedup
    ) -> None:
        self._runtime, self._directory = runtime, runtime.directory
        self._pool, self._replicas = pool, replicas
        self.all_outlive_workers = pool.is_launcher_owned  # whether every rank's buffers do
        self.is_awaited = threading.Event()  # so a snapshot does not wait for its peer copy
        self._sent_plan: SavePlan | None = None
        self._previous: io.PreviousSave | None = None
        self._written: list[io.WrittenFile] = []  # by this rank, in the latest durable save
        # On rank 0: each rank's part of DCP's index, and the index for the last value ranges
        self._local_indexes: dict[int, LocalIndex] = {}
        self._index: tuple[list[ValueRange] | None, bytes] = None, b""

    def run(
        self, request: SaveRequest, staged: _StagedSave | OSError, copied: _Copied
    ) -> SaveResult:
        """Collective: seal the snapshot and, for a durable save, write and commit it."""
        collectives = self._runtime.collectives
        try:
            begun = collectives.gather_broadcast(
                request.op_name,
                lambda: self._rank_plan(_unwrap(staged)),
                lambda plans: self._begin(request, _unwrap(staged), plans),
            )
            self._replicas.is_stale = begun.has_new_tensors
            self.all_outlive_workers = begun.outlives_workers
            manifest = msgspec.structs.replace(request.manifest, time=begun.time)
            request = request._replace(manifest=manifest)
            self._sent_plan = _unwrap(staged).staging.save_plan
            final_path, cost, lost = collectives.gather_broadcast(
                request.op_name,
                lambda: self._seal_and_write(request, _unwrap(staged), copied, begun.path),
                partial(self._commit, request),
                uses_storage=True,
            )
            if final_path:
                self._previous = io.PreviousSave(final_path, self._written)
            if request.manifest.name is None:
                self._pool.rotate(discard_older=request.is_durable)
            return SaveResult(request.manifest, request.is_durable, cost, lost)
        except (OSError, TensorMutatedError, ReplicaMismatch) as error:
            self._replicas.is_stale |= isinstance(error, ReplicaMismatch)
            return self._runtime.abort_save(request.manifest, error, is_durable=request.is_durable)
        except NonFiniteError:
            self._directory.sweep()
            raise
        finally:
            copied.exception()  # waits for the copier, since the next save reuses the buffer
            self._pool.release()

    def _rank_plan(self, staged: _StagedSave) -> _RankPlan:
        plan = staged.staging.save_plan
        index = None if plan is self._sent_plan else plan.local_index
        return _RankPlan(
            index, self._replicas.has_new_candidates(plan.metas), self._pool.is_launcher_owned
        )

    def _begin(self, request: SaveRequest, staged: _StagedSave, plans: list[_RankPlan]) -> _JobPlan:
        """Rank 0: merge the ranks' plans into DCP's index, and begin the commit."""
        if changed := {rank: p.local_index for rank, p in enumerate(plans) if p.local_index}:
            self._local_indexes |= changed
            self._index = None, b""
        if (ranges := staged.value_ranges) != self._index[0]:
            try:
                tensors = merge_indexes([self._local_indexes[rank] for rank in range(len(plans))])
            except IncompleteTensorError:
                if staged.is_freshly_planned:
                    raise
                raise ReplicaMismatch from None
            self._index = ranges, dcp_format.encode_index(tensors, ranges)
        staged.files.add_small_file(INDEX, self._index[1])
        path = self._directory.begin(request.manifest) if request.is_durable else None
        is_stale = any(plan.has_new_tensors for plan in plans)
        outlives_workers = all(plan.outlives_worker for plan in plans)
        return _JobPlan(path, request.manifest.time, is_stale, outlives_workers)

    def _seal_and_write(
        self, request: SaveRequest, staged: _StagedSave, copied: _Copied, path: Path | None
    ) -> _RankResult:
        """Do both at once: the seal does not wait for the write, nor the write for the checks."""

        def write() -> None:
            if path:
                files = io.write_files(path, staged.files, self._previous)
                rank = self._runtime.collectives.rank
                listing = io.write_rank_manifest(path, request.manifest, rank, files)
                self._written = [*files, listing]

        def seal() -> None:
            self._seal(request, staged, copied)

        try:
            in_threads(lambda task: task(), [seal, write])
        except NonFiniteError as error:
            return _RankResult({}, error)
        if not path:
            await_peer_copy(self.is_awaited)
        return _RankResult(io.checksums(self._written) if path else {}, copied.result())

    def _seal(self, request: SaveRequest, staged: _StagedSave, copied: _Copied) -> None:
        digests, manifest, files = copied.result().digests, request.manifest, staged.files
        target, rank = staged.staging.destination, self._runtime.collectives.rank
        small = target.buffer.append(files.small_files, len(target.memory))
        token = self._directory.writer.token
        shard = Shard(
            id=SnapshotId(manifest.step, staged.serial, token, manifest.world_size),
            rank=rank,
            destination=self._directory.destination(manifest),
            extents=staged.staging.save_plan.extents | small,
            checksums={name: files.file(name)[1] for name in files.names},
            digests=digests,
        )
        self._pool.seal(target, shard)

    def _commit(
        self, request: SaveRequest, results: list[_RankResult]
    ) -> tuple[Path | None, float, float]:
        """Rank 0: commit if all copies are sound. Return the final path, and the two costs."""
        if errors := [result.copy for result in results if isinstance(result.copy, NonFiniteError)]:
            raise min(errors, key=lambda error: error.since or math.inf)  # where it began
        copies = [result.copy for result in results if isinstance(result.copy, _CopyResult)]
        if not digests_match(copy.digests for copy in copies):
            raise ReplicaMismatch
        checksums = (result.files for result in results)
        path = self._directory.commit(checksums, request.started) if request.is_durable else None
        cost = max(copy.seconds for copy in copies)
        return path, cost, max(copy.seconds_lost for copy in copies)


def _unwrap(staged: _StagedSave | OSError) -> _StagedSave:
    if isinstance(staged, OSError):
        raise staged
    return staged


def _rank_local_fqns(flat: FlatStateDict) -> set[str]:
    return {to_fqn(c.path) for c in flat.composites if c.parts.kind is CompositeKind.RANK_LOCAL}
