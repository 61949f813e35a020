"""`resurge run --checkpoints`, with scripts that save for themselves."""

import signal
from pathlib import Path

import pytest
import torch
from launching import RESURGE, log, started
from support import assert_one_line_error, run

RUN = [RESURGE, "run", "--checkpoints=out"]
SAVING = """
import glob, torch
restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
os.makedirs("out", exist_ok=True)
step = max((torch.load(path)["step"] for path in glob.glob("out/*.pt")), default=0)
def save(name, is_torn=False):
    torch.save({"step": step, "weights": torch.ones(99)}, f"out/{name}.pt")
    is_torn and os.truncate(f"out/{name}.pt", 300)
"""


def test_each_new_checkpoint_is_progress_and_each_torn_one_is_quarantined(script):
    name = script(f"""{SAVING}
step += 10
save(f"ckpt_{{step}}")
if step < 60:
    save(f"ckpt_{{step + 10}}", is_torn=True)
    os.abort()""")
    printed = run(*RUN, name).stderr
    assert "restart 5, in place" in printed  # without progress, the third would be the last
    assert "the script saved step 60 in " in printed
    assert [path.stat().st_size for path in Path("out/.quarantine").iterdir()] == [300] * 5
    assert "quarantined: incomplete" in run(RESURGE, "ckpt", "ls", "out").stdout


def test_a_run_whose_only_checkpoint_is_torn_stops_and_does_not_start_over(script):
    name = script(f"{SAVING}\nstep += 10\nsave('ckpt', is_torn=restarts)\nos.abort()")
    for _ in range(2):
        done = run(*RUN, name, check=False)
        assert done.returncode == 1
        assert "is incomplete (ckpt.pt: ckpt.pt is truncated); restore one" in done.stderr
        assert Path("out/ckpt.pt").stat().st_size == 300


def test_a_run_whose_first_save_is_torn_starts_again(script):
    name = script(f"{SAVING}\nsave('ckpt', is_torn=not restarts)\nrestarts or os.abort()")
    assert "moved it to" in run(*RUN, name).stderr


def test_a_script_that_ignores_its_checkpoint_is_called_out_at_the_first_start(script):
    Path("out").mkdir()
    torch.save({"iter_num": 500}, "out/ckpt.pt")
    name = script("""
import torch
optimizer = torch.optim.Adam([weight := torch.ones(1, requires_grad=True)])
for _ in range(5):
    weight.sum().backward()
    optimizer.step()""")
    assert "STARTING OVER: step 500 is saved" in run(*RUN, name).stderr


def test_a_script_without_a_handler_is_stopped_after_its_next_save(script):
    name = script(f"""{SAVING}
from ckpt.ipc import own_status_block
print("ready")
while not own_status_block().exit_requested:
    time.sleep(0.05)
step = 7
save("ckpt")
time.sleep(600)""")
    with started(*RUN, "--shutdown-timeout=600", name, once="ready") as launcher:
        launcher.send_signal(signal.SIGUSR1)
        assert launcher.wait(120) == 75
    assert "received SIGUSR1; saved step 7 [signal]" in log()


# Megatron needs CUDA, so this script simulates its layout, its handler and its exits.
MEGATRON = """
import pathlib, torch, torch.distributed.checkpoint as dcp
def save_and_exit(*_):
    dcp.save({"w": torch.ones(3)}, checkpoint_id="out/iter_0000100")
    pathlib.Path("out/iter_0000100/metadata.json").write_text("{}")
    pathlib.Path("out/latest_checkpointed_iteration.txt").write_text("100")
    sys.exit(int(sys.argv[1]))
if "--exit-signal-handler" in sys.argv:
    signal.signal(signal.SIGTERM, save_and_exit)
    print("ready")
    time.sleep(600)
save_and_exit()
"""


def test_megatron_gets_term_whatever_the_warning_signal_was(script):
    arguments = [script(MEGATRON), "0", "--exit-signal-handler", "--train-iters=900"]
    with started(*RUN, *arguments, once="ready") as launcher:
        launcher.send_signal(signal.SIGUSR1)
        assert launcher.wait(120) == 75
    assert "received SIGUSR1; saved step 100 [signal]" in log()
    assert "will not save" not in log()


@pytest.mark.parametrize(
    ("arguments", "exit_code", "expected"),
    [
        ("0 --exit-duration-in-mins 230 --train-iters 900", 75, "saved step 100 [time_limit]"),
        ("0 --exit-interval 50 --train-samples 9000", 75, "saved step 100 [time_limit]"),
        ("0 --exit-duration-in-mins 230 --train-iters 100", 0, "the script saved step 100"),
        ("0 --exit-duration-in-mins 230 --train-samples 9000", 0, "the script saved step 100"),
        ("16 --train-iters 900", 75, "on another GPU [gpu_fault]"),
        ("17 --train-iters 900", 17, "failed validation [user_error]"),
        ("16", 16, "exited with 16 [user_error]"),
    ],
)
def test_megatrons_exit_codes(script, arguments, exit_code, expected):
    done = run(*RUN, script(MEGATRON), *arguments.split(), check=False)
    assert done.returncode == exit_code
    assert expected in done.stderr


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--checkpoints=s3://bucket/run train.py", "a directory that all nodes have mounted"),
        ("--preload=a/b train.py", "names of modules"),
        ("--preload=json --no-warm-start train.py", "--preload needs the warm start"),
        ("trl sft --accelerate_config=zero3", "--accelerate_config is for the launcher"),
        ("llamafactory-cli chat", "only `llamafactory-cli train`"),
    ],
)
def test_bad_flags_get_one_line(words, expected):
    assert_one_line_error(run(RESURGE, "run", *words.split(), check=False), expected)
