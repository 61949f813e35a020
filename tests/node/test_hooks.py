"""The real hooks and the real pynvml over simulated GPUs, where no Slurm is to be had."""

import json
import re
import sys

import pytest
from support import run

from resurge.rehearsal.hardware import SimulatedHardware
from resurge.rehearsal.native import build_libraries
from resurge.site.files import write_hooks
from slurm_hooks.core.config import BreakerConfig
from slurm_hooks.node.drain import breaker_objection
from slurm_hooks.slurm.model import Node


class LoneNode:
    def __init__(self, folder):
        self.folder, self.hardware = folder, SimulatedHardware(folder)
        self.hardware.reset()
        build_libraries(folder)
        self.configure("enforce")
        self.hooks = write_hooks(folder / "hooks", folder / "resurge.yaml")

    def configure(self, mode, probe_timeout="1m"):
        node = {
            "kernel_log": f"{self.folder}/kernel.log",
            "run_dir": f"{self.folder}/run",
            "probe_timeout": probe_timeout,
        }
        config = {"mode": mode, "node": node, "slurm": {"bin_dir": str(self.folder)}}
        (self.folder / "resurge.yaml").write_text(json.dumps(config))

    def run(self, hook=0):
        """It must exit with 0, as Slurm would otherwise drain the node. Return what it logged."""
        env = {
            "SLURMD_NODENAME": "n1",
            "SLURM_JOB_ID": "1",
            "LD_LIBRARY_PATH": str(self.folder),
            "RESURGE_SIMULATED_GPUS": str(self.hardware.gpu_file),
        }
        return run(self.hooks[hook], env=env).stderr


@pytest.fixture
def node(tmp_path):
    return LoneNode(tmp_path)


def test_a_healthy_node_is_silent_and_calls_no_slurm_command(node):
    node.hardware.set_gpu(1, ecc_errors=-1)  # a card without ECC
    assert [node.run(hook) for hook in range(3)] == ["", "", ""]
    assert len(json.loads((node.folder / "run/state.json").read_text())["bus_ids"]) == 4


def test_observe_mode_only_logs_and_reads_each_xid_once_a_boot(node):
    node.configure("observe")
    node.hardware.log_xid(3, 79)
    assert "would drain n1, but mode is observe: GPU 3 (0000:4e:00) XID 79" in node.run()
    assert node.run() == ""

    state = node.folder / "run/state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"boot_id": "an earlier one"}))
    assert "XID 79" in node.run()


def test_an_xid_is_kept_while_slurm_cannot_be_reached(node):
    node.hardware.log_xid(0, 79)
    assert "sinfo was not found" in node.run()
    assert "sinfo was not found" in node.run()


def test_a_hung_gpu_is_abandoned_and_reported(node):
    node.configure("enforce", probe_timeout="500ms")
    node.hardware.set_gpu(0, "hung")
    assert "cannot read the GPUs: NVML gave no answer in 0.5 s" in node.run()


def test_an_unreadable_kernel_log_is_reported(node):
    node.hardware.kernel_log.unlink()
    assert "kernel.log: No such file" in node.run()


@pytest.mark.parametrize("python", ["/no/such/python", "/bin/false"])
def test_a_broken_install_fails_no_job(node, python):
    for hook in node.hooks:
        hook.write_text(re.sub("PYTHON=.*", f"PYTHON={python}", hook.read_text()))
    for hook in range(3):
        assert f"cannot run; check {python}" in node.run(hook)


def test_hooks_and_the_command_line_load_no_heavy_library():
    code = "import sys, slurm_hooks.node.hooks; print('click' in sys.modules)"
    assert run(sys.executable, "-c", code).stdout == "False\n"
    code = """
import sys, resurge.cli.main
resurge.cli.main.main(["--help"], standalone_mode=False)
sys.exit("torch" in sys.modules)"""
    assert "sandbox" in run(sys.executable, "-c", code).stdout


def fleet(size, drained, reason="resurge: XID 79", at=1000):
    sick = [
        Node(f"s{index}", frozenset({"mixed", "drain"}), reason, at) for index in range(drained)
    ]
    return sick + [Node(f"h{index}", frozenset({"idle"})) for index in range(size - drained)]


@pytest.mark.parametrize(
    ("nodes", "objection"),
    [
        (fleet(2, 0), None),
        (fleet(2, 1), "max_share"),
        (fleet(100, 7), None),
        (fleet(100, 8), "max_drains"),
        (fleet(100, 24, at=0), None),
        (fleet(100, 25, at=0), "max_share"),
        (fleet(100, 50, reason="maintenance"), None),
    ],
)
def test_the_breaker(nodes, objection):
    said = breaker_objection("h0", nodes, BreakerConfig(), now=1001)
    assert objection in said if objection else said is None
