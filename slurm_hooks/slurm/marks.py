"""Each agent's word on what its node runs, kept in the node's Extra field in Slurm.

Nodes that are alike have the same mark, so one sinfo shows them all in a few rows.
"""

import re
import time
from typing import NamedTuple

from slurm_hooks.slurm.client import Slurm

# JSON, which Slurm demands of the field once extra_constraints is set
_MARK = re.compile(r'\{"resurge":"1 (\S+) (\S+) (\S+) ([0-9]+)"\}')


class Mark(NamedTuple):
    release: str
    config: str  # a digest, as is the next
    hooks: str
    day: int  # since the epoch, so that a dead agent's word runs out

    def __str__(self) -> str:
        return f'{{"resurge":"1 {self.release} {self.config} {self.hooks} {self.day}"}}'


def today() -> int:
    return int(time.time() // 86400)


def mark_in(extra: str) -> Mark | None:
    match = _MARK.fullmatch(extra)
    return Mark(match[1], match[2], match[3], int(match[4])) if match else None


def read_extras(slurm: Slurm, *options: str) -> dict[str, str]:
    """By host list."""
    text = slurm.run("sinfo", "--all", "--noheader", "--Format=NodeList:|,Extra:|", *options)
    rows = re.findall(r"(?m)^([^\s|]+) *\|(.*)\|$", text)
    return {nodes: "" if extra == "(null)" else extra for nodes, extra in rows}


def post_mark(slurm: Slurm, node: str, mark: Mark) -> None:
    """What a site has put in the field stays, and the node then has no mark."""
    extra = read_extras(slurm, "--Node", f"--nodes={node}").get(node)
    if extra is not None and extra != str(mark) and (not extra or mark_in(extra)):
        slurm.update_node(node, Extra=str(mark))
