"""What the prolog, the epilog and the health check run: `python -m` this module HOOK CONFIG.

Sending a job that the prolog refuses to another node.

Left alone, Slurm holds such a job until someone releases it, and cancels one that was submitted
with --no-requeue.

Ending the processes that a job has left on the GPUs.
"""

import logging
import os
import re
import signal
import sys
import syslog
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from slurm_hooks.core.config import Config, load_config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import EXIT_INTERRUPTED, Attempt, Kind
from slurm_hooks.core.findings import Action, Finding, Verdict
from slurm_hooks.core.log import log
from slurm_hooks.health.gpus import GpuReading
from slurm_hooks.health.probes import Probe, Reading, collect
from slurm_hooks.node.check import check_node, observe_only_reason
from slurm_hooks.node.config_drift import clear_stale_fingerprint
from slurm_hooks.node.job_channel import ask_for_check
from slurm_hooks.node.jobs import LocalJob, local_job
from slurm_hooks.node.probe_sets import gpu_probe, probes_after_failure, routine_probes
from slurm_hooks.node.state import NodeState, node_state, read_state, record_event, run_dir
from slurm_hooks.slurm.client import Slurm, SlurmError, await_requeue, start_now
from slurm_hooks.slurm.model import Job

_POLL_SECONDS = 0.25


def find_leftovers(
    config: Config, tenant: LocalJob, state: NodeState, readings: Iterable[Reading]
) -> set[int]:
    """In a probe, since reading the environment of a process that is stuck can block."""
    candidates = _gpu_processes(readings)
    others = (other for other in state.jobs.values() if other.job != tenant.job)
    is_users_last = tenant.gpus is not None and all(other.uid != tenant.uid for other in others)
    # A process that is stuck in its exit, or has renamed itself, no longer shows its job.
    presumed = {
        p for p, gpu in candidates.items() if is_users_last and tenant.has_gpu(gpu, state.gpus)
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
    if why := observe_only_reason(config, Slurm(config.slurm)):
        record_event(config.node, Kind.OBSERVED, f"{why}, or it would kill {what}")
        return set()
    record_event(config.node, Kind.REMEDIED, f"killing {what}")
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


# A slow epilog on any of the job's nodes delays the requeue.
_PATIENCE_SECONDS = 600


def requeue_rejected_job(slurm: Slurm, job: Job, node: str) -> None:
    """The job is pending again only after the prolog has exited, so a child does the rest."""
    lend_requeue = not job.requeueable and _script_has_not_started(slurm, job, node)
    if not job.batch or not (job.requeueable or lend_requeue):
        return
    if lend_requeue:
        slurm.update_job(job, Requeue="1")
    # Slurm would requeue it too, but late enough for the script to start on a healthy node first.
    slurm.requeue(job)
    reader, writer = os.pipe()
    if os.fork():
        os.close(writer)
        os.read(reader, 1)  # Slurm kills the prolog's process group, so let the child leave it
        return
    try:
        os.setsid()
        os.close(writer)
        null = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            os.dup2(null, stream)
        _restart(slurm, job.attempt, lend_requeue)
    except SlurmError as error:
        log.error("could not restart job %s, which the prolog refused: %s", job.handle, error)
    finally:
        os._exit(0)


def _script_has_not_started(slurm: Slurm, job: Job, node: str) -> bool:
    """If so, a requeue does not run it twice, which is what --no-requeue forbids."""
    return job.batch_host == node or "DeferBatch" in slurm.settings()["PrologFlags"]


def _restart(slurm: Slurm, refused: Attempt, lent_requeue: bool) -> None:
    job = await_requeue(slurm, refused, _PATIENCE_SECONDS)
    if not job:
        return
    if lent_requeue:
        slurm.update_job(job, Requeue="0")
    start_now(slurm, job)


# Not 1, which a crash of Python gives too. prolog/resurge-prolog refuses a job on this code alone.
EXIT_REFUSED = 10
# Slurm kills the health check at 60 s, without a word.
SECONDS_ALLOWED = {"prolog": 55, "health-check": 55, "epilog": 300}


def prolog(config: Config) -> int:
    tenant = local_job(os.environ, read_state(config.node).gpus_in_slurm)
    outcome = check_node(config, _readings(config, is_quick=True), newcomer=tenant)
    if not (tenant and outcome.fault):
        return 0
    slurm, node = Slurm(config.slurm), config.node.slurm_name
    try:
        job = slurm.job(tenant.job)
        if not (job and job.running):
            return 0  # it is ending anyway, and a failed prolog would revive a cancelled job
        log.warning("refused job %s on %s: %s", job.handle, node, outcome.fault.reason)
        requeue_rejected_job(slurm, job, node)
    except ResurgeError as error:
        log.error("job %s is refused, and Slurm may hold it: %s", tenant.job, error)
    return EXIT_REFUSED


def epilog(config: Config) -> int:
    state = read_state(config.node)
    if not (tenant := local_job(os.environ, state.gpus_in_slurm)):
        check_node(config, _readings(config))
        return 0
    readings, diagnosis = _readings(config), list[Reading]()
    try:
        if pids := find_leftovers(config, tenant, state, readings):
            survivors = end_leftovers(config, tenant, pids)
            readings = _readings(config)
            with node_state(config.node) as locked:
                locked.orphan_pids |= survivors
        if _job_has_failed() and not state.out_by:
            own = [bus_id for bus_id in state.bus_ids if tenant.has_gpu(bus_id, state.gpus)]
            probes = probes_after_failure(config, state.bus_ids, own)
            diagnosis = collect(probes, run_dir(config.node))
        check_node(config, readings, diagnosis)
    finally:
        with node_state(config.node) as state:
            state.jobs.pop(tenant.job, None)
    if state.out_by:
        ask_for_check(config.node)  # the node may be empty now
    return 0


def health_check(config: Config) -> int:
    check_node(config, _readings(config))
    clear_stale_fingerprint(config)
    return 0


def _readings(config: Config, *, is_quick: bool = False) -> list[Reading]:
    """Outside the lock: a probe that hangs must not keep the agent from acting on an XID."""
    return collect(routine_probes(config, is_quick=is_quick), run_dir(config.node))


def _job_has_failed() -> bool:
    """Slurm gives wait statuses: the script's, and its steps' highest."""
    statuses = {os.environ.get(f"SLURM_JOB_{name}", "0") for name in ("EXIT_CODE", "DERIVED_EC")}
    return not statuses <= {"0", str(EXIT_INTERRUPTED << 8)}


def _give_up(*_: object) -> NoReturn:
    raise ResurgeError("it took too long; lower the config's timeouts")


class _Syslog(logging.Handler):
    """Slurm discards what a hook prints."""

    def emit(self, record: logging.LogRecord) -> None:
        level = syslog.LOG_ERR if record.levelno >= logging.ERROR else syslog.LOG_WARNING
        syslog.syslog(level, self.format(record))


def main(hook: str, config_path: str) -> int:
    syslog.openlog("resurge", facility=syslog.LOG_DAEMON)
    log.addHandler(_Syslog())
    hooks = {"prolog": prolog, "epilog": epilog, "health-check": health_check}
    signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(SECONDS_ALLOWED[hook])
    try:
        return hooks[hook](load_config(config_path))
    except (ResurgeError, OSError) as error:
        log.error("the %s could not do its work: %s", hook, error)
        return 0


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))  # a job should not wait for Python to tidy up
