"""Each agent's word on what its node runs, kept in the node's Extra field in Slurm.

Nodes that are alike have the same fingerprint, so one sinfo shows them all in a few rows.
"""

import re
from typing import NamedTuple

from slurm_hooks.slurm.client import Slurm

# JSON, which Slurm demands of the field once extra_constraints is set
_FINGERPRINT = re.compile(r'\{"resurge":"1 (\S+) (\S+) (\S+)"\}')


class NodeFingerprint(NamedTuple):
    release: str
    config: str  # a digest, as is the next
    hooks: str

    def __str__(self) -> str:
        return f'{{"resurge":"1 {self.release} {self.config} {self.hooks}"}}'


def parse_fingerprint(extra: str) -> NodeFingerprint | None:
    match = _FINGERPRINT.fullmatch(extra)
    return NodeFingerprint(*match.groups()) if match else None


def read_extras(slurm: Slurm, *options: str) -> dict[str, str]:
    """By host list."""
    text = slurm.run("sinfo", "--all", "--noheader", "--Format=NodeList:|,Extra:|", *options)
    rows = re.findall(r"(?m)^([^\s|]+) *\|(.*)\|$", text)
    return {nodes: "" if extra == "(null)" else extra for nodes, extra in rows}


def publish_fingerprint(slurm: Slurm, node: str, fingerprint: NodeFingerprint | None) -> None:
    """What a site has put in the field stays, and the node then has no fingerprint."""
    extra = read_extras(slurm, "--Node", f"--nodes={node}").get(node)
    if (
        extra is not None
        and parse_fingerprint(extra) != fingerprint
        and (not extra or parse_fingerprint(extra))
    ):
        slurm.update_node(node, Extra=str(fingerprint or ""))
