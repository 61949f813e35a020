"""Supports the callbacks: a framework writes each checkpoint's files, and Resurge commits them."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ckpt.diagnosis.classify import classify
from ckpt.ipc import WorkerActivity, own_status_block
from ckpt.runs import identity
from ckpt.runs.job_context import CurrentRun, config_or_defaults
from ckpt.storage import io
from ckpt.storage.directory import (
    Checkpoint,
    Manifest,
    read_manifest,
    revalidate,
    skeleton_name,
    steps,
)
from ckpt.storage.layouts import ExternalCheckpoint
from ckpt.storage.rollbacks import AbandonedSteps
from ckpt.storage.save_interval import Interval, SaveKind
from ckpt.training.checkpoint_directory import run_id_in
from ckpt.training.checkpoint_runtime import (
    CheckpointRuntime,
    RuntimeOptions,
    SaveBackend,
    SaveResult,
)
from ckpt.training.frameworks.async_saver import AsyncSaver, CannotStage
from ckpt.training.heartbeat import report_progress
from ckpt.training.runtime import RankState
from ckpt.training.state.tensors import NonFiniteError, non_finite_fqns, to_local
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.log import log


class CallbackBase:
    """Holds what both callbacks share: the Checkpointer's arguments, and the run's id."""

    _framework: str  # as manifests name it

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        every: int | str = "auto",
        snapshot_every: int | str = "auto",
        keep: int = 3,
        keep_every: int | None = None,
    ) -> None:
        options = RuntimeOptions.parse(directory, every, keep, keep_every)
        interval = Interval.parse(snapshot_every, "snapshot_every")
        self._checkpointer = ExternalCheckpointer(
            options, interval, self._framework, self._finalize
        )
        self._overrides = Overrides()

    @property
    def run_id(self) -> str:
        """Return an id that is the same in every attempt, and differs between an array's tasks."""
        return self._checkpointer.run_id

    def _finalize(self, path: Path) -> None:
        """Complete a directory, once all ranks that share it have written into it."""


