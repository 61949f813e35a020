"""A tree of state in torch.distributed.checkpoint's format, with nothing lost.

Left to itself, DCP keeps one rank's value for a key and forgets the others', and loads only what
a template already has. So two things are stored beside the tree, under a reserved name:

- each tensor in which a rank differs from rank 0, and
- each rank's outline: its whole tree, pickled, with a key in the place of each tensor.
"""

import io
import pickle
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import xxhash
from torch.distributed.tensor import DTensor

from ckpt.store.manifest import FileSum, sum_file
from ckpt.training.ranks import Ranks
from ckpt.training.state import RESERVED_NAME
from slurm_hooks.core.errors import ResurgeError

warnings.filterwarnings("ignore", message="torch.distributed is disabled.*single process")


def write_tree(folder: Path, tree: dict[str, Any], ranks: Ranks) -> dict[str, FileSum]:
    """Collective. Return the checksums of all the files, which are on disk by then."""
    tensors = dict(_tensors(tree))
    aliases, own_prefix = _aliases(tensors), f"{RESERVED_NAME}.rank_{ranks.rank}"
    if ranks.size > 1:
        digests = {key: _digest(tensor) for key, tensor in tensors.items()}
        reference = ranks.first(lambda: digests)
        tensors = {
            key if digests[key] == reference.get(key, "") else f"{own_prefix}.{key}": tensor
            for key, tensor in tensors.items()
        }
    outline = io.BytesIO()
    pickle.dump(aliases, outline)
    _OutlineWriter(outline, tensors).dump(tree)
    # Rank 0 gives the nested tree, from which stock tools learn its shape.
    items = (tree if ranks.rank == 0 else tensors) | {own_prefix: outline.getvalue()}
    _run(dcp.save, items, folder, ranks)

    def sum_own_files() -> dict[str, FileSum]:
        paths = [*folder.glob(f"__{ranks.rank}_*"), *[folder / ".metadata"] * (ranks.rank == 0)]
        return {path.name: sum_file(path) for path in paths}

    return {name: sums for part in ranks.each(sum_own_files) for name, sums in part.items()}


def read_tree(
    folder: Path, live: dict[str, Any], parameters: Mapping[str, torch.Tensor], ranks: Ranks
) -> dict[str, Any]:
    """Collective. Tensors that fit are loaded into those of the `live` tree, not into copies."""
    own_prefix = f"{RESERVED_NAME}.rank_{ranks.rank}"
    outline = {own_prefix: b""}
    _run(dcp.load, outline, folder, ranks)
    stream = io.BytesIO(outline[own_prefix])
    saved_aliases = pickle.load(stream)
    live_tensors = dict(_tensors(live))
    # Two keys that share memory now, but did not then, would overwrite each other.
    for key, sharers in _aliases(live_tensors).items():
        if sharers != saved_aliases.get(key):
            live_tensors[key] = torch.empty_like(live_tensors[key])
    templates: dict[str, torch.Tensor] = {}

    def template(key: str, shape: torch.Size, dtype: torch.dtype, device: str) -> torch.Tensor:
        plain_key = key.removeprefix(f"{own_prefix}.")
        like = live_tensors.get(plain_key)
        if like is not None and (like.shape, like.dtype) == (shape, dtype):
            return like
        parameter = parameters.get(plain_key.rpartition(".")[0])
        if parameter is not None and parameter.shape == shape and shape:
            return torch.empty_like(parameter, dtype=dtype)  # sharded as its parameter is
        return torch.empty(
            shape, dtype=dtype, device=device if torch.cuda.is_available() else "cpu"
        )

    class OutlineReader(pickle.Unpickler):
        def persistent_load(self, pid: Any) -> torch.Tensor:
            if pid[0] not in templates:
                templates[pid[0]] = template(*pid)
            return templates[pid[0]]

    tree: dict[str, Any] = OutlineReader(stream).load()
    with torch.no_grad():
        _run(dcp.load, templates, folder, ranks)
    return tree


class _OutlineWriter(pickle.Pickler):
    def __init__(self, file: io.BytesIO, tensors: Mapping[str, torch.Tensor]) -> None:
        super().__init__(file, protocol=5)
        self._keys = {id(tensor): key for key, tensor in tensors.items()}

    def persistent_id(self, item: Any) -> tuple[str, torch.Size, torch.dtype, str] | None:
        key = self._keys.get(id(item))
        return None if key is None else (key, item.shape, item.dtype, item.device.type)


def _tensors(item: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors that DCP stores as such, under its keys. It does not look inside tuples."""
    if isinstance(item, torch.Tensor) and not torch.nn.parameter.is_lazy(item):
        yield ".".join(path), item
    elif isinstance(item, Mapping | list):
        for key, value in item.items() if isinstance(item, Mapping) else enumerate(item):
            yield from _tensors(value, (*path, str(key)))


def _aliases(tensors: Mapping[str, torch.Tensor]) -> dict[str, set[str]]:
    """For each tensor that shares its memory with others, the keys of them all."""
    sharing = defaultdict(set)
    for key, tensor in tensors.items():
        local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        if local.layout == torch.strided and local.numel():
            sharing[local.device, local.data_ptr()].add(key)
    return {key: keys for keys in sharing.values() if len(keys) > 1 for key in keys}


def _digest(tensor: torch.Tensor) -> str:
    """Empty for a sharded tensor: its shards differ on purpose, and DCP keeps them all."""
    if isinstance(tensor, DTensor):
        return ""
    raw = tensor.detach().cpu().resolve_conj().contiguous().view(-1).view(torch.uint8).numpy()
    return f"{tensor.dtype}{tensor.shape}{xxhash.xxh3_128_hexdigest(raw.data)}"


def _run(operation: Callable[..., Any], items: dict[str, Any], folder: Path, ranks: Ranks) -> None:
    try:
        operation(items, checkpoint_id=folder, no_dist=not ranks.distributed)
    except dcp.CheckpointException as error:  # not an Exception, so nobody else would catch it
        rank, (cause, _) = min(error.failures.items())
        origin = cause.__context__ or cause  # torch hides a full disk behind an error of its own
        raise ResurgeError(
            f"rank {rank} could not {operation.__name__} {folder}: {origin}"
        ) from None
