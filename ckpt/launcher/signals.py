"""The signals that the launcher has received. Imports no torch, so it can listen from the start."""

import signal

from ckpt.launcher.verdict import Request, signal_request
from ckpt.training.slot import LEAVE_SIGNALS

# These mean that a person wants the run ended, not saved and brought back.
STOP_SIGNALS = (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)

_received: list[int] = []


def listen() -> None:
    for number in (*LEAVE_SIGNALS, *STOP_SIGNALS):
        if number in LEAVE_SIGNALS or signal.getsignal(number) != signal.SIG_IGN:  # as by nohup
            signal.signal(number, lambda number, _frame: _received.append(number))


def latest(*numbers: int) -> Request | None:
    """The last of these signals to have arrived, if any has."""
    return next((signal_request(n) for n in reversed(_received) if n in numbers), None)


def ignore() -> None:
    """For the way out: Python drops its handlers as it exits, but goes on ignoring."""
    for number in LEAVE_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
