"""Does the controller's work on nodes: it records drains and outages, scores and tests nodes.

A pass comes to this only after it has started its batches, so that no resubmission waits for it.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from requeue.controller.event_sink import EventSink
from requeue.controller.lemon_tracker import LemonTracker
from requeue.controller.metrics import ControllerMetrics
from requeue.controller.policy import ClusterSnapshot
from requeue.fleet.idle_tester import IdleTester
from requeue.fleet.lemons import MAX_AVOIDED, LemonScores
from requeue.fleet.node_tests import NodeTestHistory
from requeue.fleet.outages import OUTAGE_KINDS, OutageTracker
from requeue.ledger.ledger import Ledger
from slurm_hooks.core.config import Config
from slurm_hooks.core.events import Event, Kind, LedgerEntry
from slurm_hooks.core.log import log
from slurm_hooks.slurm.model import Job, Node

_SCORING_SECONDS = 60


class FleetTracker:
    """Holds what the leading controller knows of the nodes. The main thread owns it."""

    def __init__(self, config: Config, sink: EventSink, metrics: ControllerMetrics) -> None:
        self._config, self._sink, self._metrics = config, sink, metrics
        self._window = config.controller.late_fault_window
        self._drained: set[str] = set()
        self._outages = OutageTracker()
        self._lemons, self._next_scoring = LemonTracker(LemonScores(), 0, 0), 0.0
        self.tester = IdleTester(config)

    def take_over(self, now: float) -> None:
        """Start anew from the ledger, as a controller that has come to lead."""
        read = self._sink.with_ledger
        self._drained = read(Ledger.drained_nodes) or set()
        self._outages = OutageTracker(read(lambda ledger: ledger.of_kinds(OUTAGE_KINDS)) or ())
        self._lemons = LemonTracker(read(LemonScores.load) or LemonScores(), self._window, now)
        self.tester.take_over(read(NodeTestHistory.load) or NodeTestHistory(), now)

    def lemons_to_avoid(self, nodes: Iterable[Node]) -> list[str]:
        """Return the worst lemons. Slurm refuses to exclude one that it no longer has."""
        if self._config.mode != "enforce" or not (lemons := self._lemons.scores.lemons):
            return []
        known = {node.name for node in nodes}
        return [name for name in lemons if name in known][:MAX_AVOIDED]

    def see_events(self, events: Iterable[Event]) -> None:
        """Take one job's events from its run record."""
        with self._surviving_errors("lemon scores"):
            self._lemons.see_events(events)

    def update(
        self, jobs: Sequence[Job], nodes: Collection[Node], cluster: ClusterSnapshot, now: float
    ) -> None:
        """Take the jobs, with the node tests among them, and the nodes of one pass."""
        self._metrics.count_nodes(nodes, now)
        with self._surviving_errors("drains and outages"):
            self._record([*self._drains_and_returns(nodes), *self._outages.update(nodes, now)])
        with self._surviving_errors("node tests"):
            self._record(self.tester.run_once(jobs, nodes, self._lemons.scores.lemons, now))
        with self._surviving_errors("lemon scores"):
            self._lemons.see_jobs((job for job in jobs if not job.is_node_test), now)
            if now >= self._next_scoring:
                self._score(cluster, now)

    def _drains_and_returns(self, nodes: Iterable[Node]) -> list[Event]:
        drained = {node.name: node for node in nodes if node.drained_by_resurge}
        events = [drained[name].drain_event for name in sorted(drained.keys() - self._drained)]
        events += [
            Event(node=name, kind=Kind.RETURNED, reason="no longer drained by Resurge")
            for name in sorted(self._drained - drained.keys())
        ]
        self._drained = set(drained)
        return events

    def _score(self, cluster: ClusterSnapshot, now: float) -> None:
        self._next_scoring = now + min(_SCORING_SECONDS, self._window)
        self._record(self._lemons.update(cluster, now))
        scores = self._lemons.scores
        self._sink.with_ledger(scores.store)
        self._metrics.lemon_scores = {name: scores.nodes[name].score for name in scores.lemons}

    def _record(self, events: Iterable[Event]) -> None:
        self._sink.record([LedgerEntry(event, None) for event in events])

    @contextmanager
    def _surviving_errors(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception:  # it would recur after each restart, and so stop all resubmissions
            if part not in self._metrics.failed_fleet_parts:
                log.exception("the %s have failed, though jobs are still resubmitted", part)
            self._metrics.failed_fleet_parts.add(part)
