"""Measures recoveries of 1 GiB of state on two ranks, beside torchrun with dcp.load."""

import argparse
import json
import os
import random
import signal
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import psutil
from launcher import FLAGS, Job, Step, job

from ckpt.runs.job_key import KEY_VARIABLE, new_secret
from resurge.sandbox.layout import free_ports
from resurge.site.run_watcher import wait_until

WORKER = str(Path(__file__).with_name("restore_worker.py").absolute())
SHARE = 1 << 29  # what each of the two ranks saves
STEP_SECONDS, FAULT_SECONDS = 0.2, 30
DCP_EVERY = 50  # near Young and Daly's optimum for dcp.save, with a fault every 30 s
Commands = list[tuple[list[str], dict[str, str]]]


def in_place(saver: str, step_seconds: float = 0, **options: object) -> Commands:
    launcher = ["resurge", "run"] if saver == "resurge" else ["torchrun"]
    return [([*launcher, *FLAGS, WORKER, saver, str(step_seconds), json.dumps(options)], {})]


def with_a_spare(*flags: str, step_seconds: float = 0, **options: object) -> Commands:
    """Return the commands of three launchers, each of which stands for a node."""
    meeting = ["--master-addr=127.0.0.1", f"--master-port={next(free_ports())}"]
    command = ["resurge", "run", "--nnodes=2", "--spares=1", *meeting, *flags]
    script = [WORKER, "resurge", str(step_seconds), json.dumps(options)]
    key = {KEY_VARIABLE: new_secret()}
    return [([*command, f"--node-rank={rank}", *script], key) for rank in range(3)]


def recover(running: Job, victim: int) -> tuple[float, Step, Step]:
    """Kill a process. Return the seconds to the next step, the last step and that next one."""
    old, killed = running.steps()[-1].pid, time.monotonic()
    os.kill(victim, signal.SIGKILL)
    time.sleep(1)  # looking takes a core that the restart needs
    first = wait_until(lambda: [s for s in running.steps(killed) if s.pid != old], "a step")[0]
    last = [step for step in running.steps() if step.pid == old][-1]
    return first.time - killed, last, first


def worker(running: Job, rank: int) -> int:
    return int((running.directory / f"pid-{rank}").read_text())


def await_save(running: Job) -> None:
    """Wait for a new checkpoint, after which the disk and the cores are quiet."""

    def saved() -> set[Path]:
        return set(running.directory.glob("checkpoints/*/.metadata"))

    before = saved()
    wait_until(lambda: saved() - before, "a save")
    time.sleep(2)


@contextmanager
def stalled(directory: Path) -> Iterator[None]:
    """Cover a directory with a FUSE mount that has no daemon, so that every call on it hangs."""
    with Path("/dev/fuse").open("r+b", buffering=0) as device:
        options = f"fd={device.fileno()},rootmode=40000,user_id=0,group_id=0"
        mount = ["mount", "--internal-only", "-t", "fuse", "-o", options, "stalled", directory]
        subprocess.run(mount, pass_fds=[device.fileno()], check=True)
        try:
            yield
        finally:
            subprocess.run(["umount", "--lazy", "--no-canonicalize", directory], check=True)


def restart_seconds(commands: Commands, count: int, *, is_stalled: bool = False) -> list[float]:
    seconds = []
    with job(*commands) as running:
        await_save(running)
        with stalled(running.directory / "checkpoints") if is_stalled else nullcontext():
            for turn in range(count):
                seconds.append(recover(running, worker(running, turn % 2))[0])
                time.sleep(6)
    return seconds


def lost_node_seconds() -> float:
    with job(*with_a_spare(step_seconds=0.01, every="1h", snapshot_every="8s")) as running:
        time.sleep(22)  # between two snapshots
        seconds, _, first = recover(running, running.processes[1].pid)
        assert first.number > 1
        assert "from memory" in (running.directory / "log").read_text()
        return seconds


