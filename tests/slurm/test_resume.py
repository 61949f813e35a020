"""sbatch, resume and cancel against real Slurm, with no controller to act first."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import SCRIPTS, assert_one_line_error
from training import names, train

from ckpt.storage import directory
from resurge.site.run_watcher import wait_until

ONCE = "[ -e once ] || { touch once; exit 75; }; sleep 600"


def test_many_resumes_at_once_give_one_successor(bare):
    job = bare.submit(ONCE)
    bare.await_state(job, "FAILED")
    said = bare.shell(f"for _ in 1 2 3 4 5 6; do resurge resume {job} & done; wait").stdout

    assert len(bare.jobs()) == 2
    assert len(re.findall(rf"job {job + 1}\b.*--dependency=afterany:{job}\b", said)) == 1
    assert len(said.splitlines()) == 6


def test_a_resume_that_is_killed_after_submitting_is_not_repeated(bare):
    job = bare.submit(ONCE)
    bare.await_state(job, "FAILED")
    fatal = bare.work / "bin"
    fatal.mkdir()
    (fatal / "sbatch").write_text(
        f'#!/bin/sh\n{bare.slurm.command("sbatch")} "$@"\nkill -9 $PPID\n'
    )
    (fatal / "sbatch").chmod(0o755)
    killed = bare.shell(
        f"PATH={fatal}:$PATH RESURGE_CONFIG=/dev/null resurge resume {job}", check=False
    )
    assert killed.returncode in (-9, 137)
    assert len(bare.jobs()) == 2
    assert not bare.events("resubmitted")

    assert f"job {job + 1}" in bare.shell(f"resurge resume {job}").stdout
    assert [event["figures"]["successor"] for event in bare.events("resubmitted")] == [job + 1]
    assert len(bare.jobs()) == 2


def test_cancel_reaches_a_run_between_two_jobs(bare):
    job = bare.submit(ONCE)
    bare.await_state(job, "FAILED")
    bare.shell(f"resurge cancel {job}")

    assert_one_line_error(bare.shell(f"resurge resume {job}", check=False), "cancelled")
    assert len(bare.jobs()) == 1
    assert bare.why(job)["state"] == "cancelled"


def test_cancel_ends_the_successor_given_only_the_first_id(bare):
    job = bare.submit(ONCE)
    bare.await_state(job, "FAILED")
    bare.shell(f"resurge resume {job}")
    bare.await_state(job + 1, "RUNNING")

    (said,) = json.loads(bare.shell(f"resurge cancel {job} --json").stdout)["actions"]
    assert f"ended job {job + 1}" in said
    bare.await_state(job + 1, "CANCELLED")


def test_cancel_racing_resume_leaves_nothing_alive(bare):
    jobs = [
        bare.submit(
            "[ -e $SLURM_JOB_NAME ] || { touch $SLURM_JOB_NAME; exit 75; }; sleep 600",
            f"-J once{n}",
        )
        for n in range(6)
    ]
    for job in jobs:
        bare.await_state(job, "FAILED")
        bare.shell(f"resurge resume {job} & resurge cancel {job}; wait")
    assert {job.state for job in bare.jobs()} <= {"FAILED", "CANCELLED", "COMPLETING"}


def test_the_successor_runs_the_script_as_it_was_submitted(bare):
    job = bare.submit("echo original; exit 75")
    bare.await_state(job, "FAILED")
    (bare.work / "job.sh").write_text("#!/bin/sh\necho edited\n")
    bare.shell(f"resurge resume {job}")
    bare.await_state(job + 1, "FAILED")
    assert bare.output() == "original\noriginal\n"


@pytest.mark.parametrize(
    ("command", "printed", "name"),
    [
        ("resurge sbatch --wrap 'echo hello; exit 75'", "Submitted batch job {}\n", "wrap"),
        ("resurge sbatch -N 1 < job.sh", "Submitted batch job {}\n", "sbatch"),
        ("resurge sbatch -Q job.sh", "", "job.sh"),
        ("resurge sbatch --parsable --wait job.sh || [ $? = 75 ]", "{}\n", "job.sh"),
        (
            "mkdir sub; resurge sbatch -D sub -o ../slurm-%j.out $PWD/job.sh",
            "Submitted batch job {}\n",
            "job.sh",
        ),
    ],
)
def test_every_form_of_sbatch_prints_the_same_and_can_be_resumed(bare, command, printed, name):
    (bare.work / "job.sh").write_text("#!/bin/sh\necho hello; exit 75\n")
    output = bare.shell(command).stdout
    (job,) = bare.jobs()
    assert output == printed.format(job.id)
    bare.await_state(job.id, "FAILED")
    bare.shell(f"resurge resume {job.id}")
    bare.await_state(job.id + 1, "FAILED")
    assert bare.output() == "hello\nhello\n"
    assert [job.name for job in bare.jobs()] == [name, name]


def test_a_hold_in_the_script_holds_only_the_first_job(bare):
    job = bare.submit("#SBATCH --hold\nexit 75")
    bare.shell(f"scontrol release {job}")
    bare.await_state(job, "FAILED")
    bare.shell(f"resurge resume {job}")
    assert bare.await_state(job + 1, "FAILED").exit_code == 75


def test_a_signal_in_the_script_is_not_overridden(bare):
    bare.submit("#SBATCH --signal=B:USR2@30\ntrue")
    (submission,) = bare.work.glob(".resurge/*/submission.json")
    assert json.loads(submission.read_text())["options"] == ["--open-mode=append"]


def test_a_job_submitted_from_inside_another_gets_its_own_cpus(bare):
    (bare.work / "inner.sh").write_text("#!/bin/sh\nsrun printenv SLURM_CPUS_ON_NODE\n")
    bare.shell("srun -c1 resurge sbatch -c4 inner.sh")
    bare.await_state(max(job.id for job in bare.jobs()), "COMPLETED")
    assert bare.output() == "4\n"


def test_a_new_cluster_that_reuses_a_job_id_does_not_inherit_its_run(start_cluster):
    first = start_cluster(bare=True)
    job = first.submit("true", "--hold")
    first.shell(f"resurge cancel {job}")
    old = first.slurm.job(job).submit_time
    wait_until(lambda: time.time() >= old + 1, "the next second")

    second = start_cluster(bare=True)
    second.shell(f"cp -a {first.work}/.resurge .")
    assert second.submit("true", "--hold") == job
    assert second.why(job)["state"] == "queued"


def test_awkward_names_do_not_confuse_the_parser(bare):
    folder = "a|b\nc ü"
    bare.shell(f"mkdir '{folder}'; cd '{folder}'; sbatch --hold -J $'x\\n|' --wrap true")
    (job,) = bare.jobs()
    assert job.work_dir == f"{bare.work}/{folder}"
    assert (job.state, job.reason) == ("PENDING", "JobHeldUser")


def test_mistakes_get_one_line(bare):
    plain = bare.submit("true", "--hold", sbatch="sbatch")
    for command, words in [
        ("resurge sbatch missing.sh", ["missing.sh", "No such file"]),
        ("resurge why 99999", ["99999"]),
        ("resurge why n9", ["n9", "neither a job id nor a node"]),
        ("resurge cancel '1;id'", ["1;id", "not a job id"]),
        (f"resurge resume {plain}", ["has no record"]),
    ]:
        assert_one_line_error(bare.shell(command, check=False), *words)


def test_an_unreachable_slurmctld_gets_one_line(start_cluster):
    bare = start_cluster(bare=True)
    (bare.work / "job.sh").write_text("#!/bin/sh\n")
    bare.sandbox.machine("head").power_off()
    commands = ["status", "why 1", "resume 1", "cancel 1", "controller", "sbatch job.sh"]
    with ThreadPoolExecutor(len(commands)) as pool:
        *ours, sbatch = pool.map(
            lambda words: bare.shell(f"resurge {words}", check=False), commands
        )
    for done in ours:
        assert_one_line_error(done, "cannot reach slurmctld")
    assert_one_line_error(sbatch, "Unable to contact slurm controller")


# A job's own last step, as its launcher takes it without a controller.
LEAVE = """
[ -e once ] && exit 0
touch once
until [ -e leave ]; do sleep 0.1; done
PATH=$PWD/bin:$PATH RESURGE_CONFIG=/dev/null python - <<END
from ckpt.runs.job_context import CurrentRun
from requeue.resubmit.resume import on_interrupted
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config
from slurm_hooks.core.events import Kind
run = CurrentRun(Config(), create=True)
run.emit(Kind.INTERRUPTED, "told to exit", Cause.SIGNAL)
print(on_interrupted(run.slurm, run.record, run.attempt, Cause.SIGNAL, alone=True))
END
exit 75
"""


def wrap(cluster, name, script):
    """Put a script in ./bin that stands between Resurge and one of Slurm's commands, `$real`."""
    path = cluster.work / "bin" / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\nreal={cluster.slurm.command(name)}\n{script}\n")
    path.chmod(0o755)


