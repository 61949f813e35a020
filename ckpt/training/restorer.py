"""Putting a checkpoint into the script's objects, unless it is another run's."""

from pathlib import Path
from typing import Any, NamedTuple

from ckpt.runs import identity
from ckpt.store import directory
from ckpt.store.buffer import Buffer
from ckpt.store.directory import Checkpoint
from ckpt.store.manifest import Damaged
from ckpt.training.epochs import Epochs
from ckpt.training.home import Home
from ckpt.training.loading import load_outlined, load_stock, load_weights
from ckpt.training.ranks import Ranks
from ckpt.training.reader import StockReader, open_checkpoint
from ckpt.training.restore import newest_whole
from ckpt.training.rng import get_rng_state, set_rng_state
from ckpt.training.state import TrainingState
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.log import log


class _Loaded(NamedTuple):
    step: int
    tree: dict[str, Any]
    extras: dict[str, Any] | None  # a stock checkpoint has none
    world_size: int
    run: str | None


class Restorer:
    """Each public method but `extras` is a meeting."""

    def __init__(self, state: TrainingState, epochs: Epochs, ranks: Ranks, home: Home) -> None:
        self._state, self._epochs, self._ranks, self._home = state, epochs, ranks, home

    def extras(self) -> dict[str, Any]:
        """What is saved beside the script's own state."""
        return {
            "rng": get_rng_state(),
            "epochs": self._epochs.state(),
            "per_rank": sorted(self._state.per_rank),
        }

    def newest(
        self, config: dict[str, str] | None, allow_change: bool, buffers: list[Buffer]
    ) -> int | None:
        home = self._home

        def load(checkpoint: Checkpoint) -> _Loaded:
            return self._load(checkpoint, buffers, (config, allow_change))

        loaded = newest_whole(home.writer, home.mirror, self._ranks, load)
        self._ranks.first("restore()", lambda: home.check_against_record(loaded and loaded.step))
        if loaded is None:
            return None
        self._apply(loaded)
        home.note_restored(loaded.step, loaded.run)
        return loaded.step

    def named(self, name: str, buffers: list[Buffer]) -> int:
        topic = f"restore({name!r})"
        checkpoint = self._ranks.first(topic, lambda: self._find(name))
        try:
            loaded = self._ranks.each(topic, lambda: self._load(checkpoint, buffers, None))
        except Damaged as damage:
            raise ResurgeError(f"{checkpoint.folder} is damaged ({damage}); use another") from None
        self._apply(loaded)
        if self._ranks.rank == 0:
            log.info("restored step %d from %s", loaded.step, checkpoint.folder)
        return loaded.step

    def weights(self, source: str) -> None:
        folder = self._ranks.first("init_from=", lambda: directory.one_checkpoint(Path(source)))
        try:
            tree = self._ranks.each(
                "init_from=", lambda: load_weights(open_checkpoint(folder), self._state)
            )
        except Damaged as damage:
            raise ResurgeError(f"{folder} is damaged ({damage}); start from another") from None
        self._state.apply(tree)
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
        if home.mirror and not checkpoint.folder.is_absolute():
            return checkpoint._replace(folder=home.fetch(checkpoint))
        return checkpoint

    def _load(
        self,
        checkpoint: Checkpoint,
        buffers: list[Buffer],
        expected: tuple[dict[str, str] | None, bool] | None,
    ) -> _Loaded:
        ranks, folder = self._ranks, checkpoint.folder
        reader = open_checkpoint(folder, buffers)
        if isinstance(reader, StockReader):
            return _Loaded(checkpoint.step or 0, load_stock(reader, self._state), None, 0, None)
        manifest = reader.manifest
        if checkpoint.step not in (None, manifest.step):
            raise Damaged(f"it holds step {manifest.step}")
        if expected and ranks.rank == 0:  # whose config was saved
            self._home.require_own(checkpoint, manifest)
            if difference := identity.config_difference(manifest.config, expected[0]):
                if not expected[1]:
                    raise ResurgeError(
                        f"the config differs from that of {folder} ({difference}); use a new "
                        "directory, or pass allow_config_change=True"
                    )
                self._home.warn(f"the config has changed ({difference})")
        reader.check_files(ranks.rank, ranks.size)
        tree, extras = load_outlined(reader, self._state, ranks.rank % manifest.world_size)
        per_rank = [
            n for n in self._state.objects if n in {*extras["per_rank"], *self._state.per_rank}
        ]
        if per_rank and manifest.world_size != ranks.size:
            raise ResurgeError(
                f"{folder} was saved with a world size of {manifest.world_size}, this job's is "
                f"{ranks.size}, and {per_rank[0]!r} belongs to one rank; run it on as many ranks "
                "as before, or leave that out of state"
            )
        return _Loaded(manifest.step, tree, extras, manifest.world_size, manifest.run)

    def _apply(self, loaded: _Loaded) -> None:
        self._state.apply(loaded.tree)
        if loaded.extras is None:
            return
        was_resized = loaded.world_size != self._ranks.size
        if was_resized:
            self._home.warn(
                f"the world size was {loaded.world_size} and is {self._ranks.size}; each rank r "
                f"takes the state of rank r mod {loaded.world_size} unless it is sharded"
            )
        if self._ranks.rank < loaded.world_size:  # a new rank must not repeat another's stream
            set_rng_state(loaded.extras["rng"])
        self._epochs.load(loaded.extras["epochs"], was_resized=was_resized)
