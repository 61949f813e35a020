"""Lays out a loss curve for the page's SVG."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from requeue.reports.loss_curve import CurvePoint, LossCurve

WIDTH, HEIGHT = 900, 230  # of the plot
_LOG_RATIO = 20  # from this ratio of the highest loss to the lowest, the axis is logarithmic
_LIMIT = 1e150  # so that no difference overflows


class Tick(NamedTuple):
    """Holds a label, and its place along an axis."""

    place: float
    text: str


class LossChart:
    """Maps steps and losses to the plot. A spike is cut at the top, so that it flattens nothing."""

    def __init__(self, curve: LossCurve) -> None:
        points = [point for line in (curve.points, *curve.undone) for point in line]
        steps = [n for p in points for n in (p.first, p.last)] + [m.step for m in curve.marks]
        self._first, self._last = min(steps), max(max(steps), min(steps) + 1)
        means = [_bounded(p.mean) for p in curve.points if p.mean is not None] or [0.0]
        usual = max(means[0], sorted(means)[(len(means) - 1) * 9 // 10])
        losses = [_bounded(n) for p in points for n in (p.mean, p.peak) if n is not None] + means
        low = min(losses)
        high = max(loss for loss in losses if loss <= usual + max(usual - low, abs(usual) / 2))
        self._is_log = low > 0 and high > low * _LOG_RATIO
        low, high = self._scale(low), self._scale(high)
        margin = max((high - low) / 15, abs(high) / 1e6, 1e-12)
        self._low, self._high = low - margin, high + margin
        self._ceiling = 10**self._high if self._is_log else self._high
        self._points = points

    def x(self, step: float) -> float:
        """Return a step's distance from the left."""
        return round(WIDTH * (step - self._first) / (self._last - self._first), 1)

    def y(self, loss: float | None) -> float:
        """Return a loss's distance from the top, which is 0 for one that does not fit."""
        if loss is None or loss >= self._ceiling:
            return 0
        share = (self._high - self._scale(_bounded(loss))) / (self._high - self._low)
        return round(HEIGHT * share, 1)

    def line(self, points: Sequence[CurvePoint], field: str) -> str:
        """Return the `points` attribute of a line through the means or the peaks."""
        places = [f"{self.x((p.first + p.last) / 2)},{self.y(getattr(p, field))}" for p in points]
        return " ".join(places * 2 if len(places) == 1 else places)  # which draws a dot

    def step_ticks(self) -> list[Tick]:
        """Return the ticks of the horizontal axis."""
        steps = _round_numbers(self._first, self._last, least=1)
        return [Tick(self.x(step), f"{step:,.0f}") for step in steps]

    def loss_ticks(self) -> list[Tick]:
        """Return the ticks of the vertical axis."""
        if not self._is_log:
            losses = _round_numbers(self._low, self._high, least=0)
        elif self._high - self._low > 3:
            losses = [10**power for power in _round_numbers(self._low, self._high, least=1)]
        else:
            powers = range(math.floor(self._low), math.ceil(self._high))
            losses = [digit * 10.0**power for power in powers for digit in (1, 2, 5)]
        return [Tick(self.y(n), f"{n:g}") for n in losses if 0 < self.y(n) <= HEIGHT]

    def cut_peaks(self) -> list[Tick]:
        """Return a label for the highest loss that does not fit, in each tenth of the plot."""
        worst: dict[float, tuple[float, float]] = {}
        for point in (point for point in self._points if self.y(point.peak) == 0):
            x = self.x((point.first + point.last) / 2)
            near = next((other for other in worst if abs(other - x) < WIDTH / 10), x)
            peak = math.inf if point.peak is None else point.peak, x
            worst[near] = max(worst.get(near, peak), peak)
        return [Tick(x, "not finite" if n == math.inf else f"{n:.3g}") for n, x in worst.values()]

    def _scale(self, loss: float) -> float:
        return math.log10(loss) if self._is_log else loss


def _bounded(loss: float) -> float:
    return min(max(loss, -_LIMIT), _LIMIT)


def _round_numbers(low: float, high: float, *, least: float) -> list[float]:
    """Return about six evenly spaced round numbers in a range, at least `least` apart."""
    power = 10.0 ** math.floor(math.log10((high - low) / 7))
    gap = max(next(power * n for n in (1, 2, 5, 10) if (high - low) / (power * n) <= 7.5), least)
    return [n * gap for n in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
