"""The launchers of one attempt, talking through a store that the first of them serves."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import msgspec
import torch.distributed as dist

from ckpt.launcher import rendezvous, signals
from ckpt.launcher.rendezvous import Place
from ckpt.launcher.verdict import Verdict, interrupted, stopped
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import NodeConfig

T = TypeVar("T")

_JOIN_SECONDS = 300
_STORE_TIMEOUT = timedelta(seconds=60)


class NotAssembled(Exception):
    """Some launchers never arrived."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


class Team:
    """Any method raises torch's DistError once the first launcher is gone."""

    def __init__(self, place: Place, node: NodeConfig) -> None:
        self.rank, self.size = place.rank, place.size
        self.tick = max(0.05, place.size / 2000)  # caps the load on the store
        deadline = time.monotonic() + _JOIN_SECONDS
        address_file = None
        if self.leads:
            listener, self.address = rendezvous.listen(place, node.address)
            self.port = listener.getsockname()[1]
            self._connect(is_master=True, master_listen_fd=listener.detach())
            if self.size > 1:
                address_file = rendezvous.publish(place, self.address, self.port)
        else:
            self.address, self.port = self._await(lambda: rendezvous.look_up(place), deadline)
            self._connect()
        try:
            self._store.add(f"beat/{self.rank}", 1)
            self.post(f"node/{self.rank}", node.slurm_name)
            self._store.add("joined", 1)
            self._await(lambda: self._store.add("joined", 0) == self.size, deadline)
        finally:
            if address_file:
                address_file.unlink(missing_ok=True)
        self._last_pulse = time.monotonic()
        self._beats = [b""] * self.size
        self._missed_beats = [0] * self.size

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def post(self, key: str, message: object) -> None:
        """The first message under a key stands."""
        self._store.compare_set(key, "", msgspec.json.encode(message).decode())

    def read(self, key: str, kind: type[T]) -> T | None:
        if not self._store.check([key]):
            return None
        return msgspec.json.decode(self._store.get(key), type=kind)

    def wait_for(self, key: str, kind: type[T]) -> T:
        while (message := self.read(key, kind)) is None:
            self.pause()
        return message

    def pause(self) -> None:
        """Sleep for one tick, and about once a second show that we are alive."""
        time.sleep(self.tick)
        if time.monotonic() - self._last_pulse < 1:
            return
        self._last_pulse = time.monotonic()
        self._store.add(f"beat/{self.rank}", 1)
        if self.leads:
            beats = self._store.multi_get([f"beat/{rank}" for rank in range(self.size)])
            # Counted, not timed: a job that Slurm has suspended misses no beats.
            for rank, beat in enumerate(beats):
                missed = beat == self._beats[rank]
                self._missed_beats[rank] = self._missed_beats[rank] + 1 if missed else 0
            self._beats = beats

    def silent(self, beats: int) -> set[int]:
        """The launchers that have missed so many beats in a row. Only the leader knows."""
        return {rank for rank, missed in enumerate(self._missed_beats) if missed >= beats}

    def node_name(self, rank: int) -> str:
        return self.wait_for(f"node/{rank}", str)

    def _connect(self, **options: Any) -> None:
        store = dist.TCPStore(
            self.address, self.port, timeout=_STORE_TIMEOUT, wait_for_workers=False, **options
        )
        self._store = dist.PrefixStore("resurge/launcher", store)

    def _await(self, look: Callable[[], T | None], deadline: float) -> T:
        while not (found := look()):
            if stop := signals.latest(*signals.STOP_SIGNALS):
                raise NotAssembled(stopped(stop))
            if time.monotonic() > deadline:
                reason = (
                    f"not all {self.size} launchers arrived within {_JOIN_SECONDS} s; "
                    "check that every node sees the folder from which the job was submitted"
                )
                raise NotAssembled(interrupted(Cause.RENDEZVOUS, reason))
            time.sleep(self.tick)
        return found
