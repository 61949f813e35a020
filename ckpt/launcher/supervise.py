"""Watching this node's workers until the attempt is over."""

import math
import time
from collections.abc import Sequence
from typing import TypeVar

from ckpt.launcher import signals
from ckpt.launcher.team import Team
from ckpt.launcher.verdict import NodeEnd, Request, WorkerEnd, signal_request
from ckpt.launcher.workers import Worker
from ckpt.training.slot import LEAVE_SIGNALS
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import NodeConfig
from slurm_hooks.core.events import EXIT_INTERRUPTED
from slurm_hooks.core.log import log
from slurm_hooks.node.notices import read_notice
from slurm_hooks.slurm.model import current_attempt

T = TypeVar("T")

# A launcher is lost after this many missed beats, or sooner if the attempt has failed anyway.
_BEATS_UNTIL_LOST = 60
_BEATS_UNTIL_LOST_AFTER_FAILURE = 10
# A failing GPU kills its worker a moment before the agent has drained the node.
_NOTICE_SECONDS = 1


def supervise(team: Team, workers: Sequence[Worker], node: NodeConfig, timeout: float) -> NodeEnd:
    """Return when the workers have exited or should be killed. `timeout` bounds their leaving."""
    deadline = math.inf
    while True:
        ends = [worker.end() for worker in workers]
        if wish := _local_request(workers, ends, node):
            team.post("request", wish)
        if request := team.read("request", Request):
            if deadline == math.inf and team.leads:
                log.info("%s; asking all ranks to save and leave", request.reason)
            deadline = min(deadline, time.monotonic() + timeout)
            for worker in workers:
                worker.ask_to_leave(wish.signal if wish else request.signal)
        if time.monotonic() > deadline:
            log.error("the workers did not leave within %g s (--shutdown-timeout)", timeout)
        if (
            time.monotonic() > deadline
            or any(end.failed for end in ends)
            or any(worker.terminated_with_nothing_to_save for worker in workers)
            or signals.latest(*signals.STOP_SIGNALS)
            or team.silent(_BEATS_UNTIL_LOST)
        ):
            team.post("abort", True)
        if all(end.exit_code is not None for end in ends) or team.read("abort", bool):
            break
        team.pause()

    ends = [worker.end() for worker in workers]
    if any(end.failed for end in ends) and node.path(node.run_dir).exists():
        deadline = time.monotonic() + _NOTICE_SECONDS
        while not _drain_request(node) and time.monotonic() < deadline:
            team.pause()
    return NodeEnd(
        node.slurm_name, ends, _drain_request(node), signals.latest(*signals.STOP_SIGNALS)
    )


def collect(team: Team, topic: str, kind: type[T]) -> tuple[list[T], list[str]]:
    """For the leader: each launcher's message on a topic, and the nodes that were lost first."""
    messages, lost = [], []
    for rank in range(team.size):
        while (message := team.read(f"{topic}/{rank}", kind)) is None:
            failed = team.read("abort", bool)
            beats = _BEATS_UNTIL_LOST_AFTER_FAILURE if failed else _BEATS_UNTIL_LOST
            if rank in team.silent(beats):
                team.post("abort", True)
                lost.append(team.node_name(rank))
                break
            team.pause()
        else:
            messages.append(message)
    return messages, lost


def _local_request(
    workers: Sequence[Worker], ends: Sequence[WorkerEnd], node: NodeConfig
) -> Request | None:
    if request := signals.latest(*LEAVE_SIGNALS) or _drain_request(node):
        return request
    for worker, end in zip(workers, ends, strict=True):
        if number := worker.slot.signal:
            return signal_request(number)
        if end.exit_code == EXIT_INTERRUPTED:
            return Request(Cause.UNKNOWN, f"rank {end.rank} exited with {EXIT_INTERRUPTED}")
    return None


def _drain_request(node: NodeConfig) -> Request | None:
    attempt = current_attempt()
    notice = read_notice(node, attempt) if attempt else None
    return Request(notice.cause or Cause.UNKNOWN, notice.reason) if notice else None
