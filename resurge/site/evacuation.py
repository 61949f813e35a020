"""`resurge evacuate`: drains nodes for an admin, asks their jobs to leave, and follows them.

The request is all in Slurm, in each node's Reason and each job's AdminComment, so it outlives the
command. Launchers learn of it from their node's agent, and the controller requeues other jobs.
"""

import shlex
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from multiprocessing.pool import ThreadPool

import msgspec

from ckpt.runs.record import History
from requeue.controller import policy
from requeue.controller.policy import WorkItem
from requeue.controller.privsep import run_batch
from requeue.fleet.nodes import select_nodes
from requeue.reports.report import user_name
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config, ControllerConfig
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt, Kind, one_line
from slurm_hooks.core.hostlist import format_host_list
from slurm_hooks.core.log import log
from slurm_hooks.core.units import plural
from slurm_hooks.node.job_channel import CHECK_SIGNAL
from slurm_hooks.slurm.client import Slurm, SlurmError, Unreachable
from slurm_hooks.slurm.model import Job, Node, with_evacuation

MAX_REASON = 200
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 1, 30
_PATIENCE_SECONDS = 360  # a launcher gives its workers five minutes to save
_OWNERS_AT_ONCE = 8


class RemainingJob(msgspec.Struct, frozen=True):
    """A job that holds some of the nodes."""

    job: str
    user: str
    nodes: str  # those of its nodes that are being evacuated
    will_leave: bool  # by itself, and soon
    reason: str
    end_time: int | None  # its time limit


class EvacuationStatus(msgspec.Struct):
    """What `resurge evacuate --json` prints."""

    reason: str
    empty: list[str] = []
    occupied: list[str] = []
    resumed: list[str] = []  # by someone else, while the command ran
    jobs: list[RemainingJob] = []


def outlook(job: Job, history: History, config: ControllerConfig, now: float) -> tuple[bool, str]:
    """Return whether a job will leave by itself, and why or why not. Pure."""
    if not job.running:
        is_ending = job.state == "COMPLETING"
        return is_ending, "it is ending" if is_ending else f"it is {job.state.lower()}"
    asked_at = job.current_notice.time if job.current_notice else now
    is_late = now > asked_at + _PATIENCE_SECONDS
    if policy.has_launcher(history, job.attempt):
        remedy = f"`scancel --signal=USR1 {job.handle}` makes it save and leave"
        restart = history.last(Kind.RESTARTED, attempt=job.attempt)
        if history.last(Kind.INTERRUPTED, attempt=job.attempt) and not is_late:
            return True, "its launcher has stopped it, and it is ending"
        if restart and restart.cause is Cause.EVACUATED and restart.time >= asked_at:
            return False, f"it trains on its other nodes, but keeps its allocation; {remedy}"
        if is_late:
            return False, f"its launcher missed the request, or has these nodes as spares; {remedy}"
        return True, "its launcher is asked to save and move"
    if due := policy.requeue_time(history, job.attempt):
        until = time.strftime("%H:%M:%S", time.localtime(due))
        return now < due + _PATIENCE_SECONDS, f"it has until {until} to save, and is then requeued"
    if reason := policy.reason_to_stay(job, config):
        return False, reason
    if is_late or not config.enabled:
        return False, "it has opted in, but no controller has requeued it"
    return True, "it has opted in, so the controller requeues it"


def progress_lines(status: EvacuationStatus) -> list[str]:
    """Return a line for each job that is left, and one for the nodes."""
    lines = []
    for job in status.jobs:
        verdict = "is leaving" if job.will_leave else "WILL NOT LEAVE by itself"
        if job.end_time and not job.will_leave:
            verdict += time.strftime(" (time limit %Y-%m-%d %H:%M)", time.localtime(job.end_time))
        lines.append(f"job {job.job} of {job.user} on {job.nodes} {verdict}: {job.reason}")
    if status.resumed:
        lines.append(f"someone has resumed {format_host_list(status.resumed)}")
    empty, occupied = format_host_list(status.empty), format_host_list(status.occupied)
    if occupied:
        total = plural(len(status.empty) + len(status.occupied), "node")
        lines.append(f"{len(status.empty)} of {total} empty; waiting for {occupied}")
    elif empty:
        resume = f"scontrol update NodeName={shlex.quote(empty)} State=RESUME"
        lines.append(f"{empty}: drained and empty. After the maintenance, run `{resume}`")
    return lines


