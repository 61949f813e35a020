"""Finds the tensors that several ranks hold, and reports weights that have diverged.

Replicas are not taken on trust: each save takes a *fingerprint* of all their bytes, and compares
*digests* of those.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import torch

from ckpt.diagnosis.hangs import format_ranks
from ckpt.storage.directory import Block, digest_of
from ckpt.storage.io import LARGE_BYTES, in_threads
from ckpt.storage.snapshot import ReplicaDigests
from ckpt.training.collectives import StoreCollectives
from ckpt.training.save.plan import TensorMeta
from ckpt.training.state.tensors import RankGroup, Shape

# For a tensor on a GPU it is a small tensor there, so that taking it does not wait for the GPU.
Fingerprint = str | torch.Tensor

_FINGERPRINT_COLUMNS = 4096
_Replica = tuple[str, tuple[int, Shape]]  # an FQN, the first rank that has it, and its offsets


def fingerprints(shards: list[torch.Tensor], indices: Collection[int]) -> dict[int, Fingerprint]:
    """Fingerprint those shards. GPU work is queued from the calling thread, on its stream."""
    large = [n for n in indices if shards[n].is_cpu and shards[n].nbytes >= LARGE_BYTES]
    found = dict(zip(large, in_threads(_fingerprint, [shards[n] for n in large]), strict=True))
    return {n: found[n] if n in found else _fingerprint(shards[n]) for n in indices}


def _fingerprint(tensor: torch.Tensor) -> Fingerprint:
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    raw = flat.view(torch.uint8)
    return Block.of(raw.numpy().data).xxh3 if raw.is_cpu else gpu_fingerprint(raw)


def gpu_fingerprint(raw: torch.Tensor) -> torch.Tensor:
    """Sum bytes exactly by row and by column, which notices a changed value and a moved one."""
    if raw.storage_offset() % 8:
        raw = raw.clone()
    in_grid = len(raw) - len(raw) % (8 * _FINGERPRINT_COLUMNS)
    grid = raw[:in_grid].view(torch.int64).view(-1, _FINGERPRINT_COLUMNS)
    sums = [grid.sum(0).view(torch.uint8), grid.sum(1).view(torch.uint8)] if in_grid else []
    return torch.cat([*sums, raw[in_grid:]])


def digest_replicas(
    metas: list[TensorMeta], groups: Mapping[int, RankGroup], found: Mapping[int, Fingerprint]
) -> ReplicaDigests:
    """Return one digest for each group of ranks, over the tensors that it should have in common."""
    digests = defaultdict(list)
    for index, group in groups.items():
        digests[group].append(_comparison_key(metas[index], found[index]))
    return {digest_of(group): digest_of(sorted(lines)) for group, lines in digests.items()}


def _comparison_key(meta: TensorMeta, fingerprint: Fingerprint) -> str:
    """Return text that is equal only for equal tensors of one FQN. It may wait for the GPU."""
    text = fingerprint if isinstance(fingerprint, str) else _fingerprint(fingerprint.cpu())
    return f"{meta.fqn} {meta.dtype} {meta.shape} {text}"


class ReplicaMismatch(Exception):
    """Tensors that were equal across ranks now differ, so their chunks would not fit together."""


class _RankDigests(NamedTuple):
    unsharded: list[str]
    sharded: dict[_Replica, str]
    rank_local: set[str]
    weights: dict[_Replica, str]  # those that should be equal on all ranks that have the key


class ReplicaDedup:
    """Finds the tensors that several ranks hold, so that each need only write a part of them."""

    def __init__(
        self, ranks: StoreCollectives, under_ddp: Collection[str], warn: Callable[[str], None]
    ) -> None:
        self._ranks, self._under_ddp, self._warn = ranks, under_ddp, warn
        self.groups: dict[str, RankGroup] = {}  # the ranks that hold each unsharded replica, by FQN
        # Sharded tensors that each rank saves for itself, as when their replicas differ
        self.rank_local_fqns: set[str] = set()
        self.is_stale = ranks.size > 1  # whether `plan` is due; the same on every rank
        self._planned_for: list[str] | None = None
        self._diverged: set[str] = set()
        self._has_warned = False

    def fingerprint(
        self, metas: list[TensorMeta], shards: list[torch.Tensor]
    ) -> dict[int, Fingerprint]:
        """Take the fingerprints for `plan`, in the main thread. It does not wait for a GPU."""
        indices = [n for n, meta in _candidates(metas) if meta.fqn not in self._diverged]
        return fingerprints(shards, indices) if self._ranks.size > 1 else {}

    def plan(
        self,
        op_name: str,
        metas: list[TensorMeta],
        found: Mapping[int, Fingerprint],
        rank_local: set[str],
    ) -> None:
        """Collective: compare fingerprints, and update `groups` and `rank_local_fqns`.

        A tensor that has once differed between ranks is never deduplicated again. One that is
        `rank_local` on any rank becomes so on all.
        """
        if self._ranks.size == 1:
            return
        unsharded, sharded, weights = {}, {}, {}
        for index, fingerprint in found.items():
            meta, digest = metas[index], _comparison_key(metas[index], fingerprint)
            if meta.sharding:
                replica = meta.fqn, (meta.sharding.first_rank, meta.offsets)
                sharded[replica], is_expected = digest, True
            else:
                replica = meta.fqn, (self.groups.get(meta.fqn, (0,))[0], meta.offsets)
                unsharded[meta.fqn] = digest
                is_expected = meta.fqn in self.groups or meta.path[0] in self._under_ddp
            if meta.is_parameter and is_expected:
                weights[replica] = digest
        ours = _RankDigests(list(unsharded.values()), sharded, rank_local, weights)

        def combine(by_rank: list[_RankDigests]) -> tuple[dict[str, RankGroup], set[str], set[str]]:
            warning = describe_divergence([digests.weights for digests in by_rank])
            if warning and not self._has_warned:
                self._has_warned = True
                self._warn(warning)
            return _match_digests(by_rank)

        holders, differing, rank_local = self._ranks.gather_broadcast(
            op_name, lambda: ours, combine
        )
        groups = {fqn: holders[digest] for fqn, digest in unsharded.items() if digest in holders}
        self._diverged |= differing | {fqn for fqn in self.groups if fqn not in groups}
        rank_local = rank_local & {meta.fqn for meta in metas if meta.sharding}
        self.rank_local_fqns = self.rank_local_fqns | differing | rank_local
        self.groups, self.is_stale = groups, False
        self._planned_for = [meta.fqn for _, meta in _candidates(metas)]

    def has_new_candidates(self, metas: list[TensorMeta]) -> bool:
        """Return whether the tensors to compare have changed, as at an optimizer's first step."""
        fqns = [meta.fqn for _, meta in _candidates(metas)] if self._ranks.size > 1 else None
        return fqns != self._planned_for


