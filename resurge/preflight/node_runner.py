"""`python -m` this on a node. It answers each order on its input, and ends when that is closed.

Whatever may hang runs in a probe, which is forked after torch is imported and before CUDA starts.
So each trial has new processes and a new group, and inherits nothing from one that has failed.

What a job finds on a node: NCCL's variables, the network interfaces, and its folder.

The node's own probes, as far as a user may run them and they concern the job's GPUs.
"""

import importlib
import ipaddress
import os
import select
import signal
import socket
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec
import psutil

from ckpt.launcher.workers.group import defaults_for_all
from resurge.preflight.protocol import (
    REPLY_PREFIX,
    Check,
    GpuAllocation,
    MountInfo,
    NodeEnvironment,
    RunnerReply,
    RunnerRequest,
)
from slurm_hooks.core.config import Config, ScriptConfig, load_config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.findings import Finding, Verdict
from slurm_hooks.core.processes import kill_descendants
from slurm_hooks.health.amd import read_amd_gpus
from slurm_hooks.health.gpus import Gpu, GpuReading, gpu_label, remember_gpus
from slurm_hooks.health.infiniband import Ports
from slurm_hooks.health.probes import Meanwhile, Measurement, Probe, Reading, collect
from slurm_hooks.node.evaluate import evaluate_readonly
from slurm_hooks.node.jobs import local_job
from slurm_hooks.node.probe_sets import gpu_probe, probes_before_run, routine_probes
from slurm_hooks.node.state import read_state

_HEAT = ("temperature", "hardware slowdown", "thermal throttling")


class NodeHardware:
    def __init__(self, config: Config, share: GpuAllocation, meanwhile: Meanwhile) -> None:
        """It takes the first readings."""
        self._share, self._meanwhile = share, meanwhile
        self._state = state = read_state(config.node)
        self._bus_ids = state.bus_ids  # of the whole node
        config = msgspec.structs.replace(config, scripts=ScriptConfig())  # they are root's
        state.gpus_in_slurm = share.job_gpus or 0
        if share.job_gpus != share.node_gpus and "SLURM_JOB_ID" in os.environ:
            # A cgroup may hide the other jobs' GPUs, which would then seem to be gone.
            node, state.gpus = msgspec.structs.replace(config.node, gpus=0), []
            config = msgspec.structs.replace(config, node=node)
        self._config = config
        self._readings = collect(routine_probes(config, is_quick=True), None, meanwhile)
        seen = next((r for r in self._readings if isinstance(r, GpuReading)), GpuReading())
        self._bus_ids = max(self._bus_ids, [gpu.identity.bus_id for gpu in seen.gpus], key=len)
        self._own = own_gpus(seen, share, config.gpus.numbering)
        self.findings = self._judge(self._readings)

    @property
    def gpus(self) -> int:
        return len(self._own) if self._share.job_gpus is None else self._share.job_gpus

    @property
    def ports(self) -> list[int]:
        found = (reading for reading in self._readings if isinstance(reading, Ports))
        return [port["rate"] for ports in found for port in ports.active.values()]

    @property
    def nvlinks(self) -> dict[str, int]:
        return {
            gpu_label(gpu.identity.bus_id, self._state.bus_ids): gpu.values["NVLinks up"]
            for gpu in self._own
            if "NVLinks up" in gpu.values
        }

    def heat(self) -> list[Finding]:
        probes = [gpu_probe(self._config)] if self._own else []
        findings = self._judge(collect(probes, None, self._meanwhile))
        return [found for found in findings if found.check in _HEAT]

    def diagnose(self) -> list[Finding]:
        config, own = self._config, [gpu.identity.bus_id for gpu in self._own]
        if not self.gpus or read_amd_gpus(config.node.path(config.node.sysfs)):
            return []
        # DCGM sees the whole node, and loads the GPUs that it is given.
        is_sure = len(own) == self.gpus and len(self._bus_ids) >= self._share.node_gpus
        if not (is_sure and set(own) <= set(self._bus_ids) - {""}):
            problem = "cannot tell which of its GPUs are the job's"
            remedy = "Take whole nodes, with all their GPUs."
        elif any(gpu.processes for gpu in self._own):
            problem, remedy = "the GPUs are in use", "Let what runs on them end first."
        elif probes := probes_before_run(config, self._bus_ids, own):
            return [f for f in collect(probes, None, self._meanwhile) if isinstance(f, Finding)]
        else:
            problem = f"{config.dcgm.command} is not installed"
            remedy = "Ask an admin for NVIDIA's datacenter-gpu-manager."
        advice = f"{remedy} --no-dcgm does without."
        return [Finding(Verdict.COULD_NOT_CHECK, "", Check.DCGM.value, problem, advice=advice)]

    def _judge(self, readings: Sequence[Reading]) -> list[Finding]:
        findings = evaluate_readonly(self._config, self._state, readings)
        if self._share.job_gpus == 0:
            return [found for found in findings if not found.subject.startswith("GPU")]
        if self._share.job_gpus and self._share.job_gpus == self._share.node_gpus:
            return findings
        own = {"", *(gpu.identity.bus_id for gpu in self._own)}
        return [found for found in findings if found.gpu in own]


def own_gpus(seen: GpuReading, share: GpuAllocation, numbering: str) -> list[Gpu]:
    """In doubt, a GPU is the job's."""
    if share.job_gpus == 0:
        return []
    listed = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "")}
    tenant = local_job({"SLURM_JOB_ID": "0", **listed}, 0)
    if not tenant or len(seen.gpus) <= (share.job_gpus or 0):
        return seen.gpus
    known = remember_gpus(seen, [], numbering)
    return [gpu for gpu in seen.gpus if tenant.holds(gpu.identity.bus_id, known)]


