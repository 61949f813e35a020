"""Checks of this host's files."""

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

from resurge.site.doctor.verdicts import finding, unchecked
from resurge.site.files import HOOKS, hook_path
from resurge.site.install import plan_install, receipt_path
from resurge.site.slurm_conf import (
    FRAGMENT,
    add_include_command,
    overridden_keys,
    remove_include_command,
)
from resurge.site.target import Target, format_version, resurge_command
from slurm_hooks.core.config import Config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.files import read_secret
from slurm_hooks.core.findings import Finding, Verdict

_TRIAL_SECONDS = 60


def check_files(target: Target) -> Iterator[Finding]:
    """They must be what an install would write now, for this Slurm and this slurm.conf."""
    changes = plan_install(target)
    stale = [change.path.name for change in changes if change.path != receipt_path(target.config)]
    reading = (
        f"out of date: {', '.join(stale)}"
        if stale
        else f"for Slurm {format_version(target.version)}"
    )
    advice = f"{resurge_command('install')} && scontrol reconfigure"
    yield finding("install", "files", reading, not stale, advice)


def judge_include(target: Target) -> Finding:
    site, conf = target.site, target.slurm_conf
    commands = [add_include_command(conf), "scontrol reconfigure"]
    if not site.including_file:
        problem = "is missing"
        commands.insert(0, "Once every node has the hooks:")
    else:
        problem = ""
        commands.insert(0, remove_include_command(site.including_file))
        if keys := overridden_keys(site, target.version, target.config):
            problem = f"comes before {', '.join(keys)}, and so has no say"
        elif site.is_configless and site.included_as != FRAGMENT:
            problem = "has a path, so configless Slurm does not ship the file"
    advice = "Run this on slurmctld's host." if target.has_cached_conf else "\n".join(commands)
    return finding(
        "install", "Include line", problem or f"in {site.including_file}", not problem, advice
    )


def try_hooks(target: Target) -> Iterator[Finding]:
    """With no environment, but for the name that Slurm gives the health check."""

    def rehearse(key: str) -> list[Finding]:
        is_named = key == "HealthCheckProgram" and target.nodes
        return _try_hook(target, key, {"SLURMD_NODENAME": target.nodes[0]} if is_named else {})

    with ThreadPoolExecutor() as pool:
        for findings in pool.map(rehearse, HOOKS):
            yield from findings


def _try_hook(target: Target, key: str, environment: dict[str, str]) -> list[Finding]:
    hook, found, problem = hook_path(key, target.config), [], ""
    try:
        done = subprocess.run(
            [hook, "--trial"],
            env=environment,
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TRIAL_SECONDS,
        )
        if done.returncode:
            said = os.fsdecode(done.stderr).strip().rpartition("\n")[2]
            problem = said or f"exit code {done.returncode}"
        else:
            found = msgspec.json.decode(done.stdout, type=list[Finding])
    except (OSError, subprocess.TimeoutExpired, msgspec.DecodeError) as error:
        problem = str(error)
    advice = resurge_command("install")
    if "no node called" in problem:
        advice = "Under `node` in the config, give this node's NodeName as `name`."
    elif re.search(r"\b(scontrol|sinfo)\b", problem):
        advice = (
            "A hook has no PATH and no SLURM_CONF. Under `slurm` in the config:\n"
            f'bin_dir: "{target.config_values.get("slurm.bin_dir", "")}"\nconf: "{target.slurm_conf}"'
        )
    reading = problem or "runs in an empty environment"
    return [finding("hooks", hook.name, reading, not problem, advice), *found]


def check_permissions(target: Target) -> Iterator[Finding]:
    """Root runs these files, and so does each user, for whom the controller starts a child."""
    code = [Path(sys.executable), Path(sys.prefix), Path(__file__).parents[2]]
    paths = [target.config, *code, *(hook_path(key, target.config) for key in HOOKS)]
    paths += [path.resolve() for path in paths]
    along = sorted({part for path in paths for part in (path, *path.parents) if part.exists()})
    owners = {0, target.config.stat().st_uid if os.geteuid() else 0}
    open_to_others = [path for path in along if _others_may_write(path.stat(), owners)]
    yield _about_paths(
        "writable by others", open_to_others, ["chown root", "chmod go-w"], Verdict.WARNING
    )
    if os.geteuid() == 0:
        closed = [path for path in along if not path.stat().st_mode & _needed_by_users(path)]
        yield _about_paths("closed to users", closed, ["chmod o+rX"], Verdict.FAULTY)


def _others_may_write(status: os.stat_result, owners: set[int]) -> bool:
    writers = stat.S_IWOTH | stat.S_IWGRP * (status.st_gid != 0)
    is_sticky = stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_ISVTX
    return status.st_uid not in owners or bool(status.st_mode & writers and not is_sticky)


def _needed_by_users(path: Path) -> int:
    return stat.S_IXOTH if path.is_dir() else stat.S_IROTH


def _about_paths(check: str, paths: Sequence[Path], mends: list[str], verdict: Verdict) -> Finding:
    names = shlex.join(map(str, paths))
    lines = ["Install Resurge under /opt and /etc, or:", *(f"{mend} {names}" for mend in mends)]
    return finding("install", check, names or "nothing", not paths, "\n".join(lines), verdict)


def check_secrets(config: Config, is_controller: bool) -> Iterator[Finding]:
    secrets = {
        "redis.password_file": config.redis.password_file,
        "alerts.token_file": config.alerts.token_file,
        "notify.urls_file": config.notify.urls_file * is_controller,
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
        mend = f"chmod 600 {shlex.quote(path)}"
        advice = mend if Path(path).exists() else f"Copy it to this host, and then:\n{mend}"
        yield finding("config", key, problem or "private", not problem, advice)
