"""The config file. conf/resurge.yaml explains each key."""

import difflib
import os
import socket
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import yaml

from slurm_hooks.core.durations import parse_duration
from slurm_hooks.core.errors import ResurgeError

DEFAULT_PATH = Path("/etc/resurge/resurge.yaml")
MAX_BYTES = 1 << 20


class Duration(float):
    """Seconds, written with a unit."""


class Section(msgspec.Struct, frozen=True):
    pass


class SlurmConfig(Section, frozen=True):
    bin_dir: str = ""
    conf: str = ""
    timeout: Duration = Duration(20)


class NodeConfig(Section, frozen=True):
    name: str = ""
    address: str = ""
    gpus: Annotated[int, msgspec.Meta(ge=0)] = 0
    kernel_log: str = "/dev/kmsg"
    run_dir: str = "/run/resurge"
    probe_timeout: Duration = Duration(10)
    check_interval: Duration = Duration(30)

    @property
    def slurm_name(self) -> str:
        return self.name or os.environ.get("SLURMD_NODENAME") or socket.gethostname().split(".")[0]

    def path(self, template: str) -> Path:
        return Path(template.replace("{node}", self.slurm_name))


class BreakerConfig(Section, frozen=True):
    max_drains: Annotated[int, msgspec.Meta(ge=1)] = 8
    window: Duration = Duration(600)
    max_share: Annotated[float, msgspec.Meta(gt=0, lt=1)] = 0.25


class ControllerConfig(Section, frozen=True):
    enabled: bool = False
    ledger: str = "/var/lib/resurge/ledger.db"
    poll_interval: Duration = Duration(2)


class CheckpointConfig(Section, frozen=True):
    gpu_hours_between_failures: Annotated[int, msgspec.Meta(ge=1)] = 150_000


class Config(Section, frozen=True):
    mode: Literal["enforce", "observe"] = "enforce"
    slurm: SlurmConfig = SlurmConfig()
    node: NodeConfig = NodeConfig()
    breaker: BreakerConfig = BreakerConfig()
    controller: ControllerConfig = ControllerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()


def load_config(path: str | Path | None = None) -> Config:
    """Read `path`, else $RESURGE_CONFIG, else the default file. With none, only observe."""
    chosen = Path(path or os.environ.get("RESURGE_CONFIG") or DEFAULT_PATH)
    try:
        with chosen.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        if chosen == DEFAULT_PATH and isinstance(error, FileNotFoundError):
            return Config(mode="observe")
        raise ResurgeError(
            f"cannot read the config file {chosen}: {error.strerror}; "
            "check --config and RESURGE_CONFIG"
        ) from None
    if len(text) > MAX_BYTES:
        raise ResurgeError(f"{chosen} is over 1 MiB, too big for a config file; check the path")
    try:
        # Nodes keep their line numbers, and BaseLoader keeps "10:00" and "no" as text.
        return _section(Config, yaml.compose(text, Loader=yaml.BaseLoader), prefix="")
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        ours = type(error) is yaml.MarkedYAMLError
        advice = "" if ours else "; write `key: value` lines, indented with spaces"
        raise ResurgeError(f"{chosen}, line {line}: {error.problem}{advice}") from None
    except (yaml.YAMLError, RecursionError):
        raise ResurgeError(f"{chosen} is not YAML text; save it as UTF-8") from None


S = TypeVar("S", bound=Section)


def _section(section: type[S], node: yaml.Node | None, prefix: str) -> S:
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
            values[key] = _section(field.type, value_node, f"{prefix}{key}.")
        else:
            values[key] = _value(field.type, value_node, prefix + key)
    return section(**values)


def _value(expected: Any, node: yaml.Node, key: str) -> Any:
    if not isinstance(node, yaml.ScalarNode):
        raise _mistake(node, f"{key} takes a single value")
    try:
        if expected is Duration:
            return Duration(parse_duration(node.value))
        return msgspec.convert(node.value, expected, strict=False)
    except msgspec.ValidationError:
        wanted = _describe(msgspec.inspect.type_info(expected))
        raise _mistake(node, f"{key} must be {wanted}, not {node.value!r}") from None
    except ValueError as error:
        raise _mistake(node, f"{key}: {error}") from None


def _describe(expected: msgspec.inspect.Type) -> str:
    match expected:
        case msgspec.inspect.LiteralType(values=values):
            return " or ".join(map(str, values))
        case msgspec.inspect.IntType(ge=least):
            return f"a whole number from {least} up"
        case msgspec.inspect.FloatType(gt=low, lt=high):
            return f"a number between {low} and {high}"
    return "true or false"


def _mistake(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
