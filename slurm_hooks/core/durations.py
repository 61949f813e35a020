"""Lengths of time as people write them, and as Slurm does."""

import math
import re

from slurm_hooks.core.sizes import NUMBER, parse_count

_UNITS = {
    "ms msec millisecond": 0.001,
    "s sec second": 1,
    "m min minute": 60,
    "h hr hour": 3600,
    "d day": 86400,
    "w week": 7 * 86400,
    "y year": 365 * 86400,
}
_SECONDS = {
    name + plural: seconds
    for names, seconds in _UNITS.items()
    for name in names.split()
    for plural in ("", "s" * (len(name) > 1))
}
# Patterns are compiled as they are needed, since every prolog imports this module.
_PART = rf"({NUMBER}) ?([a-z]+),? ?"
_WITH_DAYS = r"(\d+)-(\d+)(?::(\d+))?(?::(\d+))?"
_WITHOUT_DAYS = r"()(?:(\d+):)?(\d+):(\d+)"
_MAX_LENGTH = 100


def parse_duration(text: str, bare_unit: str = "") -> float:
    """Return the seconds in "90s", "1h30m", "2 days", or Slurm's "10:00" or "1-12:00:00".

    A bare number needs `bare_unit`: sbatch would take it for minutes, and slurm.conf for seconds.
    """
    text = text.strip()[: _MAX_LENGTH + 1]
    if bare_unit and re.fullmatch(f"{NUMBER}k?", text):
        text = f"{parse_count(text)}{bare_unit}"
    if text.endswith("M") and re.fullmatch(f"{NUMBER} ?M", text):
        raise ValueError(f"{text!r} could be minutes or months; write {text.lower()}, or days")
    seconds = _seconds(text.lower()) if len(text) <= _MAX_LENGTH else math.nan
    if seconds < 0.001 or text == "0":
        raise ValueError(f"{text!r} is too short; the shortest time is 1ms")
    if math.isfinite(seconds):
        return seconds
    if re.fullmatch(NUMBER, text):
        raise ValueError(f"{text!r} has no unit; write {text}s for seconds or {text}m for minutes")
    raise ValueError(f"{text!r} is not a duration; write one such as 30s, 1h30m or 1-12:00:00")


def format_duration(seconds: float) -> str:
    """Such as "8.0 s", "12 min" or "6.5 h"."""
    for unit, size, least in (("d", 86400, 3), ("h", 3600, 2), ("min", 60, 2)):
        if seconds >= least * size:
            return f"{seconds / size:.1f}".removesuffix(".0") + f" {unit}"
    return f"{seconds:.1f} s"


def _seconds(text: str) -> float:
    """NaN for what is not a duration."""
    if parts := re.findall(_PART, text):
        if re.sub(_PART, "", text):
            return math.nan
        return sum(float(n.replace(",", "")) * _SECONDS.get(unit, math.nan) for n, unit in parts)
    if match := re.fullmatch(_WITH_DAYS, text) or re.fullmatch(_WITHOUT_DAYS, text):
        days, hours, minutes, seconds = (float(part or 0) for part in match.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    return math.nan
