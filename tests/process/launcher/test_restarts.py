"""Restarting in place, and when not to."""

import os
import re
import signal
from pathlib import Path

import psutil
import pytest
from launching import (
    LEARN,
    RESURGE,
    RESURGE_RUN,
    TRAIN,
    assert_learned_as_if_undisturbed,
    await_log,
    await_steps,
    log,
    started,
    worker_pid,
)
from support import assert_one_line_error, run

from resurge.site.run_watcher import wait_until


def test_killed_workers_resume_from_memory_to_the_same_bits():
    with started(RESURGE, "run", "--nproc-per-node=4", LEARN) as launcher:
        for restart, rank in enumerate([3, 0, 1, 2, 3], 1):
            await_steps(4, 18)
            os.kill(worker_pid(rank), signal.SIGKILL)
            await_log(f"restart {restart}, in place: rank {rank} on ")
        await_steps(4)
        Path("finish").touch()
        assert launcher.wait(120) == 0
    assert log().count("was killed by SIGKILL") == 5
    assert "from memory" in log()
    assert "another Checkpointer" not in log()
    assert_learned_as_if_undisturbed(".", 4)


def test_the_same_exception_at_the_same_step_twice_stops_with_its_traceback():
    done = run(*RESURGE_RUN, TRAIN, "--bug-at=15", check=False)
    assert done.returncode == 1
    assert done.stderr.count("resurge: restart ") == 1
    *_, source, error, result = done.stderr.splitlines()
    assert (source.strip(), error) == ('raise KeyError("labels")', "KeyError: 'labels'")
    assert re.match(
        r"resurge: failed: the same error twice at the same step: rank 1 .* KeyError", result
    )


def test_exceptions_that_do_not_repeat_are_survived(script):
    name = script("""
import resurge
with resurge.Checkpointer("runs/{run}", {}, every=1) as checkpointer:
    for step in range(checkpointer.restore(), 10):
        if step == 2 * int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1:
            raise ValueError("a hiccup")
        checkpointer.step()""")
    assert run(RESURGE, "run", name).stderr.count("resurge: restart ") == 5
    (folder,) = Path("runs").iterdir()
    assert (folder / "step_10").exists()


def test_a_crash_without_progress_gets_three_restarts():
    done = run(RESURGE, "run", TRAIN, "--segfault-at=2", check=False)
    assert (done.returncode, done.stderr.count("resurge: restart ")) == (1, 3)
    assert "3 restarts without a checkpoint" in done.stderr.splitlines()[-1]


def test_a_directory_that_changes_with_each_start_does_not_start_over(script):
    name = script("""
import resurge
with resurge.Checkpointer(f"run-{os.getpid()}", {}) as checkpointer:
    checkpointer.restore()
    checkpointer.save()
    checkpointer.wait()
    os.kill(os.getpid(), signal.SIGKILL)""")
    assert "keep the directory's name" in run(RESURGE, "run", name, check=False).stderr


@pytest.mark.parametrize(("allowed", "exit_code"), [(4, 1), (5, 0)])
def test_max_restarts_counts_as_torchruns_does(script, allowed, exit_code):
    name = script("assert os.environ['TORCHELASTIC_RESTART_COUNT'] == '5'")
    flags = [f"--max_restarts={allowed}", "--no-warm-start"]
    assert run(RESURGE, "run", *flags, name, check=False).returncode == exit_code


def test_a_native_crash_is_explained_by_its_stderr(script):
    name = script("""
os.write(2, b"what():  watchdog thread terminated: CUDA error: device-side assert triggered\\n")
os.write(2, b"frame #1: c10d::ProcessGroupNCCL::watchdogHandler() + 0x1\\n" * 1000)
os.abort()""")
    done = run(RESURGE, "run", "--no-warm-start", name, check=False)
    assert done.returncode == 1
    assert done.stderr.endswith("device-side assert triggered [user_error]\n")


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("os._exit(0)", "rank 1 on .* exited with 0 while others needed it"),
        ("dist.destroy_process_group(); time.sleep(1); 1 / 0", "rank 1 on .* ZeroDivisionError"),
    ],
)
def test_the_rank_that_exited_is_blamed_not_the_one_that_missed_it(script, ending, expected):
    name = script(f"""
import torch.distributed as dist
dist.init_process_group("gloo")
if dist.get_rank() == 1:
    {ending}
dist.barrier()""")
    assert re.search(expected, run(*RESURGE_RUN, name, check=False).stderr.splitlines()[-1])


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
    ("victim", "exit_code", "expected"),
    [("worker", 75, "killed by SIGKILL"), ("fork server", 75, "fork server"), ("launcher", -9, "")],
)
def test_nothing_that_the_workers_started_outlives_a_kill(script, victim, exit_code, expected):
    text = """
if os.fork() == 0:
    os.setsid()
open(f"pid-{os.getpid()}-{os.getppid()}", "w")
print("ready")
time.sleep(600)"""
    with started(*RESURGE_RUN, "--max-restarts=0", script(text), once="ready") as process:
        wait_until(lambda: len(list(Path().glob("pid-*"))) == 4, "all four")
        (fork_server,) = psutil.Process(process.pid).children()
        descendants = fork_server.children(recursive=True)
        {"worker": fork_server.children()[0], "fork server": fork_server, "launcher": process}[
            victim
        ].kill()
        assert process.wait(120) == exit_code
        wait_until(lambda: not any(child.is_running() for child in descendants), "their deaths")
    assert expected in Path("log").read_text()


@pytest.mark.parametrize(
    ("text", "exit_code", "expected"),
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
def test_the_exit_code_and_last_line_say_how_a_script_ended(script, text, exit_code, expected):
    done = run(RESURGE, "run", "--max-restarts=0", "--no-warm-start", script(text), check=False)
    assert done.returncode == exit_code
    assert expected in done.stderr.splitlines()[-1]
    assert "entrypoint.py" not in done.stderr
