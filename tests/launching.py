"""Running scripts under a launcher."""

import os
import re
import signal
import socket
import subprocess
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import forked
import torch
from ranks import on_ranks
from scripts.learn import learn
from support import SCRIPTS

from resurge.site.run_watcher import wait_until

TRAIN = SCRIPTS / "train.py"
LEARN = SCRIPTS / "learn.py"
RESURGE = forked.RESURGE
RESURGE_RUN = [RESURGE, "run", "--nproc-per-node=2"]
TORCHRUN = ["torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


@contextmanager
def started(*argv, once="", **options):
    """The running command, from the moment that it has printed `once`."""
    with Path("log").open("a") as file:
        start = partial(subprocess.Popen, preexec_fn=_hear_ctrl_c)
        start = forked.Process if argv[0] == RESURGE else start
        process = start(argv, stdout=file, stderr=file, **options)
    try:
        wait_until(lambda: process.poll() is not None or once in log(), repr(once))
        assert once in log(), f"it exited with {process.returncode}"
        yield process
    finally:
        process.kill()
        process.wait()
        print(re.sub(r"(?m)^step \d+.*\n", "", log())[-4000:])


def _hear_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def log():
    return Path("log").read_text(errors="replace")


def await_log(text):
    wait_until(lambda: text in log(), repr(text))


def await_steps(ranks, count=5, read=log):
    """Of learn.py, from now on."""

    def steps():
        return read().count(f" of {ranks}\n")

    before = steps()
    wait_until(lambda: steps() >= before + count, f"{count} steps on {ranks} ranks")


def worker_pid(rank):
    return int(Path(f"pid-{rank}").read_text())


def free_port():
    """Below those that the kernel hands out, and apart for each of pytest's processes."""
    for port in range(10_000 + os.getpid() % 990 * 10, 20_000):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        if port not in _taken:
            _taken.add(port)
            return port
    raise AssertionError("no port is free")


_taken = set()


def assert_learned_as_if_undisturbed(folder, ranks, *, was_resized=False):
    """To the bit. Another number of ranks sums in another order, so that needs a tolerance."""
    step, weights = torch.load(Path(folder, "result.pt"))
    reference = Path(folder, "reference").absolute()
    (_, expected), *_ = on_ranks(ranks, learn, reference, 0 if was_resized else 0.1, step)
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-10 * was_resized)
