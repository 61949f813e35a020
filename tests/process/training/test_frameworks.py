"""The callbacks, in real trainers."""

import gc
import importlib
import itertools
import multiprocessing
import os
import resource
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import NamedTuple

import pytest
import ranks
import torch
import torch.distributed as dist
from full_disk import SimulatedDisk, fill_the_disk_for_folders
from launching import RESURGE_RUN
from ranks import on_ranks
from support import SCRIPTS, unavailable
from support import run as run_command
from training import assert_identical, flip_a_byte, names, restored_step

import resurge
from ckpt.ipc import LOSS_BUCKETS, WorkerActivity, own_status_block
from ckpt.launcher.workers import entrypoint
from ckpt.storage import memory_limit, save_interval
from ckpt.storage.directory import read_manifest
from ckpt.storage.listing import list_checkpoints, verify_checkpoint
from ckpt.training.frameworks import automatic
from ckpt.training.frameworks.memory_directory import MemoryDirectory
from resurge import ResurgeError


class Framework(NamedTuple):
    script: str
    callback: str
    weights_file: str
    last_step: int
    on_four_ranks: dict
    too_old: dict
    private_method: str

    def own_saves(self, folder):
        """Return the options with which the framework saves every third step by itself."""
        return importlib.import_module(self.script).own_saves(folder)

    def train(self, folder=None, on_step=lambda _: None, every=1, **options):
        callbacks = [getattr(resurge, self.callback)(folder, every=every)] if folder else []
        return importlib.import_module(self.script).train(callbacks, on_step, **options)


LIGHTNING = Framework(
    "scripts.with_lightning",
    "LightningCallback",
    "lightning.ckpt",
    6,
    {"devices": 4, "strategy": "ddp_find_unused_parameters_true"},
    {"lightning": "2.4.0"},
    "lightning.pytorch.loops._TrainingEpochLoop._num_ready_batches_reached",
)


HUGGING_FACE = Framework(
    "scripts.with_huggingface",
    "HuggingFaceCallback",
    "model.safetensors",
    8,
    {},
    {"transformers": "4.56.2", "accelerate": "1.9.0"},
    "transformers.Trainer._save_checkpoint",
)


def has_user_namespaces():
    return run_command("unshare", "--map-root-user", "--mount", "true", check=False).returncode == 0


@pytest.fixture
def user_namespaces():
    if not has_user_namespaces():
        unavailable("this machine allows no user namespaces")


def test_a_directory_in_memory_is_mounted_nowhere_and_has_a_limit(user_namespaces):
    before = Path("/proc/self/mounts").read_text()
    memory = MemoryDirectory(1 << 20)
    memory.path.mkdir()
    with pytest.raises(OSError, match="No space left"):
        (memory.path / "large").write_bytes(bytes(2 << 20))
    assert Path("/proc/self/mounts").read_text() == before
    assert not Path("/dev/shm/proc").exists()
    with pytest.raises(FileNotFoundError):
        memory.path.resolve().mkdir(parents=True)
    memory.close()


@pytest.mark.parametrize(
    ("framework", "options"),
    [
        (HUGGING_FACE, {}),
        pytest.param(LIGHTNING, {"devices": 2, "strategy": "ddp"}, marks=pytest.mark.slow),
    ],
    ids=["HuggingFaceCallback", "LightningCallback"],
)
def test_a_killed_trainer_resumes_from_its_snapshot(framework, options, script, user_namespaces):
    name = script(f"""
sys.path.insert(0, {str(SCRIPTS.parent)!r})
import resurge, torch
from {framework.script} import train
def on_step(step):
    if step == 5 and os.environ["RANK"] == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os.kill(os.getpid(), signal.SIGKILL)
callback = resurge.{framework.callback}("saves", every="1h", snapshot_every=1)
results = train([callback], on_step, **{options}), train([], **{options})
torch.save(results, f"results-{{os.environ['RANK']}}.pt")""")
    printed = run_command(*RESURGE_RUN, name).stderr
    assert_identical(*torch.load("results-0.pt"))
    flushed, last = (read_manifest(Path("saves", name)) for name in names(Path("saves")))
    assert flushed.step in (3, 4)
    assert f"saved step {flushed.step} from the workers' memory" in printed
    assert f"restored step {flushed.step} " in printed
    assert flushed.files.keys() == last.files.keys()


