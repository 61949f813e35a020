"""Which tensors several ranks hold alike, so that each need only save a part of them.

Nothing is taken on trust: every snapshot compares a fingerprint of all the bytes.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch

from ckpt.store.buffer import Proof
from ckpt.store.files import LARGE_BYTES
from ckpt.store.manifest import Block
from ckpt.store.threads import in_threads
from ckpt.training.inventory import TensorMeta
from ckpt.training.ranks import StoreCollectives
from ckpt.training.shards import Group

_FOLD_WIDTH = 4096

# For a tensor on a GPU it is a small tensor there, so that taking it does not wait for the GPU.
Fingerprint = str | torch.Tensor


def fingerprint(tensor: torch.Tensor) -> Fingerprint:
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    raw = flat.view(torch.uint8)
    return Block.of(raw.numpy().data).xxh3 if raw.is_cpu else fold(raw)


def fingerprints(parts: list[torch.Tensor], numbers: Collection[int]) -> dict[int, Fingerprint]:
    """Work for a GPU must be queued from this thread, whose stream it belongs on."""
    large = [n for n in numbers if parts[n].is_cpu and parts[n].nbytes >= LARGE_BYTES]
    marks = dict(zip(large, in_threads(fingerprint, [parts[n] for n in large]), strict=True))
    return {n: marks[n] if n in marks else fingerprint(parts[n]) for n in numbers}


def fold(raw: torch.Tensor) -> torch.Tensor:
    """Exact sums by row and by column, which notice a changed value and a moved one."""
    if raw.storage_offset() % 8:
        raw = raw.clone()
    whole = len(raw) - len(raw) % (8 * _FOLD_WIDTH)
    grid = raw[:whole].view(torch.int64).view(-1, _FOLD_WIDTH)
    sums = [grid.sum(0).view(torch.uint8), grid.sum(1).view(torch.uint8)] if whole else []
    return torch.cat([*sums, raw[whole:]])


def _digest(item: TensorMeta, mark: Fingerprint) -> str:
    text = mark if isinstance(mark, str) else fingerprint(mark.cpu())
    return f"{item.key} {item.dtype} {item.shape} {text}"


class ReplicaMismatch(Exception):
    """Tensors that the ranks had alike now differ, so their parts would not fit together."""


class _Offer(NamedTuple):
    digests: list[str]
    parts: dict[tuple[str, object], str]  # the digests of sharded tensors, by key and place
    local_keys: set[str]


class ReplicaDedup:
    def __init__(self, ranks: StoreCollectives) -> None:
        self._ranks = ranks
        self.groups: dict[str, Group] = {}
        # Sharded tensors that each rank saves for itself, as when their replicas differ
        self.local_keys: set[str] = set()
        self.is_stale = ranks.size > 1  # the same on every rank
        self._planned_for: list[str] | None = None
        self._diverged: set[str] = set()

    def fingerprint(
        self, items: list[TensorMeta], parts: list[torch.Tensor]
    ) -> dict[int, Fingerprint]:
        """What `plan` compares. This does not wait for the GPU."""
        numbers = [n for n, item in _candidates(items) if item.key not in self._diverged]
        return fingerprints(parts, numbers) if self._ranks.size > 1 else {}

    def plan(
        self,
        topic: str,
        items: list[TensorMeta],
        marks: Mapping[int, Fingerprint],
        local_keys: set[str],
    ) -> None:
        """A meeting. A tensor that has once differed between ranks is never shared again.

        What one rank has among its `local_keys`, all save for themselves.
        """
        if self._ranks.size == 1:
            return
        digests, offer = {}, _Offer([], {}, local_keys)
        for item, digest in ((items[n], _digest(items[n], mark)) for n, mark in marks.items()):
            if item.sharding:
                offer.parts[item.key, (item.sharding.first_rank, item.offsets)] = digest
            else:
                digests[item.key] = digest
        offer.digests.extend(digests.values())
        shared, differing, local = self._ranks.decide(topic, lambda: offer, _match)
        groups = {key: shared[digest] for key, digest in digests.items() if digest in shared}
        self._diverged |= differing | {key for key in self.groups if key not in groups}
        sharded = {item.key for item in items if item.sharding}
        self.local_keys = self.local_keys | differing | (local & sharded)
        self.groups, self._planned_for = groups, [item.key for _, item in _candidates(items)]
        self.is_stale = False

    def has_news(self, items: list[TensorMeta]) -> bool:
        """Such as the state that an optimizer makes at its first step."""
        keys = [item.key for _, item in _candidates(items)] if self._ranks.size > 1 else None
        return keys != self._planned_for


def digest_replicas(
    items: list[TensorMeta], shared: Mapping[int, Group], marks: Mapping[int, Fingerprint]
) -> Proof:
    digests = defaultdict(list)
    for number, group in shared.items():
        digests[group].append(_digest(items[number], marks[number]))
    return {_short(group): _short(sorted(lines)) for group, lines in digests.items()}


def _short(thing: object) -> str:
    return Block.of(ascii(thing).encode()).xxh3


def _candidates(items: list[TensorMeta]) -> list[tuple[int, TensorMeta]]:
    return [
        (number, item)
        for number, item in enumerate(items)
        if (item.may_be_shared or item.has_replicas) and item.same_as == number
    ]


def _match(offers: list[_Offer]) -> tuple[dict[str, Group], set[str], set[str]]:
    """The ranks that share each digest, the keys whose replicas differ, and all local keys."""
    holders, first, differing = defaultdict(list), dict[object, str](), set()
    for rank, offer in enumerate(offers):
        for digest in offer.digests:
            holders[digest].append(rank)
        for place, digest in offer.parts.items():
            if first.setdefault(place, digest) != digest:
                differing.add(place[0])
    groups = {group: group for group in map(tuple, holders.values())}  # pickled once each
    shared = {digest: groups[tuple(ranks)] for digest, ranks in holders.items() if len(ranks) > 1}
    return shared, differing, {key for offer in offers for key in offer.local_keys}
