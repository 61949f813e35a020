"""Reads the kernel's small files, any of which a driver may lack or refuse."""

import re
from pathlib import Path


def read_text(path: Path) -> str:
    """Return a file's text, or nothing if it cannot be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def read_number(path: Path) -> int | None:
    """Return the number that a file starts with, if any."""
    match = re.match(r"\d+", read_text(path))
    return int(match[0]) if match else None
