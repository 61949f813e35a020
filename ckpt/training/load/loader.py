"""Loads a checkpoint into the script's objects, after checking that it is this run's."""

from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from ckpt.ipc import node_buffers
from ckpt.runs.identity import config_difference
from ckpt.storage.directory import Checkpoint, CorruptCheckpoint, Manifest, resolve_checkpoint
from ckpt.storage.memory_limit import local_rank
from ckpt.storage.node_cache import NodeCache
from ckpt.training.checkpoint_runtime import CheckpointRuntime
from ckpt.training.data.resume import DataloaderResume
from ckpt.training.instrumentation import OptimizerStepHook
from ckpt.training.load.reader import CheckpointReader, NativeDcpReader, open_checkpoint
from ckpt.training.load.state_dict import LoadedState, load_native_dcp, load_state, load_weights
from ckpt.training.save.plan import saved_buffer_size
from ckpt.training.state.modules import param_groups_in
from ckpt.training.state.objects import TrainingState, set_rng_state
from ckpt.training.state.tensors import FlatStateDict, to_fqn
from ckpt.transfer import SnapshotReader
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.log import log

T = TypeVar("T")
# Plain values as text, by key, and whether each is surely a setting and not the run's progress
_Hyperparameters = dict[str, tuple[str, bool]]
_MAX_SHOWN = 3


class _ReadCheckpoint(NamedTuple):
    step: int
    contents: LoadedState
    manifest: Manifest | None = None  # a native DCP checkpoint has none
    warning: str | None = None


class CheckpointLoader:
    """Restores the Checkpointer's state. Every rank must call each public method."""

    def __init__(
        self,
        runtime: CheckpointRuntime,
        state: TrainingState,
        data: DataloaderResume,
        optimizer_hook: OptimizerStepHook,
        config: dict[str, str] | None,
        allow_config_change: bool,
    ) -> None:
        self._collectives, self._directory = runtime.collectives, runtime.directory
        self._rank, self._world_size = runtime.collectives.rank, runtime.collectives.size
        self._reporter, self._state, self._data = runtime.reporter, state, data
        self._runtime, self._optimizer_hook = runtime, optimizer_hook
        self._config, self._allow_config_change = config, allow_config_change
        self.local_bytes = 0  # what this rank wrote of the checkpoint that the run resumed from

    def load_snapshot(self) -> int | None:
        """Load the snapshot that the launchers hold, if there is one, and return its step."""
        if not (offer := self._directory.offer):
            return None

        def elect(proposal: bytes) -> bytes:
            messages = self._collectives.connect("node-cache", for_main_thread=True)
            return messages.put_if_absent(str(self._rank - local_rank()), proposal)

        def read() -> _ReadCheckpoint:
            with closing(SnapshotReader(offer, node_buffers(), self._rank, cache)) as blocks:
                return self._read_ours(CheckpointReader(blocks), is_resume=True)

        try:
            with closing(NodeCache(elect)) as cache:  # until the slowest rank has read it
                found = self._collectives.run_on_all("restore()", read)
        except CorruptCheckpoint as error:
            self._directory.fall_back_to_disk(error)
            return None
        self._apply(found)
        self._directory.accept_offer(found.step)
        return found.step

    def load_newest(self) -> int | None:
        """Load the newest valid checkpoint, and return its step, or None if there is none."""
        read = self._directory.load_newest(lambda found: self._read(found, is_resume=True))
        if read is None:
            return None
        self._apply(read)
        self._directory.report_restored(read.step, read.manifest.run if read.manifest else None)
        return read.step

    def load_named(self, name: str) -> int:
        """Load the checkpoint with this name, whatever its config, and return its step."""
        op_name = f"restore({name!r})"
        self._directory.decline_offer()
        checkpoint = self._collectives.run_on_rank0(op_name, lambda: self._directory.find(name))
        read = self._run_on_all(op_name, checkpoint.path, lambda: self._read(checkpoint))
        self._apply(read)
        if self._rank == 0:
            log.info("restored step %d from %s", read.step, checkpoint.path)
        return read.step

    def load_initial_weights(self, source: Path) -> None:
        """Load only the modules, from the checkpoint that `init_from=` names."""
        path = self._collectives.run_on_rank0("init_from=", lambda: resolve_checkpoint(source))
        loaded = self._run_on_all("init_from=", path, lambda: self._read_weights(path))
        self._state.load_state_dict(loaded.state_dict, loaded.hints)
        if self._rank == 0:
            log.info("starting from the weights in %s", path)

    def _run_on_all(self, op_name: str, path: Path, read: Callable[[], T]) -> T:
        try:
            return self._collectives.run_on_all(op_name, read)
        except CorruptCheckpoint as error:
            raise ResurgeError(f"{path} is corrupt ({error}); use another checkpoint") from None

    def _read_weights(self, path: Path) -> LoadedState:
        return load_weights(
            open_checkpoint(path, self._rank), self._state, self._rank, self._world_size
        )

    def _read(self, checkpoint: Checkpoint, *, is_resume: bool = False) -> _ReadCheckpoint:
        reader = open_checkpoint(checkpoint.path, self._rank)
        if isinstance(reader, NativeDcpReader):
            return _ReadCheckpoint(checkpoint.step or 0, load_native_dcp(reader, self._state))
        reader.manifest.require_step(checkpoint.step)
        return self._read_ours(reader, is_resume=is_resume)

    def _read_ours(self, reader: CheckpointReader, *, is_resume: bool) -> _ReadCheckpoint:
        manifest, built, warning = reader.manifest, None, None
        if is_resume and self._rank == 0:  # whose config was saved
            self._directory.require_same_run(reader.path, manifest)
            if difference := config_difference(manifest.config, self._config):
                if manifest.run and not self._allow_config_change:  # a fork is a new run
                    raise ResurgeError(
                        f"the config differs from that of {reader.path} ({difference}); use a "
                        "new directory, or pass allow_config_change=True"
                    )
                built = _hyperparameters(self._state.state_dict({}), self._state)
        reader.blocks.check_files(self._rank, self._world_size)
        contents = load_state(
            reader, self._state, self._rank, self._world_size, may_add=self._allow_config_change
        )
        if built is not None:
            restored = _hyperparameters(contents.state_dict, self._state)
            warning = _config_warning(manifest.config or {}, self._config or {}, restored, built)
        if manifest.world_size == self._world_size:
            self.local_bytes = saved_buffer_size(reader.blocks.files_of(self._rank))
        return _ReadCheckpoint(manifest.step, contents, manifest, warning)

    def _apply(self, read: _ReadCheckpoint) -> None:
        state_dict, hints, read_tensors, extras = read.contents
        self._state.load_state_dict(state_dict, hints, read_tensors)
        self._optimizer_hook.restore(state_dict, hints, (extras or {}).get("gradients", {}))
        if read.warning:
            self._reporter.warn(read.warning)
        for name in (name for name in self._state.objects if name not in state_dict):
            self._reporter.warn(f"the checkpoint has no {name!r}, so that starts as it was built")
        if extras is None or read.manifest is None:
            return
        saved_size = read.manifest.world_size
        if was_resized := saved_size != self._world_size:
            self._reporter.warn(
                f"the world size was {saved_size} and is {self._world_size}; each rank r "
                f"takes the state of rank r mod {saved_size} unless it is sharded"
            )
        if self._rank < saved_size:  # a new rank must not repeat another's random numbers
            set_rng_state(extras["rng"], self._state.gpus)
        if "spikes" in extras:
            self._runtime.spikes.load_state_dict(extras["spikes"])
        self._state.accelerators.load(extras.get("accelerators", []))
        self._data.load_state_dict(extras["epochs"], was_resized=was_resized)


