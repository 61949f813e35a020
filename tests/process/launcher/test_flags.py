"""torchrun's flags and environment."""

import json
import os
import sys
from pathlib import Path

import pytest
from launching import RESURGE, RESURGE_RUN, TORCHRUN
from support import assert_one_line_error, run


def test_the_environment_is_torchruns(script):
    name = script(
        "import json; json.dump(dict(os.environ), open(f'env-{os.environ[\"RANK\"]}', 'w'))"
    )
    seen = []
    for launcher in (TORCHRUN, ["resurge", "run", *TORCHRUN[1:]]):
        run(*launcher, "--max-restarts=2", "--rdzv_id=job", "--role=trainer", name)
        seen.append(json.loads(Path("env-1").read_text()))
    theirs, ours = ({k: v for k, v in env.items() if os.environ.get(k) != v} for env in seen)
    for name in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_ERROR_FILE"):
        assert theirs.pop(name) and ours.pop(name)
    theirs.pop("TORCHELASTIC_SIGNALS_TO_HANDLE", None)
    theirs.pop("PWD", None)  # conda's torchrun starts as a shell script
    assert ours.items() >= theirs.items()
    assert ours["TORCH_NCCL_DUMP_ON_TIMEOUT"] == "1"


def test_a_script_runs_as_python_would_run_it(script, tmp_path):
    (tmp_path / "neighbour.py").write_text("def square(x): return x * x")
    name = script("""
import atexit, multiprocessing, neighbour
def cube(x): return x ** 3
if __name__ == "__main__":
    atexit.register(print, "the end")
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.map(cube, [2]), pool.map(neighbour.square, [2]))
    print(sys.argv, sys.path[0], __file__)""")
    for start in ([name], ["-m", "script"]):
        arguments = [*start, "--nproc-per-node", "--help", "a b", "--"]
        assert run("resurge", "run", *arguments).stdout == run(sys.executable, *arguments).stdout


def test_any_program_with_its_output_in_files_and_on_the_console():
    program = ["--no_python", "sh", "-c", "echo out $RANK; printf 'err '$RANK >&2"]
    done = run(*RESURGE_RUN, "--log_dir=logs", "-r", "3", "--tee=1:3", "--standalone", *program)
    assert (done.stdout, done.stderr) == ("[default1]:out 1\n", "[default1]:err 1\n")
    (folder,) = Path("logs").glob("*/attempt_0")
    assert (folder / "0/stdout.log").read_text() == "out 0\n"
    assert (folder / "1/stderr.log").read_text() == "err 1"
    assert run(*RESURGE_RUN, "--local-ranks-filter=1", *program).stdout == "out 1\n"


def test_torchs_record_reaches_the_result_through_a_wrapper(script):
    script("""
from torch.distributed.elastic.multiprocessing.errors import record
record(lambda: {}["labels"])()""")
    wrapper = ["--no-python", "sh", "-c", "python script.py 2>/dev/null"]
    done = run(RESURGE, "run", "--log-dir=logs", *wrapper, check=False)
    assert_one_line_error(done, "rank 0", "KeyError: 'labels'")
    assert len(list(Path("logs").glob("*/attempt_0/0/error.json"))) == 1


@pytest.mark.parametrize("flags", [[], ["--no-warm-start"]], ids=["warm", "cold"])
def test_a_script_may_have_a_ckpt_of_its_own(script, flags):
    Path("ckpt.py").write_text("WHOSE = ipc = 'mine'")
    name = script("""
import ckpt, resurge, torch
with resurge.Checkpointer("checkpoints", {"state": {"x": torch.ones(2)}}) as checkpointer:
    checkpointer.restore()
    checkpointer.step()
print(ckpt.WHOSE)""")
    assert run(RESURGE, "run", *flags, name).stdout == "mine\n"


def test_without_the_launcher_a_ckpt_beside_the_script_is_named_as_the_problem(script):
    Path("ckpt.py").touch()
    name = script("import resurge; resurge.Checkpointer")
    hidden = run(sys.executable, name, check=False).stderr.splitlines()[-1]
    assert "ckpt.py shadows Resurge's package `ckpt`; rename it" in hidden


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--start_method=spawn x", "--start-method is not supported"),
        ("--start=spawn x", "--start-method is not supported"),
        ("--rdzv=x x", "could be --rdzv-backend or --rdzv-endpoint"),
        ("--retry=patience=1h x", "the keys are first_delay"),
        ("--retry=give_up_after=5 x", "has no unit"),
        ("--nnodes=3:2 x", "N or MIN:MAX"),
        ("--nnodes=2 x", "--rdzv-endpoint"),
        ("--nproc-per-node=9999 x", "1 to 1024"),
        ("--rdzv-backend=zookeeper x", "static, c10d or etcd"),
        ("--rdzv-conf=store_type=file x", "'store_type' is not supported"),
        ("--rdzv-conf=join_timeout=soon x", "join_timeout"),
        ("--rdzv-endpoint=a:b:c x", "HOST:PORT"),
        ("--tee=7 x", "3 (both)"),
        ("--no-python -m x", "exclude each other"),
        ("--log-dir=/dev/null/x x", "cannot write in /dev/null/x"),
        ("trian.py", "no script 'trian.py'"),
        ("-m trian", "no module 'trian'"),
        ("--no-python ./trian", "cannot run './trian'"),
    ],
)
def test_a_mistake_gets_one_line(words, expected):
    assert_one_line_error(run(*RESURGE_RUN, *words.split(), check=False), expected)


def test_torchruns_abbreviations_and_newer_flags_work(script, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    name = script("print(*map(os.getenv, ['RANK', 'LOCAL_RANK', 'CUDA_VISIBLE_DEVICES']), end=';')")
    flags = (
        "--nnode=1 --nproc 2 --max_r=0 --rdzv-conf=read_timeout=600 --virtual --numa-b=node -t 1"
    )
    done = run(RESURGE, "run", "--no-warm-start", *flags.split(), name)
    assert sorted(done.stdout.split("\n")) == ["", "[default0]:0 0 5;", "[default1]:1 0 3;"]
    assert "--numa-binding has no effect" in done.stderr


@pytest.mark.parametrize("closed", [">&-", "<&- >&- 2>&-"])
def test_closed_streams_do_no_harm(script, closed):
    name = script("print('lost'); open('ran', 'w')")
    assert not run("sh", "-c", f"resurge run --no-warm-start {name} {closed}").stderr
    assert Path("ran").exists()


def test_too_low_a_limit_on_open_files_gets_one_line_and_the_stated_one_will_do(script):
    flags = "--nproc-per-node=2 --no-warm-start --tee=3 --log-dir=logs"
    launch = f"exec resurge run {flags} {script('')}"
    done = run("sh", "-c", f"ulimit -n 16; {launch}", check=False)
    assert_one_line_error(done, "needs 96 open files", "ulimit -n")
    run("sh", "-c", f"ulimit -n 96; {launch}")
