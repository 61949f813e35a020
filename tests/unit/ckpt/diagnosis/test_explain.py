"""Finding the cause of a failure in the text of a log."""

import gzip
import io
import json
import re
import time
import tracemalloc

import pytest
from support import reference_data

from ckpt.diagnosis import classify, rules
from ckpt.diagnosis.explain import ADVICE, KEYWORDS, explain, find_lines
from ckpt.diagnosis.rules import RULES
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import KernelConfig

PEER = "[rank0]: RuntimeError: [gloo/transport/tcp/pair.cc:5] Connection closed by peer"
BUG = "[rank3]: KeyError: 'étiquette'"
OOM = "[rank2]: torch.OutOfMemoryError: CUDA out of memory."
TIMEOUT = "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=4)"
LIMIT = "slurmstepd: error: *** JOB 1 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***"
WRAPPER = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "
OUTAGE = "requests.exceptions.HTTPError: 503 Server Error: Service Unavailable for url: u"
NVLINK = (
    "RuntimeError: CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error"
)
CHAINED = "During handling of the above exception, another exception occurred:"
STEPS = ["step 7 loss 2.5", "step 8 loss 2.4"]
WAITING = f"resurge: waiting 8 s before restart 1: rank 0 on n1 failed: {OUTAGE} [network]"
ATTEMPT = f"resurge: attempt 2, after {OOM} [gpu_oom]"
EXAMPLES = [(rule, *wording) for rule in RULES for wording in rule.patterns.items()]


def explained(data):
    return explain(find_lines(KEYWORDS, io.BufferedReader(io.BytesIO(data))), KernelConfig())


def cause_of(*lines):
    return explained("\n".join(lines).encode()).cause.value


def test_every_reference_log_gets_its_cause():
    cases = list(map(json.loads, reference_data("job_log_cases.jsonl").read_text().splitlines()))
    assert [cause_of(case["text"]) for case in cases] == [case["cause"] for case in cases]


def can_retry(classification):
    return classification.cause.worth_retrying and not classification.is_permanent


def test_every_reported_log_gets_an_accepted_cause_and_action():
    lines = reference_data("reported_job_logs.jsonl").read_text().splitlines()
    assert len(lines) > 40
    for case in map(json.loads, lines):
        found = explained(case["text"].encode())
        assert found.cause.value in case["accept"], case
        assert found.node_action == ("restart_job" if case["retry"] else "none"), case
        if "exception" in case:
            classification = classify.classify_text(case["exception"])
            assert classification.cause.value in case["accept"], case
            assert can_retry(classification) == case["retry"], case


@pytest.mark.parametrize(
    ("rule", "pattern", "example"), EXAMPLES, ids=[e[2][:50] for e in EXAMPLES]
)
def test_each_example_is_matched_by_its_own_rule_and_has_a_keyword(rule, pattern, example):
    before = rule.after[1] if rule.after else ""
    assert re.search(pattern, example.lower())
    assert classify.find_rule(example.lower(), before.lower()) is rule
    assert any(keyword in example.lower() for keyword in rules.KEYWORDS)
    assert classify.find_cause_line(f"{before}\n{example}")[0] == rule.classification
    assert cause_of(before, example) == rule.classification.cause.value


def test_no_long_line_takes_long():
    parts = [example for _, _, example in EXAMPLES]
    parts += [part[:length] for part in parts for length in (8, 20)]
    parts += [" ", ":", "a.", "A", ": ", "error loss ", "error nan ", "error status code ", "step "]
    classify.classify_line(BUG)  # compiles the patterns
    for part in set(parts):
        line = f"{BUG}\n" + f"error loss {part * 2000}"[:2000]
        start = time.process_time()
        explained(line.encode())
        assert time.process_time() - start < 0.2, part


