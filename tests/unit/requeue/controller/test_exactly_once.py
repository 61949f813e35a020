"""The real policy, resume, cancel and drain against a model of Slurm that fails at random points.

An interrupted job is resubmitted exactly once, and a cancelled one never. A job's bug drains no
node. Resurge lifts only its own holds, and cannot drain the cluster.
"""

import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from msgspec.structs import replace
from support import make_job

from ckpt.runs.record import RunRecord
from requeue.controller.policy import ClusterSnapshot
from requeue.controller.reconcile import reconcile
from requeue.resubmit.lookup import cancel_run
from requeue.resubmit.resume import ResumeRequest, on_interrupted, resume
from requeue.resubmit.submission import capture_submission
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import BreakerConfig, Config, NodeConfig
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Kind
from slurm_hooks.core.findings import Finding, Verdict
from slurm_hooks.core.payloads import CheckpointInfo
from slurm_hooks.node.drain import drain
from slurm_hooks.slurm.client import Slurm, SlurmError, Unreachable
from slurm_hooks.slurm.model import Node

NODES = [f"n{number}" for number in range(8)]
RUN, DEPENDANT = "run", "dependant"


class Killed(BaseException):
    pass


class ModelSlurm:
    set_drain_record = Slurm.set_drain_record  # which only calls update_node

    def __init__(self, directory):
        self.table, self.directory, self.in_flight = {}, directory, []
        self.machines = {n: Node(n, frozenset({"idle"}), partitions={"main"}) for n in NODES}
        self.fault, self.calls_until_fault, self.refuses_sbatch = None, -1, False

    def change(self, job_id, **fields):
        self.table[job_id] = replace(self.table[job_id], **fields)

    def add(self, **fields):
        number = len(self.table) + 1
        usual = {
            "state": "PENDING",
            "partition": "main",
            "work_dir": str(self.directory),
            "name": RUN,
        }
        self.table[number] = make_job(id=number, handle=str(number), **usual | fields)
        return number

    def _call(self, effect, can_land_late=False):
        self.calls_until_fault -= 1
        fault = self.fault if self.calls_until_fault == -1 else None
        if fault == "late" and can_land_late:
            self.in_flight.append(effect)
        elif fault not in ("killed before", "late"):
            result = effect()
        if fault:
            raise Killed if "killed" in fault else Unreachable("timed out")
        return result

    def jobs(self, owner=None):
        return self._call(lambda: list(self.table.values()))

    def job(self, job_id):
        return self._call(lambda: self.table.get(job_id))

    def environment(self, base):
        return base

    def submit(self, arguments, **_):
        if self.refuses_sbatch:
            raise SlurmError("QOSMaxSubmitJobPerUserLimit")
        reason = "JobHeldUser" if "--hold" in arguments else "None"
        return self._call(lambda: self.add(command=arguments[-1], reason=reason), True)

    def requeue(self, job):
        return self._call(lambda: self.restart(job.id))

    def restart(self, job_id):
        self.change(job_id, state="PENDING", restarts=self.table[job_id].restarts + 1, nodes="")

    def _while_pending(self, job, **fields):
        if self.table[job.id].state != "PENDING":
            raise SlurmError("Job is no longer pending execution")
        self._call(lambda: self.change(job.id, **fields))

    def hold(self, job):
        self._while_pending(job, reason="JobHeldUser")

    def release(self, job):
        self._while_pending(job, reason="None")

    def cancel(self, job):
        self._call(lambda: self.table[job.id].ended or self.change(job.id, state="CANCELLED"))

    def update_job(self, job, Requeue=None, Dependency=None, **_):
        if Requeue:
            self._call(lambda: self.change(job.id, requeueable=Requeue == "1"))
        if Dependency:
            self._while_pending(job, dependency=Dependency)

    def nodes(self):
        return dict(self.machines)

    def update_node(self, name, State, Comment="", Reason=""):
        states = frozenset({"idle", "drain"} if State == "DRAIN" else {"idle"})
        changes = {"states": states, "reason": Reason, "comment": Comment}
        self.machines[name] = replace(self.machines[name], **changes)


