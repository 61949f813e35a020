"""Runs a preflight: each check on all nodes at once, one check after another."""

import os
import shutil
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from pathlib import Path

import msgspec

from ckpt.launcher.options import LaunchOptions
from ckpt.launcher.topology import find_topology
from requeue.controller.notifications import read_routes
from resurge.preflight import pairs
from resurge.preflight.evaluate import PreflightReport, make_report
from resurge.preflight.protocol import Check, GroupSpec, RunnerReply, RunnerRequest
from resurge.preflight.results import GroupResult, PreflightOptions, Results, group_result
from resurge.preflight.runner_pool import RunnerPool, RunnerSpec, job_runners, local_runner
from resurge.preflight.settings import judge_alert_routing
from resurge.site.files import shipped_path
from slurm_hooks.core.config import Config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.findings import Finding, Verdict
from slurm_hooks.core.log import log
from slurm_hooks.health.probes import Measurement, Probe, collect
from slurm_hooks.slurm.client import SlurmError
from slurm_hooks.slurm.model import current_attempt

_GRACE_SECONDS = 20  # for a runner to kill the probes that have timed out, and to reply
_IMPORT_TIMEOUT_FACTOR = 3  # all nodes import torch at once, from a shared file system
# Limits of the sample checkpoint
_MIN_RANK_BYTES, _MAX_RANK_BYTES, _MAX_TOTAL_BYTES = 8 << 20, 256 << 20, 64 << 30
_SAVE_TIMEOUT_FRACTION = 0.05


def is_first_task() -> bool:
    """Tell whether this process should run the preflight. Under srun, only the first task does."""
    return not find_topology(LaunchOptions(command=())).requested_rank


def run_preflight(options: PreflightOptions, config: Config) -> PreflightReport:
    """Check the nodes of the current Slurm job, or else this machine, and judge the results."""
    runners = local_runner(config)
    extra = [
        judge_alert_routing(config, _notify_urls_error(config)),
        Finding(Verdict.HEALTHY, "advice", "runbooks", str(shipped_path("docs/runbooks"))),
    ]
    if not options.dcgm_level:
        advice = "GPU memory and PCIe were not tested. Drop --no-dcgm to test them."
        extra.append(Finding(Verdict.WARNING, "run", Check.DCGM.value, "skipped", advice=advice))
    try:
        runners = job_runners(config) if current_attempt() else runners
    except SlurmError as error:
        advice = "Only this machine was checked. Run preflight where Slurm's commands work."
        extra.append(Finding(Verdict.COULD_NOT_CHECK, "job", "nodes", str(error), advice=advice))
    return make_report(CheckSequence(runners, options).run(), options, config, extra)


