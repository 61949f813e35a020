"""A checkpoint's weights alone, in one file."""

from pathlib import Path

import torch

from ckpt.storage.directory import CorruptCheckpoint
from ckpt.training.load.reader import NativeDcpReader, Reader, open_checkpoint
from ckpt.training.load.state_dict import SavedTensors
from ckpt.training.state.tensors import is_transparent, is_wrapper
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.files import atomic_path
from slurm_hooks.core.log import log


@torch.no_grad()
def export_weights(
    folder: Path, target: Path, module: str | None, rank: int | None = None
) -> dict[str, torch.Tensor]:
    """Under the keys that the module's `load_state_dict` takes."""
    try:
        weights = _read(open_checkpoint(folder), folder, module, rank)
    except CorruptCheckpoint as damage:
        raise ResurgeError(f"{folder} is damaged ({damage}); export another") from None
    for key, tensor in weights.items():
        if is_transparent(tensor):  # the copy also parts tied weights, which safetensors refuses
            weights[key] = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
        elif target.suffix == ".safetensors":
            raise ResurgeError(
                f"{key} is a {type(tensor).__name__}, which safetensors cannot hold; "
                "export to a .pt file"
            )
    try:
        with atomic_path(target) as temporary:
            _write(weights, temporary, target.suffix)
    except ImportError:
        raise ResurgeError("install safetensors, or export to a .pt file") from None
    except Exception as error:  # neither library raises OSError for a full disk
        raise ResurgeError(f"cannot write {target}: {error}") from None
    return weights


def _read(
    reader: Reader | NativeDcpReader, folder: Path, module: str | None, rank: int | None
) -> dict[str, torch.Tensor]:
    tops = sorted({str(stored.route[0]) for stored in reader.tensors.values()})
    choices = reader.manifest.modules if isinstance(reader, Reader) else tops
    ranks = reader.manifest.world_size if isinstance(reader, Reader) else 1
    if (rank or 0) >= ranks:
        raise ResurgeError(f"{folder} has no rank {rank}; choose --rank from 0 to {ranks - 1}")
    if module is None and (len(choices) == 1 or "model" in choices):
        module = "model" if "model" in choices else choices[0]
    saved = SavedTensors(reader, rank or 0)
    if not (keys := [key for key in saved.keys if key.startswith(f"{module}.")]):
        raise ResurgeError(f"choose --module from what {folder} holds: {', '.join(tops)}")
    if rank is None and isinstance(reader, Reader):
        _require_one_model(reader, f"{module}.", saved.parameter_keys())
    tensors = saved.make(keys, {}, is_resized=ranks > 1)
    saved.fill()
    weights = {key.removeprefix(f"{module}."): tensor for key, tensor in tensors.items()}
    return {key: t if is_wrapper(t) else torch.as_tensor(t) for key, t in weights.items()}


def _require_one_model(reader: Reader, prefix: str, parameters: set[str]) -> None:
    """Buffers may differ, as BatchNorm's statistics do under DDP."""
    keys = [key for key in reader.tensors if key.startswith(prefix)]
    keys.sort(key=lambda key: key not in parameters)
    key = next(filter(reader.differs_between_ranks, keys), None)
    if key in parameters:
        raise ResurgeError(
            f"{key} differs between the {reader.manifest.world_size} ranks that saved it, so one "
            "file cannot hold the model; export each rank's weights with --rank"
        )
    if key:
        log.warning(
            "%s differs between the ranks; this is rank 0's, and --rank gives another's", key
        )


def _write(weights: dict[str, torch.Tensor], path: Path, suffix: str) -> None:
    if suffix == ".safetensors":
        from safetensors.torch import save_file

        save_file(weights, path, metadata={"format": "pt"})
    else:
        torch.save(weights, path)
