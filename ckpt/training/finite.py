"""Finding NaN and infinity, in the state and in the losses that led to it."""

import cmath
import functools
from collections.abc import Iterable
from typing import Any

import torch

from ckpt.training.shards import local_part
from ckpt.training.torch_internals import foreach_norm
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError

_HAVE_NORMS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_BYTES_AT_ONCE = 1 << 22
_LOSSES_AT_ONCE = 256


class NotFinite(ResurgeError):
    def __init__(self, what: str, step: int, since: int | None = None) -> None:
        """`since` is the step at which the loss went non-finite, if it did."""
        super().__init__(what, step, since, cause=Cause.NUMERICS)
        self.since = since

    def __str__(self) -> str:
        what, step, since = self.args
        origin = "" if since is None else f"the loss first went non-finite at step {since}, and "
        return (
            f"{what} is not finite at step {step}, which is not saved; "
            f"{origin}the run can go on from its last checkpoint"
        )


class Losses:
    """The steps since the last save whose loss was not finite. Noting one never waits for a GPU."""

    def __init__(self) -> None:
        self.gpus: set[torch.device] = set()
        self._steps: list[int] = []
        # On a GPU: the latest losses by step, and for earlier ones whether each was finite
        self._latest: dict[int, torch.Tensor] = {}
        self._earlier: list[tuple[list[int], torch.Tensor]] = []
        self._applied_step: int | None = None

    def note(self, step: int, loss: Any, *, is_applied: bool) -> None:
        self._applied_step = step if is_applied else None
        if loss is None:
            return
        if type(loss) is torch.Tensor and loss.is_cpu and not loss.ndim:
            loss = loss.item()
        elif type(loss) is not float:
            # The sum is a copy. A CUDA graph's own output is gone after its next replay.
            tensor = local_part(torch.as_tensor(loss).detach())
            loss = (tensor.abs() if tensor.is_complex() else tensor).sum(dtype=torch.float64)
            if not loss.is_cpu:
                self._latest[step] = loss
                if len(self._latest) >= _LOSSES_AT_ONCE:
                    self.gather()
                return
        if not cmath.isfinite(loss):
            self._steps.append(step)

    def gather(self) -> None:
        """Call it in the training thread, whose stream this belongs on, before `judge`."""
        if self._latest:
            device = next(iter(self._latest.values())).device
            losses = torch.stack([loss.to(device) for loss in self._latest.values()])
            self._earlier.append((list(self._latest), losses.isfinite()))
            self._latest, self.gpus = {}, self.gpus | {device}

    def judge(self) -> tuple[bool, int | None]:
        """Whether the last loss was applied though not finite, and where the last bad run began."""
        bad = set(self._steps)
        for steps, flags in self._earlier:
            bad |= {step for step, ok in zip(steps, flags.tolist(), strict=True) if not ok}
        return self._applied_step in bad, max((s for s in bad if s - 1 not in bad), default=None)


def non_finite(named: Iterable[tuple[str, torch.Tensor]]) -> list[str]:
    """A norm takes one pass and no memory. It can overflow, so a suspect gets a closer look."""
    found, floats = [], []
    with torch.inference_mode():
        for key, tensor in named:
            tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
            if tensor.dtype in _HAVE_NORMS:
                floats.append((key, tensor))
            elif tensor.is_floating_point() and _has_non_finite_byte(tensor):
                found.append(key)
        for device in {tensor.device for _, tensor in floats}:
            here = [(key, tensor) for key, tensor in floats if tensor.device == device]
            finite = torch.stack(foreach_norm([tensor for _, tensor in here])).isfinite().tolist()
            suspects = (pair for pair, is_finite in zip(here, finite, strict=True) if not is_finite)
            found += [key for key, tensor in suspects if not tensor.isfinite().all()]
    return found


def _has_non_finite_byte(tensor: torch.Tensor) -> bool:
    """torch has hardly any arithmetic for the float8 types."""
    chunks = tensor.view(torch.uint8).reshape(-1).split(_BYTES_AT_ONCE)
    return any(chunk.eq(code).any() for chunk in chunks for code in _non_finite_bytes(tensor.dtype))


@functools.cache
def _non_finite_bytes(dtype: torch.dtype) -> list[int]:
    codes = torch.arange(256, dtype=torch.uint8, device="cpu")
    try:
        return codes[~codes.view(dtype).float().isfinite()].tolist()
    except RuntimeError:  # pairs of float4, which has neither NaN nor infinity
        return []