class ExternalCheckpointer(SaveBackend):
    """Drives a `CheckpointRuntime` from a framework's hooks, and has the framework write the saves.

    Every rank must call every method, in the same order, except `enter_phase` and `exit_phase`.
    """

    _runtime: CheckpointRuntime  # from `open` on
    _model: torch.nn.Module  # from `begin` on
    _write: Callable[[Path], None]

    def __init__(
        self,
        options: RuntimeOptions,
        snapshot_every: Interval,
        framework: str,
        finalize: Callable[[Path], None],
    ) -> None:
        self._options, self._framework, self._finalize = options, framework, finalize
        self._snapshot_every = snapshot_every
        self._saver: AsyncSaver | None = None  # None while all saves block
        self._job_run: identity.RunId | None = None
        self._phase = ExitStack()
        self._loss: torch.Tensor | None = None  # of the step so far
        # Finds the newest checkpoint that the framework wrote, to resume from it if ours is older.
        self.find_theirs: Callable[[], ExternalCheckpoint | None] | None = None
        self.adopted: Path | None = None  # that one, if `open` has chosen it
        self.is_save_requested = False  # on every rank: the next `on_step` saves, and waits

    @property
    def is_open(self) -> bool:
        """Whether `open()` has been called, and training has not ended."""
        return hasattr(self, "_runtime") and self._runtime.state is not RankState.CLOSED

    @property
    def run_id(self) -> str:
        """Return the run's id, even before there is a process group, as trackers need it then."""
        if hasattr(self, "_runtime"):
            return self._runtime.directory.run_id
        if not self._job_run:
            self._job_run = identity.run_id(CurrentRun(config_or_defaults(), create=False).record)
        path = identity.expand_path(self._options.directory, self._job_run)
        return run_id_in(path, self._job_run)

    def open(self) -> Path | None:
        """Acquire the directory's lease, and return our checkpoint to resume from, if any."""
        if self.is_open:
            self._runtime.close()
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise ResurgeError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but the trainer is not distributed; "
                "give it a device for each rank, or start one process"
            )
        self._runtime = runtime = CheckpointRuntime(self._options, run=self._job_run)
        runtime.backend = self
        with self.aborting_on_error(), runtime.heartbeat.during(WorkerActivity.PHASE):
            runtime.acquire_lease()  # the launchers first write out the snapshot that they hold
            if theirs := runtime.collectives.run_on_rank0("restore()", self._find_newer):
                self.adopted, own_status_block().must_resume = theirs.path, False
                runtime.on_restored(theirs.step or 0)
                return None
            checkpoint = runtime.directory.load_newest(self._verify)
        if checkpoint is None:
            return None
        runtime.on_restored(checkpoint.step or 0)
        return checkpoint.path

    def begin(
        self, step: int, model: torch.nn.Module, write: Callable[[Path], None], *, can_stage: bool
    ) -> None:
        """Begin training at `step`. To save, every rank will call `write` with a directory.

        With `can_stage`, that may be a directory in memory, which no other rank sees.
        """
        runtime, self._model, self._write = self._runtime, model, write
        if runtime.state is RankState.RESTORED:
            if step != runtime.step:
                raise ResurgeError(
                    f"{runtime.directory.path} holds step {runtime.step}, but the trainer is at "
                    f"step {step}; resume from the checkpoint that the callback has chosen"
                )
            runtime.directory.report_restored(step, source=self.adopted)
        runtime.step, self._loss = step, None
        runtime.heartbeat.watch([model])
        if can_stage:
            runtime.pace_snapshots(self._snapshot_every)
            self._saver = AsyncSaver(runtime, self._write_own_files)
        elif self._snapshot_every != Interval():
            runtime.reporter.warn(
                "snapshot_every= has no effect, since this trainer can save only straight to disk"
            )
        runtime.begin_training()

    def expect_steps(self, total: float) -> None:
        """Take the step at which training will end. Unless it is positive and finite, ignore it."""
        self._runtime.heartbeat.expect_steps(int(total) if 0 < total < sys.maxsize else None)

    def add_loss(self, loss: object) -> None:
        """Add one batch's share to the loss of the current step, if it is a tensor."""
        if isinstance(loss, torch.Tensor):
            share = to_local(loss.detach()).float().mean()
            self._loss = share if self._loss is None else self._loss + share

    def on_step(self, step: int, *, is_last: bool = False) -> None:
        """Save if that is due, and exit if asked to. Call it where a resume would be exact."""
        runtime = self._runtime
        self.exit_phase()
        if step == runtime.step:
            return
        with self.aborting_on_error():
            loss, self._loss = self._loss, None
            runtime.on_step(step, loss)
            action = self._next_action()
            if is_last:
                runtime.save_final()
            elif action is SaveKind.EXIT or self.is_save_requested:
                self.save_now()
            elif action:
                has_started = self._start(is_durable=action is SaveKind.SAVE)
                if action is SaveKind.SAVE and not has_started:
                    self.save_now()
        if action is SaveKind.EXIT and not is_last:
            runtime.exit_after_save()

    def enter_phase(self, name: str) -> None:
        """Expect no steps until `exit_phase` or `on_step`. Each call counts as progress."""
        if self.is_open:
            self.exit_phase()
            self._phase.enter_context(self._runtime.heartbeat.phase(name))

    def exit_phase(self) -> None:
        """Expect steps again."""
        self._phase.close()
        report_progress()

    def rank_file(self, checkpoint: Path) -> Path:
        """Return the file for what this rank saves beside the framework's own files."""
        return checkpoint / skeleton_name(self._runtime.collectives.rank)

    def finish(self) -> None:
        """Close after training has ended on every rank."""
        if self.is_open:
            with self.aborting_on_error():
                self.wait_for_save()  # training that stops early has no final save to wait in
            self._runtime.finish()

    def abort(self, error: BaseException) -> None:
        """Close after an exception, without saving."""
        if self.is_open:
            if isinstance(error, NonFiniteError):
                self._discard_snapshots()  # the last one was close to going wrong too
            self._runtime.abort(error)

    @contextmanager
    def aborting_on_error(self) -> Iterator[None]:
        """Call `abort` if the block raises."""
        try:
            yield
        except BaseException as error:
            self.abort(error)
            raise

    def shut_down(self, *, leave_to_launcher: bool) -> bool:
        self._phase.close()
        return self._close_saver(leave_to_launcher=leave_to_launcher)

    def wait_for_save(self) -> None:
        if self._saver:
            self._saver.wait()

    def save_now(self) -> None:
        self.wait_for_save()
        runtime, started = self._runtime, time.monotonic()
        manifest = runtime.new_manifest(framework=self._framework)
        try:
            with runtime.heartbeat.during(WorkerActivity.SAVING):
                self._write_and_commit(manifest, started)
            cost = time.monotonic() - started
            result = SaveResult(manifest, is_durable=True, cost=cost, snapshot_cost=cost)
            self._discard_snapshots()
        except OSError as error:
            result = runtime.abort_save(manifest, error, is_durable=True)
        self.is_save_requested = False
        runtime.record_result(result)

    def _next_action(self) -> SaveKind:
        runtime, saver = self._runtime, self._saver
        if not saver:
            return runtime.next_action()
        if saver.job and saver.job.done():
            saver.wait()
        # Snapshots at every step may leave no gap, and must not keep a save from falling due.
        is_in_the_way = saver.is_job_durable or not runtime.schedule.pace.every.steps
        return runtime.next_action(
            is_saving=bool(saver.job) and is_in_the_way, can_snapshot=saver.can_snapshot
        )

    def _start(self, *, is_durable: bool) -> bool:
        """Start an asynchronous save or a snapshot, and return whether that was possible."""
        runtime, saver = self._runtime, self._saver
        if not saver:
            return False
        saver.wait(needs_peer_copy=not is_durable)
        if not (is_durable or saver.can_snapshot):
            return False
        manifest, started = runtime.new_manifest(framework=self._framework), time.monotonic()
        try:
            with runtime.heartbeat.during(WorkerActivity.SAVING):
                runtime.collectives.run_on_all(
                    f"the save of {manifest.label}", self._require_finite
                )
                saver.start(manifest, started, is_durable=is_durable)
        except CannotStage as error:
            self._close_saver(leave_to_launcher=False)
            if runtime.collectives.rank == 0:
                log.warning(
                    "cannot stage %s in memory (%s); from now on saves block, and there are no "
                    "snapshots",
                    manifest.label,
                    error,
                )
        self.is_save_requested = False
        return self._saver is not None

    def _discard_snapshots(self) -> None:
        if self._saver:
            self._saver.discard_snapshots()

    def _close_saver(self, *, leave_to_launcher: bool) -> bool:
        saver, self._saver = self._saver, None
        return saver.close(leave_to_launcher=leave_to_launcher) if saver else False

    def _write_own_files(self, path: Path) -> None:
        self._write(path)
        self._finalize(path)

    def _find_newer(self) -> ExternalCheckpoint | None:
        theirs = self.find_theirs() if self.find_theirs else None
        root = self._runtime.directory.path
        if not theirs or AbandonedSteps(root).includes(theirs.step or 0, lambda: theirs.time):
            return None
        ours = steps(root)
        return None if ours and (ours[0].step or 0) >= (theirs.step or 0) else theirs

    def _write_and_commit(self, manifest: Manifest, started: float) -> None:
        ranks, directory = self._runtime.collectives, self._runtime.directory
        collective = partial(ranks.gather_broadcast, f"the save of {manifest.label}")
        path: Path = collective(self._require_finite, lambda _: directory.begin(manifest))

        def list_files(_: object) -> list[str]:
            self._finalize(path)
            return io.list_files(path)

        names = collective(partial(self._write_files, path), list_files, uses_storage=True)
        checksum = partial(io.checksum_files, path, names[ranks.rank :: ranks.size])
        collective(checksum, lambda sums: directory.commit(sums, started), uses_storage=True)

    @torch.no_grad()
    def _require_finite(self) -> None:
        trained = ((k, p) for k, p in self._model.named_parameters() if p.requires_grad)
        if keys := non_finite_fqns((key, to_local(p)) for key, p in trained):
            raise NonFiniteError(keys[0], self._runtime.step)

    def _write_files(self, path: Path) -> None:
        try:
            revalidate(path.parent)  # the name may have been another checkpoint's a moment ago
            self._write(path)
        except Exception as error:
            if isinstance(error, OSError) or classify(error).cause is not Cause.STORAGE:
                raise
            # Neither torch nor safetensors raises OSError for a full disk.
            raise OSError(str(error)) from None

    def _verify(self, checkpoint: Checkpoint) -> Checkpoint:
        ranks, path = self._runtime.collectives, checkpoint.path
        manifest = read_manifest(path)
        manifest.require_step(checkpoint.step)
        if manifest.framework != self._framework:
            raise ResurgeError(
                f"{path} is in the format of {manifest.framework or 'the Checkpointer'}, "
                f"not of {self._framework}; use another directory"
            )
        self._runtime.directory.require_same_run(checkpoint.path, manifest)
        if manifest.world_size != ranks.size:
            raise ResurgeError(
                f"{path} was saved with a world size of {manifest.world_size}, and this job's "
                f"is {ranks.size}, so {self._framework} would lose its place in the data; run it "
                "on as many ranks as before, or start from it in a new directory"
            )
        io.BlockReader(path, manifest).verify(only=slice(ranks.rank, None, ranks.size))
        return checkpoint


