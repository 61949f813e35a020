"""This launcher's workers: starting them, looking at them and ending them.

Where a worker's output goes. Its last words are kept, for a death without an exception.

What a worker finds in its environment: torchrun's variables, and defaults for NCCL. Pure.
"""

import ctypes
import json
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeVar

import msgspec
import psutil

from ckpt import ipc as slots
from ckpt.diagnosis import classify, hangs
from ckpt.diagnosis.hangs import CollectiveCall
from ckpt.diagnosis.rules import Classification, Priority
from ckpt.ipc import BUFFERS_PER_WORKER, PREEMPTION_SIGNALS, WorkerPhase, WorkerStatusBlock
from ckpt.launcher.clock import StalenessTimer
from ckpt.launcher.options import Logs, Options
from ckpt.launcher.protocol import (
    RankAssignment,
    StartWorkers,
    StopRequest,
    WorkerFailure,
    WorkerState,
)
from ckpt.launcher.workers import entrypoint, forkserver, gpus, stack_dumps
from ckpt.launcher.workers.forkserver import ForkServer, SpawnRequest
from ckpt.launcher.workers.gpus import LeftoverCheck
from ckpt.launcher.workers.stack_dumps import stack_of
from ckpt.storage.io import SnapshotBuffer
from ckpt.storage.memory_limit import Cgroup
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import RetryConfig
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import EXIT_INTERRUPTED
from slurm_hooks.core.log import log
from slurm_hooks.core.processes import allow_tracing, memory_file

T = TypeVar("T")

_DEFAULT_MAX_RESTARTS = RetryConfig().max_without_progress
# A collective that times out then ends its process, and leaves a record of the last 2,000.
_NCCL_DEFAULTS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
    "TORCH_NCCL_ENABLE_MONITORING": "1",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
    "TORCH_FR_BUFFER_SIZE": "2000",
}
# A user who sets one of these has a wish, which our name for the same thing would override.
_VARIABLE_ALIASES = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": (
        "NCCL_ASYNC_ERROR_HANDLING",
        "TORCH_NCCL_BLOCKING_WAIT",
        "NCCL_BLOCKING_WAIT",
    ),
    "TORCH_FR_BUFFER_SIZE": ("TORCH_NCCL_TRACE_BUFFER_SIZE",),
    "TORCH_FR_DUMP_TEMP_FILE": ("TORCH_NCCL_DEBUG_INFO_TEMP_FILE",),
}


def unless_set(defaults: Mapping[str, T], given: Mapping[str, str]) -> dict[str, T]:
    return {
        name: value
        for name, value in defaults.items()
        if not any(known in given for known in (name, *_VARIABLE_ALIASES.get(name, ())))
    }


def defaults_for_all(given: Mapping[str, str], workers: int, siblings: int) -> dict[str, str]:
    """These must be in place before torch is imported."""
    defaults = dict(_NCCL_DEFAULTS)
    if workers * siblings > 1:
        defaults["OMP_NUM_THREADS"] = given.get("SLURM_CPUS_PER_TASK", "1") if workers == 1 else "1"
    return unless_set(defaults, given)


def torchrun_variables(
    options: Options, start: StartWorkers, seat: RankAssignment, index: int, *, has_own_gpus: bool
) -> dict[str, str]:
    """For a launcher's worker number `index`."""
    rank, restarts = seat.first_rank + index, options.max_restarts
    variables = {
        "RANK": rank,
        "WORLD_SIZE": start.world_size,
        # Scripts choose their GPU by it.
        "LOCAL_RANK": index if has_own_gpus else seat.first_local_rank + index,
        "LOCAL_WORLD_SIZE": seat.local_size,
        "GROUP_RANK": seat.node_rank,
        "GROUP_WORLD_SIZE": start.assignments[-1].node_rank + 1,
        "ROLE_NAME": options.role,
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": start.world_size,
        "MASTER_ADDR": start.venue.host,
        "MASTER_PORT": start.venue.port,
        "TORCHELASTIC_RESTART_COUNT": start.restarts,
        "TORCHELASTIC_MAX_RESTARTS": _DEFAULT_MAX_RESTARTS if restarts is None else restarts,
        # A launcher serves the store on that port, so nobody can take it before rank 0 starts.
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }
    return {name: str(value) for name, value in variables.items()}


