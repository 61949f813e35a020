"""All the hooks of a resume test: they move the checkpoints, record each step, and interrupt."""

import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from ckpt.ipc import WorkerActivity, own_status_block
from ckpt.training.checkpoint_runtime import CheckpointRuntime, RuntimeOptions
from ckpt.training.checkpointer import Checkpointer
from ckpt.training.runtime import RankRuntime
from ckpt.training.state.objects import PerRank, TrainingState
from resurge.resume_test.digests import Digester, optimizer_state, parameters_of
from resurge.resume_test.scratch import call_before, checkpoint_directory
from resurge.resume_test.trace import Api, Step, Variables, WorkerPlan, append_step
from resurge.resume_test.variables import live_variables
from slurm_hooks.core.errors import ResurgeError

_MAX_UNREPORTED_UPDATES = 20  # of one optimizer, before there is a Checkpointer
_MAX_STEPS_TO_EXIT = 256  # a save may wait for the end of a gradient accumulation


class StepRecorder:
    """Records this rank's steps, and asks it to save and exit after the planned number."""

    def __init__(self, plan: WorkerPlan) -> None:
        self._plan, self._pid = plan, os.getpid()
        self._api: Api | None = None
        self._entries: list[object] = []  # of the Checkpointer's state
        self._optimizers: list[weakref.ref[torch.optim.Optimizer]] = []
        self._updates: dict[int, int] = {}
        self._steps = 0
        self._begin_step()

    def install(self) -> None:
        """Hook into torch and into Resurge's runtime, for the rest of this process."""
        call_before(torch.optim.Optimizer, "__init__", self._on_optimizer)
        call_before(torch.autograd, "backward", self._on_backward)
        register_module_forward_pre_hook(self._on_forward)
        register_optimizer_step_post_hook(self._on_update)
        call_before(TrainingState, "__init__", self._on_state)
        call_before(RankRuntime, "__init__", self._on_runtime)
        call_before(RankRuntime, "on_step", self._on_step)
        call_before(Checkpointer, "restore", self._on_restore)
        create = CheckpointRuntime.__init__

        def create_in_scratch(runtime: Any, options: RuntimeOptions, **others: Any) -> None:
            directory = checkpoint_directory(options.directory, Path(self._plan.scratch))
            others.pop("mirror", None)
            create(runtime, options._replace(directory=directory), **others)

        setattr(CheckpointRuntime, "__init__", create_in_scratch)  # noqa: B010

    def _begin_step(self) -> None:
        self._batch: tuple[str, ...] = ()
        self._before: Variables = {}
        self._losses: list[object] = []

    def _on_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any, **__: Any) -> None:
        self._optimizers.append(weakref.ref(optimizer))

    def _on_state(self, _state: TrainingState, objects: object) -> None:
        given = objects.values() if isinstance(objects, Mapping) else ()  # else it is refused
        self._entries = [item._item if isinstance(item, PerRank) else item for item in given]
        self._api = Api.CHECKPOINTER

    def _on_runtime(self, runtime: RankRuntime, *_: Any, **__: Any) -> None:
        has_directory = isinstance(runtime, CheckpointRuntime)
        self._api = self._api or (Api.CALLBACK if has_directory else Api.MONITOR)
        self._begin_step()

    def _on_restore(self, *_: Any, **__: Any) -> None:
        self._begin_step()  # a pass before this only warms up

    def _on_forward(self, _module: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or self._batch or not self._api:
            return
        if torch.is_grad_enabled() and os.getpid() == self._pid:
            torch.compiler.disable(self._record_start)(inputs)

    def _record_start(self, inputs: tuple[Any, ...]) -> None:
        digester = Digester()
        if batch := digester.digest(inputs).tensors:
            self._batch, self._before = batch, live_variables(digester, self._entries)

    def _on_backward(self, tensors: object, *_: Any, **__: Any) -> None:
        if not torch.compiler.is_compiling() and isinstance(tensors, torch.Tensor):
            self._losses += [] if tensors.dim() else [tensors.detach()]

    def _on_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling() or self._api:
            return
        count = self._updates[id(optimizer)] = self._updates.get(id(optimizer), 0) + 1
        if count > _MAX_UNREPORTED_UPDATES:
            raise ResurgeError(
                "the script trains without a Checkpointer, a callback or a Monitor, so it cannot "
                "be asked to save; add one or, for a Trainer or Lightning, give --checkpoints"
            )

    def _on_step(self, runtime: RankRuntime, number: int, loss: object = None) -> None:
        assert self._api
        with runtime.heartbeat.during(WorkerActivity.SAVING):
            digester = Digester()
            optimizers = [found for ref in self._optimizers if (found := ref()) is not None]
            results = {
                "loss": self._losses if loss is None else loss,
                "weights": list(map(parameters_of, optimizers)),
                "optimizer state": list(map(optimizer_state, optimizers)),
            }
            step = Step(
                number=number,
                api=self._api,
                is_first=not self._steps,
                batch=self._batch,
                results={k: digester.digest(v, is_whole=True).text for k, v in results.items()},
                before=self._before,
                after=live_variables(digester, self._entries),
            )
            append_step(Path(self._plan.traces), runtime.collectives.rank, step)
        self._begin_step()
        self._steps += 1
        if self._steps >= self._plan.steps:
            own_status_block().exit_requested = True
        if self._steps > self._plan.steps + _MAX_STEPS_TO_EXIT:
            raise ResurgeError(
                f"the script was asked to save and exit {_MAX_STEPS_TO_EXIT} steps ago, and trains "
                "on; with a Monitor, save and call saved() whenever step() returns True"
            )
