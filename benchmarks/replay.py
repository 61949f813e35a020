"""A SIMULATION: the share of time spent training, when a trace of real faults befalls one job.

The trace is a JSON list of {node_id, event_time (days), event_type (fault_start or fault_end),
fault_type: {Class}}, as in github.com/stepfun-ai/InfiniteHBD-Trace (Shou, Liu, Nie et al.,
"InfiniteHBD", SIGCOMM 2025; Apache-2.0). A larger cluster gets copies, each shifted in time.
Every fault on one of the job's nodes interrupts it, also in the middle of a recovery.

Resurge's policy, retry policy, breaker and checkpoint interval are the real ones. The clock is not,
and every cost is an assumption, which a flag can change.
"""

import argparse
import json
import math
import random
import statistics
import sys
from collections import Counter, deque
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import NamedTuple

from ckpt.runs.record import History
from ckpt.storage.save_interval import Interval
from requeue.controller.policy import ClusterSnapshot, decide
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config
from slurm_hooks.core.events import Attempt, Event, Kind
from slurm_hooks.node.breaker import breaker_refusal
from slurm_hooks.slurm.model import DRAIN_PREFIX, Job, Node

DAY = 86400
HOST_FAULTS = ("Power Supply", "Motherboard", "CPU", "System Crash", "Operating System")
DETECTABLE_FAULTS = ("GPU", "NIC", "Parameter Plane Cable", "Fan", "File System")
STRATEGIES = ("manual recovery", "plain requeue", "Resurge")


def cost(seconds: float, meaning: str) -> float:
    return field(default=seconds, metadata={"meaning": meaning})


@dataclass
class Costs:
    """Holds the assumed cost of each stage of a recovery, in seconds."""

    person: float = cost(2700, "a person notices, drains the node and resubmits")
    slurmd_timeout: float = cost(300, "Slurm gives up on a dead host; its default")
    collective_timeout: float = cost(600, "a job without Resurge gives up; torch's default")
    check: float = cost(30, "the agent finds a fault; its longest interval")
    hang: float = cost(120, "the launcher finds any other")
    requeue: float = cost(145, "plain requeue, with the node drained for free; measured")
    resubmit: float = cost(10, "Resurge resubmits the job; measured")
    start: float = cost(120, "CUDA, NCCL and the first step")
    transfer: float = cost(140, "writing or loading a checkpoint: 700 GB at 5 GB/s")
    peer_save: float = cost(1.9, "training lost to a tuned async_save of 1 GiB a rank; measured")
    save: float = cost(0.091, "training lost to a save or a snapshot by Resurge; measured")
    snapshot_interval: float = cost(38, "between Resurge's snapshots in memory; measured")


class Change(NamedTuple):
    """Describes the start or the end of a fault on one server."""

    time: float
    server: int
    is_start: bool
    kind: str


def read_trace(path: Path, servers: int) -> tuple[list[Change], float]:
    """Return the trace's changes in order, and its length in seconds."""
    try:
        rows = json.loads(path.read_bytes())
        names = {name: n for n, name in enumerate(sorted({row["node_id"] for row in rows}))}
        first = min(row["event_time"] for row in rows)
        changes = [
            Change(
                (row["event_time"] - first) * DAY,
                names[row["node_id"]],
                {"fault_start": True, "fault_end": False}[row["event_type"]],
                row["fault_type"]["Class"],
            )
            for row in rows
        ]
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"{path} is not a fault trace ({error!r}); --help gives the format")
    if len(names) > servers or not (span := max(changes).time):
        sys.exit(f"the trace must last a while, and --servers be at least its {len(names)}")
    return sorted(changes, key=lambda change: change.time), span


def spread(trace: list[Change], span: float, servers: int, pool: int, seed: int) -> list[Change]:
    """Return the faults of `pool` nodes. Those that are shifted past the end wrap around."""
    rng, copies, changes = random.Random(seed), math.ceil(pool / servers), []
    places = rng.sample(range(copies * servers), copies * servers)
    for copy in range(copies):
        shift = rng.uniform(0, span)
        shifts = (shift - span, shift) if copy else (0,)
        for change in trace:
            if (node := places[copy * servers + change.server]) < pool:
                changes += [change._replace(time=change.time + s, server=node) for s in shifts]
    return sorted((change for change in changes if change.time <= span), key=lambda c: c.time)


class Resurge:
    """Makes the decisions with Resurge's real breaker and policy."""

    def __init__(self) -> None:
        self.config, self.job, self.needed_a_person = Config(), 0, 0
        self.events, self.drained = deque[Event](maxlen=40), deque[Node](maxlen=20)

    def drains(self, change: Change) -> Node | None:
        """Return the node as Slurm would show it, if the fault takes it out of service."""
        states, name = frozenset({"idle", "drain"}), f"n{change.server}"
        if change.kind in HOST_FAULTS:
            return Node(name, frozenset({"down"}), "Not responding", int(change.time))
        node = Node(name, states, DRAIN_PREFIX + change.kind, int(change.time))
        if change.kind not in DETECTABLE_FAULTS:
            return None
        if breaker_refusal(node, self.drained, self.config.breaker, change.time):
            return None
        self.drained.append(node)
        return node

    def resubmits(self, change: Change, node: Node | None, step: int) -> bool:
        """Return whether the controller would resubmit the job after this fault."""
        self.job += 1
        now, attempt = change.time, Attempt(self.job)

        def record(kind: Kind, cause: Cause | None = None, **fields: int) -> None:
            event = Event(
                time=now, attempt=attempt, kind=kind, cause=cause, reason="", attributes=fields
            )
            self.events.append(event)

        record(Kind.SAVED, step=step)
        is_dead = change.kind in HOST_FAULTS
        if not is_dead:
            record(
                Kind.INTERRUPTED,
                Cause.GPU_FAULT if change.kind in DETECTABLE_FAULTS else Cause.HANG,
            )
        job = Job(
            id=self.job,
            handle=str(self.job),
            state="NODE_FAIL" if is_dead else "FAILED",
            uid=0,
            gid=0,
            work_dir="/",
            nodes=f"n{change.server}",
            end_time=int(now),
        )
        controller = self.config.controller
        item = ClusterSnapshot([node] if node else [], controller.late_fault_window).work_item(job)
        decision = decide(item, History(self.events), controller, self.config.retry, now)
        record(Kind.RESUBMITTED, decision.cause, step=step, successor=self.job + 1)
        self.needed_a_person += not decision.action.resubmits
        return decision.action.resubmits


