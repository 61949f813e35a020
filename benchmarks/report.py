"""`resurge report` over a year of a big cluster. The events are GENERATED, the ledger is real.

Its peer only reads the same events from the ledger, and parses each with `json.loads`.
"""

import argparse
import json
import random
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from requeue.ledger.ledger import Ledger
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import Attempt, Event, Kind, LedgerEntry

HOUR, YEAR = 3600, 365 * 86400
NODE_HOURS_BETWEEN_FAULTS = 400 * 345 * 24 / 584  # as in the trace that replay.py reads
SIZES = [1, 2, 4, 8, 16, 32, 64, 256]
CAUSES = [Cause.GPU_FAULT] * 5 + [Cause.NODE_FAILURE, Cause.NETWORK, Cause.HANG, Cause.PREEMPTED]


def one_run(rng: random.Random, job: int, nodes: int, now: float, hosts: int) -> Iterator[Event]:
    """Yield the events of one run, with random faults."""
    run, step, left = f"{job}-{int(now):x}", 0, rng.expovariate(1 / 20) * HOUR
    attempt, slowing = Attempt(job), 1.02 if rng.random() < 0.001 else 1

    def event(kind: Kind, reason: str, cause: Cause | None = None, **payload: float | str) -> Event:
        fields = {"kind": kind, "cause": cause, "reason": reason, "attributes": payload}
        return Event(time=now, run=run, attempt=attempt, **fields)

    yield event(Kind.SUBMITTED, "submitted job.sh")
    while True:
        since = now = now + rng.expovariate(1 / 120)
        now += 20
        size = {"ranks": nodes * 8, "gpus": nodes * 8, "spare_gpus": 0}
        yield event(Kind.STARTED, "started on generated nodes", name="gpt", since=since, **size)
        now, step, step_time, saving = now + rng.uniform(30, 200), step + 1, 2.0, 0.0
        yield event(Kind.TRAINING, f"finished step {step}", step=step)
        seconds = min(left, rng.expovariate(nodes / NODE_HOURS_BETWEEN_FAULTS) * HOUR)
        left, end, progress = left - seconds, now + seconds, {}
        while now < end:
            stretch = min(end - now, 6 * HOUR)
            now, step, saving = (
                now + stretch,
                step + int(stretch / step_time),
                saving + stretch / 1000,
            )
            progress = {"reached": step, "stepped": now, "saving": saving}
            yield event(
                Kind.PACE, "a step takes 2 s", seconds=step_time, mfu=1.1 / step_time, **progress
            )
            step_time *= slowing
        step = max(step - rng.randrange(20), 0)
        yield event(Kind.SAVED, f"saved step {step} in 12.00 s", step=step)
        now += rng.expovariate(1 / 30)
        if not left:
            yield event(Kind.FINISHED, "all ranks finished", noticed=now, **progress)
            return
        cause, node = rng.choice(CAUSES), f"gpu{rng.randrange(hosts)}"
        yield event(Kind.INTERRUPTED, f"{node} failed", cause, noticed=now, node=node, **progress)
        yield Event(time=now, node=node, kind=Kind.DRAINED, reason="drained: generated fault")
        yield Event(time=now + 5 * HOUR, node=node, kind=Kind.RETURNED, reason="it is well")
        now += 2
        yield event(Kind.REQUEUED, "requeued", cause, step=step)
        attempt = Attempt(job, attempt.restarts + 1)


def generate(path: Path, nodes: int) -> None:
    """Fill a ledger with enough runs, of 20 hours on average, to keep every node busy."""
    rng, start = random.Random(0), time.time() - YEAR
    runs = int(nodes * YEAR / (statistics.mean(SIZES) * 20 * HOUR))
    entries = [
        LedgerEntry(event, 1000 + job % 200 if event.run else None)
        for job in range(1, runs + 1)
        for event in one_run(rng, job, rng.choice(SIZES), start + YEAR * job / runs, nodes)
        if event.time < start + YEAR
    ]
    Ledger(path, write=True).add(sorted(entries, key=lambda entry: entry.event.time))
    print(f"GENERATED: {len(entries):,} events of {runs:,} runs on {nodes:,} nodes in a year")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, default=12_500)
    parser.add_argument("--html", default="/dev/null", help="keep the page here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="resurge-benchmark-") as folder:
        path, config = Path(folder, "ledger.db"), Path(folder, "resurge.yaml")
        config.write_text(f"controller: {{ledger: {path}}}")
        generate(path, options.nodes)
        command = [sys.executable, "-m", "resurge", "report", f"--config={config}", "--since=366d"]
        ours, peer = [], []
        for _ in range(3):
            start = time.perf_counter()
            subprocess.run([*command, f"--html={options.html}"], check=True, capture_output=True)
            middle = time.perf_counter()
            for (text,) in sqlite3.connect(path).execute("SELECT event FROM events"):
                json.loads(text)
            ours.append(middle - start)
            peer.append(time.perf_counter() - middle)
        size = path.stat().st_size / 1e6
    print(
        f"The report takes {statistics.median(ours):.1f} s (at most {max(ours):.1f}), "
        f"{statistics.median(ours) / statistics.median(peer):.1f} times reading and parsing them; "
        f"the ledger has {size:.0f} MB"
    )


if __name__ == "__main__":
    main()
