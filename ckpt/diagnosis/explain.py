"""From the lines of a job's log to the cause of its failure, and what to do about it. Pure."""

import re
from collections.abc import Iterable
from typing import Literal

import msgspec

from ckpt.diagnosis import classify, rules
from ckpt.diagnosis.classify import Evidence, MatchedLine
from ckpt.diagnosis.rules import Classification, Priority
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import KernelConfig
from slurm_hooks.core.events import one_line
from slurm_hooks.core.findings import Action, Finding, Remedy
from slurm_hooks.health import kernel_log

_WORDS = (*rules.KEYWORDS, "resurge: ", *map(str.lower, kernel_log.KEYWORDS))
# Each costs a pass over the log, so one that holds another is left out.
KEYWORDS = tuple(word for word in _WORDS if not any(w != word and w in word for w in _WORDS))
# A job that wrote so many ordinary lines after an error had got over it.
_LINES_UNTIL_FORGOTTEN = 200
# So had one that went on training. The other ranks can still report the step that one died in.
_STEPS_UNTIL_FORGOTTEN = 2
_STEP = re.compile(r"(?:step|iter(?:ation)?s?|batch|epoch)\W{1,12}(\d[\d.]*)|\| *(\d+)/\d")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PROCESS_ENDED = re.compile(r"exited with exit code|closing signal|failed \(exitcode")
_SHOWN_LINES = 5
_END_OF_JOB = "*** JOB "
_NEVER_FROM_A_KILL = (Cause.GPU_OOM, Cause.GPU_FAULT, Cause.STORAGE, Cause.NUMERICS)
_RANK = re.compile(r"\b[Rr]ank ?(\d{1,9})\b")
_LAUNCHER_RESULT = re.compile(rf"resurge: .* \[({'|'.join(cause.value for cause in Cause)})\]$")
_LAUNCHER_ACTION = re.compile(r"resurge: (restart|waiting|failed|attempt|restored step|)")

ADVICE = {
    Cause.USER_ERROR: "Mend the script or its input; another attempt would fail in the same way.",
    Cause.GPU_OOM: "Use a smaller micro-batch, activation checkpointing or more sharding.",
    Cause.HOST_OOM: "Ask for more --mem, or use fewer DataLoader workers and less prefetching.",
    Cause.GPU_FAULT: "Run it again on other nodes, and have an admin read that node's kernel log.",
    Cause.NETWORK: (
        "Run it again; `resurge run` waits out an outage. "
        "If the same hosts appear, have an admin check their links."
    ),
    Cause.COLLECTIVE_TIMEOUT: "One rank came late or never. `resurge run` names it, by its stack.",
    Cause.HANG: "See the odd rank's stack. Put long stretches inside `checkpointer.phase()`.",
    Cause.STRAGGLER: "Have an admin check that node's clocks and cooling, or keep --spares.",
    Cause.RESIZED: "Nothing is wrong: the job changed its size.",
    Cause.PEER_DIED: "Another rank died first, and this log does not say why; look in its log.",
    Cause.RENDEZVOUS: (
        "Run it again. If it repeats, check that all nodes start, "
        "and reach the same free address and port."
    ),
    Cause.STORAGE: (
        "Run it again; `resurge run` waits out an outage of the file system. "
        "Keep compile caches on a local disk."
    ),
    Cause.NUMERICS: "Go on from an earlier checkpoint, with a lower rate or clipped gradients.",
    Cause.PREEMPTED: "Run it again. With `resurge sbatch` it saves and comes back by itself.",
    Cause.TIME_LIMIT: "Ask for more --time, or let `resurge sbatch` save it and bring it back.",
    Cause.NODE_FAILURE: "Run it again; `sinfo -R` says what became of the node.",
    Cause.CANCELLED: "Someone ended the job; `sacct -j JOB -o State%30` says who.",
    Cause.SIGNAL: "A signal or a requeue ended the job; run it again if it has not come back.",
    Cause.UNKNOWN: "The log names no cause. Try `sacct -j JOB`, and the nodes' kernel logs.",
}
_ADVICE_FOR_A_FULL_DISK = "Make room, raise the quota or have the file system mended, and resume."
_REMEDIES = {
    Remedy.NONE: "",
    Remedy.CAP: " and cap the GPU's clocks",
    Remedy.RESET: " and reset the GPU",
    Remedy.REBOOT: " and reboot it",
    Remedy.REPLACE: " and have it repaired",
}


class QuotedLine(msgspec.Struct):
    number: int
    text: str


class Explanation(msgspec.Struct):
    cause: Cause
    node_action: Literal["none", "restart_job", "drain"]
    rank: int | None
    lines: list[QuotedLine]
    advice: str