def _hyperparameters(state_dict: Mapping[str, Any], state: TrainingState) -> _Hyperparameters:
    others = {
        n: state_dict.get(n) for n in state.objects if n not in {*state.modules, *state.optimizers}
    }
    found = {
        to_fqn(key_path): (repr(value), False)
        for key_path, value in FlatStateDict(others, decompose=False).values
        if isinstance(value, int | float | str)
    }
    for name in (name for name in state.optimizers if param_groups_in(state_dict.get(name, {}))):
        for number, group in enumerate(state_dict[name]["param_groups"]):
            # A scheduler keeps the learning rate that it was given as initial_lr.
            progress = {"params", "param_names", *(["lr"] if "initial_lr" in group else [])}
            for field in (field for field in group if field not in progress):
                value = group[field].tolist() if torch.is_tensor(group[field]) else group[field]
                found[f"{name}.param_groups[{number}][{field!r}]"] = repr(value), True
    return found


def _config_warning(
    old: dict[str, str], new: dict[str, str], restored: _Hyperparameters, built: _Hyperparameters
) -> str:
    """Say which values apply after the config has changed from `old` to `new`.

    A restore overwrites what the script has `built` into its optimizers and schedulers, so a new
    learning rate in the config does not by itself reach them.
    """
    changes = {(old[key], new[key]) for key in old.keys() & new.keys()}
    overridden = [
        f"{key} = {value} (not {built[key][0]})"
        for key, (value, is_setting) in restored.items()
        if key in built
        and value != built[key][0]
        and (is_setting or (value, built[key][0]) in changes)
    ]
    text = f"the config has changed ({config_difference(old, new)})"
    if not overridden:
        return f"{text}; the new values are in force, except where the restored state holds them"
    more = f", and {len(overridden) - _MAX_SHOWN} more" if len(overridden) > _MAX_SHOWN else ""
    shown = ", ".join(overridden[:_MAX_SHOWN]) + more
    return (
        f"{text}, but the checkpoint's values stay in force: {shown}; "
        "to change one, set it after restore(), and a scheduler's base_lrs with it"
    )
