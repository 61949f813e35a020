"""One check of this node, as every hook and the agent run it: collect, judge, act."""

from contextlib import closing
from pathlib import Path

from slurm_hooks.core.config import Config
from slurm_hooks.core.findings import Finding, Verdict
from slurm_hooks.core.log import log
from slurm_hooks.health.gpus import judge_gpus, remember_gpus
from slurm_hooks.health.kernel_log import KernelLog
from slurm_hooks.health.nvml import read_gpus
from slurm_hooks.health.xids import judge_kernel_line
from slurm_hooks.node.drain import drain, find_node
from slurm_hooks.node.notices import post_notice, withdraw_notices
from slurm_hooks.node.state import NodeState, node_state
from slurm_hooks.slurm.client import Slurm


def check_node(config: Config, *, probe_gpus: bool = True) -> str | None:
    """Return the fault that keeps this node out of service, if any.

    A healthy node makes no call to Slurm.
    """
    node, slurm = config.node, Slurm(config.slurm)
    run_dir = node.path(node.run_dir)
    run_dir.mkdir(parents=True, exist_ok=True)
    run_dir.chmod(0o755)
    # Outside the lock: a probe that hangs must not keep the agent from acting on an XID.
    reading = read_gpus(node.probe_timeout, run_dir / "probe.lock") if probe_gpus else None

    with node_state(run_dir) as state:
        findings = []
        if reading:
            state.bus_ids = remember_gpus(reading, state.bus_ids)
            findings = judge_gpus(reading, state.bus_ids, node.gpus)
        if (
            state.seen_out_of_service
            and not find_node(slurm.nodes(), node.slurm_name).out_of_service
        ):
            log.info("%s was resumed, which closes its faults", node.slurm_name)
            state.open_fault, state.seen_out_of_service = "", False
            withdraw_notices(node)
        from_kernel = _read_kernel_log(node.path(node.kernel_log), state)
        for finding in from_kernel + findings:
            if finding.verdict in (Verdict.WARNING, Verdict.COULD_NOT_CHECK):
                log.warning("%s: %s", node.slurm_name, finding.reason)

        state.open_fault = state.open_fault or _first_fault(from_kernel)
        fault = state.open_fault or _first_fault(findings)
        if not fault:
            return None
        if config.mode == "observe":
            log.warning("would drain %s, but mode is observe: %s", node.slurm_name, fault)
            state.open_fault = ""
            return None
        if not drain(slurm, node.slurm_name, fault, config.breaker):
            return None
        state.seen_out_of_service = True
        # Listed after the drain, so that no job can arrive unnoticed.
        for job in slurm.jobs(f"--nodelist={node.slurm_name}"):
            if not job.ended:
                post_notice(node, job.attempt, fault)
        return fault


def _read_kernel_log(path: Path, state: NodeState) -> list[Finding]:
    """The distinct findings since the last check, in the order of their first appearance."""
    try:
        with closing(KernelLog(path, state.cursor)) as kernel_log:
            judged = (judge_kernel_line(line, state.bus_ids) for line in kernel_log.new_lines())
            findings = list(dict.fromkeys(filter(None, judged)))
    except OSError as error:
        return [Finding(Verdict.COULD_NOT_CHECK, f"cannot read {path}: {error.strerror}")]
    state.cursor = kernel_log.cursor
    return findings


def _first_fault(findings: list[Finding]) -> str:
    return next((finding.reason for finding in findings if finding.verdict is Verdict.FAULTY), "")
