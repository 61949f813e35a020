"""Measures the launcher's restart time beside torchrun and ft_launcher, and its overhead."""

import argparse
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import psutil

from resurge.sandbox.layout import free_ports
from resurge.site.run_watcher import wait_until

WORKER = str(Path(__file__).with_name("launcher_worker.py").absolute())
TRAINER = str(Path(__file__).with_name("trainer_worker.py").absolute())
SMALL, LARGE = "64", "448"
ENVIRONMENT = os.environ | {
    "PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
}
FLAGS = ["--nproc-per-node=2", "--max-restarts=1000", "--rdzv-backend=c10d"]
FLAGS += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
LAUNCHERS = {
    "resurge run": ["resurge", "run", *FLAGS, WORKER, "resurge", SMALL],
    "torchrun": ["torchrun", *FLAGS, WORKER, "torch.save", SMALL],
    "ft_launcher": ["ft_launcher", *FLAGS, "--monitor-interval=0.1", WORKER, "torch.save", SMALL],
}
TRAINER_LAUNCHERS = {
    "--preload": ["resurge", "run", *FLAGS, "--preload=transformers", TRAINER],
    "resurge run": ["resurge", "run", *FLAGS, TRAINER],
    "torchrun": ["torchrun", *FLAGS, TRAINER],
}


class Step(NamedTuple):
    """The end of one training step, as rank 0 recorded it."""

    pid: int
    number: int
    time: float


class Job:
    """A running benchmark job."""

    def __init__(self, directory: Path, processes: list[psutil.Popen]) -> None:
        self.directory, self.processes = directory, processes

    def steps(self, since: float = 0) -> list[Step]:
        with (self.directory / "steps").open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 100_000))
            lines = file.read().split(b"\n")[1:-1]
        steps = (
            Step(int(pid), int(number), float(at)) for pid, number, at in map(bytes.split, lines)
        )
        return [step for step in steps if step.time > since]

    def send(self, number: int) -> None:
        for process in self.processes:
            with suppress(psutil.Error):
                for each in (process, *process.children(recursive=True)):
                    each.send_signal(number)


@contextmanager
def job(*commands: tuple[list[str], dict[str, str]]) -> Iterator[Job]:
    with tempfile.TemporaryDirectory(prefix="resurge-benchmark-") as name:
        directory = Path(name)
        (directory / "steps").touch()
        with (directory / "log").open("w") as log:
            options = {"cwd": directory, "stdout": log, "stderr": log}
            processes = [psutil.Popen(c, env=ENVIRONMENT | env, **options) for c, env in commands]
        started = Job(directory, processes)
        try:
            wait_until(started.steps, "the first step")
            yield started
        except Exception:
            print((directory / "log").read_text()[-3000:], file=sys.stderr)
            raise
        finally:
            descendants = [p for top in processes for p in (top, *top.children(recursive=True))]
            for each in descendants:
                with suppress(psutil.Error):
                    each.kill()
            psutil.wait_procs(descendants)


def restarts(command: list[str], count: int) -> tuple[list[float], int]:
    """Return each restart's seconds, and how many took one start and had a newer checkpoint."""
    seconds, clean, resumed, rng = [], 0, 0, random.Random(0)
    with job((command, {})) as running:
        for _ in range(count):
            time.sleep(rng.uniform(1.5, 2.5))
            old = running.steps()[-1].pid
            victim = int((running.directory / f"pid-{rng.randrange(2)}").read_text())
            before, killed = _starts(running), time.monotonic()
            os.kill(victim, signal.SIGKILL)
            time.sleep(1)  # looking takes a core that the restart needs

            def new_steps(since: float = killed, old: int = old) -> list[Step]:
                return [step for step in running.steps(since) if step.pid != old]

            first = wait_until(new_steps, "a step")[0]
            seconds.append(first.time - killed)
            clean += _starts(running) == before + 1 and first.number > resumed + 1
            resumed = first.number - 1
    return seconds, clean


def _starts(running: Job) -> int:
    return len((running.directory / "starts").read_text())


