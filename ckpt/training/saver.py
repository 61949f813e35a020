"""Saving: snapshot, write, commit. One is in flight at a time, and a thread does most of it."""

import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import msgspec
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ckpt.store import files
from ckpt.store.buffer import Snapshot
from ckpt.store.directory import INDEX, outline_name
from ckpt.store.manifest import Files, Manifest
from ckpt.store.threads import in_threads
from ckpt.training import dcp_format
from ckpt.training.areas import Areas
from ckpt.training.finite import NotFinite
from ckpt.training.home import Home
from ckpt.training.inventory import Group, Item, signature, take_inventory
from ckpt.training.layout import Layout, Share, merge
from ckpt.training.ranks import Ranks
from ckpt.training.replicas import Replicas, all_alike
from ckpt.training.stager import Course, Mixed, Staging
from ckpt.training.state import TrainingState
from ckpt.training.tree import Leaves, leaves_of, local_part, pickle_outline
from slurm_hooks.core.log import log


class Diverged(Exception):
    """Tensors that the ranks had alike now differ, so their parts would not fit together."""


class Order(NamedTuple):
    manifest: Manifest
    extras: dict[str, Any]
    loss: Any
    is_durable: bool
    # It cannot be taken again later, so nothing is left to be found out in the background.
    must_succeed: bool
    alone_seconds: float = math.inf


class Outcome(NamedTuple):
    """The same on every rank."""

    order: Order
    cost: float = 0  # in seconds of training time, at most
    problem: OSError | Mixed | Diverged | None = None


class _Staged(NamedTuple):
    staging: Staging
    small_files: dict[str, bytes]
    value_ranges: list[dcp_format.ValueRange]


class _Offer(NamedTuple):
    share: Share | None  # None if rank 0 has it already
    proof: dict[Group, str]
    has_news: bool
    outlives_us: bool


