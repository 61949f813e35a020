"""Run this to record what the installed Slurm prints for a small cluster, beside this file."""

import os
import re
import subprocess
import tempfile
from pathlib import Path
from unittest.mock import patch

from resurge.sandbox.cluster import Sandbox
from resurge.site.run_watcher import wait_until
from slurm_hooks.slurm import client

TEXT = 'a|b,"c"\n名前 ²' + os.fsdecode(b"\xff")


def fill(slurm):
    def submit(*options):
        return slurm.submit(["--output=/dev/null", *options], cwd="/")

    submit("--job-name=failed", "--nodes=2", "--nodelist=n[1-2]", "--wrap=srun sh -c 'exit 75'")
    submit("--job-name=killed", "--nodelist=n1", "--wrap=kill -9 $$")
    submit(f"--job-name={TEXT}", f"--comment={TEXT}", "--nodelist=n1", "--wrap=sleep 600")
    submit("--job-name=(null)", "--hold", "--dependency=afterok:3", "--wrap=true")
    submit("--array=0-3%2", "--hold", "--wrap=true")
    submit("--hold", "--wrap=true", ":", "--nodes=2")
    salloc = [slurm.command("salloc"), "--no-shell", "--immediate=2", "--begin=now+1hour"]
    subprocess.run(salloc, env=slurm.environment({}), cwd="/")
    slurm.update_node("n4", State="DRAIN", Reason=f"resurge: {TEXT}", Comment=TEXT)
    settled = ["FAILED", "FAILED", "RUNNING"]
    wait_until(lambda: [job.state for job in slurm.jobs()[:3]] == settled, "the jobs")


def record(slurm):
    release = re.search(r"\d+\.\d+", slurm.run("sinfo", "--version"))[0]

    def keep(command, parse, text, separator):
        text = text.replace(separator, "|~|").replace(f"|{os.uname().nodename}|", "|login|")
        Path(__file__).with_name(f"{command}-{release}.txt").write_bytes(os.fsencode(text))

    with patch.object(client, "_parse_output", keep):
        slurm.jobs()
        slurm.nodes()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sandbox = Sandbox(Path(folder))
        sandbox.up(bare=True)
        try:
            fill(sandbox.slurm)
            record(sandbox.slurm)
        finally:
            sandbox.down()
