"""The sandbox's two small C libraries, and its simulated tools."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import one_line

_LIBRARIES = {"nvml.c": "libnvidia-ml.so.1", "loopback.c": "loopback.so"}


def build_libraries(folder: Path) -> None:
    compiler = shutil.which("cc") or shutil.which("gcc")
    if not compiler:
        raise ResurgeError("the sandbox needs a C compiler; install gcc and libc6-dev")
    for source, library in _LIBRARIES.items():
        argv = [compiler, "-shared", "-fPIC", "-o", str(folder / library), source]
        built = subprocess.run(argv, cwd=Path(__file__).parent, capture_output=True, text=True)
        if built.returncode:
            raise ResurgeError(
                f"cannot compile {source} ({one_line(built.stderr)}); is libc6-dev there?"
            )


def write_tools(folder: Path, nodes: Path) -> None:
    for tool in ("dcgmi", "reset", "cap", "reboot"):
        command = shlex.join([sys.executable, "-m", "resurge.rehearsal.tools", tool, str(nodes)])
        (folder / tool).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (folder / tool).chmod(0o755)
