"""The workers' parent: a copy of the launcher from before its first thread, safe to fork again.

It outlives a launcher that is killed, just long enough to kill all that the workers have started.

Importing torch once for all workers, and making each fork like a process that is new.
"""

import atexit
import builtins
import gc
import importlib
import io
import os
import re
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from ckpt.ipc import PREEMPTION_SIGNALS, WorkerStatusBlock
from ckpt.launcher import preemption
from slurm_hooks.core.log import log
from slurm_hooks.core.processes import adopt_orphans, die_with_parent, kill_descendants

# An optimizer's first step imports dynamo, which takes as long as torch itself.
_PRELOADED_MODULES = (
    "ckpt.training.torch_internals",
    "torch._dynamo",
    "ckpt.training.checkpointer",
)
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_THREAD_VARIABLES = ("MKL_NUM_THREADS", "OMP_NUM_THREADS")  # in torch's order of precedence
_READ_AT_IMPORT = re.compile(
    r"OMP_|GOMP_|KMP_|OPENBLAS_|TORCH_LOGS|TORCH_CPP_LOG|TORCH_?(DYNAMO|INDUCTOR|COMPILE)"
    r"|PYTORCH_(JIT|(CUDA_)?ALLOC_CONF)"
)


def preload() -> bool:
    """Return whether forks of this process can still use a GPU."""
    given = os.environ.get(_NVML_CHECK)
    os.environ[_NVML_CHECK] = "1"  # so that asking whether there is a GPU does not start CUDA
    gc.disable()  # imports make many objects, and little garbage
    for module in _PRELOADED_MODULES:
        importlib.import_module(module)
    del os.environ[_NVML_CHECK]
    os.environ.update({_NVML_CHECK: given} if given else {})
    gc.freeze()  # or a collection in each worker would copy every page
    gc.enable()
    devices = {path.resolve().name for path in Path("/proc/self/fd").iterdir()}
    return devices.isdisjoint({"nvidia-uvm", "kfd"})


def reinit_after_fork(start_cold: Callable[[], NoReturn]) -> None:
    """`start_cold` replaces this process, if the script turns out to need an import of its own."""
    import numpy
    import torch

    numpy.random.seed()  # Python's own generator does this by itself
    torch.default_generator.seed()
    if "triton" in sys.modules:  # or its bindings would list each frozen object as a leak
        atexit.register(gc.unfreeze)
    for number, name in ((1, "stdout"), (2, "stderr")):  # as with python -u
        old, raw = getattr(sys, name), io.FileIO(number, "w", closefd=False)
        raw.name = f"<{name}>"
        new = io.TextIOWrapper(raw, old.encoding, old.errors, write_through=True)
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)
    _check_environment_at_torch_import(start_cold)


def _check_environment_at_torch_import(start_cold: Callable[[], NoReturn]) -> None:
    """A script may set variables before it imports torch, in the belief that torch reads them."""
    real_import, before, folder, pid = (
        builtins.__import__,
        dict(os.environ),
        Path.cwd(),
        os.getpid(),
    )

    def watchful_import(name: str, *arguments: Any, **options: Any) -> Any:
        if name.partition(".")[0] == "torch" and builtins.__import__ is watchful_import:
            builtins.__import__ = real_import
            changed = {key: value for key, value in os.environ.items() if before.get(key) != value}
            late = [
                key
                for key in changed
                if _READ_AT_IMPORT.match(key) and key not in _THREAD_VARIABLES
            ]
            if late and os.getpid() == pid:
                if before["RANK"] == "0":
                    log.info(
                        "the script sets %s, which torch reads when it is imported, so the workers "
                        "start again, cold; export it in the shell to keep their warm start",
                        ", ".join(late),
                    )
                os.chdir(folder)
                os.environ.clear()
                os.environ.update(before)
                start_cold()
            _apply_threads(changed)
        return real_import(name, *arguments, **options)

    builtins.__import__ = watchful_import


def _apply_threads(changed: Mapping[str, str]) -> None:
    import torch

    threads = next((os.environ[name] for name in _THREAD_VARIABLES if name in os.environ), "")
    if not changed.keys().isdisjoint(_THREAD_VARIABLES) and threads.isdecimal() and int(threads):
        torch.set_num_threads(int(threads))


