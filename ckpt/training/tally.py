"""What became of the saves: which are still owed, when to try again, and when to give up."""

from ckpt.diagnosis.exceptions import cause_to_carry
from ckpt.store import interval
from ckpt.training.committer import SaveResult
from ckpt.training.home import CheckpointDirectory
from ckpt.training.schedule import Schedule
from ckpt.training.slot import own_status_block
from slurm_hooks.core.errors import ResurgeError

# Each of the two buffers has its pages mapped by its first snapshot.
_COLD_SNAPSHOTS = 2


class SaveRetryState:
    def __init__(self, home: CheckpointDirectory, schedule: Schedule) -> None:
        self._home, self._schedule = home, schedule
        self.has_checkpoint = False
        self._outcomes = self._failures_in_a_row = 0
        self._retry_at = 0.0  # by rank 0's clock, so that all ranks count alike
        self._unsaved: dict[str | None, Exception] = {}  # by name; None for the run's own saves

    @property
    def owes_a_save(self) -> bool:
        return None in self._unsaved

    @property
    def awaits_room(self) -> bool:
        return isinstance(self._unsaved.get(None), OSError)

    def note(self, outcome: SaveResult, step: int) -> None:
        self._outcomes += 1
        if outcome.problem:
            self._note_failure(outcome, outcome.problem)
            return
        name, is_durable = outcome.order.manifest.name, outcome.order.is_durable
        is_own_save, is_warm = is_durable and name is None, self._outcomes > _COLD_SNAPSHOTS
        snapshot_cost = outcome.snapshot_cost if is_warm else 0
        self._schedule.took(step, outcome.cost if is_own_save else None, snapshot_cost)
        if is_own_save:
            self.has_checkpoint, own_status_block().save_cost = True, outcome.cost
        if is_durable:
            self._unsaved.pop(name, None)
            self._failures_in_a_row, self._retry_at = 0, 0

    def require_saved(self, step: int) -> None:
        if self._unsaved:
            name, problem = self._unsaved.popitem()
            raise self._cannot_save(name or f"step {step}", problem)

    def _note_failure(self, outcome: SaveResult, problem: Exception) -> None:
        manifest, is_durable = outcome.order.manifest, outcome.order.is_durable
        if is_durable:
            self._unsaved[manifest.name] = problem
        if not isinstance(problem, OSError):  # the next try will be taken with more care
            self._schedule.failed(0, is_durable=is_durable)
            return
        is_news, seconds = True, interval.seconds_until_retry(1)
        if is_durable:
            is_news = self._count(outcome.failed_at, problem)
            seconds = self._retry_at - outcome.failed_at
        self._schedule.failed(seconds, is_durable=is_durable)
        outlook = (
            f"{manifest.name} stays as it was until you save it again"
            if manifest.name
            else f"{self._home.what_is_kept()}, and the next try is within {seconds:.0f} s"
        )
        if is_news or manifest.name:
            self._home.warn(f"could not save {manifest.label}: {problem}; {outlook}")

    def _count(self, failed_at: float, problem: OSError) -> bool:
        """A save before the next try is due does not count, or frequent ones would use all up."""
        if failed_at < self._retry_at:
            return False
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= interval.FAILED_SAVES_UNTIL_STOPPING:
            raise self._cannot_save(f"{self._failures_in_a_row} times in a row", problem)
        self._retry_at = failed_at + interval.seconds_until_retry(self._failures_in_a_row)
        return True

    def _cannot_save(self, what: str, problem: Exception) -> ResurgeError:
        return ResurgeError(
            f"could not save {what}: {problem}; {self._home.what_is_kept()}; make room in "
            f"{self._home.path} or mend it, and resume",
            cause=cause_to_carry(problem),
        )
