"""Simulates the tools that would touch hardware: `python -m` this module TOOL DIR ARGUMENTS.

DIR holds the nodes' directories, and $SLURMD_NODENAME picks one.
"""

import json
import os
import shutil
import sys
from itertools import pairwise
from pathlib import Path

from resurge.sandbox.hardware import SimulatedHardware
from resurge.sandbox.machine import Machine

_BAD_MEMORY = {"warning": "bad memory (simulated)", "error_id": 52, "error_severity": 2}


def dcgmi(hardware: SimulatedHardware, arguments: list[str]) -> None:
    """Print a diagnostic in DCGM 4's format. A GPU that is `broken` fails it."""
    gpus = dict(enumerate(hardware.gpus()))
    selection = dict(pairwise(arguments)).get("-i")
    chosen = map(int, selection.split(",")) if selection else gpus
    results = [
        {"entity_group": "GPU", "entity_id": index, "status": "Pass"}
        | ({"status": "Fail", "warnings": [_BAD_MEMORY]} if gpus[index].get("broken") else {})
        for index in chosen
    ]
    category = {"category": "Hardware", "tests": [{"name": "memory", "results": results}]}
    print(json.dumps({"DCGM Diagnostic": {"test_categories": [category]}}))


def reset(hardware: SimulatedHardware, arguments: list[str]) -> None:
    """Reset the GPU with the given bus id."""
    hardware.reset_gpu(_index(hardware, arguments[0]))


def cap(hardware: SimulatedHardware, arguments: list[str]) -> None:
    """Cap the clocks of the GPU with the given bus id, which cools it."""
    hardware.set_gpu(_index(hardware, arguments[0]), temperature=70, clock_events=2)


def reboot(hardware: SimulatedHardware, _: list[str]) -> None:
    """Reboot the node. It is diskless, so it loses its state directory."""
    hardware.boot()
    shutil.rmtree(hardware.folder / "state", ignore_errors=True)
    (hardware.folder / "rebooted").touch()
    Machine(hardware.folder).restart()


def _index(hardware: SimulatedHardware, bus_id: str) -> int:
    return [gpu["bus"] for gpu in hardware.gpus()].index(int(bus_id.split(":")[1], 16))


if __name__ == "__main__":
    tool = {tool.__name__: tool for tool in (dcgmi, reset, cap, reboot)}[sys.argv[1]]
    # The second is all that Slurm 26.05 gives its RebootProgram.
    node = os.environ.get("SLURMD_NODENAME") or os.environ["SLURM_NODE_NAME"]
    tool(SimulatedHardware(Path(sys.argv[2], node)), sys.argv[3:])
