"""Putting a checkpoint into the script's objects, unless it is another run's.

Saying which value is in force when a run goes on with another config.

A restore overwrites the settings that optimizers and schedulers keep in their state, so a new
learning rate in the config does not by itself reach them.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ckpt.runs import identity
from ckpt.runs.identity import config_difference
from ckpt.storage import directory
from ckpt.storage.directory import Checkpoint, CorruptCheckpoint, Manifest
from ckpt.storage.io import SnapshotBuffer
from ckpt.training.checkpoint_directory import CheckpointDirectory, newest_valid
from ckpt.training.collectives import StoreCollectives
from ckpt.training.data.resume import DataloaderResume
from ckpt.training.instrumentation import OptimizerStepHook
from ckpt.training.load.reader import NativeDcpReader, open_checkpoint
from ckpt.training.load.state_dict import Loaded, load_native_dcp, load_outlined, load_weights
from ckpt.training.save.plan import share_bytes
from ckpt.training.state.modules import groups_in
from ckpt.training.state.objects import TrainingState, get_rng_state, set_rng_state
from ckpt.training.state.tensors import key_of, whole_leaves_of
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.log import log

_SHOWN = 3


def settings_in(tree: Mapping[str, Any], state: TrainingState) -> dict[str, tuple[str, bool]]:
    """Each plain value as text, and whether it is surely a setting and not the run's progress."""
    others = {n: tree[n] for n in state.objects if n not in {*state.modules, *state.optimizers}}
    found = {
        key_of(route): (repr(value), False)
        for route, value in whole_leaves_of(others).values
        if isinstance(value, int | float | str)
    }
    for name in (name for name in state.optimizers if groups_in(tree[name])):
        for number, group in enumerate(tree[name]["param_groups"]):
            # A scheduler keeps the learning rate that it was given as initial_lr.
            progress = {"params", "param_names", *(["lr"] if "initial_lr" in group else [])}
            for field in (field for field in group if field not in progress):
                value = group[field].tolist() if torch.is_tensor(group[field]) else group[field]
                found[f"{name}.param_groups[{number}][{field!r}]"] = repr(value), True
    return found


def describe_change(
    old: Mapping[str, str],
    new: Mapping[str, str],
    restored: Mapping[str, tuple[str, bool]],
    built: Mapping[str, tuple[str, bool]],
) -> str:
    """`old` and `new` are the configs, and `built` has the settings from before the restore."""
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
    more = f", and {len(overridden) - _SHOWN} more" if len(overridden) > _SHOWN else ""
    shown = ", ".join(overridden[:_SHOWN]) + more
    return (
        f"{text}, but the checkpoint's values stay in force: {shown}; "
        "to change one, set it after restore(), and a scheduler's base_lrs with it"
    )


class _Loaded(NamedTuple):
    step: int
    contents: Loaded
    manifest: Manifest | None = None  # a stock checkpoint has none
    warning: str | None = None


