"""One launcher's workers: their environment, their output, and starting and killing them."""

import ctypes
import json
import math
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeVar

import msgspec
import psutil

from ckpt import ipc
from ckpt.diagnosis import classify, hangs
from ckpt.diagnosis.rules import Classification, Priority
from ckpt.ipc import BUFFERS_PER_WORKER, PREEMPTION_SIGNALS, WorkerActivity, WorkerStatusBlock
from ckpt.launcher import protocol
from ckpt.launcher.options import LaunchOptions, LogOptions
from ckpt.launcher.protocol import StalenessTimer, StartWorkers, WorkerFailure, WorkerState
from ckpt.launcher.workers import (
    compile_cache,
    entrypoint,
    forkserver,
    gpus,
    stack_dumps,
    warm_start,
)
from ckpt.launcher.workers.observer import ProcessActivity
from ckpt.runs.progress import LossPoint
from ckpt.storage.memory_limit import Cgroup
from ckpt.storage.snapshot import SnapshotBuffer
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
# Our default would override what a user has set under one of these other names.
_VARIABLE_ALIASES = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": (
        "NCCL_ASYNC_ERROR_HANDLING",
        "TORCH_NCCL_BLOCKING_WAIT",
        "NCCL_BLOCKING_WAIT",
    ),
    "TORCH_FR_BUFFER_SIZE": ("TORCH_NCCL_TRACE_BUFFER_SIZE",),
    "TORCH_FR_DUMP_TEMP_FILE": ("TORCH_NCCL_DEBUG_INFO_TEMP_FILE",),
}

_LOG_FILE_NAMES = {1: "stdout.log", 2: "stderr.log"}
_TAIL_BYTES = 1 << 17  # faulthandler's stacks of all threads come after NCCL's error
_MAX_LINE_BYTES = 8192
_OUTPUT_FLUSH_SECONDS = 1

# After an exception a worker can hang in its exit handlers, or wait for a thread for ever.
_CLEANUP_SECONDS = 5
# After an OOM kill, snapshots are turned off if they take this share of the memory limit.
_MAX_SNAPSHOT_SHARE = 0.01
_IDLE_SECONDS = 2  # after which it is worth asking whether a worker is stopped


def default_environment(
    given: Mapping[str, str], workers: int, tasks_per_node: int
) -> dict[str, str]:
    """Return the defaults for NCCL and OpenMP, which must be set before torch is imported."""
    defaults = dict(_NCCL_DEFAULTS)
    if workers * tasks_per_node > 1:
        defaults["OMP_NUM_THREADS"] = given.get("SLURM_CPUS_PER_TASK", "1") if workers == 1 else "1"
    return _unless_set(defaults, given)


def _unless_set(defaults: Mapping[str, T], given: Mapping[str, str]) -> dict[str, T]:
    return {
        name: value
        for name, value in defaults.items()
        if not any(alias in given for alias in (name, *_VARIABLE_ALIASES.get(name, ())))
    }


def _torchrun_variables(
    options: LaunchOptions, start: StartWorkers, own: protocol.RankAssignment, index: int, gpu: int
) -> dict[str, str]:
    rank, restarts = own.first_rank + index, options.max_restarts
    variables = {
        "RANK": rank,
        "WORLD_SIZE": start.world_size,
        "LOCAL_RANK": gpu,  # scripts choose their GPU by it
        "LOCAL_WORLD_SIZE": own.local_size,
        "GROUP_RANK": own.node_rank,
        "GROUP_WORLD_SIZE": start.assignments[-1].node_rank + 1,
        "ROLE_NAME": options.role,
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": start.world_size,
        "MASTER_ADDR": start.master_endpoint.host,
        "MASTER_PORT": start.master_endpoint.port,
        "TORCHELASTIC_RESTART_COUNT": start.restarts,
        "TORCHELASTIC_MAX_RESTARTS": _DEFAULT_MAX_RESTARTS if restarts is None else restarts,
        # A launcher serves the store on that port, so nobody can take it before rank 0 starts.
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }
    if start.attempt and "SLURM_RESTART_COUNT" in os.environ:
        variables["SLURM_RESTART_COUNT"] = start.attempt.restarts
    if options.virtual_local_rank:  # the worker sees its own GPU alone, as device 0
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        device = str(gpu) if visible is None else "".join(visible.split(",")[gpu : gpu + 1])
        variables |= {"LOCAL_RANK": 0, "CUDA_VISIBLE_DEVICES": device.strip()}
    return {name: str(value) for name, value in variables.items()}


