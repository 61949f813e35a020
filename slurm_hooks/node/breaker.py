"""What keeps a false alarm, or one job, from draining the cluster. Pure."""

import zlib
from collections.abc import Collection

from slurm_hooks.core.config import BreakerConfig, Config
from slurm_hooks.slurm.model import Job, Node

# How many times the failures that are to be expected of a job's size are still bad luck.
_MARGIN_FOR_CHANCE = 4


def breaker_refusal(
    node: Node, nodes: Collection[Node], limits: BreakerConfig, now: float
) -> str | None:
    """Why `node` may not be drained as well, if it may not."""
    others = [other for other in nodes if other.drained_by_resurge and other.name != node.name]
    for partition in sorted(node.partitions):
        size, out = (sum(partition in n.partitions for n in among) for among in (nodes, others))
        if out >= max(1, int(limits.max_share * size)):
            return f"{out} of {size} nodes in {partition} are drained already (breaker.max_share)"
    recent = sum(now - other.drained_at < limits.window for other in others)
    if recent >= limits.max_drains:
        return f"{recent} nodes were drained within {limits.window:g} s (breaker.max_drains)"
    return None


def job_signature(job: Job) -> str:
    """Names what a job does, which stays the same when it is submitted anew."""
    parts = job.uid, job.work_dir, job.name, job.handle.partition("_")[2]
    return f"{zlib.crc32(ascii(parts).encode()):08x}"


def reason_to_hold(job: Job, nodes: Collection[Node], config: Config, now: float) -> str | None:
    """`nodes` has the case that this attempt has just added."""
    limits, work = config.breaker, job_signature(job)
    cases = {node.name: node.case for node in nodes}
    followed = {
        case.attempt: name
        for name, case in cases.items()
        if case.work == work and now - case.drained < limits.job_window
    }
    gpu_hours = job.node_count * max(node.gpus for node in nodes) * limits.job_window / 3600
    by_chance = int(_MARGIN_FOR_CHANCE * gpu_hours / config.checkpoint.gpu_hours_between_failures)
    if len(followed) < limits.drains_to_hold_a_job + by_chance:
        return None
    return f"drains have followed it to {', '.join(sorted(followed.values()))}"
