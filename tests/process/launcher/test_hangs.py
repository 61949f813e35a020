"""Detecting and diagnosing hangs of real workers."""

import re
import subprocess
from pathlib import Path

import pytest
import torch
from launching import LEARN, RESURGE, RESURGE_RUN, await_log, await_steps, log, started
from support import run

from ckpt.launcher.workers import entrypoint, stack_dumps
from slurm_hooks.core.processes import memory_file


@pytest.mark.parametrize("tool", ["py-spy", "faulthandler"])
def test_either_tool_gives_the_main_threads_stack(script, monkeypatch, tool):
    name = script(f"""
import faulthandler, threading
faulthandler.register({entrypoint.DUMP_SIGNAL}, int(sys.argv[1]), chain=False)
def stuck():
    print("ready", flush=True); time.sleep(600)
threading.Timer(600, id).start()
stuck()""")
    if tool == "faulthandler":
        monkeypatch.setattr(stack_dumps.shutil, "which", lambda *_, **__: None)
    dump = memory_file("dump")
    with started("python", name, str(dump), once="ready", pass_fds=[dump]) as process:
        stack = stack_dumps.stack_of(process.pid, dump, can_answer=tool == "faulthandler")
    assert stack == "stuck (script.py:6)\n<module> (script.py:8)"


def test_a_phase_on_one_rank_is_no_hang():
    with started(*RESURGE_RUN, "--hang-timeout=3", LEARN) as launcher:
        await_steps(2, 20)
        Path("request").write_text("7")
        Path("request").rename("evaluate-1")
        await_steps(2, 20)
        Path("finish").touch()
        assert launcher.wait(120) == 0
    assert not Path("evaluate-1").exists()
    assert "restart" not in log()


def test_a_stopped_rank_is_caught_in_a_script_that_never_imports_resurge(script):
    name = script("""
if os.environ["RANK"] + os.environ["TORCHELASTIC_RESTART_COUNT"] == "10":
    os.kill(os.getpid(), signal.SIGSTOP)""")
    done = run(*RESURGE_RUN, "--hang-timeout=1", "--no-warm-start", name)
    assert re.search(r"restart 1, in place: rank 1 on \S+ hangs: stopped by a signal", done.stderr)


def test_the_step_time_is_reported_at_the_end(script):
    name = script("""
import resurge
with resurge.Checkpointer("checkpoints", {}, flops_per_step=1e9) as checkpointer:
    for _ in range(12):
        time.sleep(0.01)
        checkpointer.step()""")
    report = run(RESURGE, "run", "--peak-tflops=0.2", name).stderr
    milliseconds, percent = map(float, re.search(r"takes (\S+) ms, .* MFU (\S+)%", report).groups())
    assert milliseconds >= 10
    assert percent == pytest.approx(500 / milliseconds, abs=0.1)


has_gloo_recorder = pytest.mark.skipif(
    not hasattr(torch._C._distributed_c10d, "_dump_fr_trace_json"),
    reason="this torch has no flight recorder for gloo",
)


@has_gloo_recorder
@pytest.mark.parametrize(
    ("odd_call", "expected"),
    [
        ("time.sleep(600)", "rank 1 never entered all_reduce of Float[3], collective 6"),
        ("dist.broadcast(x, 0)", "rank 1 called broadcast of Float[3], but ranks 0, 2 called all_"),
    ],
)
def test_the_flight_recorder_names_the_rank_that_a_collective_waits_for(script, odd_call, expected):
    name = script(f"""
import torch, torch.distributed as dist, resurge
dist.init_process_group("gloo")
x = torch.ones(3)
with resurge.Checkpointer("checkpoints", {{}}) as checkpointer:
    for step in range(9):
        {odd_call} if (step, dist.get_rank()) == (5, 1) else dist.all_reduce(x)
        checkpointer.step()""")
    flags = ["--nproc-per-node=3", "--hang-timeout=2", "--max-restarts=0"]
    result = run(RESURGE, "run", *flags, name, check=False).stderr.splitlines()[-1]
    assert result.startswith("resurge: interrupted: rank 1 on ")
    assert expected in result


def test_a_debuggers_prompt_is_no_hang(script):
    name = script("""
import resurge
with resurge.Checkpointer("checkpoints", {}) as checkpointer:
    for step in range(8):
        if step == 6:
            breakpoint()
        checkpointer.step()""")
    with started("resurge", "run", "--hang-timeout=1", name, stdin=subprocess.PIPE) as launcher:
        await_log("rank 0: in a debugger")
        launcher.communicate(b"continue\n", 120)
        assert launcher.returncode == 0
    assert "restart" not in log()
