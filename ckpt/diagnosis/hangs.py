"""Pure functions that find the rank behind a hang, from stacks and torch's flight recorder."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

from slurm_hooks.core.hostlist import format_ranges

# These stand in for a stack, or begin one.
STOPPED = "stopped by a signal"
TRACED = "stopped by a debugger"
NO_ANSWER = "gave no stack"
_IN_A_COLLECTIVE = re.compile(r"torch/(distributed|autograd|nn/parallel)/|ckpt/training/")
# Where pdb and its kin, debugpy, PyCharm, and an embedded Python or IPython wait for a person
_AT_A_PROMPT = re.compile(
    rf"interaction \(\S*db\.py|do_wait_suspend \(|wait_for_client \(|interact \(\S*code\.py"
    rf"|mainloop \(IPython/|{TRACED}"
)
# A CPU can run this far ahead of its GPU, and the first unfinished call is the one that matters.
_CALLS_KEPT = 4
# The others may take tensors of a different size on each rank.
_SAME_SIZE_ON_ALL_RANKS = ("all_reduce", "allreduce", "broadcast")


class StackGroup(NamedTuple):
    """The ranks that have the same stack."""

    stack: str  # innermost frame first
    ranks: list[int]


class CollectiveCall(msgspec.Struct, frozen=True, array_like=True):
    """One rank's call of a collective, from its flight recorder."""

    group: str  # the process group's name, and its description if it has one
    number: int  # within the group
    text: str  # what all ranks must agree on
    is_finished: bool


class Culprit(NamedTuple):
    """The ranks that keep a collective from finishing, and how."""

    ranks: list[int]
    reason: str


def group_stacks(nodes: Iterable[Mapping[str, list[int]]]) -> list[StackGroup]:
    """Group ranks by stack, suspects first: stopped, then outside a collective, then rarest."""
    ranks: dict[str, list[int]] = defaultdict(list)
    for stacks in nodes:
        for stack, holders in stacks.items():
            ranks[stack] += holders

    def suspicion(group: StackGroup) -> tuple[bool, bool, int, int]:
        waits = bool(_IN_A_COLLECTIVE.search(group.stack.partition("\n")[0]))
        return not group.stack.startswith(STOPPED), waits, len(group.ranks), group.ranks[0]

    return sorted((StackGroup(stack, sorted(at)) for stack, at in ranks.items()), key=suspicion)


def is_in_debugger(stack: str) -> bool:
    """Return whether a stack is waiting for a person."""
    return bool(_AT_A_PROMPT.search(stack))


def format_ranks(ranks: list[int]) -> str:
    """Return a text such as "ranks 0-2, 5"."""
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {format_ranges(ranks).replace(',', ', ')}"


def summarize_dumps(dumps: Iterable[bytes]) -> list[CollectiveCall]:
    """Keep each group's last finished call and first unfinished ones, from one rank's dumps."""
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
