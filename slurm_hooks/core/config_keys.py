"""From YAML's nodes to settings, with an error that names the line and the remedy."""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, get_args, get_origin

import msgspec
import yaml

from slurm_hooks.core.config_text import ConfigError, line_of
from slurm_hooks.core.config_values import NO_LIMIT, folded, parse_value
from slurm_hooks.core.hosts import Hosts
from slurm_hooks.core.sections import Command, Section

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
_ReadLine = Callable[[yaml.Node, yaml.Node], Iterable[tuple[Any, Setting]]]


def read_settings(
    defaults: Section, root: yaml.Node | None
) -> tuple[Settings, list[tuple[Hosts, Settings]]]:
    """Return those for all hosts, and those under `nodes` in their order.

    Every host reads all of them, so a mistake shows wherever the file is tried.
    """
    reader = _Reader(defaults)

    def read_hosts(key: yaml.Node, value: yaml.Node) -> Iterator[tuple[str, Setting]]:
        text = _text(key, f"a key of {_NODES}")
        if f"node.{text}" in reader.fields and not isinstance(value, yaml.MappingNode):
            raise ConfigError(key, f"{_NODES} takes host lists; did you mean 'node.{text}'?")
        try:
            hosts = Hosts(text)
        except ValueError as error:
            raise ConfigError(key, str(error)) from None
        settings = _mapping(value, text, functools.partial(reader.read, ""))
        if name := settings.get("node.name"):
            raise ConfigError(name.key_node, f"{_NODES} goes by node.name, so it cannot set it")
        yield text, Setting((hosts, settings), key)

    def read(key: yaml.Node, value: yaml.Node) -> Iterable[tuple[str, Setting]]:
        if folded(_text(key, "a key")) == _NODES:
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


class _Reader:
    def __init__(self, defaults: Section) -> None:
        self.fields = fields_of(defaults)
        self._spellings = {folded(key): key for key in self.fields}

    def read(self, prefix: str, key: yaml.Node, value: yaml.Node) -> Iterable[tuple[str, Setting]]:
        typed = _text(key, "a key")
        if not (name := self._spellings.get(folded(prefix + typed))):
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
        last = folded(typed.rpartition(".")[2])
        return " or ".join(repr(k) for f, k in self._spellings.items() if f.endswith(f".{last}"))

    def _hint(self, prefix: str, typed: str) -> str:
        import difflib  # here, since every prolog imports this module

        if match := re.fullmatch(r"([\w.-]+) *[=:] *(.+)", typed):
            return "write `{}: {}`, with a colon and a space".format(*match.groups())
        if typed.isdigit():
            return "within braces a comma ends a value, unless that is in quotes"
        if homes := self._homes(typed):
            return f"did you mean {homes}?"
        if folded(typed) in (*self._spellings, _NODES):
            return "it belongs at the top level, so do not indent it"
        inside = [key.removeprefix(prefix) for key in self.fields if key.startswith(prefix)]
        inside += [_NODES] * (not prefix)
        if close := difflib.get_close_matches(typed.lower(), inside, n=1, cutoff=0.65):
            return f"did you mean {close[0]!r}?"
        if "[" in typed:
            return f"a host list belongs under `{_NODES}:`"
        return f"known keys: {', '.join(key for key in inside if '.' not in key)}"


def _mapping(node: yaml.Node, name: str, read: _ReadLine, advice: str = "") -> dict[Any, Setting]:
    """What `read` makes of each line, over what `<<` merges in."""
    if _is_empty(node):
        return {}
    if not isinstance(node, yaml.MappingNode):
        raise ConfigError(
            node,
            f"{name} must hold `key: value` lines, indented and without dashes{advice}",
            suspects=range(line_of(node), node.end_mark.line + 2),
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
                first = line_of(own[key].key_node)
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
        return None if _is_empty(node) or word in NO_LIMIT else _value(parts[0], node, key)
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
