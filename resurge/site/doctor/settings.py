"""Judges the settings of the running Slurm, with pure functions."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from resurge.site.doctor.verdicts import finding
from resurge.site.files import HOOKS, hook_path
from resurge.site.slurm_conf import preemption_signal
from slurm_hooks.core.config import Config
from slurm_hooks.core.events import EXIT_INTERRUPTED
from slurm_hooks.core.findings import Finding, Verdict
from slurm_hooks.core.hostlist import expand_ranges
from slurm_hooks.node.hooks import HOOK_TIMEOUTS
from slurm_hooks.slurm.model import SlurmSettings
from slurm_hooks.slurm.settings import Preemptible, parse_version

_MIN_SAVE_SECONDS = 30  # a large state needs more
_MIN_REBOOT_SECONDS = 600
_MAX_SLURMD_TIMEOUT = 300


def judge_fragment(settings: SlurmSettings, config: Path) -> Iterator[Finding]:
    """Check that the running Slurm has the settings from resurge.conf."""
    advice = "Once slurm.conf ends with the Include line:\nscontrol reconfigure"
    for key in HOOKS:
        is_ours = str(hook_path(key, config)) in settings.all(key)
        yield finding("Slurm", key, settings[key] or "not set", is_ours, advice)
    key, flag = preemption_signal(parse_version(settings["SLURM_VERSION"]) or (0, 0))
    for name, wanted in (("PrologFlags", "deferbatch"), (key, flag)):
        is_set = wanted in settings.flags(name)
        yield finding("Slurm", name, settings[name] or "not set", is_set, advice, Verdict.WARNING)


def judge_settings(settings: SlurmSettings, config: Config) -> Iterator[Finding]:
    """Check the other slurm.conf settings that recovery depends on."""

    def judge(
        key: str, is_ok: bool, why: str, value: object, verdict: Verdict = Verdict.WARNING
    ) -> Finding:
        advice = f"{why} In slurm.conf:\n{key}={value}" if value else f"{why} Remove {key}."
        return finding("Slurm", key, settings[key] or "not set", is_ok, advice, verdict)

    def at_least(key: str, seconds: float, why: str, *, zero_is_endless: bool = False) -> Finding:
        value = settings.number(key)
        is_ok = value is None or value >= seconds or (zero_is_endless and not value)
        return judge(key, is_ok, why, math.ceil(seconds))

    def without(key: str, flag: str, why: str) -> Iterator[Finding]:
        if flag in settings.flags(key):
            rest = [other for other in settings[key].split(",") if other.lower() != flag]
            yield judge(key, False, why, ",".join(rest))

    why = "Slurm forgets a job before a late fault on its node can get it resubmitted."
    min_age = max(config.controller.late_fault_window, 10 * config.controller.poll_interval)
    yield at_least("MinJobAge", min_age, why, zero_is_endless=True)
    yield at_least("KillWait", _MIN_SAVE_SECONDS, "A job that gets TERM has little time to save.")
    why = "Arrays, and jobs from plain sbatch, cannot be requeued without --requeue."
    yield judge("JobRequeue", settings["JobRequeue"] != "0", why, 1)

    timeout = settings.number("SlurmdTimeout") or 0
    why = "A job with a dead node waits this long to be resubmitted, and with 0 for ever."
    verdict = Verdict.WARNING if timeout else Verdict.FAULTY
    yield judge("SlurmdTimeout", 0 < timeout <= _MAX_SLURMD_TIMEOUT, why, 120, verdict)

    why = f"Slurm would hold each interrupted job, which exits with {EXIT_INTERRUPTED}."
    held = _exit_codes(settings["RequeueExitHold"])
    others = ",".join(str(code) for code in held if code != EXIT_INTERRUPTED)
    yield judge("RequeueExitHold", EXIT_INTERRUPTED not in held, why, others, Verdict.FAULTY)

    why = "Slurm may kill a hook that waits for a slow driver, and then drains the node."
    hooks = {"PrologTimeout": "prolog", "EpilogTimeout": "epilog", "PrologEpilogTimeout": "epilog"}
    for key in filter(settings.all, hooks):
        yield at_least(key, HOOK_TIMEOUTS[hooks[key]] + 5, why)
    if config.recovery.reboot:
        why, program = "recovery.reboot is on.", settings["RebootProgram"]
        yield judge("RebootProgram", bool(program), why, "/usr/sbin/reboot", Verdict.FAULTY)
        why = "Slurm gives up on a node that takes longer to reboot."
        yield at_least("ResumeTimeout", _MIN_REBOOT_SECONDS, why)

    why = "A script may start while another node's prolog rejects its job."
    yield from without("PrologFlags", "nohold", why)
    why = "Slurm may remove the jobs that wait for an interrupted run."
    yield from without("DependencyParameters", "kill_invalid_depend", why)
    yield from without("SchedulerParameters", "kill_invalid_depend", why)
    why = "A job's processes can outlive it, and keep their GPUs."
    yield judge("ProctrackType", "cgroup" in settings["ProctrackType"], why, "proctrack/cgroup")
    why = "Without slurmdbd, a job that ends while no controller runs needs `resurge resume`."
    key = "AccountingStorageType"
    yield judge(key, "slurmdbd" in settings[key], why, "accounting_storage/slurmdbd")


def judge_grace(preemptibles: Iterable[Preemptible]) -> Iterator[Finding]:
    """Check that each preemptible partition or QOS leaves a job time to save."""
    for kind, name, mode, grace in preemptibles:
        if "REQUEUE" in mode or "CANCEL" in mode:
            line = (
                f"sacctmgr modify qos {name} set GraceTime=120"
                if kind == "QOS"
                else f"Add to the line PartitionName={name} in slurm.conf:\nGraceTime=120"
            )
            advice = f"A preempted job has little time to save.\n{line}"
            about = "Slurm", f"GraceTime of {kind} {name}", f"{grace} sec"
            yield finding(*about, grace >= _MIN_SAVE_SECONDS, advice, Verdict.WARNING)


def _exit_codes(listed: str) -> list[int]:
    with suppress(ValueError):
        return list(map(int, expand_ranges(listed)))
    return []
