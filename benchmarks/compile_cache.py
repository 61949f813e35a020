"""Time to the first step with torch.compile on a new node: a cold cache beside a carried one.

In each trial a job compiles from nothing and is interrupted. Its successor gets an empty $TMPDIR,
which simulates a new node, since the sandbox's nodes share this machine's disk.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from resurge.sandbox.cluster import Sandbox
from resurge.site.run_watcher import wait_until

WORKER = Path(__file__).with_name("compile_worker.py").absolute()
TRAINING_SECONDS = 20
SCRIPT = f"""#!/bin/sh
export TMPDIR=$PWD/tmp-$SLURM_JOB_ID-$SLURM_RESTART_COUNT LAUNCHED=$(date +%s.%N)
mkdir "$TMPDIR"
srun resurge run '{WORKER}' {TRAINING_SECONDS}
"""


def trial(sandbox: Sandbox, work: Path) -> tuple[dict[str, float], dict[str, float], int]:
    """Return the seconds of the cold job and of its successor, and the bytes that were stored."""
    work.mkdir()
    (work / "job.sh").write_text(SCRIPT)
    env = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "HOME": str(work)}
    submit = f'. "{sandbox.folder}/env"; resurge sbatch --parsable --nodes=1 job.sh'
    subprocess.run(["sh", "-c", submit], cwd=work, env=env, check=True, stdout=subprocess.DEVNULL)
    wait_until(lambda: len([*work.glob("tmp-*")]) == 2, "the second job", 900)
    stored = sum(path.stat().st_size for path in work.glob(".resurge/*/compile-cache/*/*.zip"))
    wait_until(lambda: all(job.ended for job in sandbox.slurm.jobs()), "its end", 900)
    cold, carried = (json.loads((work / f"{n}.json").read_text()) for n in ("cold", "carried"))
    return cold, carried, stored


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=3)
    trials, results = parser.parse_args().trials, []
    with tempfile.TemporaryDirectory(prefix="resurge-benchmark-") as folder:
        sandbox = Sandbox(Path(folder, "sandbox"))
        sandbox.up(bare=True)
        try:
            for number in range(1, trials + 1):
                results.append(trial(sandbox, Path(folder, f"trial-{number}")))
                cold, carried, stored = results[-1]
                print(
                    f"trial {number}: cold {cold['launch']:.1f} s, carried {carried['launch']:.1f} "
                    f"s, {stored / 1e6:.0f} MB stored, load {os.getloadavg()[0]:.1f}",
                    flush=True,
                )
        finally:
            sandbox.down()

    print(f"\nTo the end of the first step, on {os.cpu_count()} cores (medians):")
    for key, start in (("launch", "from srun"), ("script", "from the script's start")):
        before, after = (statistics.median(result[n][key] for result in results) for n in (0, 1))
        print(
            f"{start:24} cold {before:5.1f} s, carried {after:5.1f} s: {before / after:.1f} times"
        )


if __name__ == "__main__":
    main()
