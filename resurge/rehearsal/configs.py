"""The text of the sandbox's config files."""

import os
import pwd
from collections.abc import Sequence
from pathlib import Path

from resurge.rehearsal.hardware import BUSES
from resurge.site.files import shipped

NODES = ("n1", "n2", "n3", "n4")


def slurm_conf(root: Path, ports: Sequence[int], version: tuple[int, ...], hooks: bool) -> str:
    user = pwd.getpwuid(os.geteuid()).pw_name
    nodes = "\n".join(
        f"NodeName={node} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} "
        f"CPUs=4 RealMemory=16000 Gres=gpu:{len(BUSES)}"
        for node, port in zip(NODES, ports[1:], strict=True)
    )
    # The lines that a real site gets, so that the sandbox tries them out.
    resurge = shipped("conf/slurm.conf").read_text().replace("/etc/resurge", str(root))
    if version >= (23, 2):
        resurge = resurge.replace("\nSlurmctldParameters=preempt_", "\nPreemptParameters=")
    return f"""\
ClusterName=sandbox
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={root}/head/munge.socket
StateSaveLocation={root}/head/state
SlurmctldPidFile={root}/head/slurmctld.pid
SlurmdSpoolDir={root}/%n/spool
SlurmdPidFile={root}/%n/slurmd.pid
SlurmdLogFile={root}/%n/slurmd.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
GresTypes=gpu
ReturnToService=1
SlurmdTimeout=20
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
{nodes}
PartitionName=main Nodes=ALL Default=YES PriorityTier=1 GraceTime=30
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF

{resurge if hooks else ""}"""


def resurge_yaml(root: Path, slurm_bin: Path, controller: bool) -> str:
    return f"""\
mode: enforce
slurm:
  bin_dir: {slurm_bin}
  conf: {root}/slurm.conf
node:
  address: 127.0.0.1
  gpus: {len(BUSES)}
  kernel_log: {root}/{{node}}/kernel.log
  run_dir: {root}/{{node}}/run
breaker:
  max_share: 0.5
controller:
  enabled: {str(controller).lower()}
  ledger: {root}/head/ledger.db
  poll_interval: 500ms
"""


def simulated_hook(root: Path, real_hook: Path) -> str:
    """The real hook, given this node's simulated GPUs and a log."""
    return f"""\
#!/bin/sh
export LD_LIBRARY_PATH={root}/lib RESURGE_SIMULATED_GPUS={root}/$SLURMD_NODENAME/gpus
exec {real_hook} >>{root}/$SLURMD_NODENAME/hooks.log 2>&1
"""