class Saver:
    """Every rank starts and settles the same saves."""

    def __init__(self, state: TrainingState, ranks: Ranks, home: Home, *, blocking: bool) -> None:
        self._state, self._ranks, self._home, self._blocking = state, ranks, home, blocking
        self.areas = Areas(home.path)
        self.snapshots_are_useful = self.areas.outlive_us
        self.job: Future[Outcome] | None = None
        self.serial = 0
        self.loss_was_applied = not state.optimizers
        self._thread = ThreadPoolExecutor(1, "resurge-saver")
        self._replicas = Replicas(ranks)
        self._signature: list[Any] = []
        self._items: list[Item] = []
        self._layout: Layout | None = None
        self._courses: dict[bool, Course] = {}
        self._staging: Staging | None = None
        self._announced: Layout | None = None
        self._shares: dict[int, Share] = {}
        self._index: tuple[Any, bytes] = None, b""
        self._earlier: files.Earlier | None = None
        self._hook = register_optimizer_step_pre_hook(torch.compiler.disable(self._before_update))

    def start(self, order: Order) -> None:
        """The last save must be settled. The stall ends when this returns."""
        started = time.monotonic()
        with torch.no_grad():
            tree = self._state.capture()
            leaves = leaves_of(tree)
            parts = list(map(local_part, leaves.tensors))
            self._take_stock(leaves, parts)
            plans = order.must_succeed or self._replicas.is_stale
            if plans:
                topic = f"the save of {order.manifest.label}"
                self._replicas.plan(topic, self._items, parts, order.alone_seconds)
            course = self._course(at_once=order.must_succeed or self._blocking)
            outline = course.layout.entries + pickle_outline((tree, order.extras), leaves)
            small_files = {outline_name(self._ranks.rank): outline}
            ranges: list[dcp_format.ValueRange] = []
            if self._ranks.rank == 0:
                small_files[dcp_format.VALUES_FILE], ranges = dcp_format.encode_values(
                    leaves.values
                )
            staged: _Staged | OSError
            try:
                area = self.areas.next(course.layout)
                compare = bool(course.layout.groups) and not plans
                self._staging = Staging(course, area, leaves.tensors, parts, compare=compare)
                staged = _Staged(self._staging, small_files, ranges)
            except OSError as error:  # the other ranks learn of it at the meeting
                staged = error
        self.serial += 1
        self.job = self._thread.submit(self._finish, order, staged, started)

    def settle(self) -> Outcome | None:
        """Wait for the save in flight, if there is one."""
        if self.job is None:
            return None
        self.job.exception()  # Ctrl-C in here leaves the job to be waited for again
        job, self.job, self._staging = self.job, None, None
        return job.result()

    def unseal(self) -> None:
        """Keep the launcher from writing out what is in memory."""
        for buffer in self.areas.buffers:
            buffer.unseal()

    def close(self, *, leave_to_launcher: bool) -> None:
        self._thread.shutdown()
        self._hook.remove()
        self.areas.close(leave_to_launcher=leave_to_launcher)

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        # GradScaler may skip a fused optimizer's step from within.
        self.loss_was_applied = not (self._state.has_scaler or hasattr(optimizer, "found_inf"))
        if staging := self._staging:
            staging.await_copy()

    def _take_stock(self, leaves: Leaves, parts: list[torch.Tensor]) -> None:
        if (current := signature(leaves, parts)) != self._signature:
            self._signature, self._items = current, take_inventory(leaves, parts, self._state)

    def _course(self, *, at_once: bool) -> Course:
        layout, groups = self._layout, self._replicas.groups
        if not layout or layout.items is not self._items or layout.groups != groups:
            layout = self._layout = Layout(self._items, groups, self._ranks.rank, self._ranks.size)
            self._courses = {flag: Course(layout, at_once=flag) for flag in (False, True)}
        return self._courses[at_once]

    def _finish(self, order: Order, staged: _Staged | OSError, started: float) -> Outcome:
        topic, cost = f"the save of {order.manifest.label}", 0.0

        def offer() -> _Offer:
            nonlocal cost
            if isinstance(staged, OSError):
                raise staged
            proof = self._finish_copy(staged.staging)
            cost = time.monotonic() - started - time.thread_time()
            layout = staged.staging.layout
            share = None if layout is self._announced else layout.share
            return _Offer(share, proof, self._replicas.has_news(self._items), self.areas.outlive_us)

        def judge(offers: list[_Offer]) -> tuple[Any, bool, bool]:
            assert isinstance(staged, _Staged)
            staged.small_files[INDEX] = self._make_index(offers, staged.value_ranges)
            folder = self._home.begin(order.manifest) if order.is_durable else None
            return folder, any(o.has_news for o in offers), all(o.outlives_us for o in offers)

        try:
            verdict = self._ranks.decide(topic, offer, judge)
            folder, self._replicas.is_stale, self.snapshots_are_useful = verdict
            assert isinstance(staged, _Staged)
            self._announced, written = staged.staging.layout, []

            def store() -> tuple[Files, float]:
                written.extend(self._store(order, staged, folder))
                return files.checksums(written), cost + time.thread_time()

            def commit(results: list[tuple[Files, float]]) -> tuple[Any, float]:
                sums = {name: blocks for part, _ in results for name, blocks in part.items()}
                manifest = msgspec.structs.replace(order.manifest, files=sums)
                kept = folder and self._home.commit(folder, manifest, started)
                return kept, max(cost for _, cost in results)

            kept, highest_cost = self._ranks.decide(topic, store, commit)
        except (OSError, Mixed, Diverged) as problem:
            self._replicas.is_stale |= isinstance(problem, Diverged)
            self._home.sweep()
            return Outcome(order, problem=problem)
        except NotFinite:
            self._home.sweep()
            raise
        if kept:
            self._earlier = files.Earlier(kept, written)
        if order.manifest.name is None:
            self.areas.rotate()
        return Outcome(order, highest_cost)

    def _finish_copy(self, staging: Staging) -> dict[Group, str]:
        try:
            return staging.finish(self._replicas)
        except Mixed as mixed:
            self._blocking = True
            log.warning(
                "%s changed outside an optimizer's step, so a snapshot was dropped and copies "
                "block from now on; pass blocking=True to have that from the start",
                mixed,
            )
            raise

    def _make_index(self, offers: list[_Offer], values: list[dcp_format.ValueRange]) -> bytes:
        if not all_alike([offer.proof for offer in offers]):
            raise Diverged
        news = {rank: offer.share for rank, offer in enumerate(offers) if offer.share}
        self._shares |= news
        if news or values != self._index[0]:
            tensors = merge([self._shares[rank] for rank in range(len(offers))])
            self._index = values, dcp_format.encode_index(tensors, values)
        return self._index[1]

    def _store(self, order: Order, staged: _Staged, folder: Any) -> list[files.Written]:
        """Check and seal the snapshot while it is being written. The commit waits for both."""
        area = staged.staging.area
        snapshot = Snapshot(
            serial=self.serial,
            rank=self._ranks.rank,
            manifest=order.manifest,
            writer=self._home.writer,
            spans=staged.staging.layout.spans,
            small_files=staged.small_files,
        )

        def check_and_seal() -> list[files.Written]:
            culprits = staged.staging.non_finite()
            if (
                order.loss is not None
                and not local_part(torch.as_tensor(order.loss)).isfinite().all()
            ):
                culprits.append("the loss")
            if culprits:
                raise NotFinite(culprits[0], order.manifest.step)
            area.buffer.seal(snapshot, after=len(area.memory))
            return []

        def write() -> list[files.Written]:
            return files.write_files(folder, snapshot, memoryview(area.memory), self._earlier)

        return in_threads(lambda task: task(), [check_and_seal, write][: 2 if folder else 1])[-1]