@pytest.mark.parametrize("framework", [LIGHTNING, HUGGING_FACE], ids=lambda f: f.callback)
def test_a_callback_in_its_trainer(framework, tmp_path, subtests):
    """The checks share one process, since importing a trainer takes seconds."""
    (failures,) = on_ranks(1, run_checks, framework, tmp_path)
    for name, failure in failures.items():
        with subtests.test(name):
            assert not failure, failure


def run_checks(framework, top):
    """Return the traceback of each check by its name, or None if it has passed."""
    dist.destroy_process_group()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    os.chdir(top)
    script = importlib.import_module(framework.script)
    gc.freeze()
    ranks._FORKS = multiprocessing.get_context("fork")  # the ranks inherit the import
    failures = {}

    def run(check, *arguments, suffix=""):
        name = check.__name__ + suffix
        try:
            check(framework, top / name, *arguments)
            failures[name] = None
        except BaseException:
            failures[name] = traceback.format_exc()
        forget_the_exit_request()

    run(check_four_ranks)  # first, or the forked ranks would share this process's status block
    for number, options in enumerate(script.VARIANTS):
        run(check_exiting_after_every_step, options, suffix=f"_{number}")
    expected = framework.train()
    run(check_progress)
    run(check_corruption, expected)
    run(check_failing_writes, expected)
    if has_user_namespaces():
        run(check_a_slow_and_then_full_disk, expected)
    run(check_saves_that_must_block, expected)
    run(check_a_start_on_a_full_disk, expected)
    run(check_a_crash_loop)
    run(check_unsupported_releases)
    if framework == LIGHTNING:
        run(check_lightnings_refusals)
    else:
        run(check_renamed_weights)
        run(check_trainers_refusals)
    os.environ.pop("WORLD_SIZE", None)
    run(check_an_unchanged_script)  # last, since it patches the trainer's class
    return failures


def forget_the_exit_request():
    """Clear the signal, which stays set in a process that has caught the exit with 75."""
    own_status_block().signal = 0


def check_four_ranks(framework, folder):
    on_ranks(4, exit_and_resume_as_launched, framework, folder)
    with pytest.raises(ResurgeError, match="saved with a world size of 4, and this job's is 1"):
        framework.train(folder)


def exit_and_resume_as_launched(framework, folder):
    as_launched = {"TORCHELASTIC_RUN_ID": "7", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    os.environ.update(as_launched, GROUP_RANK="0")
    check_exiting_after_every_step(framework, folder, framework.on_four_ranks)


def check_exiting_after_every_step(framework, folder, options):
    expected, steps, weights = framework.train(**options), set(), None

    def ask_to_exit(step):
        assert own_status_block().activity == WorkerActivity.TRAINING
        assert own_status_block().step in (step - 1, step)
        if step not in steps and step:
            os.kill(os.getpid(), signal.SIGTERM if step % 2 else signal.SIGUSR1)
        steps.add(step)

    exits = []
    while weights is None:
        try:
            weights = framework.train(folder, ask_to_exit, every="1h", **options)
        except SystemExit as exited:
            exits.append(exited.code)
    assert exits == [75] * (max(steps) - 1)
    assert_identical(weights, expected)
    assert_identical(framework.train(folder, pytest.fail, **options), expected)  # it is finished


def check_progress(framework, folder):
    framework.train(folder)
    status = own_status_block()
    assert (status.step, status.total_steps) == (framework.last_step, framework.last_step)
    assert status.loss_buckets[(status.loss_bucket_count - 1) % LOSS_BUCKETS].last == status.step
    if framework == HUGGING_FACE:
        callback, script = resurge.HuggingFaceCallback(folder / "logged"), framework.script
        logging = {"logging_strategy": "steps", "logging_steps": 1, "max_steps": 2}
        trainer = importlib.import_module(script).build([callback], **logging)
        trainer.train(callback.checkpoint_for(trainer))
        *_, last = (entry["loss"] for entry in trainer.state.log_history if "loss" in entry)
        assert status.loss == pytest.approx(last, rel=1e-3)  # of two accumulated batches


def check_corruption(framework, folder, expected):
    last = framework.last_step
    framework.train(folder)
    assert names(folder) == [f"step_{step}" for step in range(last - 2, last + 1)]
    flip_a_byte(folder / f"step_{last}" / framework.weights_file)
    (folder / f"step_{last - 1}/rank_0.pickle").unlink()
    assert [verify_checkpoint(e).state for e in list_checkpoints(folder)] == [
        "damaged",
        "damaged",
        "whole",
    ]

    steps = []
    assert_identical(framework.train(folder, steps.append), expected)
    assert {last - 1, last} <= set(steps) <= {last - 2, last - 1, last}
    assert (folder / f"step_{last}.damaged").is_dir()
    with pytest.raises(ResurgeError, match="is in the format of"):
        restored_step(folder)

    for path in folder.glob(f"step_?/{framework.weights_file}"):
        flip_a_byte(path)
    with pytest.raises(ResurgeError, match=r"every checkpoint in .* is corrupt"):
        framework.train(folder, pytest.fail)


def check_failing_writes(framework, folder, expected):
    """The kernel refuses the save of step 2, and the final one until its second try."""
    limits, last = resource.getrlimit(resource.RLIMIT_FSIZE), framework.last_step

    def limit(step):
        is_full = step in (2, last)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]) if is_full else limits)

    def free_space(_failures):
        limit(0)
        return 0

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(save_interval, "seconds_until_retry", free_space)
        assert_identical(framework.train(folder, limit, every=2), expected)
    assert "step_2" not in names(folder)
    assert names(folder)[-1] == f"step_{last}"
    assert {verify_checkpoint(entry).state for entry in list_checkpoints(folder)} == {"whole"}


