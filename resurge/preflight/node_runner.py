"""Runs preflight's checks on one node, for each request on stdin, until stdin is closed.

Whatever may hang runs in a probe: a child that is forked after torch is imported and before CUDA
starts. So each check has new processes and a new group, and inherits nothing from a failed one.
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

from ckpt.launcher.workers.group import default_environment
from resurge.preflight import protocol
from resurge.preflight.protocol import Check, GpuAllocation, RunnerReply, RunnerRequest
from slurm_hooks.core.config import Config, ScriptConfig, load_config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.findings import Finding, Verdict
from slurm_hooks.core.processes import kill_descendants
from slurm_hooks.health.amd import read_amd_gpus
from slurm_hooks.health.gpus import Gpu, GpuReading, gpu_label, update_known_gpus
from slurm_hooks.health.infiniband import Ports
from slurm_hooks.health.probes import Measurement, Probe, Reading, collect
from slurm_hooks.node.evaluate import evaluate_readonly
from slurm_hooks.node.jobs import local_job
from slurm_hooks.node.probe_sets import gpu_probe, probes_before_run, routine_probes
from slurm_hooks.node.state import read_state

_THERMAL_CHECKS = ("temperature", "hardware slowdown", "thermal throttling")
_KILL_TIMEOUT = 5
_CONNECT_TIMEOUT = 15
_RESERVED_PORTS = 16


class NodeHardware:
    """Runs the node's health probes, as far as a user may and they concern the job's GPUs."""

    def __init__(self, config: Config, allocation: GpuAllocation) -> None:
        self._allocation = allocation
        self._state = state = read_state(config.node)
        self._bus_ids = state.bus_ids  # of the whole node
        config = msgspec.structs.replace(config, scripts=ScriptConfig())  # they need root
        state.gpus_in_slurm = allocation.job_gpus or 0
        if allocation.job_gpus != allocation.node_gpus and "SLURM_JOB_ID" in os.environ:
            # A cgroup may hide the other jobs' GPUs, which would then seem to be missing.
            state.gpus = []
            node = msgspec.structs.replace(config.node, gpus=0)
            config = msgspec.structs.replace(config, node=node)
        self._config = config
        self._readings = _collect(routine_probes(config, is_quick=True))
        visible = next((r for r in self._readings if isinstance(r, GpuReading)), GpuReading())
        self._bus_ids = max(self._bus_ids, [gpu.identity.bus_id for gpu in visible.gpus], key=len)
        self._gpus = _job_gpus(visible, allocation, config.gpus.numbering)
        self.gpu_count = len(self._gpus) if allocation.job_gpus is None else allocation.job_gpus
        self.findings = self._evaluate(self._readings)

    def read_environment(self, directory: str) -> protocol.NodeEnvironment:
        """Return the node's NCCL variables, networks and NVLinks, and the mount of `directory`."""
        ports = [reading for reading in self._readings if isinstance(reading, Ports)]
        nvlinks = {
            gpu_label(gpu.identity.bus_id, self._state.bus_ids): gpu.values["NVLinks up"]
            for gpu in self._gpus
            if "NVLinks up" in gpu.values
        }
        return protocol.NodeEnvironment(
            {k: v for k, v in os.environ.items() if k.startswith(("NCCL_", "TORCH_NCCL_"))},
            _read_interfaces(),
            [port["rate"] for reading in ports for port in reading.active.values()],
            nvlinks,
            self.gpu_count,
            _find_mount(directory),
            has_efa=any(reading.efa for reading in ports),
        )

    def check_temperatures(self) -> list[Finding]:
        """Read the job's GPUs again, and return the findings on heat and throttling."""
        findings = self._evaluate(_collect([gpu_probe(self._config)] if self._gpus else []))
        return [found for found in findings if found.check in _THERMAL_CHECKS]

    def run_dcgm(self, level: int, timeout: float) -> list[Finding]:
        """Run DCGM's diagnostics on the job's GPUs, or say why they cannot run."""
        config, own = self._config, [gpu.identity.bus_id for gpu in self._gpus]
        if not self.gpu_count or read_amd_gpus(config.node.path(config.node.sysfs)):
            return []
        # DCGM sees the whole node and loads the GPUs that it is given, so they must be the job's.
        is_sure = len(own) == self.gpu_count and len(self._bus_ids) >= self._allocation.node_gpus
        if not (is_sure and set(own) <= set(self._bus_ids) - {""}):
            problem = "cannot tell which of the node's GPUs are the job's"
            remedy = "Allocate whole nodes, with all their GPUs."
        elif any(gpu.processes for gpu in self._gpus):
            problem, remedy = "the GPUs are in use", "Wait until their processes have ended."
        elif probes := probes_before_run(config, self._bus_ids, own, level, timeout):
            return [found for found in _collect(probes) if isinstance(found, Finding)]
        else:
            problem = f"{config.dcgm.command} {protocol.NOT_INSTALLED}"
            remedy = "Ask an admin to install NVIDIA's datacenter-gpu-manager."
        advice = f"{remedy} Or skip this check with --no-dcgm."
        return [Finding(Verdict.COULD_NOT_CHECK, "", Check.DCGM.value, problem, advice=advice)]

    def _evaluate(self, readings: Sequence[Reading]) -> list[Finding]:
        """Apply the node's health rules, and drop the findings on other jobs' GPUs."""
        findings = evaluate_readonly(self._config, self._state, readings)
        if self._allocation.job_gpus == 0:
            return [found for found in findings if not found.subject.startswith("GPU")]
        if self._allocation.job_gpus == self._allocation.node_gpus:
            return findings
        own = {"", *(gpu.identity.bus_id for gpu in self._gpus)}
        return [found for found in findings if found.gpu in own]


