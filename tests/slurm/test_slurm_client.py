"""The Slurm client's contract, for both backends, on whichever release of Slurm is installed."""

import importlib.util
import os
import socket
import subprocess
import time
from contextlib import suppress

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from resurge.site.run_watcher import wait_until
from slurm_hooks.core.config_parser import Duration
from slurm_hooks.core.hostlist import expand
from slurm_hooks.slurm.client import Slurm, SlurmError, Unreachable

AWKWARD = [
    "a|b,c=d %j",
    "two\nlines\n",
    ' "quoted"',
    "名前 🚀 ²٣\u2028",
    os.fsdecode(b"caf\xe9\xff"),
]


needs_pyslurm = pytest.mark.skipif(
    not importlib.util.find_spec("pyslurm"), reason="pyslurm, which is optional, is not installed"
)


@pytest.fixture(params=["commands", pytest.param("pyslurm", marks=needs_pyslurm)])
def slurm(request, bare):
    return Slurm(replace(bare.sandbox.config.slurm, backend=request.param))


def submit(slurm, *options, script="true"):
    return slurm.submit([*options, "--output=/dev/null", f"--wrap={script}"], cwd="/")


def listed(slurm, first):
    """Return the jobs from id `first` on, out of the whole queue, by their handles."""
    return {job.handle: job for job in slurm.jobs() if job.id >= first}


def await_job(slurm, name, state):
    """Wait for a state, and check that the job reads the same alone as in the whole queue."""
    wait_until(lambda: slurm.job(name).state == state, f"job {name} to be {state}", 30)
    job = listed(slurm, 0)[str(name)]
    assert job == slurm.job(name)
    return job


def test_a_job_from_held_to_failed(slurm):
    first = submit(slurm, "--hold", "--nodes=2", "--exclude=n[1-2]", script="srun sh -c 'exit 75'")
    second = submit(slurm, "--hold", "--no-requeue", f"--dependency=afterok:{first}")
    job, waiting = await_job(slurm, first, "PENDING"), listed(slurm, first)[str(second)]
    assert (job.held_by_user, job.uid, job.work_dir, job.node_count) == (True, os.getuid(), "/", 2)
    assert (job.requeueable, waiting.requeueable) == (True, False)
    assert waiting.dependency == f"afterok:{first}(unfulfilled)"
    assert [slurm.with_placement(each).excluded for each in (job, waiting)] == ["n[1-2]", ""]

    slurm.release(job)
    job = await_job(slurm, first, "FAILED")
    assert (job.hosts, job.exit_code, job.highest_step_exit_code) == (["n3", "n4"], 75, 75)
    assert time.time() - 60 < job.submit_time <= job.start_time <= job.end_time <= time.time()
    assert slurm.job(999_999) is None


def test_any_text_in_a_job_is_read_back(slurm):
    ids = [submit(slurm, "--hold", f"--job-name={text}", f"--comment={text}") for text in AWKWARD]
    ids += [submit(slurm, "--hold", f"--job-name={name}") for name in ("(null)", "None")]
    jobs = listed(slurm, ids[0])
    assert [(jobs[str(id)].name, jobs[str(id)].comment) for id in ids] == [
        *zip(AWKWARD, AWKWARD, strict=True),
        ("(null)", ""),
        ("None", ""),
    ]


def test_any_text_in_a_node_is_read_back(slurm):
    text = '"' + "".join(AWKWARD) + '"'
    slurm.update_node("n1", State="DRAIN", Reason=text, Comment=text)
    nodes, alone = slurm.nodes(), slurm.node("n1")
    slurm.update_node("n1", State="UNDRAIN", Comment="")
    assert (alone.reason, alone.comment, alone.out_of_service) == (text, text, True)
    assert (alone.partitions, alone.gpus) == ({"main", "urgent"}, 4)
    assert (list(nodes), nodes["n1"]) == (["n1", "n2", "n3", "n4"], alone)
    assert not (nodes["n2"].out_of_service or nodes["n2"].reason or slurm.node("n1").comment)


@pytest.mark.parametrize(
    "tasks",
    ["1-4%2", "1-99:2", ",".join(str(n * n) for n in range(1, 31))],
    ids=["throttled", "stepped", "long"],
)
def test_a_pending_array_is_one_job_that_can_be_changed(slurm, tasks):
    array = submit(slurm, f"--array={tasks}", "--begin=now+1hour")
    (job,) = listed(slurm, array).values()
    assert (job.id, job.handle.startswith(f"{array}_[1")) == (array, True)
    slurm.update_job(job, Comment="changed")
    slurm.hold(job)
    assert {(job.comment, job.held_by_user) for job in slurm.jobs(name=array)} == {
        ("changed", True)
    }
    slurm.release(job)
    assert not any(job.held_by_user for job in slurm.jobs(name=array))
    slurm.cancel(job)
    assert {job.state for job in listed(slurm, array).values()} == {"CANCELLED"}


