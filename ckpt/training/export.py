"""A checkpoint's weights alone, in one file."""

import os
from pathlib import Path

import torch

from ckpt.store.manifest import Damaged
from ckpt.training.reader import Reader, open_checkpoint
from slurm_hooks.core.errors import ResurgeError


def export_weights(folder: Path, target: Path, module: str | None) -> dict[str, torch.Tensor]:
    """Under the keys that the module's `load_state_dict` takes."""
    try:
        reader = open_checkpoint(folder)
        tops = sorted({str(stored.route[0]) for stored in reader.tensors.values()})
        choices = reader.manifest.modules if isinstance(reader, Reader) else tops
        if module is None and (len(choices) == 1 or "model" in choices):
            module = "model" if "model" in choices else choices[0]
        weights = {
            key: torch.empty(stored.shape, dtype=stored.dtype)
            for key, stored in reader.tensors.items()
            if key.startswith(f"{module}.")
        }
        if not weights:
            raise ResurgeError(f"choose --module from what {folder} holds: {', '.join(tops)}")
        reader.fill(weights.items())
    except Damaged as damage:
        raise ResurgeError(f"{folder} is damaged ({damage}); export another") from None
    weights = {key.removeprefix(f"{module}."): tensor for key, tensor in weights.items()}
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        _write(weights, draft, target.suffix)
        draft.replace(target)
    except ImportError:
        raise ResurgeError("install safetensors, or export to a .pt file") from None
    except Exception as error:  # neither library raises OSError for a full disk
        raise ResurgeError(f"cannot write {target}: {error}") from None
    finally:
        draft.unlink(missing_ok=True)
    return weights


def _write(weights: dict[str, torch.Tensor], path: Path, suffix: str) -> None:
    if suffix == ".safetensors":
        from safetensors.torch import save_file

        save_file(weights, path, metadata={"format": "pt"})
    else:
        torch.save(weights, path)
