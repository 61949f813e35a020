"""Real processes and real signals, on one machine without Slurm."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch
from launching import RESURGE, RESURGE_RUN, TORCHRUN, TRAIN, started, worker_pid
from processes import signal_all
from support import SCRIPTS, assert_no_step_lost, assert_one_line_error, printed_steps, run

from resurge.site.run_watcher import wait_until


@pytest.mark.parametrize(("sharding", "ranks"), [("ddp", 4), ("fsdp", 2)])
def test_an_interrupted_run_ends_with_the_same_bits_on_every_rank(sharding, ranks):
    launch = [RESURGE, "run", f"--nproc-per-node={ranks}", SCRIPTS / "ddp.py"]
    run(*launch, "whole", sharding)
    codes = [run(*launch, "broken", sharding, 6, 27, check=False).returncode for _ in range(3)]
    assert codes == [75, 75, 0]
    for rank in range(ranks):
        whole, broken = (torch.load(f"{name}/final-{rank}.pt") for name in ("whole", "broken"))
        torch.testing.assert_close(broken, whole, rtol=0, atol=0)


def test_state_of_one_rank_is_refused_on_another_number_of_ranks_in_one_line(script):
    name = script("""
import torch.distributed as dist, resurge
dist.init_process_group("gloo")
with resurge.Checkpointer("checkpoints", {"data": resurge.PerRank({"at": 3})}) as checkpointer:
    checkpointer.restore()""")
    run(RESURGE, "run", name)
    done = run(*RESURGE_RUN, name, check=False)
    assert_one_line_error(done, "world size of 1, this job's is 2, and 'data' belongs to one rank")


@pytest.mark.parametrize(
    "launcher", [RESURGE_RUN, TORCHRUN, [sys.executable]], ids=["resurge", "torchrun", "python"]
)
def test_term_to_one_worker_saves_the_same_step_under_any_launcher(launcher):
    with started(*launcher, TRAIN, once="step 3\n") as process:
        os.kill(worker_pid(1 if len(launcher) > 1 else 0), signal.SIGTERM)
        assert process.wait(120) == (1 if launcher is TORCHRUN else 75)  # torchrun knows only 1
    Path("finish").touch()
    assert_no_step_lost(printed_steps(Path("log").read_text() + run(*launcher, TRAIN).stdout))


def test_both_signals_to_the_launcher_cause_one_save():
    with started(*RESURGE_RUN, TRAIN, once="step 3\n") as process:
        for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGTERM):
            process.send_signal(number)
        assert process.wait(120) == 75
    log = Path("log").read_text()
    assert log.count(f"resurge: saved step {printed_steps(log)[-1]} ") == 1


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
    ("victim", "exit_code", "said"),
    [("worker", 75, "killed by SIGKILL"), ("parent", 75, "parent process"), ("launcher", -9, "")],
)
def test_nothing_that_the_workers_started_outlives_a_kill(script, victim, exit_code, said):
    text = """
if os.fork() == 0:
    os.setsid()
open(f"pid-{os.getpid()}-{os.getppid()}", "w")
print("ready")
time.sleep(600)"""
    with started(*RESURGE_RUN, "--max-restarts=0", script(text), once="ready") as process:
        wait_until(lambda: len(list(Path().glob("pid-*"))) == 4, "all four")
        (parent,) = psutil.Process(process.pid).children()
        family = parent.children(recursive=True)
        {"worker": parent.children()[0], "parent": parent, "launcher": process}[victim].kill()
        assert process.wait(120) == exit_code
        wait_until(lambda: not any(member.is_running() for member in family), "their deaths")
    assert said in Path("log").read_text()


@pytest.mark.parametrize(
    ("text", "exit_code", "said"),
    [
        ("sys.exit(3)", 3, "exited with 3"),
        ("sys.exit(75)", 75, "exited with 75"),
        (
            "raise RuntimeError('CUDA error: uncorrectable ECC error encountered')",
            75,
            "interrupted",
        ),
        ("import threading; threading.Timer(600, id).start(); 1 / 0", 1, "ZeroDivisionError"),
        ("try: 1 / 0\nexcept Exception: sys.exit(2)", 2, "ZeroDivisionError"),
        ("print('Connection reset by peer', file=sys.stderr); sys.exit(2)", 2, "exited with 2"),
        ("def (", 1, "SyntaxError"),
    ],
)
def test_exit_codes(script, text, exit_code, said):
    done = run(RESURGE, "run", "--max-restarts=0", "--no-warm-start", script(text), check=False)
    assert done.returncode == exit_code
    assert said in done.stderr.splitlines()[-1]
    assert "worker_main" not in done.stderr


@pytest.mark.parametrize(
    ("handler", "number", "exit_code", "said"),
    [
        ("", signal.SIGTERM, 75, "left without a new checkpoint"),
        (
            "old = signal.signal(15, lambda *a: (old(*a), time.sleep(1), sys.exit(print('tidy'))))",
            signal.SIGTERM,
            75,
            "tidy",
        ),
        ("", signal.SIGINT, 130, "failed: received SIGINT"),
        ("", signal.SIGUSR1, 75, "did not leave within 1 s"),
        (
            "",
            signal.SIGUSR1,
            75,
            "no handler for SIGUSR1, so it will not save, and rank 0 will be killed within",
        ),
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
def test_signals_to_a_script_without_a_checkpointer(script, handler, number, exit_code, said):
    name = script(f"{handler}\nprint('ready'); time.sleep(600)")
    timeout = 1 if "within" in said else 600
    flags = [f"--shutdown-timeout={timeout}", "--no-warm-start"]
    with started(RESURGE, "run", *flags, name, once="ready") as process:
        process.send_signal(number)
        assert process.wait(120) == exit_code
    assert said in Path("log").read_text()


@pytest.mark.parametrize(("option", "number"), [("", signal.SIGUSR2), ("B:INT@60", signal.SIGINT)])
def test_usr2_and_the_signal_that_slurm_was_given_ask_for_a_save(monkeypatch, option, number):
    monkeypatch.setenv("RESURGE_SIGNAL", option)
    with started("resurge", "run", TRAIN, once="step 3\n") as process:
        signal_all([*psutil.Process(process.pid).children(recursive=True), process], number)
        assert process.wait(120) == 75
    assert f"received {number.name}; saved step" in Path("log").read_text()
