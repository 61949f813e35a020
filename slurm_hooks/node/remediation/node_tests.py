"""What remediation knows of node tests: it repeats a failed one, and keeps off during a burn-in."""

import fcntl
import os
import shlex
import sys

import msgspec

from slurm_hooks.core.config import Config, NodeConfig, config_path
from slurm_hooks.core.findings import Finding
from slurm_hooks.health.probes import Probe, run_program
from slurm_hooks.node.state import run_dir
from slurm_hooks.slurm.model import DrainRecord

CONFIRMED = "for the second time"  # in the reason of each fault that a node test has found


def node_test_command(task: str, argument: object = None) -> list[str]:
    """Return the command for one of the tasks in resurge/node_tests/on_node.py."""
    module, text = "resurge.node_tests.on_node", msgspec.json.encode(argument).decode()
    return [sys.executable, "-I", "-m", module, str(config_path()), task, text]


def retest_probes(config: Config, record: DrainRecord) -> list[Probe]:
    """Return the deep check of a node that a node test has drained: the trials that it failed."""

    def run() -> list[Finding]:
        command = shlex.join(node_test_command("retest", record.required_trials))
        code, output = run_program(command, config.node.slurm_name)
        last_line = output.strip().rpartition("\n")[2]
        if code:
            return [probe.failure(last_line)]
        return msgspec.json.decode(last_line, type=list[Finding])

    probe = Probe("node", "test", run, config.recovery.deep_timeout)
    return [probe] if record.retest else []


def mark_under_burn_in(node: NodeConfig) -> None:
    """Take a lock that lasts as long as this process, whatever it executes."""
    lock = _open_lock(node)
    fcntl.flock(lock, fcntl.LOCK_SH)
    os.set_inheritable(lock, True)


def is_under_burn_in(node: NodeConfig) -> bool:
    """Return whether a process holds that lock."""
    with os.fdopen(_open_lock(node)) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _open_lock(node: NodeConfig) -> int:
    return os.open(run_dir(node) / "burn-in.lock", os.O_CREAT | os.O_RDWR, 0o600)
