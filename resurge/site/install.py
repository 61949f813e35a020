"""`resurge install`: first the changes, as a list to show, and then their making."""

import difflib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from resurge.site import files
from resurge.site.slurm_conf import FRAGMENT, chained, fragment_text
from resurge.site.target import Target, locate
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.formats import decode_versioned

_VERSION = 1


class Receipt(msgspec.Struct):
    """What has been installed, so that just that is removed again."""

    python: str
    units: str
    files: list[str]
    folders: list[str]  # that were not there before
    version: int = _VERSION


class Change(NamedTuple):
    path: Path  # on this host
    old: str | None
    new: str | None
    mode: int = 0o644

    @property
    def action(self) -> Literal["create", "replace", "remove"]:
        return "remove" if self.new is None else "create" if self.old is None else "replace"

    @property
    def diff(self) -> str:
        old, new = ((text or "").splitlines() for text in (self.old, self.new))
        return "\n".join(list(difflib.unified_diff(old, new, n=1, lineterm=""))[2:])


def receipt_path(config: Path) -> Path:
    return config.with_name("installed.json")


def read_receipt(root: Path, config: Path) -> Receipt | None:
    path = locate(root, receipt_path(config))
    try:
        return decode_versioned(path.read_bytes(), Receipt, _VERSION, path)
    except FileNotFoundError:
        return None
    except ValueError:
        raise ResurgeError(f"{path} is damaged; delete it, and run `resurge install`") from None


def plan_install(target: Target) -> list[Change]:
    """In a safe order: the receipt, and last the fragment, once the hooks that it names exist."""
    root, wanted = target.root, _wanted_files(target)
    before = read_receipt(root, target.config) or Receipt("", "", [], [])
    changes = [_change(locate(root, path), *wanted[path]) for path in wanted]
    for change in changes:
        is_listed = str("/" / change.path.relative_to(root)) in before.files
        if not (change.old is None or is_listed or files.SIGNATURE in change.old):
            raise ResurgeError(f"{change.path} is not from `resurge install`; move it away first")

    made = {*before.files, *map(str, wanted)}
    above = {folder for path in wanted for folder in path.parents}
    folders = {*before.folders, *(str(f) for f in above if not locate(root, f).exists())}
    receipt = Receipt(str(target.python), str(target.units), sorted(made), sorted(folders))
    text = msgspec.json.format(msgspec.json.encode(receipt)).decode() + "\n"
    changes.insert(0, _change(locate(root, receipt_path(target.config)), text, 0o644))
    return [change for change in changes if not _is_made(change)]


def make_changes(changes: Sequence[Change]) -> None:
    """A hook that is running goes on with its old text, and none is ever seen half written."""
    require_writable(change.path for change in changes)
    for change in changes:
        for folder in reversed(change.path.parents):
            if not folder.exists():
                folder.mkdir()
                folder.chmod(0o755)  # whatever root's umask
        draft = change.path.with_name(f".{change.path.name}.{os.getpid()}")
        try:
            draft.write_text(change.new or "", "utf-8", "surrogateescape")
            draft.chmod(change.mode)
            draft.replace(change.path)
        finally:
            draft.unlink(missing_ok=True)


def require_writable(paths: Iterable[Path]) -> None:
    for path in paths:
        folder = next(folder for folder in path.parents if folder.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise ResurgeError(
                f"cannot write in {folder}, so nothing was changed; "
                "run this as root, or choose other places with --root, --config and --units"
            )


def _wanted_files(target: Target) -> dict[Path, tuple[str, int]]:
    """With their texts and modes. A config that exists is the admin's."""
    config, site, version = target.config, target.site, target.version
    wanted = {}
    if not os.path.lexists(locate(target.root, config)):
        wanted[config] = files.config_text(target.new_values), 0o644
    for key in files.HOOKS:
        own = chained(key, site, version, target.slurm_conf)
        text = files.hook_text(key, target.python, config, own)
        wanted[files.hook_path(key, config)] = text, 0o755
    for name in files.UNITS:
        wanted[target.units / name] = files.unit_text(name, target.python, config), 0o644
    if not target.is_served:
        wanted[target.slurm_conf.with_name(FRAGMENT)] = fragment_text(site, version, config), 0o644
    return wanted


def _change(path: Path, text: str, mode: int) -> Change:
    old = path.read_text("utf-8", "surrogateescape") if path.exists() else None
    return Change(path, old, text, mode)


def _is_made(change: Change) -> bool:
    return change.old == change.new and change.path.stat().st_mode & change.mode == change.mode
