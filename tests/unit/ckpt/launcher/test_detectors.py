"""Telling a hang from a long wait, and a slow rank from those that wait for it."""

import pytest

from ckpt.ipc import WorkerActivity
from ckpt.launcher.detectors import (
    HangDetector,
    StepTiming,
    describe_step_time,
    find_straggler,
    peak_tflops,
)
from ckpt.launcher.options import LaunchOptions
from ckpt.launcher.protocol import WorkerState

TRAINING = {"activity": WorkerActivity.TRAINING, "steps": 9}


def hangs(detector, idle, *others):
    fields = [TRAINING, *(TRAINING | other for other in others)]
    return bool(
        detector.poll([WorkerState(r, **{"idle_seconds": idle} | f) for r, f in enumerate(fields)])
    )


@pytest.mark.parametrize(
    ("other", "allowed"),
    [
        ({}, 60),
        ({"activity": WorkerActivity.SAVING}, 600),
        ({"steps": 1}, 1800),
        ({"activity": WorkerActivity.PHASE}, 3600),
        ({"activity": WorkerActivity.PHASE, "exit_code": 0}, 60),
    ],
)
def test_one_rank_alone_relaxes_the_timeout_for_all(other, allowed):
    detector = HangDetector(LaunchOptions(command=[]))
    assert not hangs(detector, allowed - 1, other)
    assert hangs(detector, allowed + 1, other)


def test_the_timeout_is_learned_from_steps_and_not_from_phases_or_hangs():
    detector = HangDetector(LaunchOptions(command=[]))
    for idle, other in [(3000, {"activity": WorkerActivity.PHASE}), (0, {}), (50, {}), (0, {})]:
        assert not hangs(detector, idle, other)
    assert not hangs(detector, 249)
    assert hangs(detector, 251)
    detector.reset(earlier_hangs=1)
    assert not hangs(detector, 0)
    assert not hangs(detector, 999)
    assert hangs(detector, 1001)


def test_a_script_without_steps_never_hangs_unless_it_is_stopped():
    detector = HangDetector(LaunchOptions(command=[]))
    assert not detector.poll([WorkerState(0, idle_seconds=1e6)])
    assert detector.poll([WorkerState(0, idle_seconds=20, stopped_seconds=16)])
    assert not HangDetector(LaunchOptions(command=[], hang_timeout=0)).poll(
        [WorkerState(0, stopped_seconds=1e6)]
    )


def windows(count, *own):
    return [{rank: StepTiming(max(own), seconds) for rank, seconds in enumerate(own)}] * count


def test_a_straggler_is_warned_of_at_a_fifth_over_and_replaced_at_twice_sustained():
    assert find_straggler(windows(9, 1, 1.19, 1)) is None
    assert find_straggler(windows(2, 1, 3, 1)) is None
    assert find_straggler(windows(3, 1, 1.25, 1)) == (1, 1.25, False)
    assert find_straggler(windows(1, 1, 1.9) + windows(5, 1, 3)) == (1, 3, False)
    assert find_straggler(windows(6, 1, 2)) == (1, 2, True)
    assert find_straggler([{0: StepTiming(1, 0.01), 1: StepTiming(1, 0.03)}] * 6) is None


def test_the_mfu_is_given_if_the_peak_is_known():
    peak = peak_tflops("NVIDIA H100 80GB HBM3")
    assert (
        describe_step_time(2, 989 / 2, peak)
        == "a step takes 2.0 s, 494.5 TFLOP/s a rank, MFU 50.0%"
    )
    assert "--peak-tflops" in describe_step_time(2, 1, peak_tflops("cpu"))


def test_time_in_a_debugger_is_not_learned_as_a_step():
    detector = HangDetector(LaunchOptions(command=[]))
    assert hangs(detector, 61)
    detector.excuse([WorkerState(0, idle_seconds=61)])
    assert not hangs(detector, 120)
    assert not hangs(detector, 0)
    assert hangs(detector, 61)