@pytest.mark.parametrize("refused", ["sbatch", "scontrol update"])
def test_a_job_that_may_not_submit_its_successor_is_requeued(bare, refused):
    job = bare.submit(LEAVE)
    bare.await_state(job, "RUNNING")
    if refused == "sbatch":
        wrap(bare, "sbatch", 'exec $real --partition=gone "$@"')
    else:  # as a site's job_submit plugin can
        wrap(bare, "scontrol", '[ $1 = update ] && echo denied >&2 && exit 1; exec $real "$@"')
    (bare.work / "leave").touch()

    assert "requeued, since" in bare.await_events("requeued")["reason"]
    bare.shell(f"resurge resume {job}")  # which spares the test Slurm's two minutes
    assert bare.await_state(job, "COMPLETED").restarts == 1
    assert len(bare.jobs()) == 1


def test_a_job_keeps_trying_to_resubmit_itself_while_slurmctld_does_not_answer(bare):
    job = bare.submit(LEAVE)
    wrap(bare, "sbatch", '$real "$@" >/dev/null; echo Socket timed out >&2; exit 1')
    (bare.work / "leave").touch()
    bare.await_state(bare.await_events("resubmitted")["figures"]["successor"], "COMPLETED")
    assert [each.id for each in bare.jobs()] == [job, job + 1]


