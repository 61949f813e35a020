"""The batches that the run leaves out, since they have caused loss spikes."""

from collections.abc import Iterable
from typing import NamedTuple


class Skip(NamedTuple):
    """Leaves out consecutive batches, from the one that `step` would have trained on."""

    step: int  # counted from 1
    batches: int
    # Whether later batches move up to take their steps. If not, the script idles through those.
    moves_up: bool

    @property
    def next_trained_step(self) -> int:
        """The step that trains on the first batch after them."""
        return self.step if self.moves_up else self.step + self.batches


class SkipList:
    """Answers the three ways in which a script can leave batches out, and notes which it uses."""

    def __init__(self) -> None:
        self.skips: Iterable[Skip] = ()
        self.can_move_up = self.can_idle = False

    def offset(self, step: int) -> int:
        """Return by how many places the batches have moved up when `step` trains."""
        self.can_move_up = True
        return sum(skip.batches for skip in self.skips if skip.moves_up and skip.step <= step)

    def is_idle(self, step: int) -> bool:
        """Return whether the script is not to train in `step`."""
        return any(skip.step <= step < skip.next_trained_step for skip in self.skips)


current = SkipList()  # the newest Checkpointer's, since a GlobalBatches is not told of one
