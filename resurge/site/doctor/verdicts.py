"""Builds the doctor's findings."""

from slurm_hooks.core.findings import Finding, Verdict


def finding(
    subject: str,
    check: str,
    reading: object,
    is_ok: bool,
    advice: str,
    otherwise: Verdict = Verdict.FAULTY,
) -> Finding:
    """Return a healthy finding if `is_ok`, and else one with `otherwise` and the advice."""
    if is_ok:
        return Finding(Verdict.HEALTHY, subject, check, str(reading))
    return Finding(otherwise, subject, check, str(reading), advice=advice)


def unchecked(subject: str, check: str, reason: object, advice: str = "") -> Finding:
    """Return the finding for a check that could not be made."""
    return Finding(Verdict.COULD_NOT_CHECK, subject, check, str(reason), advice=advice)
