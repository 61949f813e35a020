"""What a line of text says about the cause of a failure, and how much that counts."""

from enum import IntEnum
from typing import NamedTuple

from slurm_hooks.core.causes import Cause


class Priority(IntEnum):
    """Of two clues the weightier names the cause, and of two equal ones the earlier."""

    WRAPPER = 0  # only says that something else failed
    ECHO = 1  # what others see once a rank is gone
    ENDING = 2  # it ended the job, but may itself be due to an earlier error
    ERROR = 3
    PRECISE = 4


class Classification(NamedTuple):
    cause: Cause
    weight: Priority
    is_permanent: bool = False  # no retry can help, although this cause is usually worth one
    is_cuda_startup: bool = False  # the node's fault for certain, if the run has used GPUs before
    may_be_echo: bool = False  # a GPU also reports it when a neighbour's process is killed
    needs_a_person: bool = False  # a retry helps only after someone has acted, as on a full disk
