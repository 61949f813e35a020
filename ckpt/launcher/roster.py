"""The chair's end of the store: who is there, what they report, and the giving of orders."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator

import msgspec

from ckpt.diagnosis.hangs import Stage
from ckpt.launcher.board import CoordinationStore
from ckpt.launcher.clock import StalenessTimer, SuspendAwareClock, backoff
from ckpt.launcher.link import BEAT_SECONDS
from ckpt.launcher.messages import (
    AgentStatus,
    AnyOrder,
    CommandReply,
    Exit,
    decode_order,
    decode_status,
)
from ckpt.launcher.options import Options

_TICK = 0.25
_ROLL_CALL_SECONDS = 3
_LEAST_ORDER_SECONDS = 600
# Reading a status takes a hundredth of this, which bounds the chair's share of a core.
_PAUSE_FOR_EACH_LAUNCHER = 0.0002


class LeadershipLost(Exception):
    """Another launcher has taken the chair."""


class Membership:
    def __init__(
        self,
        board: CoordinationStore,
        chair: int,
        number: int,
        options: Options,
        nudge: threading.Event,
        on_loss: Callable[[AgentStatus], None],
    ) -> None:
        self.board, self.chair, self.number = board, chair, number
        self.clock = SuspendAwareClock()
        self.known: dict[int, AgentStatus] = {}
        self.living: dict[int, AgentStatus] = {}
        self._peer_timeout, self._nudge, self._on_loss = options.peer_timeout, nudge, on_loss
        self._order_timeout = max(options.hang_timeout * Stage.SAVE, _LEAST_ORDER_SECONDS)
        self._stuck: dict[int, int] = {}  # as on a dead mount, with the order that each owes
        self._silence: dict[int, StalenessTimer] = defaultdict(StalenessTimer)
        self._news, self._read_at = object(), 0.0
        self._pauses = backoff(_TICK, _TICK)
        self._look()
        if number > 1:  # some of those in the store have died, perhaps long ago
            for launcher, status in self.known.items():
                self._silence[launcher] = StalenessTimer()
                self._silence[launcher].seconds(
                    status.beat, _ROLL_CALL_SECONDS - self._peer_timeout
                )
            while self.clock() < _ROLL_CALL_SECONDS + BEAT_SECONDS:
                self.pause()

    @property
    def has_lost_any(self) -> bool:
        return any(not s.is_gone and s.id not in self.living for s in self.known.values())

    def earlier_orders(self) -> Iterator[AnyOrder]:
        """Those of this job, from the last to the first."""
        for number in range(self.number, 0, -1):
            if not (text := self.board.order(number)):
                return
            if isinstance(order := decode_order(text), Exit):
                return
            yield order

    def post(self, order: AnyOrder) -> None:
        text = msgspec.json.encode(msgspec.structs.replace(order, chair=self.chair))
        if not self.board.post(self.number + 1, text):
            raise LeadershipLost
        self.number += 1
        self._pauses = backoff(0.001, _TICK)

    def command(self, order: AnyOrder) -> dict[int, CommandReply]:
        """Return once every launcher has obeyed, or is lost."""
        self.post(order)
        deadline = self.clock() + self._order_timeout
        while late := [status.id for status in self.living.values() if status.obeyed < self.number]:
            if self.clock() > deadline:
                self._stuck |= dict.fromkeys(late, self.number)
            self.pause()
        return {launcher: status.reply for launcher, status in self.living.items()}

    def pause(self) -> None:
        """Until there is news, or a beat has passed."""
        while True:
            seconds = max(next(self._pauses), _PAUSE_FOR_EACH_LAUNCHER * len(self.known))
            if seconds == _TICK and len(self.known) == 1:  # our own launcher's news wakes us
                seconds = BEAT_SECONDS
            if self._nudge.wait(seconds):
                self._nudge.clear()
            if self._look():
                return

    def _look(self) -> bool:
        news, now = self.board.news(), self.clock()
        if news == self._news and now < self._read_at + BEAT_SECONDS - _TICK / 2:
            return False
        self._news, self._read_at = news, now
        self.known = {status.id: status for status in map(decode_status, self.board.statuses())}
        before = self.living
        self.living = {
            launcher: status
            for launcher, status in self.known.items()
            if self._silence[launcher].seconds(status.beat, now) <= self._peer_timeout
            and status.obeyed >= self._stuck.get(launcher, 0)
            and not status.is_gone
        }
        for launcher in before.keys() - self.living.keys():
            if launcher in self.known and not self.known[launcher].is_gone:
                self._on_loss(self.known[launcher])
        return True
