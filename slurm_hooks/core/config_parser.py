"""Parses the config's YAML against a schema of `Section`s, with errors that name line and remedy.

It walks YAML's nodes, which keep their line numbers, and converts each value from its text. Keys
and values are taken as people type them, such as MaxTemperature: 85C.
"""

import codecs
import functools
import itertools
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import EnumMeta
from typing import Annotated, Any, Literal, NewType, TypeVar, get_args, get_origin

import msgspec
import yaml
from msgspec import Meta, Struct

from slurm_hooks.core.hostlist import HostList
from slurm_hooks.core.units import parse_count, parse_duration, parse_mebibytes

Duration = NewType("Duration", float)  # seconds, written with a unit
Command = NewType("Command", str)  # quoted as for a shell, which does not run it
Price = Annotated[float, Meta(gt=0, lt=1e6, description="a number above 0, such as 2.50")]

# After aliases are expanded. A file of 1 MiB has about half as many, and takes a few seconds.
_MAX_YAML_NODES = 1_000_000
# Common mistakes in YAML, and the advice for each, which the pattern's groups fill in.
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
_NO_LIMIT = ("unlimited", "infinite", "none")
_MAX_YEARS = 50  # signal.alarm takes 68
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}
_UNITS = {"%": "%", "share": "%", "C": "°? ?C", "h": "h|hours"}
_SHELL_OPERATOR = r"\|\|?|&&|;|[12]?>>?(?:&[12]|/.*)?|<"
_NODES = "nodes"
_CURLY_QUOTES = frozenset("\u2018\u2019\u201c\u201d\u201e")


class Section(Struct, frozen=True):
    """The base of a schema's sections. Every field has a default."""


class Field(Struct):
    """A key in the schema."""

    type: Any
    default: Any


class Setting(Struct):
    """A parsed value, and where its key is in the file."""

    value: Any
    key_node: yaml.Node


S = TypeVar("S", bound=Section)
Settings = dict[str, Setting]  # by dotted key
_ReadEntry = Callable[[yaml.Node, yaml.Node], Iterable[tuple[Any, Setting]]]


class ConfigError(Exception):
    """An error on a line. `typo_lines` are the lines on which a typo would explain it better."""

    def __init__(self, where: yaml.Node | int, problem: str, typo_lines: range = range(0)) -> None:
        super().__init__(problem)
        self.line = where if isinstance(where, int) else _line_of(where)
        self.typo_lines = typo_lines


def parse_config(defaults: S, text: bytes) -> tuple[S, list[tuple[HostList, Settings]]]:
    """Return the config for all hosts, and the overrides under `nodes` in their order.

    Every host parses all overrides, so that an error shows wherever the file is tried. It is raised
    as a ValueError that names the line and the remedy.
    """
    try:
        root = _compose(text)
        settings = _mapping(root, "the file", _KeyReader(defaults).read_top_level) if root else {}
    except ConfigError as error:
        raise ValueError(_find_typo(text, error) or f"line {error.line}: {error}") from None
    overrides = settings.pop(_NODES).value if _NODES in settings else {}
    return with_settings(defaults, settings), [setting.value for setting in overrides.values()]


def with_settings(config: S, settings: Settings) -> S:
    """Return a copy of `config` with these settings applied."""
    for key, setting in settings.items():
        value, (name, _, inner) = setting.value, key.partition(".")
        if inner:
            value = msgspec.structs.replace(getattr(config, name), **{inner: value})
        config = msgspec.structs.replace(config, **{name: value})
    return config


def fields_of(section: Section, prefix: str = "") -> dict[str, Field]:
    """Return a section's fields by dotted key, with those of the sections inside it."""
    fields = {}
    for name, kind in type(section).__annotations__.items():
        fields[prefix + name] = field = Field(kind, getattr(section, name))
        if isinstance(field.default, Section):
            fields |= fields_of(field.default, f"{prefix}{name}.")
    return fields


def parse_value(expected: Any, text: str, key: str) -> Any:
    """Convert a value's text to the type `expected`, or raise a ValueError that names `key`."""
    if expected in (Duration, Command):
        try:
            return _duration(text) if expected is Duration else _command(text)
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
    if choices := _choices(expected):
        for word, value in choices.items():
            if _normalize(word) == _normalize(text):
                return value
    elif expected is str:
        return text
    else:
        kind, rules = get_args(expected)
        with suppress(ValueError, msgspec.ValidationError):
            return msgspec.convert(text if kind is str else _number(text, kind, rules), expected)
    has_variable = re.search(r"[$%{]\S|^~", text)
    advice = "; variables are not expanded, except {node} in a node's paths" if has_variable else ""
    raise ValueError(f"{key} must be {describe(expected)}, not {text[:100]!r}{advice}")


def describe(expected: Any) -> str:
    """Say what a value of this type may be, for errors and for docs/config.md."""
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


def _find_typo(text: bytes, error: ConfigError) -> str | None:
    """YAML fails some way after a typo, so describe the nearest one before the error."""
    is_utf16 = text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    lines = text.decode("utf-16" if is_utf16 else "utf-8-sig", "replace").splitlines()
    for number, line in reversed(list(enumerate(lines, 1))):
        for pattern, advice in _COMMON_TYPOS.items():
            if number in error.typo_lines and (match := re.match(pattern, line[:200])):
                return f"line {number}: {advice.format(*match.groups())}"
    return None


def _line_of(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def _compose(text: bytes) -> yaml.Node | None:
    """Parse the bytes, as UTF-8 or UTF-16. A base loader keeps "10:00" and "no" as text."""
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
            typo_lines=range(1, last + 1),
        ) from None
    if root and _expanded_size(root, {}) > _MAX_YAML_NODES:
        problem = f"its aliases expand to over {_MAX_YAML_NODES:,} values; nest fewer of them"
        raise ConfigError(root, problem)
    return root


