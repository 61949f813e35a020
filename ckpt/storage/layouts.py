"""Finds the checkpoints that frameworks and scripts write, and tells complete from torn ones.

Few of them write a marker last. So a checkpoint is also compared with the one before it, and with
the number of ranks.
"""

import os
import re
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ckpt.storage import directory
from ckpt.storage.directory import CorruptCheckpoint, exists, is_dir, is_file
from ckpt.storage.file_formats import STATE_SUFFIXES, Header, check_file, is_torch_file
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.files import atomic_write

QUARANTINE = ".quarantine"
MAX_DEPTH, MAX_ENTRIES = 4, 50_000

_NUMBERED = re.compile(
    r"(?P<stem>(?:.*[-_])?(?P<unit>step|iter|iteration|epoch|ckpt|checkpoint)[-_=]?)(?P<n>\d{1,18})"
)
_ACCELERATES_PATH = re.compile(r"/checkpoints/checkpoint_\d+$")
_STEP_KEYS = ("global_step", "global_steps", "step", "steps", "iter_num", "iteration", "iter")
_MEGATRON_TRACKER = "latest_checkpointed_iteration.txt"


class Layout(NamedTuple):
    """Describes one framework's checkpoints. Patterns match whole names within the checkpoint."""

    name: str
    path: str = ".*"  # a pattern for the directory, with its parent
    signature: str = ""  # one for a file by which it is recognised
    marker: str = ""  # a file that is written last, or near it
    shard: str = ""  # a pattern for the file that each rank writes
    recurring: str = ""  # one for files that it must have if the checkpoint before it has them


TRAINER = Layout(
    "transformers",
    path=r".*/checkpoint-\d+",
    signature=r"trainer_state\.json|training_args\.bin",
    marker="trainer_state.json",
    shard=r"rng_state_\d+\.pth",
    recurring=r"(optimizer|scheduler)\.pt|rng_state\.pth|(adapter_)?model\.safetensors",
)
ACCELERATE = Layout(
    "accelerate",
    signature=r"random_states_\d+\.pkl|(optimizer|scheduler)\.bin",
    marker="random_states_0.pkl",
    shard=r"random_states_\d+\.pkl",
    recurring=r"custom_checkpoint_\d+\.pkl|(optimizer|scheduler)\.bin|model\.safetensors",
)
DEEPSPEED = Layout(
    "deepspeed",
    signature=r"[^/]*_(model|optim)_states\.pt",
    shard=r"(bf16_)?zero_pp_rank_\d+_mp_rank_\d+_optim_states\.pt",
    recurring=r"(mp_rank|layer)_.*_states\.pt",
)
MEGATRON = Layout("megatron", path=r".*/iter_\d{7}", marker="metadata.json")
LIGHTNING = Layout("lightning")
DCP = Layout("dcp", signature=r"[^/]*\.distcp|\.metadata")
PLAIN = Layout("torch.save", recurring=r".*\.(pth?|bin|pkl|safetensors)|trainer_state\.json")
_DIRECTORY_LAYOUTS = (  # the first that matches counts
    MEGATRON._replace(signature=r"mp_rank_\d+.*", marker="", recurring=r"mp_rank_.*"),
    MEGATRON._replace(signature=r"[^/]*\.distcp|\.metadata|common\.pt|metadata\.json"),
    TRAINER,
    ACCELERATE,
    LIGHTNING._replace(path=r".*\.ckpt", signature=r"[^/]*\.distcp", marker="meta.pt"),
    LIGHTNING._replace(path=r".*\.ckpt", signature="checkpoint", marker="latest"),  # DeepSpeed's
    DEEPSPEED,
    DCP,
)


class ExternalCheckpoint(NamedTuple):
    """Describes a checkpoint that Resurge has not written."""

    path: Path
    layout: str
    step: int | None  # None if neither its name nor its content tells
    time: float  # of its last change
    size: int
    problem: str = ""  # why it is torn
    has_optimizer: bool = False  # so that a trainer can resume from it


