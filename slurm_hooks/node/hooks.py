"""What the prolog, the epilog and the health check run: `python -m` this module HOOK CONFIG."""

import logging
import os
import signal
import sys
import syslog
from typing import NoReturn

from slurm_hooks.core.config import Config, load_config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import EXIT_INTERRUPTED
from slurm_hooks.core.log import log
from slurm_hooks.health.probes import Reading, collect
from slurm_hooks.node import leftovers
from slurm_hooks.node.check import check_node
from slurm_hooks.node.likeness import clear_stale_fingerprint
from slurm_hooks.node.plan import probes_after_failure, routine_probes
from slurm_hooks.node.refusal import requeue_rejected_job
from slurm_hooks.node.requests import ask_for_check
from slurm_hooks.node.state import node_state, read_state, run_dir
from slurm_hooks.node.tenants import local_job
from slurm_hooks.slurm.client import Slurm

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
        if pids := leftovers.find_leftovers(config, tenant, state, readings):
            survivors = leftovers.end_leftovers(config, tenant, pids)
            readings = _readings(config)
            with node_state(config.node) as locked:
                locked.leftovers |= survivors
        if _job_has_failed() and not state.out_by:
            own = [bus_id for bus_id in state.bus_ids if tenant.holds(bus_id, state.gpus)]
            probes = probes_after_failure(config, state.bus_ids, own)
            diagnosis = collect(probes, run_dir(config.node))
        check_node(config, readings, diagnosis)
    finally:
        with node_state(config.node) as state:
            state.tenants.pop(tenant.job, None)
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
