"""Faults that pass, and nodes that cannot be used, under the launcher on one machine."""

import os
import re
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from launching import (
    LEARN,
    RESURGE,
    RESURGE_RUN,
    assert_learned_as_if_undisturbed,
    await_log,
    await_steps,
    log,
    started,
    worker_pid,
)
from outages import lost_mount
from ranks import on_ranks
from support import make_job, run
from web import Endpoint

from ckpt.diagnosis.classify import classify
from ckpt.ipc import WorkerPhase, own_status_block
from ckpt.launcher import preemption, reporter
from ckpt.launcher.attribution import signalled
from ckpt.launcher.detectors import HangDetector
from ckpt.launcher.leader import GracefulShutdown
from ckpt.launcher.options import Options
from ckpt.launcher.protocol import WorkerState
from ckpt.launcher.reporter import JobReporter
from ckpt.runs.record import RunRecord
from ckpt.storage import io
from ckpt.storage.mirror import Mirror
from ckpt.training.collectives import CollectiveError, StoreCollectives
from resurge import Checkpointer
from resurge.sandbox.hardware import SimulatedHardware
from resurge.sandbox.layout import build_libraries
from resurge.site.run_watcher import wait_until
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config
from slurm_hooks.core.events import Attempt, Kind
from slurm_hooks.slurm.client import Slurm

QUICKLY = "--retry=first_delay=10ms,max_delay=100ms"


def test_a_data_servers_outage_is_waited_out_to_the_same_bits(monkeypatch):
    with Endpoint() as server:
        monkeypatch.setenv("DATA_URL", f"http://127.0.0.1:{server.port}")
        with started(*RESURGE_RUN, QUICKLY, LEARN) as launcher:
            await_steps(2, 25)
            server.status = 503
            await_log("before restart 5: ")
            server.status = 200
            await_steps(2)
            Path("finish").touch()
            assert launcher.wait(120) == 0
    assert "HTTP Error 503: Service Unavailable [network]" in log()
    assert_learned_as_if_undisturbed(".", 2)


def test_a_lost_mount_under_the_checkpoints_is_waited_out_to_the_same_bits(monkeypatch):
    monkeypatch.setenv("DATA_URL", Path("checkpoints/data").absolute().as_uri())
    Path("checkpoints").mkdir()
    Path("checkpoints/data").touch()
    with started(*RESURGE_RUN, QUICKLY, LEARN) as launcher:
        await_steps(2, 25)
        with lost_mount("checkpoints"):
            await_log("before restart 5: ")
        await_steps(2)
        Path("finish").touch()
        assert launcher.wait(120) == 0
    assert "Transport endpoint is not connected" in log()
    assert_learned_as_if_undisturbed(".", 2)


def test_an_outage_that_does_not_pass_is_given_up(script):
    name = script("raise ConnectionResetError")
    done = run(RESURGE, "run", f"{QUICKLY},give_up_after=1s", name, check=False)
    assert done.returncode == 1
    assert re.match(
        r"resurge: failed: no progress in \S+ s of retries", done.stderr.splitlines()[-1]
    )


@pytest.mark.parametrize(("number", "exit_code"), [(signal.SIGTERM, 75), (signal.SIGINT, 130)])
def test_a_wait_yields_to_a_signal(script, number, exit_code):
    name, waiting = script("raise TimeoutError"), "waiting 60 min before restart 1"
    with started(RESURGE, "run", "--retry=first_delay=1h", name, once=waiting) as launcher:
        launcher.send_signal(number)
        assert launcher.wait(120) == exit_code


def test_cuda_that_no_longer_starts_ends_with_75(script):
    name = script("""
is_first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
error = "unspecified launch failure" if is_first else "invalid device ordinal"
raise RuntimeError(f"CUDA error: {error}")
""")
    done = run(RESURGE, "run", name, check=False)
    assert done.returncode == 75
    assert re.search(r"needs other nodes: .* ordinal \[gpu_fault\]$", done.stderr)


def test_new_workers_wait_until_a_simulated_gpu_has_freed_its_memory(tmp_path, monkeypatch):
    (hardware := SimulatedHardware(tmp_path)).install()
    build_libraries(tmp_path)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("RESURGE_SIMULATED_GPUS", str(hardware.gpu_file))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    healthy = hardware.gpus()
    with started("resurge", "run", LEARN) as launcher:
        await_steps(1)
        hardware.write_gpus([gpu | {"used_mib": 5000} for gpu in healthy])
        os.kill(worker_pid(0), signal.SIGKILL)
        await_log("GPU 0 has not freed 5000 MiB")
        assert "restart 1" not in log()
        hardware.write_gpus([healthy[0] | {"used_mib": 5000}, healthy[1]])  # another job's
        await_log("restart 1, in place")
        Path("finish").touch()
        assert launcher.wait(120) == 0


