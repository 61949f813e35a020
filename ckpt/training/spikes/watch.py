"""Watches every rank's loss, warns of a spike, and tracks whether the run has recovered from it."""

import math
from dataclasses import astuple
from functools import cached_property
from typing import Any

import msgspec

from ckpt.training.collectives import StoreCollectives
from ckpt.training.data.skips import SkipList
from ckpt.training.heartbeat import WorkerReporter
from ckpt.training.spikes.detector import SpikeDetector
from ckpt.training.spikes.policy import SkipPlan, Spike
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.log import log
from slurm_hooks.core.payloads import SpikeInfo

REVIEW = "the review of a loss spike"  # names a collective in error messages
_QUIET_STEPS = 100  # after a warning, in which there is no other
_FIRST_RECOVERY_CHECK = 32  # steps after a spike; each later check comes twice as far after it


class SpikeWatch:
    """Runs one rank's part. A rank that has found a spike asks for a *review*, which all join."""

    def __init__(self, collectives: StoreCollectives, reporter: WorkerReporter) -> None:
        self._collectives, self._reporter = collectives, reporter
        self.skip_list = SkipList()
        self._detector = SpikeDetector()
        self.found: Spike | None = None  # on this rank, and not reviewed yet
        self._last_loss = 0.0
        self._normal = math.inf  # this rank's threshold before the unrecovered spike
        # These are the same on every rank.
        self.plan = SkipPlan()
        self.unrecovered_step: int | None = None  # of the earliest such spike
        self._review_step = math.inf  # at which one is due without a vote
        self._quiet_until = 0

    @cached_property
    def _ranks(self) -> StoreCollectives:
        return self._collectives.for_other_thread("spikes")  # a save may be using the first

    def on_loss(self, step: int, loss: float) -> None:
        """Judge a step's loss."""
        detector, self._last_loss = self._detector, loss
        level, threshold = detector.level, detector.threshold
        if self.unrecovered_step is None and not (self.found or detector.is_in_spike):
            self._normal = threshold
        if detector.observe(loss) and not self.found and step > self._quiet_until:
            self.found = Spike(step, self._collectives.rank, loss, level)

    def is_review_due(self, step: int) -> bool:
        """Return whether all ranks review after this step, without a vote."""
        return step >= self._review_step

    def review(self, step: int) -> None:
        """Collective: report the earliest spike that any rank has found, or the recovery."""
        self._follow_up(step, self._earliest_spike(), "")

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint holds, in built-in types."""
        shared = self.unrecovered_step, self._review_step, self._quiet_until
        return {
            "detector": astuple(self._detector),
            "watch": (*shared, self._normal, self.found and tuple(self.found)),
            "plan": msgspec.to_builtins(self.plan),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Adopt a checkpoint's state."""
        self._detector = SpikeDetector(*state["detector"])
        *shared, self._normal, found = state["watch"]
        self.unrecovered_step, self._review_step, self._quiet_until = shared
        self.found = found and Spike(*found)
        self._adopt(msgspec.convert(state["plan"], SkipPlan))

    def close(self) -> None:
        """Stop leaving batches out."""
        self.skip_list.skips = ()

    def _earliest_spike(self) -> Spike | None:
        return self._ranks.gather_broadcast(
            REVIEW, lambda: self.found, lambda found: min(filter(None, found), default=None)
        )

    def _adopt(self, plan: SkipPlan) -> None:
        self.plan, self.skip_list.skips = plan, plan.skips_in_force

    def _follow_up(self, step: int, spike: Spike | None, remark: str) -> None:
        """Collective: warn of a spike that the run trains through, or check on an earlier one."""
        self.found, since = None, self.unrecovered_step
        if spike:
            warning = "; ".join(filter(None, (f"loss spike: {spike}", remark)))
            self._reporter.warn(warning, Cause.LOSS_SPIKE, spike_info(spike))
            since, self._quiet_until = since or spike.step, step + _QUIET_STEPS
            self._review_step = step + _FIRST_RECOVERY_CHECK
        elif since and step >= self._review_step:
            if self._ranks.gather_broadcast(REVIEW, lambda: self._last_loss <= self._normal, all):
                if self._collectives.rank == 0:
                    log.info("the loss has recovered from the spike at step %d", since)
                since = None
            else:
                self._review_step = step + (step - since)
        self.unrecovered_step = since
        if not since:
            self._review_step = math.inf


def spike_info(spike: Spike) -> SpikeInfo:
    """Return the payload of a spike's event."""
    loss = spike.loss if math.isfinite(spike.loss) else None
    return SpikeInfo(spike_step=spike.step, rank=spike.rank, loss=loss)
