"""Judges the settings that resurge.conf makes, and preemption's. rules.py judges the others."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from resurge.site.doctor.rules import MIN_SAVE_SECONDS
from resurge.site.doctor.verdicts import finding
from resurge.site.files import HOOKS, hook_path
from resurge.site.slurm_conf import preemption_signal
from slurm_hooks.core.findings import Finding, Verdict
from slurm_hooks.slurm.model import SlurmSettings
from slurm_hooks.slurm.settings import Preemptible, parse_version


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
            yield finding(*about, grace >= MIN_SAVE_SECONDS, advice, Verdict.WARNING)
