"""A whole preflight.

The trials, in their order. This collects, and judges only who can go on.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import msgspec

from ckpt.launcher.options import Options
from ckpt.launcher.topology import find_topology
from requeue.controller.notifications import read_routes
from resurge.preflight import evaluate
from resurge.preflight.protocol import Check, GroupSpec, RunnerReply, RunnerRequest
from resurge.preflight.report import PreflightReport, make_report
from resurge.preflight.results import GroupResult, PreflightOptions, Results, group_result
from resurge.preflight.runner_pool import RunnerPool, RunnerSpec, job_runners, local_runner
from resurge.preflight.settings import judge_alert_routing
from resurge.site.files import shipped
from slurm_hooks.core.config import Config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.findings import Finding, Verdict
from slurm_hooks.core.log import log
from slurm_hooks.health.probes import Measurement, Probe, collect
from slurm_hooks.node.probe_sets import MEDIUM_DIAGNOSIS_SECONDS
from slurm_hooks.slurm.client import SlurmError
from slurm_hooks.slurm.model import current_attempt

# For a scout to end the probes that have run out of time, and to say so.
_GRACE_SECONDS = 20
_TIMEOUTS_TO_IMPORT_TORCH = 3  # from a shared file system, by all nodes at once
# The sample checkpoint's bytes
_LEAST_FOR_A_RANK, _MOST_FOR_A_RANK, _MOST_IN_ALL = 8 << 20, 256 << 20, 64 << 30
_SHARE_OF_TIMEOUT_FOR_A_SAVE = 0.05


class CheckSequence:
    def __init__(self, posts: Mapping[str, RunnerSpec], wishes: PreflightOptions) -> None:
        self._posts, self._wishes, self._crew = posts, wishes, RunnerPool()
        self._results = Results(list(posts), lost=self._crew.lost)
        self._latest: dict[str, RunnerReply] = {}
        self._scratch = ""
        self._begun: set[Check] = set()

    def run(self) -> Results:
        folder = self._results.folder = self._on_storage(partial(_nearest, self._wishes.directory))
        self._scratch = str(Path(folder, f".resurge-preflight-{os.urandom(6).hex()}"))
        try:
            self._on_storage(partial(os.mkdir, self._scratch))
            self._crew.start(self._posts)
            self._try_each_node()
            self._try_groups()
        finally:
            self._crew.close()
            try:
                self._on_storage(partial(_remove, self._scratch))
            except ResurgeError:
                log.warning("could not remove %s; delete it", self._scratch)
        return self._results

    def _try_each_node(self) -> None:
        timeout = self._wishes.timeout
        self._alone(Check.HARDWARE, self._posts, timeout)
        self._alone(Check.DIRECTORY, self._posts, timeout)
        if self._wishes.with_dcgm:
            self._alone(Check.DCGM, self._posts, MEDIUM_DIAGNOSIS_SECONDS)
        self._alone(Check.TORCH, self._posts, timeout * _TIMEOUTS_TO_IMPORT_TORCH)
        self._alone(Check.MATMUL, self._results.able(), timeout)

    def _try_groups(self) -> None:
        results = self._results
        ready = results.passed(Check.MATMUL)
        for number in range(evaluate.ROUNDS):
            living = [node for node in ready if node not in results.lost]
            results.pairs += self._together(
                Check.ALL_REDUCE, evaluate.choose_pairs(number, living, results.pairs)
            )
        named = evaluate.bad_nodes(results.pairs)
        ready = [node for node in ready if node not in named]
        results.all_reduce = self._all_together(Check.ALL_REDUCE, ready)
        if results.all_reduce and not results.all_reduce.error:
            writers = set(results.passed(Check.DIRECTORY))
            self._try_checkpoints([node for node in ready if node in writers])

    def _try_checkpoints(self, nodes: Sequence[str]) -> None:
        """A small one shows how large a sample the file system can take in time."""
        results = self._results
        first = results.checkpoint = self._all_together(Check.CHECKPOINT, nodes, _LEAST_FOR_A_RANK)
        if first and not (first.error or first.wrong):
            in_time = first.speed * self._wishes.timeout * _SHARE_OF_TIMEOUT_FOR_A_SAVE
            total = min(self._wishes.state_bytes or in_time, in_time, _MOST_IN_ALL)
            size = min(int(total / sum(map(self._ranks, first.nodes))), _MOST_FOR_A_RANK)
            if size > _LEAST_FOR_A_RANK:
                results.checkpoint = self._all_together(Check.CHECKPOINT, nodes, size)

    def _alone(self, trial: Check, nodes: Iterable[str], seconds: float) -> None:
        orders = {node: self._order(trial, node) for node in nodes}
        self._results.node_replies[trial] = self._ask(trial, orders, seconds)

    def _all_together(
        self, trial: Check, nodes: Sequence[str], sample: int = 0
    ) -> GroupResult | None:
        """Again, for as long as it costs a node."""
        while nodes := [node for node in nodes if node not in self._results.lost]:
            for outcome in self._together(trial, [nodes], sample):
                return outcome
        return None

    def _together(
        self, trial: Check, groups: Sequence[Sequence[str]], sample: int = 0
    ) -> list[GroupResult]:
        """All groups at once. One that loses a node has no outcome, since it shows nothing else."""
        orders = {}
        for group in groups:
            ranks = list(map(self._ranks, group))
            host, size, first = self._latest[group[0]], sum(ranks), 0
            for node, count in zip(group, ranks, strict=True):
                orders[node] = msgspec.structs.replace(
                    self._order(trial, node),
                    group=GroupSpec(host.host, host.port, first, size),
                    bytes_per_rank=sample,
                    folder=f"{self._scratch}/{size}x{sample}",
                )
                first += count
        replies = self._ask(trial, orders, self._wishes.timeout)
        whole = (group for group in groups if all(node in replies for node in group))
        return [group_result({node: replies[node] for node in group}) for group in whole]

    def _ranks(self, node: str) -> int:
        return self._results.gpus_seen(node) or 1

    def _order(self, trial: Check, node: str) -> RunnerRequest:
        return RunnerRequest(
            trial, self._wishes.timeout, self._posts[node].allocation, self._scratch
        )

    def _ask(
        self, trial: Check, orders: Mapping[str, RunnerRequest], seconds: float
    ) -> dict[str, RunnerReply]:
        if orders and trial not in self._begun:
            self._begun.add(trial)
            log.info("checking: %s", trial.value)
        replies = self._crew.request(orders, seconds + _GRACE_SECONDS)
        self._latest |= replies
        return replies

    def _on_storage(self, work: Callable[[], str | None]) -> str:
        """In a probe, since the file system may hang."""

        def read() -> list[Finding | Measurement]:
            try:
                return [Measurement(work() or "", {})]
            except OSError as error:
                return [Finding(Verdict.FAULTY, "", "", error.strerror or str(error))]

        (reading,) = collect([Probe("", "", read, self._wishes.timeout)], None)
        if isinstance(reading, Finding):
            raise ResurgeError(
                f"cannot write in {self._results.folder or self._wishes.directory}: "
                f"{reading.reading}; give the folder for the run's checkpoints"
            )
        assert isinstance(reading, Measurement)
        return reading.subject


def _nearest(directory: str) -> str:
    """A run's folder need not be there yet, and is not made."""
    path = Path(os.path.realpath(directory))
    return str(next(folder for folder in (path, *path.parents) if folder.exists()))


