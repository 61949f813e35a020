"""Injects faults into a script from outside it, and records its steps and its final weights.

`resurge run --preload=faults` imports it. Under torchrun it is the script, and runs its arguments.
It knows the step from Adam's own counter, and the faults from $FAULTS, as JSON.
"""

import hashlib
import json
import os
import resource
import runpy
import signal
import sys
import time
import traceback
import types
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ckpt.ipc import own_status_block
from ckpt.launcher.workers.import_hooks import after_import

last_step = 0


def on_optimizer_step(optimizer, *_):
    global last_step
    states = list(optimizer.state.values())
    is_dummy = any("/distributed/checkpoint/" in f.filename for f in traceback.extract_stack())
    if is_dummy or not states or (step := int(states[0]["step"])) == last_step:
        return
    last_step, rank = step, int(os.environ["RANK"])
    fault = json.loads(os.environ.get("FAULTS", "{}")).get(str(step))
    is_new = fault and not Path(f"{fault}-{rank}").exists()
    weights = (getattr(p, "_local_tensor", p).detach() for p in optimizer.state)
    digest = hashlib.sha256(b"".join(w.float().numpy().tobytes() for w in weights)).hexdigest()
    Path(f"weights-{rank}").write_text(digest)
    if rank == 0:
        with Path("steps").open("a") as file:
            print(step, file=file)
    if is_new:
        Path(f"{fault}-{rank}").touch()
        inject(fault, rank)


def inject(fault, rank):
    if fault == "preemption":
        while not (own_status_block().signal or own_status_block().exit_requested):
            time.sleep(0.05)
    elif fault == "mid-save" and rank == 0:
        # The kernel kills it in the middle of the first file of any size.
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
    elif fault == "kill" and rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "hang" and rank == 0:
        time.sleep(3600)


def simulate_a_gpu_for_torchtitan(utils):
    """Give it the CPU for a device, and have FSDP do without a reduction that gloo lacks."""
    from torch.distributed.fsdp import FSDPModule

    def set_factor(module, factor, original=FSDPModule.set_gradient_divide_factor):
        original(module, factor)
        module.set_force_sum_reduction_for_comms(True)

    FSDPModule.set_gradient_divide_factor = set_factor
    memory = ["active_bytes.all.peak", "reserved_bytes.all.peak", "num_alloc_retries", "num_ooms"]
    utils.device_type, utils.device_module = (
        "cpu",
        types.SimpleNamespace(
            **dict.fromkeys(
                ("set_device", "synchronize", "reset_peak_memory_stats", "empty_cache"),
                lambda *_: None,
            ),
            current_device=lambda: 0,
            get_device_name=lambda *_: "simulated",
            get_device_properties=lambda *_: types.SimpleNamespace(total_memory=1 << 30),
            memory_stats=lambda *_: dict.fromkeys(memory, 0),
        ),
    )


def spare_deepspeed_a_build(deepspeed):
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


register_optimizer_step_post_hook(torch.compiler.disable(on_optimizer_step))
after_import("torchtitan.tools.utils", simulate_a_gpu_for_torchtitan)
after_import("deepspeed", spare_deepspeed_a_build)

if __name__ == "__main__":
    del sys.argv[0]
    if sys.argv[0].endswith(".py"):
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        runpy.run_module(sys.argv[0], run_name="__main__")
