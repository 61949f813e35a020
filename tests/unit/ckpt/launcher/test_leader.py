"""The leader's state machine, against an in-memory store, simulated agents and a fake clock."""

from itertools import pairwise
from signal import SIGINT, SIGKILL, SIGUSR1
from types import SimpleNamespace

import msgspec
import pytest
from msgspec.structs import replace

from ckpt.ipc import WorkerActivity
from ckpt.launcher import protocol
from ckpt.launcher.attribution import signal_request
from ckpt.launcher.coordination.membership import LeadershipLost, Membership
from ckpt.launcher.coordination.rendezvous import RendezvousInfo
from ckpt.launcher.coordination.store import Address
from ckpt.launcher.leader import TRANSITIONS, Leader, LeaderState
from ckpt.launcher.options import Endpoint, LaunchOptions, NodeRange
from ckpt.launcher.protocol import AgentStatus, CommandReply, WorkerFailure, WorkerState
from ckpt.launcher.reporter import JobReporter
from ckpt.launcher.snapshots.job import JobSnapshots
from ckpt.launcher.topology import Topology
from ckpt.runs.job_context import EVENTS_PREFIX, job_variable
from ckpt.runs.job_key import JobKey
from ckpt.storage.snapshot import SnapshotId
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config
from slurm_hooks.core.events import Kind
from slurm_hooks.core.payloads import RetryInfo

PEER_TIMEOUT = 15
IN_A_COLLECTIVE = "all_reduce (torch/distributed/distributed_c10d.py:9)"


class MemoryStore:
    """A `CoordinationStore`, as far as the leader uses one."""

    def __init__(self):
        self.by_agent, self.commands, self._revision = {}, {}, 0

    def put_status(self, agent_id, status, *, is_urgent):
        self.by_agent[agent_id] = status
        self._revision += is_urgent

    def revision(self):
        return self._revision

    def statuses(self):
        return list(self.by_agent.values())

    def put_command(self, number, command):
        return self.commands.setdefault(number, command) == command

    def get_command(self, number):
        return self.commands.get(number)

    def clear(self):
        pass


class FakeAgent:
    """An agent with one worker, which takes a step each second and saves every fifth."""

    def __init__(self, number):
        name = f"n{number}"
        self.status = AgentStatus(
            id=number,
            node=name,
            node_id=name,
            requested_rank=number,
            master_endpoint=Endpoint(name, 1),
        )
        self.is_up = True
        self.work_per_step = 0.1
        self.worker = None
        self.stack = None  # set while the worker hangs
        self.saves_on_request = True
        self._is_running, self._stepped_at = False, 0

    def set(self, **fields):
        self.status = replace(self.status, **fields)

    def end_worker(self, exit_code, error=""):
        failure = WorkerFailure(0, error) if exit_code not in (0, 75) else None
        self.worker = self.worker and replace(self.worker, exit_code=exit_code, failure=failure)

    def tick(self, store, now):
        if not self.is_up or self.status.has_exited:
            return
        while text := store.get_command(self.status.last_applied + 1):
            reply = self._apply(protocol.decode_command(text), now) or CommandReply()
            self.set(last_applied=self.status.last_applied + 1, reply=reply)
        if self._is_running and self.worker.exit_code is None:
            self._train(now)
        self.set(heartbeat=self.status.heartbeat + 1, workers=[self.worker] if self.worker else [])
        store.put_status(self.status.id, msgspec.json.encode(self.status), is_urgent=True)

    def _train(self, now):
        if not self.stack and now >= self._stepped_at + 1:
            self._stepped_at, step = now, self.worker.step + 1
            self.worker = replace(
                self.worker,
                step=step,
                steps=step,
                seconds=step,
                own_seconds=self.worker.own_seconds + self.work_per_step,
                saved_step=step if step % 5 == 0 else self.worker.saved_step,
            )
        self.worker = replace(self.worker, idle_seconds=now - self._stepped_at)

    def _apply(self, command, now):
        match command:
            case protocol.StartWorkers():
                ranks = [a.first_rank for a in command.assignments if a.agent_id == self.status.id]
                self._is_running, self._stepped_at, self.stack = bool(ranks), now, None
                self.worker = (
                    WorkerState(*ranks, activity=WorkerActivity.TRAINING) if ranks else None
                )
            case protocol.SaveAndExit() if self._is_running and self.saves_on_request:
                self.worker = replace(self.worker, activity=WorkerActivity.EXITING, exit_code=75)
            case protocol.DumpStacks() if self._is_running:
                return CommandReply(stacks={self.stack: [self.worker.rank]})
            case protocol.KillWorkers():
                self._is_running = False
            case protocol.Exit():
                self.set(has_exited=True)
        return None


