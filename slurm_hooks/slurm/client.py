"""Runs Slurm's commands, and builds on them: waiting for a requeue, and pausing Resurge."""

import math
import os
import pwd
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import SlurmConfig
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt, one_line
from slurm_hooks.core.hostlist import expand_ranges, format_ranges
from slurm_hooks.slurm import parsing
from slurm_hooks.slurm.model import (
    DrainRecord,
    Job,
    Node,
    SlurmSettings,
    with_drain_record,
    with_notice,
)
from slurm_hooks.slurm.parsing import JOB_COLUMNS, NODE_COLUMNS, Columns, parse_jobs, parse_nodes

T = TypeVar("T")

# Preferences such as SQUEUE_USERS would hide jobs from us, and SCANCEL_INTERACTIVE would prompt.
_USER_PREFERENCES = ("SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_", "SACCT_")
# Times in seconds, and lists of array tasks in full.
_OUTPUT_FORMATS = {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}
_ARRAY_TASKS = re.compile(r"([0-9]+)_\[([-0-9,:]+)[%\]]")
_UNREACHABLE = re.compile("Unable to contact slurm controller|Socket timed out|Zero Bytes")
# No range and no list, and no number so long that sinfo runs out of memory over it.
_PLAIN_NAME = re.compile(r"(?!.*[0-9]{19})[A-Za-z0-9][A-Za-z0-9._-]{0,252}")
# On 22.05 a job that restarts the instant it is pending can fail with "Job credential revoked".
SETTLE_SECONDS = 2
_FIRST_POLL_SECONDS, _MAX_POLL_SECONDS = 0.25, 2  # slurmctld may limit a user to two calls a second
_MAX_REQUEUE_DELAY = 300
# The pause is a reservation in the far future, which Slurm keeps across its restarts.
_PAUSE_RESERVATION = "resurge-paused"


class SlurmError(ResurgeError):
    """Slurm refused, did not answer, or said something that we do not understand."""


class Unreachable(SlurmError):
    """slurmctld did not answer, so it may or may not have done what it was asked."""

    def __init__(self, detail: str) -> None:
        super().__init__(f"cannot reach slurmctld ({detail}); check `scontrol ping` and SLURM_CONF")


