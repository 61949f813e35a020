import gzip
import io
import json
import tracemalloc
from pathlib import Path

import pytest
from support import assert_one_line_error, reference_data, run

from ckpt.diagnosis.explain import ADVICE, KEYWORDS, explain
from ckpt.diagnosis.logs import lines_with
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import KernelConfig

PEER = "[rank0]: RuntimeError: [gloo/transport/tcp/pair.cc:5] Connection closed by peer"
BUG = "[rank3]: KeyError: 'étiquette'"
OOM = "[rank2]: torch.OutOfMemoryError: CUDA out of memory."
TIMEOUT = "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=4)"
LIMIT = "slurmstepd: error: *** JOB 1 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***"
WRAPPER = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "


def explained(data):
    return explain(lines_with(KEYWORDS, io.BufferedReader(io.BytesIO(data))), KernelConfig())


def cause_of(*lines):
    return explained("\n".join(lines).encode()).cause.value


def test_every_reference_log_gets_its_cause():
    cases = list(map(json.loads, reference_data("job_log_cases.jsonl").read_text().splitlines()))
    assert [cause_of(case["text"]) for case in cases] == [case["cause"] for case in cases]


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([PEER, BUG, WRAPPER], "user_error"),
        ([TIMEOUT, OOM], "gpu_oom"),
        ([BUG, "NCCL WARN NET/IB : Got completion with error 12", LIMIT], "user_error"),
        ([TIMEOUT, LIMIT], "collective_timeout"),
        ([LIMIT, BUG, PEER], "time_limit"),
        ([OOM, *["step"] * 300, LIMIT], "time_limit"),
        ([BUG + "\r 50%" * 300, TIMEOUT], "collective_timeout"),
        ([BUG, *["NCCL INFO comm abort"] * 900, TIMEOUT, *["frame"] * 300, PEER], "user_error"),
        ([LIMIT, OOM], "gpu_oom"),
        ([LIMIT, LIMIT.replace("TIME LIMIT", "PREEMPTION")], "preempted"),
        ([OOM, "resurge: restored step 5 from x", BUG], "user_error"),
        (["torch.distributed.DistBackendError: NCCL error", "ncclSystemError: x"], "network"),
        (["RuntimeError: Caught OSError in worker 0.", "OSError: Input/output error"], "storage"),
        (["\x1b[31mValueError\x1b[0m: loss is NaN"], "numerics"),
        ([PEER, "resurge: restart 1, in place: rank 1 on n1 hangs [hang]"], "hang"),
        ([BUG, "resurge: restart 1, in place: x [user_error]", LIMIT], "time_limit"),
        (["UserWarning: CUDA out of memory is near", "mean squared error: 0.3"], "unknown"),
        (["    except MemoryError:", "NCCL INFO NET/IB : No device found, error"], "unknown"),
        ([], "unknown"),
    ],
)
def test_the_cause_is_told_from_its_consequences(lines, cause):
    assert cause_of(*lines) == cause


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-le", "latin-1"]
)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_any_encoding(encoding, pack):
    found = explained(pack(f"café\r\n 10%\r 20%\r{PEER}\n{BUG}".encode(encoding)))
    assert (found.cause, found.rank, found.lines[0].number) == (Cause.USER_ERROR, 3, 3)


def test_a_large_log_with_an_endless_line_takes_little_memory():
    data = b"step 1\n" * 2_000_000 + bytes(range(14, 256)) * 100_000 + f"\n{OOM}\n".encode()
    tracemalloc.start()
    found = explained(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found.lines[0].number, found.node_action) == (2_000_002, "none")
    assert peak < 4 << 20


def test_only_the_kernels_word_drains():
    fault = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
    xid = "NVRM: Xid (PCI:0000:4e:00): 79, GPU has fallen off the bus."
    assert explained(fault.encode()).node_action == "restart_job"
    assert explained(f"{fault}\n{xid}".encode()).node_action == "drain"


def test_every_cause_has_advice():
    assert set(ADVICE) == set(Cause)


def test_the_command():
    Path("job.out").write_text(f"{PEER}\n{BUG}\x1b]0;title\a\n")
    report = json.loads(run("resurge", "explain", "job.out", "--json").stdout)
    assert (report["cause"], report["node_action"], report["rank"]) == ("user_error", "none", 3)
    assert [line["number"] for line in report["lines"]] == [2]
    printed = run("resurge", "explain", "-", input=Path("job.out").read_text()).stdout
    assert printed.startswith(f"cause: user_error, first on rank 3\n  line 2: {BUG}")
    assert "\x1b" not in printed
    assert_one_line_error(run("resurge", "explain", ".", check=False), "Is a directory")