def compare_restarts(launchers: dict[str, list[str]], count: int, peers_count: int) -> None:
    ours = 0.0
    for name, command in launchers.items():
        if not shutil.which(command[0], path=ENVIRONMENT["PATH"]):
            print(f"{name} is not installed; `make benchmark` installs it")
            continue
        seconds, clean = restarts(command, peers_count if ours else count)
        median = statistics.median(seconds)
        ours = ours or median
        print(
            f"{name:12} {median:6.3f} s ({min(seconds):.3f} to {max(seconds):.3f}), "
            f"{median / ours:4.1f} times ours, {clean} of {len(seconds)} clean",
            flush=True,
        )


def compare_steady_training(baseline: str, pairs: int, turns: int) -> None:
    """Compare step times with those of "no launcher" or "--no-observe", in turns for like noise."""
    is_bare = baseline == "no launcher"
    medians, script = [], [WORKER, "no snapshots" if is_bare else "never", LARGE]
    launcher = ["resurge", "run", FLAGS[0]]
    for _ in range(pairs):
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(next(free_ports()))}
        variables["WORLD_SIZE"] = "2"
        bare = [([sys.executable, *script], variables | {"RANK": rank}) for rank in "01"]
        peer = bare if is_bare else [([*launcher, baseline, *script], {})]
        with ExitStack() as stack:
            jobs = []
            for commands in ([([*launcher, *script], {})], peer):
                jobs.append(stack.enter_context(job(*commands)))
                jobs[-1].send(signal.SIGSTOP)
            seconds = [tuple(map(_take_turn, jobs)) for _ in range(turns)]
        medians.append(statistics.median(ours / theirs for ours, theirs in seconds))
    error = statistics.stdev(medians) / len(medians) ** 0.5
    print(
        f"a step of {seconds[-1][1] * 1e3:.0f} ms takes {statistics.fmean(medians) - 1:+.2%} "
        f"longer than with {baseline} (standard error {error:.2%}, {pairs} pairs of jobs)"
    )


def _take_turn(running: Job) -> float:
    running.send(signal.SIGCONT)
    since = time.monotonic()
    time.sleep(0.5)
    running.send(signal.SIGSTOP)
    return statistics.fmean(b.time - a.time for a, b in pairwise(running.steps(since)))


def measure_observer() -> None:
    """Time a step that does next to nothing, with and without the observer, in turns."""
    script = str(Path(__file__).with_name("observer_worker.py"))
    times: dict[bool, list[float]] = {True: [], False: []}
    for is_observed in (True, False) * 5:
        command = ["resurge", "run", FLAGS[0], *([] if is_observed else ["--no-observe"]), script]
        times[is_observed].append(
            float(subprocess.run(command, env=ENVIRONMENT, capture_output=True, check=True).stdout)
        )
    observed, plain = (statistics.median(times[key]) * 1e6 for key in (True, False))
    print(f"the observer adds {observed - plain:.1f} µs to an empty step of {plain:.1f} µs")


def measure_footprint() -> None:
    with job((["resurge", "run", FLAGS[0], WORKER, "no snapshots", LARGE], {})) as running:
        ours = [running.processes[0], *running.processes[0].children()]

        def cpu_seconds() -> float:
            threads = (t for p in ours for t in Path(f"/proc/{p.pid}/task").iterdir())
            return sum(int((t / "schedstat").read_text().split()[0]) for t in threads) / 1e9

        before = cpu_seconds()
        time.sleep(30)
        share = (cpu_seconds() - before) / 30
        rss = sum(process.memory_info().rss for process in ours) / 1e6
        pss = sum(process.memory_full_info().pss for process in ours) / 1e6
    print(f"the launcher and its fork server idle at {share:.2%} of a core")
    print(f"they take {pss:.0f} MB (PSS), or {rss:.0f} MB with shared pages counted for both (RSS)")


def main() -> None:
    parts = {
        "restarts": lambda: compare_restarts(LAUNCHERS, 50, 10),
        "trainer": lambda: compare_restarts(TRAINER_LAUNCHERS, 20, 10),
        "steady": lambda: compare_steady_training("no launcher", pairs=12, turns=25),
        "observer": lambda: (measure_observer(), compare_steady_training("--no-observe", 24, 25)),
        "footprint": measure_footprint,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for name in [only] if only else parts:
        parts[name]()


if __name__ == "__main__":
    main()
