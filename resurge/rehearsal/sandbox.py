"""A private cluster on this machine: real Slurm and real Resurge, over simulated GPUs."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import ExitStack
from pathlib import Path

from resurge.rehearsal import configs
from resurge.rehearsal.configs import NODES
from resurge.rehearsal.hardware import BUSES, SimulatedHardware
from resurge.rehearsal.machine import Machine
from resurge.rehearsal.native import build_libraries
from resurge.rehearsal.waiting import wait_until
from resurge.site.files import write_hooks
from slurm_hooks.core.config import load_config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.slurm.client import Slurm, SlurmError

_MARKER = "resurge-sandbox"
_START_SECONDS = 60


class Sandbox:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()

    def up(self, *, bare: bool = False) -> None:
        """Start a new cluster. A `bare` one has no hooks, agents or controller."""
        programs = {name: _find(name) for name in ("munged", "slurmctld", "slurmd", "squeue")}
        self._clear_folder()
        # Socket paths must be short, and slurm.conf cannot hold every name. So they see a link.
        short = Path(tempfile.mkdtemp(prefix="resurge-", dir="/tmp"))
        short.chmod(0o755)
        (short / "s").symlink_to(self.folder)
        (self.folder / _MARKER).write_text(str(short / "s"))
        try:
            self._write_files(programs, bare)
            self._start_head(programs, bare)
            for node in NODES:
                self.power_on(node)
            wait_until(
                self._is_ready, f"the sandbox to start; see {self.folder}/*/*.log", _START_SECONDS
            )
        except BaseException:
            self.down()
            raise

    def down(self) -> None:
        """End every process of the sandbox, jobs included. Its folder and logs stay."""
        root = self._root
        for name in (*NODES, "head"):
            self.machine(name).power_off()
        if root.is_symlink():
            root.unlink()
            root.parent.rmdir()

    @property
    def slurm(self) -> Slurm:
        return Slurm(load_config(self._root / "resurge.yaml").slurm)

    @property
    def environment(self) -> dict[str, str]:
        """The caller's environment as it would be after `. DIR/env`, outside any other job."""
        own = {k: v for k, v in os.environ.items() if not re.match("SLURM|SBATCH_|SRUN_", k)}
        path = f"{self._bin_folders}:{os.environ.get('PATH', os.defpath)}"
        return own | self._variables | {"PATH": path}

    def require_up(self) -> None:
        if not (self._root.is_symlink() and self.machine("head").is_on):
            raise ResurgeError(
                f"the sandbox is down; start it with `resurge sandbox up {self.folder}`"
            )

    def machine(self, name: str) -> Machine:
        return Machine(self.folder / name)

    def hardware(self, node: str) -> SimulatedHardware:
        if node not in NODES:
            raise ResurgeError(f"the sandbox has no node {node!r}; it has {', '.join(NODES)}")
        return SimulatedHardware(self.folder / node)

    def power_on(self, node: str) -> None:
        daemons = {"slurmd": [*self._on_loopback, _find("slurmd"), "-D", "-N", node]}
        if self._has_resurge:
            simulated = {
                "SLURMD_NODENAME": node,
                "LD_LIBRARY_PATH": self._root / "lib",
                "RESURGE_SIMULATED_GPUS": self.hardware(node).gpu_file,
            }
            settings = [f"{name}={value}" for name, value in simulated.items()]
            daemons["agent"] = ["/usr/bin/env", *settings, sys.executable, "-m", "resurge", "agent"]
        self.machine(node).power_on(daemons, self.environment)

    @property
    def _root(self) -> Path:
        try:
            return Path((self.folder / _MARKER).read_text())
        except (FileNotFoundError, NotADirectoryError):
            raise ResurgeError(
                f"{self.folder} is not a sandbox; `resurge sandbox up` makes one"
            ) from None

    @property
    def _on_loopback(self) -> list[str]:
        return ["/usr/bin/env", f"LD_PRELOAD={self._root}/lib/loopback.so"]

    @property
    def _has_resurge(self) -> bool:
        return (self.folder / "hooks").exists()

    @property
    def _variables(self) -> dict[str, str]:
        root = self._root
        return {
            "SLURM_CONF": f"{root}/slurm.conf",
            "RESURGE_CONFIG": f"{root}/resurge.yaml",
            "GLOO_SOCKET_IFNAME": "lo",
        }

    @property
    def _bin_folders(self) -> str:
        return sysconfig.get_path("scripts")

    def _clear_folder(self) -> None:
        if (self.folder / _MARKER).exists():
            if self.machine("head").is_on:
                raise ResurgeError(
                    f"it is up already; first run `resurge sandbox down {self.folder}`"
                )
            self.down()
            for name in (*NODES, "head", "hooks", "lib", "dev"):  # not what the user has put there
                shutil.rmtree(self.folder / name, ignore_errors=True)
        elif self.folder.exists() and any(self.folder.iterdir()):
            raise ResurgeError(f"{self.folder} is not empty; choose a new folder for the sandbox")
        self.folder.mkdir(parents=True, exist_ok=True)

    def _write_files(self, programs: dict[str, str], bare: bool) -> None:
        root = self._root
        for name in ("head/state", "lib", "dev", *(f"{node}/spool" for node in NODES)):
            (root / name).mkdir(parents=True)
        (root / "head/munge.key").touch(mode=0o600)
        (root / "head/munge.key").write_bytes(os.urandom(128))
        build_libraries(root / "lib")
        for node in NODES:
            self.hardware(node).reset()
        for index in range(len(BUSES)):  # Slurm hands out only GPUs that are character devices
            (root / f"dev/gpu{index}").symlink_to(os.devnull)
        if not bare:
            for real in write_hooks(root / "hooks/real", root / "resurge.yaml"):
                (root / "hooks" / real.name).write_text(configs.simulated_hook(root, real))
                (root / "hooks" / real.name).chmod(0o755)

        version = _slurm_version(programs["slurmd"])
        exports = [f"export {name}={value}" for name, value in self._variables.items()]
        exports.append(f'export PATH={shlex.quote(self._bin_folders)}:"$PATH"')
        files = {
            "slurm.conf": configs.slurm_conf(root, _free_ports(1 + len(NODES)), version, not bare),
            "gres.conf": f"Name=gpu File={root}/dev/gpu[0-{len(BUSES) - 1}]\n",
            "cgroup.conf": f"CgroupPlugin={'disabled' if version >= (24, 5) else 'cgroup/v1'}\n",
            "resurge.yaml": configs.resurge_yaml(root, Path(programs["squeue"]).parent, not bare),
            "env": "\n".join(exports) + "\n",
        }
        for name, text in files.items():
            (root / name).write_text(text)

    def _start_head(self, programs: dict[str, str], bare: bool) -> None:
        head = self._root / "head"
        files = {
            "socket": "munge.socket",
            "key-file": "munge.key",
            "pid-file": "munge.pid",
            "seed-file": "munge.seed",
        }
        munged = [programs["munged"], "--foreground", "--force"]
        munged += [f"--{option}={head / name}" for option, name in files.items()]

        def after(condition: str, *argv: str) -> list[str]:
            return [
                "/bin/sh",
                "-c",
                f'until {condition}; do sleep 0.05; done; exec "$@"',
                "-",
                *argv,
            ]

        munge_is_up = "[ -S munge.socket ]"
        daemons = {
            "munged": munged,
            "slurmctld": after(
                munge_is_up, *self._on_loopback, programs["slurmctld"], "-D", "-c", "-i"
            ),
        }
        if not bare:
            slurm_is_up = f"{munge_is_up} && {shlex.quote(programs['squeue'])} >/dev/null 2>&1"
            daemons["controller"] = after(
                slurm_is_up, sys.executable, "-m", "resurge", "controller"
            )
        self.machine("head").power_on(daemons, self.environment)
        wait_until(
            (head / "munge.socket").exists,
            f"munged; see {self.folder}/head/munged.log",
            _START_SECONDS,
        )

    def _is_ready(self) -> bool:
        signs = [f"{node}/run/state.json" for node in NODES] + ["head/ledger.db"]
        if self._has_resurge and not all((self.folder / sign).exists() for sign in signs):
            return False
        try:
            return all(node.states == {"idle"} for node in self.slurm.nodes().values())
        except SlurmError:
            return False


def _find(program: str) -> str:
    if path := shutil.which(program, path=f"{os.environ.get('PATH', '')}:/usr/sbin:/usr/bin"):
        return path
    raise ResurgeError(
        f"the sandbox needs {program}; on Debian, install slurmctld, slurmd, slurm-client and munge"
    )


def _slurm_version(slurmd: str) -> tuple[int, ...]:
    printed = subprocess.run([slurmd, "-V"], capture_output=True, text=True).stdout
    return tuple(map(int, re.findall(r"\d+", printed)))


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in sockets]
