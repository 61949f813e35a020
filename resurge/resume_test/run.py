"""Runs a resume test: the script twice undisturbed, and once with two interruptions.

Each start is a real launcher, forked from this process so that torch is imported only once.
"""

import dataclasses
import importlib.util
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import NoReturn

import msgspec

from ckpt.launcher.main import launch
from ckpt.launcher.options import LaunchOptions, LogOptions, RendezvousOptions
from ckpt.launcher.protocol import StalenessTimer
from ckpt.launcher.reporter import Resubmitter
from ckpt.launcher.topology import count_workers
from ckpt.launcher.workers import compile_cache, group, warm_start
from ckpt.runs.identity import RUN_ID_VARIABLE
from resurge.resume_test.compare import Verdict, check_reproducible, find_difference, judge
from resurge.resume_test.scratch import FILES, LinkTree
from resurge.resume_test.trace import PLAN_VARIABLE, Trace, WorkerPlan, read_trace
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import EXIT_INTERRUPTED, one_line
from slurm_hooks.core.log import log
from slurm_hooks.core.processes import adopt_orphans, die_with_parent, kill_descendants
from slurm_hooks.core.units import plural

MIN_STEPS = 3  # one for each start of the interrupted run
_WORKER = "resurge.resume_test.worker"
_SHOWN_LINES = 30
_KILL_SECONDS, _POLL_SECONDS = 30, 0.02
_KEPT_VARIABLES = ("RESURGE_CONFIG", "SLURM_CONF")


class _ScriptFailed(ResurgeError):
    """The script has failed or hung."""


def run_resume_test(
    options: LaunchOptions, resubmitter: Resubmitter, steps: int, timeout: float
) -> Verdict:
    """Test the script on this machine, for `steps` steps, each of which may take `timeout`."""
    if options.kind == "program":
        raise ResurgeError("the test must run the script's Python itself; drop --no-python")
    if not importlib.util.find_spec("torch"):
        raise ResurgeError("the test needs PyTorch; install Resurge with its [torch] extra")
    folder, pid = Path(tempfile.mkdtemp(prefix="resurge-test-")).resolve(), os.getpid()
    try:
        return _test(_Runs(options, resubmitter, folder, timeout), steps)
    finally:
        if os.getpid() == pid:  # a forked worker's exit passes through here too
            shutil.rmtree(folder, ignore_errors=True)


