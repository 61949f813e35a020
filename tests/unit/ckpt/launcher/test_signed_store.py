"""What a launcher makes of entries that were put into its store, a real one, without the key."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckpt.launcher.coordination.signed_store import SignedStore
from ckpt.launcher.coordination.store import Address, TCPStoreBackend, serve
from ckpt.runs.job_key import JobKey, given_secret
from resurge import ResurgeError
from resurge.site.run_watcher import wait_until

IGNORED = "ignoring a message without the job's key"


@pytest.fixture
def endpoint():
    endpoint, listener = Address("127.0.0.1", is_exclusive=True).listen()
    server = serve(endpoint, listener.detach())
    yield endpoint
    del server


def connect(endpoint, secret="ours", scope="job"):
    return SignedStore(TCPStoreBackend(endpoint, "job"), JobKey(secret, scope))


@pytest.mark.parametrize(("secret", "scope"), [("", "job"), ("theirs", "job"), ("ours", "other")])
def test_a_foreign_command_is_ignored_until_the_leader_replaces_it(endpoint, caplog, secret, scope):
    assert connect(endpoint, secret, scope).put_command(1, b"exit")
    agent, leader = connect(endpoint), connect(endpoint)
    with ThreadPoolExecutor() as pool:
        received = pool.submit(agent.wait_for_command, 1)
        wait_until(lambda: IGNORED in caplog.text, "the warning")
        assert leader.get_command(1) is None
        assert leader.put_command(1, b"start")
        assert received.result() == b"start"
    assert caplog.text.count(IGNORED) == 2  # once by each


def test_the_first_signed_command_keeps_its_number(endpoint):
    first, second = connect(endpoint), connect(endpoint)
    assert (first.put_command(1, b"a"), second.put_command(1, b"b")) == (True, False)
    assert second.get_command(1) == b"a"


def test_a_command_is_not_valid_under_another_number(endpoint):
    store, raw = connect(endpoint), TCPStoreBackend(endpoint, "job")
    store.put_command(1, b"kill")
    raw.put_command(2, raw.get_command(1))
    assert store.get_command(2) is None


def test_neither_an_old_status_nor_an_unsigned_one_replaces_the_newest(endpoint):
    agent, leader, raw = connect(endpoint), connect(endpoint), TCPStoreBackend(endpoint, "job")
    agent.put_status(1, b"old", is_urgent=True)
    old = raw.get_status(1)
    agent.put_status(1, b"new", is_urgent=True)
    assert leader.statuses() == [b"new"]
    for agent_id, entry in itertools.product((1, 2), (old, b"", b"{}", old[:-1] + b"x")):
        raw.put_status(agent_id, entry, is_urgent=True)
        assert (leader.statuses(), leader.get_status(2)) == ([b"new"], None)


def test_a_listed_agent_that_has_no_status_is_not_waited_for(endpoint):
    store = connect(endpoint)
    store.put_status(1, b"status", is_urgent=True)
    TCPStoreBackend(endpoint, "job")._store.append("agents", b"agent/2 \xff ")
    assert store.statuses() == [b"status"]


def test_a_key_that_could_be_guessed_is_refused(monkeypatch):
    monkeypatch.setenv("RESURGE_JOB_KEY", "1234")
    with pytest.raises(ResurgeError, match="at least 16 characters"):
        given_secret()
