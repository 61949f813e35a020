"""Stores how a job was submitted, and submits it again exactly as its owner did."""

import json
import math
import os
import re
import resource
from collections.abc import Mapping
from pathlib import Path

import msgspec

from ckpt.runs.job_key import KEY_VARIABLE, new_secret
from ckpt.runs.record import RunRecord, write_private
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt
from slurm_hooks.core.files import require_known_version
from slurm_hooks.slurm.client import Slurm

VERSION = 1
# sbatch hands these on to the job, so a successor would otherwise get the controller's.
_LIMITS = ("AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "RSS", "STACK")
_JOB_SCOPED = re.compile(
    r"SLURM_(?!(CONF|CONF_SERVER|JWT)$)|SLURMD_|SRUN_|SBATCH_(CPU|MEM)_BIND|PMIX?_|TORCHELASTIC_"
    r"|((CUDA|HIP|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK)$"
    r"|((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)$|MASTER_(ADDR|PORT)$"
)
# How to reach slurmctld differs from host to host, and a token expires.
_CONNECTION = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_NEVER_STORED = (KEY_VARIABLE, "SLURM_JWT")
_EXPORTED_SECRET = re.compile(rf"\b({'|'.join(_NEVER_STORED)})=[^,]*")
_HEADER = re.compile(r"(?:[ \t]*(?:#.*)?\n)*")  # sbatch reads directives up to the first command
_WAIT_DIRECTIVE = re.compile(r"(?m)^(#SBATCH[^#\n]*?)[ \t](?:--wait|-W)(?=\s)")
_SHELL = re.compile(r"#!.*\b(ba|da|k|z)?sh\b")
_COMMENT = re.compile(r"(?m)^[ \t]*#.*")
_ARGUMENT_USE = re.compile(r"\$\{?[@*1-9]|\b(getopts|BASH_ARGV|argv)\b|\bfor \w+\s*(;\s*)?\bdo\b")


class Submission(msgspec.Struct, kw_only=True):
    """Holds sbatch's inputs. It is stored in the run record."""

    version: int = VERSION
    options: list[str]
    script_name: str
    script: str
    arguments: list[str]
    environment: dict[str, str]
    cwd: str
    umask: int
    limits: dict[str, int]

    def store(self, record: RunRecord) -> None:
        """Write it to the record, using `json` since msgspec refuses text that is not UTF-8."""
        write_private(record.submission_file, json.dumps(msgspec.structs.asdict(self)).encode())

    @classmethod
    def load(cls, record: RunRecord) -> "Submission | None":
        """Read it from the record. Return None if the run did not come from `resurge sbatch`."""
        path = record.submission_file
        try:
            fields = json.loads(path.read_bytes())
            require_known_version(fields["version"], VERSION, path)
            return cls(**fields)
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError):
            raise ResurgeError(f"{path} is corrupt; submit the job again") from None

    def submit_after(
        self, slurm: Slurm, record: RunRecord, predecessor: Attempt, delay: float
    ) -> int:
        """Submit the successor with `--hold`, and return its id."""
        # The script's path tags the new job as a successor, which leaves --comment to its owner.
        script = record.after(predecessor) / "script" / self.script_name
        script.parent.mkdir(exist_ok=True)
        write_private(script, os.fsencode(_without_wait(self.script)))
        environment = {
            **{k: v for k, v in self.environment.items() if k not in (*_CONNECTION, "SBATCH_WAIT")},
            **{name: os.environ[name] for name in _CONNECTION if name in os.environ},
            KEY_VARIABLE: new_secret(),
        }
        after = [f"--dependency=afterany:{predecessor.job}", f"--begin=now+{math.ceil(delay)}"]
        return slurm.submit(
            [*self.options, *after, "--hold", str(script), *self.arguments],
            env=slurm.environment(environment),
            cwd=self.cwd,
            umask=self.umask,
            limits=self._limits_within_ours(),
        )

    def _limits_within_ours(self) -> dict[str, int]:
        limits = {}
        for name, soft in self.limits.items():
            hard = resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))[1]
            limits[name] = soft if hard == resource.RLIM_INFINITY or 0 <= soft <= hard else hard
        return limits


def reads_arguments(script: str) -> bool:
    """Return False for a shell script that never looks at its arguments."""
    return not _SHELL.match(script) or bool(_ARGUMENT_USE.search(_COMMENT.sub("", script)))


def _without_wait(script: str) -> str:
    """Remove `#SBATCH --wait`, with which sbatch would wait for the successor that it holds."""
    header = match[0] if (match := _HEADER.match(script)) else ""
    return _WAIT_DIRECTIVE.sub(r"\1", header) + script[len(header) :]


def capture_submission(
    options: list[str], name: str, script: str, arguments: list[str], environment: dict[str, str]
) -> Submission:
    """Return a submission with this process's directory, umask and limits, and with no key."""
    umask = os.umask(0)
    os.umask(umask)
    return Submission(
        options=[_EXPORTED_SECRET.sub(r"\1", option) for option in options],
        script_name=name,
        script=script,
        arguments=arguments,
        environment={
            name: _EXPORTED_SECRET.sub(r"\1", value)  # as in SBATCH_EXPORT
            for name, value in environment.items()
            if name not in _NEVER_STORED
        },
        cwd=str(Path.cwd()),
        umask=umask,
        limits={key: resource.getrlimit(getattr(resource, f"RLIMIT_{key}"))[0] for key in _LIMITS},
    )


def without_job_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Drop an enclosing job's variables, or the new job would inherit its CPUs, GPUs and ranks."""
    if "SLURM_JOB_ID" not in environment:
        return dict(environment)
    kept = {name: value for name, value in environment.items() if not _JOB_SCOPED.match(name)}
    if environment["SLURM_JOB_ID"] in re.findall("[0-9]+", kept.get("TMPDIR", "")):
        del kept["TMPDIR"]  # the site removes it with that job
    return kept
