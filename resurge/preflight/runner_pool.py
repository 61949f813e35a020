"""Starts a node_runner.py process on each node of the allocation, and sends requests to them."""

import os
import re
import selectors
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import IO, NamedTuple

import msgspec

from ckpt.launcher.protocol import SuspendAwareClock
from resurge.preflight.common_step import CommonStep, StepCommand, gpu_options
from resurge.preflight.protocol import REPLY_PREFIX, GpuAllocation, RunnerReply, RunnerRequest
from slurm_hooks.core.config import Config, config_path
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import one_line
from slurm_hooks.core.hostlist import expand, format_host_list
from slurm_hooks.core.log import log
from slurm_hooks.core.processes import memory_file, raise_open_file_limit
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.model import Node, current_attempt
from slurm_hooks.slurm.parsing import NODE_COLUMNS

_RUNNER = [sys.executable, "-m", "resurge.preflight.node_runner"]
_EXIT_TIMEOUT = 5
_RELAY_SECONDS = 1
_COMMON_STEP_TRIES = 4
# These describe the whole job or the caller's own step, and srun would take them for options.
_STEP_VARIABLES = re.compile(
    r"S(LURM|RUN)_(NTASKS|NPROCS|NNODES|JOB_NUM_NODES|TASKS_PER|CPUS_PER|GPU|GRES|TRES|MEM_|HINT"
    r"|CPU_BIND|DISTRIBUTION|THREADS|LABELIO|STD\w+MODE|EXPORT_ENV|EXACT|EXCLUSIVE|PTY_"
    r"|STEP_GPUS)"
)
_NODES_LINE = re.compile(r"^ +Nodes=(\S+) CPU_IDs=.* GRES=(.*)$", re.M)
_, _count_gpus = NODE_COLUMNS["gpus"]


class RunnerSpec(NamedTuple):
    """Says how to start the runner on one node."""

    argv: list[str]
    env: dict[str, str]
    allocation: GpuAllocation
    step: StepCommand | None = None  # set if it may share a step, with `argv` as the fallback


def local_runner(config: Config, runner: Sequence[str] = _RUNNER) -> dict[str, RunnerSpec]:
    """Return a runner for this machine alone, under its node name."""
    return {config.node.slurm_name: RunnerSpec([*runner], _runner_env(), GpuAllocation())}


def job_runners(config: Config, runner: Sequence[str] = _RUNNER) -> dict[str, RunnerSpec]:
    """Return a runner for each node of this job."""
    slurm, attempt = Slurm(config.slurm), current_attempt()
    job = slurm.job(attempt.job) if attempt else None
    if not (job and job.running):
        raise ResurgeError("$SLURM_JOB_ID names no running job; unset it, or get a new allocation")
    counts = allocated_gpus(slurm.run("scontrol", "--details", "show", "job", job.handle))
    inherited = {k: v for k, v in _runner_env().items() if not _STEP_VARIABLES.match(k)}
    env, nodes = slurm.environment(inherited), slurm.nodes()
    srun = [slurm.command("srun"), "--overlap", "--whole", "--export=ALL", "--mpi=none"]
    step = StepCommand([*srun, "--job-name=preflight"], runner, env, config.node.address or "")

    def spec(node: Node) -> RunnerSpec:
        allocation = GpuAllocation(counts.get(node.name, 0) if node.gpus else None, node.gpus)
        (gpus,) = gpu_options(1, allocation.job_gpus or 0)
        return RunnerSpec(step.argv([node.name], *gpus), env, allocation, step)

    return {name: spec(nodes[name]) for name in job.hosts}


