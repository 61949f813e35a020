"""`resurge logs` and `resurge status --watch` follow a run from job to job."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import SCRIPTS, assert_one_line_error, printed_steps

from resurge.site.run_watcher import wait_until


@pytest.mark.slow
def test_a_run_is_followed_into_its_next_job(bare):
    shutil.copy(SCRIPTS / "paced.py", bare.work)
    (bare.work / "my logs").mkdir()
    for step in (150, 650):
        (bare.work / f"hold-{step}").touch()
    options = "--nodes=2 --ntasks-per-node=1 --hold -J gpt -o 'my logs/%x-%4j.out'"
    job = bare.submit("srun resurge run paced.py", options)
    assert_one_line_error(bare.shell(f"resurge logs {job}", check=False), "yet to start", "-f")

    def await_status(**fields):
        def matching():
            return [run for run in bare.status()["runs"] if fields.items() <= run.items()]

        return wait_until(matching, f"a run with {fields}", 150)[0]

    with ThreadPoolExecutor() as pool:
        following = pool.submit(bare.shell, f"resurge logs {job} -f")
        try:
            bare.shell(f"scontrol release {job}")
            await_status(jobs=[job], name="gpt", current_step=150, loss=1 / 150, nodes=2)
            bare.shell(f"scancel --signal=USR1 {job}")
            (bare.work / "hold-150").unlink()
            await_status(jobs=[job, job + 1], current_step=650, restarts=1, state="running")
        finally:
            for hold in bare.work.glob("hold-*"):
                hold.unlink()
    followed = following.result().stdout
    files = [bare.work / f"my logs/gpt-{number:04}.out" for number in (job, job + 1)]
    assert followed == "".join(file.read_text() for file in files)
    assert printed_steps(followed) == list(range(1, 1001))
    listed = json.loads(bare.shell(f"resurge logs {job + 1} --json").stdout)["files"]
    assert listed == [{"job": job + n, "path": str(file)} for n, file in enumerate(files)]


def test_watching_reads_the_record_again_without_asking_slurm(bare):
    job = bare.submit("sleep 600", "--hold")
    (spy := bare.work / "bin/squeue").parent.mkdir()
    spy.write_text(f'#!/bin/sh\necho >> calls\nexec {bare.slurm.command("squeue")} "$@"\n')
    spy.chmod(0o755)
    watch = f"PATH={spy.parent}:$PATH RESURGE_CONFIG=/dev/null resurge status --watch --json"
    lines = bare.shell(f"{watch} | head -2").stdout.splitlines()
    assert [[run["jobs"] for run in json.loads(line)["runs"]] for line in lines] == [[[job]]] * 2
    assert (bare.work / "calls").read_text() == "\n"


def test_both_streams_are_found_for_an_arrays_task_and_without_a_launcher(bare):
    echo = "echo task $SLURM_ARRAY_TASK_ID; echo oh >&2"
    plain = bare.submit(echo, "-e %j.err")
    array = bare.submit(f"{echo}; resurge run --no-python true", "--array=3 -e %A.%a.err")
    bare.await_all_ended()
    assert bare.shell(f"resurge logs {plain}").stdout == "task\noh\n"
    assert bare.shell(f"resurge logs {array}_3").stdout.startswith("task 3\noh\n")
