"""The CPU time of reading all jobs and all nodes, through Slurm's commands and through pyslurm.

slurmctld is real, and its own work is not counted. The nodes and jobs are GENERATED (see
big_cluster.py). pyslurm is left out unless it is installed.
"""

import argparse
import importlib.util
import os
import statistics
from collections.abc import Callable, Mapping

from big_cluster import big_cluster
from msgspec.structs import replace

from slurm_hooks.slurm.client import Slurm

RUNS = 5


def cpu_seconds(query: Callable[[], object]) -> tuple[float, float]:
    """Return the CPU time of the query's child process, and our own."""
    before = os.times()
    query()
    user, system, child_user, child_system, _ = (
        end - start for start, end in zip(before, os.times(), strict=True)
    )
    return child_user + child_system, user + system


def compare(title: str, queries: Mapping[str, Callable[[], object]]) -> None:
    runs = [{name: cpu_seconds(query) for name, query in queries.items()} for _ in range(RUNS)]
    print(title)
    for name in queries:
        child, own = (statistics.median(run[name][part] for run in runs) for part in (0, 1))
        print(f"  {name:8} {child:.2f} s in the child, {own:.2f} s in Resurge", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, default=12_500)
    parser.add_argument("--jobs", type=int, default=50_000)
    options = parser.parse_args()
    names = ["commands", "pyslurm"] if importlib.util.find_spec("pyslurm") else ["commands"]
    with big_cluster(options.nodes, options.jobs) as config:
        clients = {name: Slurm(replace(config.slurm, backend=name)) for name in names}
        jobs = {name: slurm.jobs for name, slurm in clients.items()}
        nodes = {name: slurm.nodes for name, slurm in clients.items()}
        compare(f"{options.jobs:,} jobs", jobs)
        compare(f"{options.nodes:,} nodes, 1 in 100 with a comment of its own", nodes)
        for number in range(5, options.nodes + 1, 5):
            clients["commands"].update_node(f"n{number}", Comment=f"ticket {number}")
        compare(f"{options.nodes:,} nodes, 1 in 5 with a comment of its own", nodes)


if __name__ == "__main__":
    main()