def with_one_slow_rank():
    dist.barrier()
    dist.distributed_c10d._get_default_store().set_timeout(timedelta(seconds=3))
    write_files = io.write_files
    if dist.get_rank() == 1:
        io.write_files = lambda *given: threading.Event().wait(4) or write_files(*given)
    try:
        with Checkpointer("checkpoints", {"state": {"x": torch.ones(9)}}) as checkpointer:
            checkpointer.step()
    finally:
        io.write_files = write_files
    ranks = StoreCollectives()
    if dist.get_rank() == 1:
        return wait_until(Path("gave-up").exists, "rank 0 to give up")
    with pytest.raises(CollectiveError) as absent:
        ranks.first("a call that rank 1 leaves out", lambda: None)
    Path("gave-up").touch()
    return classify(absent.value).cause


def test_a_write_may_outlast_the_groups_timeout_and_an_absent_rank_is_worth_a_retry():
    assert on_ranks(2, with_one_slow_rank)[0] is Cause.COLLECTIVE_TIMEOUT
    assert Path("checkpoints/step_1/manifest.json").exists()


def test_a_loaders_replay_shows_progress(folder):
    with Checkpointer(folder, {}) as checkpointer:
        for index, _ in checkpointer.batches(range(99)):
            checkpointer.step()
            if index == 49:
                break
    with Checkpointer(folder, {}) as checkpointer:
        batches, before = checkpointer.batches(range(99)), own_status_block().beats
        assert next(batches) == (50, 50)
        assert own_status_block().beats - before >= 50


def test_leaving_does_not_wait_for_the_mirror_which_the_next_start_catches_up(folder, monkeypatch):
    is_slow, copy = True, Mirror._copy
    monkeypatch.setattr(Mirror, "_copy", lambda *given: never.wait() if is_slow else copy(*given))
    never = threading.Event()
    with pytest.raises(SystemExit), Checkpointer(folder, {}, mirror="mirror") as checkpointer:
        signal.raise_signal(signal.SIGUSR1)
        checkpointer.step()
    own_status_block().signal = 0
    is_slow = False
    with Checkpointer(folder, {}, mirror="mirror") as checkpointer:
        assert checkpointer.restore() == 1
    assert Path("mirror/step_1/manifest.json").exists()
    never.set()


def test_a_displaced_handler_is_named_once(folder, caplog):
    def librarys_handler(*_):
        pass

    with Checkpointer(folder, {}) as checkpointer:
        for _ in range(3):
            signal.signal(signal.SIGUSR1, librarys_handler)
            checkpointer.step()
    assert len(re.findall(r"SIGUSR1 has been replaced by \S+librarys_handler", caplog.text)) == 1


def test_the_grace_time_runs_from_the_signal_while_slurmctld_is_slow(monkeypatch):
    answers, now = threading.Event(), [100]
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    job = make_job(state="RUNNING", work_dir=str(Path.cwd()))
    monkeypatch.setattr(Slurm, "job", lambda *_: job)
    clerk = JobReporter(Config(), None)
    monkeypatch.setattr(Slurm, "job", lambda *_: answers.wait() and job)
    monkeypatch.setattr(preemption, "_received", [(signal.SIGTERM, time.monotonic() - 10)])
    launcher = SimpleNamespace(signalled=preemption.received_signal())
    roster = SimpleNamespace(clock=lambda: now[0], alive={1: launcher}, post=lambda order: None)
    options = Options(command=[])
    office = SimpleNamespace(
        roster=roster, clerk=clerk, options=options, hang_watch=HangDetector(options)
    )
    departure, workers = GracefulShutdown(office), [WorkerState(0, activity=WorkerPhase.SAVING)]

    def is_over_at(seconds_after_the_signal):
        now[0] = 90 + seconds_after_the_signal
        return departure.press(signalled(launcher.signalled), lambda: workers)

    try:
        assert [is_over_at(10), is_over_at(15), is_over_at(25)] == [False, False, True]
    finally:
        answers.set()
    wait_until(lambda: clerk.has_answer, "Slurm's answer")
    assert not is_over_at(25)  # the job is still running, so no KILL is on its way


def test_the_leader_keeps_its_history_while_the_record_hangs_or_fails(tmp_path, monkeypatch):
    record, answers = RunRecord(tmp_path / "run"), threading.Event()
    store = RunRecord.store
    monkeypatch.setattr(RunRecord, "store", lambda *given: answers.wait() and store(*given))
    monkeypatch.setattr(reporter, "_PATIENCE_SECONDS", 0.01)
    leader = reporter.Recorder(SimpleNamespace(record=record, attempt=Attempt(7)))
    leader.note(Kind.STARTED, "while it hangs", None, {})
    assert len(leader.history().events) == 1
    answers.set()
    leader.note(Kind.RESTARTED, "while its folder is missing", None, {})
    assert len(leader.history().events) == 2
    assert not leader.is_up_to_date
    record.folder.mkdir()
    wait_until(lambda: leader.history() and leader.is_up_to_date, "the record to catch up")
    assert [event.kind for event in record.history().events] == [Kind.STARTED, Kind.RESTARTED]
