"""Writes the support bundle: a tarball of what a hardware ticket needs."""

import io
import tarfile
import time
from collections import deque
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from slurm_hooks.core.config import Config
from slurm_hooks.core.files import with_io_timeout
from slurm_hooks.core.findings import Finding, Verdict
from slurm_hooks.health.kernel_log import KernelLog
from slurm_hooks.health.probes import OnIdle, Probe, collect, is_installed, run_program
from slurm_hooks.node.check import CheckResult
from slurm_hooks.node.state import read_journal, run_dir
from slurm_hooks.slurm.model import Node

_KEPT_BUNDLES = 20
_KERNEL_LINES = 5000
_REPORT_TIMEOUT_SECONDS = 60
# They give serial numbers and firmware versions.
_REPORTS = {
    "nvidia-smi.txt": "nvidia-smi -q",
    "amd-smi.txt": "amd-smi static",
    "ibstat.txt": "ibstat",
}


def write_support_bundle(config: Config, result: CheckResult, node: Node, on_idle: OnIdle) -> str:
    """Write a bundle, and return a sentence that says where it is or why there is none."""

    def report(name: str, command: str) -> Probe:
        def run() -> list[Finding]:
            output = run_program(command, node.name).output
            return [Finding(Verdict.HEALTHY, "evidence", name, output)]

        return Probe("evidence", name, run, _REPORT_TIMEOUT_SECONDS)

    probes = [report(*entry) for entry in _REPORTS.items() if is_installed(entry[1])]
    reports = collect(probes, run_dir(config.node), on_idle)
    files = {found.check: found.reading.encode() for found in reports if isinstance(found, Finding)}
    faults = "".join(f"{found.reason}\n" for found in result.findings if found.is_fault)
    files |= {
        "summary.txt": f"{node.name}: {node.fault}\n\n{faults}".encode(),
        "findings.json": _json(result.findings),
        "slurm.json": _json(node),
        "events.json": _json(read_journal(config.node, node.name)),
        "kernel.txt": _kernel_lines(config.node.path(config.node.kernel_log)),
    }
    directory = config.node.path(config.node.state_dir) / "evidence"
    if path := with_io_timeout(lambda: _write(directory, node.name, files)):
        return f"the support bundle for a hardware ticket is in {path}"
    return f"cannot write a support bundle to {directory}; check node.state_dir"


def _json(content: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(content))


def _kernel_lines(path: Path) -> bytes:
    lines: deque[bytes] = deque(maxlen=_KERNEL_LINES)
    with suppress(OSError), closing(KernelLog(path)) as kernel_log:
        for text in kernel_log.new_text():
            lines.extend(text.splitlines(keepends=True))
    return b"".join(lines)


def _write(directory: Path, node: str, files: dict[str, bytes]) -> Path:
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # the kernel log is not for everyone
    name = f"{node}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}"
    with tarfile.open(path := directory / f"{name}.tar.gz", "w:gz") as bundle:
        for file, content in files.items():
            entry = tarfile.TarInfo(f"{name}/{file}")
            entry.size, entry.mtime = len(content), int(time.time())
            bundle.addfile(entry, io.BytesIO(content))
    for old in sorted(directory.glob(f"{node}-*.tar.gz"))[:-_KEPT_BUNDLES]:
        old.unlink()
    return path
