"""`resurge status`, `logs` and `report` on a run outside Slurm, while it trains and afterwards."""

import json
import os
import signal
import subprocess
from pathlib import Path

import forked
import pytest
from launching import RESURGE, RESURGE_RUN, await_log, log, started, worker_pid
from support import SCRIPTS, assert_one_line_error, run

from resurge.site.run_watcher import wait_until

COMMAND = *RESURGE_RUN, SCRIPTS / "paced.py"


@pytest.fixture(autouse=True)
def without_slurm(tmp_path):
    Path(os.environ["RESURGE_CONFIG"]).write_text(f"slurm: {{bin_dir: {tmp_path}}}")


def runs(command="status"):
    return json.loads(run(RESURGE, command, "--json").stdout)["runs"]


def await_status(**fields):
    def matching():
        return [found for found in runs() if fields.items() <= found.items()]

    return wait_until(matching, f"a run with {fields}")[0]


def test_a_run_is_shown_through_a_restart_and_a_second_start():
    for step in (250, 450):
        Path(f"hold-{step}").touch()
    with started(*COMMAND) as launcher:
        live = await_status(current_step=250, step=200, state="running", nodes=1, restarts=0)
        assert (live["run"], live["name"], live["loss"]) == ("local-1", "paced.py", 1 / 250)
        assert live["eta_seconds"] == 750 * live["step_seconds"] > 0
        assert "250/1000  0.004" in run(RESURGE, "status").stdout
        (report,) = runs("report")
        assert (report["state"], report["loss"]["points"][-1]["last"]) == ("running", 250)
        last = report["timeline"][-1]
        assert (last["use"], last["end"]) == ("training", live["stepped_at"])

        os.kill(worker_pid(1), signal.SIGKILL)
        await_log("restored step 200")
        Path("hold-250").unlink()
        await_status(current_step=450, step=400, restarts=1)
        launcher.kill()
        await_status(state="ended", eta_seconds=None)
    Path("hold-450").rename("hold-550")

    with started(*COMMAND) as launcher, Path("followed").open("w") as followed:
        await_status(run="local-1", state="running", current_step=550, restarts=2)
        follower = subprocess.Popen(["resurge", "logs", "local-1", "-f"], stdout=followed)
        wait_until(lambda: "step 550\n" in Path("followed").read_text(), "the log so far")
        Path("hold-550").unlink()
        assert (launcher.wait(120), follower.wait(120)) == (0, 0)
    assert Path("followed").read_text() == log()
    assert await_status(state="finished")["checkpoint"]["step"] == 1000

    (report,) = runs("report")
    assert [found["by_hand"] for found in report["interruptions"]] == [False, True]
    marks, points = report["loss"]["marks"], report["loss"]["points"]
    assert [(mark["kind"], mark["step"]) for mark in marks] == [("restart", 200), ("restart", 400)]
    assert [line[-1]["last"] for line in report["loss"]["undone"]] == [250, 450]
    for point in points:
        steps = range(point["first"], point["last"] + 1)
        assert point["mean"] == pytest.approx(sum(1 / step for step in steps) / len(steps))
        assert point["peak"] == 1 / point["first"]


def test_a_finished_command_starts_a_new_run_and_a_pipe_leaves_no_log(script, monkeypatch):
    monkeypatch.setenv("RESURGE_RUN_ID", "sweep-3")
    for _ in range(2):
        run(forked.start_server() / "resurge", "run", script(""))  # whose output goes to pipes
    assert [(found["run"], found["name"], found["state"]) for found in runs()] == [
        ("local-1", "sweep-3", "finished"),
        ("local-2", "sweep-3", "finished"),
    ]
    for words, problem in [
        ("logs local-1", ">> train.log"),
        ("logs local-3", "knows local-3"),
        ("logs ../local-1", "not a job id"),
        ("logs local-1 -f --json", "leave out"),
        ("cancel local-1", "outside Slurm"),
    ]:
        assert_one_line_error(run(RESURGE, *words.split(), check=False), problem)


def test_the_logs_include_a_standard_error_that_goes_to_a_file_of_its_own(script):
    command = *RESURGE_RUN, script("print('to out'); os.write(2, b'to err\\n')")
    with Path("out").open("w") as out, Path("err").open("w") as err:
        assert forked.Process(command, stdout=out, stderr=err).wait(120) == 0
    shown = run(RESURGE, "logs", "local-1").stdout
    assert "to out" in shown
    assert "to err" in shown


def test_a_run_trains_on_where_no_record_can_be_written(script):
    Path(".resurge").touch()
    done = run(*RESURGE_RUN, script("print('trained')"))
    assert "trained" in done.stdout
    assert done.stderr.count("`resurge status` may not show") == 1
