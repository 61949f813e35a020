"""Places the ranks on nodes, and asks for a restart to grow or to leave a slow or suspect node."""

from collections.abc import Sequence

from ckpt.ipc import WorkerActivity
from ckpt.launcher.attribution import RunResult, Scope, interrupted
from ckpt.launcher.coordination.membership import Membership, assign_ranks
from ckpt.launcher.detectors import Straggler, StragglerDetector
from ckpt.launcher.options import NodeRange
from ckpt.launcher.protocol import AgentStatus, RankAssignment, RequestHealthCheck, WorkerState
from ckpt.runs.recorder import Recorder
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.payloads import Detection, Resources, SlowRank
from slurm_hooks.core.units import plural

_NODE_CAUSES = Cause.GPU_FAULT, Cause.NODE_FAILURE, Cause.STRAGGLER, Cause.SILENT_CORRUPTION


class Placement:
    """Knows where the ranks are, and which nodes to avoid. The leader's thread owns it."""

    def __init__(self, members: Membership, size: NodeRange, recorder: Recorder) -> None:
        self._members, self._size, self._recorder = members, size, recorder
        self._suspect_nodes: set[str] = set()  # to be replaced by spares, if there are any
        self._unusable_nodes: set[str] = set()  # to be dropped, even if the job must shrink
        self._moved_ranks: set[int] = set()  # for being slow
        self.begin_generation([])

    def begin_generation(self, assignments: Sequence[RankAssignment]) -> None:
        """Take the ranks of the workers that have just started."""
        self._current = assignments
        self._reported_stragglers: set[tuple[int, bool]] = set()
        self._reported_suspects: set[int] = set()

    def assign(self, *also_suspect: str) -> list[RankAssignment]:
        """Return the next generation's ranks: without the unusable nodes if possible."""
        suspects, agents = self._suspect_nodes.union(also_suspect), self._members.alive.values()
        usable = (agent for agent in agents if agent.node_id not in self._unusable_nodes)
        best = assign_ranks(usable, self._current, self._size, suspects)
        return best or assign_ranks(agents, self._current, self._size, suspects)

    def avoid_culprit(self, result: RunResult) -> None:
        """Keep later generations off the culprit's node, if the cause is one of a node."""
        if result.culprit and result.cause in _NODE_CAUSES:
            self._suspect_nodes.add(result.culprit.node_id)
            if result.is_node_unusable:
                self._unusable_nodes.add(result.culprit.node_id)

    def agent_of(self, rank: int) -> AgentStatus:
        """Return the agent that runs a rank."""
        assignment = next(a for a in reversed(self._current) if a.first_rank <= rank)
        return self._members.known[assignment.agent_id]

    def world_size(self, assignments: Sequence[RankAssignment]) -> int:
        """Return the number of ranks."""
        return assignments[-1].first_rank + self._members.known[assignments[-1].agent_id].capacity

    def resources(self, assignments: Sequence[RankAssignment]) -> Resources:
        """Return the ranks, and the GPUs in use and to spare, as an event's payload."""
        gpus = {agent.node_id: agent.gpus for agent in self._members.alive.values()}
        in_use = sum(gpus.get(node_id, 0) for node_id in {a.node_id for a in assignments})
        spare = sum(gpus.values()) - in_use
        return Resources(self.world_size(assignments), gpus=in_use, spare_gpus=spare)

    def describe(self, assignments: Sequence[RankAssignment]) -> str:
        """Return a text such as "16 ranks on n1, n2"."""
        nodes = {a.node_id: self._members.known[a.agent_id].node for a in assignments}
        return f"{plural(self.world_size(assignments), 'rank')} on {', '.join(nodes.values())}"

    def find_request(
        self, workers: Sequence[WorkerState], stragglers: StragglerDetector
    ) -> RunResult | None:
        """Return a request to restart on more nodes, or without a suspect or slow one."""
        if any(worker.activity > WorkerActivity.PHASE for worker in workers):
            return None  # they are finishing
        if request := self._growth_request() or self._suspect_request(workers):
            return request
        straggler = stragglers.poll(workers)
        return self._straggler_request(straggler, workers) if straggler else None

    def check_suspects(self, workers: Sequence[WorkerState]) -> list[tuple[AgentStatus, str]]:
        """Request a health check of each node on which a replay has newly blamed a rank.

        Return each such rank's agent and the reason. A spare replaces the node at the next restart.
        """
        suspects = []
        for rank in sorted({w.rank for w in workers if w.is_suspect} - self._reported_suspects):
            agent = self.agent_of(rank)
            self._reported_suspects.add(rank)
            self._suspect_nodes.add(agent.node_id)
            reason = f"rank {rank} on {agent.node} computed something else in a replay"
            warning = f"{reason}; asking for a check of the node"
            self._recorder.warn(warning, Cause.SILENT_CORRUPTION, [Detection(node=agent.node)])
            self._members.publish(RequestHealthCheck(agent.id))
            suspects.append((agent, reason))
        return suspects

    def _growth_request(self) -> RunResult | None:
        can_grow = self._current[-1].node_rank + 1 < self._size.max_nodes
        if can_grow and len(larger := self.assign()) > len(self._current):
            reason = f"growing to {larger[-1].node_rank + 1} nodes"
            return interrupted(Cause.RESIZED, reason, Scope.NODES)
        return None

    def _suspect_request(self, workers: Sequence[WorkerState]) -> RunResult | None:
        for agent, reason in self.check_suspects(workers):
            if self._has_spare(agent):
                return interrupted(Cause.SILENT_CORRUPTION, reason, Scope.NODES, agent)
        return None

    def _straggler_request(
        self, straggler: Straggler, workers: Sequence[WorkerState]
    ) -> RunResult | None:
        rank, ratio, should_replace = straggler
        agent = self.agent_of(rank)
        reason = f"rank {rank} on {agent.node} takes {ratio:.1f} times the median for its own work"
        if (rank, should_replace) not in self._reported_stragglers:
            self._reported_stragglers.add((rank, should_replace))
            warning = f"{reason}; asking for a check of the node" if should_replace else reason
            payloads = SlowRank(rank, ratio), Detection(node=agent.node)
            self._recorder.warn(warning, Cause.STRAGGLER, payloads)
            if should_replace:
                self._members.publish(RequestHealthCheck(agent.id))
        # A rank that is slow on a second node too has more to do, as a pipeline's stage may.
        # A script that is only observed could not save before the move.
        if not should_replace or rank in self._moved_ranks or not workers[0].activity:
            return None
        if not self._has_spare(agent):
            return None
        self._moved_ranks.add(rank)
        return interrupted(Cause.STRAGGLER, reason, Scope.NODES, agent)

    def _has_spare(self, agent: AgentStatus) -> bool:
        return all(assignment.node_id != agent.node_id for assignment in self.assign(agent.node_id))