class _LoggedFailure:
    """One failure, and all that followed from it. A log may hold several attempts."""

    def __init__(self) -> None:
        self.best: Evidence | None = None
        self.lines: dict[Cause, list[QuotedLine]] = {}
        self.passed = 0
        self.launchers_action = ""
        self.is_killed = self.is_judged = self.job_has_ended = self.has_lost_a_process = False
        self._later_steps: set[tuple[object, ...]] = set()

    @property
    def was_survived(self) -> bool:
        return len(self._later_steps) >= _STEPS_UNTIL_FORGOTTEN

    def follow(self, found: MatchedLine) -> None:
        """Note whether the job went on training after its error, or a process ended."""
        if self.best is None or self.has_lost_a_process or self.was_survived:
            return
        text = found.text.lower()
        for line in (*found.before.decode(errors="replace").splitlines(), text):
            if "loss" in line and (counters := _STEP.findall(_COLOUR.sub("", line))):
                self._later_steps.add(tuple(counters))
        self.has_lost_a_process = bool(_PROCESS_ENDED.search(text))

    def is_over_by(self, clue: Classification, found: MatchedLine) -> bool:
        """Whether that clue belongs to a later failure."""
        is_slurms = classify.is_slurm_cancellation(found.text)
        if self.was_survived or found.passed - self.passed > _LINES_UNTIL_FORGOTTEN:
            return clue.priority >= Priority.ENDING or is_slurms
        if self.job_has_ended and _END_OF_JOB in found.text:
            return True
        if self.launchers_action == "waiting" and is_slurms:
            return True
        return self.is_killed and clue.cause in _NEVER_FROM_A_KILL and not clue.may_be_secondary

    def is_over_by_verdict(self, action: str) -> bool:
        """The launcher announces a delayed restart twice: before the delay, and after it."""
        return self.is_judged and (self.launchers_action, action) != ("waiting", "restart")

    def add(self, evidence: Evidence, found: MatchedLine, launchers_action: str | None) -> None:
        clue, line = evidence.classification, QuotedLine(found.number, one_line(found.text))
        is_heard = clue.cause in (Cause.HOST_OOM, Cause.NODE_FAILURE) or not self.is_killed
        is_slurms = classify.is_slurm_cancellation(line.text)
        outweighs = self.best is None or evidence.outranks(self.best)
        if launchers_action is not None:
            self.best, self.is_judged, self.launchers_action = evidence, True, launchers_action
        elif outweighs and (is_heard or is_slurms) and not self.is_judged:
            self.best = evidence
        shown = self.lines.setdefault(clue.cause, [])
        shown[_SHOWN_LINES - 1 :] = shown[_SHOWN_LINES - 1 :] or [line]
        self.passed = found.passed
        self.job_has_ended |= _END_OF_JOB in found.text
        self.is_killed |= is_slurms
        self.has_lost_a_process |= clue.priority <= Priority.SECONDARY or is_slurms
        # A rank that dies of its peer's death first flushes the steps that it had buffered.
        if clue.priority > Priority.WRAPPER:
            self._later_steps.clear()

    def explanation(self) -> Explanation:
        if self.best is None:
            return Explanation(Cause.UNKNOWN, "none", None, [], ADVICE[Cause.UNKNOWN])
        clue = self.best.classification
        shown = self.lines[clue.cause]
        rank = next((int(match[1]) for line in shown if (match := _RANK.search(line.text))), None)
        is_hopeless = (
            clue.is_permanent or clue.needs_intervention or self.launchers_action == "failed"
        )
        can_retry = clue.cause.worth_retrying and not is_hopeless
        is_full = clue.cause is Cause.STORAGE and clue.needs_intervention
        advice = _ADVICE_FOR_A_FULL_DISK if is_full else ADVICE[clue.cause]
        return Explanation(clue.cause, "restart_job" if can_retry else "none", rank, shown, advice)


class _KernelEvidence:
    """The gravest of the kernel's messages, and one line for each kind that is as grave."""

    def __init__(self, config: KernelConfig) -> None:
        self._judge = kernel_log.KernelJudge(config)
        self._heard: dict[Finding, QuotedLine] = {}

    def hear(self, found: MatchedLine) -> bool:
        """Return whether the line is the kernel's."""
        message = kernel_log.message_of(found.text)
        finding = self._judge.judge(message) if message else None
        if finding and finding.action.gravity > Action.WARN.gravity and finding not in self._heard:
            self._heard[finding] = QuotedLine(found.number, one_line(found.text))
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


def explain(lines: Iterable[MatchedLine], config: KernelConfig) -> Explanation:
    """The last failure in the log, unless the kernel condemns the node."""
    incident, kernel, has_begun_anew = _LoggedFailure(), _KernelEvidence(config), False
    reader = classify.LineClassifier()
    for found in lines:
        incident.follow(found)
        if kernel.hear(found):
            continue
        launchers = _LAUNCHER_ACTION.search(found.text)
        action = launchers[1] if launchers else ""
        if action in ("attempt", "restored step"):
            reader, has_begun_anew = classify.LineClassifier(), True
        elif launchers and (verdict := _LAUNCHER_RESULT.search(found.text)):
            if has_begun_anew or incident.is_over_by_verdict(action):
                incident = _LoggedFailure()
            incident.add(_evidence_from_launcher(Cause(verdict[1]), found.text), found, action)
            reader, has_begun_anew = classify.LineClassifier(), action == "restart"
        elif evidence := reader.read(found.text, found.number):
            if has_begun_anew or incident.is_over_by(evidence.classification, found):
                incident, has_begun_anew = _LoggedFailure(), False
            incident.add(evidence, found, None)
    # Only the node's own evidence drains it, never a job's word.
    kernels = kernel.explanation()
    if kernels and (kernels.node_action != "none" or incident.best is None):
        return kernels
    return incident.explanation()


def _evidence_from_launcher(cause: Cause, line: str) -> Evidence:
    """The launcher names the cause, and the error that it quotes says whether a retry can help."""
    quoted = classify.classify_line(line.removesuffix(f" [{cause.value}]"))
    clue = quoted if quoted and quoted.cause is cause else Classification(cause, Priority.PRECISE)
    return Evidence(clue, chain=-1)