# A process with much GPU memory takes seconds to die, and the next one needs that memory.
_KILL_SECONDS = 30
_MAX_MESSAGE = 1 << 17


class SpawnRequest(msgspec.Struct):
    index: int
    variables: dict[str, bytes]
    cpus: frozenset[int]  # to bind it to, if any


class ForkServerDied(Exception):
    pass


class ForkServer:
    def __init__(
        self, slots: Sequence[WorkerStatusBlock], become: Callable[[int], NoReturn]
    ) -> None:
        """`become` is called in each new worker, with its index."""
        self.wakeup_fd = os.eventfd(0, os.EFD_NONBLOCK)  # rings when a worker has exited
        self._line, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        sys.stdout.flush()
        self._pid = os.fork()
        if self._pid == 0:
            self._line.close()
            become(_serve(far_end, slots, self.wakeup_fd))
        far_end.close()
        adopt_orphans()

    def start(self, birth: SpawnRequest, stdout: int, stderr: int) -> None:
        self._ask(msgspec.json.encode(birth), [stdout, stderr])

    def kill_all(self) -> list[int]:
        """Return the processes that have not died."""
        try:
            return msgspec.json.decode(self._ask(b"null", []), type=list[int])
        except ForkServerDied:
            return kill_descendants(_KILL_SECONDS)

    def check(self) -> None:
        if _readable([self._line.fileno()], 0):
            raise ForkServerDied

    def _ask(self, message: bytes, descriptors: list[int]) -> bytes:
        with suppress(OSError):
            socket.send_fds(self._line, [message], descriptors)
            if answer := self._line.recv(_MAX_MESSAGE):
                return answer
        raise ForkServerDied


def _serve(line: socket.socket, slots: Sequence[WorkerStatusBlock], doorbell: int) -> int:
    """Returns only in a worker."""
    launcher, running = os.getppid(), dict[int, WorkerStatusBlock]()
    adopt_orphans()
    woken, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(waker)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        ready = _readable([line.fileno(), woken], None)
        for number in os.read(woken, 4096) if woken in ready else ():
            if number != signal.SIGCHLD and os.getppid() == launcher:
                os.kill(launcher, number)
        _reap(running, doorbell)
        if line.fileno() not in ready:
            continue
        message, descriptors, survivors = b"", list[int](), list[int]()
        with suppress(ConnectionError):
            message, descriptors, _, _ = socket.recv_fds(line, _MAX_MESSAGE, 2)
        if birth := msgspec.json.decode(message or b"null", type=SpawnRequest | None):
            # Until the worker has its handlers
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, PREEMPTION_SIGNALS)
            if (pid := os.fork()) == 0:
                _prepare_worker(birth, descriptors, [line.detach(), woken, waker, doorbell])
                slots[birth.index].pid = os.getpid()
                return birth.index
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            running[pid], slots[birth.index].pid = slots[birth.index], pid
        else:
            survivors = kill_descendants(_KILL_SECONDS)
            running.clear()
        if not message:
            os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)
        with suppress(ConnectionError):
            line.send(msgspec.json.encode(survivors))


def _readable(descriptors: list[int], milliseconds: int | None) -> list[int]:
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poll.poll(milliseconds)]


def _reap(running: dict[int, WorkerStatusBlock], doorbell: int) -> None:
    with suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            if slot := running.pop(found[0], None):
                slot.exit_code, slot.exited_at = os.waitstatus_to_exitcode(found[1]), time.time()
                os.eventfd_write(doorbell, 1)


def _prepare_worker(birth: SpawnRequest, streams: list[int], not_needed: list[int]) -> None:
    die_with_parent()
    if birth.cpus:
        os.sched_setaffinity(0, birth.cpus)
    signal.set_wakeup_fd(-1)
    for number, handler in {**preemption.original_handlers, signal.SIGCHLD: signal.SIG_DFL}.items():
        signal.signal(number, handler)
    for number, descriptor in enumerate(streams, 1):
        os.dup2(descriptor, number)
    for descriptor in (*streams, *not_needed):
        os.close(descriptor)
    os.environ.update({name: os.fsdecode(value) for name, value in birth.variables.items()})