class LeaderKilled(Exception):
    pass


class Job:
    """Runs a real leader. Time passes, and the agents act, whenever it waits."""

    def __init__(self, nodes=2, spares=0, at_least=None, **options):
        self.options = LaunchOptions(command=["train.py"], **options)
        size = NodeRange(at_least or nodes, nodes)
        self.topology = Topology(requested_rank=0, nodes=nodes + spares, size=size)
        self.agents = {number: FakeAgent(number) for number in range(1, nodes + spares + 1)}
        self.store, self.now = MemoryStore(), 0.0
        self.states, self.start_times, self._plan = [], [], []
        self.leader = None

    def at(self, time, action, *arguments, **options):
        self._plan.append((time, lambda: action(*arguments, **options)))
        self._plan.sort(key=lambda entry: entry[0])

    def finish(self):
        for agent in self.agents.values():
            agent.end_worker(0)

    def lose(self, number):
        self.agents[number].is_up = False

    def kill_leader(self):
        self.lose(self._leader_id)
        raise LeaderKilled

    def hang(self, number):
        for other, agent in self.agents.items():
            agent.stack = "read (data.py:3)" if other == number else IN_A_COLLECTIVE

    def claim_leadership(self, number):
        claim = msgspec.json.encode(protocol.ClaimLeadership(leader=number))
        self.store.put_command(len(self.store.commands) + 1, claim)

    def lead(self, number=1):
        """Return the exit code that the leader gives all launchers."""
        self._leader_id, self.leader, elected_at = number, None, self.now
        self.claim_leadership(number)
        self.wait(0)
        self.reporter = JobReporter(Config(), None)
        members = Membership(
            store=self.store,
            leader_id=number,
            last_command=len(self.store.commands),
            peer_timeout=PEER_TIMEOUT,
            command_timeout=600,
            wakeup=self,
            on_loss=self.reporter.recorder.emit_loss,
            clock=lambda: self.now - elected_at,
            await_exit=lambda _: False,
        )
        key, address = JobKey("a key for this test", ""), Address("127.0.0.1", is_exclusive=True)
        info = RendezvousInfo(backend=None, key=key, address=address, server=number == 1)
        self.leader = Leader(self.options, self.topology, info, members, self.reporter)
        self.leader.run()
        return self.commands(protocol.Exit)[-1].code

    def wait(self, seconds):
        """Stand in for the event on which the leader sleeps."""
        self.now += seconds
        assert self.now < 5000, f"the leader is stuck in {self.leader.state}"
        if self.leader and self.states[-1:] != [self.leader.state.name]:
            self.states.append(self.leader.state.name)
        if len(self.start_times) < len(self.commands(protocol.StartWorkers)):
            self.start_times.append(self.now)
        while self._plan and self._plan[0][0] <= self.now:
            self._plan.pop(0)[1]()
        for agent in self.agents.values():
            agent.tick(self.store, self.now)
        return False

    def commands(self, kind=protocol.Command):
        commands = map(protocol.decode_command, self.store.commands.values())
        return [command for command in commands if isinstance(command, kind)]

    def events(self, *kinds):
        return self.reporter.recorder.history().all(*kinds)

    def nodes_by_generation(self):
        starts = self.commands(protocol.StartWorkers)
        return [[assignment.agent_id for assignment in start.assignments] for start in starts]


