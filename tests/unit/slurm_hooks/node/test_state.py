"""The node's status, and its state file."""

import json

import pytest

from slurm_hooks.core.config import NodeConfig
from slurm_hooks.node.state import NodeState, NodeStatus, Trigger, locked_state, read_state

FAULT = {"type": "Finding", "verdict": "faulty", "subject": "GPU 0", "check": "x", "reading": "y"}
# As a release wrote it whose state file had no version
UNVERSIONED = {
    "boot_id": "boot",
    "cursor": [7, 0],
    "gpus": [{"bus_id": "a", "minor": 0, "instances": 0, "numbers": [0]}],
    "gpus_in_slurm": 1,
    "past": {"best": {"a": {"PCIe lanes": 16}}, "samples": {}},
    "sightings": {"GPU 0 x": [1.0, 2.0]},
    "tenants": {"3": {"job": 3, "uid": 4, "gpus": [0]}},
    "suspects": {"a": {"4": 5.0}},
    "leftovers": [6],
    "incidents": [FAULT | {"patience": 9.0}],
    "out_by": "resurge",
    "charges": [FAULT],
    "pardoned": ["GPU 1 x"],
    "said": ["GPU 2 x"],
    "alerts": {"GPU 0 x": [FAULT, 8.0]},
    "is_refused": False,
    "refusals": 2,
    "drains": 1,
    "xids": {"79": 1},
}


@pytest.fixture
def node(tmp_path):
    (tmp_path / "boot_id").write_text("boot")
    return NodeConfig(boot_id=f"{tmp_path}/boot_id", run_dir=str(tmp_path), state_dir=str(tmp_path))


def test_a_file_without_a_version_is_read_and_keeps_its_field_names(node, tmp_path):
    (tmp_path / "state.json").write_text(json.dumps(UNVERSIONED))
    with locked_state(node) as state:
        assert (state.status, state.latched_faults[0].min_duration) == (NodeStatus.DRAINED, 9)
    stored = json.loads((tmp_path / "state.json").read_text())
    assert stored.items() >= (UNVERSIONED | {"version": 1}).items()


def test_a_stored_drain_outweighs_a_stored_refusal(node, tmp_path):
    (tmp_path / "state.json").write_text(json.dumps(UNVERSIONED | {"is_refused": True}))
    assert read_state(node).status is NodeStatus.DRAINED


@pytest.mark.parametrize(
    ("triggers", "status"),
    [
        ("BREAKER_REFUSED", "BREAKER_TRIPPED"),
        ("BREAKER_REFUSED FAULTS_CLEARED", "IN_SERVICE"),
        ("BREAKER_REFUSED OWN_DRAIN_SEEN RETURNED", "IN_SERVICE"),
        ("OWN_DRAIN_SEEN FAULTS_CLEARED", "DRAINED"),
        ("OWN_DRAIN_SEEN OTHER_DRAIN_SEEN", "DRAINED"),
        ("OTHER_DRAIN_SEEN FAULTS_CLEARED", "DRAINED_BY_OTHER"),
        ("OTHER_DRAIN_SEEN OWN_DRAIN_SEEN", "DRAINED"),
        ("OTHER_DRAIN_SEEN RETURNED", "IN_SERVICE"),
    ],
)
def test_the_status_after_a_sequence_of_triggers(triggers, status):
    state = NodeState("boot")
    for name in triggers.split():
        state.transition(Trigger[name])
    assert state.status is NodeStatus[status]
