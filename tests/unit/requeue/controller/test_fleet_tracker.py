"""The controller's work on nodes holds up no resubmission. Slurm's answers are stand-ins."""

import os
import time

import pytest
from prometheus_client import generate_latest
from support import CHECKOUT, make_job

from requeue.controller import loop
from requeue.fleet import idle_tester
from requeue.fleet.lemons import LemonScores, NodeScore
from requeue.fleet.node_tests import read_results
from requeue.ledger.ledger import Ledger
from slurm_hooks.core.config import Config, ControllerConfig, NodeTestConfig
from slurm_hooks.slurm.client import Slurm, Unreachable
from slurm_hooks.slurm.model import Node, SlurmSettings

NODES = {
    name: Node(name, frozenset({"idle"}), partitions=frozenset({"main"}), gpus=8)
    for name in ("n1", "n2", "n3", "n4")
}


@pytest.fixture
def batches(monkeypatch):
    """Collect the arguments of each batch that is started, and run none."""
    started = []

    class Thread:
        def __init__(self, args, **_):
            self.start = lambda: started.append(args)

    monkeypatch.setattr(loop.threading, "Thread", Thread)
    return started


@pytest.fixture
def controller(monkeypatch, tmp_path, batches):
    """Return a controller with a failed job, idle nodes, and two lemons of which one is gone."""
    settings = SlurmSettings(f"SlurmdUser = me({os.geteuid()})")
    monkeypatch.setattr(Slurm, "settings", lambda _: settings)
    monkeypatch.setattr(Slurm, "jobs", lambda _, owner: [make_job(end_time=int(time.time()))])
    monkeypatch.setattr(Slurm, "nodes", lambda _: NODES)
    monkeypatch.setattr(idle_tester, "partitions_by_tier", lambda _: ["main"])
    monkeypatch.setattr(idle_tester, "submit_node_test", lambda *_: 8)
    lemons = {name: NodeScore({1: 9}, is_lemon=True) for name in ("removed", "n1")}
    LemonScores(nodes=lemons).store(Ledger(path := tmp_path / "ledger.db", write=True))
    tests = NodeTestConfig(when_idle=True, idle_for=0, max_share=0.99)
    section = ControllerConfig(ledger=str(path))
    return loop.Controller(Config(mode="enforce", controller=section, node_tests=tests))


def metrics_of(controller):
    return b"".join(map(generate_latest, controller.collectors)).decode()


def test_jobs_avoid_only_lemons_that_slurm_still_has(controller, batches):
    controller.run_once()
    assert [lemons for _, lemons in batches] == [["n1"]]


@pytest.mark.parametrize("times_out", [True, False])
def test_a_slow_sbatch_of_a_test_comes_after_the_batches_and_not_in_each_pass(
    controller, batches, monkeypatch, times_out
):
    calls = []

    def sbatch(*_):
        calls.append(len(batches))
        if times_out:
            raise Unreachable("timed out")
        return 8

    monkeypatch.setattr(idle_tester, "submit_node_test", sbatch)
    monkeypatch.setattr(time, "monotonic", lambda: 1000 + 20 * len(calls))
    for _ in range(3):
        controller.run_once()
    assert calls == [1]


def test_an_error_in_the_node_tests_is_reported_and_stops_nothing_else(
    controller, batches, monkeypatch
):
    monkeypatch.setattr(idle_tester, "partitions_by_tier", lambda _: int("unforeseen"))
    controller.run_once()
    assert len(batches) == 1
    assert 'resurge_trouble{part="fleet"} 1.0' in metrics_of(controller)
    assert 'resurge_lemon_score{node="n1"}' in metrics_of(controller)


@pytest.mark.parametrize("comment", ["", "5 minutes", '{"project": 3}', '{"version": 2}'])
def test_a_sites_own_admin_comment_is_no_result(comment):
    assert read_results(make_job(admin_comment=comment)) == []


@pytest.mark.parametrize("name", ["resurge_lemon_score", "resurge_oldest_node_test_age_seconds"])
def test_the_dashboard_gets_the_metrics_that_need_a_lemon_or_idle_tests(controller, name):
    controller.run_once()
    exported = {line.split()[0].partition("{")[0] for line in metrics_of(controller).splitlines()}
    assert name in exported
    assert name in (CHECKOUT / "conf/grafana-dashboard.json").read_text()
