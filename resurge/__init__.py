"""Resurge keeps PyTorch training alive on Slurm."""

from typing import TYPE_CHECKING, Any

from slurm_hooks.core.errors import ResurgeError

if TYPE_CHECKING:
    from ckpt.training.checkpointer import Checkpointer
    from ckpt.training.state import PerRank

__all__ = ["Checkpointer", "PerRank", "ResurgeError"]


def __getattr__(name: str) -> Any:
    # On demand, because they import torch, which nodes and the controller do not have.
    if name == "Checkpointer":
        from ckpt.training.checkpointer import Checkpointer

        return Checkpointer
    if name == "PerRank":
        from ckpt.training.state import PerRank

        return PerRank
    raise AttributeError(f"module 'resurge' has no attribute {name!r}")
