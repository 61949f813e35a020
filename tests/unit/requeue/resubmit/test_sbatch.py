import shlex

import pytest

from requeue.resubmit.sbatch import directive, split_command_line
from requeue.resubmit.submission import without_job_variables


@pytest.mark.parametrize(
    ("typed", "options", "script", "arguments"),
    [
        ("-N 2 -t5 job.sh -N 3", ["-N2", "-t5"], "job.sh", ["-N", "3"]),
        ("--time 5 --exclusive job.sh", ["--time=5", "--exclusive"], "job.sh", []),
        ("-HN 2 -k job.sh", ["--hold", "-N2", "-k"], "job.sh", []),
        ("--job-name job.sh job.sh", ["--job-name=job.sh"], "job.sh", []),
        ("--a-plugins-flag job.sh a", ["--a-plugins-flag"], "job.sh", ["a"]),
        ("--excl --time=5 -- job.sh", ["--excl", "--time=5"], "job.sh", []),
        ("--wrap 'echo a b'", ["--wrap=echo a b"], None, []),
        ("-n1 : -n 2 job.sh :", ["-n1", ":", "-n2"], "job.sh", [":"]),
        ("--exclusive missing.sh", ["--exclusive"], "missing.sh", []),
    ],
)
def test_sbatchs_command_line(tmp_path, monkeypatch, typed, options, script, arguments):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.sh").write_text("#!/bin/sh\n")
    assert split_command_line(shlex.split(typed)) == (options, script, arguments)


@pytest.mark.parametrize(
    ("script", "found"),
    [
        ("#!/bin/sh\n\n#SBATCH -N2 --signal=B:USR1@60\n", "B:USR1@60"),
        ("#!/bin/sh\n#SBATCH --signal=USR1\n#SBATCH --signal 'USR2'\n", "USR2"),
        ("#!/bin/sh\n##SBATCH --signal=USR1\n", None),
        ("#!/bin/sh\n#SBATCH -N2 # --signal=USR1\n", None),
        ("#!/bin/sh\ntrue\n#SBATCH --signal=USR1\n", None),
    ],
)
def test_directives_count_as_sbatch_counts_them(script, found):
    assert directive(script, "signal") == found


def test_only_a_jobs_variables_are_dropped_and_only_inside_a_job():
    own = {"SLURM_CONF": "x", "SBATCH_ACCOUNT": "x", "RANKING": "x"}
    of_job = {"SLURM_JOB_ID": "1", "SRUN_CPUS_PER_TASK": "1", "LOCAL_RANK": "0", "PMIX_RANK": "0"}
    of_job |= {"ROCR_VISIBLE_DEVICES": "0", "TMPDIR": "/scratch/job-1"}
    assert "TMPDIR" in without_job_variables({"SLURM_JOB_ID": "1", "TMPDIR": "/scratch/u1001"})
    assert without_job_variables(own | of_job) == own
    assert without_job_variables({"SLURM_HINT": "x"}) == {"SLURM_HINT": "x"}
