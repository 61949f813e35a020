"""Measures what coordination costs as launchers are added. They are real, but have no workers.

All but one join and idle. The last one's arrival then sets off a whole generation: the commands to
start, release and kill the workers, and to exit.
"""

import os
import statistics
import time
from multiprocessing import get_context
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import Any

from ckpt.launcher.agent import LauncherAgent
from ckpt.launcher.coordination.rendezvous import rendezvous
from ckpt.launcher.coordination.store import TCPStoreBackend
from ckpt.launcher.options import Endpoint, LaunchOptions, NodeRange, RendezvousOptions
from ckpt.launcher.reporter import Resubmitter
from ckpt.launcher.topology import find_topology
from ckpt.launcher.workers.group import WorkerGroup
from ckpt.runs.job_key import KEY_VARIABLE, new_secret
from requeue.resubmit.dependants import ignore_exit_code
from requeue.resubmit.resume import on_interrupted
from resurge.sandbox.layout import free_ports
from resurge.site.run_watcher import wait_until
from slurm_hooks.core.config import Config

SIZES = (16, 32, 64, 128, 256)
TRIALS = 3
IDLE_SECONDS = 5
FORKS = get_context("fork")


def launcher(
    rank: int, size: int, store: Endpoint, go: Event | None, done: Event, ends: Any
) -> None:
    """Run one launcher, after `go` if that is given, and report when it has ended."""
    given = RendezvousOptions(endpoints=[store], node_rank=rank, last_call_timeout=600)
    options = LaunchOptions(
        command=["never-started.py"], size=NodeRange(size, size), rendezvous=given
    )
    topology = find_topology(options)
    workers = WorkerGroup(options, 0, is_warm=True, has_own_gpus=False)
    resubmitter = Resubmitter(on_interrupted, ignore_exit_code)
    if go:
        go.wait()
    info = rendezvous(given, topology, "", None)
    exit_code = LauncherAgent(options, topology, info, workers, Config(), resubmitter).run()
    ends.put((exit_code, time.monotonic()))
    done.wait()  # tearing down 256 processes on one machine is no part of it
    workers.close()
    os._exit(0)


def cpu_seconds(pid: int) -> float:
    """Return the CPU time of all of a process's threads."""
    threads = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def trial(size: int) -> tuple[float, float]:
    """Return the seconds of a generation, and the leader's share of a core while it idles."""
    store = Endpoint("127.0.0.1", next(free_ports()))
    go, done, ends = FORKS.Event(), FORKS.Event(), FORKS.SimpleQueue()
    launchers = [
        FORKS.Process(target=launcher, args=(r, size, store, go if r == 1 else None, done, ends))
        for r in range(size)
    ]
    os.environ[KEY_VARIABLE] = new_secret()
    for process in launchers:
        process.start()
    client = TCPStoreBackend(store, "")
    wait_until(lambda: len(client.statuses()) == size - 1, "the launchers")
    before = cpu_seconds(launchers[0].pid)
    time.sleep(IDLE_SECONDS)
    idle = (cpu_seconds(launchers[0].pid) - before) / IDLE_SECONDS
    started = time.monotonic()
    go.set()
    exit_codes, times = zip(*(ends.get() for _ in launchers), strict=True)
    done.set()
    for process in launchers:
        process.join()
    assert set(exit_codes) == {0}
    return max(times) - started, idle


def main() -> None:
    print("launchers generation  for each  idle leader   for each")
    for size in SIZES:
        seconds, idle = map(
            statistics.median, zip(*(trial(size) for _ in range(TRIALS)), strict=True)
        )
        times = f"{seconds:7.2f} s {seconds / size * 1e3:7.1f} ms"
        print(f"{size:9} {times} {idle:12.2%} {idle / size:10.4%}", flush=True)


if __name__ == "__main__":
    main()
