"""Finds Resurge's daemons on this host, and builds the shell commands that start and stop them."""

import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from requeue.ledger.ledger import ledger_path
from resurge.site.target import resurge_command
from slurm_hooks.core.config import Config, NodeConfig
from slurm_hooks.node.job_channel import fifo_path


def node_config(config: Config, name: str) -> NodeConfig:
    """Return the config's `node` section as the named node sees it."""
    return msgspec.structs.replace(config.node, name=name)


def agent_pids(config: Config, nodes: Sequence[str]) -> list[int]:
    """Return the pids of the agents that run on this host for these nodes."""
    return _pids("agent", [fifo_path(node_config(config, name)) for name in nodes])


def controller_pids(config: Config) -> list[int]:
    """Return the pids of the controllers on this host that use this config's ledger."""
    return _pids("controller", [ledger_path(config.controller)])


def start_command(daemon: str, nodes: Sequence[str] = ()) -> str:
    """Return the command that starts a daemon. Name `nodes` on a host with several slurmds."""
    if nodes:  # which one systemd unit cannot serve
        agent = resurge_command(daemon)
        return f"for n in {shlex.join(nodes)}; do SLURMD_NODENAME=$n {agent} & done"
    if Path("/run/systemd/system").is_dir():
        return f"systemctl daemon-reload && systemctl enable --now resurge-{daemon}"
    return f"{resurge_command(daemon)} &"


def stop_command(daemon: str, pids: Sequence[int]) -> str:
    """Return the command that stops a daemon, through systemd if that has started it."""
    with suppress(OSError):
        if f"resurge-{daemon}.service" in Path(f"/proc/{pids[0]}/cgroup").read_text():
            return f"systemctl disable --now resurge-{daemon}"
    return f"kill {' '.join(map(str, pids))}"


def _pids(daemon: str, files: Sequence[Path]) -> list[int]:
    """Find a daemon by the files that it holds open, since another config's has the same name."""
    wanted, pids = set(map(os.path.realpath, files)), []
    for process in psutil.process_iter(["cmdline"]):
        if daemon in (process.info["cmdline"] or ()):
            with suppress(OSError):
                held = map(os.path.realpath, Path(f"/proc/{process.pid}/fd").iterdir())
                if wanted.intersection(held):
                    pids.append(process.pid)
    return pids
