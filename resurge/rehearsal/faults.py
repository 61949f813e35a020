"""Breaking a sandbox node, and mending it."""

import re
from contextlib import suppress

import psutil

from resurge.rehearsal.sandbox import Sandbox
from slurm_hooks.core.errors import ResurgeError

FAULTS = "xid:N, ecc, lost, missing, hung or power-off"


def inject(sandbox: Sandbox, node: str, fault: str, gpu: int = 0) -> str:
    """Return what was done. A GPU that leaves the bus takes its worker with it."""
    sandbox.require_up()
    hardware = sandbox.hardware(node)
    if fault == "power-off":
        sandbox.machine(node).power_off()
        return f"{node} has lost power (simulated): its slurmd, agent and jobs are killed"
    if match := re.fullmatch(r"xid:([0-9]{1,3})", fault):
        hardware.log_xid(gpu, int(match[1]))
        said = f"GPU {gpu} of {node} logs XID {match[1]} (simulated)"
    elif fault == "ecc":
        hardware.set_gpu(gpu, ecc_errors=1)
        said = f"GPU {gpu} of {node} has an uncorrectable ECC error (simulated)"
    elif fault in ("lost", "missing", "hung"):
        hardware.set_gpu(gpu, fault)
        said = f"GPU {gpu} of {node} is {fault} (simulated)"
    else:
        raise ResurgeError(f"there is no fault {fault!r}; choose {FAULTS}")
    if fault == "xid:79":
        hardware.set_gpu(gpu, "lost")
    if fault in ("xid:79", "lost", "missing") and _kill_workers(sandbox, node, gpu):
        said += ", and its worker dies"
    return said


def repair(sandbox: Sandbox, node: str) -> None:
    """Mend the hardware and resume the node, as an admin would."""
    sandbox.require_up()
    sandbox.hardware(node).reset()
    if not sandbox.machine(node).is_on:
        sandbox.power_on(node)
    if sandbox.slurm.nodes()[node].out_of_service:
        sandbox.slurm.update_node(node, State="RESUME")


def _kill_workers(sandbox: Sandbox, node: str, gpu: int) -> int:
    killed = 0
    for process in sandbox.machine(node).processes():
        with suppress(psutil.Error, LookupError, ValueError):  # gone already, or no worker
            variables = process.environ()  # a forked worker shows its launcher's
            local_rank = variables.get("LOCAL_RANK") or process.name().removeprefix("worker-")
            if variables["CUDA_VISIBLE_DEVICES"].split(",")[int(local_rank)] == str(gpu):
                process.kill()
                killed += 1
    return killed
