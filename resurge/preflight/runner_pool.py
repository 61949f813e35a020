"""Starts a node_runner.py process on each node of the allocation, and sends requests to them."""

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

from ckpt.launcher.protocol import SuspendAwareClock
from resurge.preflight.protocol import REPLY_PREFIX, GpuAllocation, RunnerReply, RunnerRequest
from slurm_hooks.core.config import Config, config_path
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import one_line
from slurm_hooks.core.hostlist import expand
from slurm_hooks.core.processes import memory_file, raise_open_file_limit
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.model import Node, current_attempt
from slurm_hooks.slurm.parsing import NODE_COLUMNS

_RUNNER = [sys.executable, "-m", "resurge.preflight.node_runner"]
_EXIT_TIMEOUT = 5
# These describe the whole job or the caller's own step, and srun would take them for options.
_STEP_VARIABLES = re.compile(
    r"S(LURM|RUN)_(NTASKS|NPROCS|NNODES|JOB_NUM_NODES|TASKS_PER|CPUS_PER|GPU|GRES|TRES|MEM_|HINT"
    r"|CPU_BIND|DISTRIBUTION|THREADS|LABELIO|STD\w+MODE|EXPORT_ENV|EXACT|EXCLUSIVE|PTY_)"
)
_NODES_LINE = re.compile(r"^ +Nodes=(\S+) CPU_IDs=.* GRES=(.*)$", re.M)
_, _count_gpus = NODE_COLUMNS["gpus"]


class RunnerSpec(NamedTuple):
    """Says how to start the runner on one node."""

    argv: list[str]
    env: dict[str, str]
    allocation: GpuAllocation


def local_runner(config: Config) -> dict[str, RunnerSpec]:
    """Return a runner for this machine alone, under its node name."""
    return {config.node.slurm_name: RunnerSpec(_RUNNER, _runner_env(), GpuAllocation())}


def job_runners(config: Config) -> dict[str, RunnerSpec]:
    """Return one srun for each node of this job, since a dead node would block a common step."""
    slurm, attempt = Slurm(config.slurm), current_attempt()
    job = slurm.job(attempt.job) if attempt else None
    if not (job and job.running):
        raise ResurgeError("$SLURM_JOB_ID names no running job; unset it, or get a new allocation")
    counts = allocated_gpus(slurm.run("scontrol", "--details", "show", "job", job.handle))
    inherited = {k: v for k, v in _runner_env().items() if not _STEP_VARIABLES.match(k)}
    env, nodes = slurm.environment(inherited), slurm.nodes()
    srun = [slurm.command("srun"), "--overlap", "--whole", "--nodes=1", "--ntasks=1"]
    srun += ["--export=ALL", "--mpi=none", "--job-name=preflight"]

    def spec(node: Node) -> RunnerSpec:
        allocation = GpuAllocation(counts.get(node.name, 0) if node.gpus else None, node.gpus)
        # Not --gres, which Slurm can refuse in a job whose --gpus are spread unevenly.
        gpus = [f"--gpus={allocation.job_gpus}"] if allocation.job_gpus else []
        return RunnerSpec([*srun, f"--nodelist={node.name}", *gpus, *_RUNNER], env, allocation)

    return {name: spec(nodes[name]) for name in job.hosts}


def allocated_gpus(details: str) -> dict[str, int]:
    """Parse a job's GPUs by node, which only `scontrol --details show job` tells."""
    lines = _NODES_LINE.findall(details)
    return {n: _count_gpus(gres) for hosts, gres in lines for n in expand(hosts)}


def _runner_env() -> dict[str, str]:
    """Return our environment with an absolute $RESURGE_CONFIG, since runners start in /."""
    is_set = os.environ.get("RESURGE_CONFIG")
    return dict(os.environ) | ({"RESURGE_CONFIG": str(config_path())} if is_set else {})


class _RunnerProcess:
    def __init__(self, spec: RunnerSpec) -> None:
        self._stderr = memory_file("stderr")
        self._partial_line = b""
        self.process = subprocess.Popen(
            spec.argv,
            env=spec.env,
            cwd="/",  # `python -m` would import from the caller's directory
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            start_new_session=True,  # Ctrl-C reaches only us, and we end the runners in order
        )
        assert self.process.stdin and self.process.stdout
        self.stdin, self.stdout = self.process.stdin, self.process.stdout

    def read_reply(self) -> RunnerReply | None:
        """Read what is available, and return the reply once it is complete."""
        if not (data := self.stdout.read(1 << 16)):
            with suppress(subprocess.TimeoutExpired):  # so that its stderr is complete
                self.process.wait(_EXIT_TIMEOUT)
            raise EOFError
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        texts = [line.removeprefix(REPLY_PREFIX) for line in lines if line.startswith(REPLY_PREFIX)]
        return msgspec.json.decode(texts[0], type=RunnerReply) if texts else None

    def stderr_tail(self) -> str:
        start = max(0, os.fstat(self._stderr).st_size - 4096)
        lines = os.pread(self._stderr, 4096, start).decode(errors="replace").splitlines()
        return one_line("; ".join([line for line in lines if line.strip()][-2:]))[-300:]


class RunnerPool:
    """Holds the runners' processes. One that dies or times out is dropped, and the others go on."""

    def __init__(self) -> None:
        self._runners: dict[str, _RunnerProcess] = {}
        self.lost: dict[str, str] = {}  # the reason, by node

    def start(self, specs: Mapping[str, RunnerSpec]) -> None:
        """Start a runner on each node."""
        raise_open_file_limit()
        for node, spec in specs.items():
            self._runners[node] = _RunnerProcess(spec)

    def send(self, requests: Mapping[str, RunnerRequest], timeout: float) -> dict[str, RunnerReply]:
        """Send all requests at once, and return the replies. A node that gives none is lost."""
        replies, clock = {}, SuspendAwareClock()
        with selectors.DefaultSelector() as waiting:
            for node in requests.keys() - self.lost:
                with suppress(BrokenPipeError):  # its stdout then ends too
                    self._runners[node].stdin.write(msgspec.json.encode(requests[node]) + b"\n")
                waiting.register(self._runners[node].stdout, selectors.EVENT_READ, node)
            while waiting.get_map() and clock() < timeout:
                for key, _ in waiting.select(0.5):
                    try:
                        if not (reply := self._runners[key.data].read_reply()):
                            continue
                        replies[key.data] = reply
                    except (EOFError, msgspec.DecodeError):
                        self._drop(key.data, "preflight's process died", requests[key.data])
                    waiting.unregister(key.fileobj)
            for key in waiting.get_map().values():
                self._drop(key.data, f"no answer in {timeout:g} s", requests[key.data])
        return {node: replies[node] for node in requests if node in replies}

    def close(self) -> None:
        """End the runners by EOF, then TERM (which srun turns into KILL), and then KILL."""
        for runner in self._runners.values():
            runner.stdin.close()
        for end in (subprocess.Popen.terminate, subprocess.Popen.kill):
            deadline = time.monotonic() + _EXIT_TIMEOUT
            for runner in self._runners.values():
                try:
                    runner.process.wait(max(0, deadline - time.monotonic()))
                except subprocess.TimeoutExpired:
                    end(runner.process)

    def _drop(self, node: str, reason: str, request: RunnerRequest) -> None:
        self.lost[node] = f"{reason}, during the {request.check.value} check"
        if stderr := self._runners[node].stderr_tail():
            self.lost[node] += f" ({stderr})"
        self._runners[node].process.terminate()
