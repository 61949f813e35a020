"""What launchers tell each other. Each keeps a status up to date; the chair gives the orders."""

import signal

import msgspec

from ckpt.diagnosis.errors import Clue
from ckpt.diagnosis.flight_recorder import Call
from ckpt.launcher.options import Endpoint
from ckpt.store.buffer import Proof
from ckpt.store.manifest import Files, Manifest
from ckpt.store.writer import Writer
from ckpt.training.slot import Activity
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import EXIT_INTERRUPTED


class Message(msgspec.Struct, frozen=True, omit_defaults=True):
    pass


class Request(Message, frozen=True):
    """Why the workers are asked to leave, or to do without a node."""

    cause: Cause
    reason: str
    signal: int = signal.SIGUSR1.value


class Failure(Message, frozen=True):
    time: float
    error: str = ""  # empty for a worker that died without a word
    traceback: str = ""
    origin: str = ""
    is_final: bool = False
    clue: Clue | None = None  # None where the text is all that there is


class WorkerState(Message, frozen=True):
    rank: int
    exit_code: int | None = None  # negative for a signal; None while it runs, or if we killed it
    failure: Failure | None = None
    signal: int = 0
    activity: Activity = Activity.UNKNOWN
    phase: str = ""
    quiet: float = 0  # seconds since its last sign of progress
    stopped: float = 0  # seconds for which a signal has kept it stopped
    step: int = 0
    saved_step: int = -1
    steps: int = 0
    seconds: float = 0
    own_seconds: float = 0
    saving: float = 0
    stepped_at: float = 0
    save_cost: float = 0
    flops_per_step: float = 0
    device: str = ""

    @property
    def has_failed(self) -> bool:
        is_clean = self.exit_code in (None, 0, EXIT_INTERRUPTED)
        return not is_clean and self.activity is not Activity.LEFT


class Sealed(Message, frozen=True, order=True):
    """Names one snapshot, of which each rank has a share."""

    step: int
    serial: int
    token: str
    world_size: int


class Share(Message, frozen=True):
    sealed: Sealed
    proof: Proof
    head: tuple[Manifest, Writer] | None = None  # with rank 0's


class Reply(Message, frozen=True):
    """What came of the last order."""

    shares: list[Share] = []
    files: Files = {}
    error: str = ""
    stacks: dict[str, list[int]] = {}
    collectives: dict[int, list[Call]] = {}  # by rank, from the flight recorder
    has_agent: bool = False


class Status(Message, frozen=True, kw_only=True):
    id: int
    node: str
    unit: str  # launchers with the same one are seated together or not at all
    siblings: int = 1
    position: int | None = None
    capacity: int = 1  # in workers
    gpus: int = 0  # the job's, on the whole node
    venue: Endpoint  # where it would serve the next workers' store
    beat: int = 0
    obeyed: int = 0  # the number of the last order that it has carried out
    reply: Reply = Reply()
    workers: list[WorkerState] = []
    signalled: Request | None = None
    drained: Request | None = None
    leftovers: Request | None = None  # what its killed workers still hold
    is_gone: bool = False


class Seat(Message, frozen=True, array_like=True):
    launcher: int
    unit: str
    node_rank: int
    first_rank: int
    first_local_rank: int
    local_size: int


class Order(Message, frozen=True, kw_only=True, tag=True):
    """Orders are numbered from 1, and the first that is posted under a number stands."""

    chair: int = 0


class Convene(Order, frozen=True):
    """Whoever posts it takes the chair."""


class Start(Order, frozen=True):
    restarts: int
    seats: list[Seat]
    world_size: int
    venue: Endpoint
    deputy: int | None  # who gives the verdict if the chair is lost with the store
    variables: dict[str, bytes]  # since msgspec refuses text that is not UTF-8
    # For a chair that takes over
    failures: int = 0  # those that --max-restarts counts
    must_resume: bool = False


class Write(Order, frozen=True):
    sealed: Sealed
    folder: bytes


class Proceed(Order, frozen=True):
    """Whatever the last workers left in memory has been dealt with."""

    must_resume: bool = False


class Leave(Order, frozen=True):
    signal: int


class Report(Order, frozen=True):
    """Asks for nothing but the fresh status that follows any order."""


class Dump(Order, frozen=True):
    pass


class Halt(Order, frozen=True):
    pass


class Check(Order, frozen=True):
    launcher: int


class Exit(Order, frozen=True):
    code: int


AnyOrder = Convene | Start | Write | Proceed | Leave | Report | Dump | Halt | Check | Exit
decode_order = msgspec.json.Decoder(AnyOrder).decode
decode_status = msgspec.json.Decoder(Status).decode
