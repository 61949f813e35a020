"""From YAML's nodes to settings, with an error that names the line and the remedy.

From the text of one value in the config to its type.

From the config's bytes to YAML's nodes, or to the line that is not YAML and how to mend it.

What the config's sections are made of. A description is what an error asks for.
"""

import codecs
import functools
import itertools
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import EnumMeta
from itertools import chain
from typing import Annotated, Any, Literal, NewType, TypeVar, get_args, get_origin

import msgspec
import yaml
from msgspec import Meta, Struct

from slurm_hooks.core.hostlist import HostList
from slurm_hooks.core.units import parse_count, parse_duration, parse_mebibytes


class Section(Struct, frozen=True):
    pass


Duration = NewType("Duration", float)  # seconds, written with a unit
Command = NewType("Command", str)  # quoted as for a shell, which does not run it

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Price = Annotated[float, Meta(gt=0, lt=1e6, description="a number above 0, such as 2.50")]
Percent = Annotated[int, Meta(ge=0, le=100, extra={"unit": "%"})]
Hours = Annotated[int, Meta(ge=1, extra={"unit": "h"})]
Celsius = Annotated[
    int, Meta(ge=0, extra={"unit": "C"}, description="whole degrees Celsius, such as 85 or 85C")
]
Mebibytes = Annotated[
    int, Meta(ge=0, extra={"unit": "MiB"}, description="a size, such as 512MiB or 2G")
]
Fraction = Annotated[
    float,
    Meta(gt=0, lt=1, extra={"unit": "share"}, description="between 0 and 1, such as 0.25 or 25%"),
]
Name = Annotated[str, Meta(pattern=r"^[^\s,;#$]*$", description="a single name")]
# Not two paths, and not slurm.conf's %n or a shell's $NAME, which would be taken as they stand.
AbsolutePath = Annotated[
    str,
    Meta(
        pattern=r"^(?!.*(?: /|[,;]$|%[nh]\b|\$[{A-Z]|\{(?!node\})))(?:/|$)",
        description="an absolute path",
    ),
]


# A file of the largest size has about half as many, and reading takes a few seconds then.
_MAX_YAML_NODES = 1_000_000
# What people type in YAML's place, and what to say. The groups fill the advice.
_COMMON_TYPOS = {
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
        self._line = where if isinstance(where, int) else _line_of(where)
        self._suspects = suspects

    def in_words(self, text: bytes) -> str:
        """YAML stumbles some way after a slip, so the nearest one before that is blamed."""
        is_wide = text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        lines = text.decode("utf-16" if is_wide else "utf-8-sig", "replace").splitlines()
        for number, line in reversed(list(enumerate(lines, 1))):
            for pattern, advice in _COMMON_TYPOS.items():
                if number in self._suspects and (match := re.match(pattern, line[:200])):
                    return f"line {number}: {advice.format(*match.groups())}"
        return f"line {self._line}: {self}"


def _line_of(node: yaml.Node) -> int:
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
    if root and _expanded_size(root, {}) > _MAX_YAML_NODES:
        raise ConfigError(
            root, f"its aliases expand to over {_MAX_YAML_NODES:,} values; nest fewer of them"
        )
    return root


def _expanded_size(node: yaml.Node, known: dict[int, int]) -> int:
    """The number of nodes, with each alias counted as all that it stands for."""
    if isinstance(node, yaml.ScalarNode):
        return 1
    if id(node) not in known:
        is_mapping = isinstance(node, yaml.MappingNode)
        children = chain.from_iterable(node.value) if is_mapping else node.value
        known[id(node)] = 1 + sum(_expanded_size(child, known) for child in children)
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


_NO_LIMIT = ("unlimited", "infinite", "none")
_MAX_YEARS = 50  # signal.alarm takes 68
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}
_UNITS = {"%": "%", "share": "%", "C": "°? ?C", "h": "h|hours"}
_SHELL_OPERATOR = r"\|\|?|&&|;|[12]?>>?(?:&[12]|/.*)?|<"