class Evacuation:
    """Starts the evacuation of some nodes, or takes up one that has begun."""

    def __init__(self, config: Config, hosts: str, reason: str) -> None:
        reason = one_line(reason).replace('"', "'")  # which scontrol would take for quoting
        if not 0 < len(reason) <= MAX_REASON:
            raise ResurgeError(f"--reason must have from 1 to {MAX_REASON} characters")
        self._config, self._slurm = config, Slurm(config.slurm)
        nodes = self._slurm.nodes()
        self._names = select_nodes(nodes, hosts)
        self.status = EvacuationStatus(reason, occupied=self._names)
        self._woken: set[tuple[Attempt, int]] = set()
        self._unread: set[str] = set()
        self._drain([nodes[name] for name in self._names if nodes[name].evacuation != reason])

    def follow(self, timeout: float) -> Iterator[EvacuationStatus]:
        """Yield the status until the nodes are empty, or for `timeout` seconds."""
        began = time.monotonic()
        while True:
            polled = time.monotonic()
            try:
                self._poll()
                yield self.status
            except Unreachable as error:
                log.warning("%s", error)
            now = time.monotonic()
            if not self.status.occupied or now >= began + timeout:
                return
            pause = max(_MIN_POLL_SECONDS, (now - began) / 20, 2 * (now - polled))
            time.sleep(min(pause, _MAX_POLL_SECONDS, began + timeout - now))

    def _drain(self, nodes: Collection[Node]) -> None:
        by_reason = defaultdict(list)
        for node in nodes:
            by_reason[with_evacuation(node.reason, self.status.reason)].append(node.name)
        try:
            for reason, names in by_reason.items():
                self._slurm.update_node(format_host_list(names), State="DRAIN", Reason=reason)
        except Unreachable:
            raise
        except SlurmError as error:
            raise SlurmError(f"{error}; it takes root, or one of Slurm's admins") from None

    def _poll(self) -> None:
        nodes = self._slurm.nodes()
        out = {name for name in self._names if name in nodes and nodes[name].out_of_service}
        # Slurm writes a Reason of its own after "Kill task failed".
        self._drain([nodes[name] for name in out if not nodes[name].evacuation])
        resumed = self.status.resumed + [name for name in self._names if name not in out]
        self._names = [name for name in self._names if name in out]
        live = (job for job in self._slurm.jobs() if not (job.ended or job.pending))
        held = {job: hosts for job in live if (hosts := out.intersection(job.hosts))}
        jobs = {self._ask_to_leave(job, hosts): hosts for job, hosts in held.items()}
        # Records are read between two wake-ups, so that a hung mount delays no job.
        for job in jobs:
            self._wake_agents(job, History([]))
        histories, now, remaining = self._read_histories(jobs), time.time(), []
        for job, hosts in jobs.items():
            history = histories.get(job.id, History([]))
            self._wake_agents(job, history)
            will_leave, reason = outlook(job, history, self._config.controller, now)
            about = job.handle, user_name(job.uid), format_host_list(hosts)
            remaining.append(RemainingJob(*about, will_leave, reason, job.end_time or None))
        occupied = set[str]().union(*jobs.values())
        self.status = EvacuationStatus(
            self.status.reason,
            empty=[name for name in self._names if name not in occupied],
            occupied=[name for name in self._names if name in occupied],
            resumed=resumed,
            jobs=remaining,
        )

    def _ask_to_leave(self, job: Job, hosts: Collection[str]) -> Job:
        """Give a job its notice, or cancel it if it is an idle test. Return it as changed."""
        if job.state == "COMPLETING" or (job.current_notice and (job.attempt, 0) in self._woken):
            return job
        reason = f"{format_host_list(hosts)} is evacuated: {self.status.reason}"
        try:
            if job.is_node_test:
                self._slurm.cancel(job)
                return msgspec.structs.replace(job, state="COMPLETING")
            return self._slurm.post_notice(job, Cause.EVACUATED, reason)
        except Unreachable:
            raise
        except SlurmError as error:
            log.warning("cannot tell job %s of the evacuation: %s", job.handle, error)
            return job

    def _wake_agents(self, job: Job, history: History) -> None:
        """Signal the job once, and again for each launcher that may have started since."""
        key = job.attempt, len(history.all(Kind.STARTED, attempt=job.attempt))
        if job.state == "RUNNING" and key not in self._woken:
            with suppress(SlurmError):  # it has ended, or else the next poll tries again
                self._slurm.send_signal(job, CHECK_SIGNAL)
                if job.batch:  # for a launcher without srun. In 22.05, --full misses the steps.
                    self._slurm.send_signal(job, CHECK_SIGNAL, "--full")
                self._woken.add(key)

    def _read_histories(self, jobs: Collection[Job]) -> Mapping[int, History]:
        """Return each running job's events, which a child reads as the job's owner."""
        batches = defaultdict(list)
        for job in (job for job in jobs if job.running):
            batches[job.uid, job.gid].append(WorkItem(job, events_since=0))
        with ThreadPool(_OWNERS_AT_ONCE) as pool:  # whose threads do not hold up Ctrl-C
            answers = pool.map(lambda items: run_batch(self._config, items, []), batches.values())
        histories = {}
        for items, results in zip(batches.values(), answers, strict=True):
            for item, result in zip(items, results, strict=True):
                histories[item.job.id] = History(result.events)
                if result.error and result.error not in self._unread:
                    self._unread.add(result.error)
                    problem = f"cannot tell whether job {item.job.handle} has a launcher"
                    log.warning("%s: %s", problem, result.error)
        return histories
