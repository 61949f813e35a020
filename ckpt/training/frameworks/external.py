"""What the frameworks' callbacks share. The framework writes a checkpoint, and this commits it.

Temporary changes to a framework's objects, and checks that its release allows them.
"""

import math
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

import msgspec
import torch
import torch.distributed as dist

from ckpt.diagnosis.classify import classify
from ckpt.ipc import WorkerPhase, own_status_block
from ckpt.runs import identity
from ckpt.runs.job_context import CurrentRun, config_or_defaults
from ckpt.storage import io
from ckpt.storage.commit import CrashLoopGuard
from ckpt.storage.directory import (
    Checkpoint,
    CorruptCheckpoint,
    Files,
    Manifest,
    outline_name,
    read_manifest,
)
from ckpt.storage.io import BlockReader
from ckpt.training.checkpoint_directory import newest_valid, path_of, run_in
from ckpt.training.collectives import SaveKind
from ckpt.training.runtime import RankRuntime, RuntimeOptions
from ckpt.training.save.saver import SaveRequest, SaveResult
from ckpt.training.state.tensors import Losses, NotFinite, local_part, non_finite
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import EXIT_INTERRUPTED


class Overrides(ExitStack):
    """They last until it is closed, and touch no class."""

    def set(self, owner: object, **attributes: object) -> None:
        own = vars(owner)
        for name, value in attributes.items():
            if name in own:
                self.callback(own.update, {name: own[name]})
            else:
                self.callback(own.pop, name)
            own[name] = value

    def wrap(self, owner: object, method: str, wrapper: Callable[..., Any]) -> None:
        """The wrapper's first argument is the method itself."""
        require_attributes(owner, method)
        self.set(owner, **{method: partial(wrapper, getattr(owner, method))})


def require_release(package: str, oldest: str) -> None:
    """Refuse an imported package that is older than `oldest`. Its pre-releases are accepted."""
    installed = sys.modules[package].__version__
    if _numbers(installed) < _numbers(oldest):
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


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


