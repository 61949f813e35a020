"""Injects simulated faults into a sandbox's nodes, and repairs them."""

import re
from contextlib import suppress

import psutil

from resurge.sandbox.cluster import Sandbox
from resurge.sandbox.hardware import SimulatedHardware
from resurge.site.daemons import node_config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.node.job_channel import request_check, withdraw_evictions

_LOST = {"error": 15}
# The description of each, and the readings that it changes in the simulated NVML
_GPU_FAULTS = {
    "lost": ("is lost", _LOST),
    "missing": ("is missing", {"missing": 1}),
    "hung": ("never answers", {"hung": 1}),
    "ecc": ("has an uncorrectable ECC error", {"uncorrectable": 1}),
    "ecc-storm": ("has corrected 5,000 ECC errors", {"corrected": 5000}),
    "remap": ("has a row to remap", {"remap_pending": 1}),
    "remap-failed": ("could not remap a row", {"remap_failed": 1}),
    "hot": ("is at 92 C", {"temperature": 92}),
    "power-brake": ("is throttled by its power brake", {"clock_events": 0x80}),
    "nvlink": ("has lost an NVLink", {"links_up": 17}),
    "pcie": ("is down to 4 PCIe lanes", {"lanes": 4}),
    "fabric": ("has no NVLink fabric", {"fabric_state": 1}),
    "leak": ("has 20 GiB in use, but no process", {"used_mib": 20_480}),
    # No sensor shows these. silicon.c reads them.
    "wrong-results": ("now and then computes a wrong product", {"wrong_products": 1}),
    "slow": ("computes slowly", {"slow_products": 1}),
    "slow-network": ("sends slowly to other nodes", {"slow_network": 1}),
}
# What comes with an XID on real hardware: the rest of its line, and what NVML then shows
_XIDS = {
    79: ("GPU has fallen off the bus.", _LOST),
    94: ("Contained: SM (0x1). RST: No, D-RST: No", {"uncorrectable": 1, "remap_pending": 1}),
    154: ("GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)", {}),
}
_FATAL_SXID = "nvidia-nvswitch0: SXid (PCI:0000:c4:00.0): 20034, Fatal, Link 3 simulated"
_KILL_THE_WORKER = ("xid:79", "xid:94", "lost", "missing")
NAMED_FAULTS = (*_GPU_FAULTS, "nvswitch", "ib-down", "ib-slow", "host-memory", "unmounted")
FAULTS = f"xid:N, {', '.join(NAMED_FAULTS)} or power-off"


def inject(sandbox: Sandbox, node: str, fault: str, gpu: int = 0, *, lasting: bool = False) -> str:
    """Inject a fault, and describe it. A `lasting` fault of a GPU outlives resets and reboots."""
    sandbox.require_up()
    hardware = sandbox.hardware(node)
    if fault == "power-off":
        sandbox.machine(node).power_off()
        return f"{node} has lost power (simulated): its slurmd, agent and jobs are killed"
    description = f"{node}: {_apply_fault(hardware, fault, gpu)} (simulated)"
    if lasting:
        hardware.set_gpu(gpu, broken=1)
    if fault in _KILL_THE_WORKER and _kill_workers(sandbox, node, gpu):
        description += ", and its worker dies"
    if not fault.startswith("xid:"):
        request_check(node_config(sandbox.config, node))  # rather than wait for the periodic check
    return description


def repair(sandbox: Sandbox, node: str) -> str:
    """Replace a node's hardware and boot it, and say what follows. Its agent undrains it."""
    sandbox.require_up()
    sandbox.hardware(node).install()
    withdraw_evictions(node_config(sandbox.config, node))  # as a real boot would
    if not sandbox.machine(node).is_on:
        sandbox.power_on(node)
    request_check(node_config(sandbox.config, node))
    in_slurm = sandbox.slurm.node(node)
    if not in_slurm.drained_by_resurge:
        return f"{node} is repaired."
    if in_slurm.drain_record.faults < sandbox.config.recovery.max_faults:
        return f"{node} is repaired. Its agent resumes it once it is idle and passes its checks."
    return (
        f"{node} is repaired, but has failed too often for its agent to resume it. "
        f"To resume it: scontrol update NodeName={node} State=RESUME"
    )


def _apply_fault(hardware: SimulatedHardware, fault: str, gpu: int) -> str:
    if match := re.fullmatch(r"xid:([0-9]{1,3})", fault):
        text, readings = _XIDS.get(int(match[1]), ("simulated", {}))
        hardware.set_gpu(gpu, **readings)
        hardware.log_xid(gpu, int(match[1]), text)
        return f"GPU {gpu} logs XID {match[1]}"
    if fault in _GPU_FAULTS:
        hardware.set_gpu(gpu, **_GPU_FAULTS[fault][1])
        return f"GPU {gpu} {_GPU_FAULTS[fault][0]}"
    match fault:
        case "nvswitch":
            hardware.log(_FATAL_SXID)
            return "an NVSwitch logs a fatal error"
        case "ib-down":
            hardware.set_port("1: DOWN")
            return "its InfiniBand port is down"
        case "ib-slow":
            hardware.set_port("4: ACTIVE", rate=100)
            return "its InfiniBand port is down to 100 Gb/s"
        case "host-memory":
            hardware.log("EDAC MC0: 1 UE memory read error on DIMM#0 (simulated)")
            return "its memory has an uncorrectable error"
        case "unmounted":
            hardware.set_mounted(False)
            return "its file system for checkpoints is not mounted"
    raise ResurgeError(f"there is no fault {fault!r}; choose {FAULTS}")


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
