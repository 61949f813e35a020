"""Runs today's code on a copy of what a release has stored, with a fake Slurm."""

import gc
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from resurge.cli.main import main


class Host:
    """Copies a release's files into `folder`, and runs commands, hooks and daemons on them."""

    def __init__(self, release, folder):
        self.folder, self.image = folder, folder / "image"
        shutil.copytree(release / "cluster", folder, symlinks=True, dirs_exist_ok=True)
        shutil.copytree(release / "install/image", self.image)
        (self.record,) = folder.glob("work/.resurge/1-*")
        for path in (folder / "slurm.json", self.record / "submission.json"):
            path.write_text(path.read_text().replace("/srv/", f"{folder}/"))
        self.set_jobs(UserID=str(os.geteuid()), GroupID=str(os.getegid()))

        (folder / "bin").mkdir()
        fake = [sys.executable, "-IS", str(Path(__file__).with_name("fake_slurm.py")), str(folder)]
        for name in ("sacct", "sacctmgr", "sbatch", "scancel", "scontrol", "sinfo", "squeue"):
            (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {shlex.join(fake)} {name} "$@"\n')
            (folder / "bin" / name).chmod(0o755)
        (folder / "kernel.log").touch()
        self.config, self._settings = folder / "resurge.yaml", {}
        self.configure(
            {
                "mode": "observe",
                "slurm.bin_dir": f"{folder}/bin",
                "node.name": "n2",
                "node.kernel_log": f"{folder}/kernel.log",
                "node.sysfs": f"{folder}/sys",
                "node.run_dir": f"{folder}/run",
                "node.state_dir": f"{folder}/state/{{node}}",
                "controller.ledger": f"{folder}/ledger.db",
            }
        )

    def configure(self, settings):
        self._settings |= settings
        self.config.write_text(json.dumps(self._settings))

    def set_jobs(self, **fields):
        slurm = json.loads((self.folder / "slurm.json").read_text())
        slurm["squeue"] = [row | fields for row in slurm["squeue"]]
        (self.folder / "slurm.json").write_text(json.dumps(slurm))

    def json(self, *arguments, cwd="work", **env):
        """Run a command with --json, and return what it prints."""
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.folder / cwd)
            try:
                return command_json(*arguments, **{"RESURGE_CONFIG": str(self.config)} | env)
            finally:
                gc.enable()  # `report` turns it off

    def install(self, *options):
        return self.json(
            *("install", f"--root={self.image}", "--slurm-version=22.05", *options),
            RESURGE_CONFIG="/etc/resurge/resurge.yaml",
            SLURM_CONF="/etc/slurm/slurm.conf",
        )

    def run_hook(self, name, *arguments):
        """Run an installed hook as Slurm would, but print what it would send to syslog."""
        text = self._installed(f"etc/resurge/hooks/{name}").replace("/usr/bin/logger", "echo")
        argv, env = ["/bin/sh", "-c", text, name, *arguments], {"SLURMD_NODENAME": "n2"}
        return subprocess.run(argv, env=env, capture_output=True, text=True, timeout=100)

    def start_unit(self, name):
        """Start the command of an installed systemd unit."""
        start = re.search(r"(?m)^ExecStart=(.*)", self._installed(f"etc/systemd/system/{name}"))
        return subprocess.Popen(shlex.split(start[1]), cwd="/", env={})

    def _installed(self, name):
        text = (self.image / name).read_text()
        text = text.replace("/opt/resurge/bin/python", shlex.quote(sys.executable))
        return text.replace("/etc/resurge/resurge.yaml", shlex.quote(str(self.config)))


def command_json(*arguments, **env):
    words = [*map(str, arguments), "--json"]
    result = CliRunner().invoke(main, words, env=env, catch_exceptions=False)
    assert result.stdout.startswith("{"), result.output
    return json.loads(result.stdout)
