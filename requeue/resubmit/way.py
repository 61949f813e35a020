"""How an attempt can be brought back, if it can. Pure."""

from enum import Enum, auto

from ckpt.runs.history import History
from slurm_hooks.core.events import Attempt, Kind
from slurm_hooks.slurm.model import Job


class ResumeMethod(Enum):
    NONE_NEEDED = auto()
    IMPOSSIBLE = auto()
    HURRY = auto()  # it is requeued already, so only its wait is left to lift
    REQUEUE = auto()
    RESUBMIT = auto()


def choose_resume_method(
    attempt: Attempt, job: Job | None, history: History, recorded: bool, is_headless: bool = False
) -> tuple[ResumeMethod, str]:
    """`job` is None if Slurm has forgotten it; `recorded` if it came from `resurge sbatch`.

    A headless job is RUNNING, but has lost the node that ran its script.
    """
    name, verdict = f"job {attempt.job}", history.verdict(attempt)
    if history.last(Kind.CANCELLED) or (job and job.state == "CANCELLED"):
        return ResumeMethod.IMPOSSIBLE, f"the run of {name} was cancelled; submit it anew to go on"
    if successor := history.successors.get(attempt.job):
        return ResumeMethod.NONE_NEEDED, f"{name} has come back already, as job {successor}"
    if job and job.restarts > attempt.restarts:
        return ResumeMethod.HURRY, f"{name} is requeued already"
    if job is None and any(a.job == attempt.job and a > attempt for a in history.attempts):
        return ResumeMethod.NONE_NEEDED, f"{name} has come back already"
    is_headless = is_headless and job is not None and job.running
    if verdict and verdict.kind is Kind.FINISHED and not (is_headless or (job and job.cut_short)):
        return ResumeMethod.NONE_NEEDED, f"{name} has finished"
    if job and not job.batch:
        return ResumeMethod.IMPOSSIBLE, f"{name} is interactive; start it again by hand"
    if job and job.heterogeneous:
        return ResumeMethod.IMPOSSIBLE, f"{name} is heterogeneous; submit it again by hand"
    if job and job.state == "COMPLETING" and not job.cut_short:
        return (
            ResumeMethod.NONE_NEEDED,
            f"Slurm is ending {name}, perhaps by scancel, so it is left alone",
        )
    is_leaving = is_headless or (verdict and verdict.kind is Kind.INTERRUPTED)
    if job and not job.ended and not is_leaving:
        return ResumeMethod.NONE_NEEDED, f"{name} is still {job.state.lower()}"
    if recorded:
        # A headless job never ends by itself, and cancelling it would cancel the run.
        return (
            (ResumeMethod.REQUEUE, "requeued")
            if is_headless
            else (ResumeMethod.RESUBMIT, "resubmitted")
        )
    if job is None:
        return (
            ResumeMethod.IMPOSSIBLE,
            f"Slurm has forgotten {name}; submit it again, with `resurge sbatch`",
        )
    if not job.requeueable:
        return (
            ResumeMethod.IMPOSSIBLE,
            f"{name} may not be requeued; use --requeue or `resurge sbatch`",
        )
    return ResumeMethod.REQUEUE, "requeued"