def _candidates(metas: list[TensorMeta]) -> list[tuple[int, TensorMeta]]:
    return [
        (index, meta)
        for index, meta in enumerate(metas)
        if (meta.may_be_replicated or meta.has_replicated_shard) and meta.alias_of == index
    ]


def _match_digests(by_rank: list[_RankDigests]) -> tuple[dict[str, RankGroup], set[str], set[str]]:
    """Return the ranks with each common digest, the FQNs whose replicas differ, the rank-local."""
    holders, first, differing = defaultdict(list), dict[object, str](), set()
    for rank, digests in enumerate(by_rank):
        for digest in digests.unsharded:
            holders[digest].append(rank)
        for (fqn, position), digest in digests.sharded.items():
            if first.setdefault((fqn, position), digest) != digest:
                differing.add(fqn)
    groups = {group: group for group in map(tuple, holders.values())}  # pickled once each
    common = {digest: groups[tuple(ranks)] for digest, ranks in holders.items() if len(ranks) > 1}
    return common, differing, {fqn for digests in by_rank for fqn in digests.rank_local}


def describe_divergence(by_rank: list[dict[_Replica, str]]) -> str:
    """Name a weight whose digests differ, and the ranks in the minority. Return "" if none does."""
    found = defaultdict[_Replica, defaultdict[str, list[int]]](lambda: defaultdict(list))
    for rank, digests in enumerate(by_rank):
        for replica, digest in digests.items():
            found[replica][digest].append(rank)
    diverged = [(replica[0], ranks) for replica, ranks in found.items() if len(ranks) > 1]
    if not diverged:
        return ""
    fqn, ranks_by_digest = diverged[0]
    largest, *others = sorted(ranks_by_digest.values(), key=len, reverse=True)
    odd = sorted(rank for ranks in others for rank in ranks)
    who = f"{format_ranks(sorted(largest + odd))} disagree, with no majority"
    if len(largest) > len(odd):
        who = f"the odd one is on {format_ranks(odd)}, against {len(largest)} that agree"
    more = f" and {len(diverged) - 1} more" if len(diverged) > 1 else ""
    return (
        f"replicas of {fqn}{more} have diverged: {who}; unless the script means that, look for an "
        "update that only some ranks make, or test the hardware"
    )