def test_every_state_can_be_reached_and_only_exiting_is_final():
    assert set().union(*TRANSITIONS.values()) == set(LeaderState) - {LeaderState.ELECTED}
    assert set(TRANSITIONS) == set(LeaderState) - {LeaderState.EXITING}


def test_a_job_starts_runs_and_finishes():
    job = Job()
    job.at(10, job.finish)
    assert job.lead() == 0
    assert job.states == ["GATHERING", "MONITORING", "STOPPING", "EXITING"]
    assert [type(command).__name__ for command in job.commands()] == [
        "ClaimLeadership", "StartWorkers", "ReleaseWorkers", "KillWorkers", "Exit",
    ]  # fmt: skip
    reasons = [event.reason for event in job.events(Kind.STARTED, Kind.FINISHED)]
    assert reasons == ["started 2 ranks on n1, n2", "all ranks finished"]


def test_a_node_that_never_joins_ends_the_job_at_the_join_timeout():
    job = Job()
    job.lose(2)
    assert job.lead() == 75
    assert job.now == pytest.approx(job.options.rendezvous.join_timeout, abs=2)
    assert [event.cause for event in job.events(Kind.INTERRUPTED)] == [Cause.RENDEZVOUS]
    assert not job.nodes_by_generation()


def test_a_crash_restarts_the_workers_in_place_at_once():
    job = Job()
    job.at(10, job.agents[2].end_worker, -SIGKILL)
    job.at(20, job.finish)
    assert job.lead() == 0
    assert job.states[1:5] == ["MONITORING", "STOPPING", "RESTARTING", "MONITORING"]
    assert job.nodes_by_generation() == [[1, 2], [1, 2]]
    assert job.start_times[1] < 10.5
    (restart,) = job.events(Kind.RESTARTED)
    assert restart.reason == "restarted in place: rank 1 on n2 was killed by SIGKILL"
    assert [c.must_resume for c in job.commands(protocol.ReleaseWorkers)] == [False, True]


def test_a_rank_that_lost_its_peer_waits_for_that_peers_own_error():
    job = Job(max_restarts=0)
    job.at(10, job.agents[1].end_worker, 1, "RuntimeError: Connection closed by peer")
    job.at(11, job.agents[2].end_worker, 3, "KeyError: 1")
    assert job.lead() == 3
    assert job.events(Kind.FAILED)[0].reason == "rank 1 on n2 failed: KeyError: 1"


def test_a_spare_takes_the_ranks_of_a_lost_node():
    job = Job(nodes=3, spares=1)
    job.at(10, job.lose, 2)
    job.at(60, job.finish)
    assert job.lead() == 0
    assert job.nodes_by_generation() == [[1, 2, 3], [1, 4, 3]]
    assert job.start_times[1] == pytest.approx(10 + PEER_TIMEOUT, abs=1)
    assert [event.cause for event in job.events(Kind.RESTARTED)] == [Cause.NODE_FAILURE]


def test_a_lost_node_without_a_spare_interrupts_the_job():
    job = Job()
    job.at(10, job.lose, 2)
    assert job.lead() == 75
    assert job.events(Kind.INTERRUPTED)[0].reason == "lost contact with n2"


def test_a_drained_node_is_replaced_after_a_save():
    job = Job(spares=1)
    job.at(10.5, job.agents[2].set, drained=protocol.StopRequest(Cause.GPU_FAULT, "n2 is drained"))
    job.at(20, job.finish)
    assert job.lead() == 0
    assert job.nodes_by_generation() == [[1, 2], [1, 3]]
    assert "n2 is drained; saved step " in job.events(Kind.RESTARTED)[0].reason


def test_the_job_grows_when_a_node_joins_late():
    job = Job(nodes=2, at_least=1)
    job.lose(2)
    job.at(30, setattr, job.agents[2], "is_up", True)
    job.at(40, job.finish)
    assert job.lead() == 0
    assert job.nodes_by_generation() == [[1], [1, 2]]
    assert [event.cause for event in job.events(Kind.RESTARTED)] == [Cause.RESIZED]


