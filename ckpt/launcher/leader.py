"""The leader: the one launcher that decides when workers start, stop and restart.

It runs in a thread of its own beside its launcher's agent, and that thread owns all objects here.
It reaches every agent, its own included, only through the coordination store.
"""

import math
import os
import statistics
import time
from collections.abc import Sequence
from contextlib import closing
from enum import Enum, auto

from ckpt.diagnosis import hangs
from ckpt.ipc import CHECKPOINTS_VARIABLE
from ckpt.launcher import attribution, protocol
from ckpt.launcher.attribution import RunResult, Scope, interrupted
from ckpt.launcher.checkpoint_watcher import CheckpointWatcher
from ckpt.launcher.coordination.event_server import EventServer
from ckpt.launcher.coordination.membership import LauncherRespawner, Membership, complete_nodes
from ckpt.launcher.coordination.placement import Placement
from ckpt.launcher.coordination.rendezvous import RendezvousInfo
from ckpt.launcher.detectors import HangDetector, StragglerDetector, starting_over_warning
from ckpt.launcher.megatron import MegatronFlags
from ckpt.launcher.options import LaunchOptions
from ckpt.launcher.preemption import GracefulShutdown, has_nothing_to_save
from ckpt.launcher.progress_writer import ProgressWriter
from ckpt.launcher.protocol import AgentStatus, RankAssignment, SnapshotSource, WorkerState
from ckpt.launcher.reporter import JobReporter, log_result, log_stacks
from ckpt.launcher.snapshots.job import JobSnapshots
from ckpt.launcher.snapshots.peers import choose_partners
from ckpt.launcher.topology import Topology
from ckpt.runs import retry
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import Kind, one_line
from slurm_hooks.core.log import log
from slurm_hooks.core.payloads import RetryInfo
from slurm_hooks.core.units import format_duration

# How long to wait for a peer's own error, when a rank has only reported the loss of that peer.
_ROOT_CAUSE_SECONDS = 2
# A failing GPU kills its worker a moment before the node agent has drained the node.
_DRAIN_SECONDS = 1
# The driver can take this long to free the GPU memory of a process that has exited.
_GPU_RELEASE_SECONDS = 50
# Workers that ran for so long had got past the start of CUDA.
_CUDA_STARTUP_SECONDS = 300
_RECENT_FAILURES = 5


class LeaderState(Enum):
    """What the leader is doing. Each state has a method, which returns the next state."""

    ELECTED = auto()  # reading the command log, to continue where a lost leader stopped
    GATHERING = auto()  # waiting for the nodes to join
    MONITORING = auto()  # workers are running, or saving before they exit
    STOPPING = auto()  # killing the workers, and asking the retry policy what follows
    WAITING = auto()  # for the backoff to pass, and for GPU memory to be freed
    RESTARTING = auto()  # starting the next generation
    EXITING = auto()  # recording the result, and ending all launchers


TRANSITIONS = {
    LeaderState.ELECTED: {LeaderState.GATHERING, LeaderState.MONITORING, LeaderState.STOPPING},
    LeaderState.GATHERING: {LeaderState.MONITORING, LeaderState.EXITING},
    LeaderState.MONITORING: {LeaderState.STOPPING},
    LeaderState.STOPPING: {LeaderState.WAITING, LeaderState.EXITING},
    LeaderState.WAITING: {LeaderState.RESTARTING, LeaderState.EXITING},
    LeaderState.RESTARTING: {LeaderState.MONITORING, LeaderState.EXITING},
}


