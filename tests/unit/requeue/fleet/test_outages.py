"""Outages cost the ledger few events, however many nodes they take."""

from requeue.controller.notifications import should_notify
from requeue.fleet.outages import BURST, MAX_EVENTS, OUTAGE_KINDS, OutageTracker, nodes_of
from requeue.ledger.ledger import Ledger
from requeue.reports.report import Period, make_report
from slurm_hooks.core.config import Config
from slurm_hooks.core.events import Kind, LedgerEntry
from slurm_hooks.slurm.model import Node


def down(count, reason="Not responding", at=6000):
    states = frozenset({"down"})
    return [Node(f"n{n}", states, reason.format(n), at + n % 60) for n in range(count)]


def test_a_rack_is_one_event_which_the_next_controller_ends_and_the_report_counts():
    ours = Node("ours", frozenset({"drain"}), "resurge: XID 79")
    ledger, nodes = Ledger(None, write=True), [*down(72), ours]
    (began,) = OutageTracker().update(nodes, 6100)
    assert (began.time, len(nodes_of(began)), should_notify(began, 6100)) == (6000, 72, False)
    ledger.add([LedgerEntry(began, None)])
    tracker = OutageTracker(ledger.of_kinds(OUTAGE_KINDS))
    assert tracker.update(nodes, 6200) == []
    (ended,) = tracker.update([], 9600)
    report = make_report("", Period([(began, None), (ended, None)], 0, 99_999), Config())
    assert {(n.drains, n.outages, n.hours_out) for n in report.worst_nodes} == {(0, 1, 1)}


def test_an_outage_that_a_user_has_written_counts_nowhere():
    ledger, (forged,) = Ledger(None, write=True), OutageTracker().update(down(1), 6100)
    ledger.add([LedgerEntry(forged, 1000)])
    assert ledger.of_kinds(OUTAGE_KINDS) == Period(ledger.since(0), 0, 9999).node_events == []


def test_distinct_reasons_and_flapping_are_bounded():
    events = OutageTracker().update(down(500, "NHC: fault {}"), 6100)
    assert len(events) == MAX_EVENTS and sum(len(nodes_of(event)) for event in events) == 500

    tracker = OutageTracker()
    passes = (tracker.update(down(n % 2), 6100 + 2 * n) for n in range(1800))  # an hour
    events = sorted((event for news in passes for event in news), key=lambda event: event.time)
    assert len(events) <= BURST + 60
    assert {event.kind for event in events[::2]} == {Kind.OUTAGE}
