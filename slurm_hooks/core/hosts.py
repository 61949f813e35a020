"""Host lists that people have typed, such as gpu[01-16,20],login."""

import re

ITEM = re.compile(r"(?:[^,\[]|\[[^\]]*\])+")
BRACKETS = re.compile(r"\[([^\]]*)\]")
_SPAN = r"[0-9]{1,18}(?:-[0-9]{1,18})?"
_WELL_FORMED = rf"(?:[\w.-]|\[{_SPAN}(?:,{_SPAN})*\])+"


class Hosts:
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
