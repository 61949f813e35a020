"""What the chair keeps from one round to the next."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ckpt.launcher.clerk import JobReporter
from ckpt.launcher.messages import RankAssignment
from ckpt.launcher.options import Options
from ckpt.launcher.place import Topology
from ckpt.launcher.revival import LauncherRespawner
from ckpt.launcher.roster import Membership
from ckpt.launcher.seating import assign_ranks
from ckpt.launcher.watch import HangDetector


@dataclass
class Office:
    options: Options
    place: Topology
    roster: Membership
    clerk: JobReporter
    hang_watch: HangDetector
    revival: LauncherRespawner
    serves_store: bool
    suspects: set[str] = field(default_factory=set)  # nodes to do without, if we can
    unusable: set[str] = field(default_factory=set)  # and those to shrink for, if we may
    moved_ranks: set[int] = field(default_factory=set)

    def seat(self, before: Sequence[RankAssignment], *also_suspect: str) -> list[RankAssignment]:
        suspects = self.suspects.union(also_suspect)
        launchers, size = self.roster.living.values(), self.place.size
        usable = (status for status in launchers if status.unit not in self.unusable)
        return assign_ranks(usable, before, size, suspects) or assign_ranks(
            launchers, before, size, suspects
        )
