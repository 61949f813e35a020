"""Carries out `on_spike="skip"`: it takes the run back before a spike, and compares the replay.

Workers go back by exiting, so that the next ones restore. What those must know beside the older
checkpoint is in the *journal*, a file in the checkpoint directory.
"""

import math
from collections import deque
from contextlib import suppress
from functools import partial
from typing import NamedTuple, NoReturn

import msgspec
import torch
from torch.nn.parameter import is_lazy

from ckpt.ipc import own_status_block
from ckpt.storage import directory
from ckpt.storage.directory import last_safe_step
from ckpt.training.checkpoint_runtime import CheckpointRuntime
from ckpt.training.save.saver import Saver
from ckpt.training.spikes import policy
from ckpt.training.spikes.policy import Decision, SkipPlan, Spike, Verdict
from ckpt.training.spikes.watch import REVIEW, SpikeWatch, spike_info
from ckpt.training.state.objects import TrainingState
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.files import atomic_write, decode_versioned
from slurm_hooks.core.log import log
from slurm_hooks.core.payloads import SpikeInfo

_VERSION = 1
_REMEMBERED_STEPS = 256  # more than can pass between a spike and its review
_COMPARED_STEPS = 4
_Trace = dict[int, tuple[float | None, float | None]]


class _Journal(msgspec.Struct, kw_only=True):
    version: int = _VERSION
    plan: SkipPlan
    traces: list[_Trace] = []  # by rank, of the steps that first led to the incident


class _Report(NamedTuple):
    """What one rank brings to a review."""

    trace: _Trace
    can_move_up: bool
    can_idle: bool


class GradientNorms:
    """Keeps the size of this rank's own gradients in each recent step, from before any all-reduce.

    They stay on their device until a review. Sharded parameters have none, since FSDP shows their
    gradients only once it has reduced them.
    """

    def __init__(self, state: TrainingState) -> None:
        self._of_step: list[torch.Tensor] = []
        self._recent: deque[tuple[int, torch.Tensor]] = deque(maxlen=_REMEMBERED_STEPS)
        trained = {id(p): p for each in state.trained_parameters().values() for p in each.values()}
        for module in state.modules.values():
            for parameter in module.fsdp.flat_parameters():
                trained.pop(id(parameter), None)
        whole = (p for p in trained.values() if type(p) is torch.nn.Parameter and not is_lazy(p))
        hook = torch.compiler.disable(self._on_gradient)
        self._hooks = [p.register_post_accumulate_grad_hook(hook) for p in whole if p.requires_grad]

    def end_step(self, step: int) -> None:
        """Sum up the backward passes since the last call."""
        if norms := self._of_step:
            here = [norm for norm in norms if norm.device == norms[0].device]
            self._recent.append((step, torch.stack(here).sum()))
            self._of_step = []

    def read(self, steps: range) -> dict[int, float]:
        """Return the figures of those steps. It waits for the GPU."""
        return {step: norm.item() for step, norm in self._recent if step in steps}

    def close(self) -> None:
        """Remove the hooks."""
        for hook in self._hooks:
            hook.remove()

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        if (gradient := parameter.grad) is not None and gradient.layout is torch.strided:
            self._of_step.append(torch.linalg.vector_norm(gradient.detach()).float())


