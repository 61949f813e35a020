"""Makes a script's `restore(name)` take its run back once, and not again at each restart.

The call does not say whether training or an evaluation follows. So it is logged when training
begins, and only a later start of the same command, or of the same run, is taken to repeat it.
"""

import os
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from ckpt.storage import directory, rollbacks
from ckpt.storage.directory import digest_of
from ckpt.storage.rollbacks import RestoreCall, Rollback
from ckpt.training.checkpoint_runtime import CheckpointRuntime
from slurm_hooks.core.log import log
from slurm_hooks.slurm.model import current_attempt

# By directory. A process that makes such a call a second time has not been restarted, and means it.
_used_names: set[tuple[Path, str]] = set()


def is_repeat(earlier: RestoreCall, call: RestoreCall) -> bool:
    """Return whether `call` is `earlier` made again, and not another use of that checkpoint.

    A run's arguments may differ from one start to the next, as they do with a job id in them.
    """
    is_same_script = (earlier.run, earlier.script) == (call.run, call.script)
    is_restart = is_same_script and earlier.start != call.start
    return earlier.command == call.command or is_restart


class ScriptRollback:
    """Follows a Checkpointer's restores up to its first step. Every rank must call each method."""

    def __init__(self, runtime: CheckpointRuntime, config: Mapping[str, str] | None) -> None:
        self._runtime, self._directory, self._config = runtime, runtime.directory, config
        self._has_trained = False
        self._restored_step = 0
        self._name: str | None = None  # of the checkpoint that training would begin from

    def is_done(self, name: str) -> bool:
        """Return whether an earlier start went back to `name`, and the run has left it since."""
        self._has_trained |= self._runtime.step != self._restored_step
        ask = partial(self._is_done, name)
        ranks = self._runtime.collectives
        return not self._has_trained and ranks.run_on_rank0(f"restore({name!r})", ask)

    def on_restored(self, name: str | None) -> None:
        """Note that this checkpoint has been loaded, or for None the newest state."""
        self._restored_step, self._name = self._runtime.step, None if self._has_trained else name

    def is_repeated(self) -> bool:
        """Return whether an earlier start has gone back to the checkpoint that is now loaded."""
        if not (name := self._name):
            return False
        ranks = self._runtime.collectives
        return ranks.run_on_rank0(f"restore({name!r})", lambda: bool(self._rollbacks_since(name)))

    def on_training(self) -> None:
        """Abandon the later steps, if training begins from a checkpoint that was named."""
        if name := self._name:
            runtime = self._runtime
            runtime.collectives.run_on_rank0(f"restore({name!r})", partial(self._roll_back, name))

    @property
    def needs_save(self) -> bool:
        """Whether training begins from a checkpoint that `restore()` would not find."""
        return self._name is not None and directory.step_of(self._name) is None

    def _is_done(self, name: str) -> bool:
        if not (since := self._rollbacks_since(name)):
            return False
        found = directory.checkpoints(self._directory.path)
        has_saved = any((entry.step or 0) > since[0].step for entry in found)
        is_gone = all(entry.label != name for entry in found)  # as after a spike right behind it
        if not (has_saved or is_gone or self._directory.has_snapshot or len(since) > 1):
            return False
        _used_names.add((self._directory.path, name))
        log.warning(
            "restore(%r) has taken this run back before, so it resumes from its newest state; "
            "to go back again, use `resurge ckpt rollback`",
            name,
        )
        return True

    def _roll_back(self, name: str) -> None:
        if not self._rollbacks_since(name):  # or else the failures since then still count
            step, attempt = self._runtime.step, current_attempt()
            self._directory.roll_back(Rollback(name, step, attempt, self._call()))
        _used_names.add((self._directory.path, name))

    def _rollbacks_since(self, name: str) -> list[Rollback]:
        """Return the last rollback that an earlier start made by this call, and those after it."""
        if (self._directory.path, name) in _used_names:
            return []
        found, call = rollbacks.read_log(self._directory.path), self._call()
        same = (
            i for i, r in enumerate(found) if r.name == name and r.call and is_repeat(r.call, call)
        )
        return found[max(same, default=len(found)) :]

    def _call(self) -> RestoreCall:
        words = sys.orig_argv[1:] if sys.argv[:1] == ["-c"] else sys.argv
        if not words or words[0] in ("", "-") or hasattr(sys, "ps1"):  # typed, so never repeated
            words = [os.urandom(8).hex()]
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return RestoreCall(  # with digests, since arguments may hold secrets
            run=self._directory.job_run.text,
            start=f"{current_attempt()}/{restarts}",
            script=digest_of(words[0]),
            command=digest_of((words, self._config)),
        )