def _expanded_size(node: yaml.Node, known: dict[int, int]) -> int:
    """Count the nodes, with each alias as all that it stands for."""
    if isinstance(node, yaml.ScalarNode):
        return 1
    if id(node) not in known:
        is_mapping = isinstance(node, yaml.MappingNode)
        children = itertools.chain.from_iterable(node.value) if is_mapping else node.value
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


class _KeyReader:
    """Matches the keys as typed to the schema, and suggests one for an unknown key."""

    def __init__(self, defaults: Section) -> None:
        self._fields = fields_of(defaults)
        self._spellings = {_normalize(key): key for key in self._fields}

    def read_top_level(self, key: yaml.Node, value: yaml.Node) -> Iterable[tuple[str, Setting]]:
        """Return the settings in one entry at the top of the file, by dotted key."""
        if _normalize(_text(key, "a key")) == _NODES:
            return [(_NODES, Setting(_mapping(value, _NODES, self._read_override), key))]
        return self._read("", key, value)

    def _read_override(self, key: yaml.Node, value: yaml.Node) -> Iterator[tuple[str, Setting]]:
        text = _text(key, f"a key of {_NODES}")
        if f"node.{text}" in self._fields and not isinstance(value, yaml.MappingNode):
            raise ConfigError(key, f"{_NODES} takes host lists; did you mean 'node.{text}'?")
        try:
            hosts = HostList(text)
        except ValueError as error:
            raise ConfigError(key, str(error)) from None
        settings = _mapping(value, text, functools.partial(self._read, ""))
        if name := settings.get("node.name"):
            raise ConfigError(name.key_node, f"{_NODES} goes by node.name, so it cannot set it")
        yield text, Setting((hosts, settings), key)

    def _read(self, prefix: str, key: yaml.Node, value: yaml.Node) -> Iterable[tuple[str, Setting]]:
        typed = _text(key, "a key")
        if not (name := self._spellings.get(_normalize(prefix + typed))):
            hint = self._hint(prefix, typed)
            raise ConfigError(key, f"unknown key {prefix + typed[:100]!r}; {hint}")
        field = self._fields[name]
        if not isinstance(field.default, Section):
            return [(name, Setting(_setting(field, value, name), key))]
        matches = self._keys_named(name)
        advice = f"; did you mean {matches}?" if matches else ""
        return _mapping(value, name, functools.partial(self._read, f"{name}."), advice).items()

    def _keys_named(self, typed: str) -> str:
        """List the keys, in any section, whose last part is that of `typed`."""
        last = _normalize(typed.rpartition(".")[2])
        return " or ".join(repr(k) for f, k in self._spellings.items() if f.endswith(f".{last}"))

    def _hint(self, prefix: str, typed: str) -> str:
        import difflib  # here, since every prolog imports this module

        if match := re.fullmatch(r"([\w.-]+) *[=:] *(.+)", typed):
            return "write `{}: {}`, with a colon and a space".format(*match.groups())
        if typed.isdigit():
            return "within braces a comma ends a value, unless that is in quotes"
        if matches := self._keys_named(typed):
            return f"did you mean {matches}?"
        if _normalize(typed) in (*self._spellings, _NODES):
            return "it belongs at the top level, so do not indent it"
        inside = [k.removeprefix(prefix) for k in (*self._fields, _NODES) if k.startswith(prefix)]
        if close := difflib.get_close_matches(typed.lower(), inside, n=1, cutoff=0.65):
            return f"did you mean {close[0]!r}?"
        if "[" in typed:
            return f"a host list belongs under `{_NODES}:`"
        return f"known keys: {', '.join(key for key in inside if '.' not in key)}"


def _mapping(node: yaml.Node, name: str, read: _ReadEntry, advice: str = "") -> dict[Any, Setting]:
    """Return what `read` makes of each entry, on top of what `<<` merges in."""
    if _is_empty(node):
        return {}
    if not isinstance(node, yaml.MappingNode):
        problem = f"{name} must hold `key: value` lines, indented and without dashes{advice}"
        raise ConfigError(node, problem, typo_lines=range(_line_of(node), node.end_mark.line + 2))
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
        remedy = "check the indentation, and put text with `: ` or brackets in quotes"
        raise ConfigError(node, f"{key} takes a single value; {remedy}")
    text: str = node.value.strip(" \n")
    if node.tag.startswith("!"):
        raise ConfigError(node, f"tags such as {node.tag} are not supported; write a plain value")
    if _CURLY_QUOTES.intersection(text):
        raise ConfigError(node, f"{key} has curly quotes; use straight ones")
    if not text.isprintable():
        raise ConfigError(node, f"{key} has an invisible character in {text[:100]!a}; delete it")
    return text


def _items(node: yaml.Node) -> list[yaml.Node]:
    return node.value if isinstance(node, yaml.SequenceNode) else [node]


def _is_plain(node: yaml.Node, *words: str) -> bool:
    """Return whether it is not in quotes, and is one of `words` if any are given."""
    is_plain = isinstance(node, yaml.ScalarNode) and not node.style
    return is_plain and (not words or node.value.lower() in words)


def _is_empty(node: yaml.Node) -> bool:
    return node.value in ("", []) or _is_plain(node, "null", "~")


def _normalize(word: str) -> str:
    """Make MaxTemperature, max-temperature and max_temperature the same."""
    return word.lower().replace("-", "").replace("_", "").replace(" ", "")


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


def _number(text: str, kind: type[float], rules: Meta) -> float:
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
        raise ValueError("it is not an integer")
    return round(number) if number < 1e18 else number