class _Directory(NamedTuple):
    """A directory that is a checkpoint, or a part of one."""

    path: Path
    layout: Layout


def find_checkpoints(
    root: Path, ranks: int = 0, *, only_newest: bool = False
) -> list[ExternalCheckpoint]:
    """Return the checkpoints in `root`, newest first. `ranks` is the job's world size, if known.

    With `only_newest`, a numbered series is read only as far as its newest complete checkpoint.
    """
    files, directories = _search(root)
    series: dict[object, list[_Directory]] = defaultdict(list)
    for entry in sorted(directories, key=lambda entry: -(_number(entry.path.name) or 0)):
        series[_series_of(entry.path)].append(entry)
    found = []
    for path in files:
        with suppress(FileNotFoundError):  # a live run has rotated it away
            found.append(_inspect_file(path))
    for entries in series.values():
        for index, entry in enumerate(entries):
            with suppress(FileNotFoundError):
                found.append(_inspect_directory(entry, entries[index + 1 :], ranks))
                if only_newest and not found[-1].problem:
                    break
    if all(checkpoint.step is not None or checkpoint.problem for checkpoint in found):
        return sorted(found, key=lambda c: (c.step is None, c.step, c.time), reverse=True)
    if len(series) == 1 and not files:  # its numbers outlast a copy, unlike its times
        return found
    return sorted(found, key=lambda checkpoint: checkpoint.time, reverse=True)


def callback_directory(root: Path, stage: int = 1) -> Path:
    """Return where the callback that --checkpoints adds saves, for a script's n-th training."""
    # The underscore keeps it out of what the Trainer pushes to the Hub.
    return root / "_resurge" if stage == 1 else root / "_resurge" / f"stage-{stage}"


def files_of(path: Path) -> list[Path]:
    """Return all the files of a checkpoint, which may itself be one."""
    if not is_dir(path):
        return [path]
    # Not rglob, which treats an unreadable directory as an empty one.
    children = (child for child in path.iterdir() if exists(child) and child.name != QUARANTINE)
    return [file for child in children for file in files_of(child)]


def quarantine(root: Path, path: Path) -> Path:
    """Move a path to where no framework resumes from it or rotates it, and return its new place."""
    # Accelerate takes every entry of its `checkpoints` for a numbered one, and fails on any other.
    is_accelerates = path.parent == root and _ACCELERATES_PATH.search(str(path))
    base = root.parent if is_accelerates else root
    target = base / QUARANTINE / path.relative_to(base)
    target.parent.mkdir(parents=True, exist_ok=True)
    if os.path.lexists(target):
        target = target.with_name(f"{path.name}.{time.time_ns()}")
    return path.rename(target)


def update_latest(root: Path, parent: Path, newest: ExternalCheckpoint | None) -> Path | None:
    """Point the `latest` file in `parent` at `newest`, and return it if that has changed it.

    Without a checkpoint to point at, the file is quarantined, so that the script starts afresh.
    """
    layout, tracker = newest.layout if newest else "", parent / "latest"
    text = newest.path.name if newest else ""
    if layout == MEGATRON.name or exists(parent / _MEGATRON_TRACKER):
        tracker, text = parent / _MEGATRON_TRACKER, str(newest.step) if newest else ""
    is_link = tracker.is_symlink()
    if is_link:
        old = tracker.readlink().name
    elif is_file(tracker):
        old = tracker.read_text(errors="replace").strip()
    elif layout in (MEGATRON.name, DEEPSPEED.name) and not exists(tracker):
        old = ""
    else:
        return None
    is_understood = is_link or not old or layout in (MEGATRON.name, DEEPSPEED.name)
    name = Path(old).name
    if (newest and name == text) or not (is_understood or _number(name) is not None):
        return None
    if not newest:
        quarantine(root, tracker)
    elif is_link:
        (draft := parent / f".latest.{time.time_ns()}").symlink_to(text)
        draft.replace(tracker)
    else:
        # Keep the form of a script's own file, which may hold a whole path.
        atomic_write(tracker, os.fsencode(Path(old).parent / text), mode=None, fsync=True)
    return tracker