def direct_runners(
    config: Config, nodes: Iterable[Node], runner: Sequence[str], env: dict[str, str]
) -> dict[str, RunnerSpec]:
    """Return a runner for each node, outside any job. Only root may, and drained nodes will do."""
    srun = [Slurm(config.slurm).command("srun"), "--no-allocate", "--quiet", "--mpi=none"]
    step = StepCommand([*srun, "--cpu-bind=none"], runner, env, config.node.address, has_job=False)
    return {
        n.name: RunnerSpec(step.argv([n.name]), env, GpuAllocation(n.gpus or None, n.gpus), step)
        for n in nodes
    }


def common_step_nodes(specs: Mapping[str, RunnerSpec]) -> list[str]:
    """Return the nodes for a common step: the most that have the same number of the job's GPUs."""
    by_gpus = defaultdict(list)
    for node, spec in specs.items():
        if spec.step:
            by_gpus[spec.allocation.job_gpus or 0].append(node)
    return max(by_gpus.values(), key=len, default=[])


def allocated_gpus(details: str) -> dict[str, int]:
    """Parse a job's GPUs by node, which only `scontrol --details show job` tells."""
    lines = _NODES_LINE.findall(details)
    return {n: _count_gpus(gres) for hosts, gres in lines for n in expand(hosts)}


def _runner_env() -> dict[str, str]:
    """Return our environment with an absolute $RESURGE_CONFIG, since runners start in /."""
    is_set = os.environ.get("RESURGE_CONFIG")
    return dict(os.environ) | ({"RESURGE_CONFIG": str(config_path())} if is_set else {})


class _Runner:
    """The streams to one node's runner, and its process unless it is part of a common step."""

    def __init__(
        self,
        stdin: IO[bytes],
        stdout: IO[bytes],
        stderr: Callable[[], list[str]],
        process: subprocess.Popen[bytes] | None = None,
    ) -> None:
        self.stdin, self.stdout, self._stderr, self.process = stdin, stdout, stderr, process
        self._partial_line = b""

    @classmethod
    def spawn(cls, spec: RunnerSpec) -> "_Runner":
        stderr = memory_file("stderr")
        process = subprocess.Popen(
            spec.argv,
            env=spec.env,
            cwd="/",  # `python -m` would import from the caller's directory
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            start_new_session=True,  # Ctrl-C reaches only us, and we end the runners in order
        )
        assert process.stdin and process.stdout
        return cls(process.stdin, process.stdout, partial(_last_lines, stderr), process)

    @classmethod
    def of_step(cls, step: CommonStep, node: str) -> "_Runner":
        stream = os.fdopen(step.connections[node].detach(), "r+b", buffering=0)
        return cls(stream, stream, partial(step.stderr, node))

    def read_reply(self) -> RunnerReply | None:
        """Read what is available, and return the reply once it is complete."""
        if not (data := self.stdout.read(1 << 16)):
            raise EOFError
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        texts = [line.removeprefix(REPLY_PREFIX) for line in lines if line.startswith(REPLY_PREFIX)]
        return msgspec.json.decode(texts[0], type=RunnerReply) if texts else None

    def await_stderr(self, died_at: float) -> None:
        """Give a dead runner's last words the time to come through srun."""
        if self.process:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(max(0, died_at + _EXIT_TIMEOUT - time.monotonic()))
        else:
            time.sleep(max(0, died_at + _RELAY_SECONDS - time.monotonic()))

    def stderr_tail(self) -> str:
        return one_line("; ".join([line for line in self._stderr() if line.strip()][-2:]))[-300:]


def _last_lines(descriptor: int) -> list[str]:
    start = max(0, os.fstat(descriptor).st_size - 4096)
    return os.pread(descriptor, 4096, start).decode(errors="replace").splitlines()


