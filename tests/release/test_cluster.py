"""What a release stored for a run, on a node and on the controller can still be read in full."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import msgspec
import pytest
from release.host import Host
from release.stored import assert_holds, describe, for_each_release

from requeue.controller.work_queue import ControllerCursor
from requeue.ledger.ledger import Ledger
from slurm_hooks.core.config import load_config
from slurm_hooks.core.events import LedgerEntry
from slurm_hooks.node.state import journal_files, read_state
from slurm_hooks.slurm.model import parse_drain_record
from slurm_hooks.slurm.node_extra import parse_fingerprint
from slurm_hooks.stream import outbox

pytestmark = for_each_release


@pytest.fixture
def host(release, tmp_path):
    return Host(release, tmp_path / "host")


def read_json(path):
    return json.loads(path.read_text())


def events_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_same(found, stored):
    assert_holds(describe(json.loads(msgspec.json.encode(found))), describe(stored))


def test_a_record_holds_the_whole_run(host):
    (host.folder / "ledger.db").unlink()
    (path,) = host.record.glob("events.*.jsonl")
    for name in ("1", "2", host.record.name):
        assert_same(host.json("why", name)["events"], events_in(path))
    (run,) = host.json("status")["runs"]
    assert (run["run"], run["jobs"], run["state"]) == (host.record.name, [1, 2], "running")


def test_a_run_is_submitted_again_as_it_was_stored(host):
    stored = read_json(host.record / "submission.json")
    host.set_jobs(State="NODE_FAIL")

    host.json("resume", "1")

    call = read_json(host.folder / "sbatch.json")
    *options, script, argument = call["arguments"]
    assert set(stored["options"]) <= set(options)
    assert (Path(script).read_text(), [argument]) == (stored["script"], stored["arguments"])
    assert (call["cwd"], call["umask"]) == (stored["cwd"], stored["umask"])
    # The path to slurm.conf is that of whoever resubmits, since it differs from host to host.
    assert call["environment"].get("SLURM_CONF") != stored["environment"].pop("SLURM_CONF")
    assert_holds(call["environment"], stored["environment"])
    assert host.json("status")["runs"][0]["jobs"] == [1, 2, 3]


def test_the_ledger_keeps_its_events_and_its_cursor(host):
    with closing(sqlite3.connect(host.folder / "ledger.db")) as database:
        rows = database.execute("SELECT event, owner FROM events ORDER BY time").fetchall()
        notes = dict(database.execute("SELECT name, text FROM notes"))

    ledger = Ledger(host.folder / "ledger.db", write=True)

    assert_same(list(ledger.since(0)), [[json.loads(event), owner] for event, owner in rows])
    assert_same(
        ControllerCursor.from_text(ledger.metadata("bookmark")), json.loads(notes["bookmark"])
    )
    assert ledger.drained_nodes() == {"n1"}
    # Each is stored only once.
    assert ledger.add([LedgerEntry(*entry) for entry in ledger.since(0)]) == []
    (run,) = host.json("report", "--since=7000d")["runs"]
    assert (run["jobs"], run["interruptions"][-1]["cause"]) == ([1, 2], "gpu_fault")


def test_a_node_keeps_its_journal_and_its_baseline(host, monkeypatch):
    (host.folder / "ledger.db").unlink()
    host.configure({"node.name": "n1"})
    state, node = host.folder / "state/n1", load_config(host.config).node

    assert_same(host.json("why", "n1")["events"], events_in(state / "events.jsonl"))
    assert_same(read_state(node).baseline.best, read_json(state / "baseline.json")["best"])

    monkeypatch.setattr(outbox, "publish", publish := Mock())
    outbox.Outbox(Mock(), journal_files(node, "n1")).flush()
    assert publish.call_args.args[1] == []  # last-sent.json says that Redis has them all


def test_a_node_keeps_its_drain_record_and_its_fingerprint_in_slurm(host):
    row = read_json(host.folder / "slurm.json")["sinfo"][0]
    stored = dict(word.split("=") for word in row["Comment"].strip("[]").split()[1:])

    record = json.loads(msgspec.json.encode(parse_drain_record(row["Comment"])))

    assert_holds({key: str(value) for key, value in record.items()}, stored)
    assert list(parse_fingerprint(row["Extra"])) == json.loads(row["Extra"])["resurge"].split()[1:]
    (drained,) = host.json("status")["drained"]
    assert drained["node"] == "n1"
    assert "XID 79" in drained["reason"]


@pytest.mark.parametrize("name", ["image/etc/resurge/resurge.yaml", "site.yaml"])
def test_a_config_means_what_it_meant(release, name, tmp_path):
    (copy := tmp_path / Path(name).name).write_text((release / "install" / name).read_text())
    assert_same(load_config(copy), read_json(release / f"install/{copy.stem}-values.json"))


@pytest.mark.parametrize("name", ["prolog", "epilog", "health-check"])
def test_an_installed_hook_checks_the_node(host, name):
    done = host.run_hook(f"resurge-{name}")

    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert list((host.folder / "run").glob("state*"))  # a hook that cannot run also exits with 0


def test_an_installed_hook_runs_its_self_test(host):
    done = host.run_hook("resurge-prolog", "--trial")

    assert done.returncode == 0, done.stderr
    assert isinstance(json.loads(done.stdout), list)


def test_an_installation_is_upgraded_and_keeps_its_config(host):
    config = host.image / "etc/resurge/resurge.yaml"
    before = config.read_text()

    assert host.install("--yes")["done"]

    assert config.read_text() == before
    assert host.install()["changes"] == []


def test_an_installation_is_removed_completely(host):
    assert host.install("--undo", "--yes")["done"]

    left = {str(path.relative_to(host.image)) for path in host.image.rglob("*")}
    assert left == {"etc", "etc/slurm", "etc/slurm/slurm.conf"}
