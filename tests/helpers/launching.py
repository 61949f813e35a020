"""Helpers that run scripts under a launcher, with its output in a file called `log`."""

import re
import signal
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
WATCHED = SCRIPTS / "watched.py"
RESURGE = forked.RESURGE
RESURGE_RUN = [RESURGE, "run", "--nproc-per-node=2"]
TORCHRUN = ["torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


@contextmanager
def started(*argv, once="", **options):
    """Start a command, yield it once it has printed `once`, and kill it afterwards."""
    with Path("log").open("a") as file:
        start = partial(subprocess.Popen, preexec_fn=_reset_sigint)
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


def _reset_sigint():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def log():
    return Path("log").read_text(errors="replace")


def await_log(text):
    wait_until(lambda: text in log(), repr(text))


def await_steps(ranks, count=5, read=log):
    """Wait until learn.py has taken `count` more steps on that many ranks."""

    def steps():
        return read().count(f" of {ranks}\n")

    before = steps()
    wait_until(lambda: steps() >= before + count, f"{count} steps on {ranks} ranks")


def finish(*launchers):
    Path("finish").touch()
    assert [launcher.wait(120) for launcher in launchers] == [0] * len(launchers)


def worker_pid(rank):
    return int(Path(f"pid-{rank}").read_text())


def assert_learned_as_if_undisturbed(folder, ranks, *, was_resized=False):
    """Compare the weights to the bit, or after a resize, which sums in another order, nearly."""
    step, weights = torch.load(Path(folder, "result.pt"))
    reference = Path(folder, "reference").absolute()
    (_, expected), *_ = on_ranks(ranks, learn, reference, 0 if was_resized else 0.1, step)
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-10 * was_resized)
