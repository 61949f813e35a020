"""Real checks and remediation against a model of slurmctld, which can fail at any call."""

import random
import threading
import time
from collections import Counter
from queue import SimpleQueue

import pytest
from msgspec.structs import replace
from support import make_job

from slurm_hooks.core.config import Config, NodeConfig, RecoveryConfig
from slurm_hooks.core.findings import Action, Finding, Verdict
from slurm_hooks.node import state as state_module
from slurm_hooks.node.breaker import UNCONFIRMED_PREFIX, breaker_refusal
from slurm_hooks.node.check import check_node, next_refusal, sync_with_slurm
from slurm_hooks.node.drain import withdraw_drain
from slurm_hooks.node.drain_record import read_node
from slurm_hooks.node.jobs import LocalJob
from slurm_hooks.node.remediation import remediator
from slurm_hooks.node.state import Refusal, locked_state
from slurm_hooks.slurm.client import Slurm, Unreachable
from slurm_hooks.slurm.model import Node, with_evacuation

FAULT = Finding(Verdict.FAULTY, "port a", "down", "yes", action=Action.EVACUATE)
HEALTHY = Finding(Verdict.HEALTHY, "port a", "down", "no")
IDLE, DRAINED = frozenset({"idle"}), frozenset({"idle", "drain"})


