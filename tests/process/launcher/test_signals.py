"""Real signals to real launchers and workers, on one machine without Slurm."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch
from launching import RESURGE, RESURGE_RUN, TORCHRUN, TRAIN, log, started, worker_pid
from processes import living, signal_all
from support import SCRIPTS, assert_no_step_lost, printed_steps, run


@pytest.mark.parametrize(("sharding", "ranks"), [("ddp", 4), ("fsdp", 2)])
def test_an_interrupted_run_ends_with_the_same_bits_on_every_rank(sharding, ranks):
    launch = [RESURGE, "run", f"--nproc-per-node={ranks}", SCRIPTS / "ddp.py"]
    run(*launch, "straight", sharding)
    codes = [run(*launch, "broken", sharding, 6, 27, check=False).returncode for _ in range(3)]
    assert codes == [75, 75, 0]
    for rank in range(ranks):
        straight, broken = (
            torch.load(f"{name}/final-{rank}.pt") for name in ("straight", "broken")
        )
        torch.testing.assert_close(broken, straight, rtol=0, atol=0)


@pytest.mark.parametrize(
    "launcher", [RESURGE_RUN, TORCHRUN, [sys.executable]], ids=["resurge", "torchrun", "python"]
)
def test_term_to_one_worker_saves_the_same_step_under_any_launcher(launcher):
    ranks = 1 if launcher == [sys.executable] else 2
    with started(*launcher, TRAIN, once="step 3\n") as process:
        os.kill(worker_pid(ranks - 1), signal.SIGTERM)
        assert process.wait(120) == (1 if launcher is TORCHRUN else 75)  # torchrun knows only 1
    Path("finish").touch()
    resumed = run(RESURGE, "run", f"--nproc-per-node={ranks}", TRAIN)
    assert_no_step_lost(printed_steps(log() + resumed.stdout))


def test_both_signals_to_the_launcher_cause_one_save():
    with started(*RESURGE_RUN, TRAIN, once="step 3\n") as process:
        for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGTERM):
            process.send_signal(number)
        assert process.wait(120) == 75
    assert log().count(f"resurge: saved step {printed_steps(log())[-1]} ") == 1


def test_ranks_agree_while_one_is_blocked_on_the_groups_store(script):
    name = script("""
import torch.distributed as dist, resurge
dist.init_process_group("gloo")
store = dist.distributed_c10d._get_default_store()
with resurge.Checkpointer("checkpoints", {}) as checkpointer:
    checkpointer.restore()
    if dist.get_rank() == 0:
        store.get("past its step")
        os.kill(os.getpid(), signal.SIGUSR1)
        checkpointer.step()
        store.set("at last", "")
    else:
        checkpointer.step()
        store.set("past its step", "")
        store.get("at last")
    checkpointer.step()""")
    assert run(*RESURGE_RUN, name, check=False).stderr.endswith("saved step 2 [signal]\n")


@pytest.mark.parametrize(
    ("handler", "number", "exit_code", "expected"),
    [
        ("", signal.SIGTERM, 75, "exited without a new checkpoint"),
        (
            "old = signal.signal(15, lambda *a: (old(*a), time.sleep(1), sys.exit(print('tidy'))))",
            signal.SIGTERM,
            75,
            "tidy",
        ),
        ("", signal.SIGINT, 130, "failed: received SIGINT"),
        (
            "signal.signal(12, lambda *_: sys.exit(print('USR2!') or 75))",
            signal.SIGUSR2,
            75,
            "USR2!",
        ),
        (
            "signal.signal(10, lambda *_: sys.exit(print('my own') or 75))",
            signal.SIGUSR1,
            75,
            "my own",
        ),
    ],
)
def test_signals_to_a_script_without_a_checkpointer(script, handler, number, exit_code, expected):
    name = script(f"{handler}\nprint('ready'); time.sleep(600)")
    flags = ["--shutdown-timeout=600", "--no-warm-start"]
    with started(RESURGE, "run", *flags, name, once="ready") as process:
        process.send_signal(number)
        assert process.wait(120) == exit_code
    assert expected in log()


def test_a_script_that_ignores_the_warning_signal_is_warned_and_then_killed(script):
    name = script("print('ready'); time.sleep(600)")
    flags = ["--shutdown-timeout=1", "--no-warm-start"]
    with started(RESURGE, "run", *flags, name, once="ready") as process:
        process.send_signal(signal.SIGUSR1)
        assert process.wait(120) == 75
    assert "no handler for SIGUSR1, so it will not save, and rank 0 will be killed within" in log()
    assert "did not save and exit within 1 s" in log()


# The variable is read at import, so it needs a new process.
@pytest.mark.parametrize(
    ("command", "option", "number"),
    [(RESURGE, "", signal.SIGUSR2), ("resurge", "B:INT@60", signal.SIGINT)],
)
def test_usr2_and_sbatchs_signal_ask_for_a_save(monkeypatch, command, option, number):
    monkeypatch.setenv("RESURGE_SIGNAL", option)
    with started(command, "run", TRAIN, once="step 3\n") as process:
        signal_all([*psutil.Process(process.pid).children(recursive=True), process], number)
        assert process.wait(120) == 75
    assert f"received {number.name}; saved step" in log()


LOADING = """
import torch, resurge
if __name__ == "__main__":
    loader = torch.utils.data.DataLoader(
        range(10**6), num_workers=2, multiprocessing_context=sys.argv[1], persistent_workers=True
    )
    with resurge.Checkpointer("checkpoints", {}) as checkpointer:
        for index, batch in checkpointer.batches(loader):
            if index == 3:
                print("ready")
                while not checkpointer.is_asked_to_leave:
                    time.sleep(0.01)
            if index >= 20:  # far more batches than were fetched ahead
                checkpointer.step()
"""


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_loaders_outlive_a_signal_to_every_process(script, method):
    with started(RESURGE, "run", script(LOADING), method, once="ready") as launcher:
        descendants = psutil.Process(launcher.pid).children(recursive=True)
        signal_all([*reversed(descendants), launcher], signal.SIGTERM)
        assert launcher.wait(120) == 75
    assert "saved step 1 [signal]" in log()
    assert "Traceback" not in log()
    assert not living(descendants[1:])


def test_a_request_that_goes_unanswered_is_logged_and_the_snapshot_is_saved(script):
    name = script("""
import resurge
from ckpt.ipc import node_buffers
with resurge.Checkpointer("checkpoints", {}) as checkpointer:
    while not all(buffer.shard() for buffer in node_buffers()):
        checkpointer.step()
        time.sleep(0.01)
    with checkpointer.phase("eval"):
        print("ready")
        time.sleep(600)""")
    with started(RESURGE, "run", "--shutdown-timeout=1", name, once="ready") as launcher:
        launcher.send_signal(signal.SIGUSR1)
        assert launcher.wait(120) == 75
    assert "rank 0 did not save and exit within 1 s; end the phase 'eval'" in log()
    assert "from the workers' memory" in log()
