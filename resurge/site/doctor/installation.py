"""Checks the files that are installed on this host."""

import os
import re
import shlex
import stat
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from resurge.site import slurm_conf
from resurge.site.doctor.verdicts import finding, unchecked
from resurge.site.files import HOOKS, hook_path
from resurge.site.install import plan_install, receipt_path
from resurge.site.target import InstallTarget, format_version, resurge_command
from slurm_hooks.core.config import Config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import one_line
from slurm_hooks.core.files import read_secret
from slurm_hooks.core.findings import Finding, Verdict

_IMPORT_TIMEOUT = 300  # torch, from a cold network file system
_HOOK_TIMEOUT = 60


def check_files(target: InstallTarget) -> Iterator[Finding]:
    """Check that the files are what an install would write now, for this Slurm and slurm.conf."""
    changes = plan_install(target)
    stale = [change.path.name for change in changes if change.path != receipt_path(target.config)]
    reading = f"for Slurm {format_version(target.version)}"
    if stale:
        reading = f"out of date: {', '.join(stale)}"
    advice = f"{resurge_command('install')} && scontrol reconfigure"
    yield finding("install", "files", reading, not stale, advice)


def judge_include(target: InstallTarget) -> Finding:
    """Check that slurm.conf includes resurge.conf, and that nothing overrides it."""
    site = target.site
    commands = [slurm_conf.add_include_command(target.slurm_conf), "scontrol reconfigure"]
    if not site.including_file:
        problem = "is missing"
        commands.insert(0, "Once every node has the hooks:")
    else:
        problem = ""
        commands.insert(0, slurm_conf.remove_include_command(site.including_file))
        if keys := slurm_conf.overridden_keys(site, target.version, target.config):
            problem = f"comes before {', '.join(keys)}, which overrides it"
        elif site.is_configless and site.included_as != slurm_conf.FRAGMENT:
            problem = "has a path, so configless Slurm does not ship the file"
    advice = "Run this on slurmctld's host." if target.has_cached_conf else "\n".join(commands)
    reading = problem or f"in {site.including_file}"
    return finding("install", "Include line", reading, not problem, advice)


def try_hooks(target: InstallTarget) -> Iterator[Finding]:
    """Run each hook with --trial, in the nearly empty environment that Slurm gives it."""

    def run_hook(key: str) -> list[Finding]:
        nodes = target.local_nodes if key == "HealthCheckProgram" else []
        return _try_hook(target, key, {"SLURMD_NODENAME": nodes[0]} if nodes else {})

    with ThreadPoolExecutor() as pool:
        for findings in pool.map(run_hook, HOOKS):
            yield from findings


def _try_hook(target: InstallTarget, key: str, environment: dict[str, str]) -> list[Finding]:
    hook, found, problem = hook_path(key, target.config), [], ""
    try:
        done = subprocess.run(
            [hook, "--trial"],
            env=environment,
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_HOOK_TIMEOUT,
        )
        if done.returncode:
            last_line = os.fsdecode(done.stderr).strip().rpartition("\n")[2]
            problem = last_line or f"exit code {done.returncode}"
        else:
            found = msgspec.json.decode(done.stdout, type=list[Finding])
    except (OSError, subprocess.TimeoutExpired, msgspec.DecodeError) as error:
        problem = str(error)
    advice = resurge_command("install")
    if "no node called" in problem:
        advice = "Under `node` in the config, give this node's NodeName as `name`."
    elif re.search(r"\b(scontrol|sinfo)\b", problem):
        bin_dir = target.config_values.get("slurm.bin_dir", "")
        advice = "A hook has no PATH and no SLURM_CONF. Under `slurm` in the config:\n"
        advice += f'bin_dir: "{bin_dir}"\nconf: "{target.slurm_conf}"'
    reading = problem or "runs in an empty environment"
    return [finding("hooks", hook.name, reading, not problem, advice), *found]


