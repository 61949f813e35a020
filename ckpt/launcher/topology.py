"""Where this launcher stands among the job's launchers, and how many workers it has."""

import os
import re
import zlib
from contextlib import suppress

import msgspec

from ckpt.launcher.options import Endpoint, Options, Size
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.hostlist import expand

# Tells a launcher that was started later, by the chair, which job it joins.
TOPOLOGY_VARIABLE = "RESURGE_PLACE"
# Slurm numbers the batch script, the external step and salloc's shell from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_STORE_PORTS = range(15_000, 19_000)  # below those that the kernel hands out


class Topology(msgspec.Struct, frozen=True, kw_only=True):
    position: int | None  # its wish for a place in the order of ranks
    nodes: int  # that are expected, spares included
    size: Size
    tasks_per_node: int = 1  # launchers on this node, itself included
    step: str = ""  # names the srun that started all launchers, if one did
    store: Endpoint | None = None  # where a latecomer finds the others


def find_topology(options: Options) -> Topology:
    env, size, spares = os.environ, options.size, options.spares
    if given := env.pop(TOPOLOGY_VARIABLE, None):
        return msgspec.json.decode(given, type=Topology)
    in_step = 0 <= int(env.get("SLURM_STEP_ID", -1)) < _FIRST_SPECIAL_STEP
    in_step &= "SLURM_PTY_PORT" not in env  # a shell, in which only one task does anything
    if options.standalone or not in_step or env["SLURM_STEP_NUM_TASKS"] == "1":
        size = Size(1, 1) if options.standalone or not size else size
        if size.most + spares > 1 and not options.rendezvous.endpoints:
            raise ResurgeError(
                "the nodes cannot find each other; give --rdzv-endpoint or --master-addr, "
                "or start all launchers with one srun"
            )
        return Topology(position=options.rendezvous.node_rank, nodes=size.most + spares, size=size)

    nodes = int(env["SLURM_STEP_NUM_NODES"])
    size = size or Size(nodes - spares, nodes - spares)
    if not 0 < size.least <= nodes - spares:
        raise ResurgeError(
            f"srun gave {nodes} node{'s' * (nodes > 1)}, too few for {max(size.least, 1)} and "
            f"{spares} to spare; ask Slurm for more, or lower --nnodes or --spares"
        )
    # srun's port is random, which keeps a file left by a killed job from matching.
    names = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID", "SLURM_SRUN_COMM_PORT")
    return Topology(
        position=int(env["SLURM_PROCID"]),
        nodes=nodes,
        size=Size(size.least, min(size.most, nodes - spares)),
        tasks_per_node=len(env["SLURM_GTIDS"].split(",")),
        step="-".join(env.get(name, "0") for name in names),
    )


def guess_store(place: Topology) -> Endpoint | None:
    """Where the first launcher listens in a container, which may share no folder with the rest."""
    if not place.step:
        return None
    host = os.environ.get("SLURM_LAUNCH_NODE_IPADDR", "")
    if not host.startswith("127."):  # else all is on this machine
        host = expand(os.environ["SLURM_STEP_NODELIST"])[0]
    return Endpoint(host, _STORE_PORTS[zlib.crc32(place.step.encode()) % len(_STORE_PORTS)])


def count_workers(nproc_per_node: int | str | None, siblings: int) -> int:
    """This launcher's share. Under Slurm the default is one for each GPU."""
    if nproc_per_node is None:
        # Without Slurm's word for it, the node's GPUs may be other jobs'.
        return max(1, (gpus_on_node() or 0) // siblings) if "SLURM_JOB_ID" in os.environ else 1
    if isinstance(nproc_per_node, str):
        gpus = 0 if nproc_per_node == "cpu" else gpus_on_node()
        gpus = _gpu_count_from_nvml() if gpus is None else gpus
        if nproc_per_node == "gpu" and not gpus:
            raise ResurgeError("--nproc-per-node=gpu finds no GPU; ask for some, or give a number")
        return max(1, (gpus or len(os.sched_getaffinity(0))) // siblings)
    if nproc_per_node == 1:
        return 1
    if nproc_per_node % siblings:
        raise ResurgeError(
            f"srun started {siblings} launchers on this node, which cannot share "
            f"--nproc-per-node={nproc_per_node}; leave that flag out, or use --ntasks-per-node=1"
        )
    return nproc_per_node // siblings


def sees_only_its_own_gpus(workers: int, siblings: int) -> bool:
    """As with --gpus-per-task, where each task's GPUs are numbered from 0."""
    return siblings > 1 and _visible_gpus() == workers


def gpus_on_node() -> int | None:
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
    """Through NVML, since a process that has asked CUDA cannot fork workers that use it."""
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        count = int(pynvml.nvmlDeviceGetCount())
        pynvml.nvmlShutdown()
        return count
    return 0