class Overrides(ExitStack):
    """Patches a framework's objects, never their classes, until it is closed."""

    def set(self, owner: object, **attributes: object) -> None:
        """Replace or add attributes of `owner`."""
        own = vars(owner)
        for name, value in attributes.items():
            if name in own:
                self.callback(own.update, {name: own[name]})
            else:
                self.callback(own.pop, name)
            own[name] = value

    def wrap(self, owner: object, method: str, wrapper: Callable[..., Any]) -> None:
        """Replace a method with `wrapper`, which gets the original as its first argument."""
        require_attributes(owner, method)
        self.set(owner, **{method: partial(wrapper, getattr(owner, method))})


def require_release(package: str, oldest: str) -> None:
    """Refuse an imported package that is older than `oldest`. Its pre-releases are accepted."""
    installed = sys.modules[package].__version__
    if _version_numbers(installed) < _version_numbers(oldest):
        raise ResurgeError(
            f"{package} {installed} is too old for Resurge's callback; install {oldest} or newer"
        )


def require_attributes(owner: object, *paths: str) -> None:
    """Refuse a release of the framework in which `owner` lacks one of these dotted names."""
    for path in paths:
        try:
            attrgetter(path)(owner)
        except AttributeError:
            name = getattr(owner, "__name__", type(owner).__name__)
            raise ResurgeError(
                f"this version of {name} has no {path}, which Resurge's callback needs; install "
                "a release that is listed in Resurge's docs/frameworks.md"
            ) from None


def _version_numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
