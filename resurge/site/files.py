"""Finds the files that ship with Resurge, and fills in the hooks, units and config from them."""

import json
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

HOOKS = {  # by their keys in slurm.conf
    "Prolog": "prolog/resurge-prolog",
    "Epilog": "epilog/resurge-epilog",
    "HealthCheckProgram": "prolog/resurge-health-check",
}
UNITS = ("resurge-agent.service", "resurge-controller.service")
SIGNATURE = "# Written by `resurge install`, which replaces any change.\n"


def shipped_path(name: str) -> Path:
    """Return the path of a file from conf/, prolog/, epilog/, examples/ or docs/runbooks/."""
    package = Path(__file__).parents[1]
    in_wheel = package / "shipped" / name
    return in_wheel if in_wheel.exists() else package.parent / name


def hook_path(key: str, config: Path) -> Path:
    """Return where the hook for a slurm.conf key is installed, beside the config file."""
    return config.parent / "hooks" / Path(HOOKS[key]).name


def hook_text(key: str, python: Path, config: Path, chained: str = "") -> str:
    """Return a hook's script, with absolute paths, since Slurm gives a hook no PATH."""
    values = {"PYTHON": str(python), "CONFIG": str(config), "SITE": chained}
    text = shipped_path(HOOKS[key]).read_text().replace("\n", f"\n{SIGNATURE}", 1)
    return re.sub(
        r"(?m)^(PYTHON|CONFIG|SITE)=.*", lambda m: f"{m[1]}={shlex.quote(values[m[1]])}", text
    )


def unit_text(name: str, python: Path, config: Path) -> str:
    """Return a systemd unit that runs this Python with this config file."""
    start = re.compile(r"(?m)^ExecStart=\S+ (.*) \S+$")
    program, argument = (_quoted(str(path)).replace("%", "%%") for path in (python, config))
    argument = argument.replace("$", "$$")
    text = shipped_path(f"conf/{name}").read_text()
    return SIGNATURE + start.sub(lambda m: f"ExecStart={program} {m[1]} {argument}", text)


def _quoted(text: str) -> str:
    """Quote text if it needs it. JSON's quoting also works in YAML and in systemd units."""
    return text if re.fullmatch(r"[\w/][\w/.{}-]*", text) else json.dumps(text, ensure_ascii=False)


def config_text(values: Mapping[str, str]) -> str:
    """Return the commented config file, with new values for some keys, such as "slurm.conf"."""
    text = shipped_path("conf/resurge.yaml").read_text()
    text = text.replace("Every value below is the default.", "Most values are the defaults.")
    lines, section = [], ""
    for line in text.splitlines():
        if match := re.match(r"(  )?(\w+):", line):
            section = section if match[1] else match[2]
            if value := values.get(f"{section}.{match[2]}" if match[1] else section):
                line = f"{match[0]} {_quoted(value)}"
        lines.append(f"{line}\n")
    return "".join(lines)
