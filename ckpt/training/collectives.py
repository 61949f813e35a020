"""Coordinates the ranks through the process group's store, never through NCCL or gloo.

So these operations can run in a background thread while the script runs collectives of its own,
and after the group is destroyed. A script without torch.distributed counts as one rank.
Under `resurge run`, a node's ranks meet in their launcher's store, and the first speaks for all.
Every message is signed with the job's key. Counters are not, as they only say when to read one.
"""

import copy
import math
import os
import pickle
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar, cast

import msgspec
import torch.distributed as dist

from ckpt.diagnosis.classify import cause_to_propagate
from ckpt.ipc import NODE_STORE_VARIABLE, NodeStore, own_status_block
from ckpt.runs.job_key import JobKey, given_secret
from ckpt.training.torch_internals import NO_STORE_TIMEOUT, default_store
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError

T = TypeVar("T")
R = TypeVar("R")

_POLL_SECONDS = 0.05
_CHUNK_BYTES = 4 << 20  # TCPStore refuses values over 8 MiB
# One rank's write or load can take this much longer than another's, as in a file server's failover.
_STORAGE_SECONDS = 3600
_GATHER_BATCH = 256
_PREFIX_KEY = "resurge/proposed-prefix"
_RULE = "every rank must call each method of the Checkpointer or Monitor"
_HINT = f"one is stuck, or has skipped that call: {_RULE}"
_STORAGE_HINT = "one is stuck in a read or a write; check the file system"

_used_prefixes = {"none"}  # so that no earlier Checkpointer's messages can be replayed to a new one


class CollectiveError(ResurgeError):
    """Some ranks did not join a collective, or joined another one. No later one can succeed."""


class _Timeout(NamedTuple):
    """Says how long to wait for the other ranks, and what to report if they do not come."""

    seconds: float
    cause: Cause
    hint: str


class SignedMessages:
    """Keeps messages in a store, and shows only those that were signed with the job's key."""

    def __init__(self, store: dist.Store, scope: str) -> None:
        self.store: Any = store  # for counters, and to delete
        self._key = JobKey(given_secret(), scope)

    def put(self, name: str, message: bytes) -> None:
        """Store a message."""
        self.store.set(name, self._key.sign(name, message))

    def get(self, name: str) -> bytes | None:
        """Return a message, if it is there."""
        return self._key.verify(name, self.store.get(name)) if self.store.check([name]) else None

    def put_if_absent(self, name: str, message: bytes) -> bytes:
        """Store a message unless there is one under that name, and return the one that stands."""
        signed, expected = self._key.sign(name, message), b""
        while True:
            expected = self.store.compare_set(name, expected, signed)
            if (stored := self._key.verify(name, expected)) is not None:
                self.store.set(name, expected)  # or torch's older server would wake nobody
                return stored

    def wait_for(self, name: str) -> bytes:
        """Block this connection until there is a message, and return it."""
        while True:
            with suppress(dist.DistStoreError):  # the timeout; a broken connection raises another
                self.store.wait([name], NO_STORE_TIMEOUT)
                if (message := self._key.verify(name, self.store.get(name))) is not None:
                    return message
            time.sleep(_POLL_SECONDS)

    def get_all(self, names: list[str]) -> list[bytes]:
        """Return messages that their senders have stored already."""
        messages = list(map(self._key.verify, names, self.store.multi_get(names)))
        if None in messages:
            raise CollectiveError(
                "another program has overwritten a rank's message in the process group's store",
                cause=Cause.RENDEZVOUS,
            )
        return cast(list[bytes], messages)


class Tier(NamedTuple):
    """A rank's place among those that meet in one store. Member 0 acts for them in the next tier.

    The members of the top tier are the first ranks of all nodes or, without a launcher, all ranks.
    """

    messages: SignedMessages
    member: int
    size: int
    is_top: bool = True