def test_a_restart_count_that_was_inherited_is_not_believed(bare):
    (bare.work / "leave").touch()
    job = bare.submit(LEAVE, sbatch="SLURM_RESTART_COUNT=1 sbatch")
    assert bare.await_events("interrupted")["attempt"] == [job, 0]
    assert bare.await_events("requeued")["attempt"] == [job, 0]


def test_a_successor_reaches_slurm_as_its_submitter_does_and_no_key_is_stored(bare):
    copy = "cp $SLURM_CONF gone.conf; export SLURM_CONF=$PWD/gone.conf RESURGE_CONFIG=/dev/null"
    sbatch = f"{copy}; RESURGE_JOB_KEY=hunter2 resurge sbatch"
    job = bare.submit("exit 75", "--export=ALL,RESURGE_JOB_KEY=hunter2", sbatch=sbatch)
    bare.await_state(job, "FAILED")
    (bare.work / "gone.conf").unlink()
    bare.shell(f"resurge resume {job}")
    bare.await_state(job + 1, "FAILED")
    assert not bare.shell("grep -r hunter2 .resurge", check=False).stdout


@pytest.mark.parametrize(
    ("variable", "directive"), [("SBATCH_WAIT=1", ""), ("", "#SBATCH -N1 --wait -t5")]
)
def test_a_successors_sbatch_does_not_wait_for_it(bare, variable, directive):
    script = f"#!/bin/sh\n{directive}\necho '\n#SBATCH --wait\n'; exit 75\n"
    (bare.work / "job.sh").write_text(script)
    job = int(bare.shell(f"{variable} resurge sbatch --parsable job.sh", check=False).stdout)
    bare.shell(f"resurge resume {job}")
    bare.await_state(job + 1, "FAILED")
    assert bare.output().count("#SBATCH --wait") == 2


def test_a_job_on_another_cluster_is_not_taken_for_one_here(bare):
    """A second cluster is simulated by what sbatch prints."""
    here, name = bare.submit("true", sbatch="sbatch"), bare.slurm.settings()["ClusterName"]
    command = "PATH=$PWD/bin:$PATH RESURGE_CONFIG=/dev/null resurge sbatch -M all job.sh"
    wrap(bare, "sbatch", f"echo Submitted batch job {here} on cluster elsewhere")
    assert "went to cluster elsewhere" in bare.shell(command).stderr
    assert not bare.events()

    wrap(bare, "sbatch", f"echo Submitted batch job {here} on cluster {name}")
    bare.shell(command)
    (submission,) = bare.work.glob(".resurge/*/submission.json")
    assert json.loads(submission.read_text())["options"][-1] == f"--clusters={name}"