def _search(root: Path) -> tuple[list[Path], list[_Directory]]:
    """Return the files and the directories that are checkpoints."""
    if is_file(root):
        return [root], []
    files, found, numbered = list[Path](), list[_Directory](), list[Path]()
    pending, count = [root] if is_dir(root) else [], 0
    while pending:
        path = pending.pop()
        try:
            entries = list(os.scandir(path))
        except (FileNotFoundError, PermissionError):  # rotated away, or such as lost+found
            if path == root:
                raise
            continue
        if (count := count + len(entries)) > MAX_ENTRIES:
            raise ResurgeError(
                f"{root} has over {MAX_ENTRIES} entries; name the directory of the checkpoints"
            )
        names = [entry.name for entry in entries]
        if _is_ours(path, names):
            continue
        if layout := _recognise(path, names):
            found.append(_Directory(path, layout))
        elif _NUMBERED.fullmatch(path.name) and all(_number(name) is None for name in names):
            numbered.append(path)
        else:
            is_deepest = len(path.relative_to(root).parts) >= MAX_DEPTH
            for entry in (entry for entry in entries if not entry.name.startswith(".")):
                with suppress(FileNotFoundError):
                    if entry.is_dir(follow_symlinks=False) and not is_deepest:
                        pending.append(Path(entry))
                    elif entry.is_file(follow_symlinks=False) and is_torch_file(Path(entry)):
                        files.append(Path(entry))
    # A numbered directory may hold only results or images, unless it continues a series.
    known = {_series_of(entry.path) for entry in found}
    known |= {_series_of(path) for path in numbered if _holds_state(path)}
    found += [_Directory(path, PLAIN) for path in numbered if _series_of(path) in known]
    return files, found


def _is_ours(path: Path, names: Sequence[str]) -> bool:
    if directory.UNFINISHED in names or directory.skeleton_name(0) in names:
        return True
    is_step = directory.step_of(path.name.partition(".")[0]) is not None
    return is_step and directory.MANIFEST in names


def _recognise(path: Path, names: Sequence[str]) -> Layout | None:
    for layout in _DIRECTORY_LAYOUTS:
        if re.fullmatch(layout.path, str(path)) and _matching(layout.signature, names):
            return layout
    # The first file of Accelerate's, where `save_pretrained` would have begun with a config
    is_numbered = _ACCELERATES_PATH.search(str(path))
    return ACCELERATE if is_numbered and list(names) == ["model.safetensors"] else None


def _holds_state(path: Path) -> bool:
    with suppress(FileNotFoundError):
        files = files_of(path)
        is_begun = not files and path.name.startswith(("checkpoint", "global_step", "iter_"))
        return is_begun or any(file.name.endswith(STATE_SUFFIXES) for file in files)
    return False


def _inspect_file(path: Path) -> ExternalCheckpoint:
    status, header, problem = path.stat(), dict[str, int | None](), ""
    try:
        header.update(check_file(path))
    except CorruptCheckpoint as error:
        problem = str(error)
    is_lightning = "pytorch-lightning_version" in header or (problem and path.suffix == ".ckpt")
    step = _step_in(header, default=_step_in_name(path.name.partition(".")[0]))
    layout, has_optimizer = LIGHTNING if is_lightning else PLAIN, "optimizer_states" in header
    return ExternalCheckpoint(
        path, layout.name, step, status.st_mtime, status.st_size, problem, has_optimizer
    )


def _inspect_directory(
    entry: _Directory, earlier: Sequence[_Directory], ranks: int
) -> ExternalCheckpoint:
    path, layout = entry
    files, header, problem = files_of(path), dict[str, int | None](), ""
    names = _names_in(path, files)
    try:
        header.update(_check_alone(entry, files))
        before = next(filter(None, map(_names_if_intact, earlier)), set())
        _check_against(entry, names, before, _count_shards(layout, header, before, ranks))
    except CorruptCheckpoint as error:
        problem = str(error)
    if layout is PLAIN and problem and earlier:  # too little is written to recognise it
        layout = earlier[0].layout
    statuses = [file.stat() for file in files] or [path.stat()]
    counts_saves = layout.name == ACCELERATE.name and path.name.startswith("checkpoint_")
    step = None if counts_saves else _step_in_name(path.name)
    return ExternalCheckpoint(
        path,
        layout.name,
        _step_in(header, default=step) if step is None or layout is DEEPSPEED else step,
        max(status.st_mtime for status in statuses),
        sum(status.st_size for status in statuses) if files else 0,
        problem,
        bool(_matching(r".*optim.*|meta\.pt", names)),
    )