def simulate(
    strategy: str, changes: list[Change], span: float, size: int, pool: int, costs: Costs
) -> tuple[float, int, int]:
    """Return the share of time on kept steps, the interruptions, and those left to a person."""
    resurge = Resurge() if strategy == "Resurge" else None
    faults = sum(change.is_start and change.time >= 0 for change in changes)
    save = costs.save if resurge else costs.peer_save
    between_faults = span / max(1, faults) * pool / size
    interval = max(Interval().seconds_until_due(save, between_faults), costs.transfer)
    useful_share = 1 - save / interval - (costs.save / costs.snapshot_interval if resurge else 0)

    open_faults, free, held = Counter[int](), dict.fromkeys(range(pool)), set[int]()
    kept, interruptions = 0.0, 0
    trains_from, submitted = math.inf, 0.0
    for change in changes:
        node, now = change.server, change.time
        open_faults[node] += 1 if change.is_start else -1
        if change.is_start:
            free.pop(node, None)
        elif open_faults[node] <= 0 and node not in held:
            free[node] = None
        drained = resurge.drains(change) if resurge and change.is_start else None
        if change.is_start and node in held:
            held.remove(node)
            interruptions += 1
            is_dead, trained = change.kind in HOST_FAULTS, max(0, now - trains_from)
            has_snapshot = bool(resurge and not is_dead and trained > costs.snapshot_interval)
            if has_snapshot:  # from the snapshots in the hosts' memory
                kept += trained // costs.snapshot_interval * costs.snapshot_interval
            else:
                kept += max(0, trained - costs.transfer) // interval * interval
            if resurge and resurge.resubmits(change, drained, int(kept)):
                found = costs.slurmd_timeout if is_dead else costs.check if drained else costs.hang
                wait = found + (costs.transfer if has_snapshot else 0) + costs.resubmit
            elif strategy == "plain requeue":
                found = costs.slurmd_timeout if is_dead else costs.collective_timeout
                wait = found + costs.requeue
            else:
                wait = costs.person
            # Until the job is submitted again, another fault costs it nothing more.
            submitted = submitted if now < submitted else now + wait
            trains_from = math.inf
        if now >= 0 and trains_from == math.inf and len(free) >= size - len(held):
            held.update(free.popitem()[0] for _ in range(size - len(held)))
            trains_from = max(now, submitted) + costs.start + costs.transfer
    kept += max(0, span - trains_from)
    by_hand = interruptions if strategy == "manual recovery" else 0
    people = resurge.needed_a_person if resurge else by_hand
    return kept * useful_share / span, interruptions, people


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("trace", type=Path)
    parser.add_argument("--servers", type=int, default=400, help="that the trace covers")
    parser.add_argument("--nodes", type=int, nargs="+", default=[256, 12_500], help="of the job")
    parser.add_argument("--spare-share", type=float, default=0.15, help="idle nodes beside them")
    parser.add_argument("--seeds", type=int, default=5, help="draws of the job's nodes")
    for item in fields(Costs):
        flag = f"--{item.name.replace('_', '-')}"
        parser.add_argument(flag, type=float, default=item.default, metavar="SECONDS")
    options = parser.parse_args()
    costs = Costs(**{item.name: getattr(options, item.name) for item in fields(Costs)})
    path = options.trace / "fault_trace.json" if options.trace.is_dir() else options.trace
    trace, span = read_trace(path, options.servers)

    faults = sum(change.is_start for change in trace)
    print(f"SIMULATION: {faults} faults of {options.servers} servers in {span / DAY:.0f} days")
    print(f"Assumed: {options.spare_share:.0%} more nodes than the job needs, no queue, and")
    for item in fields(Costs):
        print(f"  {getattr(costs, item.name):6g} s  {item.metadata['meaning']}")
    for size in options.nodes:
        pool = math.ceil(size * (1 + options.spare_share))
        draws = [spread(trace, span, options.servers, pool, seed) for seed in range(options.seeds)]
        print(f"\n{size} nodes, simulated; the median of {options.seeds} draws and their range")
        for strategy in STRATEGIES:
            shares, hits, people = zip(
                *(simulate(strategy, d, span, size, pool, costs) for d in draws), strict=True
            )
            print(
                f"  {strategy:16} {statistics.median(shares):6.2%} training "
                f"({min(shares):.2%} to {max(shares):.2%}), {statistics.median(hits):.0f} "
                f"interruptions, {statistics.median(people):.0f} of them left to a person"
            )


if __name__ == "__main__":
    main()
