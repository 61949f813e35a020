"""What a worker finds in its environment: torchrun's variables, and defaults for NCCL. Pure."""

from collections.abc import Mapping
from typing import TypeVar

from ckpt.launcher.messages import RankAssignment, StartWorkers
from ckpt.launcher.options import Options
from slurm_hooks.core.config import RetryConfig

T = TypeVar("T")

_USUAL_RESTARTS = RetryConfig().max_without_progress
# A collective that times out then ends its process, and leaves a record of the last 2,000.
_NCCL_DEFAULTS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
    "TORCH_NCCL_ENABLE_MONITORING": "1",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
    "TORCH_FR_BUFFER_SIZE": "2000",
}
# A user who sets one of these has a wish, which our name for the same thing would override.
_OTHER_NAMES = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": (
        "NCCL_ASYNC_ERROR_HANDLING",
        "TORCH_NCCL_BLOCKING_WAIT",
        "NCCL_BLOCKING_WAIT",
    ),
    "TORCH_FR_BUFFER_SIZE": ("TORCH_NCCL_TRACE_BUFFER_SIZE",),
    "TORCH_FR_DUMP_TEMP_FILE": ("TORCH_NCCL_DEBUG_INFO_TEMP_FILE",),
}


def unless_given(defaults: Mapping[str, T], given: Mapping[str, str]) -> dict[str, T]:
    return {
        name: value
        for name, value in defaults.items()
        if not any(known in given for known in (name, *_OTHER_NAMES.get(name, ())))
    }


def defaults_for_all(given: Mapping[str, str], workers: int, siblings: int) -> dict[str, str]:
    """These must be in place before torch is imported."""
    defaults = dict(_NCCL_DEFAULTS)
    if workers * siblings > 1:
        defaults["OMP_NUM_THREADS"] = given.get("SLURM_CPUS_PER_TASK", "1") if workers == 1 else "1"
    return unless_given(defaults, given)


def torchrun_variables(
    options: Options, start: StartWorkers, seat: RankAssignment, index: int, *, has_own_gpus: bool
) -> dict[str, str]:
    """For a launcher's worker number `index`."""
    rank, restarts = seat.first_rank + index, options.max_restarts
    variables = {
        "RANK": rank,
        "WORLD_SIZE": start.world_size,
        # Scripts choose their GPU by it.
        "LOCAL_RANK": index if has_own_gpus else seat.first_local_rank + index,
        "LOCAL_WORLD_SIZE": seat.local_size,
        "GROUP_RANK": seat.node_rank,
        "GROUP_WORLD_SIZE": start.seats[-1].node_rank + 1,
        "ROLE_NAME": options.role,
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": start.world_size,
        "MASTER_ADDR": start.venue.host,
        "MASTER_PORT": start.venue.port,
        "TORCHELASTIC_RESTART_COUNT": start.restarts,
        "TORCHELASTIC_MAX_RESTARTS": _USUAL_RESTARTS if restarts is None else restarts,
        # A launcher serves the store on that port, so nobody can take it before rank 0 starts.
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }
    return {name: str(value) for name, value in variables.items()}


def with_virtual_local_rank(variables: Mapping[str, str], visible: str | None) -> dict[str, str]:
    """For --virtual-local-rank: the worker sees its own GPU alone, as device 0."""
    local_rank = int(variables["LOCAL_RANK"])
    gpus = [str(local_rank)] if visible is None else visible.split(",")[local_rank:][:1]
    return {**variables, "LOCAL_RANK": "0", "CUDA_VISIBLE_DEVICES": "".join(gpus).strip()}