@pytest.mark.parametrize(
    "error",
    [
        "KeyError: 'timeout'",
        "KeyError: 503",
        "EOFError: Ran out of input",
        "KeyError: 'Input/output error'",
        "IndexError: index 503 is out of bounds for dimension 0 with size 429",
        "ValueError: invalid literal for int() with base 10: '503 Service Unavailable'",
        "TypeError: get() got an unexpected keyword argument 'read_timeout'",
        "AssertionError: Read timed out",
        "RuntimeError: shape '[500, 502]' is invalid for input of size 504",
        "RuntimeError: timeout must be positive",
        "FileNotFoundError: [Errno 2] No such file or directory: '/data/shard-503.tar'",
        "PermissionError: [Errno 13] Permission denied: '/home/a/.triton/cache'",
        "json.decoder.JSONDecodeError: Expecting value: line 1 column 1 (char 0)",
        "BackendCompilerFailed: backend='inductor' raised:\nCppCompileError: C++ compile error",
        "InductorError: FileNotFoundError: [Errno 2] No such file or directory: 'gcc'",
        "HTTPError: 401 Client Error: Unauthorized for url: https://a/503",
        "RepositoryNotFoundError: 404 Client Error.\n\nRepository Not Found for url: u",
        "ClientResponseError: 403, message='Forbidden', url='u'",
        "requests.exceptions.ProxyError: Max retries exceeded with url: / (Tunnel connection "
        "failed: 403 Forbidden)",
        "SSLError: Max retries exceeded with url: / (certificate verify failed)",
        "wandb.errors.CommError: returned error 401: user is not logged in",
        "ray.exceptions.ActorDiedError: The actor died because of an error raised in its creation "
        "task, ray::A.__init__()\nValueError: bad size",
        "RuntimeError: [enforce fail at gloo/transport/tcp/pair.cc:1] op.preamble.length <= "
        "op.nbytes. 8 vs 4",
        "ncclSystemError: x\nCall to ibv_reg_mr failed with error Cannot allocate memory",
    ],
)
def test_a_scripts_bug_is_not_waited_out(error):
    assert classify.classify_text(error).cause is Cause.USER_ERROR
    assert explained(error.encode()).node_action == "none"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("No CUDA GPUs are available", "gpu_fault"),
        ("CUDA error: no CUDA-capable device is detected", "gpu_fault"),
        ("ProcessGroupNCCL is only supported with GPUs, no GPUs found!", "gpu_fault"),
        ("CUDA driver initialization failed, you might not have a CUDA gpu.", "gpu_fault"),
        ("Found no NVIDIA driver on your system.", "gpu_fault"),
        ("system has unsupported display driver / cuda driver combination", "gpu_fault"),
        ("Unexpected error from cudaGetDeviceCount(). Error 802: system not yet init", "gpu_fault"),
        ("CUDA error: the launch timed out and was terminated", "gpu_fault"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "gpu_fault"),
        ("CUDA error: invalid device ordinal", "user_error"),
        ("The NVIDIA driver on your system is too old (found version 11040).", "user_error"),
    ],
)
def test_a_failure_to_start_cuda_is_marked(text, cause):
    hint = "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."
    classification = classify.classify_text(f"RuntimeError: {text}\n{hint}")
    assert (classification.cause.value, classification.is_cuda_startup) == (cause, True)


def test_only_the_peer_access_error_may_be_secondary():
    assert classify.classify_text(NVLINK).may_be_secondary
    assert classify.classify_text(f"ncclUnhandledCudaError: x\n{NVLINK}").may_be_secondary
    assert not classify.classify_text(
        "CUDA error: uncorrectable NVLink error detected"
    ).may_be_secondary


@pytest.mark.parametrize(
    "line",
    [
        ATTEMPT,
        "WARNING:root:ValueError: cannot pickle this",
        "[rank0]:W0301 08:00:00.000000 7 torch/_inductor/codecache.py:1] ValueError: x",
        "'ReadTimeoutError(Read timed out.)' thrown while requesting HEAD https://a",
        f"{OUTAGE}. Retrying in 2s",
        'HTTP Request: HEAD https://a "HTTP/1.1 404 Not Found"',
        "NCCL WARN NET/IB : mlx5_0:1 Got non-fatal async event: port active",
        "NCCL WARN NET/OFI Failed to initialize rdma protocol",
        "LustreError: 12:0:(file.c:1:ll_close()) inode is busy",
        "0: [rank0]:     raise ReadTimeout(e, request=request)",
        "E cuda_driver.cc:1] failed call to cuInit: CUDA_ERROR_NO_DEVICE",
    ],
)
def test_a_line_that_ended_nothing_names_no_cause(line):
    assert classify.classify_line(line) is None
    assert cause_of(line) == "unknown"