def _normalize(word: str) -> str:
    """Makes MaxTemperature, max-temperature and max_temperature the same."""
    return word.lower().replace("-", "").replace("_", "").replace(" ", "")


def parse_value(expected: Any, text: str, key: str) -> Any:
    """Raises a ValueError that names `key` and the remedy."""
    if expected in (Duration, Command):
        try:
            return _duration(text) if expected is Duration else _command(text)
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
    if choices := _choices(expected):
        if found := [
            value for word, value in choices.items() if _normalize(word) == _normalize(text)
        ]:
            return found[0]
    elif expected is str:
        return text
    else:
        kind, rules = get_args(expected)
        with suppress(ValueError, msgspec.ValidationError):
            return msgspec.convert(text if kind is str else _number(text, kind, rules), expected)
    advice = "; variables are not expanded, except {node} in a node's paths"
    advice *= bool(re.search(r"[$%{]\S|^~", text))
    raise ValueError(f"{key} must be {describe(expected)}, not {text[:100]!r}{advice}")


def describe(expected: Any) -> str:
    """What a value may be, for errors and for docs/config.md."""
    plain = {Duration: "a duration", Command: "a command", bool: "true or false", str: "text"}
    if expected in list(plain):
        return plain[expected]
    if choices := _choices(expected):
        *others, last = choices
        return f"{', '.join(others)} or {last}"
    rules = get_args(expected)[1]
    if rules.description:
        return str(rules.description)
    what = "percentage" if (rules.extra or {}).get("unit") == "%" else "number"
    return f"a whole {what} from {rules.ge} " + (f"to {rules.le:,}" if rules.le else "up")


def _choices(expected: Any) -> dict[str, Any]:
    if isinstance(expected, EnumMeta):
        members: list[Any] = list(expected)
        return {member.value: member for member in members}
    if get_origin(expected) is Literal:
        return {word: word for word in get_args(expected)}
    return _BOOLEANS if expected is bool else {}


def _duration(text: str) -> float:
    if text.lower() in _NO_LIMIT:
        raise ValueError("this one needs a limit; write a long one, such as 365d")
    if (seconds := parse_duration(text)) > _MAX_YEARS * 365 * 86400:
        raise ValueError(f"{text!r} is too long; the longest is {_MAX_YEARS}y")
    return seconds


def _command(text: str) -> str:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise ValueError(f"{str(error).lower()}; quote the command as for a shell") from None
    if not words:
        raise ValueError("the command is empty; name a program")
    for word in words:
        if re.fullmatch(_SHELL_OPERATOR, word) and word in text.split():  # so not in quotes
            raise ValueError(f"no shell runs this, so {word} has no effect; use sh -c '...'")
    return text


def _number(text: str, kind: type[float], rules: msgspec.Meta) -> float:
    if text.isdecimal() and len(text) < 18:
        return kind(text)
    unit = (rules.extra or {}).get("unit", "")
    if unit == "MiB":
        number = parse_mebibytes(text)
    else:
        number = parse_count(re.sub(f"(?i) ?(?:{_UNITS.get(unit, '')})$", "", text))
    if kind is float:
        return number / 100 if unit == "share" and text.endswith("%") else number
    if re.match(r"\d+\.\d{3}(?![\dkKM])", text):
        raise ValueError("the point may separate thousands")
    if (number := round(number, 6)) % 1 and (unit != "MiB" or text[-1].isdigit()):
        raise ValueError("it is not whole")
    return round(number) if number < 1e18 else number


S = TypeVar("S", bound=Section)
_NODES = "nodes"
_CURLY_QUOTES = frozenset("\u2018\u2019\u201c\u201d\u201e")


class Field(msgspec.Struct):
    type: Any
    default: Any


class Setting(msgspec.Struct):
    value: Any
    key_node: yaml.Node


Settings = dict[str, Setting]  # by dotted key
_ReadEntry = Callable[[yaml.Node, yaml.Node], Iterable[tuple[Any, Setting]]]


