"""What must be alike on all hosts, boiled down to a mark that `resurge doctor` compares."""

import os
import zlib
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import msgspec

from slurm_hooks.core.config import DEFAULT_PATH, Config
from slurm_hooks.slurm.marks import Mark, today

RELEASE = version("resurge")  # as this process started, whatever is installed later
BROKEN = "broken"
_MAY_DIFFER = {
    "slurm": ("backend", "bin_dir", "conf"),
    "node": ("name", "address", "gpus", "ignore"),
    "infiniband": ("ports",),
    "controller": ("ledger",),
}


def config_path() -> Path:
    return Path(os.path.abspath(os.environ.get("RESURGE_CONFIG") or DEFAULT_PATH))  # noqa: PTH100


def own_mark(config: Config | None) -> Mark:
    """`config` is None if the file cannot be read."""
    hooks = 0
    with suppress(OSError):
        for hook in sorted(config_path().with_name("hooks").glob("resurge-*")):
            hooks = zlib.crc32(hook.read_bytes(), hooks)
    return Mark(RELEASE, _digest(config) if config else BROKEN, f"{hooks:08x}", today())


def _digest(config: Config) -> str:
    """Of the values, so comments and spellings do not count."""
    values = msgspec.to_builtins(config, order="deterministic")
    for section, keys in _MAY_DIFFER.items():
        values[section] = {key: value for key, value in values[section].items() if key not in keys}
    return f"{zlib.crc32(msgspec.json.encode(values)):08x}"