class CheckSequence:
    """Runs the checks in order and collects their results. It decides only which nodes go on."""

    def __init__(self, runners: Mapping[str, RunnerSpec], options: PreflightOptions) -> None:
        self._runners = runners
        self._options = options
        self._pool = RunnerPool()
        self._results = Results(list(runners), lost=self._pool.lost)
        self._last_reply: dict[str, RunnerReply] = {}
        self._scratch = ""
        self._announced: set[Check] = set()

    def run(self) -> Results:
        """Run all checks in a scratch directory, which is removed afterwards."""
        parent = self._results.directory = self._in_probe(_existing_parent, self._options.directory)
        self._scratch = str(Path(parent, f".resurge-preflight-{os.urandom(6).hex()}"))
        try:
            self._in_probe(os.mkdir, self._scratch)
            self._pool.start(self._runners)
            self._run_on_each(Check.HARDWARE, self._runners)
            self._run_on_each(Check.DIRECTORY, self._runners)
            self._run_dcgm_and_import_torch()
            self._check_devices()
            self._check_pairs()
            self._check_together()
        finally:
            self._pool.close()
            try:
                self._in_probe(_remove_tree, self._scratch)
            except ResurgeError:
                log.warning("could not remove %s; delete it by hand", self._scratch)
        return self._results

    def rounds(self) -> Generator[Results, None, None]:
        """Run a node test: DCGM once, and then the trials for as long as results are taken.

        The runners end when the generator is closed.
        """
        try:
            self._pool.start(self._runners)
            self._run_dcgm_and_import_torch()
            while True:
                self._check_devices()
                self._check_pairs()
                self._run_on_each(Check.HARDWARE, self._runners)  # last, to see what the load did
                yield self._results
                self._results.pairs = []
        finally:
            self._pool.close()

    def _run_dcgm_and_import_torch(self) -> None:
        options = self._options
        if options.dcgm_level:
            self._run_on_each(Check.DCGM, self._runners, options.dcgm_timeout)
        self._run_on_each(Check.TORCH, self._runners, options.timeout * _IMPORT_TIMEOUT_FACTOR)

    def _check_devices(self) -> None:
        results, check = self._results, Check.LOCAL_ALL_REDUCE
        self._run_on_each(Check.MATMUL, results.compatible_nodes())
        gpus = {node: results.torch_gpus(node) for node in results.completed(Check.MATMUL)}
        self._run_on_each(Check.HOST_COPY, [node for node in gpus if gpus[node]])
        requests = self._group_requests(check, [[node] for node in gpus if gpus[node] > 1])
        results.node_replies[check] = self._send(check, requests, self._options.timeout)

    def _check_pairs(self) -> None:
        results = self._results
        nodes = results.completed(Check.MATMUL)
        for turn in range(pairs.ROUNDS):
            alive = [node for node in nodes if node not in results.lost]
            groups = pairs.choose_pairs(turn, alive, results.pairs)
            results.pairs += self._run_in_groups(Check.ALL_REDUCE, groups)

    def _check_together(self) -> None:
        results = self._results
        bad = pairs.bad_nodes(results.pairs)
        nodes = [node for node in results.completed(Check.MATMUL) if node not in bad]
        results.all_reduce = self._run_on_all(Check.ALL_REDUCE, nodes)
        if results.all_reduce and not results.all_reduce.error:
            writers = set(results.completed(Check.DIRECTORY))
            results.checkpoint = self._check_checkpoint([node for node in nodes if node in writers])

    def _check_checkpoint(self, nodes: Sequence[str]) -> GroupResult | None:
        """Save a small sample, and then as large a one as the file system can take in time."""
        small = self._run_on_all(Check.CHECKPOINT, nodes, _MIN_RANK_BYTES)
        if not small or small.failure:
            return small
        in_time = small.speed * self._options.timeout * _SAVE_TIMEOUT_FRACTION
        total = min(self._options.state_bytes or in_time, in_time, _MAX_TOTAL_BYTES)
        size = min(int(total / sum(map(self._rank_count, small.nodes))), _MAX_RANK_BYTES)
        return self._run_on_all(Check.CHECKPOINT, nodes, size) if size > _MIN_RANK_BYTES else small

    def _run_on_each(self, check: Check, nodes: Iterable[str], timeout: float = 0) -> None:
        timeout = timeout or self._options.timeout
        requests = {node: self._request(check, node, timeout) for node in nodes}
        self._results.node_replies[check] = self._send(check, requests, timeout)

    def _run_on_all(self, check: Check, nodes: Sequence[str], size: int = 0) -> GroupResult | None:
        """Run a check in one group. Whenever that loses a node, run it again with the rest."""
        while nodes := [node for node in nodes if node not in self._results.lost]:
            if results := self._run_in_groups(check, [nodes], size):
                return results[0]
        return None

    def _run_in_groups(
        self, check: Check, groups: Sequence[Sequence[str]], bytes_per_rank: int = 0
    ) -> list[GroupResult]:
        """Run a check in all groups at once. One that loses a node tells nothing of the others."""
        requests = self._group_requests(check, groups, bytes_per_rank)
        replies = self._send(check, requests, self._options.timeout)
        complete = (group for group in groups if all(node in replies for node in group))
        return [group_result({node: replies[node] for node in group}) for group in complete]

    def _group_requests(
        self, check: Check, groups: Sequence[Sequence[str]], bytes_per_rank: int = 0
    ) -> dict[str, RunnerRequest]:
        requests = {}
        for group in groups:
            master = self._last_reply[group[0]]
            first_rank, world_size = 0, sum(map(self._rank_count, group))
            for node in group:
                requests[node] = msgspec.structs.replace(
                    self._request(check, node, self._options.timeout),
                    group=GroupSpec(master.host, master.port, first_rank, world_size),
                    bytes_per_rank=bytes_per_rank,
                    directory=f"{self._scratch}/{world_size}x{bytes_per_rank}",
                )
                first_rank += self._rank_count(node)
        return requests

    def _rank_count(self, node: str) -> int:
        return self._results.torch_gpus(node) or 1

    def _request(self, check: Check, node: str, timeout: float) -> RunnerRequest:
        allocation, level = self._runners[node].allocation, self._options.dcgm_level
        return RunnerRequest(check, timeout, allocation, self._scratch, dcgm_level=level)

    def _send(
        self, check: Check, requests: Mapping[str, RunnerRequest], timeout: float
    ) -> dict[str, RunnerReply]:
        if requests and check not in self._announced:
            self._announced.add(check)
            log.info("checking: %s", check.value)
        replies = self._pool.send(requests, timeout + _GRACE_SECONDS)
        self._last_reply |= replies
        return replies

    def _in_probe(self, operation: Callable[[str], str | None], path: str) -> str:
        """Call `operation(path)` in a child process, since the file system may hang."""

        def read() -> list[Finding | Measurement]:
            try:
                return [Measurement(operation(path) or "", {})]
            except OSError as error:
                return [Finding(Verdict.FAULTY, "", "", error.strerror or str(error))]

        (reading,) = collect([Probe("", "", read, self._options.timeout)], None)
        if isinstance(reading, Finding):
            raise ResurgeError(
                f"cannot write in {self._results.directory or self._options.directory}: "
                f"{reading.reading}; name the directory for the run's checkpoints"
            )
        assert isinstance(reading, Measurement)
        return reading.subject


def _existing_parent(directory: str) -> str:
    """Return the directory, or its nearest parent that exists. Preflight does not create it."""
    path = Path(os.path.realpath(directory))
    return str(next(parent for parent in (path, *path.parents) if parent.exists()))


def _remove_tree(directory: str) -> None:
    if Path(directory).exists():
        shutil.rmtree(directory)


def _notify_urls_error(config: Config) -> str:
    """Return what is wrong with notify.urls_file, if this user may read it."""
    try:
        if os.access(config.notify.urls_file, os.R_OK):
            read_routes(config.notify)
    except ResurgeError as error:
        return str(error)
    return ""