faults = st.tuples(
    st.sampled_from([None, "killed before", "killed after", "timed out", "late"]), st.integers(0, 5)
)


class Cluster(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory = Path(tempfile.mkdtemp())
        self.slurm, self.stale, self.record = ModelSlurm(self.directory), [], None
        node = NodeConfig(state_dir=str(self.directory / "{node}"))
        self.config = Config(node=node, breaker=BreakerConfig(max_share=0.25))
        self.starts = self.interruptions = 0
        self.needs_a_start = True
        self.is_cancelled, self.faulty, self.by_admin = False, set(), set()

    @initialize(recorded=st.booleans(), dependant_is_held=st.booleans())
    def submit(self, recorded, dependant_is_held):
        job = self.slurm.table[self.slurm.add()]
        self.record = RunRecord.open(job)
        self.record.append(Kind.SUBMITTED, job.attempt, "submitted")
        if recorded:
            capture_submission([], "job.sh", "#!/bin/sh\n", [], {}).store(self.record)
        self.dependant_is_held = dependant_is_held
        reason = "JobHeldUser" if dependant_is_held else "Dependency"
        self.slurm.add(name=DEPENDANT, dependency="afterok:1(unfulfilled)", reason=reason)
        self.schedule()

    def of_run(self, state):
        return [job for job in self.slurm.table.values() if (job.name, job.state) == (RUN, state)]

    @rule()
    def schedule(self):
        for job in self.of_run("PENDING"):
            # A successor waits for its predecessor, by afterany.
            if not job.held_by_user and not self.of_run("RUNNING"):
                assert not self.is_cancelled
                node = next(n.name for n in self.slurm.machines.values() if not n.out_of_service)
                self.slurm.change(job.id, state="RUNNING", nodes=node)
                self.starts, self.needs_a_start = self.starts + 1, False
                self.record.append(Kind.STARTED, job.attempt, "started")
                self.record.append(
                    Kind.SAVED, job.attempt, "saved", None, [CheckpointInfo(self.starts)]
                )

    @precondition(lambda self: self.of_run("RUNNING"))
    @rule(
        how=st.sampled_from(["exit", "echo", "signal", "slurm"]),
        alone=st.booleans(),
        fault=faults,
    )
    def interrupt(self, how, alone, fault):
        (job,) = self.of_run("RUNNING")
        self.interruptions, self.needs_a_start = self.interruptions + 1, True
        if how != "signal":
            self.record.append(Kind.INTERRUPTED, job.attempt, "told to exit", Cause.SIGNAL)
            self.call_with_fault(
                fault, on_interrupted, self.slurm, self.record, job.attempt, Cause.SIGNAL, alone
            )
        job = self.slurm.table[job.id]
        if job.state == "RUNNING" and how == "slurm" and job.requeueable:
            self.slurm.restart(job.id)
        elif job.state == "RUNNING":
            self.end(job, "COMPLETED" if how == "echo" else "FAILED", 137 * (how == "signal"))

    @precondition(lambda self: self.of_run("RUNNING"))
    @rule()
    def hit_a_bug(self):
        (job,) = self.of_run("RUNNING")
        self.record.append(Kind.FAILED, job.attempt, "KeyError", Cause.USER_ERROR)
        self.end(job, "FAILED", 1)

    def end(self, job, state, exit_code):
        self.slurm.change(job.id, state=state, exit_code=exit_code, end_time=int(time.time()))

    @rule(name=st.sampled_from(NODES))
    def break_a_node(self, name):
        self.faulty.add(name)
        config = replace(self.config, node=replace(self.config.node, name=name))
        drain(self.slurm, config, Finding(Verdict.FAULTY, "GPU 0", "XID 79", "lost"))

    @rule(name=st.sampled_from(NODES[:3]))
    def drain_as_an_admin(self, name):
        self.by_admin.add(name)
        self.slurm.update_node(name, State="DRAIN", Reason="new fans")

    @precondition(lambda self: self.starts > 1)
    @rule(by_scancel=st.booleans())
    def cancel(self, by_scancel):
        live = self.of_run("RUNNING") + [j for j in self.of_run("PENDING") if not j.held_by_user]
        for job in live if by_scancel else []:
            self.slurm.cancel(job)
        if not by_scancel:
            cancel_run(self.slurm, self.record)
        self.is_cancelled |= bool(live) or not by_scancel

    @rule(refuses=st.booleans())
    def change_the_limit_on_submissions(self, refuses):
        self.slurm.refuses_sbatch = refuses

    @precondition(lambda self: self.slurm.in_flight)
    @rule()
    def land_a_late_sbatch(self):
        self.slurm.in_flight.pop()()

    @rule(fault=faults, as_a_paused_leader=st.booleans())
    def make_a_pass(self, fault, as_a_paused_leader):
        cluster = ClusterSnapshot(self.slurm.machines.values(), late_fault_window=3600)
        items = list(cluster.work_items(self.slurm.table.values(), {}))
        self.stale += items
        for item in self.stale[:] if as_a_paused_leader else items:
            self.call_with_fault(
                fault, reconcile, self.slurm, self.config.controller, self.config.retry, item
            )
        del self.stale[:-5]

    def call_with_fault(self, fault, function, *arguments):
        self.slurm.fault, self.slurm.calls_until_fault = fault
        with suppress(Killed, ResurgeError):
            function(*arguments)
        self.slurm.fault = None

    @invariant()
    def no_job_is_duplicated(self):
        assert len([job for job in self.of_run("PENDING") if not job.held_by_user]) <= 1
        bugs = self.record.history().all(Kind.FAILED)
        blamed_on_nodes = len(bugs) if self.faulty else 0
        assert self.starts <= 1 + self.interruptions + blamed_on_nodes

    @invariant()
    def only_faulty_nodes_are_drained_and_not_too_many(self):
        drained = {node.name for node in self.slurm.machines.values() if node.drained_by_resurge}
        assert drained <= self.faulty
        assert len(drained) <= 2

    @invariant()
    def the_drains_and_holds_of_others_stay(self):
        assert all(self.slurm.machines[name].reason == "new fans" for name in self.by_admin)
        assert self.slurm.table[2].held_by_user or not self.dependant_is_held

    def teardown(self):
        if self.record:
            self.slurm.refuses_sbatch = False
            for _ in range(2):
                self.make_a_pass((None, 0), as_a_paused_leader=False)
                self.schedule()
            assert self.is_cancelled or not self.needs_a_start
            if running := self.of_run("RUNNING"):
                dependant = self.slurm.table[2]
                assert dependant.dependency.partition("(")[0] == f"afterok:{running[0].id}"
                assert dependant.held_by_user is self.dependant_is_held
                assert not self.of_run("PENDING")
        shutil.rmtree(self.directory)


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr("requeue.resubmit.resume.await_requeue", lambda *arguments: None)
    monkeypatch.setattr("requeue.resubmit.resume._RETRY_SECONDS", (0, 0))


@pytest.mark.parametrize(("required", "asked"), [("", ["n[1-2]"]), ("n1", ["n2"]), ("n[1-2]", [])])
def test_nodes_that_cannot_be_excluded_keep_no_successor_held(tmp_path, required, asked):
    slurm, calls = ModelSlurm(tmp_path), []

    def refuse(job, ExcNodeList):
        calls.append(ExcNodeList)
        raise SlurmError("Invalid node name specified")

    slurm.update_job, slurm.with_placement = refuse, lambda job: replace(job, required=required)
    job = slurm.table[slurm.add(state="NODE_FAIL")]
    capture_submission([], "job.sh", "#!/bin/sh\n", [], {}).store(record := RunRecord.open(job))
    resume(slurm, record, ResumeRequest(job.attempt, Cause.NODE_FAILURE, avoid="n[1-2]"))
    assert (calls, slurm.table[2].held_by_user) == (asked, False)
    assert len(record.history().all(Kind.TROUBLE)) == len(asked)


def test_the_invariants_hold_under_any_order_of_faults():
    run_state_machine_as_test(Cluster, settings=settings(max_examples=150, stateful_step_count=30))
