"""Lengths of time as people write them."""

import re

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def parse_duration(text: str) -> float:
    """Return the seconds in "90s", "10m" or "1.5h". A bare number could mean any of them."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(ms|s|min|m|h|d)", text.strip().lower())
    if not match or float(match[1]) == 0:
        raise ValueError(f"{text!r} is not a duration; write one such as 30s, 10m or 2h")
    return float(match[1]) * _SECONDS[match[2]]
