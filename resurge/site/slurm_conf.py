"""Reads a site's slurm.conf, and writes resurge.conf: the fragment that slurm.conf includes.

The site's own lines stay where they are, and the fragment's come last and override them. So the
site's settings can always be read afresh, and nothing has to remember them.
"""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from resurge.site.files import HOOKS, SIGNATURE, hook_path, shipped_path
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.slurm.settings import Version

FRAGMENT = "resurge.conf"  # configless Slurm ships an included file only under a bare name
INCLUDE = f"Include {FRAGMENT}"

_MAX_DEPTH = 20
_PAIR = re.compile(r'([\w.]+)\s*=\s*(?:"([^"]*)"|(\S+))')
_MULTI_PROLOG_VERSION = (24, 5)


@dataclass
class SiteConf:
    """Holds the settings in a site's slurm.conf and its includes, apart from Resurge's."""

    values: dict[str, list[str]] = field(default_factory=dict)  # by the key in lower case
    including_file: Path | None = None  # the file with Resurge's Include line
    included_as: str = ""
    keys_after_include: set[str] = field(default_factory=set)

    def all(self, key: str) -> list[str]:
        """Return each value that a key is given, in order."""
        return self.values.get(key.lower(), [])

    def last(self, key: str) -> str:
        """Return the value of a key that is in force, or ""."""
        return next(reversed(self.all(key)), "")

    @property
    def is_configless(self) -> bool:
        """Whether nodes fetch their config from slurmctld."""
        return "enable_configless" in self.last("SlurmctldParameters").lower()

    @property
    def runs_health_check(self) -> bool:
        """Whether Slurm already runs its HealthCheckProgram, at an interval or at start-up."""
        has_interval = bool(self.last("HealthCheckInterval").strip("0"))
        return has_interval or "_only" in self.last("HealthCheckNodeState").lower()


def read_site_conf(conf: Path, locate: Callable[[Path], Path] = Path) -> SiteConf:
    """Parse slurm.conf. `locate` maps each path to this host, for a node image."""
    site = SiteConf()

    def read(path: Path, depth: int) -> None:
        if depth > _MAX_DEPTH:
            raise ResurgeError(f"{path} includes itself; fix its Include lines")
        for line in _logical_lines(locate(path)):
            if not (include := re.match(r"(?i)\s*include\s+(\S+)", line)):
                for key, quoted, bare in _PAIR.findall(line):
                    site.values.setdefault(key.lower(), []).append(quoted or bare)
                    if site.including_file:
                        site.keys_after_include.add(key.lower())
            elif Path(include[1]).name == FRAGMENT:
                site.including_file, site.included_as = path, include[1]
            elif "*" not in include[1]:  # Slurm takes no glob here
                name = include[1].replace("%c", site.last("ClusterName").lower())
                read(conf.parent / name, depth + 1)

    read(conf, 0)
    return site


def _logical_lines(path: Path) -> Iterator[str]:
    """Yield lines as Slurm reads them: comments go first, then continuations, then escapes."""
    try:
        text = path.read_text(errors="surrogateescape")
    except OSError as error:
        raise ResurgeError(
            f"cannot read {path}: {error.strerror}; Resurge must read all of slurm.conf "
            "to keep the site's settings"
        ) from None
    text = re.sub(r"(\\.)|#.*", lambda match: match[1] or "", text)
    for line in re.sub(r"\\[ \t]*\n", "", text).split("\n"):
        yield re.sub(r"\\(.)", r"\1", line)


def chained_program(key: str, site: SiteConf, version: Version, conf: Path) -> str:
    """Return the site's program that Resurge's hook replaces and so must call, or ""."""
    program = site.last(key)
    if not program or Path(program).name == Path(HOOKS[key]).name:
        return ""
    if key == "HealthCheckProgram":
        return program if site.runs_health_check else ""
    if version >= _MULTI_PROLOG_VERSION:
        return ""
    if site.is_configless and not program.startswith("/"):
        raise ResurgeError(
            f"Slurm would no longer ship {key}={program} to the nodes; "
            "copy it there, and name it in slurm.conf by an absolute path"
        )
    return str(conf.parent / program)


def overridden_keys(site: SiteConf, version: Version, config: Path) -> list[str]:
    """Return the fragment's keys that the site overrides after the Include line."""
    added = ("Prolog", "Epilog") if version >= _MULTI_PROLOG_VERSION else ()
    keys = (line.partition("=")[0] for line in fragment_text(site, version, config).splitlines())
    return [key for key in keys if key.lower() in site.keys_after_include and key not in added]


def preemption_signal(version: Version) -> tuple[str, str]:
    """Return the key and flag that signal a preempted job. An old Slurm dies of the new key."""
    if version >= (23, 2):
        return "PreemptParameters", "send_user_signal"
    return "SlurmctldParameters", "preempt_send_user_signal"


def _merge_flags(flags: str, wanted: Sequence[str]) -> str:
    """Add the missing flags of `wanted` to a comma-separated list."""
    present = [flag for flag in flags.split(",") if flag]
    known = {flag.lower() for flag in present}
    return ",".join(present + [flag for flag in wanted if flag.lower() not in known])


def fragment_text(site: SiteConf, version: Version, config: Path) -> str:
    """Return resurge.conf: conf/slurm.conf, adapted to this Slurm and this site's settings."""

    def adapt(line: re.Match[str]) -> str:
        key, value = line.groups()
        if key == "PreemptParameters":
            key, value = preemption_signal(version)
        if key in HOOKS:
            value = str(hook_path(key, config))
        elif key == "HealthCheckInterval":
            value = site.last(key) if site.runs_health_check else value
        else:
            value = _merge_flags(site.last(key), value.split(","))
        is_added = key in HOOKS and version >= _MULTI_PROLOG_VERSION
        if value == site.last(key) or (is_added and value in site.all(key)):
            return f"# {key} stays as it is in slurm.conf."
        value = re.sub(r"[#\\]", r"\\\g<0>", value)
        return f'{key}="{value}"' if re.search(r"\s", value) else f"{key}={value}"

    lines = shipped_path("conf/slurm.conf").read_text().partition("\n")[2]
    header = f"{SIGNATURE}# Keep `{INCLUDE}` at the end of slurm.conf.\n"
    return header + re.sub(r"(?m)^(\w+)=(.*)", adapt, lines)


def add_include_command(conf: Path) -> str:
    """Return the command that appends the Include line, even after an unterminated last line."""
    return f"sed -i --follow-symlinks '$a {INCLUDE}' {shlex.quote(str(conf))}"


def remove_include_command(conf: Path) -> str:
    """Return the shell command that deletes the Include line."""
    return f"sed -i --follow-symlinks '/^\\s*include.*{FRAGMENT}/Id' {shlex.quote(str(conf))}"
