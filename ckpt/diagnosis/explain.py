"""`resurge explain`: finds the cause of a failure in a job's log, and says what to do about it."""

import codecs
import gzip
import io
import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import msgspec

from ckpt.diagnosis import rules
from ckpt.diagnosis.classify import Evidence, LineClassifier, classify_line, shorten
from ckpt.diagnosis.rules import Classification, Priority
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import KernelConfig
from slurm_hooks.core.events import one_line
from slurm_hooks.core.files import find_matching_lines
from slurm_hooks.core.findings import Action, Finding, Remedy
from slurm_hooks.health import kernel_log

_WORDS = (*rules.KEYWORDS, "resurge: ", *map(str.lower, kernel_log.KEYWORDS))
# Each costs a pass over the log, so one that holds another is left out.
KEYWORDS = tuple(word for word in _WORDS if not any(w != word and w in word for w in _WORDS))
_CHUNK_BYTES = 1 << 18
_CONTEXT_BYTES = 4000
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# UTF-32's byte order marks begin with UTF-16's.
_BY_BOM = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}
# By which of every four bytes are mostly zero
_BY_ZEROS = {"0111": "utf-32-le", "1110": "utf-32-be", "0101": "utf-16-le", "1010": "utf-16-be"}

# A job that wrote so many ordinary lines after an error had recovered from it.
_LINES_UNTIL_RECOVERED = 200
# So had one that went on training. The other ranks can still report the step that one died in.
_STEPS_UNTIL_RECOVERED = 2
_STEP = re.compile(r"(?:step|iter(?:ation)?s?|batch|epoch)\W{1,12}(\d[\d.]*)|\| *(\d+)/\d")
_PROCESS_ENDED = re.compile(r"exited with exit code|closing signal|failed \(exitcode")
_SLURM_CANCELLATION = re.compile(rules.SLURM_CANCELLATION)
_END_OF_JOB = "*** JOB "
_NEVER_FROM_A_KILL = (Cause.GPU_OOM, Cause.GPU_FAULT, Cause.STORAGE, Cause.NUMERICS)
_RANK = re.compile(r"\b[Rr]ank ?(\d{1,9})\b")
_LAUNCHER_RESULT = re.compile(rf"resurge: .* \[({'|'.join(cause.value for cause in Cause)})\]$")
_LAUNCHER_ACTION = re.compile(r"resurge: (restart|waiting|failed|attempt|restored step|)")
_SHOWN_LINES = 5

ADVICE = {
    Cause.USER_ERROR: "Fix the script or its input; another attempt would fail in the same way.",
    Cause.GPU_OOM: "Use a smaller micro-batch, activation checkpointing or more sharding.",
    Cause.HOST_OOM: "Ask for more --mem, or use fewer DataLoader workers and less prefetching.",
    Cause.GPU_FAULT: "Run it again on other nodes, and have an admin read that node's kernel log.",
    Cause.NETWORK: (
        "Run it again; `resurge run` waits out an outage. "
        "If the same hosts appear, have an admin check their links."
    ),
    Cause.COLLECTIVE_TIMEOUT: "One rank came late or never. `resurge run` names it, by its stack.",
    Cause.HANG: "See the hung rank's stack. Put long stretches inside `checkpointer.phase()`.",
    Cause.STRAGGLER: "Have an admin check that node's clocks and cooling, or keep --spares.",
    Cause.LOSS_SPIKE: "Start it again: it has gone back before a loss spike, to replay it.",
    Cause.SILENT_CORRUPTION: "Have an admin test that node's GPUs, or keep --spares.",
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
    Cause.NUMERICS: "Resume from an earlier checkpoint; lower the learning rate or clip gradients.",
    Cause.PREEMPTED: "Run it again. With `resurge sbatch` it saves and resumes by itself.",
    Cause.EVACUATED: "Nothing is wrong: an admin needed one of its nodes, so the job moved.",
    Cause.TIME_LIMIT: "Ask for more --time, or let `resurge sbatch` save and resubmit it.",
    Cause.NODE_FAILURE: "Run it again; `sinfo -R` says what became of the node.",
    Cause.CANCELLED: "Someone ended the job; `sacct -j JOB -o State%30` says who.",
    Cause.SIGNAL: "A signal or a requeue ended the job; run it again if it has not restarted.",
    Cause.UNKNOWN: "The log names no cause. Try `sacct -j JOB`, and the nodes' kernel logs.",
}
_ADVICE_FOR_A_FULL_DISK = "Free space, raise the quota or have the file system fixed, and resume."
_REMEDIES = {
    Remedy.NONE: "",
    Remedy.CAP: " and cap the GPU's clocks",
    Remedy.RESET: " and reset the GPU",
    Remedy.REBOOT: " and reboot it",
    Remedy.REPLACE: " and have it repaired",
}


class MatchedLine(NamedTuple):
    """A line of a log that holds a keyword."""

    number: int
    skipped: int  # how many lines without a keyword came before it
    text: str
    context: bytes = b""  # the last lines since the previous match, in lower case


