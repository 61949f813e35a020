"""Real processes and real signals, on one machine without Slurm."""

import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch
from launching import RESURGE_RUN, TORCHRUN, TRAIN, started, worker_pid
from support import SCRIPTS, assert_no_step_lost, assert_one_line_error, printed_steps, run

from resurge.rehearsal.waiting import wait_until


@pytest.mark.parametrize(("sharding", "ranks"), [("ddp", 4), ("fsdp", 2)])
def test_an_interrupted_run_ends_with_the_same_bits_on_every_rank(sharding, ranks):
    launch = ["resurge", "run", f"--nproc-per-node={ranks}", SCRIPTS / "ddp.py"]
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
    run("resurge", "run", name)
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
store = dist.group.WORLD.get_group_store()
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
    assert run(*RESURGE_RUN, name, check=False).stderr.endswith("saved step 2\n")


def test_a_workers_death_ends_the_attempt_and_all_that_it_started(script):
    text = """
if os.fork() == 0:
    os.setsid()
open(f"pid-{os.getpid()}-{os.getppid()}", "w")
print("ready")
time.sleep(600)"""
    with started(*RESURGE_RUN, script(text), once="ready") as process:
        wait_until(lambda: len(list(Path().glob("pid-*"))) == 4, "all four")
        family = psutil.Process(process.pid).children(recursive=True)
        psutil.Process(process.pid).children()[0].kill()
        assert process.wait(120) == 75
    assert [member for member in family if member.is_running()] == []
    assert "was killed by SIGKILL" in Path("log").read_text()


def test_workers_die_with_their_launcher(script):
    with started(
        "resurge", "run", script("print('ready'); time.sleep(600)"), once="ready"
    ) as process:
        (worker,) = psutil.Process(process.pid).children()
    assert wait_until(lambda: not worker.is_running() or worker.status() == "zombie", "its death")


def test_the_environment_is_torchruns(script):
    name = script(
        "import json; json.dump(dict(os.environ), open(f'env-{os.environ[\"RANK\"]}', 'w'))"
    )
    seen = []
    for launcher in (TORCHRUN, RESURGE_RUN):
        run(*launcher, name)
        seen.append(json.loads(Path("env-1").read_text()))
    theirs, ours = ({k: v for k, v in env.items() if os.environ.get(k) != v} for env in seen)
    for name in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"):
        assert theirs.pop(name) and ours.pop(name)
    for private in ("TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_SIGNALS_TO_HANDLE"):
        theirs.pop(private, None)
    assert ours == theirs


def test_a_script_runs_as_python_would_run_it(script, tmp_path):
    (tmp_path / "neighbour.py").write_text("def square(x): return x * x")
    name = script("""
import multiprocessing, neighbour
def cube(x): return x ** 3
if __name__ == "__main__":
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.map(cube, [2]), pool.map(neighbour.square, [2]))
    print(sys.argv, sys.path[0])""")
    arguments = [name, "--nproc-per-node", "--help", "a b"]
    assert run("resurge", "run", *arguments).stdout == run(sys.executable, *arguments).stdout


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
        ("def (", 1, "SyntaxError"),
    ],
)
def test_exit_codes(script, text, exit_code, said):
    done = run("resurge", "run", script(text), check=False)
    assert done.returncode == exit_code
    assert said in done.stderr.splitlines()[-1]
    assert "worker_main" not in done.stderr


@pytest.mark.parametrize(
    ("handler", "number", "exit_code", "said"),
    [
        ("", signal.SIGTERM, 75, "left without a new checkpoint"),
        ("", signal.SIGINT, 130, "failed: received SIGINT"),
        ("", signal.SIGUSR1, 75, "did not leave within 1 s"),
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
    with started("resurge", "run", f"--shutdown-timeout={timeout}", name, once="ready") as process:
        process.send_signal(number)
        assert process.wait(120) == exit_code
    assert said in Path("log").read_text()


def test_a_missing_script_gets_one_line():
    assert_one_line_error(run("resurge", "run", "trian.py", check=False), "'trian.py'")
