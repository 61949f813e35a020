"""Measures how long 64 to 16,384 simulated ranks take to agree on a step at which to save.

Each voter is a thread with the real protocol and its own connection to a real TCPStore. Under
`resurge run`, one node has all of its eight ranks and its own store. Of every other node there is
only the first rank, since the rest never talk to the job's store. Under torchrun, every rank does.
"""

import gc
import os
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing import get_context

import psutil
import torch.distributed as dist

from ckpt.launcher.coordination.store import Address, serve
from ckpt.storage.save_interval import SaveKind
from ckpt.training.collectives import SignedMessages, Tier
from ckpt.training.consensus import SaveStepConsensus
from slurm_hooks.core.processes import raise_open_file_limit

SIZES = (64, 1024, 4096, 16_384)
RANKS_PER_NODE = 8
Connect = Callable[[], SignedMessages]


def start_store(stack: ExitStack) -> tuple[Connect, psutil.Process]:
    endpoint, listener = Address("127.0.0.1", is_exclusive=True).listen()
    if not (pid := os.fork()):
        _server = serve(endpoint, listener.fileno())
        time.sleep(3600)
    stack.callback((process := psutil.Process(pid)).kill)
    return lambda: SignedMessages(dist.TCPStore(*endpoint, wait_for_workers=False), ""), process


def make_voters(ranks: int, job: Connect, node: Connect | None) -> list[SaveStepConsensus]:
    top, count = job(), ranks // RANKS_PER_NODE if node else ranks
    tiers = [[Tier(job(), member, count)] for member in range(count)]
    if node:
        local = [Tier(node(), r, RANKS_PER_NODE, is_top=False) for r in range(RANKS_PER_NODE)]
        tiers[0].insert(0, local[0])
        tiers += [[tier] for tier in local[1:]]
    return [SaveStepConsensus(each, top) for each in tiers]


def measure(ranks: int, has_launchers: bool) -> tuple[float, float]:
    """Return the seconds until every rank knows the decision, and the store's CPU seconds."""
    sys.setswitchinterval(100)  # or thousands of threads would keep waking to ask for the GIL
    with ExitStack() as stack:
        (job, store), (node, _) = start_store(stack), start_store(stack)
        voters, samples = make_voters(ranks, job, node if has_launchers else None), []
        gc.freeze()
        for _ in range(3):
            time.sleep(1 + len(voters) / 4000)  # until all wait for the next vote
            started, cpu = time.monotonic(), sum(store.cpu_times()[:2])
            answers = [voters[-1].after_step(SaveKind.EXIT)]
            answers += [voter.after_step(SaveKind.NOTHING) for voter in voters[:-1]]
            samples.append((time.monotonic() - started, sum(store.cpu_times()[:2]) - cpu))
            assert set(answers) == {SaveKind.EXIT}
    seconds, cpu_seconds = zip(*samples, strict=True)
    return statistics.median(seconds), statistics.median(cpu_seconds)


def main() -> None:
    raise_open_file_limit()
    os.environ["RES_OPTIONS"] = "attempts:0"  # or torch asks DNS about each connection's address
    print(" ranks   through launchers (store's CPU)   under torchrun (store's CPU)")
    for ranks in SIZES:
        columns = []
        for has_launchers in (True, False):
            with get_context("fork").Pool(1) as pool:
                seconds, cpu = pool.apply(measure, [ranks, has_launchers])
            columns.append(f"{seconds:18.2f} s ({cpu:.2f} s)")
        print(f"{ranks:6}", *columns, flush=True)


if __name__ == "__main__":
    main()
