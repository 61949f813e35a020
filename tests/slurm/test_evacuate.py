"""`resurge evacuate`, and jobs without a launcher on a faulty node."""

import json

import pytest
from support import assert_no_step_lost, assert_one_line_error, needs_root, printed_steps

from requeue.fleet.node_tests import submit_node_test
from resurge.site.run_watcher import wait_until


def evacuate(cluster, hosts, options="", check=True):
    command = f"resurge evacuate '{hosts}' --reason 'new BIOS' --json {options}"
    done = cluster.shell(command, as_admin=True, check=check)
    print(done.stderr)
    return done.returncode, json.loads(done.stdout)


def submit_plain(cluster, name, on_signal, options="--comment=resurge", signal="B:USR2@600"):
    """Submit a job that notes each start and signal, and runs until it is requeued."""
    body = f"""#SBATCH --signal={signal}
        trap 'echo signal >> {name}; {on_signal}' USR2
        echo start >> {name}
        [ $SLURM_RESTART_COUNT ] || while true; do sleep 0.1; done"""
    job = cluster.submit(body, options, sbatch="sbatch")
    wait_until((cluster.work / name).exists, f"job {job} to start")
    return job


def notes(cluster, name):
    return (cluster.work / name).read_text().split()


def test_a_running_job_moves_with_no_step_lost_even_in_observe_mode(cluster):
    cluster.only_observe()
    job = cluster.submit_training()
    cluster.await_events("training")
    node = cluster.nodes_of(job)[1]

    _, status = evacuate(cluster, node, "--timeout=1m")
    assert (status["empty"], status["occupied"], status["jobs"]) == ([node], [], [])
    resubmitted = cluster.await_events("resubmitted")
    assert_no_step_lost(cluster.finish())
    assert resubmitted["cause"] == "evacuated"
    assert f"{node} is evacuated: new BIOS" in resubmitted["reason"]
    assert node not in cluster.nodes_of(resubmitted["figures"]["successor"])
    why = cluster.why(node)
    assert (why["state"], why["reason"]) == ("evacuating", "new BIOS")
    report = json.loads(cluster.shell("resurge report --json").stdout)
    assert [found["kind"] for found in report["runs"][0]["interruptions"]] == ["scheduled"]
    assert report["worst_nodes"] == []


@pytest.mark.slow
def test_a_job_with_a_spare_moves_within_its_allocation(cluster):
    body = "srun resurge run --spares=1 --rdzv-conf=last_call_timeout=60 train.py"
    job = cluster.submit(body, "--nodes=2 --ntasks-per-node=1 --gpus-per-node=1")
    cluster.await_events("training")
    node, spare = cluster.nodes_of(job)

    evacuate(cluster, node, "--timeout=1ms", check=False)  # the evacuation outlives the command
    restarted = cluster.await_events("restarted", timeout=60)
    assert restarted["cause"] == "evacuated"
    assert f"1 rank on {spare}" in restarted["reason"]
    code, status = evacuate(cluster, node, "--timeout=1ms", check=False)
    assert (code, status["occupied"], status["jobs"][0]["will_leave"]) == (3, [node], False)
    assert "keeps its allocation" in status["jobs"][0]["reason"]
    steps = len(printed_steps(cluster.output()))
    wait_until(lambda: len(printed_steps(cluster.output())) > steps, "a step on the spare")
    assert_no_step_lost(cluster.finish())
    assert [job.restarts for job in cluster.jobs()] == [0]


