"""Counts an unchanged script's steps through a global optimizer hook, and times them."""

import os
import sys
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from ckpt.ipc import WorkerActivity, own_status_block
from ckpt.runs.identity import dated_directory_warning
from ckpt.training.heartbeat import Heartbeat, comm_wait_timer
from slurm_hooks.core.log import log

# Loading a checkpoint can take a dummy step, as DCP does, so the first ones prove nothing.
_STEPS_UNTIL_RESUMED = 3
_BEFORE_TORCHS_DEVICES = 3  # a priority, which must differ from every other package's


class StepObserver:
    """Publishes the steps of a script that has no Checkpointer, callback or Monitor open.

    One iteration can call the hook many times: for each optimizer, or under ZeRO for each group of
    parameters. So a step is counted when an optimizer comes round again with the same parameters.
    """

    def __init__(self) -> None:
        self._status = own_status_block()
        self._resumed_at = self._status.step  # as far as the launcher knows
        self._heartbeat: Heartbeat | None = None
        self._stepped: set[tuple[int, int]] = set()  # in this iteration
        self._has_loaded = self._has_begun = False
        self._uncompiled: Any = None
        register_optimizer_step_post_hook(self._hook)
        torch.serialization.register_package(_BEFORE_TORCHS_DEVICES, lambda _: None, self._on_load)

    def _on_load(self, _storage: object, _location: str) -> None:
        self._has_loaded = True

    def _hook(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling():  # anything else would break the graph
            return
        # Not before, since it imports dynamo.
        self._uncompiled = self._uncompiled or torch.compiler.disable(self._on_optimizer_step)
        self._uncompiled(optimizer)

    def _on_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        status = self._status
        if not status.is_observed or _is_capturing_cuda_graph():
            return
        if not self._has_begun:
            self._begin(optimizer)
        if status.activity != WorkerActivity.UNKNOWN:
            return
        first = next((p for group in optimizer.param_groups for p in group["params"]), None)
        if (key := (id(optimizer), id(first))) in self._stepped or not self._stepped:
            self._stepped.clear()
            self._heartbeat = self._heartbeat or Heartbeat(0, _world_size())
            self._heartbeat.step(self._resumed_at + status.steps + 1)
            if status.steps == _STEPS_UNTIL_RESUMED:
                self._check_resume(_step_counter(optimizer))
        self._stepped.add(key)

    def _begin(self, optimizer: torch.optim.Optimizer) -> None:
        status, self._has_begun = self._status, True
        if _world_size() > 1 and not (timer := comm_wait_timer()).is_watching:
            parameters = (p for group in optimizer.param_groups for p in group["params"])
            timer.watch_backward([filter(lambda p: p.is_leaf, parameters)])
        is_first_start = not status.restarts and os.environ.get("RANK") == "0"
        if is_first_start and status.activity == WorkerActivity.UNKNOWN:
            warn_of_hydras_directory()

    def _check_resume(self, counter: int | None) -> None:
        """Publish whether the optimizer lacks a past, and count on from its own step if it has."""
        if counter is None:
            self._status.has_started_afresh = not self._has_loaded
        else:
            self._status.has_started_afresh = counter <= _STEPS_UNTIL_RESUMED + 1
            if not self._status.has_started_afresh:
                self._resumed_at = self._resumed_at or counter - _STEPS_UNTIL_RESUMED


def warn_of_hydras_directory() -> None:
    """Warn if the script runs under Hydra, in an output directory that is new at each start."""
    hydra = sys.modules.get("hydra.core.hydra_config")
    is_running = hydra and hydra.HydraConfig.initialized()
    directory = hydra.HydraConfig.get().runtime.output_dir if hydra and is_running else ""
    if warning := dated_directory_warning(directory):
        log.warning("%s", warning)


def _step_counter(optimizer: torch.optim.Optimizer) -> int | None:
    """Return how many steps an optimizer has taken in its whole life, if it counts them."""
    with suppress(Exception):  # its state is its own business
        holders = (*optimizer.state.values(), *optimizer.param_groups)
        return max(int(holder["step"]) for holder in holders if "step" in holder)
    return None


def _world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def _is_capturing_cuda_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