def compare_restarts(count: int) -> None:
    ours = in_place("resurge", 0.01, every="20s", snapshot_every="1h")
    results = {
        "Resurge, in place": restart_seconds(ours, count),
        "torchrun and dcp.load": restart_seconds(in_place("dcp", 0.01, every=1000), count),
        "Resurge, a lost node": [lost_node_seconds() for _ in range(3)],
    }
    if os.access("/dev/fuse", os.W_OK) and not os.geteuid():
        results["Resurge, disk stalled"] = restart_seconds(ours, count, is_stalled=True)
    base = statistics.median(results["Resurge, in place"])
    for name, seconds in results.items():
        median = statistics.median(seconds)
        spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(f"{name:22} {median:5.2f} s ({spread}), {median / base:.1f} times ours", flush=True)


def measure_work_redone() -> None:
    with job(*in_place("resurge", STEP_SECONDS, snapshot_every=1, every="1h")) as running:
        redone = []
        for turn in range(5):
            time.sleep(6 + turn / 5)
            _, last, first = recover(running, worker(running, turn % 2))
            redone.append(last.number + 1 - first.number)
    print(f"with snapshot_every=1, the steps redone were {redone}")
    with job(*in_place("resurge", STEP_SECONDS)) as running:
        time.sleep(10)
        cost = float(wait_until((running.directory / "cost").read_text, "the cost"))
        time.sleep(100 * cost - 8)  # until just before the next snapshot, the worst moment
        _, last, first = recover(running, worker(running, 1))
    seconds = (last.number + 1 - first.number) * STEP_SECONDS
    print(f"by default, {seconds:.1f} s were redone: {seconds / cost:.0f} times {cost:.2f} s")


def measure_peer_copies() -> None:
    """Measure the launchers' memory and CPU time, which on a CPU they take from training."""
    for rate in ("0", "2"):
        commands = with_a_spare(f"--peer-copy-rate={rate}", every="1h", snapshot_every="5s")
        with job(*commands) as running:
            time.sleep(15)
            before = _cpu_seconds(running)
            time.sleep(40)
            share = (_cpu_seconds(running) - before) / 40 / psutil.cpu_count()
            memory = _snapshot_bytes(running.processes[0]) / SHARE
        print(
            f"at {rate} GB/s, with a snapshot every 5 s, the launchers take {share:.1%} of the "
            f"cores, and each holds {memory:.2f} times its rank's share"
        )


def _cpu_seconds(running: Job) -> float:
    return sum(sum(launcher.cpu_times()[:2]) for launcher in running.processes)


def _snapshot_bytes(launcher: psutil.Process) -> int:
    files = Path(f"/proc/{launcher.pid}/fd").iterdir()
    buffers = [path.stat() for path in files if "resurge-snapshot" in str(path.readlink())]
    return sum({status.st_ino: status.st_blocks * 512 for status in buffers}.values())


def compare_goodput(faults: int) -> None:
    setups = {
        "Resurge, default settings": in_place("resurge", STEP_SECONDS),
        "torchrun and DCP": in_place("dcp", STEP_SECONDS, every=DCP_EVERY),
    }
    for name, commands in setups.items():
        rng = random.Random(0)
        with job(*commands) as running:
            start = running.steps()[-1]
            for turn in range(faults):
                due = start.time + (turn + rng.uniform(1 / 3, 2 / 3)) * FAULT_SECONDS
                time.sleep(max(0, due - time.monotonic()))
                recover(running, worker(running, rng.randrange(2)))
            time.sleep(max(0, start.time + faults * FAULT_SECONDS - time.monotonic()))
            end = running.steps()[-1]
        goodput = (end.number - start.number) * STEP_SECONDS / (end.time - start.time)
        print(f"{name:26} {goodput:.1%} of the time went to steps that were kept", flush=True)


def main() -> None:
    parts = {
        "restarts": lambda: compare_restarts(5),
        "redone": measure_work_redone,
        "copies": measure_peer_copies,
        "goodput": lambda: compare_goodput(8),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for name in [only] if only else parts:
        parts[name]()


if __name__ == "__main__":
    main()
