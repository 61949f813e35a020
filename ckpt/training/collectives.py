"""The job's ranks, or the one process of a script without torch.distributed.

They meet through the process group's store, never through a collective. So a meeting may take
place in a background thread while the script runs its own, or after the group is destroyed.

How ranks agree on a step at which to save, without a collective.

A rank that wants a save opens a round in the store. Every rank then bids the earliest step at
which it can still stop, and does not pass that step until all bids are in. The highest bid wins.
A thread makes the bid, so a rank that is blocked in a collective cannot hold the others up.

Rank 0 bids a few steps ahead for a save that is in no hurry, and the others follow it. The round is
then settled before anyone gets there, and nobody waits.
"""

import math
import os
import pickle
import threading
import time
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from ckpt.diagnosis.classify import cause_to_carry
from ckpt.training.torch_internals import default_store
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError


class SaveKind(IntEnum):
    """In rising order of precedence."""

    NOTHING = 0
    PREPARE = 1  # plan the saves, and make their memory ready
    SNAPSHOT = 2
    SAVE = 3
    EXIT = 4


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
            step, self._leaving = self._earliest, wish is SaveKind.EXIT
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
                wish = SaveKind.EXIT if self._leaving else SaveKind.NOTHING
                self._place_bid(max(self._earliest, proposed), wish)
            self._outcome = self._outcome or self._read("outcome")
            self._changed.notify()

    def _read(self, name: str) -> tuple[int, SaveKind] | None:
        key = f"{self._round}/{name}"
        return _decode(self._store.get(key)) if self._store.check([key]) else None


def _decode(text: bytes) -> tuple[int, SaveKind]:
    step, wish = map(int, text.split())
    return step, SaveKind(wish)


T = TypeVar("T")
R = TypeVar("R")

_PART_BYTES = 4 << 20  # TCPStore refuses values over 8 MiB
# One rank's write or load can take this much longer than another's, as in a file server's failover.
_STORAGE_SECONDS = 3600
_PROPOSAL = "resurge/proposed-prefix"
_RULE = "every rank must call each method of the Checkpointer"
_HINT = f"one is stuck, or has left that call out: {_RULE}"
_STORAGE_HINT = "one is stuck in a read or a write; check the file system"


class CollectiveError(ResurgeError):
    """Some ranks did not come to a meeting. No later one can take place."""


class _Timeout(NamedTuple):
    """How long to wait for other ranks, and what to make of their absence."""

    seconds: float
    cause: Cause
    hint: str


