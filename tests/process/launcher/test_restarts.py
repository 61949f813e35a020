"""Restarting in place, and when not to."""

import json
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
from processes import living, signal_all
from support import run


def test_killed_workers_go_on_from_memory_to_the_same_bits():
    with started(RESURGE, "run", "--nproc-per-node=4", LEARN) as launcher:
        for restart, rank in enumerate([3, 0, 1, 2, 3], 1):
            await_steps(4, 18)
            os.kill(worker_pid(rank), signal.SIGKILL)
            await_log(f"restart {restart}, in place: rank {rank} on ")
        await_steps(4)
        Path("finish").touch()
        assert launcher.wait(120) == 0
    assert log().count("was killed by SIGKILL") == 5
    assert "from the workers' memory" in log()
    assert "another Checkpointer" not in log()
    assert_learned_as_if_undisturbed(".", 4)


def test_the_same_exception_at_the_same_step_twice_stops_with_its_traceback():
    done = run(*RESURGE_RUN, TRAIN, "--bug-at=15", check=False)
    assert done.returncode == 1
    assert done.stderr.count("resurge: restart ") == 1
    *_, source, error, verdict = done.stderr.splitlines()
    assert (source.strip(), error) == ('raise KeyError("labels")', "KeyError: 'labels'")
    assert re.match(r"resurge: failed: twice at the same step: rank 1 .* KeyError", verdict)


def test_exceptions_that_do_not_repeat_are_got_over(script):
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
    assert "3 times without a checkpoint" in done.stderr.splitlines()[-1]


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


FRESHNESS = """
import json, random
first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
was_loaded = "torch" in sys.modules
os.environ["OMP_NUM_THREADS"] = "2"
import numpy, torch, torch.distributed as dist
dist.init_process_group("gloo")
store = dist.distributed_c10d._get_default_store()
loader = torch.utils.data.DataLoader(range(4), 2, num_workers=2, multiprocessing_context="fork")
facts = {
    "signals": [repr(signal.getsignal(n)) for n in (2, 17)] + [*signal.pthread_sigmask(0, [])],
    "keys": store.check(["left behind"]),
    "threads": torch.get_num_threads(),
    "product": (torch.ones(300, 300) @ torch.ones(300, 300)).sum().item(),
    "batches": [b.tolist() for b in loader],
    "main": [__name__, __file__, sys.modules["__main__"].__dict__ is globals(), sys.argv],
    "gpus": [os.environ["CUDA_VISIBLE_DEVICES"], torch.cuda.is_initialized()],
    "stdout": [sys.stdout.write_through, sys.stdout.name],
}
draws = [random.random(), numpy.random.rand(), torch.rand(()).item()]
json.dump([was_loaded, facts, draws], open(f"{sys.argv[1]}-{first}-{dist.get_rank()}", "w"))
dist.barrier()
store.set("left behind", "")
dist.barrier()
if first:
    os.abort()
"""


def test_warm_workers_are_like_new_ones(script, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    seen = {}
    for flags in ([], ["--no-warm-start"]):
        run("resurge", *RESURGE_RUN[1:], *flags, script(FRESHNESS), "facts")
        seen[not flags] = [json.loads(path.read_text()) for path in Path().glob("facts-*")]
    for is_warm, workers in seen.items():
        assert [was_loaded for was_loaded, _, _ in workers] == [is_warm] * 4
        assert [facts for _, facts, _ in workers] == [seen[False][0][1]] * 4
        assert len({draw for _, _, draws in workers for draw in draws}) == 12
    assert not seen[True][0][1]["keys"]


def test_the_warm_start_never_asks_cuda():
    check = """
import torch
def refuse(): raise SystemExit("CUDA was started")
torch.cuda._is_compiled = lambda: True
torch._C._cuda_getDeviceCount = torch._C._cuda_init = torch._C._cuda_getCurrentRawStream = refuse
from ckpt.launcher import warm
print(warm.preload())"""
    assert run("python", "-c", check).stdout == "True\n"


def test_a_native_crash_is_explained_by_its_last_words(script):
    name = script("""
os.write(2, b"what():  watchdog thread terminated: CUDA error: device-side assert triggered\\n")
os.write(2, b"frame #1: c10d::ProcessGroupNCCL::watchdogHandler() + 0x1\\n" * 1000)
os.abort()""")
    done = run(RESURGE, "run", "--no-warm-start", name, check=False)
    assert done.returncode == 1
    assert done.stderr.endswith("device-side assert triggered [user_error]\n")


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        ("os._exit(0)", "rank 1 on .* exited with 0 while others needed it"),
        ("dist.destroy_process_group(); time.sleep(1); 1 / 0", "rank 1 on .* ZeroDivisionError"),
    ],
)
def test_the_rank_that_left_is_blamed_not_the_one_that_missed_it(script, ending, said):
    name = script(f"""
import torch.distributed as dist
dist.init_process_group("gloo")
if dist.get_rank() == 1:
    {ending}
dist.barrier()""")
    assert re.search(said, run(*RESURGE_RUN, name, check=False).stderr.splitlines()[-1])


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
        family = psutil.Process(launcher.pid).children(recursive=True)
        signal_all([*reversed(family), launcher], signal.SIGTERM)
        assert launcher.wait(120) == 75
    assert "saved step 1 [signal]" in log()
    assert "Traceback" not in log()
    assert not living(family[1:])


def test_a_request_that_goes_unanswered_is_logged_and_the_snapshot_is_saved(script):
    name = script("""
import resurge
from ckpt.training import slot
with resurge.Checkpointer("checkpoints", {}) as checkpointer:
    while not all(buffer.snapshot() for buffer in slot.node_buffers()):
        checkpointer.step()
        time.sleep(0.01)
    with checkpointer.phase("eval"):
        print("ready")
        time.sleep(600)""")
    with started(RESURGE, "run", "--shutdown-timeout=1", name, once="ready") as launcher:
        launcher.send_signal(signal.SIGUSR1)
        assert launcher.wait(120) == 75
    assert "rank 0 did not leave within 1 s; end the phase 'eval'" in log()
    assert "from the workers' memory" in log()


def test_a_variable_that_torch_reads_at_import_makes_the_workers_start_cold(script):
    name = script("""
print("warm" if "torch" in sys.modules else "cold", os.getcwd())
os.chdir("/")
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
import torch
os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and os.kill(os.getpid(), signal.SIGKILL)""")
    done = run(RESURGE, "run", name)
    assert done.stdout.splitlines() == [f"{way} {Path.cwd()}" for way in ("warm", "cold", "cold")]
    assert done.stderr.count("the script sets PYTORCH_CUDA_ALLOC_CONF") == 1