class Generation:
    """One start of the workers, and what the leader has seen of it."""

    def __init__(self, members: Membership, assignments: Sequence[RankAssignment]) -> None:
        self.assignments, self._members = assignments, members
        self.hang: RunResult | None = None
        self.has_checked_resume = False
        self.started_at = members.clock()
        self.failed_at = math.inf
        self.ran = 0.0  # in seconds, once it has ended
        self.detected_at = math.inf  # the wall-clock time at which it was seen to be ending

    @property
    def agents(self) -> list[AgentStatus]:
        """The live agents that have ranks."""
        alive = self._members.alive
        return [alive[a.agent_id] for a in self.assignments if a.agent_id in alive]

    @property
    def lost(self) -> list[AgentStatus]:
        """The agents that have ranks, but are no longer alive."""
        known, alive = self._members.known, self._members.alive
        return [known[a.agent_id] for a in self.assignments if a.agent_id not in alive]

    @property
    def workers(self) -> list[WorkerState]:
        """The live agents' workers, in the order of their ranks."""
        return [worker for agent in self.agents for worker in agent.workers]

    def mark_ending(self, when: float | None = None) -> None:
        """Keep the earliest time at which this generation was seen to be ending."""
        self.detected_at = min(self.detected_at, when or time.time())


class Leader:
    """Runs the job as a state machine. See `LeaderState` and `TRANSITIONS`."""

    # Set for each generation
    _generation: Generation
    _shutdown: GracefulShutdown
    _stragglers: StragglerDetector
    _result: RunResult  # once it has ended

    def __init__(
        self,
        options: LaunchOptions,
        topology: Topology,
        rendezvous: RendezvousInfo,
        members: Membership,
        reporter: JobReporter,
    ) -> None:
        self.state = LeaderState.ELECTED
        self._options, self._topology, self._rendezvous = options, topology, rendezvous
        self._members, self._reporter, self._recorder = members, reporter, reporter.recorder
        self._placement = Placement(members, topology.size, self._recorder)
        self._hangs = HangDetector(options)
        self._respawner = LauncherRespawner(
            topology, rendezvous.endpoint, rendezvous.key, reporter.run
        )
        self._variables = reporter.worker_variables(options.rendezvous.id)
        self._events = EventServer(rendezvous, self._recorder)
        self._progress = ProgressWriter(reporter.run, self._recorder, options.command)
        self._watcher = self._megatron = None
        if options.checkpoints:
            self._watcher = CheckpointWatcher(reporter.expand(options.checkpoints), self._recorder)
            self._variables[CHECKPOINTS_VARIABLE] = os.fsencode(self._watcher.root)
            self._megatron = MegatronFlags.parse(options.command)
        self._script_signal = self._megatron.exit_signal if self._megatron else None
        self._restarts = 0
        self._failures = 0  # the restarts that --max-restarts counts
        self._lengths: list[float] = []  # for how long each generation that failed had run
        self._delay = 0.0  # before the next restart
        self._must_resume = self._has_had_oom_kill = False
        self._snapshots = JobSnapshots(members, self._recorder, {}, restarts=0)

    def run(self) -> None:
        """Lead until all launchers have exited, or raise `LeadershipLost`."""
        handlers = {
            LeaderState.ELECTED: self._take_over,
            LeaderState.GATHERING: self._gather,
            LeaderState.MONITORING: self._monitor,
            LeaderState.STOPPING: self._stop,
            LeaderState.WAITING: self._wait,
            LeaderState.RESTARTING: self._restart,
        }
        with closing(self._progress):
            while self.state is not LeaderState.EXITING:
                following = handlers[self.state]()
                assert following in TRANSITIONS[self.state], (self.state, following)
                self.state = following
            self._exit()

    def _take_over(self) -> LeaderState:
        """Adopt a lost leader's generation, unless there is none or all its agents are gone too."""
        self._hangs.reset(len(self._reporter.retry_history().since_checkpoint(Cause.HANG)))
        later: set[type] = set()
        for command in self._members.earlier_commands():
            if isinstance(command, protocol.ReleaseWorkers | protocol.StartWorkers):
                self._must_resume |= command.must_resume
            if isinstance(command, protocol.StartWorkers):
                if not any(a.agent_id in self._members.alive for a in command.assignments):
                    self._must_resume = False
                    break
                self._variables = command.variables
                self._restarts, self._failures = command.restarts, command.failures
                if protocol.ReleaseWorkers not in later:
                    self._release_workers()
                self._begin_generation(command.assignments)
                was_killed = protocol.KillWorkers in later
                return LeaderState.STOPPING if was_killed else LeaderState.MONITORING
            later.add(type(command))
        return LeaderState.GATHERING

    def _gather(self) -> LeaderState:
        """Wait until all nodes have joined, or enough have and the last call has passed."""
        members, topology, timeouts = self._members, self._topology, self._options.rendezvous
        joined, last_join = 0, 0.0
        while True:
            own = members.known[members.leader_id]
            for agent in members.alive.values() if topology.srun_step else [own]:
                if agent.signalled:
                    request = attribution.signalled(agent.signalled)
                    return self._end_with(self._reporter.monitor.explain(request))
            nodes, now = len(complete_nodes(members.alive.values())), members.clock()
            if nodes > joined:
                joined, last_join = nodes, now
            if nodes >= topology.nodes or now > last_join + timeouts.last_call_timeout:
                if assignments := self._placement.assign():
                    return self._start_first_generation(assignments)
                if drain := next((a.drained for a in members.alive.values() if a.drained), None):
                    return self._end_with(interrupted(drain.cause, drain.reason))
            if now > timeouts.join_timeout:
                reason = (
                    f"only {nodes} of {topology.size.min_nodes} nodes arrived in "
                    f"{timeouts.join_timeout:g} s; check that all have the same flags, and can "
                    "reach this one"
                )
                return self._end_with(interrupted(Cause.RENDEZVOUS, reason)._replace(ran=now))
            members.wait_for_update()

    def _start_first_generation(self, assignments: list[RankAssignment]) -> LeaderState:
        if len(complete_nodes(self._members.known.values())) >= self._topology.nodes:
            self._remove_address_file()
        if refusal := self._reporter.refusal_reason():
            return self._end_with(RunResult(Kind.STOPPED, None, refusal, 1))
        refusal = self._prepare_checkpoints(assignments)
        where, script = self._placement.describe(assignments), self._options.command[0]
        self._reporter.report_start(where, self._placement.resources(assignments), script)
        if refusal:
            return self._end_with(RunResult(Kind.FAILED, Cause.STORAGE, refusal, 1))
        self._start_workers(assignments, None)
        self._release_workers()
        self._begin_generation(assignments)
        return LeaderState.MONITORING

    def _monitor(self) -> LeaderState:
        while not self._should_stop():
            self._members.wait_for_update()
        self._generation.ran = self._members.clock() - self._generation.started_at
        return LeaderState.STOPPING

    def _should_stop(self) -> bool:
        generation, now = self._generation, self._members.clock()
        workers = generation.workers
        self._progress.update(workers)
        self._warn_if_starting_over(workers)
        if self._watcher:
            self._watcher.poll(workers)
        if generation.lost or all(worker.exit_code is not None for worker in workers):
            return True
        if any(worker.needs_flush for worker in workers):
            self._flush_snapshot()
            if generation.lost:  # a copy may stand in for its shards
                return True
            self._release_workers(drop_snapshot=True)
            return False
        if any(worker.has_failed for worker in workers):
            generation.mark_ending()
            generation.failed_at = min(generation.failed_at, now)
            failure = attribution.first_failure(generation.agents)
            is_secondary = failure and failure.is_secondary
            return not is_secondary or now > generation.failed_at + _ROOT_CAUSE_SECONDS
        if hang := self._hangs.poll(workers):
            detected_at, result = time.time(), self._diagnose_hang(hang.symptom)
            if result and hang.should_restart:
                generation.hang = result
                generation.mark_ending(detected_at)
                return True
            if result:
                advice = "give --hang-timeout to have a hang restart the workers"
                self._recorder.warn(f"{result.reason}; {advice}", Cause.HANG)
        self._report_step_time(is_last=False)
        self._respawner.poll(self._members, now)
        pending = self._shutdown.pending
        if not pending or pending.is_optional:
            can_save = self._script_signal or any(w.activity.has_checkpointer for w in workers)
            time_limit = self._time_limit_request() if can_save else None
            self._shutdown.pending = (
                time_limit or pending or self._placement.find_request(workers, self._stragglers)
            )
        if not (request := self._stop_request()):
            return False
        generation.mark_ending()
        return self._shut_down(request)

    def _shut_down(self, request: RunResult) -> bool:
        """Ask the workers to save and exit, and return whether to stop waiting for them."""
        if request.kind is Kind.FAILED:
            return True
        has_stepped = self._hangs.has_seen_a_step
        if has_nothing_to_save(request, self._generation.workers, has_seen_a_step=has_stepped):
            # They may have begun to train since their last status.
            self._members.publish_and_wait(protocol.ReportProgress())
            if has_nothing_to_save(request, self._generation.workers, has_seen_a_step=has_stepped):
                return True
        workers = self._generation.workers
        is_unhandled = all(worker.signal and not worker.activity for worker in workers)
        has_saved = self._watcher and self._watcher.saved_since(self._generation.detected_at)
        if is_unhandled and has_saved and not self._script_signal:
            return True  # its next save would hardly come in time
        return self._shutdown.request_exit(request, workers)

    def _warn_if_starting_over(self, workers: Sequence[WorkerState]) -> None:
        if not self._generation.has_checked_resume and any(w.has_started_afresh for w in workers):
            self._generation.has_checked_resume = True
            found = self._watcher.resume_step if self._watcher else 0
            if warning := starting_over_warning(self._recorder.history(), found):
                self._recorder.warn(warning)

    def _stop_request(self) -> RunResult | None:
        """Return the highest-priority reason to stop the workers, such as a signal or a drain."""
        own = self._members.known[self._members.leader_id]
        # Slurm's signals are meant for the job. Elsewhere, a signal may be for one node alone.
        is_for_job = self._topology.srun_step or (own.signalled and self._rendezvous.server)
        scope = Scope.JOB if is_for_job else Scope.NODES
        return self._shutdown.find_request(self._generation.agents, scope)

    def _is_job_asked_to_exit(self) -> bool:
        request = self._stop_request()
        return bool(request and request.scope is Scope.JOB)

    def _time_limit_request(self) -> RunResult | None:
        return self._reporter.monitor.time_limit_request(self._hangs.longest_step)

    def _diagnose_hang(self, symptom: str) -> RunResult | None:
        """Log the ranks' stacks and name the rank at fault. Return None if one is in a debugger."""
        generation = self._generation
        replies = self._members.publish_and_wait(protocol.DumpStacks()).values()
        groups = hangs.group_stacks(reply.stacks for reply in replies)
        if self._hangs.excuse_debugger(groups, generation.workers):
            return None
        log_stacks(groups)
        calls = {rank: calls for reply in replies for rank, calls in reply.collectives.items()}
        culprit, size = hangs.find_culprit(calls), len(generation.workers)
        return attribution.attribute_hang(symptom, groups, culprit, size, self._placement.agent_of)

    def _report_step_time(self, *, is_last: bool) -> None:
        workers = self._generation.workers
        if report := workers and self._stragglers.report(workers, is_last=is_last):
            text, payloads = report
            log.info("%s", text)
            self._recorder.emit(Kind.PACE, text, payloads=payloads)

    def _stop(self) -> LeaderState:
        """Kill the workers, find out why they ended, and decide whether to restart them."""
        self._generation.mark_ending()
        replies = self._members.publish_and_wait(protocol.KillWorkers())
        saved_step = max((worker.saved_step for worker in self._generation.workers), default=-1)
        self._must_resume |= saved_step >= 0
        shards = {agent_id: reply.shards for agent_id, reply in replies.items()}
        self._snapshots = JobSnapshots(self._members, self._recorder, shards, self._restarts + 1)
        self._progress.update(self._generation.workers)
        self._placement.check_suspects(self._generation.workers)  # a verdict may have just come
        self._reporter.report_missed_events(saved_step, has_stepped=self._hangs.has_seen_a_step)
        if self._watcher:
            self._watcher.settle(self._generation.workers)
        if self._is_job_asked_to_exit():  # asking slurmctld why can take up the grace time
            self._flush_snapshot()
        result = self._reclassify_cuda_startup(self._generation_result())
        if result.kind is Kind.FINISHED:
            self._flush_snapshot()
            return self._end_with(result)
        # With a snapshot, the record can tell of no progress that the leader does not know of.
        decision = self._decide_retry(result, is_brief=bool(self._snapshots.newest))
        is_oom_kill = result.cause is Cause.HOST_OOM
        self._has_had_oom_kill |= is_oom_kill
        if is_oom_kill or decision != retry.RetryDecision(retry.RetryAction.RESTART):
            # Only now is it worth waiting for the disk, and for a drain.
            self._flush_snapshot()
            self._wait_for_drain(result.culprit)
            result = self._reclassify_cuda_startup(self._generation_result())
            decision = self._decide_retry(result)
        return self._apply_decision(decision, result, LeaderState.WAITING)

    def _generation_result(self) -> RunResult:
        """Return why the generation ended, from the agents' latest statuses."""
        generation = self._generation
        self._report_step_time(is_last=True)
        if request := self._stop_request():
            request = self._reporter.monitor.explain(request)
        agents, lost = generation.agents, generation.lost
        saved = self._watcher.saved_since(generation.detected_at) if self._watcher else None
        result = attribution.attribute_failure(agents, lost, request, generation.hang, saved)
        blamed = next(iter([agent for agent in agents if agent.drained] + lost), result.culprit)
        payloads = attribution.final_payloads(generation.workers, generation.detected_at, blamed)
        result = result._replace(payloads=payloads, ran=generation.ran)
        if self._megatron and self._watcher:
            saved = self._watcher.saved_step
            return self._megatron.reinterpret(result, request, generation.workers, saved)
        return result

    def _reclassify_cuda_startup(self, result: RunResult) -> RunResult:
        if not (result.classification and result.classification.is_cuda_startup and result.culprit):
            return result
        history = self._reporter.retry_history()
        failures = (earlier.failure for earlier in history.retries)
        has_run = any(f.cause is Cause.GPU_FAULT or f.ran > _CUDA_STARTUP_SECONDS for f in failures)
        return attribution.blame_cuda_startup(
            result,
            has_worked=history.sees_checkpoints or has_run,
            may_have_gpus=bool(result.culprit.gpus or not self._reporter.run.job),
        )

    def _decide_retry(self, result: RunResult, *, is_brief: bool = False) -> retry.RetryDecision:
        """Mark the culprit's node as suspect, and ask the retry policy what follows."""
        culprit, limit = result.culprit, self._options.max_restarts
        self._placement.avoid_culprit(result)
        history = self._reporter.retry_history(is_brief=is_brief)
        if (snapshot := self._snapshots.newest) and snapshot.id.step > history.step:
            history = history._replace(step=snapshot.id.step, sees_checkpoints=True)
        nodes = {a.node_id for a in self._placement.assign()}
        is_counted = limit is not None and result.scope is Scope.WORKERS
        options = retry.RetryOptions(
            can_restart=bool(nodes) and result.scope is not Scope.JOB,
            can_resubmit=self._reporter.can_resubmit,
            can_replace_node=bool(culprit and culprit.node_id not in nodes),
            restarts_left=max((limit or 0) - self._failures, 0) if is_counted else None,
        )
        return retry.decide_retry(history, result.failure, options, self._reporter.limits)

    def _apply_decision(
        self, decision: retry.RetryDecision, result: RunResult, on_restart: LeaderState
    ) -> LeaderState:
        if decision.action is retry.RetryAction.RESTART:
            self._result, self._delay = result, decision.delay
            return on_restart
        # Only a failure keeps this decision. For an interruption, the reporter decides again.
        is_failure = result.kind is Kind.FAILED
        return self._end_with(result.with_decision(decision) if is_failure else result)

    def _wait_for_drain(self, culprit: AgentStatus | None) -> None:
        """Have the culprit's node checked, and give its node agent a moment to drain it."""
        if not culprit:
            return
        members = self._members
        reply = members.publish_and_wait(protocol.RequestHealthCheck(culprit.id)).get(culprit.id)
        if reply and reply.has_node_agent:
            deadline = members.clock() + _DRAIN_SECONDS
            while members.clock() < deadline and not members.known[culprit.id].drained:
                members.wait_for_update()

    def _wait(self) -> LeaderState:
        """Wait until the restart can happen. If something prevents it, decide again."""
        if self._delay:
            action = f"waiting {format_duration(self._delay)} before restart {self._restarts + 1}"
            log_result(action, self._result)
            reason, payloads = f"{action}: {self._result.reason}", [RetryInfo(delay=self._delay)]
            self._recorder.emit(Kind.WAITING, reason, self._result.cause, payloads)
        if not (result := self._wait_until_ready()):
            return LeaderState.RESTARTING
        self._flush_snapshot()
        decision = self._decide_retry(result)._replace(delay=0)
        return self._apply_decision(decision, result, LeaderState.RESTARTING)

    def _wait_until_ready(self) -> RunResult | None:
        """Wait out the backoff and the old workers' leftovers, or return what interrupted that."""
        members, began, has_logged = self._members, self._members.clock(), False
        while True:
            assignments = self._placement.assign()
            if self._is_job_asked_to_exit() or not assignments:
                return self._generation_result()._replace(ran=0)
            waited = members.clock() - began
            agents = (members.known[assignment.agent_id] for assignment in assignments)
            blocked = next((agent for agent in agents if agent.leftovers), None)
            if not (blocked and (held := blocked.leftovers)):
                if waited >= self._delay:
                    return None
            elif waited >= max(self._delay, _GPU_RELEASE_SECONDS):
                problem = f"on {blocked.node}, {held.reason} after {waited:.0f} s"
                reason = f"{problem}; {self._result.reason}"
                return attribution.node_unusable(blocked, held.cause, reason, self._result)
            elif waited >= max(self._delay, 1) and not has_logged:
                log.info("waiting to restart, since on %s %s", blocked.node, held.reason)
                has_logged = True
            self._shutdown.pending = self._time_limit_request() or self._shutdown.pending
            members.wait_for_update()

    def _restart(self) -> LeaderState:
        """Start the next generation, from the last one's snapshot if there is one."""
        result, previous = self._result, self._generation.assignments
        assignments = self._placement.assign()
        if refusal := self._prepare_checkpoints(assignments):
            reason = f"{refusal}; the workers had ended since {result.reason}"
            failure = RunResult(Kind.FAILED, Cause.STORAGE, reason, 1, payloads=result.payloads)
            return self._end_with(failure)
        snapshot = self._snapshots.choose(result.cause, has_lost_nodes=bool(self._generation.lost))
        self._must_resume |= self._snapshots.has_written
        self._restarts += 1
        if result.scope is Scope.WORKERS:
            self._failures += 1
        if retry.class_of(result.cause or Cause.UNKNOWN) is not retry.FailureClass.PLANNED:
            self._lengths.append(result.ran)
        has_moved = assignments != previous
        where = f"with {self._placement.describe(assignments)}" if has_moved else "in place"
        log_result(f"restart {self._restarts}, {one_line(where)}", result)
        self._start_workers(assignments, snapshot)
        step = snapshot.snapshot_id.step if snapshot else self._recorder.history().saved_step
        restart = retry.Retry(result.failure, step or 0, self._delay)
        if result.culprit:
            self._members.publish(protocol.RequestHealthCheck(result.culprit.id))
        reason = f"restarted {where}: {result.reason}"
        payloads = [restart.payload, self._placement.resources(assignments), *result.payloads]
        self._recorder.emit(Kind.RESTARTED, reason, result.cause, payloads)
        history = self._reporter.retry_history(is_brief=bool(snapshot))
        self._release_workers()
        self._hangs.reset(len(history.since_checkpoint(Cause.HANG)))
        self._begin_generation(assignments)
        return LeaderState.MONITORING

    def _end_with(self, result: RunResult) -> LeaderState:
        self._result = result
        return LeaderState.EXITING

    def _exit(self) -> None:
        """Report the result, and only then end the launchers, as srun may kill all with one."""
        result, members = self._result, self._members
        if result.kind is Kind.STOPPED:
            log.error("not starting: %s", result.reason)
            exit_code = result.exit_code
        else:
            has_lost_a_task = members.has_lost_any or bool(self._respawner.respawns)
            exit_code = self._reporter.report_end(
                result,
                # The worker's own copy is far up in the log, or in a file.
                show_traceback=bool(self._restarts or any(self._options.logs.redirects.values())),
                srun_may_fail=self._has_had_oom_kill or has_lost_a_task,
            )
        self._progress.close()
        self._remove_address_file()
        members.publish(protocol.Exit(exit_code))
        while members.alive:  # the store may go when we do
            members.wait_for_update()
        self._respawner.close()
        members.store.clear()

    def _prepare_checkpoints(self, assignments: Sequence[RankAssignment]) -> str:
        """Quarantine torn checkpoints. Return why the workers must not start, if they must not."""
        ranks = self._placement.world_size(assignments)
        return self._watcher.prepare(ranks) if self._watcher else ""

    def _start_workers(
        self, assignments: list[RankAssignment], snapshot: SnapshotSource | None
    ) -> None:
        known, topology = self._members.known, self._topology
        can_outlive_node = self._options.peer_copy_rate and topology.nodes > topology.size.min_nodes
        training = [known[assignment.agent_id] for assignment in assignments]
        spares = (agent for agent in self._members.alive.values() if not agent.drained)
        own_node = known[self._members.leader_id].node_id
        others = (agent.id for agent in self._members.alive.values() if agent.node_id != own_node)
        events = self._events.admit(self._members.last_command + 1)
        command = protocol.StartWorkers(
            restarts=self._restarts,
            assignments=assignments,
            world_size=self._placement.world_size(assignments),
            master_endpoint=known[assignments[0].agent_id].master_endpoint,
            fallback_reporter=next(others, None),
            variables=self._variables | events,
            resume_step=self._watcher.resume_step if self._watcher else 0,
            snapshot=snapshot,
            partners=choose_partners(training, spares) if can_outlive_node else {},
            seconds_between_failures=self._seconds_between_failures(),
            attempt=self._reporter.run.attempt,
            failures=self._failures,
            must_resume=self._must_resume,
        )
        self._members.publish(command)

    def _seconds_between_failures(self) -> float:
        """Return the mean length of the last few generations, or 0 if none has failed."""
        recent = self._lengths[-_RECENT_FAILURES:]
        return statistics.fmean(recent) if recent else 0

    def _release_workers(self, *, drop_snapshot: bool = False) -> None:
        self._members.publish_and_wait(protocol.ReleaseWorkers(self._must_resume, drop_snapshot))

    def _begin_generation(self, assignments: Sequence[RankAssignment]) -> None:
        members, options = self._members, self._options
        self._generation = Generation(members, assignments)
        self._placement.begin_generation(assignments)
        monitor, timeout = self._reporter.monitor, options.shutdown_timeout
        self._shutdown = GracefulShutdown(members, monitor, timeout, self._script_signal)
        self._stragglers = StragglerDetector(options.peak_tflops)
        self._progress.begin_generation(assignments[-1].node_rank + 1)

    def _flush_snapshot(self) -> None:
        self._snapshots.flush()
        self._must_resume |= self._snapshots.has_written

    def _remove_address_file(self) -> None:
        if self._rendezvous.address_file:
            self._rendezvous.address_file.unlink(missing_ok=True)
