"""What Slurm's prolog, epilog and health check run: `python -m` this module HOOK CONFIG.

Each checks the node. The prolog also rejects its job on a faulty node and has it requeued, and the
epilog kills the processes that its job has left on the GPUs.
"""

import os
import re
import signal
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from slurm_hooks.core.config import Config, load_config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import EXIT_INTERRUPTED, Kind
from slurm_hooks.core.findings import Action, Finding, Verdict
from slurm_hooks.core.log import log, log_to_syslog
from slurm_hooks.health.gpus import GpuReading
from slurm_hooks.health.probes import Probe, Reading, collect
from slurm_hooks.health.sysfs import read_text
from slurm_hooks.node.check import check_node, observe_only_reason
from slurm_hooks.node.job_channel import request_check
from slurm_hooks.node.jobs import LocalJob, local_job
from slurm_hooks.node.probe_sets import gpu_probe, probes_after_failure, routine_probes
from slurm_hooks.node.self_report import clear_stale_fingerprint
from slurm_hooks.node.state import NodeState, locked_state, read_state, record_event, run_dir
from slurm_hooks.slurm.client import Slurm, SlurmError, await_requeue, start_now
from slurm_hooks.slurm.model import NODE_TEST_DIRECTORY, Job

# Not 1, which a crash of Python gives too. prolog/resurge-prolog rejects a job on this code alone.
EXIT_REFUSED = 10
# Slurm silently kills the health check at 60 s.
HOOK_TIMEOUTS = {"prolog": 55, "health-check": 55, "epilog": 300}
_REQUEUE_TIMEOUT_SECONDS = 600  # a slow epilog on any of the job's nodes delays the requeue
_POLL_SECONDS = 0.25
_CGROUPS = Path("/proc/self/cgroup")


def prolog(config: Config) -> int:
    """Run the quick checks, and return EXIT_REFUSED if the job must not start on this node."""
    new_job = local_job(os.environ, read_state(config.node).gpus_in_slurm)
    fault = check_node(config, _readings(config, is_quick=True), new_job=new_job).fault
    if not (new_job and fault):
        return 0
    slurm, node = Slurm(config.slurm), config.node.slurm_name
    try:
        job = slurm.job(new_job.job)
        if not (job and job.running):
            return 0  # it is ending anyway, and a failed prolog would revive a cancelled job
        log.warning("refused job %s on %s: %s", job.handle, node, fault.reason)
        _requeue_rejected_job(slurm, job, node)
    except ResurgeError as error:
        log.error(
            "refused job %s, but cannot requeue it; Slurm may hold it: %s", new_job.job, error
        )
    return EXIT_REFUSED


def epilog(config: Config) -> int:
    """Kill the job's orphans, diagnose its GPUs if it has failed, and check the node."""
    state = read_state(config.node)
    job = local_job(os.environ, state.gpus_in_slurm)
    readings, diagnostics = _readings(config), list[Reading]()
    if not job:
        check_node(config, readings)
        return 0
    try:
        if pids := _find_orphans(config, job, state, readings):
            survivors = _kill_orphans(config, job, pids)
            readings = _readings(config)
            with locked_state(config.node) as locked:
                locked.orphan_pids |= survivors
        if _job_has_failed() and not (state.is_drained or _is_node_test(job)):
            job_gpus = [bus_id for bus_id in state.bus_ids if job.has_gpu(bus_id, state.gpus)]
            probes = probes_after_failure(config, state.bus_ids, job_gpus)
            diagnostics = collect(probes, run_dir(config.node))
        check_node(config, readings, diagnostics)
    finally:
        with locked_state(config.node) as state:
            state.jobs.pop(job.job, None)
    if state.is_drained:
        request_check(config.node)  # the node may be empty now, and ready for a remedy
    return 0


def health_check(config: Config) -> int:
    """Check the node, and withdraw its fingerprint if its agent has died."""
    check_node(config, _readings(config))
    clear_stale_fingerprint(config)
    return 0


def _readings(config: Config, *, is_quick: bool = False) -> list[Reading]:
    """Run the probes outside the lock, so that one that hangs cannot block the agent."""
    readings = collect(routine_probes(config, is_quick=is_quick), run_dir(config.node))
    if "/step_extern" not in read_text(_CGROUPS):
        return readings
    # PrologFlags=RunInJob runs this in the job's cgroup, which may hide the GPUs of other jobs.
    request_check(config.node, may_ask_slurm=False)
    return [replace(r, is_partial=True) if isinstance(r, GpuReading) else r for r in readings]


def _job_has_failed() -> bool:
    # Both are wait statuses: the batch script's, and the highest of its steps.
    statuses = {os.environ.get(f"SLURM_JOB_{name}", "0") for name in ("EXIT_CODE", "DERIVED_EC")}
    return not statuses <= {"0", str(EXIT_INTERRUPTED << 8)}


