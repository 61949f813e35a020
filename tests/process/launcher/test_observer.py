"""What the launcher alone sees of an unchanged script: its steps, its hangs, and a fresh start."""

import re
from pathlib import Path

import pytest
from launching import RESURGE, RESURGE_RUN, await_log, log, started
from support import run

TRAINING = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
is_first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.AdamW(model.parameters())
def train(steps, seconds=0):
    for _ in range(steps):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        time.sleep(seconds)
def repeat(work, seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        work()
"""
HANGING = f"""{TRAINING}
train(5)
def wait_for_data():
    while is_first and not os.path.exists("data"):
        time.sleep(1)
if dist.get_rank() == 1:
    wait_for_data()
dist.barrier()"""


def test_with_a_timeout_a_hang_restarts_the_workers(script):
    printed = run(*RESURGE_RUN, "--hang-timeout=2", script(HANGING)).stderr
    assert re.search(r"restart 1, in place: rank 1 on \S+ hangs: wait_for_data \(script", printed)
    assert "after step 5 [hang]" in printed


def test_by_default_a_hang_prints_the_stacks_and_only_warns(script):
    shorter_default = (
        "import sys; from resurge.cli import main, run\n"
        "next(p for p in run.run.params if p.name == 'hang_timeout').default = 2\n"
        "main.main(sys.argv[1:], 'resurge')"
    )
    with started("python", "-c", shorter_default, *RESURGE_RUN[1:], script(HANGING)) as launcher:
        await_log("give --hang-timeout to have a hang restart the workers")
        Path("data").touch()
        assert launcher.wait(120) == 0
    assert "rank 1:\n    wait_for_data (script.py" in log()
    assert "restart 1" not in log()


# Each lasts 20 times a step, and 2.5 times the timeout.
LONG_STRETCHES = {
    "evaluation": "with torch.no_grad(): repeat(lambda: model(torch.ones(999, 4)), 5)",
    "one slow line": "repeat(lambda: sum(range(10**7)), 5)",
    "evaluation with collectives": "for _ in range(20): time.sleep(0.25); dist.barrier()",
    "evaluation with output": "for n in range(20): time.sleep(0.25); print(n)",
    "compile": "torch.compile(model, backend=lambda g, _: time.sleep(5) or g)(torch.ones(4))",
    "save": """
class Slow:
    def __reduce__(self):
        return time.sleep(5) or (int, ())
torch.save(Slow(), "slow.pt")""",
    "save to a slow disk": """
with open("weights", "wb", buffering=0) as file:
    for _ in range(20): file.write(b"x" * 999); time.sleep(0.25)""",
    "child process": "os.system('timeout 5 sh -c \"while :; do :; done\"')",
}


@pytest.mark.parametrize("stretch", LONG_STRETCHES)
def test_a_long_stretch_without_steps_is_no_hang(script, stretch):
    name = script(f"{TRAINING}\ntrain(4, 0.25)\n{LONG_STRETCHES[stretch]}\ntrain(1)")
    done = run(RESURGE, "run", "--hang-timeout=2", "--max-restarts=0", name)
    assert "no progress" not in done.stderr


def test_a_loop_that_only_polls_is_a_hang(script):
    poll = "def poll():\n    time.sleep(0.3)\nwhile True:\n    poll()"
    name = script(f"{TRAINING}\ntrain(4)\n{poll}")
    done = run(RESURGE, "run", "--hang-timeout=2", "--max-restarts=0", name, check=False)
    assert "hangs: poll (script.py" in done.stderr


def test_several_optimizers_make_one_step_and_its_time_is_reported(script):
    name = script(f"""{TRAINING}
from ckpt.ipc import own_status_block
second = torch.optim.SGD([torch.ones(1, requires_grad=True)])
for _ in range(12):
    train(1, 0.02)
    second.step()
print(own_status_block().steps)""")
    done = run(RESURGE, "run", name)
    assert done.stdout == "12\n"
    assert float(re.search(r"a step takes (\S+) ms", done.stderr)[1]) >= 20
    unobserved = run(RESURGE, "run", "--no-observe", "--hang-timeout=9", name)
    assert unobserved.stdout == "0\n"
    assert "--hang-timeout needs a Checkpointer or a Monitor" in unobserved.stderr


def test_torch_compile_makes_the_same_graphs_with_and_without_the_observer(script):
    name = script(f"""{TRAINING}
from ckpt.ipc import own_status_block
graphs = []
def backend(graph, _):
    graphs.append(len(graph.graph.nodes))
    return graph
model = torch.compile(torch.nn.parallel.DistributedDataParallel(model), backend=backend)
train(3)
steps = own_status_block().steps
optimizer.step = torch.compile(optimizer.step, backend=backend)
train(3)
dist.get_rank() or print(steps, graphs)""")
    observed, plain = (run(*RESURGE_RUN, *flags, name).stdout for flags in ([], ["--no-observe"]))
    assert observed.startswith("3 [")
    assert observed[1:] == plain[1:]


@pytest.mark.parametrize("kind", ["AdamW", "SGD"])
@pytest.mark.parametrize("resumes", [False, True])
def test_a_restarted_script_that_starts_over_is_called_out(script, kind, resumes):
    name = script(f"""{TRAINING}
optimizer = torch.optim.{kind}(model.parameters())
if {resumes} and not is_first:
    optimizer.load_state_dict(torch.load("state.pt")[1])
train(9)
torch.save((model.state_dict(), optimizer.state_dict()), "state.pt")
is_first and os.abort()""")
    printed = run(RESURGE, "run", name).stderr
    assert printed.count("SEEMS TO BE STARTING OVER: it had reached step 9") == (not resumes)


def test_a_cold_worker_is_observed_too(script):
    name = script(f"{TRAINING}\ntrain(5)\nis_first and time.sleep(600)")
    printed = run(RESURGE, "run", "--no-warm-start", "--hang-timeout=1", name).stderr
    assert "after step 5 [hang]" in printed


@pytest.mark.slow
def test_a_slow_rank_is_named(script):
    name = script(f"""{TRAINING}
model = torch.nn.parallel.DistributedDataParallel(model)
train(10**6, 0.1 if dist.get_rank() else 0.02)""")
    with started(*RESURGE_RUN, name, once="times the median for its own work"):
        assert re.search(r"rank 1 on \S+ takes \S+ times the median", log())
