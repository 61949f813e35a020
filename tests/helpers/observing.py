"""A simulated week in observe mode, for the sandbox and the lab."""

import time

import msgspec

from slurm_hooks.core.events import Event, Kind

DAY = 86400


def past_week(node):
    """Return journal lines for a GPU that was too hot on each of six days, and once long ago."""
    reason = "would drain it, but mode is observe: GPU 2 (0000:3c:00) temperature: {} C"
    events = (
        Event(
            time=time.time() - n * DAY, node=node, kind=Kind.OBSERVED, reason=reason.format(90 + n)
        )
        for n in (9, 6, 5, 4, 3, 2, 1)
    )
    return b"".join(msgspec.json.encode(event) + b"\n" for event in events)


def would_be_drains(report):
    """Return the counts in `resurge nodes --json`, for each node that has any."""
    return {
        n["node"]: [o["count"] for o in n["observed"]] for n in report["nodes"] if n["observed"]
    }
