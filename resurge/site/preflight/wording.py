"""How findings name nodes and figures. Pure."""

import re
from collections.abc import Iterable
from itertools import groupby

from slurm_hooks.slurm.hostlist import ranges

_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})")


def host_list(nodes: Iterable[str]) -> str:
    """In Slurm's short form, such as gpu[01-04,09]."""
    matches = {node: _NUMBERED.fullmatch(node) for node in nodes}
    parts = sorted(node for node, match in matches.items() if not match)
    numbered = sorted((m[1], len(m[2]), int(m[2])) for m in matches.values() if m)
    for (stem, width), group in groupby(numbered, lambda item: item[:2]):
        listed = ranges(number for _, _, number in group)
        text = ",".join("-".join(n.zfill(width) for n in r.split("-")) for r in listed.split(","))
        parts.append(stem + text if text.isdecimal() else f"{stem}[{text}]")
    return ",".join(parts)


def name_nodes(nodes: Iterable[str]) -> str:
    nodes = list(nodes)
    return f"node{'s' * (len(nodes) > 1)} {host_list(nodes)}"


def amount(number: float, unit: str) -> str:
    """Such as "1.5 GB/s"."""
    for prefix in ("", "k", "M", "G", "T"):
        if number < 999.5:
            return f"{number:.3g} {prefix}{unit}"
        number /= 1000
    return f"{number:.3g} P{unit}"


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds < 300 else f"{seconds / 60:,.0f} min"
