"""Parses the text of squeue, sinfo and sacct into jobs and nodes.

Their JSON is missing or ignores filters in Slurm 22.05 and has changed shape since, so each
field is followed by a random separator instead, which no job name or reason can imitate.
It must stay off the command lines that list jobs, since every user of the host can read those.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import groupby, repeat
from typing import Any

from msgspec.structs import replace

from slurm_hooks.core.hostlist import expand, format_ranges
from slurm_hooks.slurm.model import Job, Node

# For each of our attributes, Slurm's name for the field and how to read it.
Columns = Mapping[str, tuple[str, Callable[[str], Any]]]

SEPARATOR_VARIABLE = "RESURGE_SEPARATOR"  # for the pyslurm back end
_GPUS = re.compile(r"(?:^|,)gpu:(?:[^,:(]+:)*([0-9]+)(?=$|[,(])")  # as in gpu:h100:8(S:0-1)


def _integer(text: str) -> int:
    if not text.isascii():  # int() takes the digits of any script
        raise ValueError(f"{text!r} is not a number")
    return int(text)


def _number(text: str) -> int:
    """Slurm writes N/A, None, Unknown and more for one that is not set."""
    return _integer(text) if text[:1].isdigit() else 0


def _unsigned(text: str) -> int:
    """Slurm 22.05 prints a uid above 2**31 as a negative number."""
    return _integer(text) % 2**32


def _text(text: str) -> str:
    return "" if text == "(null)" else text


def _exit_code(text: str) -> int:
    """Slurm 22.05 prints a wait status (19200), and later releases code:signal (75:0)."""
    if text in ("", "-2"):  # how each prints one that is not set
        return 0
    if ":" in text:
        code, signal = map(_integer, text.split(":"))
    else:
        status = _integer(text) & 0xFFFF
        code, signal = os.WEXITSTATUS(status), os.WTERMSIG(status)
    return 128 + signal if signal else code


JOB_COLUMNS: Columns = {
    "id": ("JobID", _integer),
    "handle": ("JobArrayID", str),
    "restarts": ("RestartCnt", _integer),
    "state": ("State", str),
    "reason": ("Reason", str),
    "uid": ("UserID", _unsigned),
    "gid": ("GroupID", _unsigned),
    "batch": ("BatchFlag", lambda text: _integer(text) != 0),
    "requeueable": ("Requeue", lambda text: _integer(text) != 0),
    "heterogeneous": ("HetJobID", lambda text: _number(text) > 0),
    "partition": ("Partition", str),
    "batch_host": ("BatchHost", lambda text: "" if text == "n/a" else text),
    "nodes": ("NodeList", str),
    "node_count": ("NumNodes", lambda text: _number(text.partition("-")[0])),
    "dependency": ("Dependency", _text),
    "name": ("Name", str),
    "comment": ("Comment", _text),
    "admin_comment": ("admin_comment", _text),
    "work_dir": ("WorkDir", str),
    "command": ("Command", _text),
    "submit_time": ("SubmitTime", _number),
    "start_time": ("StartTime", _number),
    "end_time": ("EndTime", _number),
    "preempt_time": ("PreemptTime", _number),
    "exit_code": ("exit_code", _exit_code),
    "highest_step_exit_code": ("DerivedEC", _exit_code),
}
# sacct knows neither a job's restart count (before 24.11) nor its script.
PAST_JOB_COLUMNS: Columns = {
    "id": ("JobIDRaw", _integer),
    "handle": ("JobID", str),
    "state": ("State", lambda text: text.partition(" ")[0]),  # as in "CANCELLED by 1000"
    "uid": ("UID", _unsigned),
    "gid": ("GID", _unsigned),
    "partition": ("Partition", str),
    "nodes": ("NodeList", lambda text: text.removeprefix("None assigned")),
    "node_count": ("NNodes", _number),
    "name": ("JobName", str),
    "comment": ("Comment", str),
    "admin_comment": ("AdminComment", str),
    "work_dir": ("WorkDir", str),
    "submit_time": ("Submit", _number),
    "start_time": ("Start", _number),
    "end_time": ("End", _number),
    "exit_code": ("ExitCode", _exit_code),
    "highest_step_exit_code": ("DerivedExitCode", _exit_code),
}
NODE_COLUMNS: Columns = {
    "names": ("NodeList", lambda text: expand(text.strip())),
    "states": ("StateComplete", lambda text: frozenset(text.lower().split("+"))),
    "reason": ("Reason", lambda text: "" if text == "none" else text),
    "reason_time": ("TimeStamp", _number),
    "comment": ("Comment", _text),
    "partitions": ("PartitionName", lambda text: frozenset([text])),
    "gpus": ("Gres", lambda text: sum(map(int, _GPUS.findall(text)))),
}


def parse_jobs(text: str, separator: str) -> list[Job]:
    """Parse squeue's rows. An array's pending tasks share its id, and become one job."""
    jobs = []
    rows = (Job(**row) for row in _rows(text, separator, JOB_COLUMNS))
    for _, (job, *others) in groupby(rows, lambda job: job.id):
        if others:
            tasks = [_integer(task.handle.partition("_")[2]) for task in (job, *others)]
            job = replace(job, handle=f"{job.handle.partition('_')[0]}_[{format_ranges(tasks)}]")
        jobs.append(job)
    return jobs


def parse_past_jobs(text: str, separator: str) -> list[Job]:
    """Parse sacct's rows."""
    rows = _rows(text, separator, PAST_JOB_COLUMNS)
    return [Job(**row, heterogeneous="+" in row["handle"], from_accounting=True) for row in rows]


def parse_nodes(text: str, separator: str) -> dict[str, Node]:
    """Parse sinfo's rows. Each holds the nodes of one partition that are otherwise alike."""
    nodes: dict[str, Node] = {}
    for row in _rows(text, separator, NODE_COLUMNS):
        names, partition = row.pop("names"), row.pop("partitions")
        for name in names:
            partitions = nodes[name].partitions | partition if name in nodes else partition
            nodes[name] = Node(name, partitions=partitions, **row)
    return {name: nodes[name] for name in sorted(nodes, key=lambda name: (len(name), name))}


def submitted_id(text: str) -> int | None:
    """Return the job id in what sbatch printed, with --parsable or without."""
    match = re.search(r"^(?:Submitted batch job )?([0-9]+)(?:$|;| on cluster)", text, re.MULTILINE)
    return int(match[1]) if match else None


def submitted_cluster(text: str) -> str | None:
    """Return the cluster that sbatch has named beside the job id, as it does with --clusters."""
    match = re.search(r"^(?:Submitted batch job )?[0-9]+(?:;| on cluster )(\S+)", text, re.M)
    return match[1] if match else None


def _rows(text: str, separator: str, columns: Columns) -> Iterator[dict[str, Any]]:
    cells, width = text.split(separator), len(columns)
    if cells.pop().strip() or len(cells) % width:
        raise ValueError(f"expected rows of {width} fields")
    # Most values recur down a column. Each is read once, and the jobs then share one copy of it.
    values = [map(cache(read), cells[i::width]) for i, (_, read) in enumerate(columns.values())]
    return map(dict, map(zip, repeat(columns), zip(*values, strict=True)))
