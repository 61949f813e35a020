"""Which ranks hold the others up, and how much of the GPUs a job uses. Pure."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

WINDOW_SECONDS = 5
WINDOWS_UNTIL_WARNING = 3
WINDOWS_UNTIL_REPLACING = 6
WARNING_RATIO = 1.2
MOVING_RATIO = 2.0
# Where ranks mostly wait for the network, their own work is too small a part to matter.
_LEAST_SHARE_OF_A_STEP = 0.05

# Dense BF16 TFLOP/s, from the makers' data sheets. The first name that matches counts.
_PEAKS = {
    "H100 NVL": 835, "H100 PCIe": 756, "H100": 989, "H200 NVL": 835, "H200": 989, "GB200": 2500,
    "B200": 2250, "A100": 312, "L40S": 362, "MI300X": 1307, "MI325X": 1307,
}  # fmt: skip


class StepTiming(NamedTuple):
    """One rank's mean step in one window."""

    seconds: float
    own_seconds: float


class Straggler(NamedTuple):
    rank: int
    ratio: float  # to the median, in the window in which it was least slow
    should_replace: bool


def find_straggler(windows: Sequence[Mapping[int, StepTiming]]) -> Straggler | None:
    """The worst one. The newest window is last."""
    ratios = [_ratios(laps) for laps in windows[-WINDOWS_UNTIL_REPLACING:]]
    for count, limit in (
        (WINDOWS_UNTIL_REPLACING, MOVING_RATIO),
        (WINDOWS_UNTIL_WARNING, WARNING_RATIO),
    ):
        if len(ratios) >= count:
            ratio, rank = max((min(r[rank] for r in ratios[-count:]), rank) for rank in ratios[-1])
            if ratio >= limit:
                return Straggler(rank, ratio, limit == MOVING_RATIO)
    return None


def peak_tflops(device: str) -> float | None:
    return next((peak for name, peak in _PEAKS.items() if name in device), None)


def describe_step_time(seconds: float, tflops: float, peak: float | None) -> str:
    text = (
        f"a step takes {seconds * 1000:.4g} ms" if seconds < 1 else f"a step takes {seconds:.1f} s"
    )
    if not tflops:
        return text
    use = f"MFU {tflops / peak:.1%}" if peak else "give --peak-tflops for the MFU"
    return f"{text}, {tflops:.4g} TFLOP/s a rank, {use}"


def _ratios(laps: Mapping[int, StepTiming]) -> dict[int, float]:
    # The lower of two, or one rank of a pair could never be twice the median.
    median = max(statistics.median_low(lap.own_seconds for lap in laps.values()), 1e-6)
    return {
        rank: own / median if own - median > seconds * _LEAST_SHARE_OF_A_STEP else 1
        for rank, (seconds, own) in laps.items()
    }
