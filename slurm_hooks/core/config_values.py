"""From the text of one value in the config to its type."""

import re
import shlex
from contextlib import suppress
from enum import EnumMeta
from typing import Any, Literal, get_args, get_origin

import msgspec

from slurm_hooks.core.durations import parse_duration
from slurm_hooks.core.sections import Command, Duration
from slurm_hooks.core.sizes import parse_count, parse_mebibytes

NO_LIMIT = ("unlimited", "infinite", "none")
_LONGEST_YEARS = 50  # signal.alarm takes 68
_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}
_UNITS = {"%": "%", "share": "%", "C": "°? ?C", "h": "h|hours"}
_SHELL_OPERATOR = r"\|\|?|&&|;|[12]?>>?(?:&[12]|/.*)?|<"


def folded(word: str) -> str:
    """Makes MaxTemperature, max-temperature and max_temperature the same."""
    return word.lower().replace("-", "").replace("_", "").replace(" ", "")


def parse_value(expected: Any, text: str, key: str) -> Any:
    """Raises a ValueError that names `key` and the remedy."""
    if expected in (Duration, Command):
        try:
            return _duration(text) if expected is Duration else _command(text)
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
    if choices := _choices(expected):
        if found := [value for word, value in choices.items() if folded(word) == folded(text)]:
            return found[0]
    elif expected is str:
        return text
    else:
        kind, rules = get_args(expected)
        with suppress(ValueError, msgspec.ValidationError):
            return msgspec.convert(text if kind is str else _number(text, kind, rules), expected)
    advice = "; variables are not expanded, except {node} in a node's paths"
    advice *= bool(re.search(r"[$%{]\S|^~", text))
    raise ValueError(f"{key} must be {describe(expected)}, not {text[:100]!r}{advice}")


def describe(expected: Any) -> str:
    """What a value may be, for errors and for docs/config.md."""
    plain = {Duration: "a duration", Command: "a command", bool: "true or false", str: "text"}
    if expected in list(plain):
        return plain[expected]
    if choices := _choices(expected):
        *others, last = choices
        return f"{', '.join(others)} or {last}"
    rules = get_args(expected)[1]
    if rules.description:
        return str(rules.description)
    what = "percentage" if (rules.extra or {}).get("unit") == "%" else "number"
    return f"a whole {what} from {rules.ge} " + (f"to {rules.le:,}" if rules.le else "up")


def _choices(expected: Any) -> dict[str, Any]:
    if isinstance(expected, EnumMeta):
        members: list[Any] = list(expected)
        return {member.value: member for member in members}
    if get_origin(expected) is Literal:
        return {word: word for word in get_args(expected)}
    return _TRUTH if expected is bool else {}


def _duration(text: str) -> float:
    if text.lower() in NO_LIMIT:
        raise ValueError("this one needs a limit; write a long one, such as 365d")
    if (seconds := parse_duration(text)) > _LONGEST_YEARS * 365 * 86400:
        raise ValueError(f"{text!r} is too long; the longest is {_LONGEST_YEARS}y")
    return seconds


def _command(text: str) -> str:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise ValueError(f"{str(error).lower()}; quote the command as for a shell") from None
    if not words:
        raise ValueError("the command is empty; name a program")
    for word in words:
        if re.fullmatch(_SHELL_OPERATOR, word) and word in text.split():  # so not in quotes
            raise ValueError(f"no shell runs this, so {word} has no effect; use sh -c '...'")
    return text


def _number(text: str, kind: type[float], rules: msgspec.Meta) -> float:
    if text.isdecimal() and len(text) < 18:
        return kind(text)
    unit = (rules.extra or {}).get("unit", "")
    if unit == "MiB":
        number = parse_mebibytes(text)
    else:
        number = parse_count(re.sub(f"(?i) ?(?:{_UNITS.get(unit, '')})$", "", text))
    if kind is float:
        return number / 100 if unit == "share" and text.endswith("%") else number
    if re.match(r"\d+\.\d{3}(?![\dkKM])", text):
        raise ValueError("the point may separate thousands")
    if (number := round(number, 6)) % 1 and (unit != "MiB" or text[-1].isdigit()):
        raise ValueError("it is not whole")
    return round(number) if number < 1e18 else number
