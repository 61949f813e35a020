"""Writes one release's fixtures. Start it through write.sh."""

import json
import multiprocessing
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path
from unittest.mock import Mock, patch

import msgspec
from ranks import on_ranks
from release import loops

from resurge.sandbox.cluster import Sandbox
from resurge.site.run_watcher import wait_until
from slurm_hooks.core.config import load_config
from slurm_hooks.slurm.parsing import JOB_COLUMNS, NODE_COLUMNS
from slurm_hooks.stream.outbox import Outbox

JOB = """\
#!/bin/sh
#SBATCH --nodes=1 --gpus-per-node=1
srun resurge run --peak-tflops=1 train.py "$@"
"""
TRAIN = """\
import time
from resurge import Checkpointer

with Checkpointer("runs/{run}", {"state": {}}, every=50, flops_per_step=3e10) as checkpointer:
    for step in range(checkpointer.restore(), 100_000):
        time.sleep(0.05)
        checkpointer.step()
"""
# Each way to write a value, and settings for some nodes
SITE_CONFIG = """\
mode: observe
node: {name: gpu07, check_interval: 1m, ignore: ["GPUs temperature"]}
kernel:
  xids: {13: drain}
gpus: {max_temperature: 83C, max_leftover_mib: 2G, max_power_percent: 105%}
scripts:
  quick: ["/usr/local/bin/check --fast 'two words'"]
breaker.max_share: 10%
controller: {max_comebacks: 5, max_run_time: 30d, partitions: [main, long]}
alerts:
  actions: {GpuHot: cap, GpuOdd: check, GpuDead: drain}
report: {price_per_gpu_hour: 2.50, currency: EUR}
nodes:
  gpu[01-08]:
    gpus: {max_temperature: 90}
  cpu[1-4]:
    node: {gpus: 0}
"""


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


def output(*argv, **options):
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def keep(out, name, values):
    shutil.copytree(name, out / name)
    write_json(out / f"{name}.json", values)


def interrupt(out, name, train, leave_at):
    """Store the batches of the epoch so far, and the values at the last step."""

    def work():
        seen = []
        with suppress(SystemExit):
            train(name, 0, seen, leave_at)
        batches = [entry["batch"] for entry in seen[4:]]
        stored = {"batches": batches, "values": seen[-1]["after"], "best": seen[3].get("best")}
        keep(out, name, stored)

    # A process that has been asked to exit stays so.
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join()
    assert process.exitcode == 0


def checkpoints(out):
    from release import trainers

    interrupt(out, "epochs", loops.epoch_loop, (1, 1))
    for kind in ("fsdp1", "fsdp2"):
        keep(out, kind, on_ranks(2, loops.sharded_loop, kind, kind, 0, 3))
    interrupt(out, "lightning", trainers.with_lightning, 6)
    interrupt(out, "huggingface", trainers.with_huggingface, 6)
    keep(out, "steps", loops.step_loop("steps", 0, 5))


def install(out):
    Path("image/etc/slurm").mkdir(parents=True)
    Path("image/etc/slurm/slurm.conf").write_text("ClusterName=site\n")
    env = os.environ | {"SLURM_CONF": "/etc/slurm/slurm.conf"}  # the image's
    output("resurge", "install", "--yes", "--root=image", "--slurm-version=22.05", env=env)
    shutil.copytree("image", out / "image")
    (out / "site.yaml").write_text(SITE_CONFIG)
    for path in (out / "image/etc/resurge/resurge.yaml", out / "site.yaml"):
        write_json(out / f"{path.stem}-values.json", msgspec.to_builtins(load_config(path)))


def cluster(out):
    """Store a run that loses a GPU of n1 and is resubmitted as job 2, while that job runs."""
    sandbox, work = Sandbox(Path("sandbox")), Path("work")
    work.mkdir()
    (work / "job.sh").write_text(JOB)
    (work / "train.py").write_text(TRAIN)
    sandbox.up()

    def run(*argv):
        return output(*argv, cwd=work, env=sandbox.environment)

    def await_event(kind, job):
        def is_in_ledger():
            with closing(sqlite3.connect("sandbox/head/ledger.db")) as ledger:
                query = "SELECT 1 FROM events WHERE kind = ? AND job = ?"
                return ledger.execute(query, (kind, job)).fetchone()

        wait_until(is_in_ledger, f"a {kind} event of job {job}", 200)

    def table(fields, *argv):
        layout = ",".join(f"{field}:\t" for field in fields)
        text = sandbox.slurm.run(*argv, "--noheader", f"--Format={layout}")
        return [dict(zip(fields, row.split("\t"), strict=False)) for row in text.splitlines()]

    try:
        sandbox.configure(controller={"follow_interval": "1s"}, recovery={"calm": "1h"})
        for process in sandbox.machine("head").processes():
            if process.cmdline()[-1:] == ["controller"]:
                process.kill()  # it reads its config once
        controller = subprocess.Popen(["resurge", "controller"], env=sandbox.environment)
        try:
            run("resurge", "sbatch", "--job-name=gpt", "--no-requeue", "job.sh", "two words")
            await_event("saved", 1)
            run("resurge", "sandbox", "inject", sandbox.folder, "n1", "xid:79")
            await_event("saved", 2)
            await_event("pace", 2)
        finally:
            controller.terminate()
            controller.wait()
        jobs, nodes = ([name for name, _ in c.values()] for c in (JOB_COLUMNS, NODE_COLUMNS))
        slurm = {
            "squeue": table(jobs, "squeue", "--states=running"),
            "sinfo": table([*nodes, "Extra"], "sinfo", "--Node", "--partition=main"),
        }
        write_json(out / "slurm.json", slurm)
        skipped = shutil.ignore_patterns(".gitignore", "evidence")
        shutil.copytree(work / ".resurge", out / "work/.resurge", symlinks=True, ignore=skipped)
        shutil.copytree("sandbox/n1/state", out / "state/n1", ignore=skipped)
        with patch("slurm_hooks.stream.outbox.publish"):  # in the place of Redis
            Outbox(Mock(), [out / "state/n1/events.jsonl"]).flush()
        with (
            closing(sqlite3.connect("sandbox/head/ledger.db")) as ledger,
            closing(sqlite3.connect(out / "ledger.db")) as copy,
        ):
            ledger.backup(copy)
    finally:
        sandbox.down()


def surface(out):
    from release.surface import FAST, SLOW

    lines = []
    for read in FAST + SLOW:
        name = read.__name__
        (folder := Path("surface", name).absolute()).mkdir(parents=True)
        lines += (f"{name}: {fact}\n" for fact in sorted(set(read(out.parent, folder))))
    out.with_suffix(".txt").write_text("".join(lines))
    out.rmdir()


PARTS = {part.__name__: part for part in (checkpoints, install, cluster, surface)}

if __name__ == "__main__":
    commit, *names = sys.argv[1:]
    for name in names or PARTS:
        folder = Path(__file__).parent / commit / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        PARTS[name](folder)