def with_virtual_local_rank(variables: Mapping[str, str], visible: str | None) -> dict[str, str]:
    """For --virtual-local-rank: the worker sees its own GPU alone, as device 0."""
    local_rank = int(variables["LOCAL_RANK"])
    gpus = [str(local_rank)] if visible is None else visible.split(",")[local_rank:][:1]
    return {**variables, "LOCAL_RANK": "0", "CUDA_VISIBLE_DEVICES": "".join(gpus).strip()}


_LOG_FILE_NAMES = {1: "stdout.log", 2: "stderr.log"}
_TAIL_BYTES = 1 << 17  # faulthandler's stacks of all threads come after NCCL's last words
_LONGEST_LINE = 8192
_DRAIN_SECONDS = 1


class OutputStream:
    """Give `descriptor` to the worker, then call `hand_over`."""

    def __init__(self, number: int, logs: Logs, role: str, local_rank: int, folder: Path) -> None:
        self.tail = b""
        console = (sys.stdout if number == 1 else sys.stderr).fileno()
        is_teed, is_redirected = (
            choice.get(local_rank, choice.get(None, 0)) & number
            for choice in (logs.tee, logs.redirects)
        )
        is_shown = logs.shown_ranks is None or local_rank in logs.shown_ranks
        self._console = console if is_shown and (is_teed or not is_redirected) else None
        self._prefix = f"[{role}{local_rank}]:".encode() if is_teed else b""
        self._file = None
        if is_teed or is_redirected or (not is_shown and logs.folder):
            self._file = (folder / _LOG_FILE_NAMES[number]).open("ab", buffering=0)
        self._pump: threading.Thread | None = None
        if self._console and not self._file and (number == 1 or os.isatty(console)):
            self.descriptor = os.dup(console)
        else:
            reader, self.descriptor = os.pipe()
            self._pump = threading.Thread(target=self._copy, args=[reader], daemon=True)
            self._pump.start()

    def hand_over(self) -> None:
        os.close(self.descriptor)

    def drain(self) -> None:
        if self._pump:
            self._pump.join(_DRAIN_SECONDS)

    def _copy(self, reader: int) -> None:
        unfinished = b""
        while chunk := os.read(reader, 1 << 16):
            self.tail = (self.tail + chunk)[-_TAIL_BYTES:]
            if self._file:
                _write(self._file.fileno(), chunk)
            if self._prefix:  # whole lines, so that ranks do not mix
                *lines, unfinished = (unfinished + chunk).splitlines(keepends=True)
                if unfinished.endswith((b"\n", b"\r")) or len(unfinished) > _LONGEST_LINE:
                    lines, unfinished = [*lines, unfinished], b""
                chunk = b"".join(self._prefix + line for line in lines)
            self._show(chunk)
        self._show(unfinished and self._prefix + unfinished + b"\n")
        os.close(reader)
        if self._file:
            self._file.close()

    def _show(self, text: bytes) -> None:
        if self._console:
            _write(self._console, text)


def _write(descriptor: int, text: bytes) -> None:
    with suppress(OSError):  # a full disk costs the log, not the training
        while text:
            text = text[os.write(descriptor, text) :]


# After an exception a worker can hang in its exit handlers, or wait for a thread for ever.
_CLEAN_UP_SECONDS = 5
_SHARE_WORTH_DROPPING = 0.01  # of the memory limit
_QUIET_SECONDS = 2  # after which it is worth asking whether a worker is stopped


