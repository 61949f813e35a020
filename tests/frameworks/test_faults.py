"""Each framework, on real Slurm, through a kill, a hang, a preemption and a kill in mid-save."""

import json
import os
import re
import shlex
import shutil
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import pytest
from launching import TORCHRUN
from support import CHECKOUT, run

from resurge.site.run_watcher import wait_until

STEPS = 30  # with a save every fifth
FAULTS = {7: "kill", 13: "hang", 17: "preemption", 25: "mid-save"}
SCRIPTS = [*Path(__file__).with_name("scripts").glob("*.py"), *CHECKOUT.glob("examples/with_*.py")]
TEXTS = [f"{a} + {b} = {a + b}" for a in range(30) for b in range(30)]


class Framework(NamedTuple):
    command: str
    directory: str
    preload: str
    under_torchrun: str = ""  # its first words there, if they differ


TRL = (
    "--model_name_or_path distilbert/distilgpt2 --dataset_name data --use_peft --lora_dropout 0.1 "
    f"--output_dir output --max_steps {STEPS} --save_steps 5 --per_device_train_batch_size 2 "
    "--use_cpu --bf16 false --disable_tqdm true"
)
TORCHTITAN = (
    "--model.name llama3 --model.flavor debugmodel --model.hf_assets_path tokenizer "
    "--training.dataset c4_test --training.dataset_path data --training.seq_len 16 "
    f"--training.local_batch_size 2 --training.steps {STEPS} --debug.seed 0 "
    "--training.mixed_precision_param float32 --optimizer.implementation for-loop "
    "--checkpoint.enable --checkpoint.interval 5"
)
EXAMPLE = f"--steps {STEPS} --save-every 5"
FRAMEWORKS = {
    "Trainer": Framework(f"plain_trainer.py {STEPS}", "output", "transformers"),
    "TRL": Framework(f"trl sft {TRL}", "output", "transformers,trl", f"trl.scripts.sft {TRL}"),
    "Lightning": Framework(f"plain_lightning.py {STEPS}", "output", "lightning"),
    "Accelerate": Framework(f"with_accelerate.py {EXAMPLE}", "runs/accelerate", "accelerate"),
    **{
        f"ZeRO-{stage}": Framework(
            f"with_deepspeed.py --zero-stage {stage} {EXAMPLE}", "runs/deepspeed", "deepspeed"
        )
        for stage in (1, 2, 3)
    },
    "torchtitan": Framework(
        f"with_torchtitan.py {TORCHTITAN}", "outputs/checkpoint", "torchtitan.train"
    ),
    "torchtitan-async": Framework(
        f"with_torchtitan.py {TORCHTITAN} --checkpoint.async_mode async",
        "outputs/checkpoint",
        "torchtitan.train",
    ),
}


def prepare(folder):
    """Write the scripts, a data set and a tokenizer."""
    from tokenizers import ByteLevelBPETokenizer

    for name in ("data", "tokenizer"):
        (folder / name).mkdir(parents=True)
    for script in SCRIPTS:
        shutil.copy(script, folder)
    lines = (json.dumps({"text": text}) + "\n" for text in TEXTS)
    (folder / "data/train.jsonl").write_text("".join(lines))
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(TEXTS, show_progress=False, special_tokens=["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer/tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer/tokenizer_config.json").write_text(json.dumps(config))


def weights(folder):
    return [(folder / f"weights-{rank}").read_text() for rank in range(2)]


@pytest.mark.frameworks
@pytest.mark.parametrize("name", ["ZeRO-2", "torchtitan", "with_huggingface.py"])
def test_test_resume_passes_the_example(tmp_path, name):
    prepare(tmp_path)
    framework = FRAMEWORKS.get(name) or Framework(name, "runs/huggingface", "")
    flags = "--nproc-per-node=2", "--steps=3", f"--checkpoints={framework.directory}"
    variables = os.environ | {"DS_ACCELERATOR": "cpu"}
    run("resurge", "test-resume", *flags, "faults.py", *framework.command.split(), env=variables)


@pytest.mark.no_hooks
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if name == "Trainer" else pytest.mark.frameworks)
        for name in FRAMEWORKS
    ],
)
def test_a_framework_ends_as_if_undisturbed(cluster, tmp_path, name):
    framework, work, cluster.forks_launchers = FRAMEWORKS[name], cluster.work, False
    hub_variables = r"HOME|HF_.*|SSL_CERT_.*|(?i:https?_proxy)"
    variables = {key: text for key, text in os.environ.items() if re.fullmatch(hub_variables, key)}
    variables |= {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
    prepare(work)
    prepare(tmp_path)
    undisturbed = (framework.under_torchrun or framework.command).split()
    run(*TORCHRUN, "faults.py", *undisturbed, env=os.environ | variables)

    variables["FAULTS"] = json.dumps(FAULTS)
    flags = f"--checkpoints={framework.directory} --preload=faults,{framework.preload}"
    command = f"srun resurge run --nproc-per-node=2 --hang-timeout=5 {flags} {framework.command}"
    job = cluster.submit(f"{shlex.join(['env', *map('='.join, variables.items())])} {command}")

    def has_ended():
        return cluster.events("finished", "failed")

    wait_until(lambda: len([*work.glob("preemption-*")]) == 2 or has_ended(), "step 17", 600)
    assert not has_ended()
    cluster.preempt()
    assert wait_until(has_ended, "the end", 600)[0]["kind"] == "finished"

    events = cluster.events("restarted", "interrupted")
    assert [event["cause"] for event in events] == ["unknown", "hang", "preempted", "unknown"]
    assert "SIGKILL" in events[0]["reason"]
    assert "SIGXFSZ" in events[3]["reason"]
    steps = list(map(int, (work / "steps").read_text().split()))
    redone = [last + 1 - following for last, following in pairwise(steps) if following != last + 1]
    print(f"\n{name}: steps redone after the kill, the hang and the kill in mid-save: {redone}")
    assert steps[-1] == STEPS
    assert [steps.count(step) for step in range(16, 21)] == [1] * 5  # around the preemption
    assert max(redone) <= 5 + 5 * name.endswith("async")
    assert weights(work) == weights(tmp_path)

    assert "STARTING OVER" not in cluster.output()
    listed = cluster.shell(f"resurge ckpt verify {framework.directory} --json").stdout
    assert STEPS in [checkpoint["step"] for checkpoint in json.loads(listed)["checkpoints"]]
    assert "saved" in [event["kind"] for event in cluster.why(job)["events"]]
