"""A plain user's jobs under Slurm's cgroups, and in Apptainer."""

import json
import re

import pytest
from lab import image
from lab.cluster import CONTAINER
from lab.user import UserRun
from support import assert_no_step_lost

from resurge.site.run_watcher import wait_until
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import Kind

pytestmark = pytest.mark.lab

ONE_NODE = "--gpus=1 --cpus-per-task=2"
WORLD = {"world.py": "import os; print('world of', os.environ['WORLD_SIZE'])"}
# It runs out of memory in as many starts as its argument says.
LEAK = {
    "leak.py": "import os, sys\n"
    "if int(os.environ['TORCHELASTIC_RESTART_COUNT']) < int(sys.argv[1]): bytearray(3 << 30)"
}


def worlds(run):
    return re.findall(r"world of (\d+)", run.output)


def assert_saves_on_usr1(run):
    run.await_more_steps()
    run.shell(f"scancel --signal=USR1 {run.first_job}")
    run.await_event(Kind.TRAINING, run.await_event(Kind.RESUBMITTED).time, timeout=300)
    run.finish()
    assert_no_step_lost(run.steps)
    assert "not reach" not in run.output


@pytest.fixture
def apptainer():
    if not image.apptainer():
        pytest.skip("needs micromamba, which installs Apptainer")
    return "/opt/apptainer/bin/apptainer exec --bind=/opt/train,/run/resurge,/scratch,/shared"


@pytest.mark.parametrize("task", ["./wrapper.sh", "torchrun --standalone train.py"])
def test_a_job_that_usr1_cannot_reach_is_told_at_its_start(lab, task):
    run = UserRun(lab, {"wrapper.sh": "#!/bin/bash\nresurge run train.py\necho done\n"})
    run.submit(f"srun {task}", ONE_NODE).await_more_steps()
    assert "USR1" in run.output.partition("step 1\n")[0]


def test_a_wrapper_that_execs_the_launcher_saves_on_usr1(lab):
    run = UserRun(lab, {"wrapper.sh": "#!/bin/bash\nexec resurge run train.py\n"})
    assert_saves_on_usr1(run.submit("srun ./wrapper.sh"))


def test_a_job_in_apptainer_saves_on_usr1(lab, apptainer):
    line = f"resurge srun {apptainer} {CONTAINER} /opt/train/bin/resurge run train.py"
    assert_saves_on_usr1(UserRun(lab).submit(line))


@pytest.mark.parametrize("srun", ["srun", "resurge srun"])
def test_no_node_trains_alone_in_a_container_without_slurms_variables(lab, apptainer, srun):
    launcher = f"{apptainer} --cleanenv {CONTAINER} /opt/train/bin/resurge run world.py"
    job = (run := UserRun(lab, WORLD)).submit(f"{srun} {launcher}").await_end()
    if worlds(run):
        assert worlds(run) == ["2", "2"]
    else:
        assert (job.state, "--cleanenv" in run.output) == ("FAILED", True)


def test_no_node_trains_alone_in_a_job_from_an_interactive_shell(lab):
    run = UserRun(lab, WORLD)
    sbatch = "sbatch --parsable --nodes=2 --wrap='srun --ntasks=2 resurge run world.py' >job"
    typed = f"import pty; pty.spawn(['srun', '--pty', 'sh', '-c', {f'env >env; {sbatch}'!r}])"
    (run.folder / "type.py").write_text(typed)
    run.shell("python type.py")
    assert "SLURM_PTY_PORT" in (run.folder / "env").read_text()
    run.first_job = (run.folder / "job").read_text().strip()
    assert (run.await_end().state, worlds(run)) == ("COMPLETED", ["2", "2"])


def test_the_next_job_runs_after_an_oom_kill_that_the_launcher_has_mended(lab):
    run = UserRun(lab, LEAK).submit("srun resurge run leak.py 1", ONE_NODE)
    follower = run.shell(f"sbatch --parsable --dependency=afterok:{run.first_job} --wrap=true")
    run.await_event(Kind.FINISHED)
    assert [event.cause for event in run.history.all(Kind.RESTARTED)] == ["host_oom"]
    wait_until(lambda: lab.slurm.job(follower.strip()).state == "COMPLETED", "the next job")
    assert run.ask(f"why {run.first_job}")["state"] == "finished"


def test_a_script_that_always_runs_out_of_memory_stops_and_is_told_why(lab):
    run = UserRun(lab, LEAK).submit("srun resurge run leak.py 99", ONE_NODE)
    run.await_end()
    why = run.ask(f"why {run.first_job}")
    assert (why["state"], why["cause"]) == ("failed", "host_oom")
    assert not any(node.out_of_service for node in lab.slurm.nodes().values())


def test_a_cancelled_run_is_no_failure(lab):
    run = UserRun(lab).submit("srun resurge run train.py")
    run.await_more_steps()
    run.shell(f"resurge cancel {run.first_job}")
    run.await_end()
    report = run.ask(f"report {run.first_job}")
    assert [each["state"] for each in report["runs"]] == ["cancelled"]
    assert (report["failure_rate"]["failures"], report["recoveries"]) == (0, [])


def test_an_evacuation_moves_a_running_job_with_no_step_lost(lab):
    run = UserRun(lab).submit("srun resurge run train.py")
    run.await_more_steps()
    node = run.job.hosts[1]
    command = f"resurge evacuate {node} --reason 'new BIOS' --timeout 4m --json"
    assert json.loads(lab.machine("head").run(command).stdout)["empty"] == [node]
    resubmitted = run.await_event(Kind.RESUBMITTED)
    run.await_event(Kind.TRAINING, resubmitted.time, timeout=300)
    assert node not in run.job.hosts
    run.finish()
    assert_no_step_lost(run.steps)
    assert resubmitted.cause is Cause.EVACUATED
    assert lab.slurm.node(node).evacuation == "new BIOS"