class WorkerGroup:
    def __init__(self, options: Options, count: int, *, is_warm: bool, has_own_gpus: bool) -> None:
        """Make it before any thread."""
        self._options, self._is_warm, self._has_own_gpus = options, is_warm, has_own_gpus
        self._slot_files = [memory_file("resurge-slot") for _ in range(count)]
        self._dump_files = [memory_file("resurge-stack") for _ in range(count)]
        self._channels = [stack_dumps.open_channel() for _ in range(count)]
        for descriptor in self._slot_files:
            os.ftruncate(descriptor, ctypes.sizeof(WorkerStatusBlock))
        self.status_blocks = list(map(slots.map_status_block, self._slot_files))
        self.buffers = [SnapshotBuffer() for _ in range(count * BUFFERS_PER_WORKER)]
        self._launcher = os.getpid()
        self._fork_server = ForkServer(self.status_blocks, self._become)
        self.wakeup_fd = self._fork_server.wakeup_fd
        self.are_running = False
        self._workers: list[_Worker] = []
        self._folder = _make_log_directory(options)
        self._leftovers, self._survivors = LeftoverCheck(), list[int]()
        self._cpus = gpus.cpus_by_gpu(options.numa_binding) if options.numa_binding else []
        self._cgroup, self._oom_kills = Cgroup(), 0
        self.is_short_of_memory = False  # so its workers are to do without snapshots

    def start(self, start: StartWorkers, seat: RankAssignment | None) -> None:
        self._workers, self.are_running = [], seat is not None
        if seat is None:
            return
        options, self._oom_kills = self._options, self._cgroup.oom_kills()
        for index, slot in enumerate(self.status_blocks):
            needs_cold_start = slot.needs_cold_start
            ctypes.memset(ctypes.addressof(slot), 0, ctypes.sizeof(slot))
            slot.needs_cold_start = needs_cold_start
            slot.is_short_of_memory = self.is_short_of_memory
            slot.restarts, slot.saved_step, slot.on_hold = start.restarts, -1, True
            local_rank = seat.first_local_rank + index
            folder = self._folder / f"attempt_{start.restarts}" / str(local_rank)
            folder.mkdir(parents=True, exist_ok=True)
            streams = [
                OutputStream(n, options.logs, options.role, local_rank, folder) for n in (1, 2)
            ]
            worker = _Worker(
                seat.first_rank + index,
                slot,
                streams,
                folder / "error.json",
                is_program=options.kind == "program",
                find_oom_kill=self._find_oom_kill,
            )
            own = torchrun_variables(options, start, seat, index, has_own_gpus=self._has_own_gpus)
            gpu = int(own["LOCAL_RANK"])
            cpus = self._cpus[gpu] if gpu < len(self._cpus) else frozenset()
            own |= {"TORCHELASTIC_ERROR_FILE": str(worker.error_file)}
            if options.virtual_local_rank:
                own = with_virtual_local_rank(own, os.environ.get("CUDA_VISIBLE_DEVICES"))
            variables = unless_set(start.variables, os.environ)
            variables |= {name: os.fsencode(value) for name, value in own.items()}
            self._fork_server.start(
                SpawnRequest(index, variables, cpus), *(s.descriptor for s in streams)
            )
            for stream in streams:
                stream.hand_over()
            self._workers.append(worker)

    def release(self, *, must_resume: bool) -> None:
        for slot in self.status_blocks:
            slot.must_resume, slot.on_hold = must_resume, False

    def poll(self, now: float) -> list[WorkerState]:
        if self.are_running:
            self._fork_server.check()
        return [worker.state(now, is_running=self.are_running) for worker in self._workers]

    def request_exit(self, number: int) -> None:
        for worker in self._workers if self.are_running else ():
            worker.status_block.leave = True
            # A script without a Checkpointer may have a handler of its own.
            if (
                worker.status_block.activity == WorkerPhase.UNKNOWN
                and not worker.status_block.exited_at
            ):
                with suppress(ProcessLookupError):
                    os.kill(worker.status_block.pid, number)

    def stacks(self) -> dict[str, list[int]]:
        def stack(index: int) -> str:
            pid = self.status_blocks[index].pid
            if _process_status(pid) == psutil.STATUS_TRACING_STOP:
                return hangs.TRACED
            is_stopped = _is_stopped(pid)
            can_answer = not is_stopped and self._options.kind != "program"
            text = stack_of(pid, self._dump_files[index], can_answer=can_answer)
            return f"{hangs.STOPPED}\n{text}" if is_stopped else text

        alive = [i for i, worker in enumerate(self._workers) if not worker.status_block.exited_at]
        ranks = defaultdict(list)
        with ThreadPoolExecutor() as threads:
            for index, text in zip(alive, threads.map(stack, alive), strict=True):
                ranks[text].append(self._workers[index].rank)
        return ranks

    def collectives(self) -> dict[int, list[CollectiveCall]]:
        """By rank, what the flight recorders of those that answer hold."""
        asked = {
            worker.rank: ours
            for worker, (ours, _) in zip(self._workers, self._channels, strict=False)
            if not (worker.status_block.exited_at or _is_stopped(worker.status_block.pid))
            and self._options.kind != "program"
        }
        answers = zip(asked, stack_dumps.request([*asked.values()]), strict=True)
        return {rank: calls for rank, calls in answers if calls is not None}

    def leftovers(self) -> StopRequest | None:
        if self.are_running or not self._workers:
            return None
        return self._leftovers.find([w.status_block.pid for w in self._workers], self._survivors)

    def kill(self) -> None:
        if self.are_running:
            self.are_running = False
            self._survivors = self._fork_server.kill_all()
            for stream in (stream for worker in self._workers for stream in worker.streams):
                stream.drain()

    def close(self) -> None:
        self.kill()
        logs = self._options.logs
        if not (logs.folder or any(logs.tee.values()) or any(logs.redirects.values())):
            shutil.rmtree(self._folder, ignore_errors=True)

    def _find_oom_kill(self, time_of_death: float) -> WorkerFailure | None:
        """The failure to report, if the kernel has killed one of the job's processes."""
        if self._cgroup.oom_kills() <= self._oom_kills:
            return None
        error, origin = "the kernel killed it, since the node had no memory left", "OOM kill"
        held = sum(buffer.size_in_memory() for buffer in self.buffers)
        if limit := self._cgroup.limit():
            peak = f", with a peak of {limit.peak >> 20} MiB" if limit.peak else ""
            error = (
                f"the kernel killed it at the job's memory limit of {limit.size >> 20} MiB{peak}"
            )
        if held > (limit.size if limit else psutil.virtual_memory().total) * _SHARE_WORTH_DROPPING:
            self.is_short_of_memory, origin = True, "OOM kill beside snapshots"
            error += f"; snapshots took {held >> 20} MiB, and are off on this node from now on"
        return WorkerFailure(
            time_of_death,
            error,
            origin=origin,
            classification=Classification(Cause.HOST_OOM, Priority.ERROR),
        )

    def _become(self, index: int) -> NoReturn:
        """In the new process."""
        kind, command, own = self._options.kind, self._options.command, index * BUFFERS_PER_WORKER
        buffers = [buffer.descriptor for buffer in (*self.buffers[own:], *self.buffers[:own])]
        os.environ[slots.STATUS_BLOCK_VARIABLE] = str(self._slot_files[index])
        os.environ[slots.BUFFERS_VARIABLE] = " ".join(map(str, buffers))
        allow_tracing(self._launcher)
        if self._is_warm and not self.status_blocks[index].needs_cold_start:
            forkserver.reinit_after_fork(partial(self._start_cold, index, buffers))
            entrypoint.run(kind, self._dump_files[index], self._channel(index), command)
        self._start_cold(index, buffers)

    def _channel(self, index: int) -> int:
        return self._channels[index][1].fileno()

    def _start_cold(self, index: int, buffers: list[int]) -> NoReturn:
        kind, command = self._options.kind, self._options.command
        self.status_blocks[index].needs_cold_start = True
        signal.pthread_sigmask(signal.SIG_BLOCK, PREEMPTION_SIGNALS)  # until it has its handlers
        dump_file, channel = self._dump_files[index], self._channel(index)
        for descriptor in (self._slot_files[index], dump_file, channel, *buffers):
            os.set_inheritable(descriptor, True)
        if kind == "program":
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, PREEMPTION_SIGNALS)
        else:
            python = [sys.executable, "-u", entrypoint.__file__]
            command = [*python, kind, str(dump_file), str(channel), *command]
        try:
            os.execvp(command[0], list(command))
        except OSError as error:
            problem = f"cannot run {command[0]!r}: {error.strerror}; check its path and its mode"
            entrypoint.report_exception(ResurgeError(problem))
            os._exit(1)


