"""This node's workers: starting them, watching them and ending them."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence

from ckpt.launcher import worker_main
from ckpt.launcher.verdict import WorkerEnd
from ckpt.store.buffer import Buffer
from ckpt.training.slot import (
    BUFFERS_PER_WORKER,
    BUFFERS_VARIABLE,
    DESCRIPTOR_VARIABLE,
    LEAVE_SIGNALS,
    Phase,
    Slot,
    map_slot,
)
from slurm_hooks.core.processes import die_with_parent

# After an exception a worker can hang in its exit handlers, or wait for a thread for ever.
_CLEAN_UP_SECONDS = 5


def torchrun_environment(
    node_rank: int, nodes: int, local_rank: int, per_node: int, address: str, port: int, run_id: str
) -> dict[str, str]:
    rank, world_size = node_rank * per_node + local_rank, nodes * per_node
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if per_node > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    given = {
        "RANK": rank,
        "WORLD_SIZE": world_size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": per_node,
        "GROUP_RANK": node_rank,
        "GROUP_WORLD_SIZE": nodes,
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": world_size,
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        # The launcher serves the store on that port, so nobody can take it before rank 0 starts.
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }
    return defaults | os.environ | {name: str(value) for name, value in given.items()}


class Worker:
    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], buffers: Sequence[Buffer]
    ) -> None:
        """`buffers` are those of the whole node."""
        self.rank = int(environment["RANK"])
        descriptor = os.memfd_create("resurge-slot")
        os.ftruncate(descriptor, ctypes.sizeof(Slot))
        self.slot = map_slot(descriptor)
        own = int(environment["LOCAL_RANK"]) * BUFFERS_PER_WORKER
        shared = [buffer.descriptor for buffer in (*buffers[own:], *buffers[:own])]
        private = {
            DESCRIPTOR_VARIABLE: str(descriptor),
            BUFFERS_VARIABLE: " ".join(map(str, shared)),
        }
        self._process = subprocess.Popen(
            [sys.executable, "-u", worker_main.__file__, *command],
            env={**environment, **private},
            pass_fds=[descriptor, *shared],
            preexec_fn=_prepare,
        )
        os.close(descriptor)
        self._signals_sent: set[int] = set()

    @property
    def terminated_with_nothing_to_save(self) -> bool:
        """TERM reached our handler, not one of the script's own, before any Checkpointer."""
        return bool(self.slot.signal == signal.SIGTERM and self.slot.phase == Phase.STARTING)

    def ask_to_leave(self, number: int) -> None:
        self.slot.leave = True
        # A script without a Checkpointer may have a handler of its own.
        if self.slot.phase == Phase.STARTING and number not in self._signals_sent:
            self._signals_sent.add(number)
            self._process.send_signal(number)

    def end(self) -> WorkerEnd:
        """How it has ended so far."""
        exit_code = self._process.poll()
        if exit_code is None and 0 < self.slot.failed_at < time.time() - _CLEAN_UP_SECONDS:
            exit_code = 1
        return WorkerEnd(
            rank=self.rank,
            exit_code=exit_code,
            saved_step=self.slot.step if self.slot.phase == Phase.LEFT else None,
            error=self.slot.error.decode(errors="replace"),
            is_final=self.slot.is_final,
            time=self.slot.failed_at or time.time(),
        )


def _prepare() -> None:
    die_with_parent()
    signal.pthread_sigmask(signal.SIG_BLOCK, LEAVE_SIGNALS)  # until worker_main has its handlers
