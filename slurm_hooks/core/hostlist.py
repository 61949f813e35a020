"""Host lists that people have typed, such as gpu[01-16,20],login.

Slurm's short form for many nodes, such as gpu[01-04,09],login.
"""

import itertools
import re
from collections.abc import Iterable

_RANGE = re.compile(r"([0-9]+)(?:-([0-9]+))?(?::([0-9]+))?")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})")


def expand(hosts: str) -> list[str]:
    """Without a call to scontrol, since the controller does this for every failed job."""
    names: list[str] = []
    for item in ITEM.findall(hosts):
        parts = enumerate(BRACKETS.split(item))
        choices = [numbers(part) if index % 2 else [part] for index, part in parts]
        names += map("".join, itertools.product(*choices))
    return names


def host_list(nodes: Iterable[str]) -> str:
    """The reverse of `expand`."""
    matches = {node: _NUMBERED.fullmatch(node) for node in nodes}
    parts = sorted(node for node, match in matches.items() if not match)
    numbered = sorted((m[1], len(m[2]), int(m[2])) for m in matches.values() if m)
    for (stem, width), group in itertools.groupby(numbered, lambda item: item[:2]):
        listed = ranges(number for _, _, number in group)
        text = ",".join("-".join(n.zfill(width) for n in r.split("-")) for r in listed.split(","))
        parts.append(stem + text if text.isdecimal() else f"{stem}[{text}]")
    return ",".join(parts)


def ranges(ascending: Iterable[int]) -> str:
    """Numbers as Slurm writes them between brackets, such as 0-3,7."""
    runs = itertools.groupby(enumerate(ascending), lambda pair: pair[1] - pair[0])
    ends = ((first[1], len(rest)) for _, (first, *rest) in runs)
    return ",".join(f"{first}-{first + more}" if more else str(first) for first, more in ends)


def numbers(listed: str) -> list[str]:
    """Each number in a list such as 08-11,14. An array's tasks may have a step, as in 0-8:2."""
    found: list[str] = []
    for text in listed.split(","):
        if not (match := _RANGE.fullmatch(text)):
            raise ValueError(f"{text!r} is not a range")
        first, last, step = match.groups()
        span = range(int(first), int(last or first) + 1, int(step or 1))
        found += (str(number).zfill(len(first)) for number in span)
    return found


ITEM = re.compile(r"(?:[^,\[]|\[[^\]]*\])+")
BRACKETS = re.compile(r"\[([^\]]*)\]")
_SPAN = r"[0-9]{1,18}(?:-[0-9]{1,18})?"
_WELL_FORMED = rf"(?:[\w.-]|\[{_SPAN}(?:,{_SPAN})*\])+"


class HostList:
    """It is never expanded, so a prolog pays the same for a list of any size."""

    def __init__(self, text: str) -> None:
        tidy = re.sub(r"[\s,]+", ",", text.lower()).strip(",")
        if not re.fullmatch(f"{_WELL_FORMED}(?:,{_WELL_FORMED})*", tidy):
            raise ValueError(
                f"{text!r} is not a host list; write one as Slurm does, such as gpu[01-16,20],login"
            )
        self._items = [BRACKETS.split(item) for item in ITEM.findall(tidy)]
        for parts in self._items:
            if match := re.fullmatch(r"(\D+)(\d+)-\1(\d+)", parts[0]):
                raise ValueError("write {} as {}[{}-{}]".format(match[0], *match.groups()))
            for first, last in _spans(",".join(parts[1::2])):
                if int(first) > int(last):
                    raise ValueError(f"{first}-{last} runs backwards; write {last}-{first}")

    def __contains__(self, name: str) -> bool:
        return any(_matches(parts, name.lower()) for parts in self._items)


def _matches(parts: list[str], name: str) -> bool:
    """`parts` are text and the insides of brackets, in turns."""
    text, *more = parts
    if not (more and name.startswith(text)):
        return not more and name == text
    rest = name.removeprefix(text)
    return any(
        _is_among(rest[:end], more[0]) and _matches(more[1:], rest[end:])
        for end in range(1, len(rest) + 1)
    )


def _is_among(digits: str, listed: str) -> bool:
    return digits.isdecimal() and any(
        int(first) <= int(digits) <= int(last) and digits == str(int(digits)).zfill(len(first))
        for first, last in _spans(listed)
    )


def _spans(listed: str) -> list[tuple[str, str]]:
    return [(first, last or first) for first, last in re.findall(r"(\d+)-?(\d*)", listed)]