def check_permissions(target: InstallTarget) -> Iterator[Finding]:
    """Check that only root can change the files, and that users can read them."""
    # Root runs them, and so does each job's owner, as whom the controller starts a helper.
    code = [Path(sys.executable), Path(sys.prefix), Path(__file__).parents[2]]
    paths = [target.config, *code, *(hook_path(key, target.config) for key in HOOKS)]
    paths += [path.resolve() for path in paths]
    parts = sorted({part for path in paths for part in (path, *path.parents) if part.exists()})
    owners = {0, target.config.stat().st_uid if os.geteuid() else 0}
    unsafe = [path for path in parts if _others_may_write(path.stat(), owners)]
    yield _judge_paths("writable by others", unsafe, ["chown root", "chmod go-w"], Verdict.WARNING)
    if os.geteuid() == 0:
        closed = [path for path in parts if not _others_may_read(path)]
        yield _judge_paths("closed to users", closed, ["chmod o+rX"], Verdict.FAULTY)


def _others_may_write(status: os.stat_result, owners: set[int]) -> bool:
    writers = stat.S_IWOTH | (stat.S_IWGRP if status.st_gid != 0 else 0)
    is_sticky = stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_ISVTX
    return status.st_uid not in owners or bool(status.st_mode & writers and not is_sticky)


def _others_may_read(path: Path) -> bool:
    return bool(path.stat().st_mode & (stat.S_IXOTH if path.is_dir() else stat.S_IROTH))


def _judge_paths(check: str, paths: Sequence[Path], fixes: list[str], verdict: Verdict) -> Finding:
    names = shlex.join(map(str, paths))
    lines = ["Install Resurge under /opt and /etc, or:", *(f"{fix} {names}" for fix in fixes)]
    return finding("install", check, names or "nothing", not paths, "\n".join(lines), verdict)


def check_test_python(config: Config) -> Iterator[Finding]:
    """Check node_tests.python, where this host has it. Only the nodes need it."""
    python, key = Path(config.node_tests.python or sys.executable), "node_tests.python"
    if not (config.node_tests.python or config.node_tests.when_idle):
        return
    if not python.exists():
        advice = "The nodes need it. `resurge burn-in NODE --duration=1s` tries it on one."
        yield finding(
            "config", key, f"{python} is not on this host", False, advice, Verdict.WARNING
        )
        return
    parts = {part for path in (python, python.resolve()) for part in (path, *path.parents)}
    unsafe = sorted(part for part in parts if _others_may_write(part.stat(), {0, os.geteuid()}))
    if unsafe:  # and so it is not run
        advice = (
            f"Root runs it. Choose another, or:\nchown root {unsafe[0]}; chmod go-w {unsafe[0]}"
        )
        yield finding("config", key, f"others can write to {unsafe[0]}", False, advice)
        return
    argv = [str(python), "-I", "-c", "import resurge.preflight.device_checks"]
    try:
        done = subprocess.run(
            argv, cwd="/", capture_output=True, text=True, timeout=_IMPORT_TIMEOUT
        )
    except (OSError, subprocess.TimeoutExpired) as failure:
        done = subprocess.CompletedProcess(argv, 1, stderr=str(failure))
    error = one_line(done.stderr.strip().rpartition("\n")[2])
    advice = f"Set {key} to a Python that has PyTorch and this release of Resurge."
    reading = f"{python}: {error}" if done.returncode else f"{python} has PyTorch"
    yield finding("config", key, reading, not done.returncode, advice)


def check_secrets(config: Config, is_controller: bool) -> Iterator[Finding]:
    """Check that each secret file that the config names exists and is private."""
    secrets = {
        "redis.password_file": config.redis.password_file,
        "alerts.token_file": config.alerts.token_file,
        "notify.urls_file": config.notify.urls_file if is_controller else "",
    }
    for key, path in ((key, path) for key, path in secrets.items() if path):
        if Path(path).exists() and not os.access(path, os.R_OK):
            yield unchecked("config", key, f"cannot read {path}", "Run this as root.")
            continue
        problem = ""
        try:
            read_secret(path, key)
        except ResurgeError as error:
            problem = str(error).rpartition(";")[0]
        fix = f"chmod 600 {shlex.quote(path)}"
        advice = fix if Path(path).exists() else f"Copy it to this host, and then:\n{fix}"
        yield finding("config", key, problem or "private", not problem, advice)
