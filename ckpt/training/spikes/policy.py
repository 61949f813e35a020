"""Decides what follows a loss spike under `on_spike="skip"`. It does no I/O.

The run goes back and *replays* the spike. If that does not repeat, the hardware is suspect. If it
does, the run makes *trials*, each without other batches, until one gets past the spike.
"""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from ckpt.storage.directory import last_safe_step
from ckpt.training.data.skips import Skip

# The batches that each trial leaves out: the first, relative to the spike's, and how many. A bad
# batch mostly shows in its own loss, and else in the next one, through its gradient.
_TRIALS = ((0, 1), (-1, 1), (0, 2), (0, 3), (0, 4), (-1, 16))
MAX_SPIKES, BUDGET_STEPS = 10, 1000
# A replay differs where a figure is off by this share, and by this many times any earlier one.
_LEAST_DIFFERENCE, _OVER_NOISE = 0.05, 10

# One rank's loss and gradient norm, by step. None stands for NaN and infinity.
Trace = Mapping[int, tuple[float | None, float | None]]


class Spike(NamedTuple):
    """Says where a rank's loss went above its threshold."""

    step: int
    rank: int
    loss: float
    level: float

    def __str__(self) -> str:
        usual = f", against {self.level:.4g} before" if self.level else ""
        return f"the loss of rank {self.rank} is {self.loss:.4g} at step {self.step}{usual}"


class Incident(NamedTuple):
    """Describes the spike that the run has gone back for."""

    step: int
    trials: int = 0  # those begun; 0 in the replay
    skip: Skip | None = None  # the current trial's

    @property
    def verdict_step(self) -> int:
        """The step after which the run has got past the spike."""
        return max(self.step, self.skip.next_trained_step) if self.skip else self.step


class SkipPlan(NamedTuple):
    """Holds what all ranks must know after a restart. Checkpoints store it as plain tuples."""

    skips: tuple[Skip, ...] = ()
    incident: Incident | None = None
    spike_steps: tuple[int, ...] = ()  # the latest that it has gone back for

    @property
    def skips_in_force(self) -> tuple[Skip, ...]:
        """The skips that have proved right, and that of the current trial."""
        trial = self.incident and self.incident.skip
        return (*self.skips, trial) if trial else self.skips


class Abilities(NamedTuple):
    """Says what the run is able to do."""

    oldest_step: int  # that it can go back to
    can_move_up: bool = False  # see `SkipList`
    can_idle: bool = False


class Verdict(Enum):
    """Says what the ranks do after a review."""

    GO_ON = auto()
    WARN = auto()  # and train through the spike
    GO_BACK = auto()
    BLAME_HARDWARE = auto()
    BLAME_DATA = auto()


class Decision(NamedTuple):
    """Holds a verdict, its reason and the plan from then on."""

    verdict: Verdict
    plan: SkipPlan
    reason: str = ""


def decide(plan: SkipPlan, step: int, spike: Spike | None, abilities: Abilities) -> Decision:
    """Choose what follows a review at `step`, given the earliest new spike on any rank."""
    incident, settled = plan.incident, plan._replace(incident=None)
    if incident and spike and incident.step - 1 <= spike.step <= incident.verdict_step:
        return _next_trial(settled, incident, spike, abilities)
    if incident and step >= incident.verdict_step and not (spike and spike.step < incident.step):
        if not incident.skip:
            reason = f"the loss spike at step {incident.step} did not repeat; no batch is left out"
            return Decision(Verdict.BLAME_HARDWARE, settled, reason)
        reason = f"left out {_describe(incident.skip)}, and the loss spike is gone"
        return Decision(Verdict.BLAME_DATA, settled._replace(skips=plan.skips_in_force), reason)
    if not spike:
        return Decision(Verdict.GO_ON, plan)
    recent = tuple(at for at in plan.spike_steps if abs(spike.step - at) < BUDGET_STEPS)
    if len(recent) >= MAX_SPIKES:
        reason = f"the run has gone back for {MAX_SPIKES} spikes in {BUDGET_STEPS:,} steps already"
        return Decision(Verdict.WARN, settled, reason)
    replay = SkipPlan(plan.skips, Incident(spike.step), (*recent, spike.step))
    return _go_back(replay, f"{spike}; going back to replay it", abilities)


def _next_trial(plan: SkipPlan, incident: Incident, spike: Spike, abilities: Abilities) -> Decision:
    if not (abilities.can_move_up or abilities.can_idle):
        how = "take batches from `batches()` or `GlobalBatches`, or ask `should_skip`"
        return Decision(
            Verdict.WARN, plan, f"it repeats, but to leave it out the script must {how}"
        )
    if incident.trials > len(_TRIALS):
        return Decision(Verdict.WARN, plan, "no batch that was left out made a difference")
    skip, outlook = None, "train through it"
    if incident.trials < len(_TRIALS):
        offset, batches = _TRIALS[incident.trials]
        skip = Skip(max(incident.step + offset, 1), batches, abilities.can_move_up)
        outlook = f"leave out {_describe(skip)}"
    trial = plan._replace(incident=Incident(incident.step, incident.trials + 1, skip))
    return _go_back(trial, f"{spike}, as before; going back to {outlook}", abilities)


def _go_back(plan: SkipPlan, reason: str, abilities: Abilities) -> Decision:
    assert plan.incident
    if abilities.oldest_step > last_safe_step(plan.incident.step):
        reason = "no checkpoint is old enough to go back to; raise keep="
        return Decision(Verdict.WARN, plan._replace(incident=None), reason)
    return Decision(Verdict.GO_BACK, plan, reason)


def _describe(skip: Skip) -> str:
    if skip.batches == 1:
        return f"the batch of step {skip.step}"
    return f"{skip.batches} batches from that of step {skip.step} on"


def find_odd_rank(first: Sequence[Trace], replay: Sequence[Trace]) -> tuple[int, str] | None:
    """Return the rank that alone computed something else in the replay, and what that was.

    Only the first difference tells, since an all-reduce then spreads it to every rank.
    """
    if len(first) != len(replay):
        return None
    noise = 0.0
    for step in sorted({step for trace in replay for step in trace}):
        for column, name in enumerate(("loss", "gradient")):
            differences = [
                _difference(a[step][column], b[step][column]) if step in a and step in b else 0
                for a, b in zip(first, replay, strict=True)
            ]
            largest, second, *_ = sorted([*differences, 0], reverse=True)
            if largest > max(_LEAST_DIFFERENCE, min(noise * _OVER_NOISE, 0.5)):
                is_alone = largest > second * _OVER_NOISE
                what = f"its {name} at step {step}"
                return (differences.index(largest), what) if is_alone else None
            noise = max(noise, largest)
    return None


def _difference(a: float | None, b: float | None) -> float:
    if a is None or b is None:
        return a != b
    return abs(a - b) / max(abs(a), abs(b)) if a != b else 0
