"""What the health checks cost a node with eight simulated GPUs, and how soon they act."""

import argparse
import os
import random
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from ckpt.diagnosis import explain
from resurge.sandbox import faults
from resurge.sandbox.cluster import Sandbox
from resurge.site.run_watcher import wait_until
from slurm_hooks.core.files import atomic_write
from slurm_hooks.health import kernel_log

GB = 10**9
NOISE = (
    "audit: type=1400 audit({0}.{1}:{1}): apparmor=ALLOWED operation=open profile=/usr/sbin/sssd",
    "Lustre: scratch-OST{1:04x}-osc-ffff{0:x}: Connection restored to 10.0.{1}.7@o2ib",
    "nvidia-nvswitch2: open (major=510)",
    "[UFW BLOCK] IN=eth0 OUT= SRC=10.1.0.{1} DST=10.1.0.9 LEN=60 TTL=64 ID={0} PROTO=TCP",
    "docker0: port {1}(veth{0:x}) entered forwarding state",
)


@contextmanager
def sandbox() -> Iterator[Sandbox]:
    with tempfile.TemporaryDirectory(prefix="resurge-benchmark-") as folder:
        box = Sandbox(Path(folder, "box"))
        box.up()
        try:
            box.hardware("n1").install(range(8))
            yield box
        finally:
            box.down()


def on_n1(box: Sandbox) -> dict[str, str]:
    simulated = {"LD_LIBRARY_PATH": "lib", "RESURGE_SIMULATED_GPUS": "n1/gpus"}
    return {name: f"{box.folder}/{path}" for name, path in simulated.items()} | {
        "SLURMD_NODENAME": "n1",
        "RESURGE_CONFIG": f"{box.folder}/resurge.yaml",
    }


def timed(*command: object, environment: dict[str, str] | None = None) -> tuple[float, float]:
    """The seconds, and the megabytes at the peak."""
    start = time.perf_counter()
    with tempfile.TemporaryFile() as output:  # grep would stop at its first match for /dev/null
        process = subprocess.Popen(
            list(map(str, command)), env=environment, stdout=output, stderr=output
        )
        usage: resource.struct_rusage = os.wait4(process.pid, 0)[2]
    return time.perf_counter() - start, usage.ru_maxrss / 1000


def prolog(box: Sandbox) -> None:
    job = on_n1(box) | {
        "SLURM_JOB_ID": "1",
        "SLURM_JOB_UID": "0",
        "SLURM_JOB_GPUS": "0,1,2,3,4,5,6,7",
    }
    config, spies = box.folder / "resurge.yaml", box.folder / "spies"
    spies.mkdir()
    for name in ("scontrol", "sinfo", "squeue"):
        (spies / name).write_text(
            f'#!/bin/sh\n[ -z "$SLURM_JOB_ID" ] || echo >>{spies}/calls\n'
            f'exec {shutil.which(name)} "$@"\n'
        )
        (spies / name).chmod(0o755)
    (spies / "calls").touch()
    atomic_write(config, config.read_text().replace(box.config.slurm.bin_dir, str(spies)).encode())
    commands = [box.folder / "hooks/resurge-prolog"], [sys.executable, "-I", "-c", "pass"]
    rounds = [[timed(*command, environment=job)[0] for command in commands] for _ in range(100)]
    ours, bare = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"a healthy prolog: {ours * 1e3:.0f} ms, {ours / bare:.1f} times a bare Python "
        f"({bare * 1e3:.1f} ms), with {len((spies / 'calls').read_text())} calls to Slurm"
    )


def reaction(box: Sandbox) -> None:
    box.configure(recovery={"max_faults": 99})  # or it would stay out after the third
    seconds, dice = [], random.Random(0)
    for _ in range(10):
        time.sleep(1 + dice.random())
        start = time.perf_counter()
        box.hardware("n1").log_xid(7, 119)
        while not box.slurm.node("n1").drained_by_resurge:
            time.sleep(0.01)
        seconds.append(time.perf_counter() - start)
        faults.repair(box, "n1")
        wait_until(lambda: not box.slurm.node("n1").out_of_service, "its return")
        box.hardware("n1").install(range(8))
    print(
        f"from an XID until sinfo shows the drain: {statistics.median(seconds):.2f} s, "
        f"at most {max(seconds):.2f} s"
    )


def agent(box: Sandbox) -> None:
    process = next(p for p in box.machine("n1").processes() if p.cmdline()[-1:] == ["agent"])

    def cpu_seconds(of: psutil.Process) -> float:
        return sum(of.cpu_times()[:4])

    before = cpu_seconds(process)
    time.sleep(120)
    share = (cpu_seconds(process) - before) / 120
    print(
        f"the agent and its probes: {share:.2%} of a core; {process.memory_info().rss / 1e6:.0f} MB"
    )


def scan(box: Sandbox) -> None:
    dice, log = random.Random(0), box.folder / "big.log"
    lines = [
        dice.choice(NOISE).format(dice.getrandbits(30), dice.getrandbits(8)) for _ in range(9999)
    ]
    lines.append("NVRM: Xid (PCI:0000:01:00): 45, pid=1, name=python3, Ch 00000004")
    block = "".join(f"[{n:12.6f}] {line}\n" for n, line in enumerate(lines)).encode()
    settings = on_n1(box) | {"RESURGE_CONFIG": f"{box.folder}/big.yaml"}
    text = (box.folder / "resurge.yaml").read_text().replace("{node}/kernel.log", "big.log")
    Path(settings["RESURGE_CONFIG"]).write_text(text.replace("{node}/run", "nowhere"))
    grep, resurge = [shutil.which("grep"), "-c", "-F"], [sys.executable, "-m", "resurge"]
    commands = {
        "grep Xid": [*grep, "Xid", log],
        "grep, the check's words": [
            *grep,
            *(f"-e{word}" for word in kernel_log.KEYWORDS),
            log,
        ],
        "resurge check": [*resurge, "check"],
        "grep -i, explain's words": [*grep, "-i", *(f"-e{word}" for word in explain.KEYWORDS), log],
        "resurge explain": [*resurge, "explain", log],
    }
    for size in (GB // 10, GB):
        with log.open("wb") as file:
            file.writelines([block] * (size // len(block)))
        rounds = [[timed(*c, environment=settings) for c in commands.values()] for _ in range(3)]
        print(f"a log of {size / GB:g} GB, in the page cache:")
        for name, results in zip(commands, zip(*rounds, strict=True), strict=True):
            seconds, megabytes = map(statistics.median, zip(*results, strict=True))
            print(f"  {name:26}{seconds:6.2f} s" + f" {megabytes:4.0f} MB" * ("resurge" in name))


def main() -> None:
    parts = {part.__name__: part for part in (prolog, reaction, agent, scan)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for name in [only] if only else parts:
        with sandbox() as box:
            parts[name](box)


if __name__ == "__main__":
    main()
