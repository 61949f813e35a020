"""What the launcher's events say in numbers, for the reports. Pure."""

from collections.abc import Iterable, Sequence

from ckpt.launcher.messages import AgentStatus, RankAssignment, WorkerState
from slurm_hooks.core.events import Figures


def gpus(launchers: Iterable[AgentStatus], seats: Sequence[RankAssignment]) -> Figures:
    held = {status.unit: status.gpus for status in launchers}
    in_use = sum(held.get(unit, 0) for unit in {seat.unit for seat in seats})
    return {"gpus": in_use, "spare_gpus": sum(held.values()) - in_use}


def progress(worker: WorkerState) -> Figures:
    return {"reached": worker.step, "stepped": worker.stepped_at, "saving": worker.saving}


def ending(
    workers: Sequence[WorkerState], noticed: float, blamed: AgentStatus | None = None
) -> Figures:
    """For a round that is over."""
    figures: Figures = {"noticed": noticed}
    if stepping := [worker for worker in workers if worker.steps]:
        figures |= progress(max(stepping, key=lambda worker: worker.step))
    return figures | ({"node": blamed.node} if blamed else {})