class Slurm:
    """A stateless client for Slurm's commands. Each call may raise a SlurmError."""

    def __init__(self, config: SlurmConfig) -> None:
        self.config = config

    def jobs(self, *, name: int | str = "", owner: int | None = None, node: str = "") -> list[Job]:
        """Return the jobs that Slurm remembers. An array's bare id as `name` means all tasks."""
        wanted = {"jobs": name, "user": owner, "nodelist": node}
        filters = [f"--{key}={value}" for key, value in wanted.items() if value not in ("", None)]
        if self.config.backend == "pyslurm" and not filters:
            return self._from_pyslurm("jobs", parse_jobs)
        # Without --array, squeue hides a requeued task among those that have yet to start.
        squeue = ["squeue", "--states=all", "--array", "--sort=i", *filters]
        try:
            return self._table(squeue, JOB_COLUMNS, parse_jobs)
        except SlurmError as error:
            if "Invalid job id" in str(error):
                return []
            raise

    def job(self, name: int | str) -> Job | None:
        """Return the job with this id or array handle, or None once Slurm has forgotten it."""
        found = self.jobs(name=name)
        job = next((job for job in found if str(name) in (str(job.id), job.handle)), None)
        # `scontrol requeuehold` looks the same in squeue, but leaves a running job no exit code.
        if job and job.state == "REQUEUE_HOLD" and job.held_by_requeue and job.exit_code:
            shown = self.run("scontrol", "show", "job", job.handle).split()
            return replace(job, held_after_failure="ExpeditedRequeue=Yes" in shown)
        return job

    def jobs_on(self, node: str) -> list[Job]:
        """Return the node's jobs that have not ended."""
        return [job for job in self.jobs(node=node) if not job.ended]

    def with_placement(self, job: Job) -> Job:
        """Add --exclude, --nodelist and --constraint. --Format lacks the first before 24.05."""
        excluded, required, constraint, *_ = *self._job_field(job, "%x %n %f").split(" ", 2), "", ""
        constraint = constraint.removeprefix("(null)")
        return replace(job, excluded=excluded, required=required, constraint=constraint)

    def output_patterns(self, job: Job) -> list[str]:
        """Return the job's --output and --error, with placeholders such as %j still in them."""
        columns: Columns = {"stdout": ("STDOUT", str), "stderr": ("STDERR", str)}
        squeue = ["squeue", "--states=all", f"--jobs={job.handle}"]
        return self._table(squeue, columns, lambda text, separator: text.split(separator)[:-1][:2])

    def batch_script(self, job: Job) -> str:
        """Return a batch job's script, as it was submitted."""
        return self.run("scontrol", "write", "batch_script", job.handle, "-")

    def submit_line(self, job: Job) -> str:
        """Return sbatch's command line, unquoted. Before 25.11 only accounting tells it."""
        if match := re.search(
            r"(?m)^ *SubmitLine=(.*)", self.run("scontrol", "show", "job", job.handle)
        ):
            return match[1]
        if "slurmdbd" not in self.settings()["AccountingStorageType"]:
            return ""
        options = "--allocations", "--noheader", "--parsable2", "--format=SubmitLine"
        return self.run("sacct", *options, f"--jobs={job.handle}").partition("\n")[0]

    def past_jobs(self, *, name: str = "", since: float = 0, owner: int | None = None) -> list[Job]:
        """Return ended jobs from sacct, or none on a cluster without accounting."""
        if "slurmdbd" not in self.settings()["AccountingStorageType"]:
            return []
        start = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(since))
        # sacct takes a delimiter only on its command line, which every user can read. So each
        # field is followed by a time instead, whose format holds the secret.
        separator = _new_separator()
        secret = separator.strip("|")
        fields = (f"{field}%40,Submit%40" for field, _ in parsing.PAST_JOB_COLUMNS.values())
        text = self.run(
            *("sacct", "--allocations", "--noheader", "--parsable", f"--format={','.join(fields)}"),
            f"--jobs={name}" if name else f"--starttime={start}",
            "--allusers" if owner is None else f"--uid={owner}",
            env=self._plain_environment() | {"SLURM_TIME_FORMAT": f"%s_{secret}"},
        )
        text = re.sub(rf"\|[0-9]+_{secret}\|", separator, text).replace(f"_{secret}", "")
        jobs = _parse_output("sacct", parsing.parse_past_jobs, text, separator)
        return [job for job in jobs if job.ended]

    def nodes(self) -> dict[str, Node]:
        """Return all nodes by name."""
        if self.config.backend == "pyslurm":
            return self._from_pyslurm("nodes", parse_nodes)
        # Not --Node: sinfo's time grows with the nodes times the rows that it prints.
        return self._table(["sinfo"], NODE_COLUMNS, parse_nodes)

    def visible_nodes(self) -> dict[str, Node]:
        """Return all nodes by name, or none if PrivateData hides them from this user."""
        try:
            return self.nodes()
        except SlurmError as error:
            if "Access/permission denied" in str(error):
                return {}
            raise

    def node(self, name: str) -> Node:
        """Return one node, which costs slurmctld much less than listing all."""
        found = self._table(["sinfo", "--Node", f"--nodes={name}"], NODE_COLUMNS, parse_nodes)
        return find_node(found, name)

    def settings(self) -> SlurmSettings:
        """Return the output of `scontrol show config`."""
        return SlurmSettings(self.run("scontrol", "show", "config"))

    def has_reservation(self, name: str) -> bool:
        """Return whether a reservation of that name exists."""
        listed = self.run("scontrol", "--oneliner", "show", "reservation")
        return f"ReservationName={name}" in listed.split()

    def update_node(self, name: str, **changes: str) -> None:
        """Run `scontrol update` on a node."""
        if "Reason" in changes:  # scontrol takes a quotation mark off each end
            changes["Reason"] = f'"{changes["Reason"]}"'
        self._update(NodeName=name, **changes)

    def set_drain_record(self, node: Node, record: DrainRecord | None, **changes: str) -> None:
        """Replace or remove the drain record in the node's Comment, along with other changes."""
        self.update_node(node.name, Comment=with_drain_record(node.comment, record), **changes)

    def update_job(self, job: Job, **changes: str) -> None:
        """Run `scontrol update` on a job."""
        self._update(JobId=self._target(job), **changes)

    def post_notice(self, job: Job, cause: Cause, reason: str) -> Job:
        """Say in a job's AdminComment why it should leave a node. Return the job as changed.

        A fault's notice stays for the rest of the attempt, and an evacuation's gives way. A node
        test gets none, since its results are in that field.
        """
        old = job.current_notice
        if job.is_node_test or (old and old.cause is not Cause.EVACUATED):
            return job
        comment = with_notice(job.admin_comment, job.attempt, cause, reason, time.time())
        changed = replace(job, admin_comment=comment)
        if old and (new := changed.notice) and new.reason == old.reason:
            return job
        self.update_job(job, AdminComment=comment)
        return changed

    def send_signal(self, job: Job, number: signal.Signals, *options: str) -> None:
        """Signal a job's steps, or what scancel's `options` select."""
        self.run("scancel", f"--signal={number.value}", *options, job.handle)

    def requeue(self, job: Job) -> None:
        """Requeue a job. One that was running must still be, since a requeue undoes scancel."""
        only_if_running = ["Incomplete"] if job.running else []
        self.run("scontrol", "requeue", *only_if_running, job.handle)

    def hold(self, job: Job) -> None:
        """Hold a job so that its owner may release it. A running one is held once requeued."""
        self.run("scontrol", "uhold", self._target(job))

    def reboot(self, name: str, reason: str) -> None:
        """Ask Slurm to reboot a node. With no next state, a drained node stays drained."""
        self.run("scontrol", "reboot", f"reason={reason}", name)

    def release(self, job: Job) -> None:
        """Release a held job."""
        self.run("scontrol", "release", self._target(job))

    def cancel(self, job: Job) -> None:
        """Cancel a job."""
        self.run("scancel", self._target(job))

    def submit(
        self, arguments: Sequence[str], limits: Mapping[str, int] | None = None, **options: Any
    ) -> int:
        """Run sbatch, and return the new job's id. `options` go to subprocess.run.

        `limits` are the soft limits that sbatch hands on to the job, by names such as "NOFILE".
        """
        argv = [self.command("sbatch"), "--parsable", *arguments]
        if limits:  # a preexec_fn could deadlock in a process with threads
            soft = [
                f"--{name.lower()}={n if n >= 0 else 'unlimited'}:" for name, n in limits.items()
            ]
            argv = [shutil.which("prlimit") or "/usr/bin/prlimit", *soft, "--", *argv]
        printed = self._output("sbatch", argv, **options)
        if not (job_id := parsing.submitted_id(printed)):
            raise SlurmError(f"the output of sbatch was not understood: {one_line(printed)}")
        return job_id

    def command(self, name: str) -> str:
        """Return the full path of one of Slurm's commands. Hooks have no PATH to search."""
        search_path = self.config.bin_dir or f"{os.environ.get('PATH', '')}:/usr/local/bin:/usr/bin"
        if path := shutil.which(name, path=search_path.lstrip(":")):
            return path
        raise SlurmError(f"Slurm's {name} was not found; put it on PATH or set slurm.bin_dir")

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        """Return the environment `base`, pointed at the configured cluster."""
        return {**base, "SLURM_CONF": self.config.conf} if self.config.conf else dict(base)

    def run(self, name: str, *arguments: str, **options: Any) -> str:
        """Run one of Slurm's commands and return its output. `options` go to subprocess.run."""
        return self._output(name, [self.command(name), *arguments], **options)

    def _output(self, name: str, argv: list[str], **options: Any) -> str:
        if "env" not in options:
            options["env"] = self._plain_environment()
        try:
            done = subprocess.run(
                argv,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=self.config.timeout,
                **options,
            )
        except subprocess.TimeoutExpired:
            raise Unreachable(f"{name} got no answer in {self.config.timeout:g} s") from None
        except OSError as error:
            raise SlurmError(f"cannot run {name}: {error}") from None
        if done.returncode:
            printed = os.fsdecode(done.stderr or done.stdout)
            if match := _UNREACHABLE.search(printed):
                raise Unreachable(f"{name}: {match[0]}")
            raise SlurmError(f"{name} failed: {one_line(printed)}")
        return os.fsdecode(done.stdout)

    def _plain_environment(self) -> dict[str, str]:
        plain = {k: v for k, v in os.environ.items() if not k.startswith(_USER_PREFERENCES)}
        return self.environment(plain | _OUTPUT_FORMATS)

    def _job_field(self, job: Job, code: str) -> str:
        """Return one field of a job, by its code in squeue's --format."""
        text = self.run("squeue", "--states=all", f"--format=%A {code}", f"--jobs={job.id}")
        match = re.search(rf"^{job.id} (.*)$", text, re.M)
        return match[1] if match else ""

    def _target(self, job: Job) -> str:
        """Return the id for scontrol. Tasks are queried again: `--array` omits one of 1-99:2."""
        if "[" in job.handle and (match := _ARRAY_TASKS.match(self._job_field(job, "%i"))):
            tasks = format_ranges(map(int, expand_ranges(match[2])))  # scontrol takes no :2 or %2
            return f"{match[1]}_[{tasks}]"
        return job.handle

    def _update(self, **fields: str) -> None:
        self.run("scontrol", "update", *(f"{key}={value}" for key, value in fields.items()))

    def _table(self, argv: list[str], columns: Columns, parse: Callable[[str, str], T]) -> T:
        separator = _new_separator()
        layout = ",".join(f"{field}:{separator}" for field, _ in columns.values())
        # With no TZ, libc looks at /etc/localtime for each time that is printed.
        env = self._plain_environment() | {"TZ": "UTC0"}
        if argv[0] == "squeue":  # a user who could read the separator could forge rows with it
            env["SQUEUE_FORMAT2"] = layout
        else:
            argv = [*argv, f"--Format={layout}"]
        text = self.run(*argv, "--all", "--noheader", env=env)
        return _parse_output(argv[0], parse, text, separator)

    def _from_pyslurm(self, table: str, parse: Callable[[str, str], T]) -> T:
        separator, version = _new_separator(), self.run("sinfo", "--version")
        argv = [sys.executable, "-m", f"{__package__}.pyslurm_backend", table, version]
        env = self._plain_environment() | {parsing.SEPARATOR_VARIABLE: separator}
        # Away from the caller's directory, which `python -m` would import from.
        text = self._output("pyslurm", argv, cwd="/", env=env)
        return _parse_output("pyslurm", parse, text, separator)


