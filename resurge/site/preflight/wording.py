"""How findings name nodes and figures. Pure."""

from collections.abc import Iterable

from slurm_hooks.slurm.hostlist import host_list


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