class QuotedLine(msgspec.Struct):
    """A line that an explanation shows."""

    number: int
    text: str


class Explanation(msgspec.Struct):
    """The result of `resurge explain`, as --json prints it."""

    cause: Cause
    node_action: Literal["none", "restart_job", "drain"]
    rank: int | None
    lines: list[QuotedLine]
    advice: str


def explain(lines: Iterable[MatchedLine], config: KernelConfig) -> Explanation:
    """Explain the last failure in a log, unless its kernel messages show a faulty node."""
    failure, kernel, classifier = _LoggedFailure(), _KernelEvidence(config), LineClassifier()
    has_restarted = False
    for line in lines:
        failure.track_progress(line)
        if kernel.read(line):
            continue
        from_launcher = _LAUNCHER_ACTION.search(line.text)
        action = from_launcher[1] if from_launcher else ""
        if action in ("attempt", "restored step"):
            classifier, has_restarted = LineClassifier(), True
        elif from_launcher and (result := _LAUNCHER_RESULT.search(line.text)):
            if has_restarted or failure.precedes_action(action):
                failure = _LoggedFailure()
            failure.add(_evidence_from_launcher(Cause(result[1]), line.text), line, action)
            classifier, has_restarted = LineClassifier(), action == "restart"
        elif evidence := classifier.read(line.text, line.number):
            if has_restarted or failure.precedes(evidence.classification, line):
                failure, has_restarted = _LoggedFailure(), False
            failure.add(evidence, line, None)
    # Only the node's own evidence drains it, never a job's errors.
    from_kernel = kernel.explanation()
    if from_kernel and (from_kernel.node_action != "none" or failure.best is None):
        return from_kernel
    return failure.explanation()


def _evidence_from_launcher(cause: Cause, line: str) -> Evidence:
    """Take the launcher's cause, and from the error that it quotes whether a retry can help."""
    quoted = classify_line(line.removesuffix(f" [{cause.value}]"))
    found = quoted if quoted and quoted.cause is cause else Classification(cause, Priority.PRECISE)
    return Evidence(found, chain=-1)


class _LoggedFailure:
    """Collects one failure's lines, and all that followed from it. A log may hold several."""

    def __init__(self) -> None:
        self.best: Evidence | None = None
        self._lines: dict[Cause, list[QuotedLine]] = {}
        self._skipped = 0  # as of its last line
        self._launcher_action: str | None = None  # once the launcher has named the cause
        self._is_killed = False  # by Slurm, so that later errors come from that
        self._has_job_ended = self._has_lost_a_process = False
        self._later_steps: set[tuple[object, ...]] = set()

    @property
    def _has_recovered(self) -> bool:
        return len(self._later_steps) >= _STEPS_UNTIL_RECOVERED

    def track_progress(self, line: MatchedLine) -> None:
        """Record whether the job went on training after its error, or a process ended."""
        if self.best is None or self._has_lost_a_process or self._has_recovered:
            return
        lower = line.text.lower()
        for text in (*line.context.decode(errors="replace").splitlines(), lower):
            if "loss" in text and (counters := _STEP.findall(_COLOUR_CODE.sub("", text))):
                self._later_steps.add(tuple(counters))
        self._has_lost_a_process = bool(_PROCESS_ENDED.search(lower))

    def precedes(self, found: Classification, line: MatchedLine) -> bool:
        """Return whether that line belongs to a later failure."""
        is_cancellation = bool(_SLURM_CANCELLATION.search(line.text.lower()))
        if self._has_recovered or line.skipped - self._skipped > _LINES_UNTIL_RECOVERED:
            return found.priority >= Priority.ENDING or is_cancellation
        if self._has_job_ended and _END_OF_JOB in line.text:
            return True
        if self._launcher_action == "waiting" and is_cancellation:
            return True
        return self._is_killed and found.cause in _NEVER_FROM_A_KILL and not found.may_be_secondary

    def precedes_action(self, action: str) -> bool:
        """Return whether a launcher's line belongs to a later failure."""
        earlier = self._launcher_action  # a delayed restart is logged before and after the wait
        return earlier is not None and (earlier, action) != ("waiting", "restart")

    def add(self, evidence: Evidence, line: MatchedLine, launcher_action: str | None) -> None:
        """Add a line, and let it name the cause if it outranks the earlier ones."""
        found, quote = evidence.classification, QuotedLine(line.number, one_line(line.text))
        is_cancellation = bool(_SLURM_CANCELLATION.search(quote.text.lower()))
        may_be_cause = found.cause in (Cause.HOST_OOM, Cause.NODE_FAILURE) or not self._is_killed
        outranks = self.best is None or evidence.outranks(self.best)
        if launcher_action is not None:
            self.best, self._launcher_action = evidence, launcher_action
        elif outranks and (may_be_cause or is_cancellation) and self._launcher_action is None:
            self.best = evidence
        if len(shown := self._lines.setdefault(found.cause, [])) < _SHOWN_LINES:
            shown.append(quote)
        self._skipped = line.skipped
        self._has_job_ended |= _END_OF_JOB in line.text
        self._is_killed |= is_cancellation
        self._has_lost_a_process |= found.priority <= Priority.SECONDARY or is_cancellation
        # A rank that dies of its peer's death first flushes the steps that it had buffered.
        if found.priority > Priority.WRAPPER:
            self._later_steps.clear()

    def explanation(self) -> Explanation:
        if self.best is None:
            return Explanation(Cause.UNKNOWN, "none", None, [], ADVICE[Cause.UNKNOWN])
        found = self.best.classification
        shown = self._lines[found.cause]
        rank = next((int(match[1]) for line in shown if (match := _RANK.search(line.text))), None)
        is_final = found.is_permanent or self._launcher_action == "failed"
        can_retry = found.cause.worth_retrying and not (is_final or found.needs_intervention)
        is_full = found.cause is Cause.STORAGE and found.needs_intervention
        advice = _ADVICE_FOR_A_FULL_DISK if is_full else ADVICE[found.cause]
        return Explanation(found.cause, "restart_job" if can_retry else "none", rank, shown, advice)


