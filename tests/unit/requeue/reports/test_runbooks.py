"""The runbooks, and which of them `resurge why` points to."""

import re

import click
import msgspec
import pytest
from support import CHECKOUT

from ckpt.launcher.attribution import attribute_failure
from ckpt.launcher.options import Endpoint
from ckpt.launcher.protocol import AgentStatus, WorkerFailure, WorkerState
from ckpt.runs.record import History
from requeue.reports.summary import summarize
from requeue.reports.why import runbook_for_fault, runbook_for_node, runbook_for_run
from resurge.cli.main import main
from resurge.cli.reports import _without_repeated_progress
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config
from slurm_hooks.core.events import Attempt, Event, Kind
from slurm_hooks.health import rules
from slurm_hooks.health.file_systems import Mount, judge_mount
from slurm_hooks.health.gpus import gpu_rules
from slurm_hooks.health.infiniband import port_rules
from slurm_hooks.health.kernel_log import KernelJudge

PAGES = sorted((CHECKOUT / "docs/runbooks").glob("*.md"))
CONFIG = Config()
XID = "NVRM: Xid (PCI:0000:1b:00): {}, pid=1, name=python"


def code_in(page):
    text = page.read_text()
    blocks = "".join(re.findall(r"(?s)```sh\n(.*?)```", text))
    return [line.partition("#")[0] for line in blocks.splitlines()] + re.findall(
        r"`([^`\n]+)`", text
    )


COMMANDS = {c.strip() for page in PAGES for c in code_in(page) if c.startswith("resurge ")}


@pytest.mark.parametrize("line", sorted(COMMANDS))
def test_every_resurge_command_and_flag_exists(line):
    command, words = main, line.split()[1:]
    while isinstance(command, click.Group):
        command = command.get_command(click.Context(command), words.pop(0))
    assert command
    if words:  # a bare name in prose needs no arguments
        command.make_context(command.name, words)


def test_every_config_key_exists():
    sections = msgspec.structs.asdict(CONFIG)
    keys = [
        code.split(".") for p in PAGES for code in code_in(p) if re.fullmatch(r"\w+\.\w+", code)
    ]
    keys = [(section, key) for section, key in keys if section != "torch"]
    assert keys
    assert [key for section, key in keys if not hasattr(sections[section], key)] == []


def test_the_index_lists_every_page_and_links_stay_among_them():
    links = {page.name: set(re.findall(r"\]\((.*?)\)", page.read_text())) for page in PAGES}
    assert links["README.md"] == set().union(*links.values()) == set(links) - {"README.md"}


def event(kind, reason="", cause=None, **figures):
    return Event(attempt=Attempt(1), kind=kind, reason=reason, cause=cause, attributes=figures)


def for_run(*events, is_held=False):
    history = History(msgspec.structs.replace(e, time=n) for n, e in enumerate(events))
    return runbook_for_run(history, summarize(history, {}), 50, is_held=is_held)


def for_finding(finding):
    """The same, whether it drains the node, only warns, or interrupts a run."""
    (page,) = {
        runbook_for_fault(finding.cause, finding.reason),
        runbook_for_node([event(Kind.TROUBLE, finding.reason)]),
        for_run(event(Kind.INTERRUPTED, f"n1 was drained: {finding.reason}", finding.cause)),
    }
    assert CHECKOUT / f"docs/runbooks/{page}.md" in PAGES
    return page


def readings(label, cause, table):
    device = rules.Device("id", label, cause, {rule.signal: 1 for rule in table})
    return list(
        rules.judge(rules.update_baseline(rules.Baseline(), device, table, 0), device, table)
    )


def test_each_reading_of_a_gpu_has_its_page():
    pages = {}
    for finding in readings("GPU 0 (0000:1b:00)", Cause.GPU_FAULT, gpu_rules(CONFIG.gpus)):
        pages.setdefault(for_finding(finding), []).append(finding.check)
    assert "lost" in pages.pop("gpu-off-the-bus")
    assert pages == {
        "ecc-errors": [
            *("uncorrectable ECC errors", "corrected ECC errors", "memory repair pending"),
            *("memory repair failed", "retired pages", "too many SRAM errors"),
        ],
        "hot-gpu": ["temperature", "power", "hardware slowdown", "thermal throttling"],
        "nvlink": [
            *("NVLinks up", "NVLink recoveries", "NVLink CRC errors"),
            *("fabric down", "fabric limited"),
        ],
    }


def test_ports_and_mounts_have_theirs():
    ports = readings("port mlx5_0/1", Cause.NETWORK, port_rules(CONFIG.infiniband))
    assert {for_finding(finding) for finding in ports} == {"collective-timeout"}
    mount = judge_mount(Mount("/scratch", "read-only", "ext4", 99), CONFIG.file_systems)
    assert {for_finding(finding) for finding in mount} == {"no-checkpoint"}