def test_a_straggler_is_replaced_once():
    job = Job(nodes=3, spares=2)
    job.agents[2].work_per_step = job.agents[4].work_per_step = 0.9
    job.at(200, job.finish)
    assert job.lead() == 0
    assert job.nodes_by_generation() == [[1, 2, 3], [1, 4, 3]]
    assert [event.cause for event in job.events(Kind.RESTARTED)] == [Cause.STRAGGLER]


@pytest.mark.parametrize(("spares", "nodes"), [(0, [[1, 2]]), (1, [[1, 2], [1, 3]])])
def test_a_node_that_a_replay_blames_is_checked_and_left_for_a_spare(spares, nodes):
    job = Job(spares=spares)
    agent = job.agents[2]
    job.at(10, lambda: setattr(agent, "worker", replace(agent.worker, is_suspect=True)))
    job.at(30, job.finish)
    assert job.lead() == 0
    assert job.nodes_by_generation() == nodes
    assert [event.cause for event in job.events(Kind.TROUBLE)] == [Cause.SILENT_CORRUPTION]
    assert {command.agent_id for command in job.commands(protocol.RequestHealthCheck)} == {2}


def test_a_hang_names_its_rank_and_the_next_one_without_progress_gets_longer():
    job = Job()
    job.at(4.5, job.hang, 2)  # before the first save
    job.at(69, job.hang, 2)
    job.at(400, job.finish)
    assert job.lead() == 0
    assert [later - earlier for earlier, later in pairwise(job.start_times)] == [
        pytest.approx(4 + 60, abs=2),
        pytest.approx(4 + 4 * 60, abs=2),
    ]
    first, second = job.events(Kind.RESTARTED)
    assert first.cause is second.cause is Cause.HANG
    assert "rank 1 on n2 hangs: read (data.py:3); no progress for 60 s" in first.reason


def test_a_warning_signal_makes_all_ranks_save_and_exit():
    job = Job()
    job.at(10, job.agents[1].set, signalled=signal_request(SIGUSR1))
    assert job.lead() == 75
    assert [command.signal for command in job.commands(protocol.SaveAndExit)] == [SIGUSR1]
    assert job.events(Kind.INTERRUPTED)[0].reason.startswith("received SIGUSR1; saved step ")


def test_a_rank_that_does_not_save_is_killed_at_the_shutdown_timeout():
    job = Job(shutdown_timeout=30)
    job.agents[2].saves_on_request = False
    job.at(10, job.agents[1].set, signalled=signal_request(SIGUSR1))
    assert job.lead() == 75
    assert job.now == pytest.approx(10 + 30, abs=1)


def test_ctrl_c_kills_the_workers_without_a_save():
    job = Job()
    job.at(10, job.agents[1].set, signalled=signal_request(SIGINT))
    assert job.lead() == 130
    assert not job.commands(protocol.SaveAndExit)


def outage(job, *times):
    for time in times:
        job.at(time, job.agents[2].end_worker, 1, "OSError: [Errno 116] Stale file handle")


def test_an_outage_is_waited_out_with_a_growing_delay():
    job, first_delay = Job(), Config().retry.first_delay
    outage(job, *range(1, 120))
    job.at(300, job.finish)
    assert job.lead() == 0
    assert job.states[1:6] == ["MONITORING", "STOPPING", "WAITING", "RESTARTING", "MONITORING"]
    delays = [event.payload(RetryInfo).delay for event in job.events(Kind.WAITING)]
    assert delays[0] == first_delay < delays[-1]
    gaps = [later - earlier for earlier, later in pairwise(job.start_times)]
    assert all(delay <= gap < delay + 3 for delay, gap in zip(delays, gaps, strict=True))


