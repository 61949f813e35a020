"""Compares the traces of a resume test, and names the first difference and its likely causes.

Whatever differs between the two undisturbed runs, such as a timer, is never held against a resume.
The causes are sought as the first step after a resume begins, when a lost value has not yet spread.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import msgspec

from resurge.resume_test import advice
from resurge.resume_test.advice import Cause
from resurge.resume_test.trace import Kind, Step, Trace, Variables

# These are training state even if they do not reach the weights, as an EMA does not.
_STATE = (Kind.STATEFUL, Kind.GENERATOR, Kind.GLOBAL_RNG, Kind.TENSORS)
_MAX_CAUSES = 5


class Verdict(msgspec.Struct, frozen=True, kw_only=True):
    """Holds the result of a resume test. Its fields are those of --json."""

    identical: bool
    reason: str
    reproducible: bool = True  # two undisturbed runs agree
    step: int | None = None  # the first that differs
    rank: int | None = None
    differs: list[str] = []
    causes: list[Cause] = []
    not_restored: list[str] = []  # variables that differ, but changed nothing in these steps


def check_reproducible(first: Trace, second: Trace) -> Verdict | None:
    """Return a verdict if two undisturbed runs disagree, so that no resume can be judged."""
    for index in range(min(map(len, first + second))):
        for rank, (steps, again) in enumerate(zip(first, second, strict=True)):
            if differs := _differing_results(steps[index], again[index]):
                return Verdict(
                    identical=False,
                    reproducible=False,
                    reason=f"two undisturbed runs differ at {_place(steps[index], rank, first)}, "
                    "so a resume cannot be judged",
                    step=steps[index].number,
                    rank=rank,
                    differs=differs,
                    causes=_causes_of_noise(steps, again, differs),
                )
    return None


def find_difference(first: Trace, second: Trace, resumed: Trace) -> Verdict | None:
    """Return a verdict on the first step in which an interrupted run leaves two that agree."""
    baselines = list(map(_Baseline, first, second))
    for index in range(min(map(len, first + second + resumed))):
        for rank, (baseline, steps) in enumerate(zip(baselines, resumed, strict=True)):
            if differs := baseline.differences(index, steps[index]):
                start = max(n for n in range(index + 1) if steps[n].is_first)
                when = f"after a resume from step {steps[start - 1].number}" if start else ""
                return Verdict(
                    identical=False,
                    reason=f"the resume is not exact: {_place(first[rank][index], rank, first)} "
                    f"differs, {when or 'even before an interruption'}",
                    step=first[rank][index].number,
                    rank=rank,
                    differs=differs,
                    causes=baseline.causes(start, steps[start], differs, len(first)),
                )
    return None


def judge(first: Trace, second: Trace, resumed: Trace, failure: str = "") -> Verdict:
    """Return the verdict on an interrupted run that has ended, perhaps in `failure`."""
    if verdict := find_difference(first, second, resumed):
        return verdict
    count = min(map(len, first + second))
    if (done := min(map(len, resumed))) < count:
        number = first[0][done].number
        reason = f"the interrupted run did not reach step {number}: {failure or 'the script ended'}"
        return Verdict(identical=False, reason=reason, step=number, differs=["step"])
    stops = [str(a.number) for a, b in pairwise(resumed[0][:count]) if b.is_first]
    if not stops:
        reason = "the script finished before it could be resumed; give it more steps to train"
        return Verdict(identical=False, reason=reason)
    lost = map(_Baseline.lost_values, map(_Baseline, first, second), resumed)
    return Verdict(
        identical=True,
        reason=f"the resume is exact: {count} steps are identical, with an interruption after "
        f"step {' and after step '.join(stops)}",
        not_restored=sorted(set().union(*lost)),
    )


class _Baseline:
    """Knows one rank's undisturbed steps, and which variables move in them or are noise."""

    def __init__(self, steps: Sequence[Step], again: Sequence[Step]) -> None:
        self._steps, self._moving = steps, _moving(steps)
        self._noise = {
            name
            for one, other in zip(steps, again, strict=False)
            for name in _differing(one.before, other.before) + _differing(one.after, other.after)
        }

    def differences(self, index: int, step: Step) -> list[str]:
        """Return the names of what must be the same after a step, and is not."""
        expected = self._steps[index]
        if step.number != expected.number:
            return ["step"]
        results = _differing_results(expected, step)
        # Once the results differ, so does every tensor that is computed from them.
        kinds = [kind for kind in _STATE if not (results and kind is Kind.TENSORS)]
        lost = self._lost(expected.after, step.after)
        return results + [name for name in lost if step.after[name].kind in kinds]

    def lost_values(self, steps: Sequence[Step]) -> set[str]:
        """Return the variables that move, and differ after any of the steps."""
        pairs = zip(self._steps, steps, strict=False)
        return {name for one, other in pairs for name in self._lost(one.after, other.after)}

    def causes(self, index: int, step: Step, differs: list[str], ranks: int) -> list[Cause]:
        """Return the likely causes of `differs`, given the first step after the resume."""
        expected, api = self._steps[index], step.api
        if step.number != expected.number:
            return [advice.wrong_step(step.number, expected.number, api)]
        has_start = expected.before and step.before
        ours, theirs = (expected.before, step.before) if has_start else (expected.after, step.after)
        lost = {name: theirs[name] for name in self._lost(ours, theirs)}
        left = self._steps[index - 1].after if index else {}
        # A variable that was set anew since the last step, such as the batch, is only a symptom.
        carried = [name for name in lost if name in left and left[name].digest == ours[name].digest]

        def of_kind(names: Sequence[str], *kinds: Kind) -> Iterator[Cause]:
            chosen = [name for name in names if lost[name].kind in kinds]
            return (advice.lost_variable(name, lost[name], api) for name in chosen)

        causes = list(of_kind([*lost], Kind.STATEFUL, Kind.GENERATOR))
        inputs = {*expected.batch}.difference(step.batch)
        holders = (name for name, found in left.items() if inputs.intersection(found.tensors))
        if ahead := [name for name in holders if name in self._moving]:  # and so no dataset
            others = [name for name in carried if lost[name].kind is Kind.TENSORS]
            causes.append(advice.fetched_ahead([*dict.fromkeys(ahead[:1] + others)], api))
        if not causes and (constants := self._other_constants(ours, theirs)):
            causes.append(advice.rebuilt(constants[:_MAX_CAUSES]))
        loaders = [name for name, found in theirs.items() if found.kind is Kind.LOADER]
        if "batch" in differs and loaders and not causes:
            causes.append(advice.lost_position(loaders, theirs, api))
        rngs = [name for name in lost if lost[name].kind is Kind.GLOBAL_RNG]
        if rngs and (not causes or not advice.restores_rngs(api)):
            causes.append(advice.lost_rngs(rngs, api))
        variables = set(differs).difference(["batch", *step.results])
        causes += of_kind([name for name in lost if name in variables], Kind.TENSORS)
        causes = causes or list(of_kind(carried, Kind.TENSORS))
        values = [name for name in lost if lost[name].kind is Kind.VALUE]
        if values and not causes:
            # Any of them may be only logged, and a float is the likeliest to be.
            name, *others = sorted(values, key=lambda name: lost[name].type_name == "float")
            causes.append(advice.lost_variable(name, lost[name], api, others[:_MAX_CAUSES]))
        if not causes:
            others = [name for name in _differing(ours, theirs) if name not in self._noise]
            causes.append(advice.unknown(others[:_MAX_CAUSES], "batch" in differs, ranks))
        return causes[:_MAX_CAUSES]

    def _other_constants(self, expected: Variables, found: Variables) -> list[str]:
        """Return the data that training never changes, and that this start has built otherwise."""
        return [
            name
            for name in _differing(expected, found)
            if name not in self._noise
            and name not in self._moving
            and expected[name].kind is found[name].kind
            and (found[name].kind is Kind.TENSORS or found[name].type_name == "list")
        ]

    def _lost(self, expected: Variables, found: Variables) -> list[str]:
        """Return what differs, but for constants of one start, such as the step it began at."""
        return [
            name
            for name in _differing(expected, found)
            if name not in self._noise
            and (name in self._moving or found[name].kind is Kind.STATEFUL)
        ]