class RunnerPool:
    """Holds the runners' processes. One that dies or times out is dropped, and the others go on."""

    def __init__(self) -> None:
        self._runners: dict[str, _Runner] = {}
        self._steps: list[CommonStep] = []
        self.lost: dict[str, str] = {}  # the reason, by node

    def start(self, specs: Mapping[str, RunnerSpec]) -> None:
        """Start a runner on each node: in one step where that works, and else in a step each."""
        raise_open_file_limit()
        self._start_common_step(specs)
        rest = [node for node in specs if node not in self._runners]
        if len(specs) > 1 and any(specs[node].step for node in rest):
            log.info("starting a step for each of %s", format_host_list(rest))
        for node in rest:
            self._runners[node] = _Runner.spawn(specs[node])

    def _start_common_step(self, specs: Mapping[str, RunnerSpec]) -> None:
        """Start one step, and again without any node that fails to join: srun may yet abort it."""
        nodes, way, reason = common_step_nodes(specs), 0, ""
        if len(nodes) < 2 or not (command := specs[nodes[0]].step):
            return
        gpus = (specs[nodes[0]].allocation.job_gpus or 0) if command.has_job else 0
        for _ in range(_COMMON_STEP_TRIES):
            if len(nodes) < 2 or way == len(ways := gpu_options(len(nodes), gpus)):
                break
            try:
                self._steps.append(step := CommonStep(command, nodes, ways[way]))
            except OSError as error:
                reason = str(error)
                break
            usable = step.await_runners()
            if step.is_complete and step.has_gpus(gpus):
                self._runners |= {node: _Runner.of_step(step, node) for node in nodes}
                return
            reason = step.first_error or "not all joined it with their GPUs"
            step.disconnect()
            step.process.terminate()
            if usable and step.has_gpus(gpus):
                nodes = [node for node in nodes if node in usable]
            else:
                way += 1
        log.info("cannot start one step for all nodes: %s", reason)

    def send(self, requests: Mapping[str, RunnerRequest], timeout: float) -> dict[str, RunnerReply]:
        """Send all requests at once, and return the replies. A node that gives none is lost."""
        replies, died_at, clock = {}, {}, SuspendAwareClock()
        with selectors.DefaultSelector() as waiting:
            for node in requests.keys() - self.lost:
                with suppress(OSError):  # its stdout then ends too
                    self._runners[node].stdin.write(msgspec.json.encode(requests[node]) + b"\n")
                waiting.register(self._runners[node].stdout, selectors.EVENT_READ, node)
            while waiting.get_map() and clock() < timeout:
                for key, _ in waiting.select(0.5):
                    try:
                        if not (reply := self._runners[key.data].read_reply()):
                            continue
                        replies[key.data] = reply
                    except (EOFError, OSError, msgspec.DecodeError):
                        died_at[key.data] = time.monotonic()
                    waiting.unregister(key.fileobj)
            silent = [key.data for key in waiting.get_map().values()]
        for node, moment in died_at.items():
            self._runners[node].await_stderr(moment)
            self._drop(node, "preflight's process died", requests[node])
        for node in silent:
            self._drop(node, f"no answer in {timeout:g} s", requests[node])
        return {node: replies[node] for node in requests if node in replies}

    def close(self) -> None:
        """End the runners by EOF, then TERM (which srun turns into KILL), and then KILL."""
        for runner in self._runners.values():
            runner.stdin.close()
        for step in self._steps:
            step.disconnect()
        processes = [runner.process for runner in self._runners.values() if runner.process]
        processes += [step.process for step in self._steps]
        for end in (subprocess.Popen.terminate, subprocess.Popen.kill):
            deadline = time.monotonic() + _EXIT_TIMEOUT
            for process in processes:
                try:
                    process.wait(max(0, deadline - time.monotonic()))
                except subprocess.TimeoutExpired:
                    end(process)
        for step in self._steps:
            step.close()

    def _drop(self, node: str, reason: str, request: RunnerRequest) -> None:
        runner = self._runners[node]
        self.lost[node] = f"{reason}, during the {request.check.value} check"
        if stderr := runner.stderr_tail():
            self.lost[node] += f" ({stderr})"
        runner.stdin.close()  # on which it abandons its check
        if runner.process:
            runner.process.terminate()