def test_a_signal_ends_the_backoff():
    job = Job()
    outage(job, 2)
    job.at(3, job.agents[1].set, signalled=signal_request(SIGUSR1))
    assert job.lead() == 75
    assert job.states[-2:] == ["WAITING", "EXITING"]
    assert len(job.nodes_by_generation()) == 1


def test_a_node_whose_gpu_memory_is_never_freed_is_replaced():
    job = Job(spares=1)
    job.at(10, job.agents[2].set, leftovers=protocol.StopRequest(Cause.GPU_FAULT, "GPU 0 is full"))
    job.at(10, job.agents[2].end_worker, -SIGKILL)
    job.at(100, job.finish)
    assert job.lead() == 0
    assert job.nodes_by_generation() == [[1, 2], [1, 3]]
    assert job.start_times[1] == pytest.approx(10 + 50, abs=1)


def lose_the_leader(job, time):
    job.at(time, job.kill_leader)
    with pytest.raises(LeaderKilled):
        job.lead(1)


def test_a_new_leader_restarts_the_old_ones_generation_on_a_spare():
    job = Job(spares=1)
    lose_the_leader(job, 10)
    job.at(60, job.finish)
    assert job.lead(2) == 0
    assert job.nodes_by_generation() == [[1, 2], [3, 2]]
    first, second = job.commands(protocol.StartWorkers)
    assert (second.restarts, second.must_resume) == (1, True)
    changed = {name for name, _ in first.variables.items() ^ second.variables.items()}
    assert changed == {job_variable(EVENTS_PREFIX)}  # which names the leader


def test_a_new_leader_leaves_workers_running_if_the_old_one_was_a_spare():
    job = Job(spares=1)
    job.agents[1].set(requested_rank=9)
    lose_the_leader(job, 10)
    job.at(60, job.finish)
    assert job.lead(2) == 0
    assert job.nodes_by_generation() == [[2, 3]]


def test_a_new_leader_finishes_a_restart_that_the_old_one_had_begun():
    job = Job(spares=1)
    job.agents[1].set(requested_rank=9)
    outage(job, 2)
    lose_the_leader(job, 3)
    assert job.states[-1] == "WAITING"
    job.at(60, job.finish)
    assert job.lead(2) == 0
    assert job.nodes_by_generation() == [[2, 3], [2, 3]]


def test_a_new_leader_knows_how_many_restarts_are_left():
    job = Job(spares=1, max_restarts=1)
    job.at(5, job.agents[2].end_worker, 3)
    lose_the_leader(job, 10)
    job.at(60, job.agents[2].end_worker, 3)
    assert job.lead(2) == 3
    # The lost node's restart is free, and the second failure gets none.
    assert job.nodes_by_generation() == [[1, 2], [1, 2], [3, 2]]


def test_a_replaced_leader_can_send_no_more_commands():
    job = Job()
    job.at(10, job.claim_leadership, 2)
    job.at(11, job.finish)
    with pytest.raises(LeadershipLost):
        job.lead(1)
    assert job.commands()[-1] == protocol.ClaimLeadership(leader=2)


@pytest.mark.parametrize(
    ("error", "is_from_memory"),
    [("", True), ("KeyError: 1", False), ("FloatingPointError: the loss is NaN", False)],
)
def test_only_the_scripts_own_error_sends_its_snapshot_through_the_disk(
    error, is_from_memory, monkeypatch
):
    snapshot = SimpleNamespace(id=SnapshotId(9, 1, "token", 2), holders=[1, 2])
    monkeypatch.setattr(JobSnapshots, "newest", snapshot)
    monkeypatch.setattr(JobSnapshots, "_commit", lambda *_: None)
    job = Job(max_restarts=1)
    for agent in job.agents.values():
        agent.set(snapshot_endpoint=Endpoint(agent.status.node, 2))
    job.at(10, job.agents[2].end_worker, 1 if error else -SIGKILL, error)
    job.at(20, job.finish)
    assert job.lead() == 0
    assert bool(job.commands(protocol.StartWorkers)[1].snapshot) is is_from_memory
