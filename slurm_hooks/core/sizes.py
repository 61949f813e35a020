"""Numbers, sizes and speeds as people write them."""

import math
import re

# A comma only separates thousands, since 2,5 may mean 2.5.
NUMBER = r"(?:[1-9]\d{0,2}(?:,\d{3})+|\d+(?:_\d+)*|(?=\.\d))(?:\.\d+)?(?:[eE][+-]?\d+)?"
_MULTIPLES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}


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
    """Of memory, such as "512", "512MiB" or "2G". As in Slurm, every prefix is binary."""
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
