"""The node's own probes, as far as a user may run them and they concern the job's GPUs."""

import os
from collections.abc import Sequence

import msgspec

from ckpt.preflight.messages import Share, Trial
from slurm_hooks.core.config import Config, ScriptConfig
from slurm_hooks.core.findings import Finding, Verdict
from slurm_hooks.health.amd import read_amd_gpus
from slurm_hooks.health.gpus import Gpu, GpuReading, gpu_label, remember_gpus
from slurm_hooks.health.infiniband import Ports
from slurm_hooks.health.probes import Meanwhile, Reading, collect
from slurm_hooks.node.examine import evaluate_readonly
from slurm_hooks.node.plan import gpu_probe, probes_before_run, routine_probes
from slurm_hooks.node.state import read_state
from slurm_hooks.node.tenants import local_job

_HEAT = ("temperature", "hardware slowdown", "thermal throttling")


class Hardware:
    def __init__(self, config: Config, share: Share, meanwhile: Meanwhile) -> None:
        """It takes the first readings."""
        self._share, self._meanwhile = share, meanwhile
        self._state = state = read_state(config.node)
        self._bus_ids = state.bus_ids  # of the whole node
        config = msgspec.structs.replace(config, scripts=ScriptConfig())  # they are root's
        state.gpus_in_slurm = share.of_job or 0
        if share.of_job != share.of_node and "SLURM_JOB_ID" in os.environ:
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
        return len(self._own) if self._share.of_job is None else self._share.of_job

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
        is_sure = len(own) == self.gpus and len(self._bus_ids) >= self._share.of_node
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
        return [Finding(Verdict.COULD_NOT_CHECK, "", Trial.DIAGNOSIS.value, problem, advice=advice)]

    def _judge(self, readings: Sequence[Reading]) -> list[Finding]:
        findings = evaluate_readonly(self._config, self._state, readings)
        if self._share.of_job == 0:
            return [found for found in findings if not found.subject.startswith("GPU")]
        if self._share.of_job and self._share.of_job == self._share.of_node:
            return findings
        own = {"", *(gpu.identity.bus_id for gpu in self._own)}
        return [found for found in findings if found.gpu in own]


def own_gpus(seen: GpuReading, share: Share, numbering: str) -> list[Gpu]:
    """In doubt, a GPU is the job's."""
    if share.of_job == 0:
        return []
    listed = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "")}
    tenant = local_job({"SLURM_JOB_ID": "0", **listed}, 0)
    if not tenant or len(seen.gpus) <= (share.of_job or 0):
        return seen.gpus
    known = remember_gpus(seen, [], numbering)
    return [gpu for gpu in seen.gpus if tenant.holds(gpu.identity.bus_id, known)]