def test_jobs_without_a_launcher_are_requeued_once_if_they_opt_in(site):
    cluster = site.cluster
    site.start_controller()
    cluster.slurm.update_node("n[2-4]", State="DRAIN", Reason="resurge: GPU 0 is lost")
    exits = submit_plain(cluster, "exits", "exit 0")
    lingers = submit_plain(cluster, "lingers", "true", signal="B:USR2@2")
    cancelled = submit_plain(cluster, "cancelled", "scancel $SLURM_JOB_ID")
    unasked = submit_plain(cluster, "unasked", "exit 0", options="")
    after = cluster.submit("echo after >> exits", f"-d afterok:{exits}", sbatch="sbatch")
    cluster.slurm.update_node("n[3-4]", State="RESUME")

    code, status = evacuate(cluster, "n[1-2]", "--timeout=1ms", check=False)
    assert (code, status["empty"], status["occupied"]) == (3, ["n2"], ["n1"])
    assert [job["job"] for job in status["jobs"] if not job["will_leave"]] == [str(unasked)]
    assert cluster.slurm.node("n2").reason == "resurge: GPU 0 is lost; resurge evacuate: new BIOS"
    site.await_metric("controller", "resurge_nodes evacuating", 1)
    for job in (exits, lingers):
        wait_until(lambda job=job: cluster.slurm.job(job).restarts, f"the requeue of job {job}")
        cluster.await_state(job, "COMPLETED")
    cluster.await_state(after, "COMPLETED")
    cluster.await_state(cancelled, "CANCELLED")
    site.await_ledger("cancelled", job=cancelled)
    assert [job.id for job in cluster.jobs() for _ in range(job.restarts)] == [exits, lingers]
    assert notes(cluster, "exits") == ["start", "signal", "start", "after"]
    assert notes(cluster, "lingers") == ["start", "signal", "start"]
    assert notes(cluster, "unasked") == ["start"]
    events = [e for e in cluster.why(lingers)["events"] if e["attempt"] == [lingers, 0]]
    _, signalled, requeued = events
    assert (requeued["kind"], requeued["cause"]) == ("requeued", "evacuated")
    assert requeued["time"] >= signalled["time"] + 2
    assert cluster.why(unasked)["events"][0]["reason"] == "n1 is evacuated: new BIOS"

    interrupt = """resurge evacuate n1 --reason 'new BIOS' > progress &
        until grep -qs waiting progress; do sleep 0.1; done; kill $!; wait $!"""
    done = cluster.shell(interrupt, check=False)
    assert (done.returncode, done.stderr[:22]) == (3, "The evacuation goes on")
    cluster.shell(f"scancel {unasked}")
    assert evacuate(cluster, "n[1-2]")[1]["empty"] == ["n1", "n2"]


@pytest.mark.slow
@needs_root
def test_accounting_tells_a_signal_of_the_command_line_and_keeps_the_notice(site):
    cluster, accounting = site.cluster, site.start_accounting()
    site.stop_slurmctld()
    site.start_slurmctld(**accounting, MinJobAge=2)
    site.start_controller()
    options = "--comment=resurge --signal=B:USR2@600"
    asked = submit_plain(cluster, "asked", "exit 0", options, signal="B:HUP@600")
    unasked = submit_plain(cluster, "unasked", "exit 0", options="")
    wait_until(lambda: cluster.slurm.submit_line(cluster.slurm.job(asked)), "accounting")

    evacuate(cluster, "n1", "--timeout=1ms", check=False)
    wait_until(lambda: len(notes(cluster, "asked")) == 3, "the second start")
    assert notes(cluster, "asked") == ["start", "signal", "start"]
    cluster.shell(f"scancel {unasked}")

    def past_notices():
        return [job.notice for job in cluster.slurm.past_jobs(name=str(unasked))]

    assert wait_until(past_notices, "accounting")[0].reason == "n1 is evacuated: new BIOS"


def test_a_lost_gpu_is_told_to_its_job_which_is_requeued_if_it_opts_in(cluster):
    cluster.slurm.update_node("n[2-4]", State="DRAIN", Reason="so that all jobs share n1")
    asked = submit_plain(cluster, "asked", "exit 1", "--gpus=1 --comment=resurge")
    unasked = submit_plain(cluster, "unasked", "exit 1", "--gpus=1")
    unhurt = submit_plain(cluster, "unhurt", "exit 1", "--gpus=1 --comment=resurge")
    cluster.slurm.update_node("n[2-4]", State="RESUME")
    cluster.inject("n1", "xid:119", gpu=0)
    cluster.inject("n1", "xid:119", gpu=1)

    assert cluster.await_events("requeued")["cause"] == "gpu_fault"
    cluster.await_state(asked, "COMPLETED")
    cluster.await_controller()
    assert notes(cluster, "asked") == ["start", "signal", "start"]
    assert [job.id for job in cluster.jobs() for _ in range(job.restarts)] == [asked]
    assert "n1 was drained: GPU 1" in cluster.shell(f"scontrol show job {unasked}").stdout
    why = cluster.why(unasked)
    assert (why["state"], why["events"][0]["cause"]) == ("running", "gpu_fault")
    assert notes(cluster, "unasked") == notes(cluster, "unhurt") == ["start"]
    assert cluster.slurm.job(unhurt).admin_comment == ""


def test_an_idle_test_is_cancelled(bare):
    test = submit_node_test(bare.sandbox.config, "main", "--nodelist=n1", "--wrap=sleep 600")
    bare.await_state(test, "RUNNING")
    assert evacuate(bare, "n1", "--timeout=1m")[1]["empty"] == ["n1"]
    bare.await_state(test, "CANCELLED")


def test_bad_input_drains_nothing(bare):
    for arguments, words in {
        "n[1-5] --reason=BIOS": "no node n5",
        "n[1-999999999999] --reason=BIOS": "over 100,000",
        "'n1;n2' --reason=BIOS": "not a host list",
        "n1 --reason=' '": "from 1 to 200",
    }.items():
        assert_one_line_error(bare.shell(f"resurge evacuate {arguments}", check=False), words)
    assert bare.drained() == []
