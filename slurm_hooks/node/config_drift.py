"""Computes this node's fingerprint: what `resurge doctor` expects to be the same on all hosts."""

import functools
import os
import zlib
from contextlib import suppress

import msgspec

from slurm_hooks.core.config import Config, config_path
from slurm_hooks.node.job_channel import is_agent_listening
from slurm_hooks.node.state import run_dir
from slurm_hooks.slurm.client import Slurm, SlurmError
from slurm_hooks.slurm.node_fingerprint import NodeFingerprint, publish_fingerprint

BROKEN_CONFIG = "broken"
_MAY_DIFFER = {
    "slurm": ("backend", "bin_dir", "conf"),
    "node": ("name", "address", "gpus", "ignore", "run_dir"),
    "infiniband": ("ports",),
    "controller": ("ledger",),
}


def local_nodes(config: Config) -> list[str]:
    """Return the Slurm nodes on this host, as far as is known: none, one, or one per slurmd."""
    from slurm_hooks.slurm.settings import nodes_of_this_host  # hooks must start quickly

    if name := config.node.name or os.environ.get("SLURMD_NODENAME"):
        return [name]
    with suppress(SlurmError):
        return nodes_of_this_host(Slurm(config.slurm))
    return []


def local_fingerprint(config: Config | None) -> NodeFingerprint:
    """Return this host's fingerprint. `config` is None if the file cannot be read."""
    hooks = 0
    with suppress(OSError):
        for hook in sorted(config_path().with_name("hooks").glob("resurge-*")):
            hooks = zlib.crc32(hook.read_bytes(), hooks)
    return NodeFingerprint(_release(), _digest(config) if config else BROKEN_CONFIG, f"{hooks:08x}")


def clear_stale_fingerprint(config: Config) -> None:
    """Withdraw a dead agent's fingerprint at the second miss: at the first it may be starting."""
    missed = run_dir(config.node) / "agent-missed"
    if is_agent_listening(config.node):
        missed.unlink(missing_ok=True)
    elif not missed.exists():
        missed.touch()
    elif not missed.read_text():
        with suppress(SlurmError):  # the next check tries again
            publish_fingerprint(Slurm(config.slurm), config.node.slurm_name, None)
            missed.write_text("withdrawn")


@functools.cache
def _release() -> str:
    """Return the version that this process started with, whatever is installed later."""
    from importlib.metadata import version  # hooks must start quickly

    return version("resurge")


def _digest(config: Config) -> str:
    """Hash the config's values, so that comments and spellings do not count."""
    values = msgspec.to_builtins(config, order="deterministic")
    for section, keys in _MAY_DIFFER.items():
        values[section] = {key: value for key, value in values[section].items() if key not in keys}
    return f"{zlib.crc32(msgspec.json.encode(values)):08x}"