def _check_alone(entry: _Directory, files: Sequence[Path]) -> Header:
    """Raise CorruptCheckpoint for a missing marker or a torn file. Return the main header."""
    path, layout = entry
    if layout.marker:
        if not exists(path / layout.marker):
            raise CorruptCheckpoint(f"{layout.marker} is missing")
        check_file(path / layout.marker)
    headers = {file.name: check_file(file) for file in files if file.name.endswith(STATE_SUFFIXES)}
    main = _matching(r"meta\.pt|.*model_states\.pt", sorted(headers))
    if not headers or (layout is DEEPSPEED and not main):
        raise CorruptCheckpoint("it holds no weights")
    return headers[main[0]] if main else {}


def _names_if_intact(entry: _Directory) -> set[str]:
    with suppress(CorruptCheckpoint, FileNotFoundError):
        _check_alone(entry, files := files_of(entry.path))
        return _names_in(entry.path, files)
    return set()


def _count_shards(layout: Layout, header: Header, before: set[str], ranks: int) -> int:
    """Return how many ranks must have written a file, or 0 if that is unknown."""
    if "dp_world_size" in header:  # DeepSpeed's, which has `param_shapes` if there are shards
        count = (header["dp_world_size"] or 1) * (header.get("mp_world_size") or 1)
        return count if "param_shapes" in header else 0
    # The lesser, since the job may have grown or shrunk.
    return min(filter(None, (ranks, len(_matching(layout.shard, before)))), default=0)


def _check_against(entry: _Directory, names: set[str], before: set[str], shards: int) -> None:
    """Raise CorruptCheckpoint if a file is missing that others like it have."""
    path, layout = entry
    found = len(_matching(layout.shard, names))
    if found < shards and (found or layout is DEEPSPEED):
        raise CorruptCheckpoint(f"only {found} of {shards} ranks have written their files")
    # A save that was cut short has no file that a complete one lacks, unlike a final export.
    if names <= before and (missing := _matching(layout.recurring, sorted(before - names))):
        raise CorruptCheckpoint(f"{missing[0]} is missing")
    is_legacy_megatron = layout.name == MEGATRON.name and not layout.marker
    if is_legacy_megatron and not (before or exists(path.parent / _MEGATRON_TRACKER)):
        raise CorruptCheckpoint(f"{_MEGATRON_TRACKER} is missing")


def _names_in(path: Path, files: Sequence[Path]) -> set[str]:
    """Return the names to compare: without temporary files, and with N for the step's number."""
    names = (str(file.relative_to(path)) for file in files if ".tmp" not in file.name)
    number = _number(path.name)
    return {re.sub(rf"(step|iter|epoch)([-_]?)0*{number}(?!\d)", r"\1\2N", name) for name in names}


def _matching(pattern: str, names: Sequence[str] | set[str]) -> list[str]:
    return [name for name in names if re.fullmatch(pattern, name)]


def _series_of(path: Path) -> tuple[Path, str]:
    match = _NUMBERED.fullmatch(path.name)
    return path.parent, match["stem"] if match else path.name


def _number(name: str) -> int | None:
    match = _NUMBERED.fullmatch(name)
    return int(match["n"]) if match else None


def _step_in_name(name: str) -> int | None:
    match = _NUMBERED.fullmatch(name)
    return int(match["n"]) if match and match["unit"] != "epoch" else None


def _step_in(header: Header, default: int | None) -> int | None:
    return next((header[key] for key in _STEP_KEYS if header.get(key) is not None), default)
