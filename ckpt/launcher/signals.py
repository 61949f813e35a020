"""The signals that the launcher has received. Imports no torch, so it can listen from the start."""

import signal
import time
from typing import Any

from ckpt.launcher.messages import StopRequest
from ckpt.launcher.verdict import STOP_SIGNALS, signal_request
from ckpt.training.leaving import LEAVE_SIGNALS

_received: list[tuple[int, float]] = []
handlers_before: dict[int, Any] = {}


def listen() -> None:
    for number in (*LEAVE_SIGNALS, *STOP_SIGNALS):
        if number in LEAVE_SIGNALS or signal.getsignal(number) != signal.SIG_IGN:  # as by nohup
            handlers_before[number] = signal.signal(number, _note)


def latest() -> StopRequest | None:
    """A signal that stops the run outranks any that only asks it to leave."""
    numbers = [number for number, _ in _received]
    numbers = [number for number in numbers if number in STOP_SIGNALS] or numbers
    return signal_request(numbers[-1]) if numbers else None


def seconds_since(wanted: int) -> float:
    """Since that signal last arrived, or 0 if it has not."""
    return min((time.monotonic() - at for number, at in _received if number == wanted), default=0)


def _note(number: int, _frame: object) -> None:
    _received.append((number, time.monotonic()))
