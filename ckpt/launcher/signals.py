"""The signals that the launcher has received. Imports no torch, so it can listen from the start."""

import signal

from ckpt.training.slot import LEAVE_SIGNALS

# These mean that a person wants the run ended, not saved and brought back.
STOP_SIGNALS = (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)

received: list[int] = []


def listen() -> None:
    for number in (*LEAVE_SIGNALS, *STOP_SIGNALS):
        if number in LEAVE_SIGNALS or signal.getsignal(number) != signal.SIG_IGN:  # as by nohup
            signal.signal(number, lambda number, _frame: received.append(number))


def ignore() -> None:
    """For the way out: Python drops its handlers as it exits, but goes on ignoring."""
    for number in LEAVE_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
