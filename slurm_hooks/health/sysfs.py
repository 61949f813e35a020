"""Reading the kernel's small files, any of which a driver may lack or refuse."""

import re
from pathlib import Path


def text_of(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def number_in(path: Path) -> int | None:
    """The one that the file starts with."""
    match = re.match(r"\d+", text_of(path))
    return int(match[0]) if match else None