@pytest.mark.parametrize(
    ("line", "action"),
    [
        ("OSError: [Errno 5] Input/output error", "restart_job"),
        ("OSError: [Errno 28] No space left on device", "none"),
        ("OSError: [Errno 122] Disk quota exceeded", "none"),
        ("ValueError: loss is NaN", "restart_job"),
        ("Exception: Current loss scale already at minimum", "none"),
        (WAITING, "restart_job"),
        ("resurge: restart 1, in place: OSError: No space left on device [storage]", "none"),
        (f"resurge: failed: {OUTAGE} [network]", "none"),
    ],
)
def test_a_restart_is_advised_only_if_it_can_help_by_itself(line, action):
    assert explained(line.encode()).node_action == action


def test_a_delay_and_its_restart_are_one_failure():
    restart = WAITING.replace("waiting 8 s before restart 1", "restart 1, in place")
    found = explained("\n".join([OUTAGE, WAITING, restart, ATTEMPT]).encode())
    assert (found.cause, [line.number for line in found.lines]) == (Cause.NETWORK, [1, 2, 3])


def test_steps_after_an_error_count_across_the_readers_chunks():
    for padding in range((1 << 18) - 80, (1 << 18) - 20, 10):
        assert cause_of("x" * padding, BUG, *STEPS, TIMEOUT) == "collective_timeout"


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
        # An error that the job went on after
        ([BUG, *STEPS, TIMEOUT], "collective_timeout"),
        ([OUTAGE, *STEPS, BUG], "user_error"),
        ([OOM, *(f"\x1b[31m{step} memory 9GiB" for step in STEPS), LIMIT], "time_limit"),
        ([BUG, *STEPS, WRAPPER, "Signal 9 (SIGKILL) received by PID 5"], "unknown"),
        ([BUG, "step 7 loss 2.5", "step 7 loss 2.6", TIMEOUT], "user_error"),
        ([BUG, *STEPS, PEER, TIMEOUT], "user_error"),
        ([BUG, "srun: error: n1: task 3: Exited with exit code 1", *STEPS, TIMEOUT], "user_error"),
        (["Exception ignored in: <function f>", BUG, TIMEOUT], "collective_timeout"),
        (["--- Logging error ---", BUG, CHAINED, BUG, OUTAGE], "network"),
        (["Exception ignored in: <function f>", OUTAGE, BUG], "user_error"),
        # Exceptions that cause or wrap one another
        ([BUG, OUTAGE], "user_error"),
        (["asyncio.exceptions.CancelledError", CHAINED, OUTAGE], "network"),
        ([BUG, CHAINED, OUTAGE], "network"),
        (["HTTPError: Caught HTTPError in DataLoader worker process 0.", OUTAGE], "network"),
        (["HTTPError: 404 Client Error", CHAINED, "OSError: We couldn't connect to"], "user_error"),
        # A GPU's error that follows from a neighbour's end
        ([NVLINK, PEER], "gpu_fault"),
        ([NVLINK, BUG], "user_error"),
        ([LIMIT, NVLINK], "time_limit"),
        # The launcher's lines
        ([WAITING, LIMIT], "time_limit"),
        ([WAITING, PEER], "network"),
        ([OOM, ATTEMPT, BUG], "user_error"),
        ([BUG, ATTEMPT], "user_error"),
    ],
)
def test_the_cause_is_told_from_its_consequences(lines, cause):
    assert cause_of(*lines) == cause


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-le", "latin-1"]
)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_log_in_any_encoding_is_read(encoding, pack):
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


def test_only_a_kernel_message_drains():
    fault = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
    xid = "NVRM: Xid (PCI:0000:4e:00): 79, GPU has fallen off the bus."
    assert explained(fault.encode()).node_action == "restart_job"
    assert explained(f"{fault}\n{xid}".encode()).node_action == "drain"


def test_every_cause_has_advice():
    assert set(ADVICE) == set(Cause)
