"""Starts a real slurmctld with very many nodes and jobs."""

import os
import re
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from resurge.sandbox.layout import find_program, variables, write_cluster
from resurge.sandbox.machine import Machine
from resurge.site.run_watcher import wait_until
from slurm_hooks.core.config import Config, load_config
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.model import DRAIN_PREFIX, DrainRecord, with_drain_record

_ARRAY_SIZE = 1000
_NODES_PER_JOB = 32
_A_DAY = 86400


@contextmanager
def big_cluster(nodes: int, jobs: int) -> Iterator[Config]:
    """Yield the config of a cluster that lasts as long as the block.

    Real: slurmctld, munged, every job's record, and the commands that read them.

    Generated: the nodes are cloud nodes that never boot, so no slurmd runs and no job does.
    - One node in 100 is drained by Resurge, each with a reason and a drain record of its own.
    - Half the nodes are given to jobs of 32 nodes, which stay CONFIGURING (`Job.running`).
    - Of the other jobs, one in 10 is CANCELLED and the rest are held. They are array tasks, each
      split into a record of its own, since one sbatch for each would take many minutes.
    No job has a run's record. The config's ledger lies in the cluster's temporary directory.

    Without jobs the nodes are idle instead, which cloud nodes cannot be. Their port is a socket
    that never answers, and slurmctld waits for it for longer than a benchmark lasts.
    """
    root = Path(tempfile.mkdtemp(prefix="resurge-big-", dir="/tmp"))
    head, silent = Machine(root / "head"), socket.create_server(("127.0.0.1", 0), backlog=1000)
    try:
        write_cluster(root, bare=True)
        _enlarge(root / "slurm.conf", nodes, jobs, silent.getsockname()[1])
        _start(head, root)
        config = load_config(root / "resurge.yaml")
        _fill(Slurm(config.slurm), root, nodes, jobs)
        yield config
    finally:
        head.power_off()
        silent.close()
        shutil.rmtree(root)


def _enlarge(conf: Path, nodes: int, jobs: int, port: int) -> None:
    text = conf.read_text()
    state = "State=CLOUD" if jobs else "State=IDLE NodeAddr=127.0.0.1"
    cloud = f"""\
NodeName=DEFAULT Port={port} CPUs=4 RealMemory=16000 Gres=gpu:8
NodeName=n[1-{nodes}] {state}
PrivateData=cloud
ResumeProgram=/bin/true
SuspendProgram=/bin/true
ResumeTimeout={_A_DAY // 2}
SuspendTime={_A_DAY}
MinJobAge={_A_DAY}
MaxJobCount={2 * jobs + _ARRAY_SIZE}
SchedulerType=sched/builtin
SchedulerParameters=batch_sched_delay=0,default_queue_depth={jobs},sched_interval=2
"""
    text = re.sub(r"(?m)^(NodeName=|Preempt).*\n| PreemptMode=OFF", "", text)
    if not jobs:
        text = re.sub(r"SlurmdTimeout=\d+", "SlurmdTimeout=0\nMessageTimeout=3600", text)
    conf.write_text(cloud + text)


def _start(head: Machine, root: Path) -> None:
    munged = [find_program("munged"), "--foreground", "--force"]
    munged += [f"--socket={head.folder}/munge.socket"]
    munged += [f"--{kind}-file={head.folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    after_munged = 'until [ -S munge.socket ]; do sleep 0.05; done; exec env LD_PRELOAD="$@"'
    slurmctld = ["/bin/sh", "-c", after_munged, "-", f"{root}/lib/loopback.so"]
    slurmctld += [find_program("slurmctld"), "-D", "-c", "-i"]
    head.power_on({"munged": munged, "slurmctld": slurmctld}, os.environ | variables(root))
    log = head.folder / "slurmctld.log"
    wait_until(lambda: log.exists() and "Running as primary" in log.read_text(), f"{log} to start")


def _fill(slurm: Slurm, root: Path, nodes: int, jobs: int) -> None:
    def submit(count: int, *options: str) -> int:
        name = "--job-name=pretrain-70b-ablation"
        return slurm.submit([f"--array=1-{count}", name, f"--chdir={root}", *options, "--wrap=:"])

    for number in range(100, nodes + 1, 100):
        reason = f"{DRAIN_PREFIX}GPU {number % 8}: XID 79, fallen off the bus"
        comment = with_drain_record("", DrainRecord(faults=1, drained_at=int(time.time()) - number))
        slurm.update_node(f"n{number}", State="DRAIN", Reason=reason, Comment=comment)

    if started := min(nodes // 2 // _NODES_PER_JOB, jobs, _ARRAY_SIZE):
        submit(started, f"--nodes={_NODES_PER_JOB}", "--exclusive")
        wait_until(lambda: all(job.running for job in slurm.jobs()), "the jobs to get nodes")

    for done in range(started, jobs, _ARRAY_SIZE):
        count = min(_ARRAY_SIZE, jobs - done)
        array = submit(count, "--hold")
        if count > 1:  # a change to only some of its tasks splits those off
            slurm.run("scontrol", "update", f"JobId={array}_[2-{count}]", "Comment=team-a")
        if count >= 10:
            slurm.run("scancel", f"{array}_[1-{count // 10}]")