def _node_store(start: StartWorkers, own: protocol.RankAssignment, index: int) -> str:
    """Return the value of `NODE_STORE_VARIABLE`. A job on one node has no use for that store."""
    nodes = start.assignments[-1].node_rank + 1
    if not own.node_store or nodes == 1:
        return "null"
    ranks = own.first_rank + index, start.world_size, own.first_local_rank + index, own.local_size
    return json.dumps(ipc.NodeStore(*own.node_store, *ranks, own.node_rank, nodes))


class OutputStream:
    """Routes a worker's stdout (1) or stderr (2), and keeps its tail to explain a native crash.

    The caller gives `descriptor` to the worker, and then closes it.
    """

    def __init__(
        self, number: int, logs: LogOptions, role: str, local_rank: int, directory: Path
    ) -> None:
        self.tail = b""
        console = (sys.stdout if number == 1 else sys.stderr).fileno()
        is_teed, is_redirected = (
            masks.get(local_rank, masks.get(None, 0)) & number
            for masks in (logs.tee, logs.redirects)
        )
        is_shown = logs.shown_ranks is None or local_rank in logs.shown_ranks
        self._console = console if is_shown and (is_teed or not is_redirected) else None
        self._prefix = f"[{role}{local_rank}]:".encode() if is_teed else b""
        self._file = None
        if is_teed or is_redirected or (not is_shown and logs.log_dir):
            self._file = (directory / _LOG_FILE_NAMES[number]).open("ab", buffering=0)
        self._thread: threading.Thread | None = None
        if self._console and not self._file and (number == 1 or os.isatty(console)):
            self.descriptor = os.dup(console)
        else:
            reader, self.descriptor = os.pipe()
            self._thread = threading.Thread(target=self._copy, args=[reader], daemon=True)
            self._thread.start()

    def flush(self) -> None:
        """Wait a moment for the rest of a dead worker's output."""
        if self._thread:
            self._thread.join(_OUTPUT_FLUSH_SECONDS)

    def _copy(self, reader: int) -> None:
        unfinished = b""
        while chunk := os.read(reader, 1 << 16):
            self.tail = (self.tail + chunk)[-_TAIL_BYTES:]
            if self._file:
                _write(self._file.fileno(), chunk)
            if self._prefix:  # whole lines, so that ranks do not mix
                *lines, unfinished = (unfinished + chunk).splitlines(keepends=True)
                if unfinished.endswith((b"\n", b"\r")) or len(unfinished) > _MAX_LINE_BYTES:
                    lines, unfinished = [*lines, unfinished], b""
                chunk = b"".join(self._prefix + line for line in lines)
            _write(self._console, chunk)
        _write(self._console, unfinished and self._prefix + unfinished + b"\n")
        os.close(reader)
        if self._file:
            self._file.close()


def _write(descriptor: int | None, text: bytes) -> None:
    with suppress(OSError):  # a full disk costs the log, not the training
        while descriptor and text:
            text = text[os.write(descriptor, text) :]


@dataclass
class _Worker:
    rank: int
    block: WorkerStatusBlock
    streams: list[OutputStream]
    error_file: Path
    process_activity: ProcessActivity
    reports_loss: bool
    pulses: int = 0  # how often that has shown it to be active
    failure: WorkerFailure | None = None
    idle: StalenessTimer = field(default_factory=StalenessTimer)
    stopped: StalenessTimer = field(default_factory=StalenessTimer)