def _test(runs: "_Runs", steps: int) -> Verdict:
    log.info("training %d steps undisturbed on %s, twice", steps, plural(runs.ranks, "rank"))
    first = runs.train_undisturbed(steps)
    if (steps := min(steps, *map(len, first))) < MIN_STEPS:
        raise ResurgeError(
            f"the script ended after {plural(steps, 'step')} of a Checkpointer, a callback or a "
            f"Monitor, and the test needs {MIN_STEPS}; have it call step(), and train for longer"
        )
    first, second = [rank[:steps] for rank in first], runs.train_undisturbed(steps)
    if verdict := check_reproducible(first, second):
        return verdict
    log.info("training them again, with two interruptions")
    runs.reset()
    try:
        for stop in (steps // 3, 2 * steps // 3, steps):
            # Forks hash strings alike, which hides code that depends on the order of a set.
            is_cold = stop == steps and not os.environ.get("PYTHONHASHSEED", "").isdecimal()
            can_resume = runs.train_until(stop, is_cold=is_cold)
            if not can_resume or find_difference(first, second, runs.trace()):
                break
    except _ScriptFailed as failure:
        return judge(first, second, runs.trace(), str(failure))
    return judge(first, second, runs.trace())


class _Runs:
    """Trains in a scratch folder, which is new for each run but always has the same path."""

    def __init__(
        self, options: LaunchOptions, resubmitter: Resubmitter, folder: Path, timeout: float
    ) -> None:
        self.ranks = count_workers(options.nproc_per_node, 1)
        self._given, self._resubmitter, self._timeout = options, resubmitter, timeout
        self._real, self._scratch = Path.cwd(), folder / "run"
        self._traces, self._output = self._scratch / "traces", self._scratch / "output"
        self._hidden = {folder, self._real / ".resurge"}  # with the records of real runs
        if options.checkpoints:
            self._hidden.add(self._real / options.checkpoints)
        _leave_job_and_run()
        os.environ[RUN_ID_VARIABLE] = folder.name
        os.environ.update(group.default_environment(os.environ, self.ranks, 1))
        compile_cache.secure_node_cache()
        if options.warm_start:
            warm_start.preload(dataclasses.replace(options, preload=()))
        adopt_orphans()

    def reset(self) -> None:
        """Delete the last run, and prepare a new one."""
        shutil.rmtree(self._scratch, ignore_errors=True)
        for directory in (self._traces, self._scratch / "tmp"):
            directory.mkdir(parents=True)
        links, given = LinkTree(self._scratch / FILES, self._hidden), self._given
        self._cwd = links.add_working_directory(self._real)
        script, *arguments = given.command
        self._options = dataclasses.replace(
            given,
            kind="module",
            command=[_WORKER, given.kind, script, *map(links.add_argument, arguments)],
            checkpoints=given.checkpoints and str(self._scratch / "checkpoints"),
            nproc_per_node=self.ranks,
            standalone=True,
            size=None,
            spares=0,
            max_restarts=0,
            preload=(),  # they would be imported before their writes are guarded
            rendezvous=RendezvousOptions(),
            logs=LogOptions(),
        )

    def train_undisturbed(self, steps: int) -> Trace:
        """Train a new run for that many steps, or to its end."""
        self.reset()
        self.train_until(steps)
        return self.trace()

    def train_until(self, stop: int, *, is_cold: bool = False) -> bool:
        """Start or resume the run, until it has done `stop` steps. Return False if it finishes."""
        if (steps := stop - len(self.trace()[0])) <= 0:
            return True  # its last save had to wait for this long
        if not (pid := os.fork()):
            self._launch(steps, is_warm=self._options.warm_start and not is_cold)
        try:
            code = self._await_exit(pid)
        finally:
            kill_descendants(_KILL_SECONDS)
        if not code or (code == EXIT_INTERRUPTED and len(self.trace()[0]) >= stop):
            return bool(code)
        raise self._failure("the script failed")

    def trace(self) -> Trace:
        """Return the steps of the latest run."""
        return read_trace(self._traces, self.ranks)

    def _launch(self, steps: int, *, is_warm: bool) -> NoReturn:
        die_with_parent()
        os.chdir(self._cwd)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        output = os.open(self._output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
        for number in (1, 2):
            os.dup2(output, number)
        plan = WorkerPlan(str(self._scratch), str(self._real), str(self._traces), steps)
        os.environ[PLAN_VARIABLE] = msgspec.json.encode(plan).decode()
        tempfile.tempdir = os.environ["TMPDIR"] = str(self._scratch / "tmp")
        os.environ["PWD"] = str(self._cwd)
        launch(dataclasses.replace(self._options, warm_start=is_warm), self._resubmitter)

    def _await_exit(self, pid: int) -> int:
        quiet = StalenessTimer()
        while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
            recorded = sum(file.stat().st_size for file in self._traces.iterdir())
            if quiet.seconds(recorded, time.monotonic()) > self._timeout:
                raise self._failure(
                    f"the script has not finished a step or exited in {self._timeout:g} s; "
                    "if it is only slow, raise --timeout"
                )
            time.sleep(_POLL_SECONDS)
        return os.waitstatus_to_exitcode(ended[1])

    def _failure(self, problem: str) -> _ScriptFailed:
        output = self._output.read_text(errors="replace").replace(str(self._scratch / FILES), "")
        lines = output.splitlines()[-_SHOWN_LINES:]
        shown = "".join(f"\n    {one_line(line)}" for line in lines)
        return _ScriptFailed(f"{problem}. Its output ends with:{shown}" if lines else problem)


def _leave_job_and_run() -> None:
    """Forget the Slurm job and the run that this process is in, so that neither is acted on."""
    for name in list(os.environ):
        if name.startswith(("SLURM_", "RESURGE_")) and name not in _KEPT_VARIABLES:
            del os.environ[name]
    os.environ["WANDB_MODE"] = "disabled"  # or the steps would be logged to the real run's page
