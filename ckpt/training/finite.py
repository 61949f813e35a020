"""Finding NaN and infinity."""

from collections.abc import Iterable

import torch

from ckpt.training.dcp_format import norms
from slurm_hooks.core.errors import ResurgeError

_CHECKED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class NotFinite(ResurgeError):
    def __init__(self, what: str, step: int) -> None:
        super().__init__(what, step)

    def __str__(self) -> str:
        return (
            f"{self.args[0]} is not finite at step {self.args[1]}, which is not saved; "
            "the run can go on from its last checkpoint"
        )


def non_finite(named: Iterable[tuple[str, torch.Tensor]]) -> list[str]:
    """A norm takes one pass and no memory. It can overflow, so a suspect gets a closer look."""
    floats = [(key, tensor) for key, tensor in named if tensor.dtype in _CHECKED]
    found = []
    for device in {tensor.device for _, tensor in floats}:
        here = [(key, tensor) for key, tensor in floats if tensor.device == device]
        finite = torch.stack(norms([tensor for _, tensor in here])).isfinite().tolist()
        suspects = (pair for pair, is_finite in zip(here, finite, strict=True) if not is_finite)
        found += [key for key, tensor in suspects if not tensor.isfinite().all()]
    return found
