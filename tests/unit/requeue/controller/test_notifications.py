"""The real apprise, and an endpoint on this machine."""

import time

import pytest
from web import Endpoint, secret_file

from requeue.controller.event_sink import EventSink
from requeue.controller.notifications import MAX_LINES, Digest, should_notify
from resurge.site.run_watcher import wait_until
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config, ControllerConfig, NotifyConfig
from slurm_hooks.core.events import Attempt, Event, Kind, LedgerEntry

OF_A_JOB = {"run": "r", "attempt": Attempt(7)}


def event(kind, cause=None, reason="as it happened", **fields):
    return Event(kind=kind, cause=cause, reason=reason, **fields)


@pytest.fixture
def inbox():
    with Endpoint() as endpoint:
        yield endpoint


def open_sink(tmp_path, inboxes, is_leader):
    urls = "\n".join(f"json://127.0.0.1:{inbox.port}/secret" for inbox in inboxes)
    notify = NotifyConfig(secret_file(tmp_path / "urls", urls), wait=0.2)
    ledger = ControllerConfig(ledger=str(tmp_path / "ledger.db"))
    return EventSink(Config(controller=ledger, notify=notify), is_leader)


@pytest.mark.parametrize(
    ("happened", "expected"),
    [
        (event(Kind.DRAINED, Cause.GPU_FAULT, node="n1"), True),
        (event(Kind.DRAINED, Cause.GPU_FAULT, node="n1", time=time.time() - 7200), False),
        (event(Kind.RETURNED, node="n1"), False),
        (event(Kind.TROUBLE, Cause.GPU_FAULT, node="n1"), True),  # the breaker
        (event(Kind.TROUBLE, node="n1"), False),  # a warning
        (event(Kind.TROUBLE, attempt=Attempt(7)), True),  # the controller's own
        (event(Kind.TROUBLE, **OF_A_JOB), False),
        (event(Kind.STOPPED, Cause.HANG, **OF_A_JOB), True),
        (event(Kind.STOPPED, Cause.USER_ERROR, **OF_A_JOB), False),
        (event(Kind.RESUBMITTED, Cause.PREEMPTED, **OF_A_JOB), False),
        (event(Kind.SAVED, **OF_A_JOB), False),
    ],
)
def test_which_events_an_admin_is_notified_of(happened, expected):
    assert should_notify(happened, time.time()) == expected


def test_a_storm_is_one_short_message_and_users_text_mentions_nobody():
    digest = Digest()
    for _ in range(5000):
        digest.add(event(Kind.STOPPED, Cause.HANG, "<!channel> @everyone\n[a](b)", **OF_A_JOB))
    title, body = digest.message()
    assert title == "Resurge: 5000 not resubmitted"
    assert body.splitlines()[MAX_LINES:] == ["and 4980 more; see `resurge status`"]
    assert set(body).isdisjoint("<>@[]")


def test_one_incident_is_one_message_from_the_leader_alone(tmp_path, inbox, caplog, monkeypatch):
    monkeypatch.setattr("slurm_hooks.core.log.log.propagate", True)
    asked = []  # it stands by when it is first asked, and then leads
    sink = open_sink(tmp_path, [inbox], lambda: asked.append(1) or len(asked) > 1)
    sink.record([LedgerEntry(event(Kind.DRAINED, node="n4"), None)])
    wait_until(lambda: asked, "the standby to gather a message")
    incident = [
        event(Kind.DRAINED, Cause.GPU_FAULT, "drained: XID 79", node="n1"),
        event(Kind.SAVED, reason="routine", **OF_A_JOB),
        event(Kind.PACE, reason="routine", **OF_A_JOB),
        event(Kind.INTERRUPTED, Cause.GPU_FAULT, "n1 was drained", **OF_A_JOB),
        event(Kind.RESUBMITTED, Cause.GPU_FAULT, "resubmitted as job 8", **OF_A_JOB),
    ]
    sink.record([LedgerEntry(happened, None) for happened in incident * 2])
    (post,) = wait_until(lambda: inbox.posts, "the message")
    assert post["title"] == "Resurge: n1 drained, job 7.0 interrupted, job 7.0 resubmitted"
    assert post["message"].splitlines() == [
        "n1: drained: XID 79",
        "job 7.0: n1 was drained",
        "job 7.0: resubmitted as job 8",
    ]
    assert ("job 8" in caplog.text, "routine" in caplog.text) == (True, False)
    assert sink.counts[Kind.SAVED, None] == 1


def test_only_the_service_that_failed_is_tried_again(tmp_path, inbox):
    with Endpoint() as failing:
        failing.status = 500
        sink = open_sink(tmp_path, [inbox, failing], lambda: True)
        sink.record([LedgerEntry(event(Kind.DRAINED, node="n1"), None)])
        error = wait_until(lambda: sink.notifier.last_error, "the failure to show")
        assert ("line 2" in error, "secret" in error) == (True, False)
        failing.status = 200
        sink.record([LedgerEntry(event(Kind.DRAINED, node="n2"), None)])
        wait_until(lambda: len(inbox.posts) == 2 and not sink.notifier.last_error, "both to pass")
    assert [post["title"] for post in inbox.posts] == ["Resurge: n1 drained", "Resurge: n2 drained"]
    assert failing.posts[1]["title"] == "Resurge: n1 drained"
