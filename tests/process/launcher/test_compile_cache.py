"""The compile cache under real launchers. Each has a $TMPDIR of its own, which simulates a node."""

import getpass
import os
import signal
from pathlib import Path

import pytest
from launching import await_log, log, started
from outages import lost_mount
from ports import free_port
from support import PLAIN_USER, needs_root, run

from ckpt.runs.job_key import KEY_VARIABLE, new_secret
from resurge.site.run_watcher import wait_until

CACHE = f"torchinductor_{getpass.getuser()}"
# Writes where a compiler would, and trains until there is a file called `stop`.
WRITES_A_KERNEL = f"""
import pathlib
kernel = pathlib.Path(os.environ["TMPDIR"], "{CACHE}", "ab", "kernel.py")
kernel.parent.mkdir(exist_ok=True)
kernel.write_text("compiled")
pathlib.Path("pid").write_text(str(os.getpid()))
print("generation", os.environ["TORCHELASTIC_RESTART_COUNT"])
while not os.path.exists("stop"):
    time.sleep(0.05)
"""


def on_node(name, **variables):
    Path(name).mkdir(exist_ok=True)
    env = {k: v for k, v in os.environ.items() if not k.startswith(("TORCHINDUCTOR", "TRITON"))}
    paths = {"TMPDIR": name, "HOME": "home", "RESURGE_COMPILE_CACHE": "shared/store"}
    return env | {key: str(Path(path).absolute()) for key, path in paths.items()} | variables


@pytest.fixture(autouse=True)
def shared(in_a_new_directory):
    Path("shared").mkdir()


def test_a_new_node_loads_what_another_has_compiled(script):
    # Without vector instructions and precompiled headers, a compile takes a third of the time.
    name = script("""
import torch
from torch._dynamo.utils import counters
options = {"cpp.vec_isa_ok": False}
if hasattr(torch._inductor.config, "cpp_cache_precompile_headers"):
    options["cpp_cache_precompile_headers"] = False
if sys.argv[1] == "second":
    import torch._inductor.cpp_builder
    torch._inductor.cpp_builder.CppBuilder.build = lambda self: sys.exit("it compiles again")
with torch._inductor.config.patch(options):
    result = torch.compile(lambda x: x * 2 + 1)(torch.ones(2))
print(result.tolist(), "hits:", counters["inductor"]["fxgraph_cache_hit"])
""")
    first, second = (run("resurge", "run", name, n, env=on_node(n)) for n in ("first", "second"))

    assert "[3.0, 3.0] hits: 0" in first.stdout
    assert "[3.0, 3.0] hits: 1" in second.stdout


def test_a_spare_has_the_cache_before_it_is_needed(script):
    meeting = "--nnodes=1", "--spares=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    key, name = {KEY_VARIABLE: new_secret()}, script(WRITES_A_KERNEL)

    def launcher(rank):
        env = on_node(f"n{rank}", **key)
        return started("resurge", "run", *meeting, f"--node-rank={rank}", name, env=env)

    with launcher(0), launcher(1):
        copy = Path("n1", CACHE, "ab/kernel.py")
        wait_until(copy.exists, "the spare's copy")
        assert copy.read_text() == "compiled"
        assert log().count("generation") == 1


def test_a_hung_store_holds_up_neither_a_restart_nor_the_exit(script):
    argv = "resurge", "run", script(WRITES_A_KERNEL)
    with (
        lost_mount(Path("shared").absolute(), hangs=True),
        started(*argv, env=on_node("n1"), once="generation 0") as launcher,
    ):
        os.kill(int(Path("pid").read_text()), signal.SIGKILL)
        await_log("generation 1")
        Path("stop").touch()
        assert launcher.wait(120) == 0


def test_a_job_that_never_compiles_stores_nothing_and_may_place_its_own_cache(script):
    (earlier := Path("n1", CACHE, "ab")).mkdir(parents=True)
    (earlier / "kernel.py").touch()
    name = script("""
import torch
torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
print(os.environ["TRITON_CACHE_DIR"], os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", "mine"))
""")
    done = run("resurge", "run", name, env=on_node("n1"))

    assert done.stdout.split() == [str(Path("n1", CACHE, "triton/0").absolute()), "mine"]
    assert not list(Path("shared").iterdir())


@needs_root
def test_a_cache_that_another_user_has_made_is_not_used(script):
    (theirs := Path("n1", CACHE)).mkdir(parents=True)
    os.chown(theirs, PLAIN_USER.pw_uid, -1)
    name = script("""
from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir
print(cache_dir(), default_cache_dir())
""")
    done = run("resurge", "run", name, env=on_node("n1"))

    (own,) = Path("n1").absolute().glob(f"resurge-tmp-*/{CACHE}")
    assert done.stdout.split() == [str(own)] * 2
    assert "another user has written to" in done.stderr