class WorkerGroup:
    """One launcher's workers. The main thread owns it, and must create it before any thread."""

    def __init__(
        self, options: LaunchOptions, count: int, *, is_warm: bool, has_own_gpus: bool
    ) -> None:
        self._options, self._is_warm, self._has_own_gpus = options, is_warm, has_own_gpus
        self._is_program = options.kind == "program"
        # These last for all generations, and reach the workers through the fork server.
        self._block_files = [memory_file("resurge-status") for _ in range(count)]
        self._dump_files = [memory_file("resurge-stack") for _ in range(count)]
        self._channels = [socket.socketpair(type=socket.SOCK_SEQPACKET) for _ in range(count)]
        for descriptor in self._block_files:
            os.ftruncate(descriptor, ctypes.sizeof(WorkerStatusBlock))
        self.status_blocks = list(map(ipc.map_status_block, self._block_files))
        self.buffers = [SnapshotBuffer() for _ in range(count * BUFFERS_PER_WORKER)]
        self._launcher_pid = os.getpid()
        self._fork_server = forkserver.ForkServer(self.status_blocks, self._worker_main)
        self.wakeup_fd = self._fork_server.wakeup_fd
        self.are_running = False
        self.is_short_of_memory = False  # so its workers are to do without snapshots
        self._workers: list[_Worker] = []
        self._survivors: list[int] = []  # of the last kill
        self._log_dir = _make_log_directory(options)
        self._leftover_check = gpus.LeftoverCheck()
        self._cpus = gpus.cpus_by_gpu(options.numa_binding) if options.numa_binding else []
        self._cgroup, self._earlier_oom_kills = Cgroup(), 0

    def start(
        self,
        start: StartWorkers,
        assignment: protocol.RankAssignment | None,
        own_variables: Mapping[str, str],
    ) -> None:
        """Start a new generation. A spare has no assignment, and starts nothing."""
        self._workers, self.are_running = [], assignment is not None
        if assignment is None:
            return
        options = self._options
        self._earlier_oom_kills = self._cgroup.oom_kills()
        for index, block in enumerate(self.status_blocks):
            kept = block.needs_cold_start, block.snapshot_cost, block.has_gone_back
            ctypes.memset(ctypes.addressof(block), 0, ctypes.sizeof(block))
            block.needs_cold_start, block.snapshot_cost, block.has_gone_back = kept
            block.seconds_between_failures = start.seconds_between_failures
            block.has_partner = assignment.agent_id in start.partners
            block.is_short_of_memory = self.is_short_of_memory
            block.restarts, block.saved_step, block.must_wait = start.restarts, -1, True
            block.launcher_pid = os.getpid()
            block.is_observed, block.hang_timeout = options.is_observed, options.hang_timeout
            block.is_warm = self._is_warm and not block.needs_cold_start
            block.step = start.resume_step
            local_rank = assignment.first_local_rank + index
            path = self._log_dir / f"attempt_{start.restarts}" / str(local_rank)
            path.mkdir(parents=True, exist_ok=True)
            streams = [
                OutputStream(n, options.logs, options.role, local_rank, path) for n in (1, 2)
            ]
            rank, activity = assignment.first_rank + index, ProcessActivity(options.hang_timeout)
            reports_loss = rank in (0, start.world_size - 1)
            worker = _Worker(rank, block, streams, path / "error.json", activity, reports_loss)
            gpu = index if self._has_own_gpus else local_rank
            own = _torchrun_variables(options, start, assignment, index, gpu)
            own |= {"TORCHELASTIC_ERROR_FILE": str(worker.error_file), **own_variables}
            own[ipc.NODE_STORE_VARIABLE] = _node_store(start, assignment, index)
            variables = _unless_set(start.variables, os.environ)
            variables |= {name: os.fsencode(value) for name, value in own.items()}
            cpus = self._cpus[gpu] if gpu < len(self._cpus) else frozenset()
            request = forkserver.SpawnRequest(index, variables, cpus)
            self._fork_server.spawn(request, *(stream.descriptor for stream in streams))
            for stream in streams:
                os.close(stream.descriptor)
            self._workers.append(worker)

    def release(self, *, must_resume: bool) -> None:
        """Let the workers' Checkpointers restore."""
        for block in self.status_blocks:
            block.must_resume, block.needs_flush, block.must_wait = must_resume, False, False

    def poll(self, now: float) -> list[WorkerState]:
        """Return each worker's state, or raise `ForkServerDied`."""
        if self.are_running:
            self._fork_server.check_alive()
        return [self._state(worker, now) for worker in self._workers]

    def request_exit(self, number: int) -> None:
        """Ask the workers to save and exit. One without a Checkpointer gets that signal."""
        for block in self.status_blocks if self.are_running else ():
            block.exit_requested = True
            if block.activity == WorkerActivity.UNKNOWN and not block.exited_at:
                with suppress(ProcessLookupError):
                    os.kill(block.pid, number)  # the script may have a handler of its own

    def stacks(self) -> dict[str, list[int]]:
        """Return the live workers' stacks, each with the ranks that are at it."""

        def stack(index: int) -> str:
            pid = self.status_blocks[index].pid
            if _process_status(pid) == psutil.STATUS_TRACING_STOP:
                return hangs.TRACED
            is_stopped = _is_stopped(pid)
            can_answer = not (is_stopped or self._is_program)
            text = stack_dumps.stack_of(pid, self._dump_files[index], can_answer=can_answer)
            return f"{hangs.STOPPED}\n{text}" if is_stopped else text

        alive = [i for i, worker in enumerate(self._workers) if not worker.block.exited_at]
        ranks = defaultdict(list)
        with ThreadPoolExecutor() as threads:
            for index, text in zip(alive, threads.map(stack, alive), strict=True):
                ranks[text].append(self._workers[index].rank)
        return ranks

    def collectives(self) -> dict[int, list[hangs.CollectiveCall]]:
        """Return the flight recorders of the workers that answer, by rank."""
        channels = {
            worker.rank: our_end
            for worker, (our_end, _) in zip(self._workers, self._channels, strict=False)
            if not (self._is_program or worker.block.exited_at or _is_stopped(worker.block.pid))
        }
        answers = stack_dumps.read_flight_recorders([*channels.values()])
        return {r: calls for r, calls in zip(channels, answers, strict=True) if calls is not None}

    def leftovers(self) -> protocol.StopRequest | None:
        """Return what the killed workers still hold, if anything."""
        if self.are_running or not self._workers:
            return None
        return self._leftover_check.find([w.block.pid for w in self._workers], self._survivors)

    def kill(self) -> None:
        """Kill the workers and all that they have started."""
        if self.are_running:
            self.are_running = False
            self._survivors = self._fork_server.kill_all()
            for stream in (stream for worker in self._workers for stream in worker.streams):
                stream.flush()

    def close(self) -> None:
        """Kill the workers, and remove their log directory unless it was asked for."""
        self.kill()
        logs = self._options.logs
        if not (logs.log_dir or any(logs.tee.values()) or any(logs.redirects.values())):
            shutil.rmtree(self._log_dir, ignore_errors=True)

    def _state(self, worker: _Worker, now: float) -> WorkerState:
        block = worker.block
        exit_code = block.exit_code if block.exited_at else None
        if exit_code is None and 0 < block.failed_at < time.time() - _CLEANUP_SECONDS:
            exit_code = 1
        activity = WorkerActivity(block.activity)
        is_clean = exit_code in (None, 0, EXIT_INTERRUPTED) or activity is WorkerActivity.EXITING
        if block.failed_at or not is_clean:
            worker.failure = worker.failure or self._read_failure(worker)
        idle = worker.idle.seconds(block.heartbeat_count + worker.pulses, now)
        if block.is_observed and self.are_running and not block.exited_at:
            worker.pulses += worker.process_activity.poll(block.pid, idle, now)
        is_stopped = self.are_running and idle > _IDLE_SECONDS and _is_stopped(block.pid)
        unchanged = worker.stopped.seconds(is_stopped, now)
        is_between_epochs = block.in_epoch_end and activity.has_checkpointer
        losses = _read_losses(block) if worker.reports_loss else {}
        return WorkerState(
            rank=worker.rank,
            exit_code=exit_code,
            failure=worker.failure,
            signal=block.signal,
            activity=WorkerActivity.PHASE if is_between_epochs else activity,
            phase=block.read("phase") if activity is WorkerActivity.PHASE else "",
            is_observed=block.is_observed,
            long_call=WorkerActivity(block.long_call),
            has_started_afresh=block.has_started_afresh,
            needs_flush=block.needs_flush,
            idle_seconds=idle,
            stopped_seconds=unchanged if is_stopped else 0,
            step=block.step,
            saved_step=block.saved_step,
            steps=block.steps,
            seconds=block.seconds,
            own_seconds=block.seconds - block.waited,
            saving=block.saving,
            stepped_at=block.stepped_at,
            save_cost=block.save_cost,
            total_steps=block.total_steps,
            loss=repr(block.loss) if losses else "",
            losses=losses,
            spike_step=block.spike_step,
            is_suspect=block.is_suspect,
            flops_per_step=block.flops_per_step,
            device=block.read("device"),
        )

    def _read_failure(self, worker: _Worker) -> WorkerFailure:
        """Find out why a worker failed: from its exception, the cgroup, @record or its stderr."""
        block = worker.block
        if block.failed_at:
            error, traceback, origin = map(block.read, ("error", "traceback", "origin"))
            found = msgspec.json.decode(block.classification, type=Classification)
            # A DataLoader raises for its worker that was killed.
            if found.cause is Cause.HOST_OOM and (killed := self._find_oom_kill(block.failed_at)):
                return killed
            return WorkerFailure(block.failed_at, error, traceback, origin, block.is_final, found)
        was_killed = block.exit_code in (-signal.SIGKILL, 128 + signal.SIGKILL)  # or under a shell
        if was_killed and (killed := self._find_oom_kill(block.exited_at)):
            return killed
        with suppress(OSError, ValueError, LookupError, TypeError):  # as torch's @record writes it
            recorded = json.loads(worker.error_file.read_bytes())["message"]
            block.write("error", str(recorded["message"]))
            block.write("traceback", str(recorded["extraInfo"]["py_callstack"])[-7000:])
            return WorkerFailure(block.exited_at, block.read("error"), block.read("traceback"))
        # NCCL's watchdog aborts, and says why on standard error alone.
        if block.exit_code == -signal.SIGABRT or (self._is_program and block.exit_code > 0):
            stderr = worker.streams[1]
            stderr.flush()
            if match := classify.find_cause_line(stderr.tail.decode(errors="replace")):
                return WorkerFailure(block.exited_at, match[1].strip())
        return WorkerFailure(block.exited_at)

    def _find_oom_kill(self, died_at: float) -> WorkerFailure | None:
        """Return the failure to report, if the kernel has killed one of the job's processes."""
        if self._cgroup.oom_kills() <= self._earlier_oom_kills:
            return None
        error, origin = "the kernel killed it, since the node had no memory left", "OOM kill"
        held = sum(buffer.size_in_memory() for buffer in self.buffers)
        if limit := self._cgroup.limit():
            error = f"the kernel killed it at the job's memory limit of {limit.size >> 20} MiB"
            error += f", with a peak of {limit.peak >> 20} MiB" if limit.peak else ""
        if held > (limit.size if limit else psutil.virtual_memory().total) * _MAX_SNAPSHOT_SHARE:
            self.is_short_of_memory, origin = True, "OOM kill beside snapshots"
            error += f"; snapshots took {held >> 20} MiB, and are off on this node from now on"
        classification = Classification(Cause.HOST_OOM, Priority.ERROR)
        return WorkerFailure(died_at, error, origin=origin, classification=classification)

    def _worker_main(self, index: int) -> NoReturn:
        """Run the script, in a process that the fork server has just forked."""
        first = index * BUFFERS_PER_WORKER
        buffers = [buffer.descriptor for buffer in (*self.buffers[first:], *self.buffers[:first])]
        os.environ[ipc.STATUS_BLOCK_VARIABLE] = str(self._block_files[index])
        os.environ[ipc.BUFFERS_VARIABLE] = " ".join(map(str, buffers))
        allow_tracing(self._launcher_pid)
        compile_cache.place_worker_caches()
        if self._is_warm and not self.status_blocks[index].needs_cold_start:
            warm_start.reinit_after_fork(partial(self._start_cold, index, buffers))
            dump_file, channel = self._dump_files[index], self._channels[index][1].fileno()
            entrypoint.run(self._options.kind, dump_file, channel, self._options.command)
        self._start_cold(index, buffers)

    def _start_cold(self, index: int, buffers: list[int]) -> NoReturn:
        """Replace this process with a new Python, or with the user's program."""
        command = self._options.command
        self.status_blocks[index].needs_cold_start = True
        signal.pthread_sigmask(signal.SIG_BLOCK, PREEMPTION_SIGNALS)  # until it has its handlers
        dump_file, channel = self._dump_files[index], self._channels[index][1].fileno()
        for descriptor in (self._block_files[index], dump_file, channel, *buffers):
            os.set_inheritable(descriptor, True)
        if self._is_program:
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, PREEMPTION_SIGNALS)
        else:
            python = [sys.executable, "-u", entrypoint.__file__]
            command = [*python, self._options.kind, str(dump_file), str(channel), *command]
        try:
            os.execvp(command[0], list(command))
        except OSError as error:
            problem = f"cannot run {command[0]!r}: {error.strerror}; check its path and its mode"
            entrypoint.report_exception(ResurgeError(problem))
            os._exit(1)


