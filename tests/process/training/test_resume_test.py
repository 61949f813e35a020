"""`resurge test-resume`, on scripts that make one mistake each, and on the examples."""

import importlib.util
import json
import shutil
from pathlib import Path

import pytest
import torch
from launching import RESURGE
from support import CHECKOUT, SCRIPTS, run, unavailable

FORGETFUL, SAVES_ITSELF = SCRIPTS / "forgetful.py", SCRIPTS / "saves_itself.py"
LOOP = """
import torch
from resurge import Checkpointer
{before}
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
with Checkpointer({arguments}, state=dict(model=model, optimizer=optimizer)) as checkpointer:
    start = checkpointer.restore()
    {after}
    for step in range(start, {steps}):
        optimizer.zero_grad()
        model(torch.randn(4)).sum().backward()
        {within}
        optimizer.step()
        checkpointer.step()
"""


def loop(before="torch.manual_seed(0)", arguments="'runs/a'", after="", steps=100, within=""):
    return LOOP.format(before=before, arguments=arguments, after=after, steps=steps, within=within)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def warm_starts_only(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")


def resume_test(*arguments):
    return run(RESURGE, "test-resume", "--steps=6", *arguments, check=False)


def verdict_on(*arguments):
    done = resume_test("--json", *arguments)
    assert done.stdout, done.stderr
    verdict = json.loads(done.stdout)
    assert done.returncode == (0 if verdict["identical"] else 1)
    return verdict


def all_files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize(
    ("mistake", "name", "differs", "advice"),
    [
        ("scheduler", "scheduler", "scheduler", 'add "scheduler": scheduler'),
        ("scaler", "scaler", "scaler", 'add "scaler": scaler'),
        ("ema", "ema", "ema", 'add "ema": ema'),
        ("sampler", "loader", "batch", "checkpointer.batches(loader)"),
        ("augment", "augment", "batch", 'add "augment": {"augment": augment}'),
        slow("optimizer", "optimizer", "optimizer state", 'add "optimizer": optimizer'),
        slow("shadow", "shadow", "shadow", 'add "shadow": shadow'),
        slow("masks", "masks", "loss", 'add "masks": masks'),
        slow("progress", "progress", "loss", 'add "progress": progress'),
        slow("attribute", "model.mean", "loss", "make it a buffer"),
        slow("order", "scheduler", "scheduler", "only before checkpointer.step()"),
        slow("directory", "step", "step", "directory's name the same"),
    ],
)
def test_it_names_the_one_cause_of_a_mistake(mistake, name, differs, advice):
    verdict = verdict_on(FORGETFUL, mistake)
    assert (verdict["identical"], verdict["reproducible"], verdict["step"]) == (False, True, 3)
    assert differs in verdict["differs"]
    (cause,) = verdict["causes"]
    assert cause["name"] == name
    assert advice in cause["fix"]


@pytest.mark.parametrize(
    ("key", "name", "advice"),
    [
        ("ahead", "inputs", "save `inputs` and `targets`"),
        slow("rng", "torch RNG", "torch.set_rng_state()"),
        slow("model", "model", "model.load_state_dict()"),
        slow("step", "step", "count on from the step"),
    ],
)
def test_it_names_what_a_loop_with_a_monitor_forgets(key, name, advice):
    (cause,) = verdict_on(SAVES_ITSELF, "out", key)["causes"]
    assert cause["name"] == name
    assert advice in cause["fix"]


@pytest.mark.slow
def test_it_finds_a_seed_that_is_set_after_the_restore(script):
    (cause,) = verdict_on(script(loop(after="torch.manual_seed(1)")))["causes"]
    assert cause["problem"] == "the script seeds or draws from the torch RNG after the restore"


@pytest.mark.slow
def test_it_finds_data_that_depends_on_the_order_of_a_set(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED")
    verdict = verdict_on(FORGETFUL, "set")
    assert verdict["step"] == 5
    assert "vocabulary" in verdict["causes"][0]["problem"]


def test_an_exact_script_passes_and_its_unsaved_statistics_are_listed():
    done = resume_test(FORGETFUL, "none")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines() == [
        "The resume is exact: 6 steps are identical, with an interruption after step 2 and after "
        "step 4.",
        "Not restored, which is harmless if only logged: total_loss",
    ]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (loop(before=""), "torch RNG"),
        slow(loop(within="model.bias.grad += time.time() % 1"), "nondeterminism"),
    ],
    ids=["unseeded", "noisy"],
)
def test_runs_that_differ_by_themselves_are_not_blamed_on_the_resume(script, text, name):
    verdict = verdict_on(script(text))
    assert (verdict["identical"], verdict["reproducible"], verdict["step"]) == (False, False, 1)
    assert [cause["name"] for cause in verdict["causes"]] == [name]


@pytest.mark.parametrize("directory", ["'runs/a'", slow("os.environ['REAL'] + '/runs/a'")])
def test_a_real_runs_checkpoints_and_mirror_are_neither_read_nor_changed(
    script, monkeypatch, tmp_path, directory
):
    monkeypatch.setenv("REAL", str(tmp_path))
    name = script(loop(arguments=f"{directory}, mirror=os.environ['REAL'] + '/mirror'", steps=8))
    run(RESURGE, "run", name)  # a test that resumed from its end would have no steps left
    before = all_files()
    assert Path("mirror") in before
    assert verdict_on(name)["identical"]
    assert all_files() == before


@pytest.mark.parametrize("is_absolute", [True, slow(False)])
def test_a_scripts_own_files_are_read_but_not_changed(tmp_path, is_absolute):
    Path("out").mkdir()
    Path("out/log.txt").write_text("the real run\n")
    torch.save({"step": 100}, "out/last.pt")
    before = all_files()
    verdict = verdict_on(SAVES_ITSELF, tmp_path / "out" if is_absolute else "out")
    assert verdict["identical"]
    assert "after step 102" in verdict["reason"]
    assert all_files() == before


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("os.remove(os.environ['REAL'] + '/empty.yaml')", "outside the test's scratch folder"),
        ("raise ValueError('bad \\x1b[2J')", "ValueError: bad"),
        (loop(steps=2), "the script ended after 2 steps"),
        slow(
            "import torch\no = torch.optim.SGD([torch.ones(1)])\nwhile True: o.step()",
            "trains without a Checkpointer",
        ),
    ],
    ids=["deletes", "raises", "short", "bare"],
)
def test_a_script_that_cannot_be_tested_gets_an_error(script, monkeypatch, tmp_path, text, words):
    monkeypatch.setenv("REAL", str(tmp_path))
    name, before = script(text), all_files()
    done = resume_test(name)
    assert (done.returncode, done.stdout) == (1, "")
    assert words in done.stderr
    assert "\x1b" not in done.stderr
    assert all_files() == before


@pytest.mark.slow
def test_a_crash_after_the_resume_is_a_verdict(script):
    verdict = verdict_on(script(loop(within="first = 1 if step == 0 else first")))
    assert (verdict["identical"], verdict["step"]) == (False, 3)
    assert "NameError" in verdict["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["train", "elastic", "with_accelerate", "with_lightning"])
def test_the_examples_pass(name):
    """Those that need more packages, or a model, are in tests/frameworks."""
    if name == "with_lightning" and not importlib.util.find_spec("lightning"):
        unavailable("Lightning is not installed; `make test` installs it")
    script, before = shutil.copy(CHECKOUT / f"examples/{name}.py", "."), all_files()
    verdict = verdict_on("--nproc-per-node=2", script)
    assert verdict["identical"], verdict
    assert all_files() == before
