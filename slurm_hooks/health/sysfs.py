"""Reading the kernel's small files, any of which a driver may lack or refuse."""

import re
from pathlib import Path


def read_text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def read_number(path: Path) -> int | None:
    """The one that the file starts with."""
    match = re.match(r"\d+", read_text(path))
    return int(match[0]) if match else None