class _KernelEvidence:
    """Collects the most severe of a log's kernel messages, one line for each kind."""

    def __init__(self, config: KernelConfig) -> None:
        self._judge = kernel_log.KernelJudge(config)
        self._lines: dict[Finding, QuotedLine] = {}

    def read(self, line: MatchedLine) -> bool:
        """Take a line if it is the kernel's, and return whether it is."""
        message = kernel_log.message_of(line.text)
        finding = self._judge.judge(message) if message else None
        is_severe = finding and finding.action.severity > Action.WARN.severity
        if finding and is_severe and finding not in self._lines:
            self._lines[finding] = QuotedLine(line.number, one_line(line.text))
            if len(self._lines) > _SHOWN_LINES:
                del self._lines[min(reversed(self._lines), key=lambda f: f.action.severity)]
        return bool(message)

    def explanation(self) -> Explanation | None:
        if not self._lines:
            return None
        worst = max(self._lines, key=lambda finding: finding.action.severity)
        lines = [line for found, line in self._lines.items() if found.verdict is worst.verdict]
        if worst.is_fault:
            advice = f"Drain the node{_REMEDIES[worst.action.remedy]}. {worst.reason}."
            return Explanation(worst.cause, "drain", None, lines, advice)
        if worst.action is Action.RESTART:
            advice = f"Run the job again; the node can stay. {worst.reason}."
            return Explanation(worst.cause, "restart_job", None, lines, advice)
        advice = f"Look for a bug in the job's GPU code, unless others meet it too. {worst.reason}."
        return Explanation(Cause.USER_ERROR, "none", None, lines, advice)


def find_lines(keywords: Iterable[str], file: io.BufferedReader) -> Iterator[MatchedLine]:
    """Yield the lines that hold a keyword, from a log of any size, in constant memory.

    A carriage return ends a line too, but line numbers count as an editor does.
    """
    needles = [keyword.encode() for keyword in keywords]
    number, skipped, context, rest = 1, 0, b"", b""
    for chunk in _utf8_chunks(file):
        text = rest + chunk
        cut = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1 if chunk else len(text)
        text, rest = text[:cut], shorten(text[cut:])
        counted = seen = 0  # the offsets up to which `number` and `skipped` have been counted
        rows = text.lower().replace(b"\r\n", b" \n").replace(b"\r", b"\n")
        for start, end in find_matching_lines(rows + b"\n", needles):
            number, counted = number + text.count(b"\n", counted, start), start
            line = shorten(text[start:end]).decode(errors="replace")
            context += rows[max(seen, start - _CONTEXT_BYTES) : start]
            skipped, seen = skipped + rows.count(b"\n", seen, start), end + 1
            yield MatchedLine(number, skipped, _COLOUR_CODE.sub("", line).rstrip(), context)
            context = b""
        skipped += rows.count(b"\n", seen)
        context = (context + rows[max(seen, len(rows) - _CONTEXT_BYTES) :])[-_CONTEXT_BYTES:]
        number += text.count(b"\n", counted)


def _utf8_chunks(file: io.BufferedReader) -> Iterator[bytes]:
    """Yield a file, gzipped or not, in chunks of which only the last is empty."""
    source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    chunk = source.read(_CHUNK_BYTES)
    # Only UTF-16 and UTF-32 need decoding. Other encodings write the keywords as ASCII does.
    zeros = "".join("1" if chunk[i::4].count(0) > len(chunk) / 8 else "0" for i in range(4))
    wide = next((e for boms, e in _BY_BOM.items() if chunk.startswith(boms)), _BY_ZEROS.get(zeros))
    decoder = codecs.getincrementaldecoder(wide)(errors="replace") if wide else None
    while chunk:
        yield (decoder.decode(chunk).encode() or b" ") if decoder else chunk
        chunk = source.read(_CHUNK_BYTES)
    yield b""
