"""Workers that are forked with torch imported behave like new processes."""

import json
from pathlib import Path

import pytest
from launching import RESURGE, RESURGE_RUN, log, started
from support import assert_one_line_error, run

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
from ckpt.launcher.workers import warm_start
print(warm_start.preload(warm_start.LaunchOptions(command=["train.py"])))"""
    assert run("python", "-c", check).stdout == "True\n"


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


def test_a_preloaded_module_is_imported_once_and_sees_the_scripts_arguments(script):
    Path("library.py").write_text("import sys; print('imported for', *sys.argv)")
    name = script("import library\nos.environ['TORCHELASTIC_RESTART_COUNT'] == '0' and os.abort()")
    done = run(*RESURGE_RUN, "--preload=library", name, "--lr=1")
    assert done.stdout == "imported for script.py --lr=1\n"
    assert "restart 1" in done.stderr


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch; torch.cuda._initialized = True", "library initialises CUDA"),
        (
            "import threading; threading.Thread(None, threading.Event().wait, 'uploader', "
            "daemon=True).start()",
            "library starts a thread (uploader)",
        ),
        ("import _thread, time; _thread.start_new_thread(time.sleep, (600,))", "starts a thread"),
        ("import no_such_package", "cannot import library (ModuleNotFoundError"),
    ],
)
def test_a_module_that_a_fork_would_break_is_refused_by_name(script, source, expected):
    Path("library.py").write_text(source)
    done = run(RESURGE, "run", "--preload=json,library", script("print('ran')"), check=False)
    assert_one_line_error(done, expected, "leave it out")
    assert not done.stdout


def test_what_a_preloaded_module_has_read_from_the_environment_is_never_stale(script):
    Path("library.py").write_text("import os; CACHE, RANK = map(os.getenv, ['CACHE', 'RANK'])")
    name = script("import torch\nos.environ['CACHE'] = 'x'\nimport library\nprint(library.CACHE)")
    done = run(RESURGE, "run", "--preload=library", name)
    assert done.stdout == "x\n"
    assert "the script sets CACHE, which library reads when it is imported" in done.stderr
    assert "library reads RANK when it is imported" in done.stderr


def test_slow_imports_in_a_restart_lead_to_a_hint(script):
    Path("site-packages").mkdir()
    Path("site-packages/heavy.py").write_text("import time; time.sleep(1.5)")
    name = script("""
import torch
optimizer = torch.optim.SGD([torch.ones(1)])
sys.path.append("site-packages")
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    os.abort()
import heavy
optimizer.step()
time.sleep(600)""")
    with started(RESURGE, "run", name, once="; `--preload heavy` does them only once"):
        assert "imports took" in log()
