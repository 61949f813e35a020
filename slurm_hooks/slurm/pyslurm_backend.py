"""The pyslurm back end: `python -m` this module prints the rows that squeue or sinfo would.

It gets a process of its own because pyslurm holds the GIL while it waits for slurmctld, takes no
timeout, reads one slurm.conf for good when it is imported, and exits if it cannot.
"""

import os
import re
import sys
import time
from collections.abc import Iterator
from importlib import metadata
from typing import Any

from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.hostlist import expand_ranges
from slurm_hooks.slurm.parsing import JOB_COLUMNS, NODE_COLUMNS, SEPARATOR_VARIABLE

_Row = dict[str, object]

_REMEDY = "or set slurm.backend to commands"


def require_matching_version(slurm_version: str) -> None:
    """Check pyslurm's version before the import, which may crash if it is for another Slurm."""
    release = ".".join(str(int(part)) for part in re.findall("[0-9]+", slurm_version)[:2])
    remedy = f"install pyslurm {release}.x beside Resurge, {_REMEDY}"
    try:
        installed = metadata.version("pyslurm")
    except metadata.PackageNotFoundError:
        raise ResurgeError(f"it is not installed; {remedy}") from None
    if not installed.startswith(f"{release}."):
        raise ResurgeError(f"version {installed} does not fit {slurm_version.strip()}; {remedy}")


def job_rows(pyslurm: Any) -> Iterator[_Row]:
    """Yield a row of JOB_COLUMNS for each job and each pending array task."""
    for job in pyslurm.Jobs.load().values():
        row = {
            "id": job.id,
            "restarts": job.requeue_count,
            "state": job.state,
            "reason": _text(job, "state_reason") or "None",
            "uid": job.user_id,
            "gid": job.group_id,
            "batch": int(job.is_batch_job),
            "requeueable": int(job.is_requeueable),
            "heterogeneous": job.heterogeneous_id,
            "partition": job.partition,
            "batch_host": job.batch_host if job.is_batch_job else job.submit_host,
            "nodes": job.allocated_nodes,
            "node_count": job.num_nodes,
            "dependency": _dependency(job.dependencies or {}),
            "name": _text(job, "name") or "None",  # pyslurm takes that word for no value
            "comment": _text(job, "comment"),
            "admin_comment": _text(job, "admin_comment"),
            "work_dir": _text(job, "working_directory"),
            "command": _text(job, "command"),
            "submit_time": job.submit_time,
            "start_time": job.start_time,
            "end_time": None if _has_no_time_limit(job) else job.end_time,
            "preempt_time": job.preempt_time,
            "exit_code": f"{job.exit_code or 0}:{job.exit_code_signal or 0}",
            "highest_step_exit_code": (
                f"{job.derived_exit_code or 0}:{job.derived_exit_code_signal or 0}"
            ),
        }
        for handle in _handles(job):
            yield row | {"handle": handle}


def node_rows(pyslurm: Any) -> Iterator[_Row]:
    """Yield a row of NODE_COLUMNS for each node in each of its partitions."""
    for node in pyslurm.Nodes.load().values():
        row = {
            "names": node.name,
            "states": node.state,
            "reason": _text(node, "reason"),
            "reason_time": node.reason_time,
            "comment": _text(node, "comment"),
            "gpus": ",".join(f"{kind}:{count}" for kind, count in node.configured_gres.items()),
        }
        for partition in node.partitions:
            yield row | {"partitions": partition}


def _text(record: Any, name: str) -> str | None:
    try:
        text: str | None = getattr(record, name)
    except UnicodeDecodeError as error:
        return os.fsdecode(error.object)
    return text


def _has_no_time_limit(job: Any) -> bool:
    """Slurm has a job with no time limit end a year from its start."""
    return not isinstance(job.time_limit, int) and (job.end_time or 0) > time.time()


def _handles(job: Any) -> Iterator[str]:
    if waiting := job.array_tasks_waiting:
        yield from (f"{job.array_id}_{task}" for task in expand_ranges(waiting))
    elif job.array_id:
        yield f"{job.array_id}_{job.array_task_id or 0}"  # pyslurm gives None for 0
    elif job.heterogeneous_id:
        yield f"{job.heterogeneous_id}+{job.heterogeneous_offset or 0}"
    else:
        yield str(job.id)


def _dependency(parts: dict[str, Any]) -> str:
    """Rebuild Slurm's text, which pyslurm has taken apart. The order of its kinds is lost."""
    lists = {kind: jobs for kind, jobs in parts.items() if isinstance(jobs, list)}
    terms = [f"{kind}:{job}" for kind, jobs in lists.items() for job in jobs]
    if parts.get("singleton"):
        terms.append("singleton")
    return ("?" if parts.get("satisfy") == "any" else ",").join(terms)


def main(table: str, slurm_version: str) -> None:
    """Print the table "jobs" or "nodes"."""
    separator = os.environ[SEPARATOR_VARIABLE]
    rows, columns = (job_rows, JOB_COLUMNS) if table == "jobs" else (node_rows, NODE_COLUMNS)
    try:
        require_matching_version(slurm_version)
        import pyslurm

        for row in rows(pyslurm):
            cells = ("" if row[name] is None else str(row[name]) for name in columns)
            sys.stdout.buffer.write(os.fsencode(separator.join(cells) + separator + "\n"))
    except ResurgeError as error:
        sys.exit(str(error))
    except Exception as error:  # whatever pyslurm raises
        sys.exit(f"{type(error).__name__}: {error}; check pyslurm's build, {_REMEDY}")


if __name__ == "__main__":
    main(*sys.argv[1:])
