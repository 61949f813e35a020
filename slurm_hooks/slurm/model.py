"""Jobs, nodes and settings as Slurm reports them, and what Resurge keeps in their fields.

That is the drain record in a node's Comment, an evacuation in its Reason, and a notice in a job's
AdminComment.
"""

import functools
import json
import os
import re
from contextlib import suppress

import msgspec

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import Attempt, Event, Kind, one_line
from slurm_hooks.core.findings import Remedy
from slurm_hooks.core.hostlist import expand
from slurm_hooks.core.log import log

DRAIN_PREFIX = "resurge: "  # of a node's Reason
EVACUATION_PREFIX = "resurge evacuate: "  # of the last part of a node's Reason
HOLD_PREFIX = "resurge: held"  # in a job's AdminComment
NODE_TEST_JOB, NODE_TEST_DIRECTORY = "resurge-node-test", "/"  # the name and WorkDir of such jobs

ENDED_STATES = frozenset(
    {
        "BOOT_FAIL",
        "CANCELLED",
        "COMPLETED",
        "DEADLINE",
        "FAILED",
        "NODE_FAIL",
        "OUT_OF_MEMORY",
        "PREEMPTED",
        "TIMEOUT",
    }
)
# squeue shows a flag, if the job has one, in the place of its state.
_RUNNING_STATES = ("CONFIGURING", "RUNNING", "SIGNALING")
_PENDING_STATES = ("PENDING", "EXPEDITING", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT")
_DRAIN_RECORD = re.compile(r" ?\[resurge/1 ([^\]]*)\]")  # version 1
_EVACUATION = re.compile(rf"(?:^|; ){EVACUATION_PREFIX}(.*)")
_NOTICE = re.compile(r"\[resurge/1 job=([0-9]+)\.([0-9]+) cause=(\w+) time=([0-9]+): ([^\]]*)\]")
_STORED_NAMES = {
    "drained_at": "drained",
    "drill_until": "drill",
    "jobs_may_finish": "mild",
    "evicted_at": "evicted",
    "job_signature": "work",
}


class DrainRecord(msgspec.Struct, frozen=True, omit_defaults=True, rename=_STORED_NAMES):
    """A node's fault history, kept at the end of its Comment in Slurm to survive reboots."""

    faults: int = 0  # in a row, each within the probation after the one before
    cause: Cause = Cause.GPU_FAULT
    drained_at: int = 0
    tried: Remedy = Remedy.NONE  # the strongest remedy so far
    probation_ends: int = 0  # set once Resurge has returned the node, or left it to an admin
    drill_until: int = 0  # until when `resurge drill` wants it to count as faulty
    jobs_may_finish: int = 0  # 1 if the drain left the node's jobs to finish
    evicted_at: int = 0  # when a later fault evicted them after all
    retest: str = ""  # the `Finding.retest` of each fault, with commas
    # The job that had the faulty GPU
    job_signature: str = ""
    attempt: str = ""

    @property
    def required_trials(self) -> dict[str, float]:
        """Return the trials that the node must pass to return, each with its usual speed."""
        return {trial: float(n) for trial, n in re.findall(r"(\w+):([0-9]+)", self.retest)}

    def expiry(self, probation: float) -> float:
        """Return the time after which a node in service no longer needs this record."""
        return max(self.probation_ends or self.drained_at + probation, self.drill_until)


def parse_drain_record(comment: str) -> DrainRecord | None:
    """Return the drain record in a node's Comment. An unreadable one is logged as an error."""
    if match := _DRAIN_RECORD.search(comment):
        with suppress(msgspec.ValidationError):
            fields = dict(re.findall(r"(\w+)=(\S+)", match[1]))
            return msgspec.convert(fields, DrainRecord, strict=False)
    if "[resurge/" in comment:
        _log_unreadable_once(comment)
    return None


def with_drain_record(comment: str, record: DrainRecord | None) -> str:
    """Return the Comment with its drain record replaced or removed. Other text in it stays."""
    comment = _DRAIN_RECORD.sub("", comment)
    if record:
        fields = " ".join(f"{name}={value}" for name, value in msgspec.to_builtins(record).items())
        comment += f" [resurge/1 {fields}]"
    return comment.strip()


@functools.cache
def _log_unreadable_once(comment: str) -> None:
    problem = "ignoring a drain record that is corrupt or from a newer Resurge"
    log.error("%s, in the node Comment %r; clear it with `scontrol update`", problem, comment)


def with_evacuation(reason: str, evacuation: str) -> str:
    """Return a node's Reason with its evacuation replaced or removed. What came before stays."""
    parts = _EVACUATION.sub("", reason), evacuation and EVACUATION_PREFIX + evacuation
    return "; ".join(filter(None, parts))


def with_notice(comment: str, attempt: Attempt, cause: Cause, reason: str, now: float) -> str:
    """Return a job's AdminComment with a new notice. Other text stays, and JSON stays JSON."""
    text = one_line(reason).translate(str.maketrans('[]"\\', "()'/"))
    notice = f"[resurge/1 job={attempt} cause={cause.value} time={int(now)}: {text}]"
    if is_json_object(comment):
        return json.dumps(json.loads(comment) | {"resurge": notice}, ensure_ascii=False)
    others, *hold = _NOTICE.sub("", comment).partition(HOLD_PREFIX)  # a hold takes all the rest
    return f"{others.strip()} {notice} {''.join(hold)}".strip()


def is_json_object(comment: str) -> bool:
    """Return whether another program, such as Slinky's operator, keeps JSON in a comment."""
    with suppress(ValueError):
        return isinstance(json.loads(comment), dict)
    return False


class Job(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """A job as squeue or sacct shows it."""

    id: int
    # "7_0" for an array task, whose bare id can mean the whole array. Else the id.
    handle: str
    restarts: int = 0
    state: str
    reason: str = "None"
    uid: int
    gid: int
    batch: bool = True
    requeueable: bool = True
    heterogeneous: bool = False
    partition: str = ""  # several, with commas, while it is pending
    batch_host: str = ""
    nodes: str = ""
    node_count: int = 1
    # These three are empty but from `Slurm.with_placement`.
    excluded: str = ""
    required: str = ""
    constraint: str = ""
    dependency: str = ""
    name: str = ""
    comment: str = ""
    admin_comment: str = ""
    work_dir: str
    command: str = ""
    submit_time: int = 0
    start_time: int = 0
    end_time: int = 0
    preempt_time: int = 0
    # As a shell reports them: 128 + N for a death by signal N.
    exit_code: int = 0
    highest_step_exit_code: int = 0
    from_accounting: bool = False  # which does not tell the restart count
    # Slurm has requeued and held it, as --requeue=expedite does after any non-zero exit.
    # Only `Slurm.job` tells.
    held_after_failure: bool = False

    @property
    def attempt(self) -> Attempt:
        """Return the job's current attempt."""
        return Attempt(self.id, self.restarts)

    @property
    def ended(self) -> bool:
        """Whether it is in a final state. COMPLETING is not one, since it hides the outcome."""
        return self.state in ENDED_STATES

    @property
    def hosts(self) -> list[str]:
        """Return the names of its nodes."""
        return expand(self.nodes)

    @property
    def running(self) -> bool:
        """Whether it has its nodes and is not yet ending."""
        return self.state in _RUNNING_STATES

    @property
    def pending(self) -> bool:
        """Whether it waits in the queue, held or not."""
        return self.state in _PENDING_STATES

    @property
    def preempted(self) -> bool:
        """Whether Slurm has preempted it, or has begun to."""
        return self.preempt_time > 0 or self.state == "PREEMPTED"

    @property
    def ended_by_slurm(self) -> bool:
        """Whether Slurm itself ended the job, for a reason that is no fault of the job's."""
        if self.state != "COMPLETING":
            return self.state in ("NODE_FAIL", "PREEMPTED", "TIMEOUT")
        # A job that ends later in its grace time may have been cancelled.
        without_grace = self.preempted and self.end_time - self.preempt_time <= 1
        return without_grace or self.reason == "TimeLimit"

    @property
    def requeued_from(self) -> Attempt | None:
        """Return the attempt that a requeue ended, if the job is pending after one."""
        requeued = self.pending and self.restarts > 0
        return Attempt(self.id, self.restarts - 1) if requeued else None

    @property
    def has_opted_in(self) -> bool:
        """Whether it was submitted with --comment=resurge."""
        return "resurge" in re.split(r"[\s,;]", self.comment.lower())

    @property
    def held_by_user(self) -> bool:
        """Whether it has a hold that its owner can release."""
        return self.pending and self.reason == "JobHeldUser"

    @property
    def held_by_requeue(self) -> bool:
        """Whether a requeue has left it held. Its state stays REQUEUE_HOLD after a release."""
        is_plain_hold = self.state == "PENDING" and self.reason.startswith("JobHeld")
        return self.pending and not is_plain_hold and bool(re.search("(?i)h[eo]ld", self.reason))

    @property
    def held_by_resurge(self) -> bool:
        """Whether a node has held it, because GPUs keep failing under it."""
        return HOLD_PREFIX in self.admin_comment

    @property
    def notice(self) -> Event | None:
        """Return the line in its AdminComment that says why an attempt should leave a node."""
        if match := _NOTICE.search(self.admin_comment):
            job, restarts, cause, time, reason = match.groups()
            with suppress(ValueError):  # a newer release's cause
                return Event(
                    time=float(time),
                    attempt=Attempt(int(job), int(restarts)),
                    kind=Kind.NOTED,
                    cause=Cause(cause),
                    reason=reason,
                )
        return None

    @property
    def current_notice(self) -> Event | None:
        """Return its notice, unless that was for an earlier attempt."""
        return notice if (notice := self.notice) and notice.attempt == self.attempt else None

    @property
    def is_node_test(self) -> bool:
        """Whether it is a node test of ours. Any user can give a job that name."""
        return self.name == NODE_TEST_JOB and self.uid == os.geteuid()

    @property
    def in_array(self) -> bool:
        """Whether it is a task of a job array."""
        return "_" in self.handle


class Node(msgspec.Struct, frozen=True):
    """A node as sinfo shows it."""

    name: str
    states: frozenset[str]
    reason: str = ""
    reason_time: int = 0
    comment: str = ""
    partitions: frozenset[str] = frozenset()
    gpus: int = 0

    @property
    def drain_record(self) -> DrainRecord:
        """Return the record in its Comment, or an empty one."""
        return parse_drain_record(self.comment) or DrainRecord()

    @property
    def drained_at(self) -> int:
        """Return when it was drained. A reboot or a new Reason moves the time that Slurm shows."""
        return self.drain_record.drained_at or self.reason_time

    @property
    def drain_event(self) -> Event:
        """Return the event of its drain: the same whoever makes it, so the ledger keeps one."""
        return Event(
            time=float(self.drained_at),
            node=self.name,
            kind=Kind.DRAINED,
            cause=self.drain_record.cause,
            reason=f"drained: {one_line(self.fault)}",
        )

    def is_on_probation(self, now: float) -> bool:
        """Whether Resurge has returned it so recently that a fault counts as the next in a row."""
        return now < self.drain_record.probation_ends

    @property
    def is_rebooting(self) -> bool:
        """Whether a reboot is requested or under way."""
        return any(state.startswith("reboot") for state in self.states)

    @property
    def out_of_service(self) -> bool:
        """Whether it stays out until someone resumes it. An unresponsive node returns by itself."""
        set_down = "down" in self.states and self.reason != "Not responding"
        return set_down or not self.states.isdisjoint({"drain", "fail"})

    @property
    def drained_by_resurge(self) -> bool:
        """Whether Resurge took it out. It is DOWN if a reboot outlasted ResumeTimeout."""
        return self.out_of_service and self.reason.startswith(DRAIN_PREFIX)

    @property
    def fault(self) -> str:
        """Return its Reason, without Resurge's prefix and what Slurm adds about a reboot."""
        return with_evacuation(self.reason, "").removeprefix(DRAIN_PREFIX).partition(" : reboot")[0]

    @property
    def evacuation(self) -> str:
        """Return the reason that an admin gave `resurge evacuate`, until the node is resumed."""
        match = _EVACUATION.search(self.reason)
        return match[1].partition(" : reboot")[0] if match and self.out_of_service else ""


class SlurmSettings(msgspec.Struct, frozen=True):
    """What `scontrol show config` printed."""

    text: str

    def all(self, key: str) -> list[str]:
        """Return each value of a key. From 24.05 on there are Prolog[0], Prolog[1] and so on."""
        values = re.findall(rf"(?m)^{key}(?:\[\d+\])? *= (.*)$", self.text)
        return [value.strip() for value in values if value.strip() != "(null)"]

    def __getitem__(self, key: str) -> str:
        return ",".join(self.all(key))

    def flags(self, *keys: str) -> set[str]:
        """Return the comma-separated flags of these keys, in lower case."""
        return {flag.lower() for key in keys for flag in self[key].split(",") if flag}

    def number(self, key: str) -> int | None:
        """Return the number that a key's value starts with, if any."""
        return int(match[0]) if (match := re.match(r"\d+", self[key])) else None


def current_attempt() -> Attempt | None:
    """Return the attempt that this process, a task or a hook, belongs to."""
    if "SLURM_JOB_ID" not in os.environ:
        return None
    restarts = os.environ.get("SLURM_JOB_RESTART_COUNT") or os.environ.get("SLURM_RESTART_COUNT")
    return Attempt(int(os.environ["SLURM_JOB_ID"]), int(restarts or 0))
