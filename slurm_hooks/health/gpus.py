"""What the GPUs report, and what it means."""

from collections.abc import Sequence

import msgspec

from slurm_hooks.core.findings import Finding, Verdict


class Gpu(msgspec.Struct):
    bus_id: str = ""  # as the kernel writes it; a lost GPU does not give it
    lost: bool = False
    needs_reset: bool = False
    uncorrectable_errors: int | None = None  # None where the card does not count them
    error: str = ""


class GpuReading(msgspec.Struct):
    gpus: list[Gpu] = []
    has_driver: bool = True
    error: str = ""  # why there is no reading


def gpu_label(index: int | None, bus_id: str) -> str:
    return "GPU" + ("" if index is None else f" {index}") + (f" ({bus_id})" if bus_id else "")


def remember_gpus(reading: GpuReading, known: Sequence[str]) -> list[str]:
    """The node's bus ids by index: those known so far, unless this reading has as many."""
    seen = [gpu.bus_id for gpu in reading.gpus]
    return seen if all(seen) and len(seen) >= len(known) else list(known)


def judge_gpus(reading: GpuReading, known: Sequence[str], configured: int) -> list[Finding]:
    """`known` holds the bus ids seen since boot, and `configured` the least number of GPUs."""
    expected = max(len(known), configured)
    if not reading.has_driver and not expected:
        return [Finding(Verdict.HEALTHY, "this node has no GPUs")]
    if reading.error:
        return [Finding(Verdict.COULD_NOT_CHECK, f"cannot read the GPUs: {reading.error}")]
    findings = [
        _judge_gpu(gpu, gpu_label(index, gpu.bus_id or "".join(known[index : index + 1])))
        for index, gpu in enumerate(reading.gpus)
    ]
    if len(reading.gpus) < expected:
        present = {gpu.bus_id for gpu in reading.gpus}
        gone = [
            gpu_label(index, bus_id) for index, bus_id in enumerate(known) if bus_id not in present
        ]
        reason = f"{len(reading.gpus)} of {expected} GPUs found"
        findings.append(Finding(Verdict.FAULTY, reason + (f", {gone[0]} is gone" if gone else "")))
    return findings


def _judge_gpu(gpu: Gpu, label: str) -> Finding:
    if gpu.lost:
        return Finding(Verdict.FAULTY, f"{label} is lost")
    if gpu.needs_reset:
        return Finding(Verdict.FAULTY, f"{label} needs a reset")
    if gpu.uncorrectable_errors:
        return Finding(
            Verdict.FAULTY, f"{label} uncorrectable ECC errors: {gpu.uncorrectable_errors}"
        )
    if gpu.error:
        return Finding(Verdict.COULD_NOT_CHECK, f"cannot read {label}: {gpu.error}")
    return Finding(Verdict.HEALTHY, f"{label} is healthy")
