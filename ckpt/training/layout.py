"""Which pieces of the state this rank saves, and where each lies in its buffer and files. Pure."""

import math
import pickle
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ckpt.store.buffer import PAGE, FileExtent
from ckpt.store.files import LARGE_BYTES
from ckpt.store.manifest import Manifest
from ckpt.training.dcp_format import Chunk, Stored, tensor_frame
from ckpt.training.inventory import TensorMeta
from ckpt.training.outline import Entry
from ckpt.training.shards import Group, Shape, boxes_of_range
from ckpt.training.tree import RESERVED_NAME
from slurm_hooks.core.errors import ResurgeError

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
