"""Resurge keeps PyTorch training alive on Slurm."""

import importlib
from typing import TYPE_CHECKING, Any

from slurm_hooks.core.errors import ResurgeError

if TYPE_CHECKING:
    from ckpt.training.checkpointer import Checkpointer
    from ckpt.training.data.global_batches import GlobalBatches
    from ckpt.training.frameworks.huggingface import HuggingFaceCallback as HuggingFaceCallback
    from ckpt.training.frameworks.lightning import LightningCallback as LightningCallback
    from ckpt.training.monitor import Monitor
    from ckpt.training.state.objects import PerRank

# Without the callbacks, so that `import *` needs no framework.
__all__ = ["Checkpointer", "GlobalBatches", "Monitor", "PerRank", "ResurgeError"]

# Imported on demand, because they import torch, which nodes and the controller do not have.
_MODULES = {
    "Checkpointer": "checkpointer",
    "GlobalBatches": "data.global_batches",
    "HuggingFaceCallback": "frameworks.huggingface",
    "LightningCallback": "frameworks.lightning",
    "Monitor": "monitor",
    "PerRank": "state.objects",
}
_EXTRAS = {"torch": "torch", "transformers": "huggingface", "lightning": "lightning"}


def __getattr__(name: str) -> Any:
    """Import a public class on first use, and name the extra to install if that fails."""
    if name not in _MODULES:
        raise AttributeError(f"module 'resurge' has no attribute {name!r}")
    try:
        importlib.import_module("ckpt.training.torch_internals")  # refuses an unsuitable torch
        return getattr(importlib.import_module(f"ckpt.training.{_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        if extra := _EXTRAS.get(str(error.name).partition(".")[0]):
            raise ResurgeError(
                f"{name} needs {error.name}; install Resurge with its [{extra}] extra"
            ) from None
        if error.name != "ckpt.training":
            raise
        raise ResurgeError(
            f"{importlib.import_module('ckpt').__file__} shadows Resurge's package `ckpt`; "
            "rename it, or start the script with `resurge run`"
        ) from None