def check_a_slow_and_then_full_disk(framework, folder, expected):
    """The save of step 2 ends only once training has gone on, and fails. The retry succeeds."""
    has_gone_on, failures = threading.Event(), []

    def on_step(step):
        if step == 1:
            disk.is_full = True
        if step == 3:
            has_gone_on.set()

    def fsync(descriptor):
        if disk.is_full:
            assert has_gone_on.wait(60)
        disk.fsync(descriptor)

    def free_space(count):
        disk.is_full = False
        failures.append(count)
        return 0

    with pytest.MonkeyPatch.context() as patch:
        disk = SimulatedDisk(patch)
        patch.setattr(os, "fsync", fsync)
        patch.setattr(save_interval, "seconds_until_retry", free_space)
        assert_identical(framework.train(folder, on_step, every=2), expected)
    assert set(failures) == {1}
    assert {verify_checkpoint(entry).state for entry in list_checkpoints(folder)} == {"whole"}
    *_, in_background, final = (read_manifest(folder / name) for name in names(folder))
    assert in_background.files.keys() == final.files.keys()


def check_saves_that_must_block(framework, folder, expected):
    """Without `unshare`, or with too little memory, each save is on disk before the next step."""

    def train(path):
        def on_step(step):
            assert step < 2 or (path / f"step_{step - 1}/manifest.json").exists()

        assert_identical(framework.train(path, on_step), expected)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(folder))
        train(folder / "no-unshare")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory_limit, "snapshot_budget", lambda *_: 20_000)
        train(folder / "little-memory")


def check_a_start_on_a_full_disk(framework, folder, expected):
    """The first start is preempted while it waits for disk space, and the second gets it."""

    def preempt(_failures):
        os.kill(os.getpid(), signal.SIGUSR1)
        return 0

    def free_space(_failures):
        disk.is_full = False
        return 0

    with pytest.MonkeyPatch.context() as patch:
        disk = fill_the_disk_for_folders(patch)
        patch.setattr(save_interval, "seconds_until_retry", preempt)
        with pytest.raises(SystemExit, match="75"):
            framework.train(folder, pytest.fail)
        forget_the_exit_request()
        patch.setattr(save_interval, "seconds_until_retry", free_space)
        assert_identical(framework.train(folder, every="1h"), expected)
    assert names(folder) == [f"step_{framework.last_step}"]


def check_a_crash_loop(framework, folder):
    for _ in range(4):
        with pytest.raises(ZeroDivisionError):
            framework.train(folder, lambda step: 1 / (step - 3))
    assert "step_2.suspect" in names(folder)


def check_unsupported_releases(framework, folder):
    for package, version in framework.too_old.items():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys.modules[package], "__version__", version)
            with pytest.raises(ResurgeError, match=f"{package} {version} is too old"):
                framework.train(folder, pytest.fail)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(framework.private_method)
        with pytest.raises(
            ResurgeError, match=f"has no .*{framework.private_method.split('.')[-1]}"
        ):
            framework.train(folder, pytest.fail)
    assert not folder.exists()