def _causes_of_noise(
    steps: Sequence[Step], again: Sequence[Step], differs: list[str]
) -> list[Cause]:
    ours, theirs = steps[0].before or steps[0].after, again[0].before or again[0].after
    differing, moving = _differing(ours, theirs), _moving(steps)
    rngs = [name for name in differing if ours[name].kind in (Kind.GENERATOR, Kind.GLOBAL_RNG)]
    is_start_random = steps[0].before and any(ours[n].kind is Kind.STATEFUL for n in differing)
    unseeded = [name for name in rngs if name in moving]
    if not unseeded and (is_start_random or "batch" in differs):
        unseeded = rngs  # one of them was drawn from before training
    return [advice.unseeded(name, ours[name]) for name in unseeded] or [advice.NONDETERMINISTIC]


def _moving(steps: Sequence[Step]) -> set[str]:
    """Return the variables that change in the course of a run."""
    moments = [variables for step in steps for variables in (step.before, step.after)]
    pairs = [*pairwise(moments), *pairwise(moments[::2]), *pairwise(moments[1::2])]
    return {name for pair in pairs for name in _differing(*pair)}


def _differing(one: Variables, other: Variables) -> list[str]:
    return [name for name in one if name in other and one[name].digest != other[name].digest]


def _differing_results(one: Step, other: Step) -> list[str]:
    names = [name for name, digest in one.results.items() if other.results.get(name) != digest]
    return ["batch", *names] if one.batch != other.batch else names


def _place(step: Step, rank: int, trace: Trace) -> str:
    return f"step {step.number}" + (f" on rank {rank}" if len(trace) > 1 else "")
