"""Starts and stops a private cluster: real Slurm and real Resurge, over simulated GPUs."""

import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import yaml

from resurge.sandbox.hardware import SimulatedHardware
from resurge.sandbox.layout import BIN_DIR, NODES, find_program, variables, write_cluster
from resurge.sandbox.machine import Daemons, Machine, power_on_all
from resurge.site.run_watcher import wait_until
from slurm_hooks.core.config import Config, load_config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.files import atomic_write
from slurm_hooks.slurm.client import Slurm, SlurmError

_MARKER = "resurge-sandbox"  # this file holds the short path by which the daemons know the sandbox
_START_SECONDS = 60
_RESURGE = (sys.executable, "-m", "resurge")


class Sandbox:
    """Controls the cluster in one directory. Any process may do so: all state is in files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()

    def up(self, *, bare: bool = False, **sections: Mapping[str, object]) -> None:
        """Start a new cluster. A `bare` one has no hooks, agents or controller.

        `sections` are config keys, as for `configure`.
        """
        for program in ("munged", "slurmctld", "slurmd", "squeue"):
            find_program(program)  # before anything is written
        self._prepare_directory()
        # Daemons get a symlink: socket paths must be short, and slurm.conf cannot quote a path.
        short = Path(tempfile.mkdtemp(prefix="resurge-", dir="/tmp"))
        short.chmod(0o755)
        (short / "s").symlink_to(self.folder)
        (self.folder / _MARKER).write_text(str(short / "s"))
        try:
            write_cluster(self._short_path, bare)
            if sections:
                self.configure(**sections)
            self._start_head()
            self.power_on(*NODES)
            logs = f"{self.folder}/*/*.log"
            wait_until(self._is_ready, f"the sandbox to start; see {logs}", _START_SECONDS)
        except BaseException:
            self.down()
            raise

    def down(self) -> None:
        """Kill every process of the sandbox, jobs included. Its directory and logs stay."""
        root = self._short_path
        for name in (*NODES, "head"):
            self.machine(name).power_off()
        if root.is_symlink():
            root.unlink()
            root.parent.rmdir()

    @property
    def slurm(self) -> Slurm:
        """Return a client for the sandbox's Slurm."""
        return Slurm(self.config.slurm)

    @property
    def config(self) -> Config:
        """Read the sandbox's resurge.yaml."""
        return load_config(self._short_path / "resurge.yaml")

    @property
    def environment(self) -> dict[str, str]:
        """Return our environment as it would be after `. DIR/env`, outside any other job."""
        own = {k: v for k, v in os.environ.items() if not re.match("SLURM|SBATCH_|SRUN_", k)}
        path = f"{BIN_DIR}:{os.environ.get('PATH', os.defpath)}"
        return own | variables(self._short_path) | {"PATH": path}

    def configure(self, **sections: Mapping[str, object]) -> None:
        """Set config keys, by section. It is atomic, since hooks and agents may be reading."""
        path = self.folder / "resurge.yaml"
        config = yaml.safe_load(path.read_text())
        config |= {name: config.get(name, {}) | dict(keys) for name, keys in sections.items()}
        atomic_write(path, yaml.safe_dump(config).encode())

    def require_up(self) -> None:
        """Raise ResurgeError unless the sandbox is running."""
        if not (self._short_path.is_symlink() and self.machine("head").is_on):
            raise ResurgeError(f"the sandbox is down; run `resurge sandbox up {self.folder}`")

    def machine(self, name: str) -> Machine:
        """Return a node's machine, or "head", which runs slurmctld and the controller."""
        return Machine(self.folder / name)

    def hardware(self, node: str) -> SimulatedHardware:
        """Return a node's simulated hardware."""
        if node not in NODES:
            raise ResurgeError(f"the sandbox has no node {node!r}; it has {', '.join(NODES)}")
        return SimulatedHardware(self.folder / node)

    def power_on(self, *nodes: str) -> None:
        """Start each node's slurmd and, unless the sandbox is bare, its agent."""
        machines = {str(self.folder / node): self._daemons_of(node) for node in nodes}
        power_on_all(machines, self.environment)

    def _daemons_of(self, node: str) -> Daemons:
        slurmd = self._on_loopback(f"SLURMD_NODENAME={node}", find_program("slurmd"))
        # The real machine's uptime would not tell Slurm of a simulated reboot.
        if_rebooted = 'exec "$@" $(rm rebooted 2>/dev/null && echo -b)'
        daemons = {"slurmd": ["/bin/sh", "-c", if_rebooted, "-", *slurmd, "-D", "-N", node]}
        if self._has_resurge:
            daemons["agent"] = ["/bin/sh", "-c", '. ./env; exec "$@"', "-", *_RESURGE, "agent"]
        return daemons

    @property
    def _short_path(self) -> Path:
        """Return the short symlink to the sandbox, which the daemons use."""
        try:
            return Path((self.folder / _MARKER).read_text())
        except (FileNotFoundError, NotADirectoryError):
            message = f"{self.folder} is not a sandbox; `resurge sandbox up` makes one"
            raise ResurgeError(message) from None

    def _on_loopback(self, *argv: str) -> list[str]:
        return ["/usr/bin/env", f"LD_PRELOAD={self._short_path}/lib/loopback.so", *argv]

    @property
    def _has_resurge(self) -> bool:
        return (self.folder / "hooks").exists()

    def _prepare_directory(self) -> None:
        if (self.folder / _MARKER).exists():
            if self.machine("head").is_on:
                stop = f"resurge sandbox down {self.folder}"
                raise ResurgeError(f"the sandbox is up already; first run `{stop}`")
            self.down()
            for name in (*NODES, "head", "hooks", "lib", "dev"):  # not what the user has put there
                shutil.rmtree(self.folder / name, ignore_errors=True)
        elif self.folder.exists() and any(self.folder.iterdir()):
            raise ResurgeError(f"{self.folder} is not empty; give the sandbox a new directory")
        self.folder.mkdir(parents=True, exist_ok=True)

    def _start_head(self) -> None:
        head = self._short_path / "head"
        munged = [
            *(find_program("munged"), "--foreground", "--force", f"--socket={head}/munge.socket"),
            *(f"--{kind}-file={head}/munge.{kind}" for kind in ("key", "pid", "seed")),
        ]
        munge_is_up = "[ -S munge.socket ]"
        slurmctld = self._on_loopback(find_program("slurmctld"), "-D", "-c", "-i")
        daemons = {"munged": munged, "slurmctld": _start_when(munge_is_up, slurmctld)}
        if self._has_resurge:
            slurm_is_up = f"{munge_is_up} && {shlex.quote(find_program('squeue'))} >/dev/null 2>&1"
            daemons["controller"] = _start_when(slurm_is_up, [*_RESURGE, "controller"])
        self.machine("head").power_on(daemons, self.environment)
        log = f"{self.folder}/head/munged.log"
        wait_until((head / "munge.socket").exists, f"munged; see {log}", _START_SECONDS)

    def _is_ready(self) -> bool:
        files = [f"{node}/run/state.json" for node in NODES] + ["head/ledger.db"]
        if self._has_resurge and not all((self.folder / file).exists() for file in files):
            return False
        try:
            return all(node.states == {"idle"} for node in self.slurm.nodes().values())
        except SlurmError:
            return False


def _start_when(condition: str, argv: list[str]) -> list[str]:
    return ["/bin/sh", "-c", f'until {condition}; do sleep 0.05; done; exec "$@"', "-", *argv]
