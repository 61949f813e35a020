"""Which pieces of the state this rank saves, and where each lies in its buffer and files. Pure.

Which tensors several ranks hold alike, so that each need only save a part of them.

Nothing is taken on trust: every snapshot compares a fingerprint of all the bytes.

What there is to know about each tensor in the state. It seldom changes between snapshots.
"""

import math
import pickle
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from ckpt.storage.directory import Block, Manifest
from ckpt.storage.io import LARGE_BYTES, PAGE, FileExtent, Proof, in_threads
from ckpt.training.collectives import StoreCollectives
from ckpt.training.dcp_format import Chunk, Entry, Stored, tensor_frame
from ckpt.training.state.objects import TrainingState
from ckpt.training.state.tensors import (
    RESERVED_NAME,
    Distribution,
    FlatShard,
    FlatStateDict,
    Group,
    Route,
    Shape,
    Sharding,
    boxes_of_range,
    distribution_of,
    offsets_of,
    sharding_of,
)
from slurm_hooks.core.errors import ResurgeError

# Small tensors outside the model often agree across ranks by chance, and are cheap to keep apart.
_WORTH_SHARING_BYTES = 64 << 10
_TRAITS = attrgetter("shape", "dtype", "requires_grad")


class TensorMeta(NamedTuple):
    key: str
    route: Route
    dtype: torch.dtype
    shape: Shape
    device: torch.device
    stored_device: str  # with a GPU's position among the rank's own in the place of its index
    # This rank's part. It is the whole, unless the tensor is sharded.
    offsets: Shape
    sizes: Shape
    strides: Shape
    is_flat: bool  # the part is a range of the flattened tensor
    same_as: int  # the first item with the same memory, as with tied weights; else its own number
    requires_grad: bool
    is_parameter: bool
    is_frozen: bool
    changes_in_forward: bool
    waits_for_optimizer: bool  # nothing but an optimizer's step should change it
    must_be_finite: bool
    may_be_shared: bool
    sharding: Sharding | None
    distribution: Distribution | None

    @property
    def has_replicas(self) -> bool:
        """Whether it is sharded, and other ranks should have the same part."""
        return bool(self.sharding and len(self.sharding.replicas) > 1 and 0 not in self.sizes)


def signature(leaves: FlatStateDict, parts: list[torch.Tensor]) -> list[Any]:
    """While this stays the same, so does the inventory. `parts` are the local tensors."""
    addresses = list(map(torch.Tensor.data_ptr, parts))
    sharers = []
    if len(last_at := dict(zip(addresses, count()))) < len(parts):
        pairs = ((number, last_at[address]) for number, address in enumerate(addresses))
        sharers = [(a, b, parts[a].stride(), parts[b].stride()) for a, b in pairs if a != b]
    devices = list(map(attrgetter("device"), parts))
    kinds = list(map(type, leaves.tensors))
    return [leaves.routes, list(map(_TRAITS, leaves.tensors)), kinds, devices, sharers]


def collect_metadata(
    leaves: FlatStateDict, parts: list[torch.Tensor], state: TrainingState
) -> list[TensorMeta]:
    roles = state.roles()
    positions = {gpu: f"cuda:{position}" for position, gpu in enumerate(state.gpus)}
    first_with: dict[Any, int] = {}
    items = []
    for number, (key, tensor) in enumerate(leaves.by_key().items()):
        part, route, sharding = parts[number], leaves.routes[number], sharding_of(tensor)
        address = part.device, part.data_ptr()
        # Ranks must see the same aliases in a sharded tensor, also one whose local part is empty.
        view = address, part.dtype, part.shape, part.stride(), part.is_conj(), part.is_neg()
        memory = id(tensor) if sharding or not part.numel() else view
        is_parameter = address in roles.parameters
        is_optimizer_state = route[0] in state.optimizers and route[1] == "state"
        is_model = is_parameter or is_optimizer_state
        changes_in_forward = address in roles.changed_by_forward
        items.append(
            TensorMeta(
                key=key,
                route=route,
                dtype=tensor.dtype,
                shape=tuple(tensor.shape),
                device=part.device,
                stored_device=positions.get(part.device, part.device.type),
                offsets=offsets_of(tensor),
                sizes=tuple(part.shape),
                strides=part.stride(),
                is_flat=isinstance(tensor, FlatShard),
                same_as=first_with.setdefault(memory, number),
                requires_grad=part.requires_grad and part.is_leaf,
                is_parameter=is_parameter,
                is_frozen=is_parameter and not roles.parameters[address],
                changes_in_forward=changes_in_forward,
                waits_for_optimizer=(is_optimizer_state or address in roles.optimized)
                and not changes_in_forward,
                must_be_finite=(is_model or route[0] in state.modules)
                and key not in state.born_non_finite,
                may_be_shared=(is_model or part.nbytes >= _WORTH_SHARING_BYTES)
                and not (sharding or changes_in_forward or route[0] in state.per_rank),
                sharding=sharding,
                distribution=distribution_of(key, tensor) if isinstance(tensor, DTensor) else None,
            )
        )
    return items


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