def read_settings(
    defaults: Section, root: yaml.Node | None
) -> tuple[Settings, list[tuple[HostList, Settings]]]:
    """Return those for all hosts, and those under `nodes` in their order.

    Every host reads all of them, so a mistake shows wherever the file is tried.
    """
    reader = _KeyReader(defaults)

    def read_hosts(key: yaml.Node, value: yaml.Node) -> Iterator[tuple[str, Setting]]:
        text = _text(key, f"a key of {_NODES}")
        if f"node.{text}" in reader.fields and not isinstance(value, yaml.MappingNode):
            raise ConfigError(key, f"{_NODES} takes host lists; did you mean 'node.{text}'?")
        try:
            hosts = HostList(text)
        except ValueError as error:
            raise ConfigError(key, str(error)) from None
        settings = _mapping(value, text, functools.partial(reader.read, ""))
        if name := settings.get("node.name"):
            raise ConfigError(name.key_node, f"{_NODES} goes by node.name, so it cannot set it")
        yield text, Setting((hosts, settings), key)

    def read(key: yaml.Node, value: yaml.Node) -> Iterable[tuple[str, Setting]]:
        if _normalize(_text(key, "a key")) == _NODES:
            return [(_NODES, Setting(_mapping(value, _NODES, read_hosts), key))]
        return reader.read("", key, value)

    for_all = _mapping(root, "the file", read) if root else {}
    for_some = for_all.pop(_NODES).value if _NODES in for_all else {}
    return for_all, [setting.value for setting in for_some.values()]


def with_settings(config: S, settings: Settings) -> S:
    for key, setting in settings.items():
        value, (name, _, inner) = setting.value, key.partition(".")
        if inner:
            value = msgspec.structs.replace(getattr(config, name), **{inner: value})
        config = msgspec.structs.replace(config, **{name: value})
    return config


def fields_of(section: Section, prefix: str = "") -> dict[str, Field]:
    """By dotted key, with the sections inside and their own fields."""
    fields = {}
    for name, kind in type(section).__annotations__.items():
        fields[prefix + name] = field = Field(kind, getattr(section, name))
        if isinstance(field.default, Section):
            fields |= fields_of(field.default, f"{prefix}{name}.")
    return fields


class _KeyReader:
    def __init__(self, defaults: Section) -> None:
        self.fields = fields_of(defaults)
        self._spellings = {_normalize(key): key for key in self.fields}

    def read(self, prefix: str, key: yaml.Node, value: yaml.Node) -> Iterable[tuple[str, Setting]]:
        typed = _text(key, "a key")
        if not (name := self._spellings.get(_normalize(prefix + typed))):
            raise ConfigError(
                key, f"unknown key {prefix + typed[:100]!r}; {self._hint(prefix, typed)}"
            )
        field = self.fields[name]
        if not isinstance(field.default, Section):
            return [(name, Setting(_setting(field, value, name), key))]
        homes = self._homes(name)
        advice = f"; did you mean {homes}?" * bool(homes)
        return _mapping(value, name, functools.partial(self.read, f"{name}."), advice).items()

    def _homes(self, typed: str) -> str:
        """Where a key of this name belongs."""
        last = _normalize(typed.rpartition(".")[2])
        return " or ".join(repr(k) for f, k in self._spellings.items() if f.endswith(f".{last}"))

    def _hint(self, prefix: str, typed: str) -> str:
        import difflib  # here, since every prolog imports this module

        if match := re.fullmatch(r"([\w.-]+) *[=:] *(.+)", typed):
            return "write `{}: {}`, with a colon and a space".format(*match.groups())
        if typed.isdigit():
            return "within braces a comma ends a value, unless that is in quotes"
        if homes := self._homes(typed):
            return f"did you mean {homes}?"
        if _normalize(typed) in (*self._spellings, _NODES):
            return "it belongs at the top level, so do not indent it"
        inside = [key.removeprefix(prefix) for key in self.fields if key.startswith(prefix)]
        inside += [_NODES] * (not prefix)
        if close := difflib.get_close_matches(typed.lower(), inside, n=1, cutoff=0.65):
            return f"did you mean {close[0]!r}?"
        if "[" in typed:
            return f"a host list belongs under `{_NODES}:`"
        return f"known keys: {', '.join(key for key in inside if '.' not in key)}"


