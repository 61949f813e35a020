"""The cluster's pause: a reservation in the far future, which Slurm keeps across its restarts."""

import os
import pwd

from slurm_hooks.slurm.client import Slurm, SlurmError, Unreachable

_NAME = "resurge-paused"


def is_paused(slurm: Slurm) -> bool:
    return slurm.has_reservation(_NAME)


def pause(slurm: Slurm) -> None:
    _as_admin(
        slurm,
        *("create", "reservation", f"ReservationName={_NAME}"),
        *("StartTime=2099-01-01", "Duration=1", "Flags=IGNORE_JOBS,OVERLAP"),
        *(f"Nodes={min(slurm.nodes())}", f"Users={pwd.getpwuid(os.geteuid()).pw_name}"),
    )


def unpause(slurm: Slurm) -> None:
    _as_admin(slurm, "delete", f"ReservationName={_NAME}")


def _as_admin(slurm: Slurm, *arguments: str) -> None:
    try:
        slurm.run("scontrol", *arguments)
    except Unreachable:
        raise
    except SlurmError as error:
        raise SlurmError(f"{error}; this takes root or one of Slurm's operators") from None