PIECE_BYTES = 16 << 20
_BLOCK_BYTES = 2 << 20
_SMALLEST_FILE_BYTES = 16 << 20
# A file is the unit that a later save can link to. Lustre's metadata servers want few of them.
_FILES_IN_ALL, _FILES_PER_RANK = 32, 2
_ALIGNMENT = 64


class Incomplete(ResurgeError):
    """The ranks' pieces of a tensor do not add up to it."""


class ChunkSpec(NamedTuple):
    """A part of one item's local tensor."""

    number: int
    corner: Shape
    sizes: Shape
    size: int
    # Where it lies in the whole tensor
    whole_offsets: Shape
    whole_sizes: Shape


class WriteItem(NamedTuple):
    box: ChunkSpec
    file: str
    cut: tuple[slice, ...] | None  # None for the whole tensor
    start: int  # of its elements in the buffer
    frame: tuple[bytes, bytes]  # goes right before and after them


class LocalIndex(NamedTuple):
    """What rank 0 needs from a rank to write the index."""

    tensors: dict[tuple[str, int], Stored]  # by key and holder
    aliases: dict[str, tuple[Stored, tuple[str, int]]]


class SavePlan:
    def __init__(
        self, items: list[TensorMeta], groups: Mapping[str, Group], rank: int, world_size: int
    ) -> None:
        self.items, self.groups = items, groups
        self.gpu = next((item.device for item in items if item.device.type == "cuda"), None)
        self.pieces: list[WriteItem] = []
        self.spans: dict[str, FileExtent] = {}
        self.gaps: list[tuple[int, int]] = []
        self.size = PAGE
        sharers = [i.sharding.replicas if i.sharding else groups.get(i.key, (rank,)) for i in items]
        # The items that other ranks save a part of, with all the ranks that must have them alike
        self.shared = {
            number: sharers[number]
            for number, item in enumerate(items)
            if item.same_as == number
            and (item.has_replicas if item.sharding else item.key in groups)
        }
        self._holders = [
            item.sharding.first_rank if item.sharding else sharers[item.same_as][0]
            for item in items
        ]
        self.share = LocalIndex({}, {})
        entries = []
        for number, (item, holder) in enumerate(zip(items, self._holders, strict=True)):
            entries.append(tuple(_entry(item, holder)))
            stored = Stored(item.route, item.dtype, item.shape, [])
            if item.same_as != number:
                self.share.aliases[item.key] = stored, (items[item.same_as].key, holder)
            elif holder == rank or item.sharding:
                self.share.tensors[item.key, holder] = stored
        self.entries = pickle.dumps(entries, protocol=5)

        boxes = _own_boxes(items, sharers, rank)
        files = max(_FILES_PER_RANK, _FILES_IN_ALL // world_size)
        file_bytes = max(_SMALLEST_FILE_BYTES, sum(box.size for box in boxes) // files)
        for family in _families(boxes, items):
            for file in _runs(family, file_bytes):
                self._add_file(f"__{rank}_{len(self.spans)}.distcp", file)

    def _add_file(self, name: str, boxes: list[ChunkSpec]) -> None:
        span = self.spans[name] = FileExtent(self.size, [])
        for block in _runs(boxes, _BLOCK_BYTES):
            block_start = self.size
            for box in block:
                self._add_piece(box, name, span.start)
            self._pad(-self.size % PAGE)
            span.block_sizes.append(self.size - block_start)

    def _add_piece(self, box: ChunkSpec, file: str, file_start: int) -> None:
        item = self.items[box.number]
        head, tail = frame = tensor_frame(item.dtype, box.whole_sizes)
        self._pad(-(self.size + len(head)) % _ALIGNMENT)
        cut = tuple(slice(at, at + n) for at, n in zip(box.corner, box.sizes, strict=True))
        self.pieces.append(
            WriteItem(
                box, file, None if box.sizes == item.sizes else cut, self.size + len(head), frame
            )
        )
        start, length = self.size - file_start, len(head) + box.size + len(tail)
        chunk = Chunk(box.whole_offsets, box.whole_sizes, file, start, length)
        stored = Stored(item.route, item.dtype, item.shape, [])
        key = item.key, self._holders[box.number]
        self.share.tensors.setdefault(key, stored).chunks.append(chunk)
        self.size += chunk.length

    def _pad(self, size: int) -> None:
        self.gaps.append((self.size, size))
        self.size += size


def own_key(key: str, holder: int) -> str:
    """The key of a tensor that differs from the one which a lower rank has under the same name."""
    return f"{RESERVED_NAME}.rank_{holder}.{key}"


def share_bytes(manifest: Manifest, rank: int) -> int:
    """The size of the buffer from which that rank has written its tensors."""
    own = (blocks for name, blocks in manifest.files.items() if re.match(rf"__{rank}_\d", name))
    return PAGE + sum(block.size for blocks in own for block in blocks)


def merge(shares: Sequence[LocalIndex]) -> dict[str, Stored]:
    """All ranks' tensors, under the keys that they have in the index."""
    whole: dict[tuple[str, int], Stored] = {}
    for share in shares:
        for name, stored in share.tensors.items():
            whole.setdefault(name, stored._replace(chunks=[])).chunks.extend(stored.chunks)
    merged: dict[str, Stored] = {}
    for (key, holder), stored in sorted(whole.items(), key=lambda pair: pair[0][1]):
        volumes = {chunk.offsets: math.prod(chunk.sizes) for chunk in stored.chunks}
        if sum(volumes.values()) != math.prod(stored.shape):
            raise Incomplete(f"only a part of {key} is in state; add it on every rank of its mesh")
        if key in merged:
            stored = stored._replace(route=(RESERVED_NAME, f"rank_{holder}", key))
        merged[own_key(key, holder) if key in merged else key] = stored
    for share in shares:
        for key, (stored, original) in share.aliases.items():
            merged.setdefault(key, stored._replace(chunks=whole[original].chunks))
    return merged


def _own_boxes(items: list[TensorMeta], sharers: list[Group], rank: int) -> list[ChunkSpec]:
    """The ranks that share a tensor each run this, and deal its pieces out alike."""
    boxes = [
        box
        for number, item in enumerate(items)
        if item.same_as == number and not (item.sharding and 0 in item.sizes)
        for box in _boxes(number, item)
    ]
    turns: Counter[Group] = Counter()
    own = []
    for box in sorted(boxes, key=lambda box: (-box.size, items[box.number].key, box.corner)):
        group = sharers[box.number]
        if group[turns[group] % len(group)] == rank:
            own.append(box)
        turns[group] += 1
    return sorted(own)


def _entry(item: TensorMeta, holder: int) -> Entry:
    return Entry(
        item.key,
        item.dtype,
        item.shape,
        item.stored_device,
        holder,
        item.same_as,
        distribution=item.distribution,
        strides=None if item.sharding else item.strides,
        requires_grad=item.requires_grad,
        is_parameter=item.is_parameter and not item.changes_in_forward,
    )


def _boxes(number: int, item: TensorMeta) -> Iterator[ChunkSpec]:
    regions: Iterable[tuple[Shape, Shape]] = [(item.offsets, item.sizes)]
    if item.is_flat:
        regions = boxes_of_range(item.shape, item.offsets[0], item.offsets[0] + item.sizes[0])
    done = 0
    for offsets, region_sizes in regions:
        for corner, sizes in _split(region_sizes, item.dtype.itemsize):
            count = math.prod(sizes)
            local = ((done,), (count,)) if item.is_flat else (corner, sizes)
            whole_offsets = tuple(map(sum, zip(offsets, corner, strict=True)))
            yield ChunkSpec(number, *local, count * item.dtype.itemsize, whole_offsets, sizes)
            done += count


def _split(sizes: Shape, item_bytes: int) -> list[tuple[Shape, Shape]]:
    if math.prod(sizes) * item_bytes <= PIECE_BYTES:
        return [((0,) * len(sizes), sizes)]
    rows = max(1, PIECE_BYTES // (math.prod(sizes[1:]) * item_bytes))
    return [
        ((row, *corner), (min(rows, sizes[0] - row), *rest))
        for row in range(0, sizes[0], rows)
        for corner, rest in _split(sizes[1:], item_bytes)
    ]


def _families(boxes: list[ChunkSpec], items: list[TensorMeta]) -> list[list[ChunkSpec]]:
    """What is likely to change together, or to stay the same together, shares files."""
    families = defaultdict(list)
    for box in boxes:
        item = items[box.number]
        families[item.route[0], item.is_parameter, item.is_frozen].append(box)
    large, rest = [], []
    for family in families.values():
        if sum(box.size for box in family) >= LARGE_BYTES:
            large.append(family)
        else:
            rest += family
    return [*large, rest]


def _runs(boxes: list[ChunkSpec], least_bytes: int) -> Iterator[list[ChunkSpec]]:
    run, size = [], 0
    for box in boxes:
        run.append(box)
        if (size := size + box.size) >= least_bytes:
            yield run
            run, size = [], 0
    if run:
        yield run
