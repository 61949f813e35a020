"""The fork server, which is the workers' parent.

It is a copy of the launcher from before its first thread, with torch imported, and so is safe to
fork again. It outlives a killed launcher just long enough to kill all that the workers started.
"""

import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from typing import NoReturn

import msgspec

from ckpt.ipc import PREEMPTION_SIGNALS, WorkerStatusBlock
from ckpt.launcher import preemption
from slurm_hooks.core.processes import adopt_orphans, die_with_parent, kill_descendants

# A process with much GPU memory takes seconds to die, and the next one needs that memory.
_KILL_SECONDS = 30
_MAX_MESSAGE = 1 << 17


class SpawnRequest(msgspec.Struct):
    """Asks the fork server for one worker."""

    index: int  # among this launcher's workers
    variables: dict[str, bytes]
    cpus: frozenset[int]  # to bind it to, if any


class ForkServerDied(Exception):
    """The fork server has been killed."""


class ForkServer:
    """The launcher's handle on its fork server, which calls `worker_main(index)` in each worker."""

    def __init__(
        self, blocks: Sequence[WorkerStatusBlock], worker_main: Callable[[int], NoReturn]
    ) -> None:
        self.wakeup_fd = os.eventfd(0, os.EFD_NONBLOCK)  # readable once a worker has exited
        self._socket, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        sys.stdout.flush()
        self._pid = os.fork()
        if self._pid == 0:
            self._socket.close()
            worker_main(_serve(far_end, blocks, self.wakeup_fd))
        far_end.close()
        adopt_orphans()

    def spawn(self, request: SpawnRequest, stdout: int, stderr: int) -> None:
        """Fork a worker with these output streams."""
        self._call(msgspec.json.encode(request), [stdout, stderr])

    def kill_all(self) -> list[int]:
        """Kill the workers and all that they started, and return the processes that survive."""
        try:
            return msgspec.json.decode(self._call(b"null", []), type=list[int])
        except ForkServerDied:
            return kill_descendants(_KILL_SECONDS)

    def check_alive(self) -> None:
        """Raise `ForkServerDied` if it has."""
        if wait([self._socket], 0):
            raise ForkServerDied

    def _call(self, message: bytes, descriptors: list[int]) -> bytes:
        with suppress(OSError):
            socket.send_fds(self._socket, [message], descriptors)
            if answer := self._socket.recv(_MAX_MESSAGE):
                return answer
        raise ForkServerDied


def _serve(channel: socket.socket, blocks: Sequence[WorkerStatusBlock], wakeup_fd: int) -> int:
    """Run the fork server. It returns only in a new worker, with that worker's index."""
    launcher, running = os.getppid(), dict[int, WorkerStatusBlock]()
    adopt_orphans()
    signal_reader, signal_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(signal_writer)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        ready = wait([channel, signal_reader])
        for number in os.read(signal_reader, 4096) if signal_reader in ready else ():
            if number != signal.SIGCHLD and os.getppid() == launcher:
                os.kill(launcher, number)  # forward it
        _reap(running, wakeup_fd)
        if channel not in ready:
            continue
        message, descriptors, survivors = b"", list[int](), list[int]()
        with suppress(ConnectionError):
            message, descriptors, _, _ = socket.recv_fds(channel, _MAX_MESSAGE, 2)
        if request := msgspec.json.decode(message or b"null", type=SpawnRequest | None):
            # Until the worker has its handlers
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, PREEMPTION_SIGNALS)
            if (pid := os.fork()) == 0:
                inherited = [channel.detach(), signal_reader, signal_writer, wakeup_fd]
                _prepare_worker(request, descriptors, inherited)
                blocks[request.index].pid = os.getpid()
                return request.index
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            running[pid] = blocks[request.index]
            running[pid].pid = pid
        else:
            survivors = kill_descendants(_KILL_SECONDS)
            running.clear()
        if not message:  # the launcher is gone
            os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)
        with suppress(ConnectionError):
            channel.send(msgspec.json.encode(survivors))


def _reap(running: dict[int, WorkerStatusBlock], wakeup_fd: int) -> None:
    with suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            if block := running.pop(found[0], None):
                block.exit_code, block.exited_at = os.waitstatus_to_exitcode(found[1]), time.time()
                os.eventfd_write(wakeup_fd, 1)


def _prepare_worker(request: SpawnRequest, streams: list[int], not_needed: list[int]) -> None:
    die_with_parent()
    if request.cpus:
        os.sched_setaffinity(0, request.cpus)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number, handler in preemption.original_handlers.items():
        signal.signal(number, handler)
    for number, descriptor in enumerate(streams, 1):
        os.dup2(descriptor, number)
    for descriptor in (*streams, *not_needed):
        os.close(descriptor)
    os.environ.update({name: os.fsdecode(value) for name, value in request.variables.items()})
