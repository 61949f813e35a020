"""From the config's bytes to YAML's nodes, or to the line that is not YAML and how to mend it."""

import re

import yaml

# What people type in YAML's place, and what to say. The groups fill the advice.
_SLIPS = {
    r"[^#]*\t": "YAML takes no tabs; use spaces",
    r"[^#]*[\xa0\u200b\ufeff]": "this line has a no-break or zero-width space; type it anew",
    r" *([a-zA-Z][\w.-]*) *(?:=|:(?![ /]|$)) *(.*)": "write `{}: {}`, with a colon and a space",
    r"\[([\w-]+)\] *$": "write `{}:`, and indent its keys below it",
    r" *(?:;|//)": "a comment starts with #",
    r"[^#\"']*[\[{](?:[^#\"']*[ ,])?([\w./-]+(?:\[[\d,-]+\]|\{\w+\})[\w./-]*)": (
        'within brackets or braces, write "{}" in quotes'
    ),
}


class Mistake(Exception):
    def __init__(self, where: yaml.Node | int, problem: str) -> None:
        super().__init__(problem)
        self.line = where if isinstance(where, int) else line_of(where)


def line_of(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def compose(text: bytes) -> yaml.Node | None:
    """Nodes keep their line numbers, and BaseLoader keeps "10:00" and "no" as text."""
    try:
        root: yaml.Node | None = yaml.compose(text, Loader=yaml.BaseLoader)
    except yaml.reader.ReaderError as error:
        line = text.count(b"\n", 0, error.position) + 1
        raise Mistake(line, "this is not YAML text; save the file as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        assert error.problem_mark
        last, start = error.problem_mark.line + 1, (error.context_mark or error.problem_mark).line
        began = f" {error.context} from line {start + 1}," * bool(
            error.context and start + 1 < last
        )
        raise slip_in(error.problem_mark, 1, last) or Mistake(
            last,
            f"YAML stops here,{began} with: {error.problem}; write `key: value` lines, "
            "indent a section's keys alike, and put a value with special characters in quotes",
        ) from None
    return root


def slip_in(mark: yaml.Mark, first: int, last: int) -> Mistake | None:
    """YAML stumbles some way after a slip, so take the nearest one before that."""
    lines = str(mark.buffer).lstrip("\ufeff").rstrip("\0").splitlines()
    for number, line in reversed(list(enumerate(lines, 1))[first - 1 : last]):
        for pattern, advice in _SLIPS.items():
            if match := re.match(pattern, line[:200]):
                return Mistake(number, advice.format(*match.groups()))
    return None
