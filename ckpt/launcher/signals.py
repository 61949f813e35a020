"""The signals that the launcher has received. Imports no torch, so it can listen from the start."""

import signal
from typing import Any

from ckpt.launcher.messages import Request
from ckpt.launcher.verdict import STOP_SIGNALS, signal_request
from ckpt.training.leaving import LEAVE_SIGNALS

_received: list[int] = []
handlers_before: dict[int, Any] = {}


def listen() -> None:
    for number in (*LEAVE_SIGNALS, *STOP_SIGNALS):
        if number in LEAVE_SIGNALS or signal.getsignal(number) != signal.SIG_IGN:  # as by nohup
            handlers_before[number] = signal.signal(number, lambda n, _: _received.append(n))


def latest() -> Request | None:
    """A signal that stops the run outranks any that only asks it to leave."""
    numbers = [number for number in _received if number in STOP_SIGNALS] or _received
    return signal_request(numbers[-1]) if numbers else None
