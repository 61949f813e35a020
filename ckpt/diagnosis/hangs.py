"""Reading torch's flight recorder: which rank has kept a collective from finishing. Pure.

How long a job may be silent, and which rank has made it hang. Pure.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import NamedTuple

import msgspec

from slurm_hooks.core.hostlist import ranges

STOPPED = "stopped by a signal"
TRACED = "stopped by a debugger"
NO_ANSWER = "gave no stack"
_TIMES_THE_LONGEST_STEP = 5
# A stretch that the script has not marked looks like a hang each time, so patience grows.
_TIMES_AFTER_A_HANG = 4
_IN_A_COLLECTIVE = re.compile(r"torch/(distributed|autograd|nn/parallel)/|ckpt/training/")

# Where pdb and its kin, debugpy, PyCharm, and an embedded Python or IPython wait for a person
_AT_A_PROMPT = re.compile(
    rf"interaction \(\S*db\.py|do_wait_suspend \(|wait_for_client \(|interact \(\S*code\.py"
    rf"|mainloop \(IPython/|{TRACED}"
)


class TrainingStage(IntEnum):
    """Each value says how many times --hang-timeout that stage may take."""

    STEP = 1
    SAVE = 10
    START = 30
    PHASE = 60


class StackGroup(NamedTuple):
    stack: str  # innermost frame first
    ranks: list[int]


def hang_timeout(stage: TrainingStage, least: float, longest_step: float, hangs_here: int) -> float:
    """`hangs_here` counts the hangs since the last progress."""
    seconds = max(least * stage, longest_step * _TIMES_THE_LONGEST_STEP)
    return seconds * float(_TIMES_AFTER_A_HANG) ** min(hangs_here, 10)


def group_stacks(nodes: Iterable[Mapping[str, list[int]]]) -> list[StackGroup]:
    """The oddest first: a rank that cannot run, then one that waits for nobody, then the rarest."""
    ranks: dict[str, list[int]] = defaultdict(list)
    for stacks in nodes:
        for stack, holders in stacks.items():
            ranks[stack] += holders

    def oddness(group: StackGroup) -> tuple[bool, bool, int, int]:
        waits = bool(_IN_A_COLLECTIVE.search(group.stack.partition("\n")[0]))
        return not group.stack.startswith(STOPPED), waits, len(group.ranks), group.ranks[0]

    return sorted(
        (StackGroup(stack, sorted(holders)) for stack, holders in ranks.items()), key=oddness
    )


def is_in_debugger(stack: str) -> bool:
    return bool(_AT_A_PROMPT.search(stack))


def format_ranks(ranks: list[int]) -> str:
    """Such as "ranks 0-2, 5"."""
    return f"rank{'s' * (len(ranks) > 1)} {ranges(ranks).replace(',', ', ')}"


# A CPU can run this far ahead of its GPU, and the first unfinished call is the one that matters.
_CALLS_KEPT = 4
# The others may take tensors of a different size on each rank.
_SAME_SIZE_ON_ALL_RANKS = ("all_reduce", "allreduce", "broadcast")


class CollectiveCall(msgspec.Struct, frozen=True, array_like=True):
    group: str  # the process group's name, and its description if it has one
    number: int  # within the group
    text: str  # what all ranks must agree on
    is_finished: bool


class Culprit(NamedTuple):
    ranks: list[int]
    reason: str


def summarize_dumps(dumps: Iterable[bytes]) -> list[CollectiveCall]:
    """From one rank's JSON dumps: each group's last finished call, and its first unfinished."""
    by_group = defaultdict(list)
    for entry in (entry for dump in dumps for entry in json.loads(dump).get("entries", [])):
        if entry.get("is_p2p") or entry["profiling_name"].endswith((":send", ":recv")):
            continue
        name, description = entry["process_group"]
        group = name if description == "undefined" else f"{name} ({description})"
        text = entry["profiling_name"].partition(":")[2]
        if text.startswith(_SAME_SIZE_ON_ALL_RANKS) and entry["input_sizes"]:
            text += f" of {entry['input_dtypes'][0]}{entry['input_sizes'][0]}"
        is_finished = entry["retired"] or entry["state"] == "completed"
        by_group[group].append(CollectiveCall(group, entry["collective_seq_id"], text, is_finished))
    kept = []
    for calls in by_group.values():
        first = next((i for i, call in enumerate(calls) if not call.is_finished), len(calls))
        kept += calls[max(first - 1, 0) : first + _CALLS_KEPT]
    return kept


def find_culprit(calls_by_rank: Mapping[int, list[CollectiveCall]]) -> Culprit | None:
    """Name the ranks that never entered a collective, or that entered a different one."""
    waiting = {r for r, calls in calls_by_rank.items() if not all(c.is_finished for c in calls)}
    groups: dict[str, dict[int, list[CollectiveCall]]] = defaultdict(lambda: defaultdict(list))
    for rank, calls in sorted(calls_by_rank.items()):
        for call in calls:
            groups[call.group][rank].append(call)
    for group in (group for group in groups if group.endswith("(default_pg)")):
        groups[group] = {rank: groups[group][rank] for rank in sorted(calls_by_rank)}
    found = filter(None, (_culprit_in(group, members) for group, members in groups.items()))
    # A rank that is missing from one group because it waits in another is not the cause.
    return min(found, key=lambda culprit: waiting.issuperset(culprit.ranks), default=None)


def _culprit_in(group: str, members: Mapping[int, list[CollectiveCall]]) -> Culprit | None:
    unfinished = [call for calls in members.values() for call in calls if not call.is_finished]
    if not unfinished:
        return None
    stuck = min(unfinished, key=lambda call: call.number)
    where = f"collective {stuck.number} of process group {group}"
    callers, missing = defaultdict(list), []
    for rank, calls in members.items():
        if own := next((call for call in calls if call.number == stuck.number), None):
            callers[own.text].append(rank)
        elif all(call.number < stuck.number for call in calls):
            missing.append(rank)
    if len(callers) > 1:
        (usual, most), *_, (odd, few) = sorted(callers.items(), key=lambda pair: -len(pair[1]))
        calls_made = f"{format_ranks(few)} called {odd}, but {format_ranks(most)} called {usual}"
        return Culprit(few, f"{calls_made}, as {where}")
    if missing:
        return Culprit(missing, f"{format_ranks(missing)} never entered {stuck.text}, {where}")
    return None
