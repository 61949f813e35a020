"""Which tensors several ranks hold alike, so that each need only save a part of them.

Nothing is taken on trust: every snapshot compares a fingerprint of all the bytes.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping

import torch

from ckpt.store.buffer import Proof
from ckpt.store.files import LARGE_BYTES
from ckpt.store.manifest import Block
from ckpt.store.threads import in_threads
from ckpt.training.inventory import Group, Item
from ckpt.training.ranks import Ranks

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


def _digest(item: Item, mark: Fingerprint) -> str:
    text = mark if isinstance(mark, str) else fingerprint(mark.cpu())
    return f"{item.key} {item.dtype} {item.shape} {text}"


class Diverged(Exception):
    """Tensors that the ranks had alike now differ, so their parts would not fit together."""


class Replicas:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.groups: dict[str, Group] = {}
        self.is_stale = True  # the same on every rank
        self._planned_for: list[str] | None = None
        self._diverged: set[str] = set()

    def plan(self, topic: str, items: list[Item], parts: list[torch.Tensor]) -> None:
        """A meeting. A tensor that has once differed between ranks is never shared again."""
        if self._ranks.size == 1:
            self.is_stale = False
            return
        numbers = [n for n, item in _candidates(items) if item.key not in self._diverged]
        marks = fingerprints(parts, numbers)
        digests = {items[n].key: _digest(items[n], mark) for n, mark in marks.items()}
        offer = list(digests.values()), self.has_news(items)
        shared, self.is_stale = self._ranks.decide(topic, lambda: offer, _match)
        groups = {key: shared[digest] for key, digest in digests.items() if digest in shared}
        self._diverged |= {key for key in self.groups if key not in groups}
        self.groups, self._planned_for = groups, [item.key for _, item in _candidates(items)]

    def has_news(self, items: list[Item]) -> bool:
        """Such as the state that an optimizer makes at its first step."""
        keys = [item.key for _, item in _candidates(items)] if self._ranks.size > 1 else None
        return keys != self._planned_for


def prove(
    items: list[Item], groups: Mapping[str, Group], marks: Mapping[int, Fingerprint]
) -> Proof:
    digests: dict[Group, list[str]] = {group: [] for group in groups.values()}
    for number, mark in marks.items():
        if group := groups.get(items[number].key):
            digests[group].append(_digest(items[number], mark))
    return {_short(group): _short(sorted(lines)) for group, lines in digests.items()}


def _short(thing: object) -> str:
    return Block.of(ascii(thing).encode()).xxh3


def _candidates(items: list[Item]) -> list[tuple[int, Item]]:
    return [(n, item) for n, item in enumerate(items) if item.may_be_shared and item.same_as == n]


def _match(offers: list[tuple[list[str], bool]]) -> tuple[dict[str, Group], bool]:
    holders = defaultdict(list)
    for rank, (digests, _) in enumerate(offers):
        for digest in digests:
            holders[digest].append(rank)
    groups = {group: group for group in map(tuple, holders.values())}  # pickled once each
    shared = {digest: groups[tuple(ranks)] for digest, ranks in holders.items() if len(ranks) > 1}
    return shared, any(has_news for _, has_news in offers)