def test_a_requeued_task_is_not_hidden_among_those_that_wait(slurm):
    array = submit(slurm, "--array=0-3", "--hold", script="sleep 60")
    slurm.release(slurm.job(f"{array}_0"))
    slurm.requeue(await_job(slurm, f"{array}_0", "RUNNING"))
    wait_until(lambda: slurm.job(f"{array}_0").requeued_from, "the requeue", 30)
    restarts = {handle: job.restarts for handle, job in listed(slurm, array).items()}
    assert restarts == {f"{array}_0": 1, f"{array}_[1-3]": 0}


def test_the_parts_of_a_heterogeneous_job(slurm):
    first = submit(slurm, "--begin=now+1hour", "--output=/dev/null", "--wrap=true", ":", "-N2")
    parts = listed(slurm, first)
    assert {handle: (job.id, job.heterogeneous) for handle, job in parts.items()} == {
        f"{first}+0": (first, True),
        f"{first}+1": (first + 1, True),
    }
    slurm.update_job(parts[f"{first}+1"], Comment="changed")
    assert (slurm.job(first).comment, slurm.job(first + 1).comment) == ("", "changed")
    slurm.cancel(parts[f"{first}+0"])
    assert {job.state for job in listed(slurm, first).values()} == {"CANCELLED"}


def test_a_silent_slurmctld_is_given_up_on(slurm, bare, tmp_path):
    conf = (bare.sandbox.folder / "slurm.conf").read_text()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        (tmp_path / "slurm.conf").write_text(f"{conf}\nSlurmctldPort={silent.getsockname()[1]}\n")
        config = replace(slurm.config, conf=str(tmp_path / "slurm.conf"), timeout=Duration(1))
        with pytest.raises(Unreachable, match="no answer in 1 s"):
            Slurm(config).nodes()


def test_a_pyslurm_for_another_release_is_not_even_imported(bare, tmp_path, monkeypatch):
    (tmp_path / "pyslurm.py").write_text("import os; os.abort()")
    (tmp_path / "pyslurm-21.8.1.dist-info").mkdir()
    (tmp_path / "pyslurm-21.8.1.dist-info/METADATA").write_text("Name: pyslurm\nVersion: 21.8.1\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(
        SlurmError, match=r"21\.8\.1 does not fit slurm.*install pyslurm \d+\.\d+\.x"
    ):
        Slurm(replace(bare.sandbox.config.slurm, backend="pyslurm")).jobs()


_spans = st.builds(
    lambda first, more, width: f"{first:0{width}}" + (f"-{first + more:0{width}}" if more else ""),
    *(st.integers(0, 101), st.integers(0, 2), st.integers(1, 4)),
)
_brackets = st.builds(
    "{}[{}]".format,
    st.sampled_from(["n", "gpu-", "r1c", "a.b_"]),
    st.lists(_spans, min_size=1, max_size=2).map(",".join),
)
_items = st.sampled_from(["login", "n007"]) | st.lists(_brackets, min_size=1, max_size=3).map(
    "".join
)


@settings(max_examples=60, phases=[Phase.generate])
@given(st.lists(_items, min_size=1, max_size=3))
def test_host_lists_expand_as_scontrol_does(shared_cluster, items):
    ours = expand(",".join(items))
    theirs = shared_cluster.slurm.run("scontrol", "show", "hostnames", ",".join(items)).split()
    if any(item.count("[") > 2 for item in items):  # Slurm has an order of its own for these
        ours, theirs = sorted(ours), sorted(theirs)
    assert ours == theirs


def test_no_command_line_that_lists_jobs_shows_the_separator(slurm, monkeypatch):
    """Any user of the host can read a command line, and could then forge a job in a comment."""
    run, seen = subprocess.run, []
    monkeypatch.setattr("slurm_hooks.slurm.client._new_separator", lambda: "|c0ffee|")
    monkeypatch.setattr(
        subprocess, "run", lambda argv, **how: seen.append(argv) or run(argv, **how)
    )
    monkeypatch.setattr(Slurm, "settings", lambda _: {"AccountingStorageType": "slurmdbd"})
    job = submit(slurm, "--hold")
    assert str(job) in listed(slurm, job)
    with suppress(SlurmError):  # this cluster has no accounting
        slurm.past_jobs(since=1e9)
    assert "sacct" in seen[-1][0]
    assert "c0ffee" not in repr(seen)