@pytest.mark.parametrize(
    ("page", "messages"),
    [
        ("gpu-off-the-bus", [XID.format(n) for n in (13, 31, 62, 79, 119, 999)]),
        ("ecc-errors", [XID.format(n) for n in (48, 63, 64, 92, 94, 95, 140)]),
        ("ecc-errors", ["mce: Uncorrected hardware memory error in user-access at 3f"]),
        ("nvlink", [XID.format(n) for n in (74, 136, 145, 155)]),
        ("nvlink", ["nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 20034, Fatal, Link 30"]),
        ("hot-gpu", [XID.format(54)]),
        ("collective-timeout", ["mlx5_core 0000:0c:00.0: PCI slot is unavailable"]),
    ],
)
def test_each_kernel_message_has_its_page(page, messages):
    assert {for_finding(KernelJudge(CONFIG.kernel).judge(text)) for text in messages} == {page}


def result_of(error):
    worker = WorkerState(0, exit_code=1, failure=WorkerFailure(1, error))
    status = AgentStatus(
        id=1, node="n1", node_id="n1", master_endpoint=Endpoint("", 0), workers=[worker]
    )
    result = attribute_failure([status], [] if error else [status], None, None)
    return event(result.kind, result.reason, result.cause)


@pytest.mark.parametrize(
    ("error", "page"),
    [
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", "ecc-errors"),
        ("RuntimeError: CUDA error: uncorrectable NVLink error detected", "nvlink"),
        ("RuntimeError: CUDA error: unspecified launch failure", "gpu-off-the-bus"),
        ("Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1)", "collective-timeout"),
        ("OSError: [Errno 28] No space left on device", "no-checkpoint"),
        ("", "collective-timeout"),  # the node is lost
        ("ValueError: GPU 0 temperature: must be positive", None),
    ],
)
def test_each_result_of_the_launcher_has_its_page(error, page):
    assert for_run(result_of(error)) == page


def test_a_run_gets_the_page_of_its_latest_trouble_unless_its_own_bug_stopped_it():
    hang, slow = event(Kind.RESTARTED, cause=Cause.HANG), event(Kind.TROUBLE, cause=Cause.STRAGGLER)
    preempted, finished = event(Kind.REQUEUED, cause=Cause.PREEMPTED), event(Kind.FINISHED)
    assert for_run(preempted, finished) is None
    assert for_run(hang, preempted, finished) == "collective-timeout"
    assert for_run(hang, slow) == "straggler"
    assert for_run(hang, event(Kind.TROUBLE, "could not save step 5: full")) == "no-checkpoint"
    for reason in ("not resubmitted yet, and ...", "not back yet, and ..."):
        assert for_run(hang, event(Kind.TROUBLE, reason)) == "slow-recovery"
    assert for_run(hang, result_of("KeyError: 1")) is None
    ecc = result_of("RuntimeError: CUDA error: uncorrectable ECC error encountered")
    assert for_run(ecc, event(Kind.REQUEUED, "requeued", Cause.GPU_FAULT)) == "ecc-errors"
    assert for_run(hang, is_held=True) == "breaker-tripped"


@pytest.mark.parametrize("done", ["resubmitted", "brought back"])  # as now, and in older records
def test_a_run_that_the_controller_has_stopped_gets_the_page_on_recovery(done):
    stopped = event(Kind.STOPPED, f"not {done}: it hung", Cause.HANG)
    assert for_run(event(Kind.INTERRUPTED, cause=Cause.HANG), stopped) == "slow-recovery"


def test_a_low_mfu_counts_while_it_lasts_and_nothing_has_failed():
    good, low = (event(Kind.PACE, mfu=mfu) for mfu in (0.55, 0.3))
    assert for_run(good, low) == "mfu-falling"
    assert for_run(low, good) is None
    assert for_run(event(Kind.PACE)) is None
    assert for_run(event(Kind.RESTARTED, cause=Cause.HANG), low) == "collective-timeout"


def test_the_breakers_refusal_outranks_warnings_until_the_node_has_been_out():
    refusal = event(Kind.TROUBLE, "faulty (GPU 0 lost: yes) but stays in service", Cause.GPU_FAULT)
    warning = event(Kind.TROUBLE, "GPU 1 thermal throttling: yes")
    assert runbook_for_node([refusal, warning]) == "breaker-tripped"
    assert runbook_for_node([refusal, event(Kind.DRAINED), event(Kind.RETURNED)]) is None
    assert runbook_for_node([refusal, event(Kind.RETURNED), warning]) == "hot-gpu"


def test_why_shows_the_last_save_and_step_time_between_other_events():
    kinds = ["saved", "pace", "saved", "pace", "saved", "trouble", "trouble", "pace", "pace"]
    events = [Event(time=n, kind=Kind(kind), reason="") for n, kind in enumerate(kinds)]
    assert [event.time for event in _without_repeated_progress(events)] == [3, 4, 5, 6, 8]
