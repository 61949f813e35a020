"""From the lines of a job's log to the cause of its failure, and what to do about it. Pure."""

import re
from collections.abc import Iterable
from typing import Literal

import msgspec

from ckpt.diagnosis import errors
from ckpt.diagnosis.errors import Clue, Weight
from ckpt.diagnosis.logs import Found
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import KernelConfig
from slurm_hooks.core.events import one_line
from slurm_hooks.core.findings import Action, Finding, Remedy
from slurm_hooks.health import kernel_messages

KEYWORDS = (*errors.KEYWORDS, "resurge: ", *map(str.lower, kernel_messages.KEYWORDS))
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
_REMEDIES = {
    Remedy.NONE: "",
    Remedy.CAP: " and cap the GPU's clocks",
    Remedy.RESET: " and reset the GPU",
    Remedy.REBOOT: " and reboot it",
    Remedy.REPLACE: " and have it repaired",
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


class _KernelsWord:
    """The gravest of the kernel's messages, and one line for each kind that is as grave."""

    def __init__(self, config: KernelConfig) -> None:
        self._judge = kernel_messages.KernelJudge(config)
        self._heard: dict[Finding, Line] = {}

    def hear(self, found: Found) -> bool:
        """Return whether the line is the kernel's."""
        message = kernel_messages.message_of(found.text)
        finding = self._judge.judge(message) if message else None
        if finding and finding.action.gravity > Action.WARN.gravity and finding not in self._heard:
            self._heard[finding] = Line(found.number, one_line(found.text))
            if len(self._heard) > _SHOWN_LINES:
                del self._heard[min(reversed(self._heard), key=lambda f: f.action.gravity)]
        return bool(message)

    def explanation(self) -> Explanation | None:
        if not self._heard:
            return None
        worst = max(self._heard, key=lambda finding: finding.action.gravity)
        lines = [line for found, line in self._heard.items() if found.verdict is worst.verdict]
        if worst.is_fault:
            advice = f"Drain the node{_REMEDIES[worst.action.remedy]}. {worst.reason}."
            return Explanation(worst.cause, "drain", None, lines, advice)
        if worst.action is Action.RESTART:
            advice = f"Run the job again; the node can stay. {worst.reason}."
            return Explanation(worst.cause, "restart_job", None, lines, advice)
        advice = f"Look for a bug in the job's GPU code, unless others meet it too. {worst.reason}."
        return Explanation(Cause.USER_ERROR, "none", None, lines, advice)


def explain(lines: Iterable[Found], config: KernelConfig) -> Explanation:
    """The last failure in the log, unless the kernel condemns the node."""
    incident, kernel, has_begun_anew = _Incident(), _KernelsWord(config), False
    for found in lines:
        if kernel.hear(found):
            continue
        text = found.text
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
    kernels = kernel.explanation()
    if kernels and (kernels.node_action != "none" or incident.clue is None):
        return kernels
    if incident.clue is None:
        return Explanation(Cause.UNKNOWN, "none", None, [], ADVICE[Cause.UNKNOWN])
    cause = incident.clue.cause
    shown = incident.lines[cause]
    rank = next((int(match[1]) for line in shown if (match := _RANK.search(line.text))), None)
    needs_a_person = not cause.worth_retrying or cause in (Cause.STORAGE, Cause.NUMERICS)
    return Explanation(
        cause, "none" if needs_a_person else "restart_job", rank, shown, ADVICE[cause]
    )