def _read_losses(block: WorkerStatusBlock) -> dict[int, LossPoint]:
    """Return the ring's buckets by number, without the oldest, which may be half overwritten."""
    count, losses = block.loss_bucket_count, {}
    for number in range(max(count - ipc.LOSS_BUCKETS + 1, 0), count):
        bucket = block.loss_buckets[number % ipc.LOSS_BUCKETS]
        peak = bucket.peak if math.isfinite(bucket.peak) else None
        losses[number] = LossPoint(bucket.first, bucket.last, bucket.finite, bucket.mean, peak)
    return losses


def _is_stopped(pid: int) -> bool:
    """Return whether a signal, not a debugger, has stopped a process."""
    return _process_status(pid) == psutil.STATUS_STOPPED


def _process_status(pid: int) -> str | None:
    with suppress(psutil.Error):
        return psutil.Process(pid).status()
    return None


def _make_log_directory(options: LaunchOptions) -> Path:
    """Create the directory for the workers' logs, laid out as torchrun's is."""
    logs, name = options.logs, options.rendezvous.id.replace("/", "_")[:100] or "none"
    try:
        if logs.log_dir:
            logs.log_dir.mkdir(parents=True, exist_ok=True)
        prefix = f"{name}_" if logs.log_dir else "resurge-logs-"
        directory = Path(tempfile.mkdtemp(prefix=prefix, dir=logs.log_dir)).absolute()
    except OSError as error:
        where = logs.log_dir or "the temporary directory"
        raise ResurgeError(f"cannot write in {where}: {error.strerror}; set --log-dir") from None
    if not logs.log_dir and (any(logs.tee.values()) or any(logs.redirects.values())):
        log.info("the workers' logs are in %s", directory)
    return directory
