"""The files that ship beside the code, and those that are written from them."""

import json
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

# By their keys in slurm.conf
HOOKS = {
    "Prolog": "prolog/resurge-prolog",
    "Epilog": "epilog/resurge-epilog",
    "HealthCheckProgram": "prolog/resurge-health-check",
}
UNITS = ("resurge-agent.service", "resurge-controller.service")
SIGNATURE = "# Written by `resurge install`, which replaces any change.\n"


def shipped(name: str) -> Path:
    """A file from conf/, prolog/, epilog/, examples/ or docs/runbooks/. A wheel has them too."""
    package = Path(__file__).parents[1]
    in_wheel = package / "shipped" / name
    return in_wheel if in_wheel.exists() else package.parent / name


def hook_path(key: str, config: Path) -> Path:
    return config.parent / "hooks" / Path(HOOKS[key]).name


def hook_text(key: str, python: Path, config: Path, site: str = "") -> str:
    """With absolute paths, since Slurm gives a hook no PATH. It runs `site` too."""
    values = {"PYTHON": str(python), "CONFIG": str(config), "SITE": site}
    text = shipped(HOOKS[key]).read_text().replace("\n", f"\n{SIGNATURE}", 1)
    return re.sub(
        r"(?m)^(PYTHON|CONFIG|SITE)=.*", lambda m: f"{m[1]}={shlex.quote(values[m[1]])}", text
    )


def unit_text(name: str, python: Path, config: Path) -> str:
    start = re.compile(r"(?m)^ExecStart=\S+ (.*) \S+$")
    first, last = _for_systemd(python), _for_systemd(config).replace("$", "$$")
    text = shipped(f"conf/{name}").read_text()
    return SIGNATURE + start.sub(lambda m: f"ExecStart={first} {m[1]} {last}", text)


def _for_systemd(path: Path) -> str:
    return _quoted(str(path)).replace("%", "%%")


def _quoted(text: str) -> str:
    """JSON's quoting is also YAML's and systemd's."""
    return text if re.fullmatch(r"[\w/][\w/.{}-]*", text) else json.dumps(text, ensure_ascii=False)


def config_text(values: Mapping[str, str]) -> str:
    """The commented config, with other values for some keys, such as "slurm.conf"."""
    text = shipped("conf/resurge.yaml").read_text()
    text = text.replace("Every value below is the default.", "Most values are the defaults.")
    lines, section = [], ""
    for line in text.splitlines():
        if match := re.match(r"(  )?(\w+):", line):
            section = section if match[1] else match[2]
            if value := values.get(f"{section}.{match[2]}" if match[1] else section):
                line = f"{match[0]} {_quoted(value)}"
        lines.append(f"{line}\n")
    return "".join(lines)
