"""A launcher's line to the others. Threads keep it up, since any call to a store can hang."""

import itertools
import os
import queue
import threading
from collections.abc import Callable

import msgspec

from ckpt.launcher.board import CoordinationStore
from ckpt.launcher.clock import StalenessTimer, SuspendAwareClock
from ckpt.launcher.messages import (
    AgentStatus,
    AnyOrder,
    ClaimLeadership,
    Exit,
    decode_order,
    decode_status,
)
from ckpt.launcher.rendezvous import RendezvousInfo

BEAT_SECONDS = 1.0


class StoreClient:
    def __init__(self, meeting: RendezvousInfo, status: AgentStatus, peer_timeout: float) -> None:
        self.orders: queue.SimpleQueue[tuple[int, AnyOrder]] = queue.SimpleQueue()
        self.doorbell = os.eventfd(0, os.EFD_NONBLOCK)  # rings for each order
        self.has_reported = threading.Event()  # spares a chair in this process its polling
        self.is_closed = threading.Event()
        self.reported: AgentStatus | None = None
        self.failure: Exception | None = None
        self._meeting, self._status, self._peer_timeout = meeting, status, peer_timeout
        self._has_news, self._has_caught_up = threading.Event(), threading.Event()
        self._has_news.set()
        self._latest: tuple[int, AnyOrder] | None = None
        for work in (self._beat, self._listen):
            threading.Thread(target=self._run, args=[work], daemon=True).start()

    def publish(self, status: AgentStatus, *, is_news: bool) -> None:
        """News goes out at once, and anything else with the next beat."""
        self._status = status
        if is_news:
            self._has_news.set()

    def _run(self, work: Callable[[CoordinationStore], None]) -> None:
        try:
            work(self._meeting.connect())
        except Exception as error:
            self.failure = error
        os.eventfd_write(self.doorbell, 1)

    def _beat(self, board: CoordinationStore) -> None:
        clock, stillness = SuspendAwareClock(), StalenessTimer()
        self._has_caught_up.wait()  # or it might be given a seat by an order that it then skips
        for beat in itertools.count():
            if is_news := self._has_news.wait(BEAT_SECONDS):
                self._has_news.clear()
            status = msgspec.structs.replace(self._status, beat=beat)
            board.report(status.id, msgspec.json.encode(status), is_news=is_news)
            self.reported = status
            if is_news:
                self.has_reported.set()
            if status.is_gone:
                self.is_closed.set()
                return
            if self._latest and not self._meeting.store:
                number, order = self._latest
                text = board.status(order.chair)
                chair_beat = decode_status(text).beat if text else None
                if stillness.seconds((order.chair, chair_beat), clock()) > self._peer_timeout:
                    self._convene(board, number + 1)

    def _listen(self, board: CoordinationStore) -> None:
        # A latecomer starts from the last order. In etcd that may be the end of an earlier job.
        number, order = 0, None
        while text := board.order(number + 1):
            number, order = number + 1, decode_order(text)
        self._has_caught_up.set()
        is_over = order is None or (isinstance(order, Exit) and not self._meeting.store)
        if is_over and (self._meeting.server or not self._meeting.store):
            self._convene(board, number + 1)
        for number in itertools.count(number + is_over):  # noqa: B020
            self._latest = _, order = number, decode_order(board.await_order(number))
            self.orders.put(self._latest)
            os.eventfd_write(self.doorbell, 1)
            if isinstance(order, Exit):
                return

    def _convene(self, board: CoordinationStore, number: int) -> None:
        board.post(number, msgspec.json.encode(ClaimLeadership(chair=self._status.id)))
