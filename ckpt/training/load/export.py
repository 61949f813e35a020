"""Exporting one module's weights from a checkpoint to a single .pt or .safetensors file."""

from pathlib import Path

import torch

from ckpt.storage.directory import CorruptCheckpoint
from ckpt.training.load.reader import AnyReader, CheckpointReader, open_checkpoint
from ckpt.training.load.state_dict import SavedTensors
from ckpt.training.state.tensors import has_plain_values, is_wrapper
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.files import atomic_path
from slurm_hooks.core.log import log


@torch.no_grad()
def export_weights(
    checkpoint: Path,
    target: Path,
    module: str | None,
    rank: int | None = None,
    *,
    trust: bool = False,
) -> dict[str, torch.Tensor]:
    """Write and return a module's weights, under the keys that its `load_state_dict` takes.

    No code from the checkpoint runs, unless `trust` is set.
    """
    try:
        weights = _read(open_checkpoint(checkpoint, is_trusted=trust), module, rank)
    except CorruptCheckpoint as error:
        raise ResurgeError(f"{checkpoint} is corrupt ({error}); export another") from None
    for fqn, tensor in weights.items():
        if has_plain_values(tensor):  # the copy also unties weights, as safetensors demands
            weights[fqn] = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
        elif target.suffix == ".safetensors":
            raise ResurgeError(
                f"{fqn} is a {type(tensor).__name__}, which safetensors cannot hold; "
                "export to a .pt file"
            )
    try:
        with atomic_path(target) as temporary:
            if target.suffix == ".safetensors":
                from safetensors.torch import save_file

                save_file(weights, temporary, metadata={"format": "pt"})
            else:
                torch.save(weights, temporary)
    except ImportError:
        raise ResurgeError("install safetensors, or export to a .pt file") from None
    except Exception as error:  # neither library raises OSError for a full disk
        raise ResurgeError(f"cannot write {target}: {error}") from None
    return weights


def _read(reader: AnyReader, module: str | None, rank: int | None) -> dict[str, torch.Tensor]:
    """Read that module's weights, or else those of "model" or of the only module."""
    names = sorted({str(stored.path[0]) for stored in reader.tensors.values()})
    choices = reader.manifest.modules if isinstance(reader, CheckpointReader) else names
    size = reader.manifest.world_size if isinstance(reader, CheckpointReader) else 1
    if (rank or 0) >= size:
        raise ResurgeError(f"{reader.path} has no rank {rank}; choose --rank from 0 to {size - 1}")
    if module is None and (len(choices) == 1 or "model" in choices):
        module = "model" if "model" in choices else choices[0]
    saved = SavedTensors(reader, rank or 0)
    if not (fqns := [fqn for fqn in saved.fqns if fqn.startswith(f"{module}.")]):
        raise ResurgeError(f"choose --module from what {reader.path} holds: {', '.join(names)}")
    if rank is None and isinstance(reader, CheckpointReader):
        _require_one_model(reader, f"{module}.", saved.parameter_fqns())
    tensors = saved.resolve(fqns, {}, is_resharding=size > 1)
    saved.read()
    weights = {fqn.removeprefix(f"{module}."): tensor for fqn, tensor in tensors.items()}
    return {fqn: t if is_wrapper(t) else torch.as_tensor(t) for fqn, t in weights.items()}


def _require_one_model(reader: CheckpointReader, prefix: str, parameters: set[str]) -> None:
    """Refuse parameters that differ between ranks. Buffers may, as BatchNorm's do under DDP."""
    fqns = [fqn for fqn in reader.tensors if fqn.startswith(prefix)]
    fqns.sort(key=lambda fqn: fqn not in parameters)
    fqn = next(filter(reader.differs_between_ranks, fqns), None)
    if fqn in parameters:
        raise ResurgeError(
            f"{fqn} differs between the {reader.manifest.world_size} ranks that saved it, so one "
            "file cannot hold the model; export each rank's weights with --rank"
        )
    if fqn:
        log.warning(
            "%s differs between the ranks; this is rank 0's, and --rank gives another's", fqn
        )
