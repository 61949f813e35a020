"""Telling a hang from a long wait, and a slow rank from those that wait for it."""

import re
import subprocess
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from launching import LEARN, RESURGE, RESURGE_RUN, await_log, await_steps, log, started
from ranks import on_ranks
from support import run
from torch import nn
from torch.distributed.fsdp import fully_shard

from ckpt.diagnosis.hangs import STOPPED, CollectiveCall, find_culprit, format_ranks, group_stacks
from ckpt.diagnosis.stragglers import StepTiming, describe_step_time, find_straggler, peak_tflops
from ckpt.ipc import WorkerPhase
from ckpt.launcher.detectors import HangDetector
from ckpt.launcher.options import Options
from ckpt.launcher.protocol import WorkerState
from ckpt.launcher.workers import stack_dumps
from ckpt.training.instrumentation import own_waits
from slurm_hooks.core.processes import memory_file

TRAINING = {"activity": WorkerPhase.TRAINING, "steps": 9}


def hangs(watch, quiet, *others):
    fields = [TRAINING, *(TRAINING | other for other in others)]
    return bool(
        watch.poll([WorkerState(r, **{"idle_seconds": quiet} | f) for r, f in enumerate(fields)])
    )


@pytest.mark.parametrize(
    ("other", "allowed"),
    [
        ({}, 60),
        ({"activity": WorkerPhase.SAVING}, 600),
        ({"steps": 1}, 1800),
        ({"activity": WorkerPhase.PHASE}, 3600),
        ({"activity": WorkerPhase.PHASE, "exit_code": 0}, 60),
    ],
)
def test_one_rank_alone_relaxes_the_timeout_for_all(other, allowed):
    watch = HangDetector(Options(command=[]))
    assert not hangs(watch, allowed - 1, other)
    assert hangs(watch, allowed + 1, other)


def test_the_timeout_is_learned_from_steps_and_not_from_phases_or_hangs():
    watch = HangDetector(Options(command=[]))
    for quiet, other in [(3000, {"activity": WorkerPhase.PHASE}), (0, {}), (50, {}), (0, {})]:
        assert not hangs(watch, quiet, other)
    assert not hangs(watch, 249)
    assert hangs(watch, 251)
    watch.start(hangs_here=1)
    assert not hangs(watch, 0)
    assert not hangs(watch, 999)
    assert hangs(watch, 1001)


def test_a_script_without_steps_never_hangs_unless_it_is_stopped():
    watch = HangDetector(Options(command=[]))
    assert not watch.poll([WorkerState(0, idle_seconds=1e6)])
    assert watch.poll([WorkerState(0, idle_seconds=20, stopped_seconds=16)])
    assert not HangDetector(Options(command=[], hang_timeout=0)).poll(
        [WorkerState(0, stopped_seconds=1e6)]
    )


def test_the_odd_rank_is_the_one_that_waits_for_nobody():
    waiting, reading = "all_reduce (torch/distributed/distributed_c10d.py:9)", "read (data.py:3)"
    assert group_stacks([{waiting: [0]}, {reading: [1]}])[0].ranks == [1]
    assert group_stacks([{reading: [0, 1]}, {"other": [3], reading: [2]}])[0].ranks == [3]
    assert group_stacks([{reading: [0]}, {f"{STOPPED}\n{waiting}": [1, 2]}])[0].ranks == [1, 2]
    assert format_ranks([0, 1, 2, 5, 7, 8]) == "ranks 0-2, 5, 7-8"


@pytest.mark.parametrize("tool", ["py-spy", "faulthandler"])
def test_either_tool_gives_the_main_threads_stack(script, monkeypatch, tool):
    name = script(f"""
import faulthandler, threading
faulthandler.register({stack_dumps.DUMP_SIGNAL}, int(sys.argv[1]), chain=False)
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
        Path("order").write_text("7")
        Path("order").rename("evaluate-1")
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


def windows(count, *own):
    return [{rank: StepTiming(max(own), seconds) for rank, seconds in enumerate(own)}] * count


def test_a_straggler_is_warned_of_at_a_fifth_over_and_moved_at_twice_sustained():
    assert find_straggler(windows(9, 1, 1.19, 1)) is None
    assert find_straggler(windows(2, 1, 3, 1)) is None
    assert find_straggler(windows(3, 1, 1.25, 1)) == (1, 1.25, False)
    assert find_straggler(windows(1, 1, 1.9) + windows(5, 1, 3)) == (1, 3, False)
    assert find_straggler(windows(6, 1, 2)) == (1, 2, True)
    assert find_straggler([{0: StepTiming(1, 0.01), 1: StepTiming(1, 0.03)}] * 6) is None


def waits_of(kind):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4) if kind == "buffers" else nn.ReLU())
    if kind == "fsdp":
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    else:
        model = nn.parallel.DistributedDataParallel(model)
    waits = own_waits()
    waits.watch_backward([model])
    for step in range(5):
        if step == 2:
            dist.barrier()
            before = waits.total()
        time.sleep(0.3 * dist.get_rank())
        model(torch.ones(2, 4)).sum().backward()
    return waits.total() - before


@pytest.mark.parametrize("kind", ["ddp", "buffers", "fsdp"])
def test_the_wait_for_a_slow_rank_is_not_counted_as_work(kind):
    quick, slow = on_ranks(2, waits_of, kind)
    assert quick - slow > 0.5


def test_mfu():
    peak = peak_tflops("NVIDIA H100 80GB HBM3")
    assert (
        describe_step_time(2, 989 / 2, peak)
        == "a step takes 2.0 s, 494.5 TFLOP/s a rank, MFU 50.0%"
    )
    assert "--peak-tflops" in describe_step_time(2, 1, peak_tflops("cpu"))


def test_the_pace_is_reported_at_the_end(script):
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
    ("odd_call", "said"),
    [
        ("time.sleep(600)", "rank 1 never entered all_reduce of Float[3], collective 6"),
        ("dist.broadcast(x, 0)", "rank 1 called broadcast of Float[3], but ranks 0, 2 called all_"),
    ],
)
def test_the_flight_recorder_names_the_rank_that_a_collective_waits_for(script, odd_call, said):
    name = script(f"""
import torch, torch.distributed as dist, resurge
dist.init_process_group("gloo")
x = torch.ones(3)
with resurge.Checkpointer("checkpoints", {{}}) as checkpointer:
    for step in range(9):
        {odd_call} if (step, dist.get_rank()) == (5, 1) else dist.all_reduce(x)
        checkpointer.step()""")
    flags = ["--nproc-per-node=3", "--hang-timeout=2", "--max-restarts=0"]
    verdict = run(RESURGE, "run", *flags, name, check=False).stderr.splitlines()[-1]
    assert verdict.startswith("resurge: interrupted: rank 1 on ")
    assert said in verdict


def test_a_rank_that_waits_in_another_group_is_not_the_one_to_blame():
    def calls(a, b):
        return [CollectiveCall(name, *call) for name, call in {"a": a, "b": b}.items() if call]

    done, waiting = (4, "barrier", True), (5, "barrier", False)
    ranks = {0: calls(waiting, None), 1: calls(done, waiting), 2: calls(None, done)}
    assert find_culprit(ranks).ranks == [2]
    assert find_culprit({0: calls(waiting, done), 1: calls(waiting, done)}) is None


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


def test_time_in_a_debugger_is_not_learned_as_a_step():
    watch = HangDetector(Options(command=[]))
    assert hangs(watch, 61)
    watch.excuse([WorkerState(0, idle_seconds=61)])
    assert not hangs(watch, 120)
    assert not hangs(watch, 0)
    assert hangs(watch, 61)