def find_node(nodes: Mapping[str, Node], name: str) -> Node:
    """Return the named node, or raise a SlurmError."""
    if name not in nodes:
        raise SlurmError(f"Slurm has no node called {name!r}; set node.name in the config")
    return nodes[name]


def node_addresses(slurm: Slurm, names: Iterable[str]) -> dict[str, str]:
    """Return each node's NodeAddr by name. Names may be untrusted; unknown ones are left out."""
    if not (plain := sorted(set(filter(_PLAIN_NAME.fullmatch, names)))):
        return {}
    options = "--all", "--Node", "--noheader", "--format=%N %o", f"--nodes={','.join(plain)}"
    rows = map(str.split, slurm.run("sinfo", *options).splitlines())
    return {row[0]: row[-1] for row in rows if row and row[0] in plain}


def await_requeue(slurm: Slurm, ended: Attempt, timeout: float) -> Job | None:
    """Wait until the attempt after `ended` is pending and may be started, and return its job.

    Return None if it never is. A start time that is set during COMPLETING is silently lost.
    """
    deadline = time.monotonic() + timeout
    settled, interval = False, _FIRST_POLL_SECONDS
    while (job := slurm.job(ended.job)) and job.restarts <= ended.restarts + 1 and not job.ended:
        requeued = job.restarts > ended.restarts
        if requeued and job.pending:
            if settled:
                return job
            settled = True
            time.sleep(SETTLE_SECONDS)
        elif time.monotonic() > deadline or (requeued and job.running):
            break
        else:
            time.sleep(interval)
            interval = min(2 * interval, _MAX_POLL_SECONDS)
    return None