def test_new_arguments_reach_every_later_job_as_they_were_typed(bare):
    (bare.work / "job.sh").write_text('#!/bin/sh\nprintf "[%s]" "$@"; echo; exit 75\n')
    job = int(bare.shell("resurge sbatch --parsable job.sh --lr 1").stdout)
    for number, tail in enumerate(["-- --json 'a b' '$(id)' --", "", "--"]):
        bare.await_state(job + number, "FAILED")
        said = bare.shell(f"resurge resume {job} {tail}").stdout
        assert ("arguments are now" in said, "keeps those" in said) == (bool(tail), False)
    bare.await_state(job + 3, "FAILED")
    assert bare.output().splitlines() == ["[--lr][1]", *["[--json][a b][$(id)][--]"] * 2, "[]"]
    assert bare.why(job)["subject"] == bare.why(job + 3)["subject"]


def test_new_arguments_that_could_have_no_effect_are_refused(bare):
    deaf, cancelled = bare.submit("# no $@ here\nexit 75"), bare.submit('echo "$@"; exit 75')
    bare.await_state(deaf, "FAILED")
    bare.shell(f"resurge cancel {cancelled}")
    before = {path: path.read_bytes() for path in bare.work.glob(".resurge/*/submission.json")}
    for job, words in [(deaf, 'add "$@"'), (cancelled, "was cancelled")]:
        assert_one_line_error(bare.shell(f"resurge resume {job} -- --lr 2", check=False), words)
    assert "put -- before" in bare.shell(f"resurge resume {deaf} {cancelled}", check=False).stderr
    assert {path: path.read_bytes() for path in before} == before
    assert len(bare.jobs()) == 2


@pytest.mark.slow
def test_a_rollback_in_the_batch_script_is_not_repeated_by_the_next_job(bare):
    train(bare.work / "saves", 4)
    job = bare.submit("resurge ckpt rollback saves 2; exit 75")
    bare.await_state(job, "FAILED")
    train(bare.work / "saves", 6)
    bare.shell(f"resurge resume {job}")
    bare.await_state(job + 1, "FAILED")
    assert re.findall(r"go on from .*/(step_\d+)", bare.output()) == ["step_2", "step_6"]
    assert names(bare.work / "saves") == ["step_2", "step_4", "step_4.abandoned", "step_6"]


@pytest.mark.slow
def test_a_run_is_extended_given_new_arguments_and_rolled_back_as_the_guide_says(bare):
    def await_output(text):
        wait_until(lambda: text in bare.output(), repr(text))

    (bare.work / "job.sh").write_text(f'#!/bin/sh\nsrun resurge run {SCRIPTS}/steered.py "$@"\n')
    job = int(bare.shell("resurge sbatch --parsable job.sh --steps 15").stdout)
    bare.await_state(job, "COMPLETED")
    assert "has finished" in bare.shell(f"resurge resume {job}").stdout
    bare.shell("resurge ckpt rollback checkpoints 10")
    assert "to go on from step 10" in bare.shell(f"resurge resume {job}").stdout
    bare.await_state(job + 1, "COMPLETED")

    bare.shell(f"resurge resume {job} -- --note longer")
    await_output("step 20 of")
    assert "from step 15 with [longer]" in bare.output()
    said = bare.shell(f"resurge resume {job} -- --note live").stdout
    bare.shell(re.search(r"`(scancel .*?)`", said)[1])
    await_output("with [live]")

    refused = bare.shell("resurge ckpt rollback checkpoints 10", check=False)
    assert_one_line_error(refused, f"scontrol requeuehold {job + 3}")
    bare.shell(f"scontrol requeuehold {job + 3}")
    bare.await_state(job + 3, "PENDING")
    oldest = directory.steps(bare.work / "checkpoints")[-1].step
    bare.shell(f"resurge ckpt rollback checkpoints {oldest}; scontrol release {job + 3}")
    bare.shell(f"resurge resume {job}")  # which spares it Slurm's wait after a requeue
    wait_until(lambda: bare.output().count("with [live]") == 2, "the next start")
    assert re.findall(r"from step (\d+) with", bare.output())[-1] == str(oldest)
    bare.finish()
    assert "falls back" not in bare.output()
    assert len({event["run"] for event in bare.events("started")}) == 1
