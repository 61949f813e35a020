"""Reads how Slurm is set up: its version, this host's nodes, and preemption."""

import os
import re
import socket
import tempfile
from typing import NamedTuple

from slurm_hooks.slurm.client import Slurm, SlurmError
from slurm_hooks.slurm.model import SlurmSettings

Version = tuple[int, int]


class Preemptible(NamedTuple):
    """A partition or QOS whose jobs can be preempted."""

    kind: str  # "partition" or "QOS"
    name: str
    mode: str
    grace_time: int


def parse_version(text: str) -> Version | None:
    """Return the release in a text, such as (24, 11)."""
    match = re.search(r"\b([0-9]{2})\.([0-9]{1,2})\b", text)
    return (int(match[1]), int(match[2])) if match else None


def installed_version(slurm: Slurm) -> Version:
    """Return Slurm's release. It uses its own slurm.conf, since the site's may be broken."""
    with tempfile.NamedTemporaryFile("w") as conf:
        print("ClusterName=none\nSlurmctldHost=localhost", file=conf, flush=True)
        printed = slurm.run("sinfo", "--version", env=os.environ | {"SLURM_CONF": conf.name})
    if not (version := parse_version(printed)):
        raise SlurmError("the output of `sinfo --version` was not understood")
    return version


def nodes_of_this_host(slurm: Slurm) -> list[str]:
    """Return the nodes whose NodeHostname is this host, by slurm.conf or else by slurmctld."""
    host = socket.gethostname()
    short = host.partition(".")[0]
    for name in dict.fromkeys((short, host, "localhost")):
        if names := slurm.run("scontrol", "show", "aliases", name).split():
            return names
    # Only slurmctld knows a dynamic node, or a NodeHostname that was set at run time.
    text = slurm.run("sinfo", "--all", "--Node", "--noheader", "--format=%N %n")
    hosts = dict(re.findall(r"(?m)^(\S+) (\S+)", text))
    names = [name for name, its in hosts.items() if host == its or short == its.partition(".")[0]]
    return names or ([short] if short in hosts else [])


def read_partitions(slurm: Slurm) -> list[dict[str, str]]:
    """Return each partition's settings, by the names that scontrol prints."""
    lines = slurm.run("scontrol", "--all", "--oneliner", "show", "partition").splitlines()
    return [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines if "=" in line]


def partitions_by_tier(slurm: Slurm) -> list[str]:
    """Return the partitions that are up, first those whose jobs are least able to preempt."""
    up = (partition for partition in read_partitions(slurm) if partition["State"] == "UP")
    return [name for _, name in sorted((int(p["PriorityTier"]), p["PartitionName"]) for p in up)]


def read_preemptibles(slurm: Slurm, settings: SlurmSettings) -> list[Preemptible]:
    """Return the partitions or QOSes that can be preempted, as PreemptType decides."""
    if settings["PreemptType"] == "preempt/partition_prio":
        return preemptible_partitions(read_partitions(slurm))
    if settings["PreemptType"] == "preempt/qos":
        fields = "format=Name,PreemptMode,GraceTime,Preempt"
        listed = slurm.run("sacctmgr", "--noheader", "--parsable2", "show", "qos", fields)
        return parse_qos(listed, settings["PreemptMode"])
    return []


def preemptible_partitions(rows: list[dict[str, str]]) -> list[Preemptible]:
    """Return the preemptible partitions: those below the highest PriorityTier."""
    top = max((int(row["PriorityTier"]) for row in rows), default=0)
    return [
        Preemptible("partition", row["PartitionName"], row["PreemptMode"], int(row["GraceTime"]))
        for row in rows
        if int(row["PriorityTier"]) < top and row["PreemptMode"] != "OFF"
    ]


def parse_qos(text: str, cluster_mode: str) -> list[Preemptible]:
    """Return the QOSes that another may preempt."""
    rows = [line.split("|") for line in text.splitlines()]
    victims = {name for row in rows for name in row[3].split(",")}
    return [
        Preemptible("QOS", name, mode.replace("cluster", cluster_mode).upper(), _seconds(grace))
        for name, mode, grace, _ in rows
        if name in victims
    ]


def _seconds(time: str) -> int:
    parts = reversed(re.findall(r"\d+", time))
    return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))
