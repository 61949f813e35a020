"""Lightning and the Hugging Face Trainer, preempted and killed on real Slurm."""

import json
import os
import re
import shlex

import pytest
import torch
from support import SCRIPTS, unavailable
from training import assert_identical

from resurge.site.run_watcher import wait_until

MODEL = "distilbert/distilgpt2"


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.no_hooks
def test_lightning_ends_as_if_undisturbed(cluster):
    options = {"devices": 2, "strategy": "ddp", "max_steps": 5}
    train_through_faults(cluster, 2, "with_lightning", "LightningCallback", options)


@pytest.mark.long
@pytest.mark.slow
def test_distilgpt2_ends_as_if_undisturbed(cluster):
    from huggingface_hub import errors, hf_hub_download

    try:
        hf_hub_download(MODEL, "model.safetensors")
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        unavailable(f"cannot download {MODEL}: {error}")
    options = {"name": MODEL, "max_steps": 5, "eval_strategy": "no"}
    train_through_faults(cluster, 1, "with_huggingface", "HuggingFaceCallback", options)


def train_through_faults(cluster, ranks, script, callback, options):
    hub_variables = r"HOME|HF_.*|SSL_CERT_.*|(?i:https?_proxy)"
    variables = [f"{k}={v}" for k, v in os.environ.items() if re.fullmatch(hub_variables, k)]
    launch = ["srun", "resurge", "run", f"--nproc-per-node={ranks}", str(SCRIPTS / "disturbed.py")]
    command = ["env", "OMP_NUM_THREADS=1", *variables, *launch, script, callback]
    cluster.submit(shlex.join([*command, json.dumps(options)]))
    wait_until(lambda: len(list(cluster.work.glob("waiting-*"))) == ranks, "step 2", 300)
    cluster.preempt()

    cluster.await_events("restored", 2, timeout=300)
    cluster.finish()
    # Newer releases of Slurm requeue a job that leaves within its grace time.
    resubmissions = cluster.events("resubmitted", "slurm_requeued")
    assert [event["cause"] for event in resubmissions] == ["preempted"]
    assert [event["figures"]["step"] for event in cluster.events("restored")] == [2, 3]
    assert_identical(*torch.load(cluster.work / "results.pt", mmap=True))

    listed = json.loads(cluster.shell("resurge ckpt verify checkpoints --json").stdout)
    run = cluster.events("started")[0]["run"]
    found = [(entry["step"], entry["state"], entry["run"]) for entry in listed["checkpoints"]]
    assert found == [(step, "whole", run) for step in (5, 3, 2)]
    assert (cluster.work / "run-ids").read_text().split() == [run] * 3 * ranks
