"""The part of a save that stalls training: taking stock, and starting the copy."""

import gc
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from ckpt.store.buffer import Proof
from ckpt.store.directory import outline_name
from ckpt.training import dcp_format
from ckpt.training.areas import Areas
from ckpt.training.committer import Committer, Order, Outcome, Staged
from ckpt.training.finite import NotFinite
from ckpt.training.heartbeat import Heartbeat
from ckpt.training.home import Home
from ckpt.training.inventory import Item, signature, take_inventory
from ckpt.training.layout import Layout
from ckpt.training.ranks import Ranks
from ckpt.training.replicas import Replicas
from ckpt.training.slot import Activity
from ckpt.training.stager import Course, Mixed, Staging
from ckpt.training.state import TrainingState
from ckpt.training.tree import Leaves, leaves_of, local_part, pickle_outline
from ckpt.training.updates import Updates
from slurm_hooks.core.log import log


class Saver:
    """One save is in flight at a time. Every rank starts and settles the same ones."""

    def __init__(
        self,
        state: TrainingState,
        ranks: Ranks,
        home: Home,
        heartbeat: Heartbeat,
        *,
        blocking: bool,
    ) -> None:
        self._state, self._ranks, self._blocking = state, ranks, blocking
        self._heartbeat = heartbeat
        self.areas = Areas(home.path)
        self._replicas = Replicas(ranks)
        self.committer = Committer(ranks, home, self.areas, self._replicas)
        self.job: Future[Outcome] | None = None
        self._serial = 0
        self._copier = ThreadPoolExecutor(1, "resurge-copier")
        self._writer = ThreadPoolExecutor(1, "resurge-writer")
        self._signature: list[Any] = []
        self._items: list[Item] = []
        self._layout: Layout | None = None
        self._courses: dict[bool, Course] = {}
        self._staging: Staging | None = None
        self.updates = Updates(state, self._await_copy)

    def start(self, order: Order) -> None:
        """The last save must be settled."""
        started, was_collecting = time.monotonic(), gc.isenabled()
        self._serial += 1
        gc.disable()  # the many short-lived tuples would set off collections for nothing
        try:
            with self._heartbeat.during(Activity.SAVING):
                staged = self._stage(order)
        finally:
            if was_collecting:
                gc.enable()
        # Last of all, since from here on the threads compete with us.
        checked = self._copier.submit(self._copy_and_check, order, staged, started)
        self.job = self._writer.submit(self.committer.finish, order, staged, checked, started)

    def settle(self) -> Outcome | None:
        """Wait for the save in flight, if there is one."""
        if self.job is None:
            return None
        with self._heartbeat.during(Activity.SAVING):
            self.job.exception()  # Ctrl-C in here leaves the job to be waited for again
        job, self.job, self._staging = self.job, None, None
        return job.result()

    def unseal(self) -> None:
        """Keep the launcher from writing out what is in memory."""
        for buffer in self.areas.buffers:
            buffer.unseal()

    def close(self, *, leave_to_launcher: bool) -> None:
        self._copier.shutdown()
        self._writer.shutdown()
        self.updates.close()
        self.areas.close(leave_to_launcher=leave_to_launcher)

    def _await_copy(self) -> None:
        if staging := self._staging:
            with self._heartbeat.during(Activity.SAVING):
                staging.await_copy()

    @torch.no_grad()
    def _stage(self, order: Order) -> Staged | OSError:
        tree = self._state.capture(with_gradients=self.updates.are_accumulating())
        leaves = leaves_of(tree)
        parts = list(map(local_part, leaves.tensors))
        self._take_stock(leaves, parts)
        if plans := order.must_succeed or self._replicas.is_stale:
            self._replicas.plan(order.topic, self._items, parts)
        course = self._course(at_once=order.must_succeed or self._blocking)
        outline = course.layout.entries + pickle_outline((tree, order.extras), leaves)
        small_files = {outline_name(self._ranks.rank): outline}
        ranges: list[dcp_format.ValueRange] = []
        if self._ranks.rank == 0:
            small_files[dcp_format.VALUES_FILE], ranges = dcp_format.encode_values(leaves.values)
        try:
            area = self.areas.next(course.layout)
        except OSError as error:  # the other ranks learn of it at the meeting
            return error
        self._staging = Staging(course, area, leaves.tensors, parts, compare=not plans)
        return Staged(self._serial, self._staging, small_files, ranges, plans)

    def _take_stock(self, leaves: Leaves, parts: list[torch.Tensor]) -> None:
        if (current := signature(leaves, parts)) != self._signature:
            self._signature, self._items = current, take_inventory(leaves, parts, self._state)

    def _course(self, *, at_once: bool) -> Course:
        layout, groups = self._layout, self._replicas.groups
        if not layout or layout.items is not self._items or layout.groups != groups:
            layout = self._layout = Layout(self._items, groups, self._ranks.rank, self._ranks.size)
            self._courses = {flag: Course(layout, at_once=flag) for flag in (False, True)}
        return self._courses[at_once]

    def _copy_and_check(
        self, order: Order, staged: Staged | OSError, started: float
    ) -> tuple[Proof, float]:
        """Also return how long all that has taken, which is the most that training has lost."""
        if isinstance(staged, OSError):
            raise staged
        staging = staged.staging
        try:
            proof = staging.finish()
        except Mixed as mixed:
            self._blocking = True
            log.warning(
                "%s changed outside an optimizer's step, so a snapshot was dropped and copies "
                "block from now on; pass blocking=True to have that from the start",
                mixed,
            )
            raise
        culprits = staging.non_finite()
        if order.loss is not None and not local_part(torch.as_tensor(order.loss)).isfinite().all():
            culprits.append("the loss")
        if culprits:
            raise NotFinite(culprits[0], order.manifest.step)
        return proof, time.monotonic() - started
