"""What the workers of a resume test are told, and what they record of each step."""

from enum import Enum
from pathlib import Path

import msgspec

PLAN_VARIABLE = "RESURGE_RESUME_TEST"  # a WorkerPlan, as JSON


class WorkerPlan(msgspec.Struct, frozen=True):
    """Tells the workers of one start how far to train."""

    scratch: str  # they may write only here
    real_directory: str  # the user's working directory
    traces: str  # the directory for each rank's steps
    steps: int  # after which they save and exit


class Api(Enum):
    """Says who saves the script's state."""

    CHECKPOINTER = "Checkpointer"
    CALLBACK = "callback"
    MONITOR = "Monitor"


class Kind(Enum):
    """Says what a variable holds."""

    STATEFUL = "stateful"  # a module, an optimizer, or a library's object with `state_dict`
    GENERATOR = "generator"  # of random numbers
    GLOBAL_RNG = "global RNG"
    LOADER = "loader"  # or an iterator, whose position cannot be read
    TENSORS = "tensors"  # or arrays, alone or in a container
    VALUE = "value"  # numbers and text, alone or in a container


class Variable(msgspec.Struct, frozen=True, omit_defaults=True):
    """Describes one of the script's live objects at one moment."""

    kind: Kind
    digest: str
    type_name: str = ""
    is_saved: bool = False  # it is known to be in a Checkpointer's state
    can_be_entry: bool = False  # of that state, as it is
    tensors: tuple[str, ...] = ()  # the digests of its first few


Variables = dict[str, Variable]  # by the expression that names each in the script


class Step(msgspec.Struct, frozen=True, kw_only=True):
    """Describes one step on one rank."""

    number: int
    api: Api
    is_first: bool  # of its process
    batch: tuple[str, ...]  # the digests of the tensors that the first module was given
    results: dict[str, str]  # the digests of the loss, the weights and the optimizers' state
    before: Variables  # as the first module was called; empty if none was
    after: Variables


Trace = list[list[Step]]  # by rank


def append_step(directory: Path, rank: int, step: Step) -> None:
    """Add a step to a rank's file."""
    with (directory / f"{rank}.jsonl").open("ab") as file:
        file.write(msgspec.json.encode(step) + b"\n")


def read_trace(directory: Path, ranks: int) -> Trace:
    """Return all ranks' steps, without a line that a dying worker has left unfinished."""
    files = (directory / f"{rank}.jsonl" for rank in range(ranks))
    texts = (file.read_bytes() if file.exists() else b"" for file in files)
    return [[msgspec.json.decode(x, type=Step) for x in text.split(b"\n")[:-1]] for text in texts]
