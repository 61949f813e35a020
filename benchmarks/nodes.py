"""`resurge nodes` on a big cluster, beside `sinfo`.

slurmctld, the command and the ledger are real. The nodes (see big_cluster.py), their reports and
the ledger's events are GENERATED: report.py's year of runs, and a week of daily tests.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from big_cluster import big_cluster
from report import generate

from requeue.ledger.ledger import Ledger
from slurm_hooks.core.config import Config
from slurm_hooks.core.events import Event, Kind, LedgerEntry
from slurm_hooks.core.findings import Action, Finding, Verdict
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.node_extra import (
    HealthReport,
    NodeFingerprint,
    Observation,
    format_extra,
)

RUNS = 5
FINGERPRINT = NodeFingerprint("0.1.0", "5d41402a", "bc4b2a76")
INVENTORY = "NVIDIA H100 80GB HBM3", "580.65.06", "96.00.74.00.01", "running", "on", "loaded", "off"


def sick(number: int) -> str:
    """Return an Extra field that no other node has, with a fault, a would-be drain and drift."""
    what = "GPU 3 (0000:4e:00)", "corrected ECC errors", f"{1000 + number} an hour", "1000 an hour"
    fault = Finding(Verdict.FAULTY, *what, Action.RESET_LATER)
    seen = Observation(f"would drain it, but mode is observe: {fault.reason}", 2, int(time.time()))
    return format_extra(FINGERPRINT, HealthReport(1, (fault,), (seen,), (*INVENTORY[:-1], "on")))


def fill_ledger(path: Path, nodes: int) -> None:
    generate(path, nodes)
    now, passed = time.time(), {"verdict": "healthy", "test": "idle"}
    tests = (
        Event(
            time=now - day * 86400 - n,
            node=f"n{n}",
            kind=Kind.TESTED,
            reason="passed",
            attributes=passed,
        )
        for day in range(7)
        for n in range(1, nodes + 1)
    )
    Ledger(path, write=True).add(LedgerEntry(event, None) for event in tests)


def measure(config: Config, nodes: int, distinct: int) -> None:
    slurm = Slurm(config.slurm)
    env = slurm.environment(os.environ)
    env["RESURGE_CONFIG"] = str(Path(config.slurm.conf).with_name("resurge.yaml"))
    healthy = format_extra(FINGERPRINT, HealthReport(inventory=INVENTORY))
    slurm.update_node(f"n[1-{nodes}]", Extra=healthy)
    for number in range(1, nodes + 1, nodes // distinct)[:distinct]:
        slurm.update_node(f"n{number}", Extra=sick(number))
    ours = [sys.executable, "-m", "resurge", "nodes"]
    commands = {
        "resurge nodes": ours,
        "with --json": [*ours, "--json"],
        "sinfo": [slurm.command("sinfo")],
        "sinfo with Extra": [slurm.command("sinfo"), "--Format=NodeList:|,StateComplete:|,Extra:|"],
    }
    print(f"{nodes:,} nodes, {distinct:,} with a report of their own:")
    for name, argv in commands.items():
        seconds = []
        for _ in range(RUNS):
            start = time.perf_counter()
            printed = subprocess.run(argv, env=env, check=True, capture_output=True).stdout
            seconds.append(time.perf_counter() - start)
        print(f"  {name}: {statistics.median(seconds):.2f} s (at most {max(seconds):.2f})")
        if argv is ours:
            print("   ", printed.decode().partition("\n\n")[2].splitlines()[0], flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, default=12_500)
    nodes = parser.parse_args().nodes
    with big_cluster(nodes, jobs=0) as config:
        fill_ledger(Path(config.controller.ledger), nodes)
        for distinct in (nodes // 100, nodes // 4):
            measure(config, nodes, distinct)


if __name__ == "__main__":
    main()
