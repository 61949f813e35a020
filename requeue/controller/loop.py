"""The controller's loop. It keeps nothing that it needs: errands may safely be run again."""

import os
import sqlite3
import time
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NoReturn

from requeue.controller.errand import send_errand
from requeue.ledger.ledger import Ledger
from slurm_hooks.core.config import Config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt, Event, Kind, one_line
from slurm_hooks.core.log import log
from slurm_hooks.slurm.client import Slurm, SlurmError
from slurm_hooks.slurm.model import Job, Node

_ERRANDS_AT_ONCE = 16
_RETRY_SECONDS = 10

# An attempt needs an errand when it has ended, and one while it waits after a requeue.
_Occasion = tuple[Attempt, bool]


class Controller:
    def __init__(self, config: Config) -> None:
        self._slurm = Slurm(config.slurm)
        self._ledger = Ledger(Path(config.controller.ledger), write=True)
        self._poll_interval = config.controller.poll_interval
        self._pool = ThreadPoolExecutor(_ERRANDS_AT_ONCE)
        self._running: dict[int, tuple[Job, Future[list[Event]]]] = {}
        self._next_errand: dict[_Occasion, float] = {}
        self._complaints: dict[_Occasion, str] = {}
        self._drained = self._ledger.drained_nodes()

    def run(self) -> NoReturn:
        log.info("the controller is watching")
        while True:
            time.sleep(self._poll_interval)
            try:
                self.look()
            except SlurmError as error:
                log.error("%s", error)

    def look(self) -> None:
        """One pass: two reads of Slurm, and an errand for each job that has newly ended."""
        self._collect_errands()
        # Jobs first: a drain that came before a job's end is then sure to be seen with it.
        jobs = {_occasion(job): job for job in self._slurm.jobs() if _needs_errand(job)}
        drained = [node for node in self._slurm.nodes().values() if node.drained_by_resurge]
        self._record_drains(drained)
        self._next_errand = {occasion: self._next_errand.get(occasion, 0) for occasion in jobs}
        self._complaints = {key: text for key, text in self._complaints.items() if key in jobs}
        for occasion, job in jobs.items():
            if job.id not in self._running and time.monotonic() >= self._next_errand[occasion]:
                errand = self._pool.submit(send_errand, self._slurm, job, drained)
                self._running[job.id] = job, errand

    def _collect_errands(self) -> None:
        for job, errand in [entry for entry in self._running.values() if entry[1].done()]:
            del self._running[job.id]
            occasion = _occasion(job)
            try:
                self._record(errand.result(), job.uid)
                self._next_errand[occasion] = float("inf")
            except ResurgeError as error:
                self._next_errand[occasion] = time.monotonic() + _RETRY_SECONDS
                reason = f"cannot deal with job {job.handle}, and will try again: {error}"
                if self._complaints.get(occasion) != reason:
                    self._complaints[occasion] = reason
                    trouble = Event(attempt=job.attempt, kind=Kind.TROUBLE, reason=reason)
                    self._record([trouble], job.uid)

    def _record_drains(self, drained: Collection[Node]) -> None:
        names = {node.name for node in drained}
        events = [drain_event(node) for node in drained if node.name not in self._drained]
        events += [
            Event(node=name, kind=Kind.RETURNED, reason="no longer drained by Resurge")
            for name in sorted(self._drained - names)
        ]
        self._drained = names
        self._record(events)

    def _record(self, events: list[Event], owner: int | None = None) -> None:
        try:
            events = self._ledger.add(events, owner)
        except sqlite3.Error as error:  # a full disk must not stop jobs from coming back
            log.error("cannot write to the ledger: %s", error)
        for event in events:
            log.info("%s: %s", event.node or f"job {event.attempt}", event.reason)


def drain_event(node: Node) -> Event:
    return Event(
        time=float(node.drained_at),
        node=node.name,
        kind=Kind.DRAINED,
        cause=node.case.cause,
        reason=f"drained: {one_line(node.fault)}",
    )


def _needs_errand(job: Job) -> bool:
    ours = os.geteuid() in (0, job.uid)
    return ours and job.batch and (job.ended or job.waiting_after is not None)


def _occasion(job: Job) -> _Occasion:
    return job.attempt, job.ended
