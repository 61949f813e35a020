"""One attempt, as one launcher lives it: meet, start the workers, watch them, agree on the end."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from torch.distributed import DistError

from ckpt.launcher.clerk import BringBack, Clerk
from ckpt.launcher.rendezvous import Place
from ckpt.launcher.rescue import Rescue
from ckpt.launcher.supervise import collect, supervise
from ckpt.launcher.team import NotAssembled, Team
from ckpt.launcher.verdict import NodeEnd, Request, interrupted, judge
from ckpt.launcher.workers import Worker, torchrun_environment
from ckpt.store.buffer import Buffer
from ckpt.training.slot import BUFFERS_PER_WORKER
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config
from slurm_hooks.core.log import log
from slurm_hooks.core.processes import adopt_orphans, kill_descendants

_KILL_SECONDS = 3


@dataclass(frozen=True)
class Launch:
    command: Sequence[str]
    nproc_per_node: int
    shutdown_timeout: float
    place: Place
    config: Config
    bring_back: BringBack


class _Start(msgspec.Struct):
    run_id: str
    objection: str | None
    variables: dict[str, str]


def run_attempt(launch: Launch) -> int:
    """Return the exit code, which is the same on every node."""
    clerk = Clerk(launch.config, launch.bring_back) if launch.place.rank == 0 else None
    try:
        team = Team(launch.place, launch.config.node)
        exit_code = _lead(launch, team, clerk) if clerk else _follow(launch, team)
    except NotAssembled as error:
        verdict = error.verdict
    except DistError:
        verdict = interrupted(Cause.NODE_FAILURE, "lost contact with the job's first node")
        if launch.place.rank == 1:  # next in line
            clerk = Clerk(launch.config, launch.bring_back)
    else:
        return exit_code
    if clerk:
        return clerk.conclude(verdict).exit_code
    log.warning("%s", verdict.reason)
    return verdict.exit_code


def _lead(launch: Launch, team: Team, clerk: Clerk) -> int:
    start = _Start(clerk.run_id, clerk.objection_to_starting(), clerk.variables)
    if start.objection:
        log.error("not starting: %s", start.objection)
        team.post("start", start)
        exit_code = 1
    else:
        nodes = [team.node_name(rank) for rank in range(team.size)]
        clerk.announce_start(team.size * launch.nproc_per_node, nodes)
        team.post("start", start)
        rescue = _train(launch, team, start)
        ends, lost_nodes = collect(team, "end", NodeEnd)
        if rescued := rescue.lead():
            clerk.announce_rescue(*rescued)
        request = clerk.explain(team.read("request", Request))
        exit_code = clerk.conclude(judge(ends, lost_nodes, request)).exit_code
    # Last of all, because `srun --kill-on-bad-exit` kills every launcher when one exits.
    team.post("exit_code", exit_code)
    team.post("bye/0", True)
    collect(team, "bye", bool)  # the store goes when we do
    return exit_code


def _follow(launch: Launch, team: Team) -> int:
    start = team.wait_for("start", _Start)
    if not start.objection:
        _train(launch, team, start).follow()
    exit_code = team.wait_for("exit_code", int)
    with suppress(DistError):
        team.post(f"bye/{team.rank}", True)
    return exit_code


def _train(launch: Launch, team: Team, start: _Start) -> Rescue:
    adopt_orphans()
    per_node = launch.nproc_per_node
    buffers = [Buffer() for _ in range(per_node * BUFFERS_PER_WORKER)]
    try:
        workers = [
            Worker(
                launch.command,
                torchrun_environment(
                    team.rank,
                    team.size,
                    local_rank,
                    per_node,
                    team.address,
                    team.port,
                    start.run_id,
                )
                | start.variables,
                buffers,
            )
            for local_rank in range(per_node)
        ]
        end = supervise(team, workers, launch.config.node, launch.shutdown_timeout)
    finally:
        kill_descendants(_KILL_SECONDS)
    rescue = Rescue(team, buffers)
    team.post(f"end/{team.rank}", end)
    return rescue
