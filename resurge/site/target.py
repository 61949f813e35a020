"""Describes the host or node image that Resurge is installed on."""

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
from slurm_hooks.node.self_report import local_nodes
from slurm_hooks.slurm.client import Slurm, SlurmError
from slurm_hooks.slurm.settings import Version, installed_version

HOST_ROOT = Path("/")
UNITS_DIR = Path("/etc/systemd/system")

_OLDEST_SLURM = (22, 5)  # the first with DeferBatch, and to ship included files
_CONF_CACHE = Path("/run/slurm/conf")  # where configless Slurm keeps its copies
_DEFAULT_CONFS = (Path("/etc/slurm/slurm.conf"), Path("/usr/local/etc/slurm.conf"))
_HOOK_PATH = ("/usr/bin", "/usr/local/bin", "/bin")


@dataclass(frozen=True)
class InstallTarget:
    """Describes one installation. Its paths are as the target sees them, without `root`."""

    config: Path
    python: Path
    slurm_conf: Path
    version: Version
    units: Path
    site: SiteConf
    root: Path = HOST_ROOT
    local_nodes: list[str] = field(default_factory=list)  # the Slurm nodes on this host
    config_values: dict[str, str] = field(default_factory=dict)  # for a new config file

    @property
    def has_cached_conf(self) -> bool:
        """Tell whether its slurm.conf is only the copy that a configless slurmctld has sent."""
        return _is_cached(self.slurm_conf)


def locate(root: Path, path: Path) -> Path:
    """Return where the target's `path` lies on this host, and refuse links out of `root`."""
    located = root / path.relative_to("/")
    if not Path(os.path.realpath(located)).is_relative_to(os.path.realpath(root)):
        raise ResurgeError(
            f"a link leads {located} out of {root}; make it relative, or install in a chroot"
        )
    return located


def current_config(root: Path = HOST_ROOT) -> Config:
    """Load the target's config, or return the one that a new install would get."""
    path = locate(root, config_path())
    return load_config(path) if path.exists() else Config(mode="observe")


def find_target(config: Config, root: Path, units: Path, version: Version | None) -> InstallTarget:
    """Inspect the host or image, and raise a ResurgeError if Resurge cannot be installed there."""
    if re.search(r'[\]\[*?"\\\0-\x1f]', str(config_path())):
        raise ResurgeError(
            f"slurm.conf cannot name hooks beside {str(config_path())!r}; "
            "choose a --config without wildcards, quotation marks and backslashes"
        )
    slurm_conf, site = find_slurm_conf(config, root)
    version = version or _installed_version(config)
    if version < _OLDEST_SLURM:
        raise ResurgeError(f"Slurm {format_version(version)} is too old; use 22.05 or later")
    python = Path(sys.executable)
    if python.is_relative_to(root):
        python = HOST_ROOT / python.relative_to(root)
    nodes = local_nodes(config) if root == HOST_ROOT else []
    values = _config_values(config, slurm_conf, nodes)
    return InstallTarget(
        config_path(), python, slurm_conf, version, units, site, root, nodes, values
    )


def find_slurm_conf(config: Config, root: Path) -> tuple[Path, SiteConf]:
    """Read the image's slurm.conf, or else this host's. Only an image may do without any."""
    named = config.slurm.conf or os.environ.get("SLURM_CONF")
    candidates = (
        [Path(named).absolute()] if named else [*_DEFAULT_CONFS, _CONF_CACHE / "slurm.conf"]
    )
    for base in (root, HOST_ROOT):
        for path in candidates:
            if locate(base, path).exists():
                return path, read_site_conf(path, partial(locate, base))
    if named or root == HOST_ROOT:
        raise ResurgeError(f"there is no {candidates[0]}; set SLURM_CONF to your slurm.conf")
    return candidates[0], SiteConf()


def format_version(version: Version) -> str:
    """Format a Slurm release, such as "22.05"."""
    return f"{version[0]}.{version[1]:02}"


def resurge_command(arguments: str) -> str:
    """Return a `resurge` command to paste, which needs neither PATH nor RESURGE_CONFIG."""
    program = Path(sysconfig.get_path("scripts"), "resurge")
    start = [str(program)] if program.exists() else [sys.executable, "-m", "resurge"]
    config = [] if config_path() == DEFAULT_PATH else [f"--config={config_path()}"]
    return f"{shlex.join([*start, *config])} {arguments}"


def _is_cached(slurm_conf: Path) -> bool:
    return slurm_conf.parent == _CONF_CACHE or slurm_conf.parent.name == "conf-cache"


def _installed_version(config: Config) -> Version:
    try:
        return installed_version(Slurm(config.slurm))
    except SlurmError as error:
        raise ResurgeError(f"{error}, or name the release with --slurm-version") from None


def _config_values(config: Config, slurm_conf: Path, nodes: list[str]) -> dict[str, str]:
    """Return what a new config must say, as hooks and daemons lack the admin's environment."""
    values = {"mode": "observe"}
    if os.environ.get("SLURM_CONF") and not (
        slurm_conf in _DEFAULT_CONFS or _is_cached(slurm_conf)
    ):
        values["slurm.conf"] = str(slurm_conf)
    with suppress(SlurmError):
        bin_dir = str(Path(Slurm(config.slurm).command("scontrol")).absolute().parent)
        if bin_dir not in _HOOK_PATH:
            values["slurm.bin_dir"] = bin_dir
    if len(nodes) > 1:
        values["node.run_dir"] = f"{config.node.run_dir}/{{node}}"
    return values
