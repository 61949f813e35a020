"""Where an installation goes, and what it finds there."""

import os
import re
import shlex
import sys
import sysconfig
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from resurge.site.slurm_conf import SiteConf, read_site_conf
from slurm_hooks.core.config import DEFAULT_PATH, Config, config_path, load_config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.node.config_drift import local_nodes
from slurm_hooks.slurm.client import Slurm, SlurmError
from slurm_hooks.slurm.settings import Version, installed_version

HOST_ROOT = Path("/")
UNITS_DIR = Path("/etc/systemd/system")

_OLDEST_SLURM = (22, 5)  # the first with DeferBatch, and to ship included files
_CACHE = Path("/run/slurm/conf")  # where configless Slurm keeps its copies
_USUAL_CONFS = (Path("/etc/slurm/slurm.conf"), Path("/usr/local/etc/slurm.conf"))
_SEARCHED_BY_HOOKS = ("/usr/bin", "/usr/local/bin", "/bin")


@dataclass(frozen=True)
class Target:
    """Its paths are as the target will see them, so without `root`."""

    config: Path
    python: Path
    slurm_conf: Path
    version: Version
    units: Path
    site: SiteConf
    root: Path = HOST_ROOT
    nodes: list[str] = field(default_factory=list)  # that this host is
    config_values: dict[str, str] = field(
        default_factory=dict
    )  # for a config that is yet to be made

    @property
    def has_cached_conf(self) -> bool:
        """Whether its slurm.conf is only a copy, which slurmctld has sent."""
        return _is_copy(self.slurm_conf)


def locate(root: Path, path: Path) -> Path:
    """Where the target's `path` is on this host."""
    located = root / path.relative_to("/")
    if not Path(os.path.realpath(located)).is_relative_to(os.path.realpath(root)):
        raise ResurgeError(
            f"a link leads {located} out of {root}; make it relative, or install in a chroot"
        )
    return located


def current_config(root: Path = HOST_ROOT) -> Config:
    path = locate(root, config_path())
    return load_config(path) if path.exists() else Config(mode="observe")


def find_target(config: Config, root: Path, units: Path, version: Version | None) -> Target:
    if re.search(r'[\]\[*?"\\\0-\x1f]', str(config_path())):
        raise ResurgeError(
            f"slurm.conf cannot name hooks beside {str(config_path())!r}; "
            "choose a --config without wildcards, quotation marks and backslashes"
        )
    slurm_conf, site = find_slurm_conf(config, root)
    version = version or _version_here(config)
    if version < _OLDEST_SLURM:
        raise ResurgeError(
            f"Slurm {format_version(version)} is too old; Resurge needs 22.05 or later"
        )
    python = Path(sys.executable)
    if python.is_relative_to(root):
        python = HOST_ROOT / python.relative_to(root)
    nodes = local_nodes(config) if root == HOST_ROOT else []
    values = _new_values(config, slurm_conf, nodes)
    return Target(config_path(), python, slurm_conf, version, units, site, root, nodes, values)


def find_slurm_conf(config: Config, root: Path) -> tuple[Path, SiteConf]:
    """An image's own, or else this host's. Only for staging may there be none."""
    named = config.slurm.conf or os.environ.get("SLURM_CONF")
    candidates = [Path(named).absolute()] if named else [*_USUAL_CONFS, _CACHE / "slurm.conf"]
    for top in (root, HOST_ROOT):
        for path in candidates:
            if locate(top, path).exists():
                return path, read_site_conf(path, partial(locate, top))
    if named or root == HOST_ROOT:
        raise ResurgeError(f"there is no {candidates[0]}; set SLURM_CONF to your slurm.conf")
    return candidates[0], SiteConf()


def format_version(version: Version) -> str:
    return f"{version[0]}.{version[1]:02}"


def resurge_command(arguments: str) -> str:
    """A line to paste, which needs neither PATH nor RESURGE_CONFIG."""
    program = Path(sysconfig.get_path("scripts"), "resurge")
    start = [str(program)] if program.exists() else [sys.executable, "-m", "resurge"]
    config = [f"--config={config_path()}"] * (config_path() != DEFAULT_PATH)
    return f"{shlex.join([*start, *config])} {arguments}"


def _is_copy(slurm_conf: Path) -> bool:
    return slurm_conf.parent == _CACHE or slurm_conf.parent.name == "conf-cache"


def _version_here(config: Config) -> Version:
    try:
        return installed_version(Slurm(config.slurm))
    except SlurmError as error:
        raise ResurgeError(f"{error}, or name the release with --slurm-version") from None


def _new_values(config: Config, slurm_conf: Path, nodes: list[str]) -> dict[str, str]:
    """Hooks and daemons have none of the admin's environment, so the config must say it all."""
    values = {"mode": "observe"}
    if os.environ.get("SLURM_CONF") and not (slurm_conf in _USUAL_CONFS or _is_copy(slurm_conf)):
        values["slurm.conf"] = str(slurm_conf)
    with suppress(SlurmError):
        folder = str(Path(Slurm(config.slurm).command("scontrol")).absolute().parent)
        values |= {} if folder in _SEARCHED_BY_HOOKS else {"slurm.bin_dir": folder}
    if len(nodes) > 1:
        values["node.run_dir"] = f"{config.node.run_dir}/{{node}}"
    return values