class CheckpointLoader:
    """Each public method but `extras` is a meeting."""

    def __init__(
        self,
        state: TrainingState,
        epochs: DataloaderResume,
        updates: OptimizerStepHook,
        ranks: StoreCollectives,
        home: CheckpointDirectory,
    ) -> None:
        self._state, self._dataloaders, self._updates = state, epochs, updates
        self._ranks, self._home = ranks, home
        self._bound_to_world_size = sorted(state.bound_to_world_size())
        self.share_bytes = 0  # of this rank, in the checkpoint that the run has gone on from

    def extras(self) -> dict[str, Any]:
        """What is saved beside the script's own state."""
        return {
            "rng": get_rng_state(self._state.gpus),
            "epochs": self._dataloaders.state(),
            "per_rank": self._bound_to_world_size,
            "gradients": self._updates.habits(),
            "accelerators": self._state.accelerators.state(),
        }

    def newest(
        self, config: dict[str, str] | None, allow_change: bool, buffers: list[SnapshotBuffer]
    ) -> int | None:
        home = self._home

        def load(checkpoint: Checkpoint) -> _Loaded:
            return self._load(checkpoint, buffers, (config, allow_change))

        loaded = newest_valid(home.writer, home.mirror, self._ranks, home.limits, load)
        self._ranks.first("restore()", lambda: home.check_against_record(loaded and loaded.step))
        if loaded is None:
            return None
        self._apply(loaded)
        home.note_restored(loaded.step, loaded.manifest.run if loaded.manifest else None)
        if loaded.manifest and loaded.manifest.world_size == self._ranks.size:
            self.share_bytes = share_bytes(loaded.manifest, self._ranks.rank)
        return loaded.step

    def named(self, name: str, buffers: list[SnapshotBuffer]) -> int:
        topic = f"restore({name!r})"
        checkpoint = self._ranks.first(topic, lambda: self._find(name))
        try:
            loaded = self._ranks.run_on_all(topic, lambda: self._load(checkpoint, buffers, None))
        except CorruptCheckpoint as damage:
            raise ResurgeError(f"{checkpoint.path} is damaged ({damage}); use another") from None
        self._apply(loaded)
        if self._ranks.rank == 0:
            log.info("restored step %d from %s", loaded.step, checkpoint.path)
        return loaded.step

    def weights(self, source: str) -> None:
        folder = self._ranks.first("init_from=", lambda: directory.one_checkpoint(Path(source)))
        try:
            loaded = self._ranks.run_on_all(
                "init_from=",
                lambda: load_weights(
                    open_checkpoint(folder), self._state, self._ranks.rank, self._ranks.size
                ),
            )
        except CorruptCheckpoint as damage:
            raise ResurgeError(f"{folder} is damaged ({damage}); start from another") from None
        self._state.apply(loaded.tree, loaded.notes)
        if self._ranks.rank == 0:
            log.info("starting from the weights in %s", folder)

    def _find(self, name: str) -> Checkpoint:
        home = self._home
        found = directory.checkpoints(home.path)
        if home.mirror and all(checkpoint.label != name for checkpoint in found):
            found += home.mirror.checkpoints()
        checkpoint = next((checkpoint for checkpoint in found if checkpoint.label == name), None)
        if checkpoint is None:
            labels = ", ".join(dict.fromkeys(checkpoint.label for checkpoint in found)) or "none"
            raise ResurgeError(f"{home.path} has no checkpoint called {name!r}; it has {labels}")
        if home.mirror and not checkpoint.path.is_absolute():
            return checkpoint._replace(path=home.fetch(checkpoint))
        return checkpoint

    def _load(
        self,
        checkpoint: Checkpoint,
        buffers: list[SnapshotBuffer],
        expected: tuple[dict[str, str] | None, bool] | None,
    ) -> _Loaded:
        ranks, folder = self._ranks, checkpoint.path
        reader = open_checkpoint(folder, buffers)
        if isinstance(reader, NativeDcpReader):
            return _Loaded(checkpoint.step or 0, load_native_dcp(reader, self._state))
        manifest = reader.manifest
        if checkpoint.step not in (None, manifest.step):
            raise CorruptCheckpoint(f"it holds step {manifest.step}")
        settings = None
        if expected and ranks.rank == 0:  # whose config was saved
            self._home.require_own(checkpoint, manifest)
            if difference := identity.config_difference(manifest.config, expected[0]):
                if not expected[1]:
                    raise ResurgeError(
                        f"the config differs from that of {folder} ({difference}); use a new "
                        "directory, or pass allow_config_change=True"
                    )
                settings = settings_in(self._state.capture({}), self._state)
        reader.check_files(ranks.rank, ranks.size)
        contents, warning = load_outlined(reader, self._state, ranks.rank, ranks.size), None
        if expected and settings is not None:
            saved_settings = settings_in(contents.tree, self._state)
            warning = describe_change(
                manifest.config or {}, expected[0] or {}, saved_settings, settings
            )
        return _Loaded(manifest.step, contents, manifest, warning)

    def _apply(self, loaded: _Loaded) -> None:
        tree, notes, read, extras = loaded.contents
        self._state.apply(tree, notes, read)
        self._updates.restore(tree, notes, (extras or {}).get("gradients", {}))
        if loaded.warning:
            self._home.warn(loaded.warning)
        if extras is None or loaded.manifest is None:
            return
        world_size = loaded.manifest.world_size
        if was_resized := world_size != self._ranks.size:
            self._home.warn(
                f"the world size was {world_size} and is {self._ranks.size}; each rank r "
                f"takes the state of rank r mod {world_size} unless it is sharded"
            )
        if self._ranks.rank < world_size:  # a new rank must not repeat another's stream
            set_rng_state(extras["rng"], self._state.gpus)
        self._state.accelerators.load(extras.get("accelerators", []))
        self._dataloaders.load(extras["epochs"], was_resized=was_resized)
