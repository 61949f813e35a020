"""From the lines of a job's log to the cause of its failure, and what to do about it. Pure."""

import re
from collections.abc import Iterable
from typing import Literal

import msgspec

from ckpt.diagnosis import errors
from ckpt.diagnosis.errors import Clue, Weight
from ckpt.diagnosis.logs import Found
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import one_line
from slurm_hooks.core.findings import Verdict
from slurm_hooks.health.xids import judge_kernel_line

KEYWORDS = (*errors.KEYWORDS, "resurge: ", "nvrm")
# A job that wrote so many ordinary lines after an error had got over it.
_LINES_UNTIL_FORGOTTEN = 200
_SHOWN_LINES = 5
_END_OF_JOB = "*** JOB "
_NEVER_FROM_A_KILL = (Cause.GPU_OOM, Cause.GPU_FAULT, Cause.STORAGE, Cause.NUMERICS)
_RANK = re.compile(r"\b[Rr]ank ?(\d{1,9})\b")
_LAUNCHERS_VERDICT = re.compile(rf"resurge: .* \[({'|'.join(cause.value for cause in Cause)})\]$")

ADVICE = {
    Cause.USER_ERROR: "Mend the script or its input; another attempt would fail in the same way.",
    Cause.GPU_OOM: "Use a smaller micro-batch, activation checkpointing or more sharding.",
    Cause.HOST_OOM: "Ask for more --mem, or use fewer DataLoader workers and less prefetching.",
    Cause.GPU_FAULT: "Run it again on other nodes, and have an admin read that node's kernel log.",
    Cause.NETWORK: "Run it again. If the same hosts appear, have an admin check their links.",
    Cause.COLLECTIVE_TIMEOUT: "One rank came late or never. `resurge run` names it, by its stack.",
    Cause.HANG: "See the odd rank's stack. Put long stretches inside `checkpointer.phase()`.",
    Cause.STRAGGLER: "Have an admin check that node's clocks and cooling, or keep --spares.",
    Cause.RESIZED: "Nothing is wrong: the job changed its size.",
    Cause.PEER_DIED: "Another rank died first, and this log does not say why; look in its log.",
    Cause.RENDEZVOUS: "Check that all nodes start, and reach the same free address and port.",
    Cause.STORAGE: "Make room, raise the quota or have the file system mended, and resume.",
    Cause.NUMERICS: "Go on from an earlier checkpoint, with a lower rate or clipped gradients.",
    Cause.PREEMPTED: "Run it again. With `resurge sbatch` it saves and comes back by itself.",
    Cause.TIME_LIMIT: "Ask for more --time, or let `resurge sbatch` save it and bring it back.",
    Cause.NODE_FAILURE: "Run it again; `sinfo -R` says what became of the node.",
    Cause.CANCELLED: "Someone ended the job; `sacct -j JOB -o State%30` says who.",
    Cause.SIGNAL: "A signal or a requeue ended the job; run it again if it has not come back.",
    Cause.UNKNOWN: "The log names no cause. Try `sacct -j JOB`, and the nodes' kernel logs.",
}


class Line(msgspec.Struct):
    number: int
    text: str


class Explanation(msgspec.Struct):
    cause: Cause
    node_action: Literal["none", "restart_job", "drain"]
    rank: int | None
    lines: list[Line]
    advice: str


class _Incident:
    """One failure, and all that followed from it. A log may hold several attempts."""

    def __init__(self) -> None:
        self.clue: Clue | None = None
        self.lines: dict[Cause, list[Line]] = {}
        self.passed = 0
        self.is_killed = self.is_judged = self.job_has_ended = False

    def is_over_by(self, clue: Clue, found: Found) -> bool:
        """Whether that clue belongs to a later failure."""
        if found.passed - self.passed > _LINES_UNTIL_FORGOTTEN:
            return clue.weight >= Weight.ENDING or errors.is_slurms_word(found.text)
        if self.job_has_ended and _END_OF_JOB in found.text:
            return True
        return self.is_killed and clue.cause in _NEVER_FROM_A_KILL

    def add(self, clue: Clue, found: Found, *, is_verdict: bool) -> None:
        line = Line(found.number, one_line(found.text))
        is_heard = clue.cause in (Cause.HOST_OOM, Cause.NODE_FAILURE) or not self.is_killed
        is_slurms = errors.is_slurms_word(line.text)
        outweighs = self.clue is None or clue.weight > self.clue.weight
        if is_verdict or (outweighs and (is_heard or is_slurms) and not self.is_judged):
            self.clue = clue
        shown = self.lines.setdefault(clue.cause, [])
        shown[_SHOWN_LINES - 1 :] = shown[_SHOWN_LINES - 1 :] or [line]
        self.passed = found.passed
        self.job_has_ended |= _END_OF_JOB in found.text
        self.is_killed |= is_slurms
        self.is_judged |= is_verdict


def explain(lines: Iterable[Found]) -> Explanation:
    """The last failure in the log."""
    incident, xids, has_begun_anew = _Incident(), list[Line](), False
    for found in lines:
        number, _, text = found
        if finding := judge_kernel_line(text, ()):
            if finding.verdict is Verdict.FAULTY and len(xids) < _SHOWN_LINES:
                xids.append(Line(number, one_line(text)))
            continue
        has_begun_anew |= "resurge: restored step" in text
        verdict = _LAUNCHERS_VERDICT.search(text)
        clue = Clue(Cause(verdict[1]), Weight.PRECISE) if verdict else errors.read_clue(text)
        if not clue:
            continue
        if has_begun_anew or (incident.is_judged if verdict else incident.is_over_by(clue, found)):
            incident = _Incident()
        incident.add(clue, found, is_verdict=bool(verdict))
        has_begun_anew = bool(verdict and "resurge: restart " in text)
    # Only the node's own evidence drains it, never a job's word.
    if xids:
        return Explanation(
            Cause.GPU_FAULT, "drain", None, xids, "Drain the node, and mend its GPU."
        )
    if incident.clue is None:
        return Explanation(Cause.UNKNOWN, "none", None, [], ADVICE[Cause.UNKNOWN])
    cause = incident.clue.cause
    shown = incident.lines[cause]
    rank = next((int(match[1]) for line in shown if (match := _RANK.search(line.text))), None)
    needs_a_person = not cause.worth_retrying or cause in (Cause.STORAGE, Cause.NUMERICS)
    return Explanation(
        cause, "none" if needs_a_person else "restart_job", rank, shown, ADVICE[cause]
    )
