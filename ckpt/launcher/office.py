"""What the chair keeps from one round to the next."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ckpt.launcher.clerk import Clerk
from ckpt.launcher.messages import Seat
from ckpt.launcher.options import Options
from ckpt.launcher.place import Place
from ckpt.launcher.revival import Revival
from ckpt.launcher.roster import Roster
from ckpt.launcher.seating import seat
from ckpt.launcher.watch import HangWatch


@dataclass
class Office:
    options: Options
    place: Place
    roster: Roster
    clerk: Clerk
    hang_watch: HangWatch
    revival: Revival
    serves_store: bool
    suspects: set[str] = field(default_factory=set)  # nodes to do without, if we can
    unusable: set[str] = field(default_factory=set)  # and those to shrink for, if we may
    moved_ranks: set[int] = field(default_factory=set)

    def seat(self, before: Sequence[Seat], *also_suspect: str) -> list[Seat]:
        suspects = self.suspects.union(also_suspect)
        launchers, size = self.roster.living.values(), self.place.size
        usable = (status for status in launchers if status.unit not in self.unusable)
        return seat(usable, before, size, suspects) or seat(launchers, before, size, suspects)