def start_now(slurm: Slurm, job: Job, delay: float = 0) -> None:
    """Replace the two minutes that Slurm makes a requeued job wait with `delay` seconds."""
    if job.state == "EXPEDITING":  # it has no wait, and its owner may not change it
        return
    if job.start_time < time.time() + _MAX_REQUEUE_DELAY:  # a later one is someone's choice
        slurm.update_job(job, StartTime=f"now+{math.ceil(delay)}")


def is_paused(slurm: Slurm) -> bool:
    """Return whether `resurge pause` is in force."""
    return slurm.has_reservation(_PAUSE_RESERVATION)


def pause(slurm: Slurm) -> None:
    """Make every node only observe, until `unpause`."""
    _as_admin(
        slurm,
        *("create", "reservation", f"ReservationName={_PAUSE_RESERVATION}"),
        *("StartTime=2099-01-01", "Duration=1", "Flags=IGNORE_JOBS,OVERLAP"),
        *(f"Nodes={min(slurm.nodes())}", f"Users={pwd.getpwuid(os.geteuid()).pw_name}"),
    )


def unpause(slurm: Slurm) -> None:
    """End a pause."""
    _as_admin(slurm, "delete", f"ReservationName={_PAUSE_RESERVATION}")


def _as_admin(slurm: Slurm, *arguments: str) -> None:
    try:
        slurm.run("scontrol", *arguments)
    except Unreachable:
        raise
    except SlurmError as error:
        raise SlurmError(f"{error}; this takes root or one of Slurm's operators") from None


def _new_separator() -> str:
    return f"|{os.urandom(6).hex()}|"


def _parse_output(command: str, parse: Callable[[str, str], T], text: str, separator: str) -> T:
    try:
        return parse(text, separator)
    except ValueError as error:
        raise SlurmError(f"the output of {command} was not understood: {error}") from None
