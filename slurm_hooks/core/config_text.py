"""From the config's bytes to YAML's nodes, or to the line that is not YAML and how to mend it."""

import codecs
import re
from itertools import chain
from typing import Any

import yaml

# A file of the largest size has about half as many, and reading takes a few seconds then.
_MAX_NODES = 1_000_000
# What people type in YAML's place, and what to say. The groups fill the advice.
_SLIPS = {
    r" *\t": "YAML takes no tabs before a key; indent with spaces",
    r"[^#]*[\xa0\u200b\ufeff]": "this line has a no-break or zero-width space; type it anew",
    r" *([a-zA-Z][\w.-]*) *(?:=|:(?![ /]|$)) *(.*)": "write `{}: {}`, with a colon and a space",
    r"\[([\w-]+)\] *$": "write `{}:`, and indent its keys below it",
    r" *(?:;|//)": "a comment starts with #",
    r"[^#\"']*[\[{](?:[^#\"']*[ ,])?([\w./-]+(?:\[[\d,-]+\]|\{\w+\})[\w./-]*)": (
        'within brackets or braces, write "{}" in quotes'
    ),
}


class ConfigError(Exception):
    """`suspects` are the numbers of the lines in which a slip would explain it better."""

    def __init__(self, where: yaml.Node | int, problem: str, suspects: range = range(0)) -> None:
        super().__init__(problem)
        self._line = where if isinstance(where, int) else line_of(where)
        self._suspects = suspects

    def in_words(self, text: bytes) -> str:
        """YAML stumbles some way after a slip, so the nearest one before that is blamed."""
        is_wide = text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        lines = text.decode("utf-16" if is_wide else "utf-8-sig", "replace").splitlines()
        for number, line in reversed(list(enumerate(lines, 1))):
            for pattern, advice in _SLIPS.items():
                if number in self._suspects and (match := re.match(pattern, line[:200])):
                    return f"line {number}: {advice.format(*match.groups())}"
        return f"line {self._line}: {self}"


def line_of(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def compose(text: bytes) -> yaml.Node | None:
    """Nodes keep their line numbers, and a base loader keeps "10:00" and "no" as text."""
    try:
        root: yaml.Node | None = yaml.compose(text, Loader=_loader())
    except yaml.reader.ReaderError as error:
        line = text.count(b"\n", 0, error.position) + 1
        raise ConfigError(line, "this is not YAML text; save the file as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        assert error.problem_mark
        last = error.problem_mark.line + 1
        first = error.context_mark.line + 1 if error.context_mark else last
        began = f", {error.context} from line {first}" if error.context and first < last else ""
        raise ConfigError(
            last,
            f"this is not YAML ({error.problem}{began}); write `key: value` lines, "
            "indent a section's keys alike, and put a value with special characters in quotes",
            suspects=range(1, last + 1),
        ) from None
    if root and _size(root, {}) > _MAX_NODES:
        raise ConfigError(
            root, f"its aliases expand to over {_MAX_NODES:,} values; nest fewer of them"
        )
    return root


def _size(node: yaml.Node, known: dict[int, int]) -> int:
    """The number of nodes, with each alias counted as all that it stands for."""
    if isinstance(node, yaml.ScalarNode):
        return 1
    if id(node) not in known:
        is_mapping = isinstance(node, yaml.MappingNode)
        children = chain.from_iterable(node.value) if is_mapping else node.value
        known[id(node)] = 1 + sum(_size(child, known) for child in children)
    return known[id(node)]


def _loader() -> Any:
    """libyaml's parser spares every prolog 20 ms. Its composer would crash on deep nesting."""
    if not yaml.__with_libyaml__:
        return yaml.BaseLoader

    class Loader(yaml.composer.Composer, yaml.CBaseLoader):
        def __init__(self, text: bytes) -> None:
            yaml.CBaseLoader.__init__(self, text)
            yaml.composer.Composer.__init__(self)

    return Loader