class StoreCollectives:
    """All ranks hold the same meetings in the same order, from one thread at a time."""

    def __init__(self) -> None:
        distributed = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if distributed else 0
        self.size = dist.get_world_size() if distributed else 1
        self.poll_seconds = max(0.05, self.size / 2000)  # caps the load on the store
        self.deadline = math.inf  # for all meetings, once we are about to exit
        self._meetings = 0
        # Held, as rank 0 may be its server.
        self._shared: Any = default_store() if self.size > 1 else dist.HashStore()
        self._prefix = self._agree_on_prefix()
        self._store = self.connect("meetings")

    @property
    def _patience(self) -> _Timeout:
        """The process group's timeout."""
        seconds = self._shared.timeout.total_seconds() or math.inf
        return _Timeout(seconds, Cause.COLLECTIVE_TIMEOUT, _HINT)

    def connect(self, purpose: str) -> dist.Store:
        """A connection of our own, since the script may block the shared one in new_group()."""
        store = self._shared
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        if isinstance(store, dist.TCPStore):  # the other kinds hold no lock while they wait
            store = dist.TCPStore(
                store.host, store.port, timeout=self._shared.timeout, wait_for_workers=False
            )
        return dist.PrefixStore(f"{self._prefix}/{purpose}", store)

    def decide(
        self,
        topic: str,
        offer: Callable[[], T],
        judge: Callable[[list[T]], R],
        *,
        alone_seconds: float | None = None,
        uses_storage: bool = False,
    ) -> R:
        """Each rank makes an offer, and rank 0 judges them. All get its verdict, or one error.

        Rank 0 gives up after `alone_seconds` if no other rank has come. `uses_storage` says that
        all ranks are known to be making an offer, and that it reads or writes files.
        """
        if self.size == 1:
            return judge([offer()])
        self._meetings += 1
        own = _outcome(offer)
        patience = self._patience
        if uses_storage:
            patience = _Timeout(
                max(patience.seconds, _STORAGE_SECONDS), Cause.STORAGE, _STORAGE_HINT
            )
        if self.rank:
            self._put(f"{self._meetings}/{self.rank}", (topic, own))
            self._store.add(f"{self._meetings}/arrivals", 1)
            arrivals, verdict_key = f"{self._meetings}/arrivals", f"{self._meetings}/0"
            self._await(topic, lambda: not self._store.check([arrivals]), patience)
            # All are here, and rank 0 may take its time, as to fetch from a mirror.
            for_ever = patience._replace(seconds=math.inf)
            self._await(topic, lambda: self._store.check([verdict_key]), for_ever)
            verdict: R | Exception = self._get(verdict_key)
        else:
            offers = [(topic, own), *self._collect(topic, patience, alone_seconds)]
            verdict = _outcome(lambda: judge(_unpack(offers)))
            self._put(f"{self._meetings}/0", verdict)
        if isinstance(verdict, Exception):
            if isinstance(own, Exception) and repr(own) == repr(verdict):
                raise own  # it has the traceback
            raise verdict
        return verdict

    def first(self, topic: str, work: Callable[[], R]) -> R:
        """Run `work` on rank 0, and share its result or its failure."""
        return self.decide(topic, lambda: None, lambda _: work())

    def run_on_all(self, topic: str, work: Callable[[], T]) -> T:
        """Run `work` on every rank, which keeps its result. If any rank fails, all raise."""
        results: list[T] = []
        self.decide(topic, lambda: results.append(work()), lambda _: None, uses_storage=True)
        return results[0]

    def exit_barrier(self) -> None:
        """Rank 0 stays until all have read its last verdict: the store may end with it."""
        if self.rank:
            self._store.add("parted", 1)
        elif self.size > 1:
            self._await("close()", lambda: self._store.add("parted", 0) == self.size - 1)

    def _agree_on_prefix(self) -> str:
        """Rank 0 proposes a random prefix for our keys, and confirms it once all have joined.

        A broadcast would go through cuda:0 on every rank of a script without `set_device`. A
        counter would meet stale keys, as torchrun keeps one store across restarts. A stale
        proposal does no harm, since rank 0 withdraws each one before it confirms it.
        """
        store, topic = self._shared, "Checkpointer()"
        if self.rank == 0:
            prefix = f"resurge/{os.urandom(8).hex()}"
            store.set(_PROPOSAL, prefix)
            self._await(topic, lambda: store.add(f"{prefix}/joined", 0) == self.size - 1)
            store.set(_PROPOSAL, "none")
            store.set(f"{prefix}/confirmed", "yes")
            return prefix
        joined = ["none"]

        def is_confirmed() -> bool:
            if store.check([_PROPOSAL]) and (new := store.get(_PROPOSAL).decode()) not in joined:
                store.add(f"{new}/joined", 1)
                joined.append(new)
            return bool(store.check([f"{joined[-1]}/confirmed"]))

        self._await(topic, is_confirmed)
        return joined[-1]

    def _collect(
        self, topic: str, patience: _Timeout, alone_seconds: float | None
    ) -> list[tuple[str, Any]]:
        def arrivals() -> int:
            return self._store.add(f"{self._meetings}/arrivals", 0)

        if alone_seconds:
            alone = _Timeout(alone_seconds, Cause.USER_ERROR, _RULE)
            self._await(topic, lambda: arrivals() > 0, alone)
        self._await(topic, lambda: arrivals() == self.size - 1, patience)
        offers = [self._get(f"{self._meetings}/{r}", delete=True) for r in range(1, self.size)]
        self._store.delete_key(f"{self._meetings}/arrivals")
        if self._meetings > 1:  # everyone is here, so everyone has read the last verdict
            self._get(f"{self._meetings - 1}/0", delete=True)
        return offers

    def _await(
        self, topic: str, is_ready: Callable[[], bool], patience: _Timeout | None = None
    ) -> None:
        started, pause = time.monotonic(), 0.0002
        seconds, cause, hint = patience or self._patience
        while not is_ready():
            if (now := time.monotonic()) > min(started + seconds, self.deadline):
                raise CollectiveError(
                    f"rank {self.rank} has waited {now - started:.0f} s for the other ranks in "
                    f"{topic}; {hint}",
                    cause=cause,
                )
            time.sleep(pause)
            pause = min(pause * 1.2, self.poll_seconds)

    def _put(self, key: str, message: object) -> None:
        text = pickle.dumps(message)
        for start in reversed(range(0, len(text), _PART_BYTES)):  # the first part goes last
            more = bytes([start + _PART_BYTES < len(text)])
            part: Any = more + text[start : start + _PART_BYTES]
            self._store.set(key + "+" * (start // _PART_BYTES), part)

    def _get(self, key: str, *, delete: bool = False) -> Any:
        parts: list[bytes] = []
        while not parts or parts[-1][0]:
            parts.append(self._store.get(key))
            if delete:
                self._store.delete_key(key)
            key += "+"
        return pickle.loads(b"".join(part[1:] for part in parts))


def _outcome(work: Callable[[], T]) -> T | Exception:
    try:
        return work()
    except Exception as error:
        if isinstance(error, ResurgeError):  # a pickle loses the exceptions behind it
            error.cause = cause_to_carry(error)
        return error


def _unpack(offers: list[tuple[str, Any]]) -> list[Any]:
    for rank, (topic, offer) in enumerate(offers):
        if topic != offers[0][0]:
            raise CollectiveError(
                f"rank 0 is in {offers[0][0]}, but rank {rank} is in {topic}; "
                f"{_RULE}, in the same order",
                cause=Cause.USER_ERROR,
            )
        if isinstance(offer, Exception):
            raise offer
    return [offer for _, offer in offers]
