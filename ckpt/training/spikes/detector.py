"""Tells a loss spike from noise, by a running estimate that spikes themselves hardly move."""

import math
from dataclasses import dataclass

_RATE = 0.05  # of the moving averages
_PEAK_DECAY = 0.999  # halves in 700 steps
# A spike exceeds the level by the largest of these three.
_DEVIATIONS, _PEAKS, _SHARE_OF_LEVEL = 10, 4, 0.1
_WARM_UP_STEPS = 20  # at which the margin is still doubled
_FEWEST_STEPS = 3


@dataclass(slots=True)
class SpikeDetector:
    """Holds one rank's estimate of its loss. Checkpoints store it as a tuple, in this order."""

    count: int = 0
    level: float = 0
    deviation: float = 0  # the mean absolute one
    peak: float = 0  # the most by which a recent loss has exceeded the level, for heavy tails
    is_in_spike: bool = False  # whether the last loss was above the threshold

    @property
    def threshold(self) -> float:
        """The highest loss that is no spike."""
        if self.count < _FEWEST_STEPS:
            return math.inf
        noise = _DEVIATIONS * self.deviation, _PEAKS * self.peak, _SHARE_OF_LEVEL * abs(self.level)
        return self.level + max(noise) * (1 + (_WARM_UP_STEPS / self.count) ** 2)

    def observe(self, loss: float) -> bool:
        """Update the estimate, and return whether a spike begins with this loss."""
        was_in_spike, threshold = self.is_in_spike, self.threshold
        if not math.isfinite(loss):
            self.is_in_spike = True
            return not was_in_spike
        self.is_in_spike = loss > threshold
        self.count += 1
        rate, excess = max(_RATE, 1 / self.count), min(loss, threshold) - self.level
        self.level += rate * excess  # so that a lasting rise becomes the new level
        if self.count > 1 and not (was_in_spike and self.is_in_spike):
            self.deviation += rate * (abs(excess) - self.deviation)
            self.peak = max(self.peak * _PEAK_DECAY, excess)
        return self.is_in_spike and not was_in_spike
