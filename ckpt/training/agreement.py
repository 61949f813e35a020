"""How ranks agree on a step at which to save, without a collective.

A rank that wants a save opens a round in the store. Every rank then bids the earliest step at
which it can still stop, and does not pass that step until all bids are in. The highest bid wins.
A thread makes the bid, so a rank that is blocked in a collective cannot hold the others up.

Rank 0 bids a few steps ahead for a save that is in no hurry, and the others follow it. The round is
then settled before anyone gets there, and nobody waits.
"""

import threading
from enum import IntEnum

import torch.distributed as dist


class SaveKind(IntEnum):
    """In rising order of precedence."""

    NOTHING = 0
    PREPARE = 1  # plan the saves, and make their memory ready
    SNAPSHOT = 2
    SAVE = 3
    LEAVE = 4


class SaveStepConsensus:
    def __init__(self, store: dist.Store, rank: int, world_size: int, poll_seconds: float) -> None:
        self._store, self._rank, self._world_size = store, rank, world_size
        self._poll_seconds = poll_seconds
        self._changed = threading.Condition()
        self._round = 0
        self._earliest = 1  # counted in calls of after_step, which a restore does not wind back
        self._leaving = False
        self._bid: int | None = None
        self._outcome: tuple[int, SaveKind] | None = None
        self._error: Exception | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="resurge-agreement", daemon=True)
        if world_size > 1:
            self._thread.start()

    def after_step(self, wish: SaveKind, lead: int = 0) -> SaveKind:
        """Every rank calls this after every step, and all get the same answer."""
        with self._changed:
            step, self._leaving = self._earliest, wish is SaveKind.LEAVE
            if wish and self._bid is None:
                self._place_bid(step + lead, wish)
            agreed = SaveKind.NOTHING
            if self._bid is not None and step >= self._bid:
                while self._outcome is None:
                    if self._error:
                        raise self._error
                    self._changed.wait()
                if step >= self._outcome[0]:
                    agreed = self._outcome[1]
                    self._round, self._bid, self._outcome = self._round + 1, None, None
            self._earliest = step + 1
            return agreed

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join(timeout=5)

    def _place_bid(self, step: int, wish: SaveKind) -> None:
        self._bid = step
        self._store.set(f"{self._round}/bid/{self._rank}", f"{step} {wish.value}")
        # Whoever bids last settles the round, so that the work grows linearly with the ranks.
        if self._store.add(f"{self._round}/bids", 1) == self._world_size:
            bids = [f"bid/{rank}" for rank in range(self._world_size)]
            texts = self._store.multi_get([f"{self._round}/{bid}" for bid in bids])
            steps, wishes = zip(*map(_decode, texts), strict=True)
            self._outcome = max(steps), max(wishes)
            self._store.set(f"{self._round}/outcome", f"{max(steps)} {max(wishes).value}")
            for key in (*bids, "bids", "outcome") if self._round else ():
                self._store.delete_key(f"{self._round - 1}/{key}")

    def _watch(self) -> None:
        try:
            while not self._closed.wait(self._poll_seconds):
                self._poll()
        except RuntimeError as error:  # the store is gone
            with self._changed:
                self._error = error
                self._changed.notify()

    def _poll(self) -> None:
        # Outside the lock, so that after_step never waits for the network while no round is open.
        if not self._store.check([f"{self._round}/bids"]):
            return
        with self._changed:
            if self._bid is None and self._store.check([f"{self._round}/bids"]):
                proposed, _ = self._read("bid/0") or (0, None)
                wish = SaveKind.LEAVE if self._leaving else SaveKind.NOTHING
                self._place_bid(max(self._earliest, proposed), wish)
            self._outcome = self._outcome or self._read("outcome")
            self._changed.notify()

    def _read(self, name: str) -> tuple[int, SaveKind] | None:
        key = f"{self._round}/{name}"
        return _decode(self._store.get(key)) if self._store.check([key]) else None


def _decode(text: bytes) -> tuple[int, SaveKind]:
    step, wish = map(int, text.split())
    return step, SaveKind(wish)