def read_variables() -> dict[str, str]:
    return {k: v for k, v in os.environ.items() if k.startswith(("NCCL_", "TORCH_NCCL_"))}


def read_interfaces() -> dict[str, list[str]]:
    """As for NCCL, one counts only if it is up and has an address."""
    up = {name for name, status in psutil.net_if_stats().items() if status.isup}
    found: dict[str, list[str]] = {}
    for name, addresses in psutil.net_if_addrs().items():
        for address in addresses if name in up else ():
            if address.family in (socket.AF_INET, socket.AF_INET6):
                bits = int(ipaddress.ip_address(address.netmask or 0)).bit_count()
                found.setdefault(name, []).append(f"{address.address.partition('%')[0]}/{bits}")
    return found


def read_storage(folder: str) -> MountInfo:
    """`folder` has no links in it. This touches no file system, which might hang."""
    mounts = [m for m in psutil.disk_partitions(all=True) if Path(folder).is_relative_to(m[1])]
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return MountInfo(mount.fstype, mount.device, mount.opts) if mount else MountInfo()


def try_folder(folder: str) -> list[Measurement]:
    """By one node alone, so that a mount that is missing or hangs is put down to that node."""
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        file.write(b"preflight")
        os.fsync(file.fileno())
    status = os.statvfs(folder)
    return [Measurement("", {"free": status.f_bavail * status.f_frsize})]


_SECONDS_TO_DIE = 5


class NodeRunner:
    def __init__(self, config: Config, first: RunnerRequest) -> None:
        self._hardware = NodeHardware(config, first.allocation, _is_wanted)
        self._address = config.node.address
        self._gpus = 0  # that torch sees
        self._reserved: list[socket.socket] = []

    def obey(self, order: RunnerRequest) -> RunnerReply:
        readings = self._read(order)
        kill_descendants(_SECONDS_TO_DIE)  # so that the next trial finds the GPUs empty
        return RunnerReply(
            [reading for reading in readings if isinstance(reading, Finding)],
            [reading for reading in readings if isinstance(reading, Measurement)],
            self._look_around(order) if order.check is Check.HARDWARE else None,
            self._address or socket.gethostname(),
            self._reserve_port(),
        )

    def _read(self, order: RunnerRequest) -> Sequence[Reading]:
        match order.check:
            case Check.HARDWARE:
                return self._hardware.findings
            case Check.DCGM:
                return self._hardware.diagnose()
            case Check.DIRECTORY:
                read = partial(try_folder, order.folder)
                return _collect([Probe("", order.check.value, read, order.timeout)])
            case Check.TORCH:
                return self._start_torch(order)
            case Check.MATMUL:  # an idle GPU's temperature says little
                return self._on_each_device(order) + self._hardware.heat()
        return self._on_each_device(order)

    def _look_around(self, order: RunnerRequest) -> NodeEnvironment:
        return NodeEnvironment(
            read_variables(),
            read_interfaces(),
            self._hardware.ports,
            self._hardware.nvlinks,
            self._hardware.gpus,
            read_storage(order.folder),
        )

    def _start_torch(self, order: RunnerRequest) -> Sequence[Reading]:
        os.environ.update(defaults_for_all(os.environ, workers=1, siblings=1))
        os.environ |= {"OMP_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        if order.allocation.job_gpus == 0:  # those that it sees are other jobs'
            os.environ |= {"CUDA_VISIBLE_DEVICES": "", "ROCR_VISIBLE_DEVICES": ""}
        try:
            devices = importlib.import_module("resurge.preflight.device_checks")
        except (ImportError, OSError) as error:
            return [Finding(Verdict.COULD_NOT_CHECK, "", order.check.value, str(error))]
        readings = _collect([Probe("", order.check.value, devices.count, order.timeout)])
        self._gpus = sum(int(r.values["gpus"]) for r in readings if isinstance(r, Measurement))
        return readings

    def _on_each_device(self, order: RunnerRequest) -> list[Reading]:
        from resurge.preflight.device_checks import DeviceWorker

        workers = (
            DeviceWorker(index, self._gpus, self._address) for index in range(self._gpus or 1)
        )
        check = order.check.value
        return _collect(
            [Probe(w.name, check, partial(w.run, order), order.timeout) for w in workers]
        )

    def _reserve_port(self) -> int:
        """Bound but not listening, so that a worker can have it, and nobody else is given it."""
        both = socket.has_dualstack_ipv6()
        self._reserved.append(held := socket.socket(socket.AF_INET6 if both else socket.AF_INET))
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("", 0))
        return int(held.getsockname()[1])


def _is_wanted() -> bool:
    """Nothing but the end of the input comes during a trial."""
    return not select.select([sys.stdin], [], [], 0)[0]


def _collect(probes: Sequence[Probe]) -> list[Reading]:
    return collect(probes, None, _is_wanted)


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # by way of ending the probes
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # Slurm's notice to save
    scout = None
    for line in sys.stdin.buffer:
        order = msgspec.json.decode(line, type=RunnerRequest)
        scout = scout or NodeRunner(load_config(), order)
        replies.write(b"\n" + REPLY_PREFIX + msgspec.json.encode(scout.obey(order)) + b"\n")
        replies.flush()
    os._exit(0)  # spares the unloading of torch


if __name__ == "__main__":
    try:
        main()
    except ResurgeError as error:
        sys.exit(str(error))