class ExternalCheckpointer:
    """Every rank calls every method but `pause`, `go_on` and `beat`, in the same order."""

    _runtime: RankRuntime
    _model: torch.nn.Module
    _write: Callable[[Path], None]

    def __init__(
        self, settings: RuntimeOptions, framework: str, tidy: Callable[[Path], None]
    ) -> None:
        """Rank 0 calls `tidy` with a checkpoint's folder once every rank has written its part."""
        self._settings, self._framework, self._tidy = settings, framework, tidy
        self._job_run: identity.RunId | None = None
        self._pause = ExitStack()
        self.is_open = False

    @property
    def run_id(self) -> str:
        """Trackers want it before there is a process group."""
        if hasattr(self, "_session"):
            return self._runtime.directory.run_id
        run = self._job_run = self._job_run or identity.run_id(
            CurrentRun(config_or_defaults(), create=False).record
        )
        return run_in(path_of(self._settings.directory, run), run)

    def open(self) -> Path | None:
        """Take the directory. Return its newest checkpoint in which every byte is as committed."""
        self.close()
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise ResurgeError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but the trainer is not distributed; "
                "give it a device for each rank, or start one process"
            )
        self._runtime = session = RankRuntime(self._settings, run=self._job_run)
        self.is_open, home = True, session.directory
        with self.closing_on_error(), session.heartbeat.during(WorkerPhase.PHASE):
            session.acquire_lease(self._leave)
            found = newest_valid(home.writer, None, session.ranks, home.limits, self._verify)
            step = found[1].step if found else None
            session.ranks.first("the start of training", lambda: home.check_against_record(step))
        if found is None:
            return None
        session.step, session.retries.has_checkpoint = found[1].step, True
        return found[0]

    def begin(self, step: int, model: torch.nn.Module, write: Callable[[Path], None]) -> None:
        """The framework has loaded `step`. `write` has it save into a folder, on every rank."""
        session, self._model, self._write = self._runtime, model, write
        if session.retries.has_checkpoint:
            if step != session.step:
                raise ResurgeError(
                    f"{session.directory.path} holds step {session.step}, but the trainer is at step "
                    f"{step}; resume from the checkpoint that the callback has chosen"
                )
            session.directory.note_restored(step, None)
        session.step = step
        session.heartbeat.watch([model])
        session.begin()

    def reach(self, step: int, *, is_last: bool = False) -> None:
        """Where the framework can save exactly. Saves if that is due, and leaves if asked to."""
        session = self._runtime
        self.exit_phase()
        if step == session.step:
            return
        with self.closing_on_error():
            session.reach(step)
            wish = session.agree()
            if is_last:
                session.insist_on(self._save, self._leave)
                session.retries.require_saved(step)
                CrashLoopGuard(session.directory.path).forget_before(math.inf)
            elif wish:
                self._save()
        if wish is SaveKind.EXIT and not is_last:
            self._leave()

    def enter_phase(self, phase: str) -> None:
        """No steps are to be expected until `go_on` or `reach`. Each call is progress."""
        if self.is_open:
            self.exit_phase()
            own_status_block().write("phase", phase)
            self._pause.enter_context(self._runtime.heartbeat.during(WorkerPhase.PHASE))

    def exit_phase(self) -> None:
        self._pause.close()
        self.beat()

    def beat(self) -> None:
        own_status_block().beats += 1

    def own_file(self, folder: Path) -> Path:
        """For what this rank saves beside the framework's files."""
        return folder / outline_name(self._runtime.ranks.rank)

    def close(self, error: BaseException | None = None) -> None:
        if not self.is_open:
            return
        try:
            if error is not None:
                self._runtime.fail(error)
        finally:
            self._release()

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close(error)
            raise

    def finish(self) -> None:
        """Training has ended on every rank."""
        if self.is_open:
            self._runtime.directory.disown()
            self._runtime.ranks.exit_barrier()
            self._release()

    def _leave(self) -> None:
        self._runtime.leave()
        self._release()
        raise SystemExit(EXIT_INTERRUPTED)

    def _release(self) -> None:
        self.is_open = False
        self._pause.close()
        self._runtime.close()

    def _verify(self, checkpoint: Checkpoint) -> tuple[Path, Manifest]:
        ranks, folder = self._runtime.ranks, checkpoint.path
        manifest = read_manifest(folder)
        if manifest.step != checkpoint.step:
            raise CorruptCheckpoint(f"it holds step {manifest.step}")
        if manifest.framework != self._framework:
            raise ResurgeError(
                f"{folder} is in the format of {manifest.framework or 'the Checkpointer'}, "
                f"not of {self._framework}; use another directory"
            )
        self._runtime.directory.require_own(checkpoint, manifest)
        if manifest.world_size != ranks.size:
            raise ResurgeError(
                f"{folder} was saved with a world size of {manifest.world_size}, and this job's "
                f"is {ranks.size}, so {self._framework} would lose its place in the data; run it "
                "on as many ranks as before, or start from it in a new directory"
            )
        BlockReader(folder, manifest).verify(share=slice(ranks.rank, None, ranks.size))
        return folder, manifest

    def _save(self) -> None:
        session, started = self._runtime, time.monotonic()
        order = SaveRequest(session.manifest(framework=self._framework), {}, Losses(), True, True)
        try:
            with session.heartbeat.during(WorkerPhase.SAVING):
                self._write_and_commit(order, started)
            outcome = SaveResult(order, time.monotonic() - started)
        except OSError as problem:
            session.directory.sweep()
            outcome = SaveResult.failure(order, problem, session.ranks)
        session.retries.note(outcome, session.step)

    def _write_and_commit(self, order: SaveRequest, started: float) -> None:
        ranks, home, topic = self._runtime.ranks, self._runtime.directory, order.topic
        folder = ranks.decide(topic, self._require_finite, lambda _: home.begin(order.manifest))

        def collect(_: object) -> list[str]:
            self._tidy(folder)
            return io.list_files(folder)

        def commit(shares: list[Files]) -> None:
            files = {name: blocks for share in shares for name, blocks in share.items()}
            home.commit(folder, msgspec.structs.replace(order.manifest, files=files), started)

        names = ranks.decide(
            topic, lambda: self._write_or_os_error(folder), collect, uses_storage=True
        )
        own = names[ranks.rank :: ranks.size]
        ranks.decide(topic, lambda: io.checksum_files(folder, own), commit, uses_storage=True)

    @torch.no_grad()
    def _require_finite(self) -> None:
        trained = ((k, p) for k, p in self._model.named_parameters() if p.requires_grad)
        if culprits := non_finite((key, local_part(p)) for key, p in trained):
            raise NotFinite(culprits[0], self._runtime.step)

    def _write_or_os_error(self, folder: Path) -> None:
        """Neither torch nor safetensors raises OSError for a full disk."""
        try:
            self._write(folder)
        except Exception as error:
            if isinstance(error, OSError) or classify(error).cause is not Cause.STORAGE:
                raise
            raise OSError(str(error)) from None