def _is_node_test(job: LocalJob) -> bool:
    """Return whether the job is an idle test, whose diagnosis would hold up the job it yields to.

    It goes by the owner and the directory, since an epilog is not told the job's name.
    """
    return job.uid == os.geteuid() and os.environ.get("SLURM_JOB_WORK_DIR") == NODE_TEST_DIRECTORY


def _requeue_rejected_job(slurm: Slurm, job: Job, node: str) -> None:
    """Start the job on other nodes. Slurm alone would hold it, or cancel it under --no-requeue."""
    overrides_no_requeue = not job.requeueable and _script_has_not_started(slurm, job, node)
    if not job.batch or job.is_node_test or not (job.requeueable or overrides_no_requeue):
        return
    if overrides_no_requeue:
        slurm.update_job(job, Requeue="1")
    # Slurm would requeue it too, but late enough for the script to start on a healthy node first.
    slurm.requeue(job)
    # The job is pending again only after the prolog has exited, so a daemon does the rest.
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
        if requeued := await_requeue(slurm, job.attempt, _REQUEUE_TIMEOUT_SECONDS):
            if overrides_no_requeue:
                slurm.update_job(requeued, Requeue="0")
            start_now(slurm, requeued)
    except SlurmError as error:
        log.error("could not restart job %s, which the prolog refused: %s", job.handle, error)
    finally:
        os._exit(0)


def _script_has_not_started(slurm: Slurm, job: Job, node: str) -> bool:
    """If so, a requeue does not run the script twice, which is what --no-requeue forbids."""
    return job.batch_host == node or "DeferBatch" in slurm.settings()["PrologFlags"]


def _find_orphans(
    config: Config, job: LocalJob, state: NodeState, readings: Iterable[Reading]
) -> set[int]:
    """Return the pids that the job has left on the GPUs."""
    if not (candidates := _gpu_processes(readings)):
        return set()
    others = (other for other in state.jobs.values() if other.job != job.job)
    is_users_last = job.gpus is not None and all(other.uid != job.uid for other in others)
    # A process that is stuck in its exit, or has renamed itself, no longer shows its job.
    on_its_gpus = {pid for pid, gpu in candidates.items() if job.has_gpu(gpu, state.gpus)}
    presumed = on_its_gpus if is_users_last else set()

    def read() -> list[Finding]:
        pids = (pid for pid in candidates if _belongs_to(job, pid, pid in presumed))
        return [Finding(Verdict.WARNING, "job", "leftover", str(pid)) for pid in pids]

    # In a probe, since reading the environment of a stuck process can block
    probe = Probe("job", "leftovers", read, config.node.probe_timeout)
    found = (f for f in collect([probe], run_dir(config.node)) if isinstance(f, Finding))
    return {int(finding.reading) for finding in found if finding.action is Action.IGNORE}


def _kill_orphans(config: Config, job: LocalJob, pids: set[int]) -> set[int]:
    """Kill them, and return those that the driver still lists afterwards."""
    what = f"what job {job.job} left on the GPUs: process {', '.join(map(str, sorted(pids)))}"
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
    """Return the PCI address of each process's GPU, by pid."""
    gpus = (gpu for reading in readings if isinstance(reading, GpuReading) for gpu in reading.gpus)
    return {pid: gpu.identity.bus_id for gpu in gpus for pid in gpu.processes}


def _belongs_to(job: LocalJob, pid: int, is_presumed: bool) -> bool:
    """Go by the uid and SLURM_JOB_ID, which users can set, but only in their own processes."""
    with suppress(OSError):
        if f"\nUid:\t{job.uid}\t".encode() in Path(f"/proc/{pid}/status").read_bytes():
            environment = Path(f"/proc/{pid}/environ").read_bytes()
            if match := re.search(rb"(?:^|\0)SLURM_JOB_ID=(\d+)", environment):
                return int(match[1]) == job.job
            return is_presumed and job.uid != 0  # root's own daemons use GPUs too
    return False


def _time_out(*_: object) -> NoReturn:
    raise ResurgeError("it timed out; lower node.probe_timeout, scripts.timeout or slurm.timeout")


def main(hook: str, config_path: str) -> int:
    """Run a hook. Its own errors give exit code 0, or Slurm would drain the node for them."""
    log_to_syslog()  # Slurm discards what a hook prints
    hooks = {"prolog": prolog, "epilog": epilog, "health-check": health_check}
    signal.signal(signal.SIGALRM, _time_out)
    signal.alarm(HOOK_TIMEOUTS[hook])
    try:
        return hooks[hook](load_config(config_path))
    except (ResurgeError, OSError) as error:
        log.error("the %s could not do its work: %s", hook, error)
        return 0


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))  # a job should not wait for Python's shutdown