def _remove(folder: str) -> None:
    if Path(folder).exists():
        shutil.rmtree(folder)


def is_led_by_another() -> bool:
    """Under srun the first task does it all, with steps of its own."""
    return bool(find_topology(Options(command=())).position)


def run_preflight(wishes: PreflightOptions, config: Config) -> PreflightReport:
    posts = local_runner(config)
    beside = [
        judge_alert_routing(config, _trouble_with_routes(config)),
        Finding(Verdict.HEALTHY, "advice", "runbooks", str(shipped("docs/runbooks"))),
    ]
    if not wishes.with_dcgm:
        advice = "Memory and PCIe were not tested. Leave out --no-dcgm to test them."
        beside.append(Finding(Verdict.WARNING, "run", "DCGM diagnosis", "skipped", advice=advice))
    try:
        posts = job_runners(config) if current_attempt() else posts
    except SlurmError as error:
        advice = "Only this machine was checked. Run preflight where Slurm's commands work."
        beside.append(Finding(Verdict.COULD_NOT_CHECK, "job", "nodes", str(error), advice=advice))
    return make_report(CheckSequence(posts, wishes).run(), wishes, config, beside)


def _trouble_with_routes(config: Config) -> str:
    try:
        if os.access(config.notify.urls_file, os.R_OK):  # as with a controller of one's own
            read_routes(config.notify)
    except ResurgeError as error:
        return str(error)
    return ""
