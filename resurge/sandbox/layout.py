"""Writes a sandbox's directory: Slurm's config, Resurge's, the C libraries and the GPU tools."""

import os
import pwd
import random
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from resurge.sandbox.hardware import BUSES, SimulatedHardware
from resurge.site.install import apply_changes, plan_install, receipt_path
from resurge.site.slurm_conf import INCLUDE, read_site_conf
from resurge.site.target import InstallTarget
from slurm_hooks.core.config import SlurmConfig
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import one_line
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.settings import Version, installed_version

NODES = ("n1", "n2", "n3", "n4")
BIN_DIR = sysconfig.get_path("scripts")
# Below the ports that the kernel hands out by itself, one of which could be taken at any moment.
_PORTS = range(20_000, 32_768)
_LIBRARIES = {"nvml.c": "libnvidia-ml.so.1", "loopback.c": "loopback.so", "silicon.c": "silicon.so"}


def find_program(name: str) -> str:
    """Return the path of one of Slurm's or munge's programs."""
    if path := shutil.which(name, path=f"{os.environ.get('PATH', '')}:/usr/sbin:/usr/bin"):
        return path
    raise ResurgeError(
        f"the sandbox needs {name}; on Debian, install slurmctld, slurmd, slurm-client and munge"
    )


def variables(root: Path) -> dict[str, str]:
    """Return the environment variables that point commands at the sandbox in `root`."""
    return {
        "SLURM_CONF": f"{root}/slurm.conf",
        "RESURGE_CONFIG": f"{root}/resurge.yaml",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def write_cluster(root: Path, bare: bool) -> None:
    """Write all that the daemons need. Resurge's hooks are installed unless it is `bare`."""
    for name in ("head/state", "lib", "dev", *(f"{node}/spool" for node in NODES)):
        (root / name).mkdir(parents=True)
    (root / "head/munge.key").touch(mode=0o600)
    (root / "head/munge.key").write_bytes(os.urandom(128))
    build_libraries(root / "lib")
    write_tools(root / "lib", root)
    _write_test_python(root)
    for node in NODES:
        SimulatedHardware(root / node).install()
        gpus = {"LD_LIBRARY_PATH": f"{root}/lib", "RESURGE_SIMULATED_GPUS": f"{root}/{node}/gpus"}
        (root / node / "env").write_text(_env_file(root, SLURMD_NODENAME=node, **gpus))
    for index in range(len(BUSES)):  # Slurm hands out only GPUs that are character devices
        (root / f"dev/gpu{index}").symlink_to(os.devnull)

    version = installed_version(Slurm(SlurmConfig(bin_dir=_slurm_bin())))
    files = {
        "slurm.conf": _slurm_conf(root) + ("" if bare else f"{INCLUDE}\n"),
        "gres.conf": f"Name=gpu File={root}/dev/gpu[0-{len(BUSES) - 1}]\n",
        "cgroup.conf": f"CgroupPlugin={'disabled' if version >= (24, 5) else 'cgroup/v1'}\n",
        "resurge.yaml": _resurge_yaml(root, controller=not bare),
        "env": _env_file(root),
    }
    for name, text in files.items():
        (root / name).write_text(text)
    if not bare:
        _install(root, version)


def build_libraries(directory: Path) -> None:
    """Compile the simulated hardware, and the library that keeps Slurm's daemons on 127.0.0.1."""
    compiler = shutil.which("cc") or shutil.which("gcc")
    if not compiler:
        raise ResurgeError("the sandbox needs a C compiler; install gcc and libc6-dev")
    for source, library in _LIBRARIES.items():
        argv = [compiler, "-shared", "-fPIC", "-o", str(directory / library), source]
        built = subprocess.run(argv, cwd=Path(__file__).parent, capture_output=True, text=True)
        if built.returncode:
            error = one_line(built.stderr)
            raise ResurgeError(f"cannot compile {source} ({error}); is libc6-dev installed?")


def write_tools(directory: Path, nodes: Path) -> None:
    """Write a script for each simulated tool. `nodes` holds the nodes' directories."""
    for tool in ("dcgmi", "reset", "cap", "reboot"):
        command = shlex.join([sys.executable, "-m", "resurge.sandbox.tools", tool, str(nodes)])
        (directory / tool).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (directory / tool).chmod(0o755)


def _write_test_python(root: Path) -> None:
    """Write the Python of node tests, whose products and network can be broken."""
    (root / "lib/test-python").write_text(f"""\
#!/bin/sh
[ -z "$SLURMD_NODENAME" ] || . {root}/$SLURMD_NODENAME/env
LD_PRELOAD={root}/lib/silicon.so exec {shlex.quote(sys.executable)} "$@"
""")
    (root / "lib/test-python").chmod(0o755)


def _install(root: Path, version: Version) -> None:
    """Install as on a real site, with a Python wrapper that gives hooks their GPUs and a log."""
    python, conf, config = root / "lib/python", root / "slurm.conf", root / "resurge.yaml"
    python.write_text(f"""\
#!/bin/sh
if [ "$SLURMD_NODENAME" ]; then
    . {root}/$SLURMD_NODENAME/env
    [ "$3" != slurm_hooks.node.hooks ] || exec >>{root}/$SLURMD_NODENAME/hooks.log 2>&1
fi
exec {shlex.quote(sys.executable)} "$@"
""")
    python.chmod(0o755)
    target = InstallTarget(config, python, conf, version, root / "lib", read_site_conf(conf))
    receipt_path(config).unlink(missing_ok=True)  # of an earlier sandbox in this directory
    apply_changes(plan_install(target))


def _env_file(root: Path, **extra: str) -> str:
    settings = variables(root) | extra | {"PATH": f'{shlex.quote(BIN_DIR)}:"$PATH"'}
    return "".join(f"export {name}={value}\n" for name, value in settings.items())


def _slurm_bin() -> str:
    return str(Path(find_program("squeue")).parent)


def free_ports() -> Iterator[int]:
    """Yield random ports on which nothing listens."""
    for port in random.SystemRandom().sample(_PORTS, 1000):
        with suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield port


def _slurm_conf(root: Path) -> str:
    user, ports = pwd.getpwuid(os.geteuid()).pw_name, free_ports()
    nodes = "\n".join(
        f"NodeName={node} NodeHostname=localhost NodeAddr=127.0.0.1 Port={next(ports)} "
        f"CPUs=4 RealMemory=16000 Gres=gpu:{len(BUSES)}"
        for node in NODES
    )
    return f"""\
ClusterName=sandbox
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={next(ports)}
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
RebootProgram={root}/lib/reboot
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
GresTypes=gpu
ReturnToService=1
SlurmdTimeout=20
SchedulerParameters=batch_sched_delay=0,sched_min_interval=100000
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
{nodes}
PartitionName=main Nodes=ALL Default=YES PriorityTier=1 GraceTime=30
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


def _resurge_yaml(root: Path, controller: bool) -> str:
    return f"""\
mode: enforce
slurm:
  bin_dir: {_slurm_bin()}
  conf: {root}/slurm.conf
node:
  address: 127.0.0.1
  kernel_log: {root}/{{node}}/kernel.log
  boot_id: {root}/{{node}}/boot_id
  sysfs: {root}/{{node}}/sys
  run_dir: {root}/{{node}}/run
  state_dir: {root}/{{node}}/state
  boot_grace: 1ms
gpus:
  patience: 3s
infiniband:
  patience: 3s
file_systems:
  mounts: ["{root}/{{node}}/checkpoints"]
  max_used_percent: 100
dcgm:
  command: {root}/lib/dcgmi
recovery:
  cap: false
  cap_command: {root}/lib/cap {{gpu}}
  reset: false
  reset_command: {root}/lib/reset {{gpu}}
  reboot: false
  calm: 1s
node_tests:
  python: {root}/lib/test-python
  accept_cpu: true
  when_idle: false
  interval: 1m
  idle_for: 2s
breaker:
  max_share: 0.5
controller:
  enabled: {str(controller).lower()}
  ledger: {root}/head/ledger.db
  poll_interval: 500ms
"""
