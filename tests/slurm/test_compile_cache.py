"""The compile cache from job to job. A new $TMPDIR simulates a new node."""

from resurge.site.run_watcher import wait_until

SCRIPT = """
import getpass, os, pathlib, sys, time
cache = pathlib.Path(os.environ["TMPDIR"], f"torchinductor_{getpass.getuser()}")
if not os.path.exists("compiled"):
    (cache / "kernel.py").write_text("the first job's")
    open("compiled", "w").close()
    while not list(pathlib.Path(".resurge").glob("*/compile-cache/*/*.zip")):
        time.sleep(0.1)
    sys.exit(75)
import torch._inductor.compile_fx
print("found", (cache / "kernel.py").read_text())
"""


def test_a_successor_gets_the_cache_from_the_run_record(bare, monkeypatch):
    monkeypatch.setattr(bare, "forks_launchers", False)  # a fork has its $TMPDIR already
    (bare.work / "compiles.py").write_text(SCRIPT)
    bare.submit("export TMPDIR=$(mktemp -d -p $PWD)\nsrun resurge run compiles.py")

    bare.await_events("finished")

    assert "found the first job's" in bare.output()
    wait_until(lambda: not list(bare.work.glob(".resurge/*/compile-cache")), "its deletion")