class NodeRunner:
    """Carries out the requests of `resurge preflight` on this node."""

    def __init__(self, config: Config, allocation: GpuAllocation) -> None:
        self._config, self._hardware = config, NodeHardware(config, allocation)
        self._address = config.node.address
        self._torch_gpus = 0
        self._reserved: list[socket.socket] = []

    def handle(self, request: RunnerRequest) -> RunnerReply:
        """Run one check, and kill whatever processes it has left behind."""
        readings = self._run_check(request)
        kill_descendants(_KILL_TIMEOUT)  # so that the next check finds the GPUs empty
        is_hardware = request.check is Check.HARDWARE
        return RunnerReply(
            [reading for reading in readings if isinstance(reading, Finding)],
            [reading for reading in readings if isinstance(reading, Measurement)],
            self._hardware.read_environment(request.directory) if is_hardware else None,
            self._address or socket.gethostname(),
            self._reserve_port(),
        )

    def _run_check(self, request: RunnerRequest) -> Sequence[Reading]:
        match request.check:
            case Check.HARDWARE:
                if self._reserved:  # it is not the first request, so the readings are old
                    self._hardware = NodeHardware(self._config, request.allocation)
                return self._hardware.findings
            case Check.DCGM:
                return self._hardware.run_dcgm(request.dcgm_level, request.timeout)
            case Check.DIRECTORY:
                read = partial(_write_test_file, request.directory)
                return _collect([Probe("", request.check.value, read, request.timeout)])
            case Check.TORCH:
                return self._import_torch(request)
            case Check.MATMUL:  # an idle GPU's temperature says little
                return self._run_on_each_device(request) + self._hardware.check_temperatures()
        return self._run_on_each_device(request)

    def _import_torch(self, request: RunnerRequest) -> Sequence[Reading]:
        os.environ.update(default_environment(os.environ, workers=1, tasks_per_node=1))
        os.environ |= {"OMP_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        if request.allocation.job_gpus == 0:  # any that it would see belong to other jobs
            os.environ |= {"CUDA_VISIBLE_DEVICES": "", "ROCR_VISIBLE_DEVICES": ""}
        try:
            checks = importlib.import_module("resurge.preflight.device_checks")
        except (ImportError, OSError) as error:
            return [Finding(Verdict.COULD_NOT_CHECK, "", request.check.value, str(error))]
        found = _collect([Probe("", request.check.value, checks.count_gpus, request.timeout)])
        self._torch_gpus = sum(int(r.values["gpus"]) for r in found if isinstance(r, Measurement))
        return found

    def _run_on_each_device(self, request: RunnerRequest) -> list[Reading]:
        from resurge.preflight.device_checks import DeviceWorker

        check, gpus = request.check.value, self._torch_gpus
        workers = (DeviceWorker(index, gpus, self._address) for index in range(gpus or 1))
        probes = [Probe(w.name, check, partial(w.run, request), request.timeout) for w in workers]
        return _collect(probes)

    def _reserve_port(self) -> int:
        """Bind a port without listening, so that a worker can take it and nobody else gets it."""
        family = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET
        self._reserved.append(held := socket.socket(family))
        if len(self._reserved) > _RESERVED_PORTS:
            self._reserved.pop(0).close()
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("", 0))
        return int(held.getsockname()[1])


