"""Which nodes train, and which ranks each gets."""

from ckpt.launcher.coordination.membership import assign_ranks
from ckpt.launcher.options import Endpoint, NodeRange
from ckpt.launcher.protocol import AgentStatus, StopRequest
from slurm_hooks.core.causes import Cause


def agent(number, **fields):
    usual = {
        "node": f"n{number}",
        "node_id": f"n{number}",
        "master_endpoint": Endpoint("", 0),
        "capacity": 2,
    }
    return AgentStatus(id=number, requested_rank=number, **usual | fields)


def first_ranks(assignments):
    return [(a.agent_id, a.first_rank) for a in assignments]


def test_a_spare_takes_the_ranks_of_the_node_that_it_replaces():
    nodes, size = [agent(n) for n in range(4)], NodeRange(3, 3)
    before = assign_ranks(nodes, [], size)
    drained = agent(1, drained=StopRequest(Cause.GPU_FAULT, ""))
    expected = [(0, 0), (3, 2), (2, 4)]
    assert first_ranks(assign_ranks([nodes[0], *nodes[2:]], before, size)) == expected
    assert first_ranks(assign_ranks([nodes[0], drained, *nodes[2:]], before, size)) == expected
    assert first_ranks(assign_ranks(nodes, before, size, {"n1"})) == expected
    # A slow node is better than none.
    assert assign_ranks(nodes[:3], before, size, {"n1"}) == before
    assert assign_ranks(nodes[:2], before, size) == []
    assert first_ranks(assign_ranks(nodes[1:3], before, NodeRange(2, 3))) == [(1, 0), (2, 2)]


def test_a_node_gets_ranks_for_all_its_tasks_or_not_at_all():
    tasks = [agent(n, node_id=f"n{n % 2}", tasks_per_node=2, capacity=1) for n in range(4)]
    assignments = assign_ranks(tasks, [], NodeRange(1, 2))
    assert [(s.agent_id, s.node_rank, s.first_local_rank) for s in assignments] == [
        (0, 0, 0), (2, 0, 1), (1, 1, 0), (3, 1, 1),
    ]  # fmt: skip
    assert first_ranks(assign_ranks(tasks[1:], assignments, NodeRange(1, 2))) == [(1, 0), (3, 1)]
