"""Ending the processes that a job has left on the GPUs."""

import os
import re
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from slurm_hooks.core.config import Config
from slurm_hooks.core.events import Kind
from slurm_hooks.core.findings import Action, Finding, Verdict
from slurm_hooks.health.gpus import GpuReading
from slurm_hooks.health.probes import Probe, Reading, collect
from slurm_hooks.node.check import only_observes
from slurm_hooks.node.journal import note
from slurm_hooks.node.plan import gpu_probe
from slurm_hooks.node.state import NodeState, run_dir
from slurm_hooks.node.tenants import LocalJob
from slurm_hooks.slurm.client import Slurm

_POLL_SECONDS = 0.25


def find_leftovers(
    config: Config, tenant: LocalJob, state: NodeState, readings: Iterable[Reading]
) -> set[int]:
    """In a probe, since reading the environment of a process that is stuck can block."""
    candidates = _gpu_processes(readings)
    others = (other for other in state.tenants.values() if other.job != tenant.job)
    is_users_last = tenant.gpus is not None and all(other.uid != tenant.uid for other in others)
    # A process that is stuck in its exit, or has renamed itself, no longer shows its job.
    presumed = {
        p for p, gpu in candidates.items() if is_users_last and tenant.holds(gpu, state.gpus)
    }

    def read() -> list[Finding]:
        pids = (pid for pid in candidates if _belongs(pid, tenant, pid in presumed))
        return [Finding(Verdict.WARNING, "job", "leftover", str(pid)) for pid in pids]

    probes = [Probe("job", "leftovers", read, config.node.probe_timeout)] * bool(candidates)
    found = (f for f in collect(probes, run_dir(config.node)) if isinstance(f, Finding))
    return {int(finding.reading) for finding in found if finding.action is Action.IGNORE}


def end_leftovers(config: Config, tenant: LocalJob, pids: set[int]) -> set[int]:
    """Return those that the driver still lists afterwards."""
    what = f"what job {tenant.job} left on the GPUs: process {', '.join(map(str, sorted(pids)))}"
    if why := only_observes(config, Slurm(config.slurm)):
        note(config.node, Kind.OBSERVED, f"{why}, or it would kill {what}")
        return set()
    note(config.node, Kind.REMEDIED, f"killing {what}")
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    deadline = time.monotonic() + config.gpus.leftover_patience
    while pids and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        pids = pids & _gpu_processes(collect([gpu_probe(config)], run_dir(config.node))).keys()
    return pids


def _gpu_processes(readings: Iterable[Reading]) -> dict[int, str]:
    gpus = (gpu for reading in readings if isinstance(reading, GpuReading) for gpu in reading.gpus)
    return {pid: gpu.identity.bus_id for gpu in gpus for pid in gpu.processes}


def _belongs(pid: int, tenant: LocalJob, is_presumed: bool) -> bool:
    """Anyone can set that variable, but only in processes of their own."""
    with suppress(OSError):
        if f"\nUid:\t{tenant.uid}\t".encode() in Path(f"/proc/{pid}/status").read_bytes():
            job = re.search(
                rb"(?:^|\0)SLURM_JOB_ID=(\d+)", Path(f"/proc/{pid}/environ").read_bytes()
            )
            # Root's own daemons use GPUs too.
            return int(job[1]) == tenant.job if job else is_presumed and tenant.uid != 0
    return False
