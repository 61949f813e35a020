"""Noticing a loop that calls `step()` or `save()` in the middle of an iteration.

A checkpoint from there holds an update that its step does not count, or counts one that it does
not hold. A loop can have good reasons to look like that, so these are warnings, each given once.
"""

from collections.abc import Mapping
from typing import Any

_UPDATE_AFTER_STEP = (
    "an optimizer has stepped after step(), with no backward pass in between, so a resumed run may "
    "drop that update; call step() last in each iteration"
)
_SCHEDULER_AFTER_STEP = (
    "{name!r} has stepped after step(), before any backward pass, so a resumed run may drop that "
    "step of the schedule; call step() last in each iteration"
)
_SAVE_BEFORE_STEP = (
    "{label} holds an update that step() has not counted yet, so a run that resumes from it makes "
    "that update twice; call step() before save(), and before leaving the loop"
)
_SAVE_BEFORE_BATCH = (
    "{label} counts a batch that no step() has followed yet, so a run that resumes from it skips "
    "the rest of that iteration; call save() right after step()"
)


class CallOrder:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        unwrapped = {name: getattr(item, "scheduler", item) for name, item in objects.items()}
        self._schedulers = {n: s for n, s in unwrapped.items() if hasattr(s, "last_epoch")}
        self._found: dict[str, str] = {}  # the warnings that are due, by their template
        self._given: set[str] = set()
        self.begin()

    def begin(self) -> None:
        """Training starts or goes on from a restore."""
        self._positions = self._scheduler_positions()
        self._is_first = True
        self._had_backward = self._has_backward = False

    def note_backward(self) -> None:
        if not self._has_backward and self._schedulers:
            for name, position in self._scheduler_positions().items():
                if position == self._positions[name]:
                    continue
                if self._is_first:  # this loop steps it at the top of each iteration
                    del self._schedulers[name]
                else:
                    self._found[_SCHEDULER_AFTER_STEP] = _SCHEDULER_AFTER_STEP.format(name=name)
        self._has_backward = True

    def note_update(self) -> None:
        if self._had_backward and not self._has_backward:
            self._found[_UPDATE_AFTER_STEP] = _UPDATE_AFTER_STEP

    def note_end_of_epoch(self) -> None:
        """What the script does between two epochs is run exactly once, in any order."""
        self._found.clear()
        self._positions, self._had_backward = self._scheduler_positions(), False

    def end_iteration(self) -> list[str]:
        """Return the warnings that are due."""
        if self._schedulers:
            self._positions = self._scheduler_positions()
        self._had_backward = self._has_backward
        self._has_backward = self._is_first = False
        return self._take() if self._found else []

    def note_save_before_step(self, label: str, *, has_updated: bool) -> list[str]:
        template = _SAVE_BEFORE_STEP if has_updated else _SAVE_BEFORE_BATCH
        self._found[template] = template.format(label=label)
        return self._take()

    def _take(self) -> list[str]:
        due = [text for template, text in self._found.items() if template not in self._given]
        self._given.update(self._found)
        self._found.clear()
        return due

    def _scheduler_positions(self) -> dict[str, int]:
        return {name: scheduler.last_epoch for name, scheduler in self._schedulers.items()}
