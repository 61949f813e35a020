"""One node with the real hooks and the real pynvml, over simulated hardware and without Slurm."""

import json
import sys

import pytest
from support import run

from resurge.sandbox.hardware import SimulatedHardware
from resurge.sandbox.layout import build_libraries, write_tools
from resurge.site.files import HOOKS, hook_path, hook_text
from resurge.site.install import FileChange, apply_changes


class StandaloneNode:
    def __init__(self, top, libraries):
        self.folder = folder = top / "n1"
        self.hardware = SimulatedHardware(folder)
        self.hardware.install()
        write_tools(folder, top)
        paths = {"kernel_log": "kernel.log", "boot_id": "boot_id", "sysfs": "sys", "run_dir": "run"}
        self.config = {
            "mode": "observe",
            "node": {
                key: f"{folder}/{name}" for key, name in (paths | {"state_dir": "state"}).items()
            },
            "slurm": {"bin_dir": str(folder)},
            "dcgm": {"command": f"{folder}/dcgmi"},
        }
        self.configure(node={"probe_timeout": "1m", "boot_grace": "1ms"})
        config = folder / "resurge.yaml"
        texts = {hook_path(key, config): hook_text(key, sys.executable, config) for key in HOOKS}
        apply_changes([FileChange(path, None, text, 0o755) for path, text in texts.items()])
        self.hooks = list(texts)
        self.environment = {
            "SLURMD_NODENAME": "n1",
            "LD_LIBRARY_PATH": str(libraries),
            "RESURGE_SIMULATED_GPUS": str(self.hardware.gpu_file),
        }

    def configure(self, **changes):
        for key, value in changes.items():
            is_section = isinstance(value, dict)
            self.config[key] = self.config.get(key, {}) | value if is_section else value
        (self.folder / "resurge.yaml").write_text(json.dumps(self.config))

    def run(self, hook="health-check", **job):
        """It must exit with 0, as Slurm would otherwise drain the node. Return what it logged."""
        job = {f"SLURM_JOB_{name.upper()}": str(value) for name, value in job.items()}
        return run(self.folder / f"hooks/resurge-{hook}", env=self.environment | job).stderr

    def command(self, *arguments):
        settings = [f"{name}={value}" for name, value in self.environment.items()]
        config = f"--config={self.folder}/resurge.yaml"
        return run("env", *settings, "resurge", *arguments, config, check=False)

    def rows(self):
        return json.loads(self.command("check", "--json").stdout)["checks"]

    def unhealthy(self):
        """The verdict and the action of each row that is not healthy."""
        rows = (row for row in self.rows() if row["verdict"] != "healthy")
        return {f"{r['subject']} {r['check']}": (r["verdict"], r["action"]) for r in rows}

    def script(self, name, text):
        (self.folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (self.folder / name).chmod(0o755)
        return str(self.folder / name)


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lib")
    build_libraries(folder)
    return folder


@pytest.fixture
def node(tmp_path, libraries):
    return StandaloneNode(tmp_path, libraries)