def check_an_unchanged_script(framework, folder):
    """It begins without Resurge, is then given --checkpoints, and trains a second model too."""
    options, steps = framework.own_saves(folder), []

    def train(stop_at=None, **more):
        def on_step(step):
            steps.append(step)
            if step == stop_at:
                os.kill(os.getpid(), signal.SIGUSR1)

        return framework.train(None, on_step, **options | more)

    def launch():
        forget_the_exit_request()
        steps.clear()
        automatic._stages = itertools.count(1)

    with pytest.raises(ZeroDivisionError):
        framework.train(None, lambda step: 1 / (step - 4), **options)
    entrypoint._add_callbacks(folder)
    launch()
    with pytest.raises(SystemExit, match="75"):
        train(stop_at=5)
    assert min(steps) in (3, 4)  # Lightning has batches before the step moves on
    run_command("resurge", "ckpt", "fork", folder, fork := folder.with_name("fork"))
    launch()
    weights, after_step_5 = train(), list(steps)
    assert_identical(framework.train(fork / "_resurge", **framework.own_saves(fork)), weights)
    run_command("resurge", "ckpt", "rollback", folder, 5)  # past the framework's own step 6 too
    launch()
    with pytest.raises(SystemExit, match="75"):
        train()
        assert steps == after_step_5
        assert min(steps) >= 5 and max(steps) == framework.last_step
        train(stop_at=2)
    launch()
    train()
    assert not steps
    second = train()
    assert min(steps) in (2, 3)
    listed = {entry.name: entry.layout for entry in list_checkpoints(folder)}
    assert {"_resurge/step_5", "_resurge/stage-2/step_2"} <= listed.keys()
    assert {"transformers", "lightning"} & set(listed.values())

    if framework == HUGGING_FACE:  # a setting that the callback refuses leaves the run as it was
        train(ignore_data_skip=True)
        assert not (folder / "_resurge/stage-3").exists()
    assert_identical(second, train())


def check_renamed_weights(framework, folder):
    from transformers import LlavaForConditionalGeneration as Llava

    options = {"name": "llava", "eval_strategy": "no"}
    weights = framework.train(folder, max_steps=1, **options)
    assert_identical(Llava.from_pretrained(folder / "step_1").state_dict(), weights)
    with pytest.raises(ResurgeError, match="the Trainer would leave weights unloaded"):
        framework.train(folder, pytest.fail)  # another model


def check_lightnings_refusals(_framework, folder):
    from lightning import Trainer

    with pytest.raises(ResurgeError, match='use strategy="ddp"'):
        resurge.LightningCallback(folder).setup(Trainer(strategy="ddp_fork"), None, "fit")


def check_trainers_refusals(framework, folder):
    from transformers import EarlyStoppingCallback, __version__

    build = sys.modules[framework.script].build
    callback = resurge.HuggingFaceCallback(folder)
    for setting in ("enable_jit_checkpoint", "ignore_data_skip", "auto_find_batch_size"):
        if setting == "enable_jit_checkpoint" and __version__.startswith("4."):
            continue  # it came with 5.0
        with pytest.raises(ResurgeError, match=f"{setting}=True would"):
            callback.checkpoint_for(build(**{setting: True}))
    with pytest.raises(ResurgeError, match="restore_callback_states_from_checkpoint=True"):
        callback.checkpoint_for(build([EarlyStoppingCallback()]))
    with pytest.raises(ResurgeError, match="would start over"):
        build([callback]).train()

    framework.train(folder, max_steps=1)
    trainer = build()
    assert callback.checkpoint_for(trainer) == str(folder / "step_1")
    with pytest.raises(ResurgeError, match="holds step 1, but the trainer is at step 0"):
        trainer.train()
    trainer = build()
    checkpoint = callback.checkpoint_for(trainer)
    trainer.args.ignore_data_skip = True  # like a subclass whose loop never calls the usual skip
    with pytest.raises(ResurgeError, match="skips batches in its own way"):
        trainer.train(checkpoint)
    trainer = build()
    os.environ["WORLD_SIZE"] = "2"
    with pytest.raises(ResurgeError, match="WORLD_SIZE is 2, but the trainer is not distributed"):
        callback.checkpoint_for(trainer)
