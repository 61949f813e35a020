"""The signals that ask a job to leave: they set a flag, and end no DataLoader's worker."""

import functools
import os
import re
import signal
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess, parent_process
from types import FrameType
from typing import Any

from ckpt.training import slot

SIGNAL_VARIABLE = "RESURGE_SIGNAL"  # the value of sbatch's --signal
# These cannot be caught, or arrive for other reasons too.
_UNUSABLE = (signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT, signal.SIGCHLD, signal.SIGTSTP)


def parse_signal(option: str) -> signal.Signals | None:
    """The signal in a value of Slurm's --signal, such as "B:USR2@120", if we can act on it."""
    name = re.sub(r"^[RB]*:|@.*", "", option.upper()).removeprefix("SIG")
    known = (number for number in signal.Signals if name in (number.name[3:], str(number.value)))
    return next((number for number in known if number not in _UNUSABLE), None)


_given = (os.environ.get(name, "") for name in (SIGNAL_VARIABLE, "SBATCH_SIGNAL", "SLURM_SIGNAL"))
WARNING_SIGNAL = next(filter(None, map(parse_signal, _given)), signal.SIGUSR1)
_CHECKPOINTERS = (*{signal.SIGUSR1, signal.SIGTERM, WARNING_SIGNAL},)
# Slurm does not tell a job its --signal, and USR2 is submitit's. A script's own use of it stands.
LEAVE_SIGNALS = (*{*_CHECKPOINTERS, signal.SIGUSR2},)


def listen(*, until_a_checkpointer: bool = False) -> dict[signal.Signals, Any]:
    """Return the handlers that the signals had before."""
    slot.own_status_block()
    slot.node_buffers()
    _look_after_children()
    if until_a_checkpointer:
        return {number: signal.signal(number, _set_flag_meanwhile) for number in LEAVE_SIGNALS}
    return {number: signal.signal(number, _set_flag) for number in _CHECKPOINTERS}


def is_a_checkpointers(handler: object) -> bool:
    return handler is _set_flag


def _is_ours(number: int) -> bool:
    return signal.getsignal(number) in (_set_flag, _set_flag_meanwhile)


def _set_flag(number: int, _frame: FrameType | None) -> None:
    slot.own_status_block().signal = number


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
        numbers = [n for n in LEAVE_SIGNALS if n in _CHECKPOINTERS or _is_ours(n)]
        process._target = functools.partial(_load_on, numbers, process._target)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        try:
            start(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    setattr(BaseProcess, "start", start_shielded)  # noqa: B010
    os.register_at_fork(after_in_child=_let_child_be_terminated)


def _load_on(
    numbers: list[signal.Signals], worker_loop: Callable[..., None], *arguments: Any, **options: Any
) -> None:
    def answer_signals() -> None:
        parent = parent_process()
        while (received := signal.sigwaitinfo(numbers)).si_pid != (parent and parent.pid):
            _set_flag(received.si_signo, None)
        os._exit(0)  # the loader itself ends its workers with TERM

    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    threading.Thread(target=answer_signals, name="resurge-signals", daemon=True).start()
    worker_loop(*arguments, **options)


def _let_child_be_terminated() -> None:
    """multiprocessing ends its children with TERM, which is no request to the job."""
    if _is_ours(signal.SIGTERM):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
