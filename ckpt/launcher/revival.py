"""Starting a new launcher on a node that has lost its own, but is still the job's."""

import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from ckpt.launcher import place as places
from ckpt.launcher.place import Topology
from ckpt.launcher.roster import Membership
from ckpt.runs.current import CurrentRun
from slurm_hooks.core.log import log
from slurm_hooks.slurm.client import SlurmError

_FIRST_PAUSE, _LONGEST_PAUSE = 5, 600
_PARTING_SECONDS = 5
# These describe the chair's own task, and srun would take them for wishes.
_OF_THIS_TASK = ("SLURM_CPU_BIND", "SLURM_MEM_BIND", "SLURM_DISTRIBUTION", "SLURM_NTASKS_PER")


@dataclass
class _Invitation:
    due: float
    pause: float = _FIRST_PAUSE
    srun: "subprocess.Popen[bytes] | None" = None


class LauncherRespawner:
    def __init__(self, place: Topology, roster: Membership, run: CurrentRun) -> None:
        """`place` is that of a latecomer."""
        self._place, self._roster, self._run = place, roster, run
        self._invitations: dict[str, _Invitation] = {}

    @property
    def has_run(self) -> bool:
        """Whether any launcher has had to be replaced."""
        return bool(self._invitations)

    def look(self, now: float) -> None:
        roster = self._roster
        if not self._place.step or len(roster.known) == len(roster.living):
            return
        known = {status.node for status in roster.known.values() if status.siblings == 1}
        for node in known - {status.node for status in roster.living.values()}:
            invitation = self._invitations.setdefault(node, _Invitation(now + _FIRST_PAUSE))
            if now < invitation.due or (invitation.srun and invitation.srun.poll() is None):
                continue
            invitation.pause = min(invitation.pause * 2, _LONGEST_PAUSE)
            invitation.due = now + invitation.pause
            with suppress(SlurmError, OSError):
                invitation.srun = self._invite(node)

    def close(self) -> None:
        for invitation in self._invitations.values():
            with suppress(subprocess.TimeoutExpired):
                if invitation.srun:
                    invitation.srun.wait(_PARTING_SECONDS)

    def _invite(self, node: str) -> "subprocess.Popen[bytes] | None":
        slurm = self._run.slurm
        job = slurm.job(self._run.attempt.job) if self._run.attempt else None
        if not (job and job.running and node in job.hosts):
            return None
        log.info("starting a new launcher on %s", node)
        options = ["--overlap", "--no-kill", "--quiet", "--nodes=1", "--ntasks=1", "--export=ALL"]
        environment = {k: v for k, v in os.environ.items() if not k.startswith(_OF_THIS_TASK)}
        environment[places.VARIABLE] = msgspec.json.encode(self._place).decode()
        launcher = [sys.executable, *sys.orig_argv[1:]]
        return subprocess.Popen(
            [slurm.command("srun"), *options, f"--nodelist={node}", *launcher],
            env=slurm.environment(environment),
            stdin=subprocess.DEVNULL,
            stderr=sys.stderr,
        )
