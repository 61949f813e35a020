"""Running scripts under a launcher."""

import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

from support import SCRIPTS

from resurge.rehearsal.waiting import wait_until

TRAIN = SCRIPTS / "train.py"
RESURGE_RUN = ["resurge", "run", "--nproc-per-node=2"]
TORCHRUN = ["torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


@contextmanager
def started(*argv, once):
    """The running command, from the moment that it has printed `once`."""
    log = Path("log")
    with log.open("a") as file:
        process = subprocess.Popen(argv, stdout=file, stderr=file, preexec_fn=_hear_ctrl_c)
    try:
        wait_until(lambda: once in log.read_text(), repr(once))
        yield process
    finally:
        process.kill()
        process.wait()
        print(log.read_text()[-3000:])


def _hear_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def worker_pid(rank):
    return int(Path(f"pid-{rank}").read_text())
