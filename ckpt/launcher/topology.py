"""The job's topology, from Slurm's variables and the flags: its nodes, tasks and GPUs."""

import os
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from ckpt.launcher.options import Endpoint, LaunchOptions, NodeRange
from ckpt.runs.slurm_task import is_in_step, is_typed_in_shell
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.hostlist import expand
from slurm_hooks.core.log import log
from slurm_hooks.core.units import plural

# Tells a launcher that the leader has respawned which job it joins.
TOPOLOGY_VARIABLE = "RESURGE_PLACE"
_STORE_PORTS = range(15_000, 19_000)  # below those that the kernel hands out


class Topology(msgspec.Struct, frozen=True, kw_only=True):
    """Where this launcher stands among the job's launchers."""

    requested_rank: int | None  # its srun task's rank, or --node-rank
    nodes: int  # that are expected, spares included
    size: NodeRange
    tasks_per_node: int = 1  # launchers on this node, itself included
    srun_step: str = ""  # identifies the srun that started all launchers, if one did
    store: Endpoint | None = None  # where a respawned launcher finds the others


def find_topology(options: LaunchOptions) -> Topology:
    """Return the topology of the srun step, or else the one that the flags describe."""
    env, size, spares = os.environ, options.size, options.spares
    if given := env.pop(TOPOLOGY_VARIABLE, None):
        return msgspec.json.decode(given, type=Topology)
    tasks = int(env.get("SLURM_STEP_NUM_TASKS", 1)) if is_in_step() else 1
    if options.standalone or tasks == 1 or is_typed_in_shell():
        size = NodeRange(1, 1) if options.standalone or not size else size
        if size.max_nodes + spares > 1 and not options.rendezvous.endpoints:
            raise ResurgeError(
                "the nodes cannot find each other; give --rdzv-endpoint or --master-addr, "
                "or start all launchers with one srun"
            )
        nodes = size.max_nodes + spares
        if nodes == 1 and tasks > 1 and env.get("SLURM_PROCID") == "0":
            why = "--standalone is given" if options.standalone else "this is its interactive shell"
            log.warning("the step's %d tasks do not train together, since %s", tasks, why)
        return Topology(requested_rank=options.rendezvous.node_rank, nodes=nodes, size=size)

    nodes = int(env["SLURM_STEP_NUM_NODES"])
    size = size or NodeRange(nodes - spares, nodes - spares)
    if not 0 < size.min_nodes <= nodes - spares:
        raise ResurgeError(
            f"srun gave {plural(nodes, 'node')}, too few for {max(size.min_nodes, 1)} and "
            f"{spares} to spare; ask Slurm for more, or lower --nnodes or --spares"
        )
    # srun's port is random, which keeps a file left by a killed job from matching.
    names = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID", "SLURM_SRUN_COMM_PORT")
    return Topology(
        requested_rank=int(env["SLURM_PROCID"]),
        nodes=nodes,
        size=NodeRange(size.min_nodes, min(size.max_nodes, nodes - spares)),
        tasks_per_node=len(env["SLURM_GTIDS"].split(",")),
        srun_step="-".join(env.get(name, "0") for name in names),
    )


def guess_store(topology: Topology) -> Endpoint | None:
    """Return where the first launcher listens, for containers, which may share no directory."""
    if not topology.srun_step:
        return None
    host = os.environ.get("SLURM_LAUNCH_NODE_IPADDR", "")
    if not host.startswith("127."):  # else all is on this machine
        host = expand(os.environ["SLURM_STEP_NODELIST"])[0]
    return Endpoint(host, _STORE_PORTS[zlib.crc32(topology.srun_step.encode()) % len(_STORE_PORTS)])


def count_workers(nproc_per_node: int | str | None, tasks_per_node: int) -> int:
    """Return this launcher's share of the node's workers. Slurm's default is one for each GPU."""
    if nproc_per_node is None:
        if "SLURM_JOB_ID" not in os.environ:
            return 1  # the node's GPUs may be other jobs'
        return max(1, (gpus_on_node() or 0) // tasks_per_node)
    if isinstance(nproc_per_node, str):
        gpus = 0 if nproc_per_node == "cpu" else gpus_on_node()
        gpus = _gpu_count_from_nvml() if gpus is None else gpus
        if nproc_per_node == "gpu" and not gpus:
            raise ResurgeError("--nproc-per-node=gpu finds no GPU; ask for some, or give a number")
        return max(1, (gpus or len(os.sched_getaffinity(0))) // tasks_per_node)
    if nproc_per_node == 1:
        return 1
    if nproc_per_node % tasks_per_node:
        raise ResurgeError(
            f"srun started {tasks_per_node} launchers on this node, which cannot share "
            f"--nproc-per-node={nproc_per_node}; leave that flag out, or use --ntasks-per-node=1"
        )
    return nproc_per_node // tasks_per_node


def sees_only_its_own_gpus(workers: int, tasks_per_node: int) -> bool:
    """Return whether each task's GPUs are numbered from 0, as with --gpus-per-task."""
    return tasks_per_node > 1 and _visible_gpus() == workers


def resource_warnings(workers: int, tasks_per_node: int) -> Iterator[str]:
    """Yield what will slow or break these workers, in the way that Slurm has bound the task."""
    if "SLURM_JOB_ID" not in os.environ:
        return
    if (cpus := len(os.sched_getaffinity(0))) < workers:
        yield (
            f"{workers} workers share {plural(cpus, 'CPU')}; ask for more with --cpus-per-task, "
            "and give it to srun too, which may not inherit it"
        )
    if sees_only_its_own_gpus(workers, tasks_per_node):
        yield (
            "each task sees only its own GPUs, as with --gpus-per-task, so NCCL may fail or lose "
            "NVLink if Slurm constrains devices; use --ntasks-per-node=1 and --gpus-per-node"
        )


def gpus_on_node() -> int | None:
    """Return how many GPUs the job has on this node, if the environment tells."""
    visible, allotted = _visible_gpus(), os.environ.get("SLURM_GPUS_ON_NODE", "")
    if allotted.isdecimal() and (visible is None or "," in os.environ.get("SLURM_GTIDS", "")):
        return int(allotted)
    return visible


def _visible_gpus() -> int | None:
    for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        if name in os.environ:
            return len(re.findall(r"(?:^|,)\s*(?:\d|GPU-|MIG-)", os.environ[name]))
    return None


def _gpu_count_from_nvml() -> int:
    """Ask NVML, since a process that has asked CUDA cannot fork workers that use it."""
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        count = int(pynvml.nvmlDeviceGetCount())
        pynvml.nvmlShutdown()
        return count
    return 0
