"""Rollbacks beside a real launcher, which restarts its workers and holds their snapshots."""

import os
import re
import signal
from pathlib import Path

import psutil
from launching import RESURGE, await_log, await_steps, finish, log, started, worker_pid
from support import SCRIPTS, assert_one_line_error, run

from resurge.site.run_watcher import wait_until

STEERED = RESURGE, "run", SCRIPTS / "steered.py"


def starts():
    return [int(step) for step in re.findall(r"from step (\d+) with", log())]


def test_a_scripts_rollback_is_repeated_neither_at_a_restart_nor_by_the_next_launcher():
    run(*STEERED, "--steps=15")
    with started(*STEERED, "--resume-from=step_5", once="step 40 of") as launcher:
        os.kill(worker_pid(0), signal.SIGKILL)
        wait_until(lambda: len(starts()) == 2, "the restart")
        await_steps(1)
        finish(launcher)
    assert starts()[0] == 5
    assert starts()[1] >= 37
    assert " from memory" in log()
    last = re.findall(r"step (\d+) of", log())[-1]
    assert f"from step {last} with" in run(*STEERED, "--resume-from=step_5").stdout
    abandoned = {path.name for path in Path("checkpoints").glob("*.abandoned*")}
    assert abandoned == {"step_10.abandoned", "step_15.abandoned"}


def test_a_rollback_is_refused_while_a_launcher_could_go_on_from_its_memory():
    def roll_back():
        return run(RESURGE, "ckpt", "rollback", "checkpoints", "5", check=False)

    with started(*STEERED, once="saved step 5") as launcher:
        assert_one_line_error(roll_back(), "`resurge run`", "stop it first")
        launcher_process = psutil.Process(int(re.search(r"process (\d+)", roll_back().stderr)[1]))
        launcher_process.suspend()  # which holds it between two sets of workers
        try:
            os.kill(worker_pid(0), signal.SIGKILL)
            assert_one_line_error(roll_back(), "`resurge run`", "stop it first")
        finally:
            launcher_process.resume()
        await_log(" from memory")
        finish(launcher)
    assert not list(Path("checkpoints").glob("*.abandoned"))
    assert roll_back().returncode == 0
    assert "took the run back to step 5" in run(RESURGE, "why", "local-1").stdout
