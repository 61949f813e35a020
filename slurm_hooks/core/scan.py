"""Finding the few lines that matter among many, without splitting the text into lines."""

import ctypes
from collections.abc import Iterable

# More than twice as fast as bytes.find, for a short needle that is absent
_memmem = ctypes.CDLL(None).memmem
_memmem.argtypes = [ctypes.c_char_p, ctypes.c_size_t] * 2
_memmem.restype = ctypes.c_void_p


def spans(text: bytes, needles: Iterable[bytes]) -> list[tuple[int, int]]:
    """The start and the end of each line that holds a needle. `text` ends with a newline."""
    found = set()
    for needle in (needle for needle in needles if _memmem(text, len(text), needle, len(needle))):
        end = 0
        while (at := text.find(needle, end)) >= 0:
            end = text.index(b"\n", at)
            found.add((text.rfind(b"\n", 0, at) + 1, end))
    return sorted(found)