class _Worker:
    def __init__(
        self,
        rank: int,
        slot: WorkerStatusBlock,
        streams: list[OutputStream],
        error_file: Path,
        *,
        is_program: bool,
        find_oom_kill: Callable[[float], WorkerFailure | None],
    ) -> None:
        self._is_program, self._find_oom_kill = is_program, find_oom_kill
        self.rank, self.status_block, self.streams, self.error_file = (
            rank,
            slot,
            streams,
            error_file,
        )
        self._quiet, self._stopped = StalenessTimer(), StalenessTimer()
        self._failure: WorkerFailure | None = None

    def state(self, now: float, *, is_running: bool) -> WorkerState:
        slot = self.status_block
        exit_code = slot.exit_code if slot.exited_at else None
        if exit_code is None and 0 < slot.failed_at < time.time() - _CLEAN_UP_SECONDS:
            exit_code = 1
        activity = WorkerPhase(slot.activity)
        has_died = exit_code not in (None, 0, EXIT_INTERRUPTED) and activity is not WorkerPhase.LEFT
        if slot.failed_at or has_died:
            self._failure = self._failure or self._read_failure()
        quiet = self._quiet.seconds(slot.beats, now)
        is_stopped = is_running and quiet > _QUIET_SECONDS and _is_stopped(slot.pid)
        in_phase = activity is WorkerPhase.PHASE
        return WorkerState(
            rank=self.rank,
            exit_code=exit_code,
            failure=self._failure,
            signal=slot.signal,
            activity=WorkerPhase.PHASE if slot.in_tail and activity.is_open else activity,
            phase=slot.read("phase") if in_phase else "",
            idle_seconds=quiet,
            stopped_seconds=self._stopped.seconds(is_stopped, now) * is_stopped,
            step=slot.step,
            saved_step=slot.saved_step,
            steps=slot.steps,
            seconds=slot.seconds,
            own_seconds=slot.seconds - slot.waited,
            saving=slot.saving,
            stepped_at=slot.stepped_at,
            save_cost=slot.save_cost,
            flops_per_step=slot.flops_per_step,
            device=slot.read("device"),
        )

    def _read_failure(self) -> WorkerFailure:
        slot = self.status_block
        if slot.failed_at:
            error, traceback, origin = map(slot.read, ("error", "traceback", "origin"))
            clue = msgspec.json.decode(slot.classification, type=Classification)
            # A DataLoader raises for its worker that was killed.
            killed = self._find_oom_kill(slot.failed_at) if clue.cause is Cause.HOST_OOM else None
            return killed or WorkerFailure(
                slot.failed_at, error, traceback, origin, slot.is_final, clue
            )
        was_killed = slot.exit_code in (-signal.SIGKILL, 128 + signal.SIGKILL)  # or under a shell
        if was_killed and (killed := self._find_oom_kill(slot.exited_at)):
            return killed
        with suppress(OSError, ValueError, LookupError, TypeError):  # as torch's @record writes it
            recorded = json.loads(self.error_file.read_bytes())["message"]
            slot.write("error", str(recorded["message"]))
            slot.write("traceback", str(recorded["extraInfo"]["py_callstack"])[-7000:])
            return WorkerFailure(slot.exited_at, slot.read("error"), slot.read("traceback"))
        # NCCL's watchdog aborts, and says why on standard error alone.
        if slot.exit_code == -signal.SIGABRT or (self._is_program and slot.exit_code > 0):
            self.streams[1].drain()
            if found := classify.find_cause_line(self.streams[1].tail.decode(errors="replace")):
                return WorkerFailure(slot.exited_at, found[1].strip())
        return WorkerFailure(slot.exited_at)


def _is_stopped(pid: int) -> bool:
    """By a signal, not by a debugger."""
    return _process_status(pid) == psutil.STATUS_STOPPED


def _process_status(pid: int) -> str | None:
    with suppress(psutil.Error):
        return psutil.Process(pid).status()
    return None


def _make_log_directory(options: Options) -> Path:
    """Laid out as torchrun's is."""
    logs, name = options.logs, options.rendezvous.id.replace("/", "_")[:100] or "none"
    try:
        if logs.folder:
            logs.folder.mkdir(parents=True, exist_ok=True)
        prefix = f"{name}_" if logs.folder else "resurge-logs-"
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=logs.folder)).absolute()
    except OSError as error:
        where = logs.folder or "the temporary folder"
        raise ResurgeError(f"cannot write in {where}: {error.strerror}; set --log-dir") from None
    if not logs.folder and (any(logs.tee.values()) or any(logs.redirects.values())):
        log.info("the workers' logs are in %s", folder)
    return folder