class StoreCollectives:
    """Runs collectives over the store. Collective: every rank must construct it.

    All ranks must make the same calls in the same order, each from one thread at a time.
    """

    def __init__(self) -> None:
        is_distributed = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if is_distributed else 0
        self.size = dist.get_world_size() if is_distributed else 1
        self.deadline = math.inf  # for all collectives, once this rank is about to exit
        self._sequence = 0
        self._result_keys: list[str] = []  # those of the last collective, in the tiers that we lead
        # The reference keeps it alive, as rank 0 may be its server.
        self._group_store: Any = default_store() if self.size > 1 else dist.HashStore()
        node = _node_store(self.rank, self.size)
        self._prefix, all_have_nodes = self._agree_on_prefix(has_node=bool(node))
        self._node = node if all_have_nodes else None
        self.top_tier_size = self._node.nodes if self._node else self.size
        self._tiers = self.tiers("collectives")

    def connect(self, purpose: str, *, for_main_thread: bool = False) -> SignedMessages:
        """Open a connection. The main thread shares the group's, which only it ever blocks."""
        store = self._group_store
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        # The other kinds hold no lock while they wait.
        if isinstance(store, dist.TCPStore) and not for_main_thread:
            store = self._dial(store.host, store.port)
        return self._messages_in(store, purpose)

    def connect_to_node(self, purpose: str) -> SignedMessages | None:
        """Open a connection to the launcher's store for this node's ranks, if they use one."""
        node = self._node
        return node and self._messages_in(self._dial(node.host, node.port), f"{purpose}/node")

    def tiers(self, purpose: str) -> list[Tier]:
        """Open a connection to each tier that this rank is a member of, from the lowest up."""
        node, messages = self._node, self.connect_to_node(purpose)
        if not (node and messages):
            return [Tier(self.connect(purpose), self.rank, self.size)]
        tiers = [Tier(messages, node.local_rank, node.local_size, is_top=False)]
        if node.local_rank == 0:
            tiers.append(Tier(self.connect(purpose), node.node_rank, node.nodes))
        return tiers

    def for_other_thread(self, purpose: str) -> "StoreCollectives":
        """Return collectives among the same ranks, which are independent of these."""
        other = copy.copy(self)
        other._sequence, other._result_keys, other._tiers = 0, [], self.tiers(purpose)
        return other

    def gather_broadcast(
        self,
        op_name: str,
        contribute: Callable[[], T],
        combine: Callable[[list[T]], R],
        *,
        alone_seconds: float | None = None,
        uses_storage: bool = False,
    ) -> R:
        """Gather each rank's `contribute()`, and broadcast rank 0's `combine` of them.

        If either raises on any rank, all raise. Rank 0 gives up after `alone_seconds` if no other
        rank has come. `uses_storage` allows for a `contribute` that reads or writes files.
        """
        if self.size == 1:
            return combine([contribute()])
        self._sequence += 1
        own = _result_or_error(contribute)
        timeout = self._group_timeout()
        if uses_storage:
            timeout = _Timeout(max(timeout.seconds, _STORAGE_SECONDS), Cause.STORAGE, _STORAGE_HINT)
        led = [tier for tier in self._tiers if tier.member == 0]
        if alone_seconds and self.rank == 0:
            alone = _Timeout(alone_seconds, Cause.USER_ERROR, _RULE)
            self._wait(op_name, lambda: any(map(self._arrivals, led)), alone)
        gathered = [(op_name, own)]
        for tier in led:
            gathered += self._gather(tier, op_name, timeout)
        result: R | Exception
        if self.rank:
            result = self._send_and_receive(op_name, gathered, led, timeout)
        else:
            self._announce_arrival(led)
            result = _result_or_error(lambda: combine(_unpack(gathered)))
        for tier in reversed(led):
            key = f"{self._sequence}/0"
            self._result_keys = [*_put(tier.messages, key, result), f"{key}/ready"]
            tier.messages.put(f"{key}/ready", b"yes")
        if isinstance(result, Exception):
            if isinstance(own, Exception) and repr(own) == repr(result):
                raise own  # it has the traceback
            raise result
        return result

    def run_on_rank0(self, op_name: str, work: Callable[[], R]) -> R:
        """Run `work` on rank 0, and broadcast its result or its error."""
        return self.gather_broadcast(op_name, lambda: None, lambda _: work())

    def run_on_all(self, op_name: str, work: Callable[[], T]) -> T:
        """Run `work` on every rank, which keeps its result. If any rank fails, all raise."""
        own: list[T] = []
        self.gather_broadcast(
            op_name, lambda: own.append(work()), lambda _: None, uses_storage=True
        )
        return own[0]

    def exit_barrier(self) -> None:
        """Hold rank 0 until all ranks have read its last result, as the store may end with it."""
        store = self.connect("exit", for_main_thread=True).store
        if self.rank:
            store.add("exited", 1)
        elif self.size > 1:
            self._wait("close()", lambda: store.add("exited", 0) == self.size - 1)

    def _dial(self, host: str, port: int) -> dist.Store:
        return dist.TCPStore(host, port, timeout=self._group_store.timeout, wait_for_workers=False)

    def _messages_in(self, store: dist.Store, purpose: str) -> SignedMessages:
        prefix = f"{self._prefix}/{purpose}"
        return SignedMessages(dist.PrefixStore(prefix, store), prefix)

    def _group_timeout(self) -> _Timeout:
        seconds = self._group_store.timeout.total_seconds() or math.inf
        return _Timeout(seconds, Cause.COLLECTIVE_TIMEOUT, _HINT)

    def _agree_on_prefix(self, *, has_node: bool) -> tuple[str, bool]:
        """Have rank 0 propose a random prefix for our keys, and confirm it once all have joined.

        A broadcast would go through cuda:0 on every rank of a script without `set_device`. A
        counter would meet stale keys, as torchrun keeps one store across restarts. A stale
        proposal does no harm, since rank 0 withdraws each one before it confirms it.
        Return the prefix, and whether every rank has a node's store.
        """
        store, op_name = self._group_store, "Checkpointer()"
        messages = SignedMessages(store, "prefix")
        if self.rank == 0:
            prefix = f"resurge/{os.urandom(8).hex()}"
            messages.put(_PREFIX_KEY, prefix.encode())
            self._wait(op_name, lambda: store.add(f"{prefix}/joined", 0) == self.size - 1)
            messages.put(_PREFIX_KEY, b"none")
            has_node = has_node and not store.add(f"{prefix}/without-node", 0)
            messages.put(f"{prefix}/confirmed", b"nodes" if has_node else b"ranks")
            return prefix, has_node
        prefix = "none"

        def is_confirmed() -> object:
            nonlocal prefix
            if (proposed := (messages.get(_PREFIX_KEY) or b"none").decode()) not in _used_prefixes:
                _used_prefixes.add(prefix := proposed)
                if not has_node:
                    store.add(f"{prefix}/without-node", 1)
                store.add(f"{prefix}/joined", 1)
            return messages.get(f"{prefix}/confirmed")

        confirmation = self._wait(op_name, is_confirmed)
        return prefix, confirmation == b"nodes"

    def _arrivals(self, tier: Tier) -> int:
        return int(tier.messages.store.add(f"{self._sequence}/arrivals", 0))

    def _gather(self, tier: Tier, op_name: str, timeout: _Timeout) -> list[Any]:
        """Return the contributions of all ranks that the tier's other members speak for."""
        self._wait(op_name, lambda: self._arrivals(tier) == tier.size - 1, timeout, tier.size)
        keys, gathered = [f"{self._sequence}/{member}" for member in range(1, tier.size)], []
        for start in range(0, len(keys), _GATHER_BATCH):
            for contributions in _get_all(tier.messages, keys[start : start + _GATHER_BATCH]):
                gathered += contributions
        return gathered

    def _announce_arrival(self, led: list[Tier]) -> None:
        """Show that all ranks are here. So all have read the last result, which can go."""
        for tier in led:
            _delete(tier.messages, [f"{self._sequence}/arrivals", *self._result_keys])

    def _send_and_receive(
        self, op_name: str, gathered: list[Any], led: list[Tier], timeout: _Timeout
    ) -> Any:
        messages, member, size, _ = self._tiers[-1]
        arrivals_key, result_key = f"{self._sequence}/arrivals", f"{self._sequence}/0"
        own_keys = _put(messages, f"{self._sequence}/{member}", gathered)
        messages.store.add(arrivals_key, 1)
        self._wait(op_name, lambda: not messages.store.check([arrivals_key]), timeout, size)
        self._announce_arrival(led)
        never = timeout._replace(seconds=math.inf)  # rank 0 may have to fetch from a mirror
        self._wait(op_name, lambda: messages.get(f"{result_key}/ready"), never, size)
        _delete(messages, own_keys)
        return _get_all(messages, [result_key])[0]

    def _wait(
        self,
        op_name: str,
        poll: Callable[[], object],
        timeout: _Timeout | None = None,
        pollers: int = 0,
    ) -> object:
        """Poll until the answer is true. A blocked TCPStore would notice no Ctrl-C or deadline."""
        pollers = pollers or self.size  # the more they are, the more slowly each one asks
        started, pause = time.monotonic(), max(0.0002, pollers / 200_000)
        seconds, cause, hint = timeout or self._group_timeout()
        while not (answer := poll()):
            if (now := time.monotonic()) > min(started + seconds, self.deadline):
                raise CollectiveError(
                    f"rank {self.rank} has waited {now - started:.0f} s for the other ranks in "
                    f"{op_name}; {hint}",
                    cause=cause,
                )
            time.sleep(pause)
            pause = min(pause * 1.2, max(_POLL_SECONDS, pollers / 2000))
        return answer


