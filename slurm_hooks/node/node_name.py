"""Gives the agent and `resurge check` the node's name in Slurm, which need not be its host's."""

import os

from slurm_hooks.core.config import Config, load_config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.slurm.client import Slurm, SlurmError
from slurm_hooks.slurm.settings import nodes_of_this_host


def with_node_name(config: Config, slurm: Slurm, command: str) -> Config:
    """Set SLURMD_NODENAME, as Slurm does for hooks, and return the config of that node.

    Raise a SlurmError if Slurm cannot tell the name yet.
    """
    if config.node.name or os.environ.get("SLURMD_NODENAME"):
        return config
    if not (names := nodes_of_this_host(slurm)):
        raise SlurmError("no node has this host as its NodeHostname; set node.name in the config")
    if len(names) > 1 and config.node.slurm_name not in names:
        raise ResurgeError(
            f"this host is {len(names)} nodes; run this for each, "
            f"as in `SLURMD_NODENAME={names[0]} resurge {command}`"
        )
    if len(names) == 1:
        os.environ["SLURMD_NODENAME"] = names[0]
    return load_config()