def _mapping(node: yaml.Node, name: str, read: _ReadEntry, advice: str = "") -> dict[Any, Setting]:
    """What `read` makes of each line, over what `<<` merges in."""
    if _is_empty(node):
        return {}
    if not isinstance(node, yaml.MappingNode):
        raise ConfigError(
            node,
            f"{name} must hold `key: value` lines, indented and without dashes{advice}",
            suspects=range(_line_of(node), node.end_mark.line + 2),
        )
    merged: dict[Any, Setting] = {}
    own: dict[Any, Setting] = {}
    for key_node, value in node.value:
        if key_node.value == "<<":
            for source in _items(value):
                merged = _mapping(source, name, read) | merged
            continue
        for key, setting in read(key_node, value):
            if key in own:
                first = _line_of(own[key].key_node)
                raise ConfigError(setting.key_node, f"{key} is set on line {first} too; keep one")
            own[key] = setting
    return merged | own


def _setting(field: Field, node: yaml.Node, key: str) -> Any:
    kind, parts = get_origin(field.type), get_args(field.type)
    if kind is tuple:
        return () if _is_empty(node) else tuple(_list(parts[0], node, key))
    if kind is dict:

        def read(name: yaml.Node, item: yaml.Node) -> Iterator[tuple[Any, Setting]]:
            inner = _value(parts[0], name, f"a key of {key}")
            yield inner, Setting(_value(parts[1], item, f"{key}.{inner}"), name)

        return {name: setting.value for name, setting in _mapping(node, key, read).items()}
    word = _text(node, key).lower()
    if field.default is None:
        return None if _is_empty(node) or word in _NO_LIMIT else _value(parts[0], node, key)
    if field.default == "" and (_is_empty(node) or _is_plain(node, "none", "off", "false")):
        return ""
    if _is_empty(node):
        raise ConfigError(node, f"{key} has no value; give one, or delete the line for the default")
    return _value(field.type, node, key)


def _list(expected: Any, node: yaml.Node, key: str) -> Iterator[Any]:
    items, each = _items(node), f"each of {key}"
    if expected is not Command:
        for item in items:
            words = filter(None, map(str.strip, _text(item, each).split(",")))
            yield from (_value(expected, item, each, word) for word in words)
        return
    for one, other in itertools.pairwise(items):
        if one.end_mark.index + 1 == other.start_mark.index and _is_plain(other):
            raise ConfigError(one, f"within brackets a comma ends a command; put {each} in quotes")
    yield from (_value(expected, item, each) for item in items)


def _value(expected: Any, node: yaml.Node, key: str, part: str = "") -> Any:
    try:
        return parse_value(expected, part or _text(node, key), key)
    except ValueError as error:
        raise ConfigError(node, str(error)) from None


def _text(node: yaml.Node, key: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise ConfigError(
            node,
            f"{key} takes a single value; check the indentation, "
            "and put text with `: ` or brackets in quotes",
        )
    text: str = node.value.strip(" \n")
    if node.tag.startswith("!"):
        raise ConfigError(
            node, f"tags such as {node.tag} are not supported; write the value itself"
        )
    if _CURLY_QUOTES.intersection(text):
        raise ConfigError(node, f"{key} has curly quotes; use straight ones")
    if not text.isprintable():
        raise ConfigError(node, f"{key} has an invisible character in {text[:100]!a}; delete it")
    return text


def _items(node: yaml.Node) -> list[yaml.Node]:
    return node.value if isinstance(node, yaml.SequenceNode) else [node]


def _is_plain(node: yaml.Node, *words: str) -> bool:
    """Not in quotes, and one of `words` if any are given."""
    is_plain = isinstance(node, yaml.ScalarNode) and not node.style
    return is_plain and (not words or node.value.lower() in words)


def _is_empty(node: yaml.Node) -> bool:
    return node.value in ("", []) or _is_plain(node, "null", "~")
