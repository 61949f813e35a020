"""The drill's test job: `python -m` this module NODE. It needs no PyTorch, which nodes may lack.

On NODE it waits for its eviction, and exits as a launcher does. On any other node it finishes.
"""

import sys
import time

from ckpt.runs.job_context import CurrentRun
from requeue.resubmit.resume import on_interrupted
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config, load_config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import EXIT_INTERRUPTED, Attempt, Event, Kind
from slurm_hooks.node.job_channel import read_eviction, request_check
from slurm_hooks.slurm.client import Slurm

_POLL_SECONDS = 0.2


def main(faulty_node: str) -> int:
    """Run the job, and return its exit code."""
    config = load_config()
    run, node = CurrentRun(config, create=False), config.node.slurm_name
    if not (run.record and run.attempt):
        raise ResurgeError(f"{node} does not see the drill's directory; run it from a shared one")
    run.emit(Kind.STARTED, f"started on {node}")
    if node != faulty_node:
        run.emit(Kind.FINISHED, f"finished on {node}")
        return 0
    eviction = _await_eviction(config, run.attempt)
    cause = eviction.cause or Cause.UNKNOWN
    run.emit(Kind.INTERRUPTED, eviction.reason, cause)
    on_interrupted(run.slurm, run.record, run.attempt, cause, not config.controller.enabled)
    return EXIT_INTERRUPTED


def _await_eviction(config: Config, attempt: Attempt) -> Event:
    slurm, node = Slurm(config.slurm), config.node.slurm_name
    while not slurm.node(node).drain_record.drill_until:
        time.sleep(_POLL_SECONDS)
    if not request_check(config.node):
        raise ResurgeError(f"no agent runs on {node}; there, run `systemctl start resurge-agent`")
    while not (eviction := read_eviction(config.node, attempt)):
        time.sleep(_POLL_SECONDS)
    return eviction


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except ResurgeError as error:
        sys.exit(str(error))
