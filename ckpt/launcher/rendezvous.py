"""Where this launcher stands among the job's launchers, and how it finds the first of them."""

import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from slurm_hooks.core.errors import ResurgeError

# Slurm numbers the batch script, the external step and salloc's shell from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class Place:
    rank: int = 0
    size: int = 1
    step: str = ""  # names one srun; empty without srun

    @classmethod
    def from_environment(cls) -> "Place":
        env = os.environ
        if not 0 <= int(env.get("SLURM_STEP_ID", -1)) < _FIRST_SPECIAL_STEP:
            return cls()
        tasks, nodes = int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_STEP_NUM_NODES"])
        if tasks != nodes:
            raise ResurgeError(
                f"srun started {tasks} launchers on {nodes} nodes; use --ntasks-per-node=1, "
                "and --nproc-per-node for the workers"
            )
        # srun's port is random, which keeps a file left by a killed job from matching.
        names = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID", "SLURM_SRUN_COMM_PORT")
        step = "-".join(env.get(name, "0") for name in names)
        return cls(int(env["SLURM_PROCID"]), tasks, step)


def listen(place: Place, configured_address: str) -> tuple[socket.socket, str]:
    """A socket on a free port, and the address at which the others reach it."""
    address = "127.0.0.1" if place.size == 1 else configured_address
    try:
        if address:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            return socket.create_server((address, 0), family=family), address
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        server = socket.create_server(("", 0), family=family, dualstack_ipv6=both)
        return server, socket.gethostname()
    except OSError as error:
        raise ResurgeError(f"cannot listen on {address!r}: {error}; check node.address") from None


def publish(place: Place, address: str, port: int) -> Path:
    """Leave the address in a file that the other nodes can read. The caller removes it."""
    for path in _address_files(place):
        with suppress(OSError):
            path.write_text(f"{address} {port}\n")
            return path
    raise ResurgeError(
        f"cannot write to {Path.cwd()}, through which the nodes find each other; "
        "submit the job from a shared folder that you may write to"
    )


def look_up(place: Place) -> tuple[str, int] | None:
    for path in _address_files(place):
        with suppress(OSError):
            # Opening the folder makes NFS forget that the file was missing a moment ago.
            os.close(os.open(path.parent, os.O_RDONLY))
            if (text := path.read_text()).endswith("\n"):
                address, port = text.split()
                return address, int(port)
    return None


def _address_files(place: Place) -> list[Path]:
    folders = (os.environ.get("SLURM_SUBMIT_DIR", "."), ".")
    return [Path(folder, f".resurge-address-{place.step}").absolute() for folder in folders]
