"""The nodes to check, and the command that starts a scout on each."""

import os
import re
import sys
from typing import NamedTuple

from ckpt.preflight.messages import Share
from slurm_hooks.core.config import Config, config_path
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.hostlist import expand
from slurm_hooks.slurm.model import Node, current_attempt
from slurm_hooks.slurm.parsing import NODE_COLUMNS

_SCOUT = [sys.executable, "-m", "ckpt.preflight.scout"]
# These describe the whole job or the caller's own step, and srun would take them for wishes.
_OF_ANOTHER_SHAPE = re.compile(
    r"S(LURM|RUN)_(NTASKS|NPROCS|NNODES|JOB_NUM_NODES|TASKS_PER|CPUS_PER|GPU|GRES|TRES|MEM_|HINT"
    r"|CPU_BIND|DISTRIBUTION|THREADS|LABELIO|STD\w+MODE|EXPORT_ENV|EXACT|EXCLUSIVE|PTY_)"
)
_NODES_LINE = re.compile(r"^ +Nodes=(\S+) CPU_IDs=.* GRES=(.*)$", re.M)
_, _count_gpus = NODE_COLUMNS["gpus"]


class Post(NamedTuple):
    argv: list[str]
    environment: dict[str, str]
    share: Share


def this_machine(config: Config) -> dict[str, Post]:
    return {config.node.slurm_name: Post(_SCOUT, _environment(), Share())}


def nodes_of_job(config: Config) -> dict[str, Post]:
    """A step for each, since one node that is dead would keep a common step from starting."""
    slurm, attempt = Slurm(config.slurm), current_attempt()
    job = slurm.job(attempt.job) if attempt else None
    if not (job and job.running):
        raise ResurgeError("$SLURM_JOB_ID names no running job; unset it, or get a new allocation")
    allotted = allotted_gpus(slurm.run("scontrol", "--details", "show", "job", job.handle))
    given = {k: v for k, v in _environment().items() if not _OF_ANOTHER_SHAPE.match(k)}
    environment, nodes = slurm.environment(given), slurm.nodes()
    srun = [slurm.command("srun"), "--overlap", "--whole", "--nodes=1", "--ntasks=1"]
    srun += ["--export=ALL", "--mpi=none", "--job-name=preflight"]

    def post(node: Node) -> Post:
        share = Share(allotted.get(node.name, 0), node.gpus) if node.gpus else Share()
        # Not --gres, which Slurm can refuse in a job whose --gpus are spread unevenly.
        gpus = [f"--gpus={share.of_job}"] if share.of_job else []
        return Post([*srun, f"--nodelist={node.name}", *gpus, *_SCOUT], environment, share)

    return {name: post(nodes[name]) for name in job.hosts}


def allotted_gpus(details: str) -> dict[str, int]:
    """From `scontrol --details show job`, which alone tells them node by node."""
    lines = _NODES_LINE.findall(details)
    return {n: _count_gpus(gres) for hosts, gres in lines for n in expand(hosts)}


def _environment() -> dict[str, str]:
    """Scouts start in /, away from the caller's folder, which `python -m` would import from."""
    is_named = os.environ.get("RESURGE_CONFIG")
    return dict(os.environ) | ({"RESURGE_CONFIG": str(config_path())} if is_named else {})
