"""Slurm's short form for many nodes, such as gpu[01-04,09],login."""

import itertools
import re

_ITEM = re.compile(r"(?:[^,\[]|\[[^\]]*\])+")
_BRACKETS = re.compile(r"\[([^\]]*)\]")


def expand(host_list: str) -> list[str]:
    """Without a call to scontrol, since the controller does this for every failed job."""
    names: list[str] = []
    for item in _ITEM.findall(host_list):
        parts = enumerate(_BRACKETS.split(item))
        choices = [_numbers(part) if index % 2 else [part] for index, part in parts]
        names += map("".join, itertools.product(*choices))
    return names


def _numbers(ranges: str) -> list[str]:
    bounds = (text.partition("-") for text in ranges.split(","))
    return [
        str(number).zfill(len(first))
        for first, _, last in bounds
        for number in range(int(first), int(last or first) + 1)
    ]
