"""The jobs on this node, as its prolog has seen them, and which of them a fault concerns. Pure."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

import msgspec

from slurm_hooks.core.config import KernelConfig
from slurm_hooks.core.findings import Action, Finding, Verdict
from slurm_hooks.health.gpus import GpuIdentity

_FIRST_UNALLOCATED_JOB = 0xFFFF0000  # the ids of `srun --no-allocate`, which gets no epilog

XidHistory = dict[str, dict[int, float]]  # for each GPU, when each user last had an error on it


class LocalJob(msgspec.Struct, frozen=True):
    """A job between its prolog and its epilog."""

    job: int
    uid: int
    gpus: frozenset[int] | None  # by Slurm's numbers; None where Slurm does not say

    def has_gpu(self, bus_id: str, known: Sequence[GpuIdentity]) -> bool:
        """Return whether the job has this GPU. True if that is unknown."""
        numbers = next((gpu.numbers for gpu in known if gpu.bus_id == bus_id), None)
        return numbers is None or self.gpus is None or not numbers.isdisjoint(self.gpus)


def local_job(environment: Mapping[str, str], gpus_in_slurm: int) -> LocalJob | None:
    """Return the job that a prolog's or an epilog's environment describes, if any."""
    if int(environment.get("SLURM_JOB_ID", _FIRST_UNALLOCATED_JOB)) >= _FIRST_UNALLOCATED_JOB:
        return None
    listed = environment.get("SLURM_JOB_GPUS") or environment.get("CUDA_VISIBLE_DEVICES", "")
    gpus = None
    if re.fullmatch(r"\d+(,\d+)*", listed):
        gpus = frozenset(map(int, listed.split(",")))
    elif gpus_in_slurm and not listed:
        gpus = frozenset()
    uid = int(environment.get("SLURM_JOB_UID", -1))
    return LocalJob(int(environment["SLURM_JOB_ID"]), uid, gpus)


def attribute_xids(
    history: XidHistory,
    errors: Iterable[Finding],
    jobs: Collection[LocalJob],
    known: Sequence[GpuIdentity],
    config: KernelConfig,
    now: float,
) -> tuple[XidHistory, list[Finding]]:
    """Return the new history, and a fault for each GPU with application XIDs of enough users."""
    history, faults = dict(history), []
    for error in (error for error in errors if error.action is Action.APPLICATION):
        users = {job.uid for job in jobs if job.has_gpu(error.gpu, known)}
        if len(users) != 1:
            continue
        earlier = history.get(error.gpu, {}).items()
        recent = {uid: at for uid, at in earlier if now - at < config.application_window}
        history[error.gpu] = recent | {users.pop(): now}
        if (count := len(history[error.gpu])) >= config.application_users:
            del history[error.gpu]
            reading = f"{error.reading}, in the jobs of {count} users"
            changes = {"verdict": Verdict.FAULTY, "action": Action.DRAIN, "reading": reading}
            faults.append(msgspec.structs.replace(error, **changes))
    return history, faults
