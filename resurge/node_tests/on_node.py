"""The parts of a node test that run on a node, as root: `python -m` this module CONFIG TASK JSON.

They run under Resurge's own Python. Only the runner goes on under the one that has PyTorch.
"""

import os
import shutil
import sys
from itertools import islice
from pathlib import Path
from typing import NoReturn

import msgspec

from requeue.fleet.node_tests import NodeTestPlan, Speeds, publish_results
from resurge.node_tests.run import Conclusion, conclude, fault_conclusions, node_test
from resurge.preflight.protocol import Check
from resurge.preflight.results import PreflightOptions
from resurge.preflight.runner_pool import job_runners, local_runner
from slurm_hooks.core.config import Config, load_config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Kind
from slurm_hooks.health.sysfs import read_text
from slurm_hooks.node.check import check_node, return_on_probation
from slurm_hooks.node.drain_record import read_node
from slurm_hooks.node.job_channel import request_check
from slurm_hooks.node.remediation.node_tests import mark_under_burn_in, node_test_command
from slurm_hooks.node.state import locked_state, record_event
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.model import DrainRecord

_RETEST_ROUNDS = 3
_OWN_SCOPE = ["systemd-run", "--scope", "--quiet", "--"]


def run_idle_test(config: Config, plan: NodeTestPlan) -> None:
    """Test the nodes of this job for one round, and leave the results in the job."""
    tests, runners = config.node_tests, job_runners(config, node_test_command("runner", False))
    options = PreflightOptions(dcgm_level=tests.dcgm_level, dcgm_timeout=tests.time_limit / 2)
    with node_test(config, runners, plan, options) as rounds:
        scorecard = next(rounds)
    conclude(runners, fault_conclusions(scorecard, list(runners)))
    results = [scorecard.result(node) for node in runners]
    publish_results(Slurm(config.slurm), int(os.environ["SLURM_JOB_ID"]), results)


def retest(config: Config, required: Speeds) -> None:
    """Repeat the test on this drained node, for its agent, and print the findings as JSON."""
    name, runners = config.node.slurm_name, local_runner(config, node_test_command("runner", False))
    level = (config.node_tests.dcgm_level or 2) if Check.DCGM.trial in required else 0
    options = PreflightOptions(dcgm_level=level, dcgm_timeout=config.recovery.deep_timeout)
    plan = NodeTestPlan("retest", required={name: required})
    with node_test(config, runners, plan, options) as rounds:
        *_, scorecard = islice(rounds, _RETEST_ROUNDS)
    print(msgspec.json.encode(scorecard.findings(name)).decode())


def become_runner(config: Config, is_burn_in: bool) -> NoReturn:
    """Execute preflight's runner, under the Python that this node's config names."""
    python = config.node_tests.python or sys.executable
    if not os.access(python, os.X_OK):
        raise ResurgeError(f"cannot run {python}; check node_tests.python")
    argv = [python, "-I", "-m", "resurge.preflight.node_runner"]
    if is_burn_in:
        mark_under_burn_in(config.node)
        # A step outside a job is given no GPU, and Slurm's cgroup would hide them all from it.
        for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"):
            os.environ.pop(name, None)
        if "/step_" in read_text(Path("/proc/self/cgroup")) and shutil.which(_OWN_SCOPE[0]):
            argv = [*_OWN_SCOPE, *argv]
    os.execvp(argv[0], argv)


def act_on(config: Config, conclusion: Conclusion) -> None:
    """Latch the test's faults, on which the node drains as on any other, or return the node."""
    check_node(config, diagnostics=conclusion.faults)
    request_check(config.node)
    if conclusion.resume_from is None:
        return
    with locked_state(config.node) as state:
        node = read_node(Slurm(config.slurm), config.node)
        if node.reason != conclusion.resume_from:
            raise ResurgeError(f"it stays as it is, since its Reason is now {node.reason!r}")
        if fault := next((f for f in state.latched_faults if not f.retest), None):
            raise ResurgeError(f"it stays out, for {fault.reason}")
        # Like an admin's resume, it ends a series of faults.
        record = DrainRecord(faults=min(node.drain_record.faults, 1))
        return_on_probation(config, state, node, record)
    hours = config.recovery.probation / 3600
    reason = f"passed its burn-in, and is back on probation for {hours:g} h"
    record_event(config.node, Kind.RETURNED, reason)


def main(path: str, task: str, argument: str) -> None:
    """Run one task."""
    os.environ["RESURGE_CONFIG"] = path
    config, decode = load_config(), msgspec.json.decode
    match task:
        case "idle":
            run_idle_test(config, decode(argument, type=NodeTestPlan))
        case "retest":
            retest(config, decode(argument, type=Speeds))
        case "runner":
            become_runner(config, decode(argument, type=bool))
        case "conclude":
            act_on(config, decode(argument, type=Conclusion))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except ResurgeError as error:
        sys.exit(str(error))