class SpikeReplay(SpikeWatch):
    """Reviews spikes by `policy.decide`, and acts on its verdicts."""

    def __init__(self, runtime: CheckpointRuntime, saver: Saver, state: TrainingState) -> None:
        super().__init__(runtime.collectives, runtime.reporter)
        self._runtime, self._saver = runtime, saver
        self._journal = runtime.directory.path / directory.RUN_STATE / directory.SPIKE_JOURNAL
        self._losses: deque[tuple[int, float]] = deque(maxlen=_REMEMBERED_STEPS)
        self.gradients = GradientNorms(state)

    def on_loss(self, step: int, loss: float) -> None:
        if not (self.skip_list.skips and self.skip_list.is_idle(step)):  # that one is stale
            self._losses.append((step, loss))
            super().on_loss(step, loss)

    def resume(self, step: int, *, is_from_memory: bool) -> None:
        """Collective: add to the restored plan what the run has learned after `step`."""

        def read(have_gone_back: list[bool]) -> SkipPlan | None:  # a spare's ranks never have
            is_needed = any(have_gone_back) or not is_from_memory
            if not (is_needed and (journal := self._read_journal())):
                return None
            # The journal may be a deleted run's. If it is ours, training finds its spikes again.
            if step == 0 and not journal.plan.incident:
                self.delete_journal()
                return None
            return journal.plan

        has_gone_back = own_status_block().has_gone_back
        if later := self._collectives.gather_broadcast("restore()", lambda: has_gone_back, read):
            # A state from within a trial has begun that trial's skip, which may have proved right.
            settled = {*self.plan.skips, *later.skips}
            past = [s for s in self.plan.skips_in_force if s.step <= step and s in settled]
            future = [skip for skip in later.skips if skip.step > step]
            self._adopt(later._replace(skips=(*past, *future)))
        self._saver.tolerates_non_finite_after = self._quiet_until

    def is_review_due(self, step: int) -> bool:
        incident = self.plan.incident
        return super().is_review_due(step) or bool(incident and step >= incident.verdict_step)

    def is_restart_point(self, step: int) -> bool:
        """Return whether a snapshot of this step would let another trial start at the spike."""
        incident = self.plan.incident
        return incident is not None and step == last_safe_step(incident.step)

    def may_be_undone(self, step: int) -> bool:
        """Return whether another trial would go back before this step, so that a save can wait."""
        incident = self.plan.incident
        return incident is not None and step > last_safe_step(incident.step)

    def review(self, step: int) -> None:
        self._runtime.losses.drain()
        spike, incident = self._earliest_spike(), self.plan.incident
        if not (subject := spike or incident):
            self._follow_up(step, None, "")
            return
        self._saver.wait_for_save()
        decision, odd_rank = self._ranks.gather_broadcast(
            REVIEW, lambda: self._report(subject.step), partial(self._decide, step, spike)
        )
        self._adopt(decision.plan)
        match decision.verdict:
            case Verdict.GO_BACK if spike and decision.plan.incident:
                self._go_back(decision.plan.incident.step, decision.reason, spike)
            case Verdict.WARN:
                self._follow_up(step, spike, decision.reason)
                self._saver.tolerates_non_finite_after = self._quiet_until
            case Verdict.BLAME_DATA if incident and incident.skip:
                info = SpikeInfo(incident.skip.step, skipped=incident.skip.batches)
                self._reporter.warn(decision.reason, Cause.LOSS_SPIKE, info)
            case Verdict.BLAME_HARDWARE if incident:
                own_status_block().is_suspect |= odd_rank == self._collectives.rank
                info = SpikeInfo(incident.step, rank=odd_rank)
                self._reporter.warn(decision.reason, Cause.SILENT_CORRUPTION, info)

    def delete_journal(self) -> None:
        """Delete the journal, once no later start needs it."""
        if self._collectives.rank == 0:
            with suppress(OSError):
                self._journal.unlink()

    def close(self) -> None:
        super().close()
        self.gradients.close()

    def _report(self, last: int) -> _Report:
        steps = range(last - _COMPARED_STEPS + 1, last + 1)
        losses, norms = dict(self._losses), self.gradients.read(steps)
        pairs = {s: (losses.get(s, 0.0), norms.get(s, 0.0)) for s in steps if s in losses | norms}
        trace = {step: (_finite(loss), _finite(norm)) for step, (loss, norm) in pairs.items()}
        return _Report(trace, self.skip_list.can_move_up, self.skip_list.can_idle)

    def _decide(
        self, step: int, spike: Spike | None, reports: list[_Report]
    ) -> tuple[Decision, int | None]:
        """Rank 0: decide, and write the journal. Return the rank at fault too, if there is one."""
        traces, can_move_up, can_idle = map(list, zip(*reports, strict=True))
        checkpoints, odd = self._runtime.directory, None
        decision = Decision(Verdict.WARN, self.plan._replace(incident=None))
        try:
            abilities = policy.Abilities(checkpoints.oldest_step(), any(can_move_up), any(can_idle))
            decision = policy.decide(self.plan, step, spike, abilities)
            if decision.verdict is Verdict.BLAME_HARDWARE:
                journal = self._read_journal()
                odd = policy.find_odd_rank(journal.traces if journal else [], traces)
                blame = "no one rank differed first"
                if odd:
                    blame = f"rank {odd[0]} alone differed first, in {odd[1]}, so it is suspect"
                decision = decision._replace(reason=f"{decision.reason}; {blame}")
            if decision.verdict is not Verdict.GO_ON:
                incident = decision.plan.incident
                journal = _Journal(plan=decision.plan, traces=traces if incident else [])
                atomic_write(self._journal, msgspec.json.encode(journal), mode=None, fsync=True)
                if incident:
                    checkpoints.roll_back_for_spike(last_safe_step(incident.step))
        except OSError as error:
            if spike:
                plan = self.plan._replace(incident=None)
                decision = Decision(Verdict.WARN, plan, f"the run cannot go back: {error}")
        return decision, odd[0] if odd else None

    def _go_back(self, spike_step: int, reason: str, spike: Spike) -> NoReturn:
        status = own_status_block()
        self._reporter.warn(f"loss spike: {reason}", Cause.LOSS_SPIKE, spike_info(spike))
        if self._collectives.rank == 0 and not status.pid:
            log.warning("exiting with 75; start the script again, or use `resurge run`, which does")
        self._saver.discard_snapshots_after(last_safe_step(spike_step))
        status.spike_step, status.has_gone_back = spike_step, True
        self._runtime.exit(has_saved=False)

    def _read_journal(self) -> _Journal | None:
        try:
            return decode_versioned(self._journal.read_bytes(), _Journal, _VERSION, self._journal)
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise ResurgeError(f"{self._journal} is corrupt ({error}); delete it") from None


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
