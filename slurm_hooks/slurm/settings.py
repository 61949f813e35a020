"""How Slurm is set up."""

import os
import re
import socket
import tempfile
from typing import NamedTuple

from slurm_hooks.slurm.client import Slurm, SlurmError
from slurm_hooks.slurm.model import SlurmSettings

Version = tuple[int, int]


class Preemptible(NamedTuple):
    kind: str  # "partition" or "QOS"
    name: str
    mode: str
    grace_time: int


def parse_version(text: str) -> Version | None:
    match = re.search(r"\b([0-9]{2})\.([0-9]{1,2})\b", text)
    return (int(match[1]), int(match[2])) if match else None


def installed_version(slurm: Slurm) -> Version:
    """With a slurm.conf of its own, since even this needs one, and the site's may be broken."""
    with tempfile.NamedTemporaryFile("w") as conf:
        print("ClusterName=none\nSlurmctldHost=localhost", file=conf, flush=True)
        printed = slurm.run("sinfo", "--version", env=os.environ | {"SLURM_CONF": conf.name})
    if not (version := parse_version(printed)):
        raise SlurmError("the output of `sinfo --version` was not understood")
    return version


def nodes_of_this_host(slurm: Slurm) -> list[str]:
    """By NodeHostname in slurm.conf, with no call to slurmctld."""
    host = socket.gethostname()
    for name in dict.fromkeys((host.split(".")[0], host, "localhost")):
        if names := slurm.run("scontrol", "show", "aliases", name).split():
            return names
    return []


def read_preemptibles(slurm: Slurm, settings: SlurmSettings) -> list[Preemptible]:
    if settings["PreemptType"] == "preempt/partition_prio":
        return parse_partitions(slurm.run("scontrol", "--all", "--oneliner", "show", "partition"))
    if settings["PreemptType"] == "preempt/qos":
        fields = "format=Name,PreemptMode,GraceTime,Preempt"
        listed = slurm.run("sacctmgr", "--noheader", "--parsable2", "show", "qos", fields)
        return parse_qos(listed, settings["PreemptMode"])
    return []


def parse_partitions(text: str) -> list[Preemptible]:
    """Those below the highest tier."""
    rows = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in text.splitlines() if "=" in line]
    top = max((int(row["PriorityTier"]) for row in rows), default=0)
    return [
        Preemptible("partition", row["PartitionName"], row["PreemptMode"], int(row["GraceTime"]))
        for row in rows
        if int(row["PriorityTier"]) < top and row["PreemptMode"] != "OFF"
    ]


def parse_qos(text: str, cluster_mode: str) -> list[Preemptible]:
    """Those that another may preempt."""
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
