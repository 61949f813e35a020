"""Slurm's host lists, such as gpu[01-16,20],login, and the ranges between their brackets."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator

_ITEM = re.compile(r"(?:[^,\[]|\[[^\]]*\])+")
_BRACKETS = re.compile(r"\[([^\]]*)\]")
_RANGE = re.compile(r"([0-9]+)(?:-([0-9]+))?(?::([0-9]+))?")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})")
_MAX_NAMES = 100_000
_TYPED_RANGE = r"[0-9]{1,18}(?:-[0-9]{1,18})?"
_TYPED_ITEM = rf"(?:[\w.-]|\[{_TYPED_RANGE}(?:,{_TYPED_RANGE})*\])+"


def expand(hosts: str) -> list[str]:
    """Return each name in a host list. The controller does this too often to call scontrol."""
    names: list[str] = []
    for parts in _split(hosts):
        choices = [expand_ranges(part) if index % 2 else [part] for index, part in enumerate(parts)]
        names += map("".join, itertools.product(*choices))
    return names


def format_host_list(nodes: Iterable[str]) -> str:
    """Return the host list of these names: the reverse of `expand`."""
    matches = {node: _NUMBERED.fullmatch(node) for node in nodes}
    parts = sorted(node for node, match in matches.items() if not match)
    numbered = sorted((m[1], len(m[2]), int(m[2])) for m in matches.values() if m)
    for (stem, width), group in itertools.groupby(numbered, lambda item: item[:2]):
        text = format_ranges((number for _, _, number in group), width)
        parts.append(stem + text if text.isdecimal() else f"{stem}[{text}]")
    return ",".join(parts)


def expand_ranges(listed: str) -> list[str]:
    """Return each number in a list such as 08-11,14, with its leading zeros."""
    return [str(number).zfill(width) for span, width in _parse_ranges(listed) for number in span]


def format_ranges(ascending: Iterable[int], width: int = 0) -> str:
    """Return the numbers as Slurm writes them between brackets, such as 0-3,7."""
    parts = []
    for _, group in itertools.groupby(enumerate(ascending), lambda pair: pair[1] - pair[0]):
        first, *rest = (str(number).zfill(width) for _, number in group)
        parts.append(f"{first}-{rest[-1]}" if rest else first)
    return ",".join(parts)


class HostList:
    """A host list that a person typed. A match does not expand it, so a prolog stays quick."""

    def __init__(self, text: str) -> None:
        tidy = re.sub(r"[\s,]+", ",", text.lower()).strip(",")
        if not re.fullmatch(f"{_TYPED_ITEM}(?:,{_TYPED_ITEM})*", tidy):
            raise ValueError(
                f"{text!r} is not a host list; write one as Slurm does, such as gpu[01-16,20],login"
            )
        self._text, self._items = tidy, _split(tidy)
        for parts in self._items:
            if match := re.fullmatch(r"(\D+)(\d+)-\1(\d+)", parts[0]):
                raise ValueError("write {} as {}[{}-{}]".format(match[0], *match.groups()))
            for first, last, _ in _RANGE.findall(",".join(parts[1::2])):
                if last and int(first) > int(last):
                    raise ValueError(f"{first}-{last} runs backwards; write {last}-{first}")

    def __contains__(self, name: str) -> bool:
        return any(_matches(parts, name.lower()) for parts in self._items)

    def names(self) -> list[str]:
        """Return its names, in lower case. Raise ValueError if no cluster has so many."""

        def size(listed: str) -> int:
            return sum(len(span) for span, _ in _parse_ranges(listed))

        if sum(math.prod(map(size, parts[1::2])) for parts in self._items) > _MAX_NAMES:
            raise ValueError(f"it names more than {_MAX_NAMES:,} nodes; check its ranges")
        return expand(self._text)


def _split(hosts: str) -> list[list[str]]:
    """Split each item of a host list into text and the insides of brackets, in turns."""
    return [_BRACKETS.split(item) for item in _ITEM.findall(hosts)]


def _parse_ranges(listed: str) -> Iterator[tuple[range, int]]:
    """Yield each range with its width in digits. An array's tasks may have a step, as in 0-8:2."""
    for text in listed.split(","):
        if not (match := _RANGE.fullmatch(text)):
            raise ValueError(f"{text!r} is not a range")
        first, last, step = match.groups()
        yield range(int(first), int(last or first) + 1, int(step or 1)), len(first)


def _matches(parts: list[str], name: str) -> bool:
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
        int(digits) in span and digits == str(int(digits)).zfill(width)
        for span, width in _parse_ranges(listed)
    )
