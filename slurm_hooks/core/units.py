"""Parses and formats counts, sizes, speeds and durations, as people and Slurm write them."""

import math
import re

# A comma only separates thousands, since 2,5 may mean 2.5.
NUMBER = r"(?:[1-9]\d{0,2}(?:,\d{3})+|\d+(?:_\d+)*|(?=\.\d))(?:\.\d+)?(?:[eE][+-]?\d+)?"
_MULTIPLES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}
_TIME_UNITS = {
    "ms msec millisecond": 0.001,
    "s sec second": 1,
    "m min minute": 60,
    "h hr hour": 3600,
    "d day": 86400,
    "w week": 7 * 86400,
    "y year": 365 * 86400,
}
_UNIT_SECONDS = {
    name + suffix: seconds
    for names, seconds in _TIME_UNITS.items()
    for name in names.split()
    for suffix in (("", "s") if len(name) > 1 else ("",))
}
# Patterns are compiled as they are needed, since every prolog imports this module.
_DURATION_PART = rf"({NUMBER}) ?([a-z]+),? ?"
_WITH_DAYS = r"(\d+)-(\d+)(?::(\d+))?(?::(\d+))?"
_WITHOUT_DAYS = r"()(?:(\d+):)?(\d+):(\d+)"
_MAX_DURATION_LENGTH = 100


def _split(text: str) -> tuple[float, str]:
    """Return the number and the unit of "10,000", "1e4" or "2.5 GB/s"."""
    if not (match := re.fullmatch(f"({NUMBER}) ?(.*)", text.strip())):
        raise ValueError(f"{text!r} does not start with a number")
    return float(match[1].replace(",", "")), match[2]


def parse_count(text: str) -> float:
    """Return the number in "4,096", "150k" or "70B"."""
    number, unit = _split(text)
    if unit.lower() not in _MULTIPLES:
        raise ValueError(f"{text!r} is not a number")
    return number * _MULTIPLES[unit.lower()]


def parse_mebibytes(text: str) -> float:
    """Return the MiB in "512", "512MiB" or "2G". As in Slurm, every prefix is binary."""
    number, unit = _split(text)
    if not (match := re.fullmatch("([kmgt])(?:i?b|i)?", unit.lower() or "m")):
        raise ValueError(f"{text!r} is not a size")
    return number * math.pow(1024, "kmgt".index(match[1]) - 1)


def parse_speed(text: str, bare_unit: str) -> float:
    """Return the bytes a second in "5GB/s" or "800 MiB/s". "100Gb/s" is in bits."""
    number, unit = _split(text)
    if not (match := re.fullmatch("(?i)([kmgt])(i?)(b|bit)(?:/s|ps)?", unit or bare_unit)):
        raise ValueError(f"{text!r} is not a speed")
    prefix, binary, word = match.groups()
    is_bits = word.lower() == "bit" or (word == "b" and (prefix.isupper() or unit.endswith("ps")))
    multiple: int = (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1)
    return number * multiple / (8 if is_bits else 1)


def parse_duration(text: str, bare_unit: str = "") -> float:
    """Return the seconds in "90s", "1h30m", "2 days", or Slurm's "10:00" or "1-12:00:00".

    A bare number needs `bare_unit`: sbatch would take it for minutes, and slurm.conf for seconds.
    """
    text = text.strip()[: _MAX_DURATION_LENGTH + 1]
    if bare_unit and re.fullmatch(f"{NUMBER}k?", text):
        text = f"{parse_count(text)}{bare_unit}"
    if text.endswith("M") and re.fullmatch(f"{NUMBER} ?M", text):
        raise ValueError(f"{text!r} could be minutes or months; write {text.lower()}, or days")
    seconds = _seconds(text.lower()) if len(text) <= _MAX_DURATION_LENGTH else math.nan
    if seconds < 0.001 or text == "0":
        raise ValueError(f"{text!r} is too short; the shortest time is 1ms")
    if math.isfinite(seconds):
        return seconds
    if re.fullmatch(NUMBER, text):
        raise ValueError(f"{text!r} has no unit; write {text}s for seconds or {text}m for minutes")
    raise ValueError(f"{text!r} is not a duration; write one such as 30s, 1h30m or 1-12:00:00")


def format_duration(seconds: float) -> str:
    """Return text such as "8.0 s", "12 min" or "6.5 h"."""
    for unit, size, least in (("d", 86400, 3), ("h", 3600, 2), ("min", 60, 2)):
        if seconds >= least * size:
            return f"{seconds / size:.1f}".removesuffix(".0") + f" {unit}"
    return f"{seconds:.1f} s"


def _seconds(text: str) -> float:
    """Return NaN for text that is not a duration."""
    if parts := re.findall(_DURATION_PART, text):
        if re.sub(_DURATION_PART, "", text):
            return math.nan
        return sum(
            float(n.replace(",", "")) * _UNIT_SECONDS.get(unit, math.nan) for n, unit in parts
        )
    if match := re.fullmatch(_WITH_DAYS, text) or re.fullmatch(_WITHOUT_DAYS, text):
        days, hours, minutes, seconds = (float(part or 0) for part in match.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    return math.nan


def plural(count: int, noun: str) -> str:
    """Return the count with its noun, such as "1 rank" or "2 ranks"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
