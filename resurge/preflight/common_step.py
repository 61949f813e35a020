"""Starts the runners of many nodes as one Slurm step, in which each connects back to preflight.

srun could only send each request to all nodes, and would stop once a dead node's share had filled
its buffers. With a connection each, the runners are as independent as in steps of their own.
"""

import hmac
import os
import re
import selectors
import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from ckpt.launcher.protocol import SuspendAwareClock
from ckpt.runs.job_key import new_secret
from resurge.preflight.protocol import CALLBACK_VARIABLE, Callback, RunnerHello
from slurm_hooks.core.events import one_line
from slurm_hooks.core.hostlist import expand, format_host_list
from slurm_hooks.core.processes import memory_file

_FIRST_HELLO_SECONDS = 60
_NEXT_HELLO_SECONDS = 20  # after the last one, so that a large step has as long as it needs
_POLL_SECONDS = 0.2
_MAX_HELLO_BYTES = 1024
# How srun names a node on which it cannot launch, and nodes whose tasks have ended
_LAUNCH_FAILURE = re.compile(r"^srun: error: Task launch for \S+ failed on node (\S+):", re.M)
_TASK_EXIT = re.compile(r"^srun: error: (\S+): tasks? [\d,-]+: ", re.M)
# A node that has lost power closes no connection. These notice it in two minutes.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 60, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 6}


class StepCommand(NamedTuple):
    """Says how to start runners in the job."""

    srun: Sequence[str]  # with the options of every step
    runner: Sequence[str]
    env: Mapping[str, str]
    address: str  # node.address, if it is set
    has_job: bool = True  # without one, there are no GPUs to ask for

    def argv(self, nodes: Sequence[str], *options: str) -> list[str]:
        """Return the command for one runner on each of these nodes."""
        count = len(nodes)
        shape = [f"--nodes={count}", f"--ntasks={count}", f"--nodelist={format_host_list(nodes)}"]
        return [*self.srun, *shape, *options, *self.runner]


def gpu_options(nodes: int, gpus_per_node: int) -> list[list[str]]:
    """Return the ways to ask for the job's GPUs. Which one Slurm takes depends on the job's own."""
    if not gpus_per_node:
        return [[]]
    # Not --gres, which Slurm can refuse in a job whose --gpus are spread unevenly.
    total = [f"--gpus={nodes * gpus_per_node}"]
    return [[f"--gpus-per-node={gpus_per_node}"], total] if nodes > 1 else [total]


class CommonStep:
    """One srun with a runner on each of several nodes, which outlives any of them."""

    def __init__(self, command: StepCommand, nodes: Sequence[str], gpus: Sequence[str]) -> None:
        self._nodes, self._secret = set(nodes), new_secret()
        self._hellos: dict[str, RunnerHello] = {}
        self.connections: dict[str, socket.socket] = {}
        is_dual = socket.has_dualstack_ipv6() and not command.address
        family = socket.AF_INET6 if is_dual or ":" in command.address else socket.AF_INET
        self._listener = socket.create_server(
            (command.address, 0), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=is_dual
        )
        self._listener.setblocking(False)
        callback = Callback(command.address, self._listener.getsockname()[1], self._secret)
        options = "--ntasks-per-node=1", "--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--label"
        self._output = memory_file("output")
        self.process = subprocess.Popen(
            command.argv(nodes, *gpus, *options),
            env={**command.env, CALLBACK_VARIABLE: msgspec.json.encode(callback).decode()},
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=self._output,
            start_new_session=True,
        )

    def await_runners(self) -> set[str]:
        """Wait until each runner has connected or will not. Return the nodes worth another try.

        Those are all that have connected or, if srun has given up, all that it does not blame.
        """
        clock, deadline, next_look = SuspendAwareClock(), float(_FIRST_HELLO_SECONDS), 0.0
        exited, unreachable, has_ended = set[str](), set[str](), False
        with selectors.DefaultSelector() as waiting:
            waiting.register(self._listener, selectors.EVENT_READ)
            while not (self.is_complete or unreachable or has_ended) and clock() < deadline:
                for key, _ in waiting.select(_POLL_SECONDS):
                    if self._advance(waiting, key):
                        deadline = clock() + _NEXT_HELLO_SECONDS
                if clock() >= next_look:
                    next_look, has_ended = clock() + _POLL_SECONDS, self.process.poll() is not None
                    output = self._read_output()
                    unreachable = set(_LAUNCH_FAILURE.findall(output))
                    exited = {n for hosts in _TASK_EXIT.findall(output) for n in expand(hosts)}
                    has_ended |= self._nodes <= exited.union(self.connections)
            for key in waiting.get_map().values():
                if key.data is not None:
                    key.data[0].close()
        return self._nodes - unreachable if unreachable else set(self.connections)

    @property
    def is_complete(self) -> bool:
        """Whether every node's runner has connected."""
        return len(self.connections) == len(self._nodes)

    def has_gpus(self, count: int) -> bool:
        """Tell whether each runner has that many GPUs. Slurm may give fewer than were asked for."""
        return all(hello.gpus >= count for hello in self._hellos.values())

    @property
    def first_error(self) -> str:
        """The first line that srun or a runner has printed."""
        return one_line(self._read_output().partition("\n")[0])[:300]

    def stderr(self, node: str) -> list[str]:
        """Return the lines that a node's runner has printed."""
        return re.findall(rf"(?m)^ *{self._hellos[node].task}: (.*)$", self._read_output())

    def disconnect(self) -> None:
        """Close all connections, which ends the runners. The port stays ours until `close`."""
        for connection in self.connections.values():
            connection.close()

    def close(self) -> None:
        """Free the port, once srun has been ended, so that no late runner reaches a stranger."""
        self._listener.close()
        os.close(self._output)

    def _advance(self, waiting: selectors.BaseSelector, key: selectors.SelectorKey) -> bool:
        """Accept a connection or read from one, and return whether a runner has thereby joined."""
        if key.data is None:
            with suppress(OSError):
                connection, _ = self._listener.accept()
                waiting.register(connection, selectors.EVENT_READ, (connection, bytearray()))
            return False
        connection, received = key.data
        data = b""
        with suppress(OSError):
            received += (data := connection.recv(_MAX_HELLO_BYTES))
        if data and not received.endswith(b"\n") and len(received) < _MAX_HELLO_BYTES:
            return False
        waiting.unregister(connection)
        with suppress(msgspec.DecodeError, UnicodeError):
            hello = msgspec.json.decode(received, type=RunnerHello)
            is_awaited = hello.node in self._nodes and hello.node not in self.connections
            if hmac.compare_digest(hello.secret.encode(), self._secret.encode()) and is_awaited:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for option, value in _KEEPALIVE.items():
                    connection.setsockopt(socket.IPPROTO_TCP, option, value)
                self.connections[hello.node], self._hellos[hello.node] = connection, hello
                return True
        connection.close()
        return False

    def _read_output(self) -> str:
        size = os.fstat(self._output).st_size
        return os.pread(self._output, size, 0).decode(errors="replace")
