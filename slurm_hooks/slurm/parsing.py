"""The text of squeue and sinfo, turned into jobs and nodes.

Their JSON is missing or ignores filters in Slurm 22.05 and has changed shape since, so each
field is followed by a random separator instead, which no job name or reason can imitate.
"""

import os
import re
from collections.abc import Iterator

from slurm_hooks.slurm.model import Job, Node

JOB_FIELDS = (
    *("JobID", "JobArrayID", "RestartCnt", "State", "Reason", "UserID", "GroupID", "BatchFlag"),
    *("Requeue", "BatchHost", "NodeList", "WorkDir", "Command", "SubmitTime", "StartTime"),
    *("EndTime", "PreemptTime", "exit_code", "DerivedEC"),
)
NODE_FIELDS = ("NodeList", "StateComplete", "Reason", "TimeStamp")


def parse_jobs(text: str, separator: str) -> list[Job]:
    return [
        Job(
            id=int(row["JobID"]),
            handle=row["JobArrayID"],
            restarts=int(row["RestartCnt"]),
            state=row["State"],
            reason=row["Reason"],
            uid=int(row["UserID"]),
            gid=int(row["GroupID"]),
            batch=row["BatchFlag"] != "0",
            requeueable=row["Requeue"] != "0",
            batch_host=row["BatchHost"],
            nodes=row["NodeList"],
            work_dir=row["WorkDir"],
            command=row["Command"],
            submit_time=_time(row["SubmitTime"]),
            start_time=_time(row["StartTime"]),
            end_time=_time(row["EndTime"]),
            preempt_time=_time(row["PreemptTime"]),
            exit_code=_exit_code(row["exit_code"]),
            highest_step_exit_code=_exit_code(row["DerivedEC"]),
        )
        for row in _rows(text, separator, JOB_FIELDS)
    ]


def parse_nodes(text: str, separator: str) -> dict[str, Node]:
    """A node in several partitions is listed once for each."""
    return {
        row["NodeList"]: Node(
            name=row["NodeList"],
            states=frozenset(row["StateComplete"].lower().split("+")),
            reason="" if row["Reason"] == "none" else row["Reason"],
            reason_time=_time(row["TimeStamp"]),
        )
        for row in _rows(text, separator, NODE_FIELDS)
    }


def submitted_id(text: str) -> int | None:
    """The job's id in what sbatch printed, with --parsable or without."""
    match = re.search(r"^(?:Submitted batch job )?(\d+)(?:$|;| on cluster)", text, re.MULTILINE)
    return int(match[1]) if match else None


def _rows(text: str, separator: str, fields: tuple[str, ...]) -> Iterator[dict[str, str]]:
    *cells, rest = text.split(separator)
    if rest.strip() or len(cells) % len(fields):
        raise ValueError(f"expected rows of {len(fields)} fields")
    for start in range(0, len(cells), len(fields)):
        first, *others = cells[start : start + len(fields)]
        yield dict(zip(fields, [first.strip(), *others], strict=True))


def _time(text: str) -> int:
    """Slurm writes N/A, None, Unknown and more for a time that is not set."""
    return int(text) if text.isdigit() else 0


def _exit_code(text: str) -> int:
    """Slurm 22.05 prints a wait status (19200), and later releases code:signal (75:0)."""
    if ":" in text:
        code, signal = map(int, text.split(":"))
    else:
        status = int(text) & 0xFFFF
        code, signal = os.WEXITSTATUS(status), os.WTERMSIG(status)
    return 128 + signal if signal else code