class ModelCluster:
    """100 nodes, each with one job. `on_call` runs before and after each call to slurmctld."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.calls, self.on_call = folder, Counter(), lambda: None
        self.table = {f"n{n}": Node(f"n{n}", IDLE, partitions={"main"}) for n in range(100)}
        self.jobs, self.remediators = [make_job(state="RUNNING")], {}
        for name in ("boot_id", "kmsg"):
            (folder / name).write_text("")
        for name, answer in {
            "nodes": lambda: dict(self.table),
            "node": lambda name: self.table[name],
            "jobs_on": lambda _: self.jobs,
            "has_reservation": lambda _: False,
            "update_node": self.update,
            "update_job": self.update_job,
        }.items():
            monkeypatch.setattr(Slurm, name, self._as_call(name, answer))
        monkeypatch.setattr(remediator, "write_support_bundle", lambda *_: "no bundle")
        monkeypatch.setattr(remediator, "routine_probes", lambda *_, **__: [])

    def _as_call(self, name, answer):
        def call(_, *arguments, **options):
            self.on_call()
            self.calls[name] += 1
            result = answer(*arguments, **options)
            self.on_call()
            return result

        return call

    def update(self, name, State=None, Reason="", Comment=None):
        node = self.table[name]
        if State:
            states = DRAINED if State == "DRAIN" else IDLE
            states |= node.states & {"invalid_reg"}
            node = replace(node, states=states, reason=Reason, reason_time=int(time.time()))
        self.table[name] = node if Comment is None else replace(node, comment=Comment)

    def update_job(self, job, AdminComment):
        self.jobs = [replace(job, admin_comment=AdminComment)]

    def config(self, name):
        paths = {"boot_id": "boot_id", "kernel_log": "kmsg", "run_dir": name, "state_dir": name}
        node = NodeConfig(name, **{key: str(self.folder / path) for key, path in paths.items()})
        return Config(node=replace(node, boot_grace=0), recovery=RecoveryConfig(calm=0))

    def check(self, name, reading, **options):
        return check_node(self.config(name), [reading], **options)

    def remediate(self, name, reading):
        """Run what the agent runs at a check."""
        config, slurm = self.config(name), Slurm(None)
        with locked_state(config.node) as state:
            sync_with_slurm(config, state, read_node(slurm, config.node))
        agent = self.remediators.setdefault(name, remediator.Remediator(lambda: True))
        agent.advance(config, self.check(name, reading), read_node(slurm, config.node))

    def reboot(self, name):
        (self.folder / name / "state.json").unlink()
        self.remediators.clear()

    def drain_others(self, count):
        for n in range(count):
            self.update(f"n{99 - n}", State="DRAIN", Reason="resurge: XID 79")

    def out(self):
        return {name for name, node in self.table.items() if node.out_of_service}

    def confirmed(self):
        return {name for name, node in self.table.items() if node.drained_by_resurge}

    def evicted(self):
        return {path.parent.name for path in self.folder.glob("*/leave-*")}


@pytest.fixture
def model(tmp_path, monkeypatch):
    return ModelCluster(tmp_path, monkeypatch)


def check_at_once(model, names, chance):
    """Run a check on each node, with their calls to slurmctld in a random order."""
    paused, turns = SimpleQueue(), []

    def await_turn():
        paused.put(turn := threading.Event())
        turn.wait()

    def check(name):
        try:
            model.check(name, FAULT)
        finally:
            paused.put(None)

    model.on_call = await_turn
    for name in names:
        threading.Thread(target=check, args=[name], daemon=True).start()
        turns.append(paused.get())
    while turns := list(filter(None, turns)):
        turns.pop(chance(len(turns))).set()
        turns.append(paused.get())
        assert len(model.confirmed()) <= 8
    model.on_call = lambda: None


@pytest.mark.parametrize("seed", range(8))
def test_of_a_burst_of_faults_exactly_as_many_nodes_stay_drained_as_the_breaker_allows(model, seed):
    names = [f"n{n}" for n in range(24)]
    random.Random(seed).shuffle(names)
    in_step = seed == 0  # all pass the first look, and all drain before any looks again
    check_at_once(model, names, (lambda _: 0) if in_step else random.Random(seed).randrange)
    for _ in range(8):
        for name in model.out() - model.confirmed():  # which wait for later ones to withdraw
            model.check(name, FAULT)
    assert len(model.out()) == 8
    assert model.out() == model.confirmed() == model.evicted()


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize("then", ["the breaker trips", "the fault lasts", "the fault passes"])
@pytest.mark.parametrize("moment", range(4, 10))
def test_a_drain_that_is_cut_short_at_any_call_is_finished_by_the_next_check(
    model, monkeypatch, moment, then, is_killed
):
    moments = iter(range(100))

    def fail():
        if (now := next(moments)) == 3 and then == "the breaker trips":  # after the first look
            model.drain_others(30)
        if now == moment:
            if is_killed:  # so nothing more is stored
                killed.setattr(state_module, "store_state", lambda *_: None)
            raise Unreachable("timed out")

    model.on_call = fail
    with monkeypatch.context() as killed, pytest.raises(Unreachable):
        model.check("n0", FAULT)
    model.on_call, was_confirmed = lambda: None, "n0" in model.confirmed()
    assert model.evicted() == set()

    model.check("n0", HEALTHY if then == "the fault passes" else FAULT)

    lasts = then == "the fault lasts"
    assert ("n0" in model.out()) == ("n0" in model.confirmed()) == (lasts or was_confirmed)
    assert model.evicted() == ({"n0"} if lasts else set())
    assert model.table["n0"].drain_record.faults == int(lasts or was_confirmed)


def test_a_drain_waits_for_a_later_one_to_be_withdrawn_but_not_for_ever(model):
    model.drain_others(7)
    now = int(time.time())
    for name, age in {"n0": 100, "n1": 0}.items():
        changes = {"states": DRAINED, "reason": UNCONFIRMED_PREFIX, "reason_time": now - age}
        model.table[name] = replace(model.table[name], **changes)
    model.check("n0", FAULT)
    assert ("n0" in model.out() - model.confirmed(), model.evicted()) == (True, set())
    model.table["n1"] = replace(model.table["n1"], reason_time=now - 90)
    model.check("n0", FAULT)
    assert "n0" not in model.out()


def test_a_refusal_is_remembered_even_if_the_fault_comes_and_goes(model):
    model.drain_others(30)
    for reading in [FAULT, FAULT, HEALTHY, FAULT] * 5:
        result = model.check("n0", reading)
    assert model.calls == {"has_reservation": 1, "nodes": 1}
    assert (result.fault, result.state.status.name) == (None, "BREAKER_TRIPPED")

    model.table = {name: replace(node, states=IDLE) for name, node in model.table.items()}
    with locked_state(model.config("n0").node) as state:
        state.refusal = replace(state.refusal, until=time.monotonic())
    assert model.check("n0", FAULT).fault == FAULT


def test_refusals_stand_longer_and_longer_with_jitter_until_there_is_a_lull():
    refusal, backoffs = Refusal(), []
    for _ in range(7):
        now, refusal = refusal.until, next_refusal(refusal, "", Config(), refusal.until)
        assert refusal.backoff / 2 <= refusal.until - now < refusal.backoff
        backoffs.append(refusal.backoff)
    assert backoffs == [30, 60, 120, 240, 480, 600, 600]
    assert next_refusal(refusal, "", Config(), refusal.until + 600).backoff == 30


def test_a_drained_node_lists_jobs_only_once_its_own_have_ended(model):
    model.check("n0", HEALTHY, new_job=LocalJob(7, 0, None))
    config = model.config("n0")
    model.config = lambda _: replace(config, scripts=replace(config.scripts, deep=("true",)))
    model.check("n0", replace(FAULT, action=Action.DRAIN))
    model.calls.clear()
    for reading in [FAULT] + [HEALTHY] * 5:
        model.remediate("n0", reading)
    assert (model.calls["jobs_on"], model.out()) == (1, {"n0"})  # to evict them for FAULT

    with locked_state(config.node) as state:
        state.jobs.clear()
    model.remediate("n0", HEALTHY)
    assert (model.calls["jobs_on"], model.out()) == (2, {"n0"})  # Slurm still shows one
    model.jobs, model.remediators = [], {}
    model.remediate("n0", HEALTHY)
    assert model.out() == set()


@pytest.mark.parametrize("comment", ["ticket 55", '{"podName": "n0"}'])
def test_faults_in_a_row_are_counted_though_the_comment_is_overwritten(model, comment):
    for _ in range(3):
        assert model.out() == set()
        for reading in (FAULT, HEALTHY):
            model.update("n0", Comment=comment)
            model.remediate("n0", reading)
    node = model.table["n0"]
    assert "stays out after 3 faults" in node.reason
    assert node.comment == comment if "{" in comment else node.drain_record.faults == 3

    model.update("n0", State="RESUME")
    model.check("n0", HEALTHY)
    assert read_node(Slurm(None), model.config("n0").node).drain_record.faults == 0
    assert model.table["n0"].comment == comment


@pytest.mark.parametrize(
    "admins_reason", ["", "new fans", with_evacuation(f"resurge: {FAULT.reason}", "new fans")]
)
def test_an_invalid_registration_does_not_change_whose_drain_it_is(model, admins_reason):
    model.remediate("n0", FAULT)
    if admin_took_over := bool(admins_reason):
        model.update("n0", State="DRAIN", Reason=admins_reason)
        model.remediate("n0", FAULT)
    model.reboot("n0")
    invalid = {"states": DRAINED | {"invalid_reg"}, "reason": "gres/gpu count reported lower"}
    model.table["n0"] = replace(model.table["n0"], **invalid)
    limits = replace(Config().breaker, max_drains=1)
    refusal = breaker_refusal(model.table["n1"], model.table.values(), limits, time.time())
    assert bool(refusal) is not admin_took_over

    for _ in range(3):
        model.remediate("n0", HEALTHY)
    assert model.out() == {"n0"}
    model.table["n0"] = replace(model.table["n0"], states=DRAINED)  # slurmd is restarted
    model.remediate("n0", HEALTHY)
    assert model.out() == ({"n0"} if admin_took_over else set())


def evacuate(model, name):
    model.update(name, State="DRAIN", Reason=with_evacuation(model.table[name].reason, "new BIOS"))


def test_remediation_keeps_an_evacuation_whenever_it_comes(model):
    """The admin evacuates before or after each call that the agent makes to slurmctld."""
    model.jobs, calls = [], []
    model.check("n0", FAULT)
    model.on_call = lambda: calls.append(None)
    model.remediate("n0", HEALTHY)
    assert model.out() == set()
    # Slurm has no conditional update, so the last read of the node and the resume are not atomic.
    for moment in range(len(calls) - 5):
        name, left = f"n{moment + 1}", iter(range(moment, -99, -1))
        model.on_call = lambda: None
        model.check(name, FAULT)
        model.on_call = lambda name=name, left=left: next(left) or evacuate(model, name)
        model.remediate(name, HEALTHY)
        model.remediate(name, HEALTHY)
        node = model.table[name]
        assert (node.fault, node.evacuation) == (FAULT.reason, "new BIOS")
        model.update(name, State="RESUME")


def test_a_worse_fault_and_a_withdrawn_drain_keep_an_evacuation(model):
    model.check("n0", FAULT)
    evacuate(model, "n0")
    model.check("n0", replace(FAULT, subject="GPU 0", action=Action.REBOOT))
    assert model.table["n0"].reason == "resurge: GPU 0 down: yes; resurge evacuate: new BIOS"
    model.update("n1", State="DRAIN", Reason=f"{UNCONFIRMED_PREFIX}XID 79")
    evacuate(model, "n1")
    withdraw_drain(Slurm(None), model.table["n1"])
    assert model.table["n1"].reason == "resurge evacuate: new BIOS"


def test_evacuated_nodes_leave_the_breaker_free(model):
    for n in range(1, 100):
        evacuate(model, f"n{n}")
    model.check("n0", FAULT)
    assert model.confirmed() == {"n0"}
