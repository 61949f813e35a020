"""Measures saves and loads of 1 GiB, beside torch.distributed.checkpoint and a raw write.

Each trial of checkpoint_trials.py runs in new processes, and alternates between the methods.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from checkpoint_trials import GIB, TRIALS

from slurm_hooks.core.units import plural

Medians = dict[str, dict[str, float]]


def measure(trial: str, ranks: int, place: Path) -> dict[str, float]:
    """Run one trial in a temporary directory under `place`, and return its medians."""
    print(f"  running {trial}", file=sys.stderr, flush=True)
    script = Path(__file__).with_name("checkpoint_trials.py")
    with tempfile.TemporaryDirectory(prefix="resurge-benchmark-", dir=place) as folder:
        launch = [sys.executable, "-m", "resurge", "run", f"--nproc-per-node={ranks}"]
        done = subprocess.run(
            [*launch, script, trial, folder],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(done.stderr)
        if warning := re.search("memory is short.*", done.stderr):  # it then saves another way
            print(f"  {warning[0]}", file=sys.stderr)
        return json.loads(Path(folder, "medians.json").read_text())


def compare(what: str, ours: float, peer: str, theirs: float) -> str:
    ratio = f"1/{theirs / ours:.1f}" if 1.5 * ours < theirs else f"{ours / theirs:.2f} times"
    return f"{what:26}{ours * 1e3:8.1f} ms  {ratio:>11}  {peer} ({theirs * 1e3:.1f} ms)"


def report_basics(medians: Medians) -> Iterator[str]:
    stalls, full, loads = medians["stalls"], medians["durability"], medians["loads"]
    peers = [peer for peer in ("tuned", "default") if f"stall {peer}" in stalls]
    for peer in peers:
        yield compare(
            "stall", stalls["stall resurge"], f"{peer} async_save", stalls[f"stall {peer}"]
        )
    lost = (f"{name} {stalls[f'lost {name}'] * 1e3:.0f} ms" for name in ("resurge", *peers))
    yield f"training lost per save: {', '.join(lost)}"
    yield compare("until durable", full["durable"], "a raw write", full["raw write"])
    yield compare("cold load", loads["load cold"], "cold dcp.load", loads["dcp.load cold"])
    yield compare("cold load", loads["load cold"], "warm dcp.load", loads["dcp.load warm"])
    yield f"step() with nothing due: {medians['idle steps']['100,000 steps'] * 10:.1f} µs"


def report(medians: Medians, ranks: int) -> Iterator[str]:
    yield from report_basics(medians)
    full = medians["durability"]
    yield compare("3% changed", medians["increments"]["3% changed"], "a full save", full["durable"])
    for trial in ("many tensors", "4 GiB"):
        for name in ("stall", "durable"):
            yield compare(f"{trial}: {name}", medians[trial][name], "the usual state", full[name])
        raw = medians[trial]["raw write"]
        yield compare(f"{trial}: durable", medians[trial]["durable"], "a raw write", raw)
    pause = medians["snapshot interval"]["between snapshots"]
    share = medians["stalls"]["lost resurge"] / pause
    yield f"a snapshot every {pause:.1f} s; if each cost a save, {share:.2%} is lost"
    yield f"extra memory: {medians['footprint']['extra memory'] / (GIB / ranks):.2f} times a shard"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--place", type=Path, default=Path(), help="a directory on the tested disk")
    options = parser.parse_args()
    for ranks in options.ranks:
        print(f"\n{plural(ranks, 'rank')} on {os.cpu_count()} cores, medians:", flush=True)
        medians = {trial: measure(trial, ranks, options.place) for trial in TRIALS}
        print(*report(medians, ranks), sep="\n", flush=True)


if __name__ == "__main__":
    main()
