"""The scouts' processes. One that dies or falls silent is given up, and the others go on.

The nodes to check, and the command that starts a scout on each.
"""

import os
import re
import selectors
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import msgspec

from ckpt.launcher.clock import SuspendAwareClock
from resurge.preflight.protocol import REPLY_PREFIX, GpuAllocation, RunnerReply, RunnerRequest
from slurm_hooks.core.config import Config, config_path
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import one_line
from slurm_hooks.core.hostlist import expand
from slurm_hooks.core.processes import allow_all_descriptors, memory_file
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.model import Node, current_attempt
from slurm_hooks.slurm.parsing import NODE_COLUMNS

_SCOUT = [sys.executable, "-m", "resurge.preflight.node_runner"]
# These describe the whole job or the caller's own step, and srun would take them for wishes.
_OF_ANOTHER_SHAPE = re.compile(
    r"S(LURM|RUN)_(NTASKS|NPROCS|NNODES|JOB_NUM_NODES|TASKS_PER|CPUS_PER|GPU|GRES|TRES|MEM_|HINT"
    r"|CPU_BIND|DISTRIBUTION|THREADS|LABELIO|STD\w+MODE|EXPORT_ENV|EXACT|EXCLUSIVE|PTY_)"
)
_NODES_LINE = re.compile(r"^ +Nodes=(\S+) CPU_IDs=.* GRES=(.*)$", re.M)
_, _count_gpus = NODE_COLUMNS["gpus"]


class RunnerSpec(NamedTuple):
    argv: list[str]
    environment: dict[str, str]
    allocation: GpuAllocation


def local_runner(config: Config) -> dict[str, RunnerSpec]:
    return {config.node.slurm_name: RunnerSpec(_SCOUT, _environment(), GpuAllocation())}


def job_runners(config: Config) -> dict[str, RunnerSpec]:
    """A step for each, since one node that is dead would keep a common step from starting."""
    slurm, attempt = Slurm(config.slurm), current_attempt()
    job = slurm.job(attempt.job) if attempt else None
    if not (job and job.running):
        raise ResurgeError("$SLURM_JOB_ID names no running job; unset it, or get a new allocation")
    allotted = allocated_gpus(slurm.run("scontrol", "--details", "show", "job", job.handle))
    given = {k: v for k, v in _environment().items() if not _OF_ANOTHER_SHAPE.match(k)}
    environment, nodes = slurm.environment(given), slurm.nodes()
    srun = [slurm.command("srun"), "--overlap", "--whole", "--nodes=1", "--ntasks=1"]
    srun += ["--export=ALL", "--mpi=none", "--job-name=preflight"]

    def post(node: Node) -> RunnerSpec:
        share = (
            GpuAllocation(allotted.get(node.name, 0), node.gpus) if node.gpus else GpuAllocation()
        )
        # Not --gres, which Slurm can refuse in a job whose --gpus are spread unevenly.
        gpus = [f"--gpus={share.job_gpus}"] if share.job_gpus else []
        return RunnerSpec([*srun, f"--nodelist={node.name}", *gpus, *_SCOUT], environment, share)

    return {name: post(nodes[name]) for name in job.hosts}


def allocated_gpus(details: str) -> dict[str, int]:
    """From `scontrol --details show job`, which alone tells them node by node."""
    lines = _NODES_LINE.findall(details)
    return {n: _count_gpus(gres) for hosts, gres in lines for n in expand(hosts)}


def _environment() -> dict[str, str]:
    """Scouts start in /, away from the caller's folder, which `python -m` would import from."""
    is_named = os.environ.get("RESURGE_CONFIG")
    return dict(os.environ) | ({"RESURGE_CONFIG": str(config_path())} if is_named else {})


_PARTING_SECONDS = 5


class _RunnerProcess:
    def __init__(self, post: RunnerSpec) -> None:
        self._complaints, self._heard = memory_file("stderr"), b""
        self.process = subprocess.Popen(
            post.argv,
            env=post.environment,
            cwd="/",
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._complaints,
            start_new_session=True,  # Ctrl-C is for us, who then end them in good order
        )
        assert self.process.stdin and self.process.stdout
        self.orders, self.replies = self.process.stdin, self.process.stdout

    def listen(self) -> RunnerReply | None:
        if not (part := self.replies.read(1 << 16)):
            with suppress(subprocess.TimeoutExpired):  # for its last words
                self.process.wait(_PARTING_SECONDS)
            raise EOFError
        *lines, self._heard = (self._heard + part).split(b"\n")
        texts = [line.removeprefix(REPLY_PREFIX) for line in lines if line.startswith(REPLY_PREFIX)]
        return msgspec.json.decode(texts[0], type=RunnerReply) if texts else None

    def last_words(self) -> str:
        start = max(0, os.fstat(self._complaints).st_size - 4096)
        lines = os.pread(self._complaints, 4096, start).decode(errors="replace").splitlines()
        return one_line("; ".join([line for line in lines if line.strip()][-2:]))[-300:]


class RunnerPool:
    def __init__(self) -> None:
        self._scouts: dict[str, _RunnerProcess] = {}
        self.lost: dict[str, str] = {}  # with how

    def start(self, posts: Mapping[str, RunnerSpec]) -> None:
        allow_all_descriptors()
        for node, post in posts.items():
            self._scouts[node] = _RunnerProcess(post)

    def request(
        self, orders: Mapping[str, RunnerRequest], seconds: float
    ) -> dict[str, RunnerReply]:
        """All at once. A node without a reply is lost from then on."""
        replies, clock = {}, SuspendAwareClock()
        with selectors.DefaultSelector() as waiting:
            for node in orders.keys() - self.lost:
                with suppress(BrokenPipeError):  # its output then ends too
                    self._scouts[node].orders.write(msgspec.json.encode(orders[node]) + b"\n")
                waiting.register(self._scouts[node].replies, selectors.EVENT_READ, node)
            while waiting.get_map() and clock() < seconds:
                for key, _ in waiting.select(0.5):
                    try:
                        if not (reply := self._scouts[key.data].listen()):
                            continue
                        replies[key.data] = reply
                    except (EOFError, msgspec.DecodeError):
                        self._give_up(key.data, "it died", orders[key.data])
                    waiting.unregister(key.fileobj)
            for key in waiting.get_map().values():
                self._give_up(key.data, f"no answer in {seconds:g} s", orders[key.data])
        return {node: replies[node] for node in orders if node in replies}

    def close(self) -> None:
        """srun turns TERM into a KILL for its step."""
        for scout in self._scouts.values():
            scout.orders.close()
        for end in (subprocess.Popen.terminate, subprocess.Popen.kill):
            deadline = time.monotonic() + _PARTING_SECONDS
            for scout in self._scouts.values():
                try:
                    scout.process.wait(max(0, deadline - time.monotonic()))
                except subprocess.TimeoutExpired:
                    end(scout.process)

    def _give_up(self, node: str, how: str, order: RunnerRequest) -> None:
        scout = self._scouts[node]
        said = scout.last_words()
        self.lost[node] = f"{how}, during the {order.check.value} check" + f" ({said})" * bool(said)
        scout.process.terminate()
