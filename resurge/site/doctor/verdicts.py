"""The shape of the doctor's findings."""

from slurm_hooks.core.findings import Finding, Verdict


def finding(
    subject: str,
    check: str,
    reading: object,
    is_well: bool,
    advice: str,
    otherwise: Verdict = Verdict.FAULTY,
) -> Finding:
    if is_well:
        return Finding(Verdict.HEALTHY, subject, check, str(reading))
    return Finding(otherwise, subject, check, str(reading), advice=advice)


def unchecked(subject: str, check: str, why: object, advice: str = "") -> Finding:
    return Finding(Verdict.COULD_NOT_CHECK, subject, check, str(why), advice=advice)
