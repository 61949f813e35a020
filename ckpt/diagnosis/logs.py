"""Finding the lines that matter in a log of any size and encoding, in constant memory."""

import codecs
import gzip
import io
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from slurm_hooks.core.scan import spans

MAX_LINE = 2000  # characters; the middle of a longer one is dropped
_CHUNK = 1 << 18
_BEFORE = 4000  # bytes
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# UTF-32's marks begin with UTF-16's.
_MARKS = [
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
]
# By which of every four bytes are mostly zero.
_UNMARKED = {"0111": "utf-32-le", "1110": "utf-32-be", "0101": "utf-16-le", "1010": "utf-16-be"}


class Found(NamedTuple):
    number: int
    passed: int  # how many lines without a keyword came before it
    text: str
    before: bytes = b""  # the last lines since the previous one found, in lower case


def lines_with(keywords: Iterable[str], file: io.BufferedReader) -> Iterator[Found]:
    """A carriage return ends a line too, but `number` counts as an editor does."""
    passed, before = 0, b""
    needles, number, rest = [keyword.encode() for keyword in keywords], 1, b""
    for chunk in _as_utf8(file):
        text = rest + chunk
        cut = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1 if chunk else len(text)
        text, rest = text[:cut], _shortened(text[cut:])
        counted = seen = 0
        rows = text.lower().replace(b"\r\n", b" \n").replace(b"\r", b"\n")
        for start, end in spans(rows + b"\n", needles):
            number, counted = number + text.count(b"\n", counted, start), start
            line = _shortened(text[start:end]).decode(errors="replace")
            before += rows[max(seen, start - _BEFORE) : start]
            passed, seen = passed + rows.count(b"\n", seen, start), end + 1
            yield Found(number, passed, _COLOUR.sub("", line).rstrip(), before)
            before = b""
        passed += rows.count(b"\n", seen)
        before = (before + rows[max(seen, len(rows) - _BEFORE) :])[-_BEFORE:]
        number += text.count(b"\n", counted)


def _shortened(line: bytes) -> bytes:
    return line if len(line) <= MAX_LINE else line[: MAX_LINE // 2] + line[-MAX_LINE // 2 :]


def _as_utf8(file: io.BufferedReader) -> Iterator[bytes]:
    """In chunks, of which only the last is empty."""
    source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    chunk = source.read(_CHUNK)
    encoding = _wide_encoding(chunk)
    decoder = codecs.getincrementaldecoder(encoding)(errors="replace") if encoding else None
    while chunk:
        yield (decoder.decode(chunk).encode() or b" ") if decoder else chunk
        chunk = source.read(_CHUNK)
    yield b""


def _wide_encoding(head: bytes) -> str | None:
    """Any other writes the words that we look for as ASCII does."""
    zeros = "".join(str(int(head[i::4].count(0) > len(head) / 8)) for i in range(4))
    return next((name for marks, name in _MARKS if head.startswith(marks)), _UNMARKED.get(zeros))