def _collect(probes: Sequence[Probe]) -> list[Reading]:
    """Run the probes, and abandon them if stdin is readable: during a check, that means EOF."""
    return collect(probes, None, lambda: not select.select([sys.stdin], [], [], 0)[0])


def _job_gpus(visible: GpuReading, allocation: GpuAllocation, numbering: str) -> list[Gpu]:
    """Return the visible GPUs that belong to the job, or all of them if that is unknown."""
    if allocation.job_gpus == 0:
        return []
    listed = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "")}
    job = local_job({"SLURM_JOB_ID": "0", **listed}, 0)
    if not job or len(visible.gpus) <= (allocation.job_gpus or 0):
        return visible.gpus
    known = update_known_gpus(visible, [], numbering)
    return [gpu for gpu in visible.gpus if job.has_gpu(gpu.identity.bus_id, known)]


def _read_interfaces() -> dict[str, list[str]]:
    """Return the interfaces that NCCL can use: those that are up and have an address."""
    up = {name for name, status in psutil.net_if_stats().items() if status.isup}
    found: dict[str, list[str]] = {}
    for name, addresses in psutil.net_if_addrs().items():
        for address in addresses:
            if name in up and address.family in (socket.AF_INET, socket.AF_INET6):
                bits = int(ipaddress.ip_address(address.netmask or 0)).bit_count()
                found.setdefault(name, []).append(f"{address.address.partition('%')[0]}/{bits}")
    return found


def _find_mount(real_path: str) -> protocol.MountInfo:
    """Look a path up in the mount table, without touching a file system, which might hang."""
    mounts = [m for m in psutil.disk_partitions(all=True) if Path(real_path).is_relative_to(m[1])]
    if mount := max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None):
        return protocol.MountInfo(mount.fstype, mount.device, mount.opts)
    return protocol.MountInfo()


def _write_test_file(directory: str) -> list[Measurement]:
    """Write from this node alone, so that a missing or hung mount is attributed to it."""
    with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
        file.write(b"preflight")
        os.fsync(file.fileno())
    status = os.statvfs(directory)
    return [Measurement("", {"free": status.f_bavail * status.f_frsize})]


def _connect(callback: protocol.Callback) -> None:
    """Replace stdin and stdout, which a common step shares, with a connection to preflight."""
    env = os.environ
    host = callback.host or env["SLURM_LAUNCH_NODE_IPADDR"]
    node, task = env["SLURMD_NODENAME"], int(env["SLURM_PROCID"])
    gpus = len(env["SLURM_STEP_GPUS"].split(",")) if env.get("SLURM_STEP_GPUS") else 0
    hello = protocol.RunnerHello(callback.secret, node, task, gpus)
    try:
        with socket.create_connection((host, callback.port), _CONNECT_TIMEOUT) as connection:
            connection.settimeout(None)
            connection.sendall(msgspec.json.encode(hello) + b"\n")
            for descriptor in (0, 1):
                os.dup2(connection.fileno(), descriptor)
    except OSError as error:
        raise ResurgeError(f"cannot connect to preflight on {host}: {error}") from None


def main() -> None:
    """Answer requests on stdout. Whatever the checks print goes to stderr."""
    if callback := os.environ.pop(protocol.CALLBACK_VARIABLE, None):
        _connect(msgspec.json.decode(callback, type=protocol.Callback))
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # unwinding ends the probes
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # Slurm's signal to save a checkpoint
    runner = None
    for line in sys.stdin.buffer:
        request = msgspec.json.decode(line, type=RunnerRequest)
        runner = runner or NodeRunner(load_config(), request.allocation)
        reply = msgspec.json.encode(runner.handle(request))
        replies.write(b"\n" + protocol.REPLY_PREFIX + reply + b"\n")
        replies.flush()
    os._exit(0)  # skips the slow unloading of torch


if __name__ == "__main__":
    try:
        main()
    except ResurgeError as error:
        sys.exit(str(error))
