"""USR1 and TERM in a training process: they set a flag, and end no DataLoader's worker."""

import functools
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess, parent_process
from types import FrameType
from typing import Any

from ckpt.training import slot

LEAVE_SIGNALS = (signal.SIGUSR1, signal.SIGTERM)


def listen(*, until_a_checkpointer: bool = False) -> dict[signal.Signals, Any]:
    """Return the handlers that the signals had before."""
    slot.own_slot()
    slot.node_buffers()
    _look_after_children()
    handler = _set_flag_meanwhile if until_a_checkpointer else _set_flag
    return {number: signal.signal(number, handler) for number in LEAVE_SIGNALS}


def is_a_checkpointers(handler: object) -> bool:
    return handler is _set_flag


def _set_flag(number: int, _frame: FrameType | None) -> None:
    slot.own_slot().signal = number


def _set_flag_meanwhile(number: int, frame: FrameType | None) -> None:
    """A script's own handler may call the one that it has replaced, as Lightning's does."""
    if signal.getsignal(number) is _set_flag_meanwhile:
        _set_flag(number, frame)


@functools.cache
def _look_after_children() -> None:
    """Slurm signals every process, and torch's handler would end a loader before the save.

    torch installs it inside the worker, with no hook before or after that we could reach. So the
    worker starts with the signals blocked.
    """
    start = BaseProcess.start

    @functools.wraps(start)
    def start_shielded(process: Any) -> None:
        if getattr(getattr(process, "_target", None), "__name__", "") != "_worker_loop":
            start(process)
            return
        process._target = functools.partial(_load_on, process._target)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, LEAVE_SIGNALS)
        try:
            start(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    setattr(BaseProcess, "start", start_shielded)  # noqa: B010
    os.register_at_fork(after_in_child=_let_child_be_terminated)


def _load_on(worker_loop: Callable[..., None], *arguments: Any, **options: Any) -> None:
    def answer_signals() -> None:
        parent = parent_process()
        while (received := signal.sigwaitinfo(LEAVE_SIGNALS)).si_pid != (parent and parent.pid):
            _set_flag(received.si_signo, None)
        os._exit(0)  # the loader itself ends its workers with TERM

    signal.pthread_sigmask(signal.SIG_BLOCK, LEAVE_SIGNALS)
    threading.Thread(target=answer_signals, name="resurge-signals", daemon=True).start()
    worker_loop(*arguments, **options)


def _let_child_be_terminated() -> None:
    """multiprocessing ends its children with TERM, which is no request to the job."""
    if signal.getsignal(signal.SIGTERM) in (_set_flag, _set_flag_meanwhile):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