def _node_store(rank: int, size: int) -> NodeStore | None:
    """Return the launcher's store for this node, if the group's ranks are the launcher's."""
    node = msgspec.json.decode(os.environ.get(NODE_STORE_VARIABLE, "null"), type=NodeStore | None)
    is_same_rank = node and (node.rank, node.world_size) == (rank, size)
    return node if is_same_rank and own_status_block().pid else None


def _put(messages: SignedMessages, key: str, message: object) -> list[str]:
    """Store a message in chunks, and return their keys."""
    text, keys = pickle.dumps(message), []
    for start in range(0, len(text), _CHUNK_BYTES):
        keys.append(key + "+" * (start // _CHUNK_BYTES))
        has_more = bytes([start + _CHUNK_BYTES < len(text)])
        messages.put(keys[-1], has_more + text[start : start + _CHUNK_BYTES])
    return keys


def _get_all(messages: SignedMessages, keys: list[str]) -> list[Any]:
    found = []
    for key, first in zip(keys, messages.get_all(keys), strict=True):
        chunks = [first]
        while chunks[-1][0]:
            chunks += messages.get_all([key + "+" * len(chunks)])
        found.append(pickle.loads(b"".join(chunk[1:] for chunk in chunks)))
    return found


def _delete(messages: SignedMessages, keys: list[str]) -> None:
    for key in keys:
        messages.store.delete_key(key)


def _result_or_error(work: Callable[[], T]) -> T | Exception:
    try:
        return work()
    except Exception as error:
        if isinstance(error, ResurgeError):  # a pickle loses the exceptions behind it
            error.cause = cause_to_propagate(error)
        return error


def _unpack(gathered: list[tuple[str, Any]]) -> list[Any]:
    """Return the ranks' contributions, or raise if one has failed or is in another collective."""
    for rank, (op_name, contribution) in enumerate(gathered):
        if op_name != gathered[0][0]:
            raise CollectiveError(
                f"rank 0 is in {gathered[0][0]}, but rank {rank} is in {op_name}; "
                f"{_RULE}, in the same order",
                cause=Cause.USER_ERROR,
            )
        if isinstance(contribution, Exception):
            raise contribution
    return [contribution for _, contribution in gathered]
