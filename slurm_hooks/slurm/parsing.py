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
    *("EndTime", "PreemptTime", "exit_code", "DerivedEC", "NumNodes", "Name", "admin_comment"),
    *("Comment", "Partition", "Dependency", "ExcNodes", "HetJobID"),
)
PAST_JOB_FIELDS = (
    *("JobIDRaw", "JobID", "State", "UID", "GID", "Partition", "NodeList", "NNodes", "WorkDir"),
    *("Submit", "Start", "End", "ExitCode", "DerivedExitCode", "JobName", "Comment"),
)
NODE_FIELDS = (
    "NodeList",
    "StateComplete",
    "Reason",
    "TimeStamp",
    "Comment",
    "PartitionName",
    "Gres",
)
_GPUS = re.compile(r"(?:^|,)gpu:(?:[^,:(]+:)*(\d+)(?=$|[,(])")  # as in gpu:h100:8(S:0-1)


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
            heterogeneous=_number(row["HetJobID"]) > 0,
            partition=row["Partition"],
            batch_host=row["BatchHost"],
            nodes=row["NodeList"],
            node_count=_number(row["NumNodes"].partition("-")[0]),
            excluded=_text(row["ExcNodes"]),
            dependency=_text(row["Dependency"]),
            name=row["Name"],
            comment=_text(row["Comment"]),
            admin_comment=_text(row["admin_comment"]),
            work_dir=row["WorkDir"],
            command=row["Command"],
            submit_time=_number(row["SubmitTime"]),
            start_time=_number(row["StartTime"]),
            end_time=_number(row["EndTime"]),
            preempt_time=_number(row["PreemptTime"]),
            exit_code=_exit_code(row["exit_code"]),
            highest_step_exit_code=_exit_code(row["DerivedEC"]),
        )
        for row in _rows(text, separator, JOB_FIELDS)
    ]


def parse_past_jobs(text: str, separator: str) -> list[Job]:
    """What sacct prints. It knows neither a job's restart count nor its script."""
    return [
        Job(
            id=int(row["JobIDRaw"]),
            handle=row["JobID"],
            state=row["State"].partition(" ")[0],  # as in "CANCELLED by 1000"
            uid=int(row["UID"]),
            gid=int(row["GID"]),
            heterogeneous="+" in row["JobID"],
            partition=row["Partition"],
            nodes=row["NodeList"].removeprefix("None assigned"),
            node_count=_number(row["NNodes"]),
            name=row["JobName"],
            comment=row["Comment"],
            work_dir=row["WorkDir"],
            submit_time=_number(row["Submit"]),
            start_time=_number(row["Start"]),
            end_time=_number(row["End"]),
            exit_code=_exit_code(row["ExitCode"]),
            highest_step_exit_code=_exit_code(row["DerivedExitCode"]),
        )
        for row in _rows(text, separator, PAST_JOB_FIELDS)
    ]


def parse_nodes(text: str, separator: str) -> dict[str, Node]:
    """A node in several partitions is listed once for each."""
    nodes: dict[str, Node] = {}
    for row in _rows(text, separator, NODE_FIELDS):
        name = row["NodeList"]
        others = nodes[name].partitions if name in nodes else frozenset()
        nodes[name] = Node(
            name=name,
            states=frozenset(row["StateComplete"].lower().split("+")),
            reason="" if row["Reason"] == "none" else row["Reason"],
            reason_time=_number(row["TimeStamp"]),
            comment=_text(row["Comment"]),
            partitions=others | {row["PartitionName"]},
            gpus=sum(map(int, _GPUS.findall(row["Gres"]))),
        )
    return nodes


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


def _text(text: str) -> str:
    return "" if text == "(null)" else text


def _number(text: str) -> int:
    """Slurm writes N/A, None, Unknown and more for one that is not set."""
    return int(text) if text.isdigit() else 0


def _exit_code(text: str) -> int:
    """Slurm 22.05 prints a wait status (19200), and later releases code:signal (75:0)."""
    if ":" in text:
        code, signal = map(int, text.split(":"))
    else:
        status = int(text) & 0xFFFF
        code, signal = os.WEXITSTATUS(status), os.WTERMSIG(status)
    return 128 + signal if signal else code
