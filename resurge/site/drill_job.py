"""The drill's own job: `python -m` this module NODE. It needs no PyTorch, which nodes may lack.

On NODE it waits to be told to leave, and leaves as a launcher does. Anywhere else it has recovered.
"""

import sys
import time

from ckpt.runs.job_context import CurrentRun
from requeue.resubmit.resume import on_interrupted
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config, load_config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import EXIT_INTERRUPTED, Attempt, Event, Kind
from slurm_hooks.node.job_channel import ask_for_check, read_eviction
from slurm_hooks.slurm.client import Slurm

_POLL_SECONDS = 0.2


def main(drilled: str) -> int:
    config = load_config()
    run, node = CurrentRun(config, create=False), config.node.slurm_name
    if not (run.record and run.attempt):
        raise ResurgeError(f"{node} does not see the drill's folder; run it from a shared one")
    run.note(Kind.STARTED, f"started on {node}")
    if node != drilled:
        run.note(Kind.FINISHED, f"finished on {node}")
        return 0
    notice = _await_notice(config, run.attempt)
    cause, is_alone = notice.cause or Cause.UNKNOWN, not config.controller.enabled
    run.note(Kind.INTERRUPTED, notice.reason, cause)
    on_interrupted(run.slurm, run.record, run.attempt, cause, is_alone)
    return EXIT_INTERRUPTED


def _await_notice(config: Config, attempt: Attempt) -> Event:
    slurm, node = Slurm(config.slurm), config.node.slurm_name
    while not slurm.node(node).drain_record.drill_until:
        time.sleep(_POLL_SECONDS)
    if not ask_for_check(config.node):
        raise ResurgeError(f"no agent runs on {node}; there, run `systemctl start resurge-agent`")
    while not (notice := read_eviction(config.node, attempt)):
        time.sleep(_POLL_SECONDS)
    return notice


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except ResurgeError as error:
        sys.exit(str(error))
