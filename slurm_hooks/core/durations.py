"""Lengths of time as people write them, and as Slurm does."""

import math
import re

from slurm_hooks.core.sizes import NUMBER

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
_PART = re.compile(rf"({NUMBER}) ?([a-z]+),? ?")
_WITH_DAYS = re.compile(r"(\d+)-(\d+)(?::(\d+))?(?::(\d+))?")
_WITHOUT_DAYS = re.compile(r"()(?:(\d+):)?(\d+):(\d+)")
_MAX_LENGTH = 100


def parse_duration(text: str) -> float:
    """Return the seconds in "90s", "1h30m", "2 days", or Slurm's "10:00" or "1-12:00:00"."""
    text = text.strip()[: _MAX_LENGTH + 1]
    seconds = _seconds(text.lower()) if len(text) <= _MAX_LENGTH else math.nan
    if seconds == 0 or re.fullmatch(r"0+(\.0+)?", text):
        raise ValueError(f"{text!r} is no time at all; the shortest is 1ms")
    if re.fullmatch(NUMBER, text):  # sbatch --time would take it for minutes, slurm.conf seldom
        raise ValueError(f"{text!r} has no unit; write {text}s for seconds or {text}m for minutes")
    if re.fullmatch(rf"{NUMBER} ?M", text):
        raise ValueError(f"{text!r} could be minutes or months; write {text.lower()}, or days")
    if not math.isfinite(seconds):
        raise ValueError(
            f"{text!r} is not a duration; write one such as 30s, 1h30m, 400d or 1-12:00:00"
        )
    return seconds


def _seconds(text: str) -> float:
    if match := _WITH_DAYS.fullmatch(text) or _WITHOUT_DAYS.fullmatch(text):
        days, hours, minutes, seconds = (float(part or 0) for part in match.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    if not text or _PART.sub("", text):
        return math.nan
    return sum(
        float(number.replace(",", "")) * _SECONDS.get(unit, math.nan)
        for number, unit in _PART.findall(text)
    )
