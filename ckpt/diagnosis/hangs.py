"""How long a job may be silent, and which rank has made it hang. Pure."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import NamedTuple

from slurm_hooks.slurm.hostlist import ranges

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


class Stage(IntEnum):
    """Each value says how many times --hang-timeout that stage may take."""

    STEP = 1
    SAVE = 10
    START = 30
    PHASE = 60


class Group(NamedTuple):
    stack: str  # innermost frame first
    ranks: list[int]


def silence_allowed(stage: Stage, least: float, longest_step: float, hangs_here: int) -> float:
    """`hangs_here` counts the hangs since the last progress."""
    seconds = max(least * stage, longest_step * _TIMES_THE_LONGEST_STEP)
    return seconds * float(_TIMES_AFTER_A_HANG) ** min(hangs_here, 10)


def group_stacks(nodes: Iterable[Mapping[str, list[int]]]) -> list[Group]:
    """The oddest first: a rank that cannot run, then one that waits for nobody, then the rarest."""
    ranks: dict[str, list[int]] = defaultdict(list)
    for stacks in nodes:
        for stack, holders in stacks.items():
            ranks[stack] += holders

    def oddness(group: Group) -> tuple[bool, bool, int, int]:
        waits = bool(_IN_A_COLLECTIVE.search(group.stack.partition("\n")[0]))
        return not group.stack.startswith(STOPPED), waits, len(group.ranks), group.ranks[0]

    return sorted((Group(stack, sorted(holders)) for stack, holders in ranks.items()), key=oddness)


def is_in_debugger(stack: str) -> bool:
    return bool(_AT_A_PROMPT.search(stack))


def name_ranks(ranks: list[int]) -> str:
    """Such as "ranks 0-2, 5"."""
    return f"rank{'s' * (len(ranks) > 1)} {ranges(ranks).replace(',', ', ')}"
