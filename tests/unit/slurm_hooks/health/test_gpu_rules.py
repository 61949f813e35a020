"""How a GPU's readings are judged over time, and how Slurm numbers GPUs."""

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import GpuConfig
from slurm_hooks.health import rules
from slurm_hooks.health.gpus import GpuIdentity, gpu_rules, number_gpus


def verdicts_over_time(signal, readings):
    table, baseline, seen_times, verdicts = gpu_rules(GpuConfig()), rules.Baseline(), {}, []
    for now, value in readings:
        device = rules.Device("a", "GPU 0", Cause.GPU_FAULT, {signal: value})
        baseline = rules.update_baseline(baseline, device, table, now)
        (finding,), seen_times = rules.debounce(
            list(rules.judge(baseline, device, table)), seen_times, now
        )
        verdicts.append(finding.verdict.value[0])
    return "".join(verdicts)


def test_heat_is_a_fault_after_two_unbroken_minutes():
    readings = [
        (0, 90),
        (100, 80),
        (130, 90),
        (240, 90),
        (250, 90),
        (280, 80),
        (300, 90),
        (9000, 90),
    ]
    assert verdicts_over_time("temperature", readings) == "whwwfhww"


def test_corrected_errors_count_by_their_growth_within_an_hour():
    slow = [(n * 600, 50_000 + n * 160) for n in range(20)]
    assert verdicts_over_time("corrected ECC errors", slow) == "h" * 20
    burst = [(0, 0), (60, 1001), (600, 1001), (3700, 1001), (3800, 0), (3900, 900)]
    assert verdicts_over_time("corrected ECC errors", burst) == "hffhhh"


def test_slurms_numbers_follow_the_bus_or_the_device_file_or_the_instances():
    def numbers(gpus, numbering):
        return [gpu.numbers for gpu in number_gpus(gpus, numbering)]

    undivided = [GpuIdentity("a", 2), GpuIdentity("b", 3)]
    assert numbers(undivided, "bus") == [{0}, {1}]
    assert numbers(undivided, "device_file") == [{2}, {3}]
    assert numbers(undivided, "either") == [{0, 2}, {1, 3}]
    divided = [
        GpuIdentity("a", 0, instances=3),
        GpuIdentity("b", 1),
        GpuIdentity("c", 2, instances=2),
    ]
    assert numbers(divided, "either") == [{0, 1, 2}, {3}, {4, 5}]
