"""Stores each agent's fingerprint and health report in its node's Extra field in Slurm.

`resurge doctor` reads the first, and `resurge nodes` the second. Slurm sends the field along with
every list of nodes, so it is short, and the same on all healthy nodes of one kind.
"""

import re
from typing import Literal, NamedTuple

import msgspec

from slurm_hooks.core.findings import Finding
from slurm_hooks.slurm.client import Slurm

# JSON, which Slurm demands of the field once extra_constraints is set
_EXTRA = re.compile(r'\{"resurge":"1 (\S+) (\S+) ([^\s"]+)"(?:,"health":(.*))?\}')
_NAME_OR_EXTRA = re.compile(r"\n(?:NodeName=(\S+)|   Extra=(.*))")


class NodeFingerprint(NamedTuple):
    """The version, config and hook scripts that a node runs."""

    release: str
    config: str  # a digest, as is the next
    hooks: str


class Observation(msgspec.Struct, frozen=True):
    """One thing that a node would have done if it had not been observing, and how often."""

    reason: str  # of the last time
    count: int
    last: int  # the start of that hour, so that nodes that fail together stay alike

    @property
    def is_drain(self) -> bool:
        """Whether it would have drained the node."""
        return self.reason.startswith("would drain")


class HealthReport(msgspec.Struct, frozen=True, array_like=True):
    """What a node's agent knows of it. Its verdict is that of its first finding."""

    version: Literal[1] = 1
    findings: tuple[Finding, ...] = ()  # those that are not healthy, the worst first
    observed: tuple[Observation, ...] = ()
    inventory: tuple[str, ...] = ()  # the fields of an `Inventory`


_decode_health = msgspec.json.Decoder(HealthReport).decode


def format_extra(fingerprint: NodeFingerprint, health: HealthReport | None) -> str:
    """Return the text of the Extra field."""
    fields: dict[str, object] = {"resurge": " ".join(("1", *fingerprint))}
    return msgspec.json.encode(fields | ({"health": health} if health else {})).decode()


def parse_fingerprint(extra: str) -> NodeFingerprint | None:
    """Return the fingerprint in an Extra field, or None if it holds something else."""
    match = _EXTRA.fullmatch(extra)
    return NodeFingerprint(*match.group(1, 2, 3)) if match else None


def parse_health(extra: str) -> HealthReport | None:
    """Return the report in an Extra field. Raise ValueError if it is corrupt or of a later form."""
    match = _EXTRA.fullmatch(extra)
    try:
        return _decode_health(match[4]) if match and match[4] else None
    except msgspec.DecodeError as error:
        raise ValueError(error) from None


def read_extras(slurm: Slurm) -> dict[str, str]:
    """Return the Extra field of each node."""
    # Not sinfo, whose time grows with the nodes times the fields that differ
    text = slurm.run("scontrol", "--all", "show", "nodes")
    extras, node = {}, ""
    for name, extra in _NAME_OR_EXTRA.findall(f"\n{text}"):
        extras[node := name or node] = extra.rstrip()
    return extras


def _read_extra(slurm: Slurm, node: str) -> str | None:
    """Return one node's Extra field. Even for one, scontrol would have slurmctld send all nodes."""
    options = "--all", "--noheader", "--Node", f"--nodes={node}", "--Format=Extra:|"
    match = re.match(r"(.*)\|\n", slurm.run("sinfo", *options))
    return match[1].removeprefix("(null)") if match else None


def publish(
    slurm: Slurm, node: str, fingerprint: NodeFingerprint | None, health: HealthReport | None = None
) -> None:
    """Set or clear a node's Extra field, unless the site uses it for something else."""
    extra = _read_extra(slurm, node)
    if extra is None or (extra and not parse_fingerprint(extra)):
        return
    new = format_extra(fingerprint, health) if fingerprint else ""
    # An agent that has just started keeps its last report until it has a new one.
    if new != extra and (health or parse_fingerprint(extra) != fingerprint):
        slurm.update_node(node, Extra=new)
