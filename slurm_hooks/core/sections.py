"""From YAML to typed sections, with an error that names the line and the remedy."""

import difflib
import shlex
from typing import Any, NewType, TypeVar, get_args, get_origin

import msgspec
import yaml

from slurm_hooks.core.durations import parse_duration

Duration = NewType("Duration", float)  # seconds, written with a unit
Command = NewType("Command", str)  # quoted as for a shell, which does not run it


class Section(msgspec.Struct, frozen=True):
    pass


S = TypeVar("S", bound=Section)


def read_section(section: type[S], node: yaml.Node | None, prefix: str) -> S:
    if node is None or node.value == "":
        return section()
    if not isinstance(node, yaml.MappingNode):
        raise _mistake(node, f"{prefix.rstrip('.') or 'the file'} must hold `key: value` lines")
    fields = {field.name: field for field in msgspec.structs.fields(section)}
    values: dict[str, Any] = {}
    for key_node, value_node in node.value:
        key = str(key_node.value)
        if key not in fields:
            close = difflib.get_close_matches(key.lower(), fields, n=1)
            advice = f"did you mean {close[0]!r}?" if close else f"known keys: {', '.join(fields)}"
            raise _mistake(key_node, f"unknown key {prefix + key!r}; {advice}")
        if key in values:
            raise _mistake(key_node, f"{prefix + key} is set twice; keep one")
        field = fields[key]
        if isinstance(field.default, Section):
            values[key] = read_section(field.type, value_node, f"{prefix}{key}.")
        else:
            values[key] = _value(field.type, value_node, prefix + key)
    return section(**values)


def _value(expected: Any, node: yaml.Node, key: str) -> Any:
    kind, parts = get_origin(expected), get_args(expected)
    if type(None) in parts:
        return None if node.value == "" else _value(parts[0], node, key)
    if kind in (tuple, dict) and node.value == "":
        return kind()
    if kind is tuple:
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        return tuple(_value(parts[0], item, f"each of {key}") for item in items)
    if kind is dict:
        if not isinstance(node, yaml.MappingNode):
            raise _mistake(node, f"{key} must hold `key: value` lines")
        return {
            _value(parts[0], name, f"a key of {key}"): _value(parts[1], item, f"{key}.{name.value}")
            for name, item in node.value
        }
    if not isinstance(node, yaml.ScalarNode):
        raise _mistake(node, f"{key} takes a single value")
    try:
        if expected is Duration:
            return Duration(parse_duration(node.value))
        if expected is Command:
            return _command(node.value)
        return msgspec.convert(node.value, expected, strict=False)
    except msgspec.ValidationError:
        wanted = _describe(msgspec.inspect.type_info(expected))
        raise _mistake(node, f"{key} must be {wanted}, not {node.value!r}") from None
    except ValueError as error:
        raise _mistake(node, f"{key}: {error}") from None


def _command(text: str) -> Command:
    if not shlex.split(text):
        raise ValueError("the command is empty; name a program")
    return Command(text)


def _describe(expected: msgspec.inspect.Type) -> str:
    match expected:
        case msgspec.inspect.LiteralType(values=values):
            return " or ".join(map(str, values))
        case msgspec.inspect.EnumType(cls=choices):
            return f"one of {', '.join(choice.value for choice in choices)}"
        case msgspec.inspect.IntType(ge=least, le=most):
            return f"a whole number from {least} " + (f"to {most}" if most else "up")
        case msgspec.inspect.StrType():
            return "an absolute path"  # no other text has a rule
        case msgspec.inspect.FloatType(gt=low, lt=high):
            return f"a number between {low} and {high}"
    return "true or false"


def _mistake(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
