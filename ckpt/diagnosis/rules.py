"""The rules that map the text of an error to its cause.

The first pattern that matches a line wins, so the specific come before the general. Patterns are
matched against the line in lower case. One that starts with plain text is much quicker to search.
"""

from enum import IntEnum
from typing import NamedTuple

from slurm_hooks.core.causes import Cause


class Priority(IntEnum):
    """Decides which of two errors names the cause: the higher one, or else the earlier."""

    WRAPPER = 0  # only says that something else failed
    SECONDARY = 1  # what others see once a rank is gone
    ENDING = 2  # it ended the job, but may itself be due to an earlier error
    ERROR = 3
    PRECISE = 4


class Classification(NamedTuple):
    """What an error says about the cause of a failure."""

    cause: Cause
    priority: Priority
    is_permanent: bool = False  # no retry can help, although this cause is usually worth one
    is_cuda_startup: bool = False  # the node's fault for certain, if the run has used GPUs before
    may_be_secondary: bool = False  # a GPU also reports it when a neighbour's process is killed
    needs_intervention: bool = False  # a retry helps only once someone acts, as on a full disk


class LogRule(NamedTuple):
    """Classifies the lines that match any of its patterns."""

    classification: Classification
    patterns: dict[str, str]  # each pattern, and an example of a line that it matches
    after: tuple[str, str] | None = None  # the same for the error that must come before
    is_generic: bool = False  # libraries also raise and catch it, as on a miss in a cache


# Each line that a rule matches holds one of these in lower case. They are much quicker to search.
KEYWORDS = (
    "error", "exception", "cancelled at", "interrupt", "memory", "nccl", "gpu", "cuda", "fail",
    "assert", "timeout", "timed out", "peer", "gloo", "fault", "sig", "killed", "space left",
    "quota", "stale", "unreachable", "route to", "bad_alloc", "not found", "python", "finite",
    "nan values", "eaddrinuse", "watchdog", "remote process", "endpoint", "net/", "srun: ",
    "could not resolve", "interface found", "many requests", "remotedisconnected", "incompleteread",
)  # fmt: skip

SCRIPT_ERROR = Classification(Cause.USER_ERROR, Priority.ERROR)
SLURM_CANCELLATION = r"\*\*\* (?:job|step) .{0,200} cancelled at "

_STEP_CANCELLED = "error: *** STEP 8.0 ON n1 CANCELLED AT 2026-03-01T08:00:00"
_SRUN = r"srun: error: (?:task launch|application launch|unable to (?:create|confirm|allocate))"
_TRANSIENT_STATUS = r"(?:408|429|5\d\d)\b"  # HTTP statuses
_PERMANENT_STATUS = r"4(?!08|29)\d\d\b"
_COMPILE_CACHE = r"(?:\.triton/|triton.?cache|torchinductor|(?:inductor|compile).?cache|tmp\.pid_)"
_TORN_FILE = r"(?:jsondecode|eof|unpickling)error: "


def _http(status: str, example: int) -> dict[str, str]:
    """Return the patterns in which clients of web services and object stores report a status."""
    return {
        # requests and huggingface_hub
        rf"\b{status} (?:client|server) error": f"HTTPError: {example} Client Error: for url",
        rf"http error {status}": f"urllib.error.HTTPError: HTTP Error {example}: x",
        rf" error '{status}": f"httpx.HTTPStatusError: Client error '{example} x' for url 'u'",
        rf"responseerror: {status}": f"aiohttp.ClientResponseError: {example}, message='x'",
        rf"an error occurred \({status}": f"ClientError: An error occurred ({example}) when",
        rf"api_core\.exceptions\.\w+: {status}": f"google.api_core.exceptions.X: {example} GET u",
        rf"gcsfs\.retry\.httperror: .*, {status}$": f"gcsfs.retry.HttpError: x, {example}",
        rf"error: error code: {status}": f"openai.APIStatusError: Error code: {example} - x",
        rf"returned error(?: code)?: {status}": f"curl: (22) The URL returned error: {example}",
        rf"tunnel connection failed: {status}": f"OSError: Tunnel connection failed: {example} x",
        rf"error\b.{{0,200}}\b(?:http status|status.code)\D{{1,16}}{status}": (
            f"RuntimeError: CAS service error: HTTP status client error ({example} x)"
        ),
    }


_SLURM = [
    LogRule(Classification(Cause.NODE_FAILURE, Priority.PRECISE), {
        rf"{SLURM_CANCELLATION}.*node failure": f"{_STEP_CANCELLED} DUE TO NODE FAILURE ***",
        r"error: node failure on": "srun: error: Node failure on n2",
    }),
    LogRule(Classification(Cause.TIME_LIMIT, Priority.ENDING), {
        rf"{SLURM_CANCELLATION}.*time limit": f"{_STEP_CANCELLED} DUE TO TIME LIMIT ***",
    }),
    LogRule(Classification(Cause.PREEMPTED, Priority.ENDING), {
        rf"{SLURM_CANCELLATION}.*preemption": f"{_STEP_CANCELLED} DUE TO PREEMPTION ***",
    }),
    LogRule(Classification(Cause.SIGNAL, Priority.SECONDARY), {
        rf"{SLURM_CANCELLATION}.*job requeue": f"{_STEP_CANCELLED} DUE TO JOB REQUEUE ***",
    }),
    LogRule(Classification(Cause.UNKNOWN, Priority.WRAPPER), {
        rf"{SLURM_CANCELLATION}.*task failure": f"{_STEP_CANCELLED} DUE TO TASK FAILURE ***",
    }),
    LogRule(Classification(Cause.CANCELLED, Priority.SECONDARY), {
        SLURM_CANCELLATION: f"{_STEP_CANCELLED} ***",
        r"keyboardinterrupt$": "KeyboardInterrupt",
    }),
    LogRule(Classification(Cause.NETWORK, Priority.ERROR), {
        rf"{_SRUN}.*(?:timed out|communication \w+ failure|zero bytes|unable to contact)": (
            "srun: error: Unable to confirm allocation for job 8: Zero Bytes were transmitted"
        ),
        rf"{_SRUN}.*connection re(?:fused|set)": (
            "srun: error: Application launch failed: Connection refused"
        ),
    }),
    LogRule(Classification(Cause.NODE_FAILURE, Priority.ERROR), {
        rf"{_SRUN}.*(?:credential|prolog|slurmd could not|node not available)": (
            "srun: error: Task launch for StepId=8.0 failed on node n2: Job credential expired"
        ),
    }),
    # The job is ending already, so this only follows from something else.
    LogRule(Classification(Cause.UNKNOWN, Priority.WRAPPER), {
        rf"{_SRUN}.*(?:already complet|has expired|unspecified error)": (
            "srun: error: Unable to create step for job 8: Job/step already completing or completed"
        ),
    }),
    LogRule(SCRIPT_ERROR, {
        _SRUN: "srun: error: Unable to create step for job 8: Memory required is not available",
        r"srun: (?:unrecognized option|invalid option|fatal: |error: invalid )": (
            "srun: unrecognized option '--gpu'"
        ),
    }),
]  # fmt: skip

# These quote a name, a key or an argument, which may hold the words of any other rule.
_BUGS = [
    LogRule(SCRIPT_ERROR, {
        r"keyerror: ": "KeyError: 'Read timed out'",
    }, is_generic=True),
    LogRule(SCRIPT_ERROR, {
        r"attributeerror: ": "AttributeError: module 'torch' has no attribute 'OutOfMemoryError'",
        r"nameerror: ": "NameError: name 'DistStoreError' is not defined",
        r"importerror: cannot import name": "ImportError: cannot import name 'DistNetworkError'",
        r": error: (?:unrecognized arguments|the following arguments|argument |ambiguous option)": (
            "train.py: error: argument --lr: invalid float value: 'x'"
        ),
        r": error: one of the arguments": "train.py: error: one of the arguments -a -b is required",
        r"error: (?:no such (?:option|command)|missing (?:option|argument)|invalid value for)": (
            "Error: No such option: --steps"
        ),
        r"fatal flags parsing error": "FATAL Flags parsing error: Unknown command line flag 'x'",
    }),
]  # fmt: skip

# These read like a lack of memory or a fault of the network, but would fail the same way again.
_COLLECTIVE_SETUP = [
    LogRule(SCRIPT_ERROR, {
        # `ulimit -l` is too low.
        r"ibv_(?:reg|create)_\w+ failed.{0,40}cannot allocate memory": (
            "NCCL WARN Call to ibv_create_cq failed with error Cannot allocate memory"
        ),
        r"net/ofi .{0,40}register memory.{0,100}cannot allocate memory": (
            "NET/OFI Unable to register memory for device 0. RC: -12, Error: Cannot allocate memory"
        ),
        r"no (?:socket|usable listening) interface found": "Bootstrap : no socket interface found",
        r"net/socket : no interface found": "NCCL WARN NET/Socket : no interface found",
        r"gloo.{0,200}unable to find (?:address|interface) for": (
            "RuntimeError: [gloo/transport/tcp/device.cc:83] ifa. Unable to find address for: ib9"
        ),
        r"error: network [\w ]{1,30} not found": "NCCL WARN Error: network IB not found.",
        # The ranks disagree on a collective's size.
        r"op\.preamble\.length <= op\.nbytes": (
            "what(): [enforce fail at gloo/transport/tcp/pair.cc:446] op.preamble.length <= "
            "op.nbytes. 64 vs 16"
        ),
        r"message truncated : receiv": "NCCL WARN Message truncated : received 8 bytes, not 4",
        r"nccl version (?:mismatch|detected)": "Mismatched NCCL version detected : rank 1",
        r"ncclinvalid(?:usage|argument)": "ncclInvalidArgument: Invalid value for an argument.",
        r"duplicate gpu detected": "Duplicate GPU detected : rank 2 and rank 5 both on device 4e0",
    }),
]  # fmt: skip

_MEMORY = [
    LogRule(Classification(Cause.HOST_OOM, Priority.PRECISE), {
        r"ray\.exceptions\.outofmemoryerror": "ray.exceptions.OutOfMemoryError: 1 worker was lost",
        r"rayoutofmemoryerror": "RayOutOfMemoryError: More than 95% of the memory on n1 is used",
        r"killed due to (?:memory pressure|the node running low on memory)": (
            "(raylet) 3 Workers (tasks / actors) killed due to memory pressure (OOM)"
        ),
        r"memoryerror(?<!\wmemoryerror)(?::|$)": "MemoryError",
        r"_arraymemoryerror": "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 9 GiB",
        r"can(?:no|')t allocate memory": "RuntimeError: DefaultCPUAllocator: can't allocate memory",
        r"killed by signal: killed": "DataLoader worker (pid 5) is killed by signal: Killed.",
        r"oom.kill event": "error: Detected 2 oom_kill events in StepId=8.0.",
        r"task \d+: out of memory": "srun: error: n1: task 0: Out Of Memory",
        r"out of memory: kill": "Memory cgroup out of memory: Killed process 5 (python)",
        r"exceeded (?:job )?memory limit": "slurmstepd: error: Exceeded job memory limit",
        r"std::bad_alloc": "  what():  std::bad_alloc",
        r"error.*(?:out of|insufficient) shared memory": (
            "ERROR: a bus error in a worker might be caused by insufficient shared memory (shm)."
        ),
        r"shared memory segment /dev/shm/nccl.{0,80}no space left": (
            "Error while creating shared memory segment /dev/shm/nccl-a1, error: No space left on"
        ),
        r"</torch_\w+>: no space left": (
            "RuntimeError: unable to write to file </torch_7_1_0>: No space left on device (28)"
        ),
    }),
    LogRule(Classification(Cause.GPU_OOM, Priority.PRECISE), {
        r"cuda\b.{0,40}out of memory": "RuntimeError: CUDA error: out of memory",
        r"hip(?<!\whip)\b.{0,40}out of memory": "RuntimeError: HIP out of memory.",
        r"outofmemoryerror": "torch.OutOfMemoryError: Allocation on device",
        r"_status_alloc_failed": "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED",
        r"error(?:memoryallocation|_?out_?of_?memory)": "RuntimeError: hipErrorOutOfMemory",
        r"hsa_status_error_out_of_resources": (
            "aborting with error HSA_STATUS_ERROR_OUT_OF_RESOURCES"
        ),
        # vLLM
        r"no available memory for the cache": (
            "ValueError: No available memory for the cache blocks"
        ),
        r"error: free memory on device.{0,80}less than": (
            "ValueError: Free memory on device (9/80 GiB) on startup is less than desired"
        ),
    }),
]  # fmt: skip

_GPUS = [
    LogRule(Classification(Cause.GPU_FAULT, Priority.PRECISE, may_be_secondary=True), {
        r"over nvlink or a hardware error": (
            "CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error"
        ),
        r"cuda(?: error: |_error_|error)contained": "Search for `cudaErrorContained' in the docs",
    }),
    LogRule(Classification(Cause.COLLECTIVE_TIMEOUT, Priority.ENDING), {
        r"unspecified launch failure|cudaerrorlaunchfailure": (
            "CUDA error: unspecified launch failure"
        ),
    }, after=(r"deepep .{0,60}timeout", "DeepEP timeout for combine senders, rank 2")),  # it traps
    LogRule(Classification(Cause.GPU_FAULT, Priority.PRECISE), {
        r"uncorrectable (?:ecc|nvlink)": "CUDA error: uncorrectable NVLink error detected",
        r"ecc_?(?:uncorrectable|notcorrectable)": "RuntimeError: hipErrorECCNotCorrectable",
        r"gpu is lost": "Unable to determine the device handle for GPU 3: GPU is lost.",
        r"fallen off the bus": "RuntimeError: GPU 3 has fallen off the bus",
        r"unspecified launch failure": "RuntimeError: HIP error: unspecified launch failure",
        r"cuda(?: error:| failure \d* ?') ?unknown error": "Cuda failure 999 'unknown error'",
        r"cuda error: uncontained": "RuntimeError: CUDA error: uncontained error",
        r"hw exception by gpu": "HW Exception by GPU node-2 (Agent handle: 0x10) reason :ECC",
    }),
    LogRule(Classification(Cause.USER_ERROR, Priority.ERROR, is_cuda_startup=True), {
        r"driver version is insufficient": "CUDA driver version is insufficient for CUDA runtime",
        r"nvidia driver on your system is too old": (
            "RuntimeError: The NVIDIA driver on your system is too old (found version 11040)."
        ),
        r"forward compatibility was attempted": "Error 804: forward compatibility was attempted on",
        r"driver is a stub library": "Error 34: CUDA driver is a stub library",
        r"requires a newer cuda driver": "CUDA error: API call requires a newer CUDA driver",
        r"(?:cuda|hip)_?error_?insufficient_?driver": "RuntimeError: hipErrorInsufficientDriver",
    }),
    # A forked DataLoader worker that uses CUDA gets this, in a run that has used GPUs.
    LogRule(SCRIPT_ERROR, {
        r"(?:cuda|hip) error: initialization error": (
            "RuntimeError: CUDA error: initialization error"
        ),
    }),
    LogRule(Classification(Cause.GPU_FAULT, Priority.PRECISE, is_cuda_startup=True), {
        r"busy or unavailable": "CUDA error: all CUDA-capable devices are busy or unavailable",
        r"system not yet init": "RuntimeError: CUDA error: system not yet initialized",
        r"cuda unknown error": "RuntimeError: CUDA unknown error - this may be due to",
    }),
    LogRule(Classification(Cause.GPU_FAULT, Priority.ERROR, is_cuda_startup=True), {
        r"no (?:cuda|hip) gpus are available": "RuntimeError: No HIP GPUs are available",
        r"-capable device is detected": "HIP error: no ROCm-capable device is detected",
        r"only supported with gpus, no gpus found": (
            "ValueError: ProcessGroupNCCL is only supported with GPUs, no GPUs found!"
        ),
        r"driver initialization failed": "RuntimeError: CUDA driver initialization failed, you",
        r"found no nvidia driver": "RuntimeError: Found no NVIDIA driver on your system.",
        r"unsupported display driver": "CUDA error: system has unsupported display driver / cuda",
        r"unexpected error from (?:cuda|hip)getdevicecount": (
            "RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 101: invalid device"
        ),
        r"launch timed out and was terminated": (
            "CUDA error: the launch timed out and was terminated"
        ),
        r"cuda_error_(?:no_device|system_not_ready|system_driver_mismatch)": (
            "RuntimeError: cuInit failed: CUDA_ERROR_SYSTEM_NOT_READY"
        ),
        r"hiperrornodevice": "RuntimeError: HIP error: hipErrorNoDevice",
        r"no supported gpu backend found": (
            "MisconfigurationException: No supported gpu backend found"
        ),
        r"error.{0,100}driver/library version mismatch": (
            "NVMLError_LibRmVersionMismatch: Driver/library version mismatch"
        ),
    }),
    LogRule(Classification(Cause.USER_ERROR, Priority.ERROR, is_cuda_startup=True), {
        r"invalid device ordinal": "RuntimeError: CUDA error: invalid device ordinal",
        r"(?:cuda|hip)_?error_?invalid_?device\b": "RuntimeError: HIP error: hipErrorInvalidDevice",
        r"device >= 0 && device < num_gpus": "RuntimeError: device >= 0 && device < num_gpus",
    }),
    LogRule(SCRIPT_ERROR, {
        r"device-side assert(?!ions)": "RuntimeError: CUDA error: device-side assert triggered",
        r"illegal memory access": "CUDA error: an illegal memory access was encountered",
        r"misaligned address": "RuntimeError: CUDA error: misaligned address",
        r"no kernel image is available": "CUDA error: no kernel image is available for execution",
        r"memory access fault by gpu": "Memory access fault by GPU node-3 (Agent handle: 0x10)",
        r"hsa_status_error_(?:memory_|exception|illegal_instruction|invalid_isa)": (
            "Callback: Queue 0x10 aborting with error : HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION"
        ),
    }),
    LogRule(Classification(Cause.GPU_FAULT, Priority.ERROR), {
        r"failed to bind nvlink sharp": "NCCL WARN Failed to bind NVLink SHARP (NVLS) Multicast",
    }),
    LogRule(Classification(Cause.GPU_FAULT, Priority.ENDING), {
        r"ncclunhandledcudaerror": "ncclUnhandledCudaError: Call to CUDA function failed.",
        r"nccl error 1: unhandled cuda": "RuntimeError: NCCL Error 1: unhandled cuda error",
    }),
]  # fmt: skip

_STORAGE = [
    LogRule(Classification(Cause.STORAGE, Priority.PRECISE, needs_intervention=True), {
        r"no space left on device": "OSError: [Errno 28] No space left on device",
        r"disk quota exceeded": "cp: error writing 'a': Disk quota exceeded",
        r"file write failed": "PytorchStreamWriter failed writing file data/3: file write failed",
        r"enforce fail.*unexpected pos": "[enforce fail at inline_container.cc:9] . unexpected pos",
        r"errno 30\] read-only file system": "OSError: [Errno 30] Read-only file system: '/a'",
    }),
    LogRule(Classification(Cause.STORAGE, Priority.PRECISE), {
        r"stale (?:nfs )?file handle": "OSError: [Errno 116] Stale file handle",
        r"input/output error": "SafetensorError: I/O error: Input/output error (os error 5)",
        r"remote i/o error": "OSError: [Errno 121] Remote I/O error",
        r"transport endpoint shutdown": "Cannot send after transport endpoint shutdown",
        # With a path it is a FUSE or Lustre mount. Without one it may be a socket.
        r"transport endpoint is not connected: b?['\"]": (
            "OSError: [Errno 107] Transport endpoint is not connected: '/data/a'"
        ),
        r"errno (?:70|103|110|112)\] [\w ]{1,40}: b?['\"]/": (
            "ConnectionAbortedError: [Errno 103] Software caused connection abort: '/data/a'"
        ),
    }),
    LogRule(Classification(Cause.STORAGE, Priority.ERROR), {
        # Ranks that compile the same kernel replace each other's files.
        rf"errno (?:2|16|17|26|39)\] [\w ]{{1,40}}: .{{0,400}}{_COMPILE_CACHE}": (
            "OSError: [Errno 16] Device or resource busy: '/home/a/.triton/cache/K/utils.so'"
        ),
        rf"error: \S{{0,400}}{_COMPILE_CACHE}\S{{0,400}}: "
        r"(?:file too short|invalid elf header|cannot open shared object)": (
            "ImportError: /tmp/torchinductor_a/c3/c3k.so: file too short"
        ),
        rf"inductorerror: {_TORN_FILE}": "InductorError: JSONDecodeError: Extra data: line 1",
        r"dataloader timed out after": "RuntimeError: DataLoader timed out after 5 seconds",
    }),
    LogRule(Classification(Cause.STORAGE, Priority.ERROR), {
        _TORN_FILE: "EOFError: Ran out of input",
    }, after=(r"backend='inductor' raised:$", "BackendCompilerFailed: backend='inductor' raised:")),
    LogRule(Classification(Cause.STORAGE, Priority.ENDING), {
        r"lustreerror: .{0,200}(?:was evicted|rc = -(?:5|107|108|110)\b)": (
            "LustreError: 167-0: scratch-OST0001-osc-ff: This client was evicted by scratch-OST0001"
        ),
        r"nfs: server \S+ not responding, timed out": "nfs: server f1 not responding, timed out",
        r"error: .{0,200}transport endpoint is not connected": (
            "OSError: [Errno 107] Transport endpoint is not connected"
        ),
    }),
]  # fmt: skip

_NUMERICS = [
    LogRule(Classification(Cause.NUMERICS, Priority.PRECISE, is_permanent=True), {
        r"loss scale already at minimum": "Exception: Current loss scale already at minimum",
        r"minimum loss scale reached": "FloatingPointError: Minimum loss scale reached (0.0001).",
    }),
    LogRule(Classification(Cause.NUMERICS, Priority.PRECISE), {
        r"returned nan values": "RuntimeError: Function 'DivBackward0' returned nan values in",
        r"floatingpointerror": "FloatingPointError: overflow encountered in exp",
        r"is not finite at step": "the loss is not finite at step 40",
        r"error\b.{0,300}\b(?:loss|grad\w*|norm)\b.{0,150}\b(?:nan|inf|non-finite)\b": (
            "RuntimeError: The total norm of order 2.0 for gradients is non-finite"
        ),
        r"error\b.{0,300}\b(?:nan|non-finite|found inf)\b.{0,150}\b(?:loss|grad)": (
            "AssertionError: Rank 1: found Inf in local forward loss calculation"
        ),
        r"tensor contains either .inf., .nan.": (
            "RuntimeError: probability tensor contains either `inf`, `nan` or element < 0"
        ),
    }),
]  # fmt: skip

# Before the rules on the network, whose words these may quote or whose exceptions they raise.
_MISTAKES = [
    LogRule(SCRIPT_ERROR, {
        r"errno (?:2|13|20|21)\] ": "FileNotFoundError: [Errno 2] No such file: 'HTTP Error 503'",
    }, is_generic=True),
    LogRule(SCRIPT_ERROR, {
        **_http(_PERMANENT_STATUS, 404),
        r"an error occurred \((?:accessdenied|nosuch|invalid|expiredtoken|signature)": (
            "ClientError: An error occurred (AccessDenied) when calling the GetObject operation"
        ),
        r"certificate.verify.failed": "ConnectError: [SSL: CERTIFICATE_VERIFY_FAILED] self-signed",
        r"offlinemodeisenabled": "ConnectionError: Couldn't reach 'a/b' (OfflineModeIsEnabled)",
        r"outgoing traffic has been disabled": (
            "LocalEntryError: outgoing traffic has been disabled"
        ),
        r": command not found$": "job.sh: line 4: torchrn: command not found",
        r"python[\d.]*: (?:can't open file|no module named)": "python3: can't open file 'a.py'",
        r"error: execve\(\): ": "slurmstepd: error: execve(): trian: No such file or directory",
        r"error while loading shared libraries": "a.out: error while loading shared libraries: x",
    }),
    # A line that follows may say that the registry was down.
    LogRule(Classification(Cause.USER_ERROR, Priority.ENDING), {
        r"pyxis: (?:failed to import|couldn't start container)": (
            "error: pyxis: couldn't start container"
        ),
    }),
]  # fmt: skip

_SERVICES = [
    LogRule(Classification(Cause.NETWORK, Priority.ERROR), {
        **_http(_TRANSIENT_STATUS, 429),
        r"error\b.{0,200}\b(?:429 too many requests|50\d (?:internal s|bad g|service u|gate))": (
            "huggingface_hub.errors.HfHubHTTPError: 429 Too Many Requests for url: u"
        ),
        r"too many requests for url": "429 Too Many Requests for url: https://hub/api/models/a",
        # requests, urllib3, httpx, aiohttp and the standard library
        r"max retries exceeded with url": "RetryError: Max retries exceeded with url: /a",
        r"timeout(?<=readtimeout)(?:error)?(?:: |$)": "httpx.ReadTimeout",
        r"connect(?:ion)?timeout(?:error)?(?:: |$)": "ConnectTimeoutError: to host https://a",
        r"httpx\d?\.(?:(?:write|pool)timeout|(?:connect|read|write|remoteprotocol|proxy)error)": (
            "httpx.RemoteProtocolError: peer closed connection without sending complete body"
        ),
        r"exceptions\.(?:connection|chunkedencoding|protocol|proxy|newconnection)error": (
            "requests.exceptions.ConnectionError: ('Connection aborted.', ConnectionResetError())"
        ),
        r"client(?:payload|connector\w{0,3}|connection\w{0,5}|os)error(?:: |$)": (
            "aiohttp.client_exceptions.ClientConnectorError: Cannot connect to host a:443"
        ),
        r"server(?:disconnected|timeout)error(?:: |$)": "ServerDisconnectedError: Server left",
        r"sockettimeouterror: ": "aiohttp.SocketTimeoutError: Timeout on reading data from socket",
        r"incompleteread(?:error)?(?:: |\(\d)": (
            "ResponseStreamingError: IncompleteRead(5 bytes read)"
        ),
        r"closed connection without response": (
            "ProtocolError: Remote end closed connection without response"
        ),
        r"read timed out": "ReadError: HTTPSConnectionPool(host='a', port=443): Read timed out.",
        r"the (?:read|write|handshake) operation timed out": (
            "TimeoutError: _ssl.c:990: The handshake operation timed out"
        ),
        r"timeout(?:error)?: timed out$": "socket.timeout: timed out",
        r"errno 110\] connect": "OSError: [Errno 110] Connection timed out",
        r"urlopen error (?:timed out|\[errno 1(?:04|10|11)\])": (
            "URLError: <urlopen error timed out>"
        ),
        r"eof occurred in violation of protocol": "SSLError: EOF occurred in violation of protocol",
        r"contenttooshorterror: ": "urllib.error.ContentTooShortError: <retrieval incomplete>",
        # curl's exit codes for DNS, connections, time-outs and cut reads, as WebDataset quotes them
        r"curl .{0,600}: exit (?:6|7|18|28|52|56) \(read\)": (
            "OSError: (('curl -s https://a/0.tar',), {}): exit 56 (read)"
        ),
        # DNS
        r"failure in name resolution": "gaierror: [Errno -3] Temporary failure in name resolution",
        r"name or service not known": "socket.gaierror: [Errno -2] Name or service not known",
        r"could not resolve host": "curl: (6) Could not resolve host: a.example",
        # Object stores
        r"an error occurred \((?:slowdown|throttl|requesttimeout|internalerror|serviceunavail)": (
            "ClientError: An error occurred (SlowDown) when calling the PutObject operation"
        ),
        r"please reduce your request rate": "OSError: [Errno 16] Please reduce your request rate.",
        r"errno 16\] service unavailable": "OSError: [Errno 16] Service Unavailable",
        r"(?:could not connect to the|timeout on|valid response from) endpoint url": (
            'EndpointConnectionError: Could not connect to the endpoint URL: "https://a"'
        ),
        r"aws error (?:network_connection|slow_down|service_unavailable|internal_failure)": (
            "OSError: AWS Error NETWORK_CONNECTION during GetObject operation"
        ),
        r"fstimeouterror(?:: |$)": "fsspec.exceptions.FSTimeoutError",
        r"service(?:request|response)(?:timeout)?error: ": "azure.ServiceResponseError: timed out",
        r"errorcode:(?:serverbusy|operationtimedout)": "ErrorCode:ServerBusy",
        # Hubs and experiment trackers
        r"error: we couldn't connect to": "OSError: We couldn't connect to 'https://hub' to load",
        r"error: couldn't reach ": "ConnectionError: Couldn't reach 'a/b' on the Hub (ReadTimeout)",
        r"error: .{0,200}please check your connection": (
            "LocalEntryNotFoundError: An error happened. Please check your connection and try again"
        ),
        r"commerror: .{0,200}(?:timed out|timeout|network error)": (
            "wandb.errors.CommError: Timed out initializing run"
        ),
        r"error: error communicating with wandb": (
            "UsageError: Error communicating with wandb process"
        ),
        r"servicestart(?:timeout|port)error": (
            "ServiceStartTimeoutError: Timed out waiting for wandb"
        ),
        r"openai\.api(?:connection|timeout)error": "openai.APITimeoutError: Request timed out.",
    }),
]  # fmt: skip

_CLUSTER = [
    LogRule(Classification(Cause.NETWORK, Priority.ERROR), {
        r"net/ib.{0,40}got completion (?:from peer|with error)": (
            "NET/IB: Got completion from peer 10.0.0.2<1> with status=IBV_WC_RETRY_EXC_ERR(12)"
        ),
        r"net/ib.*(?:error|fail|fatal)": "NCCL WARN NET/IB : mlx5_0:1 async fatal event on QP",
        r"ibv_\w+ failed": "Call to ibv_modify_qp failed with 110 Connection timed out",
        # libfabric, for EFA and Slingshot
        r"net/ofi .{0,200}completed? with error": (
            "NET/OFI Request 0x10 completed with error. RC: 5. Error: 16 (UNDELIVERABLE)"
        ),
        r"net/ofi .{0,60}unexpected (?:status|comp|request|type)": (
            "NCCL WARN NET/OFI Recv completion with unexpected type"
        ),
        r"net/ofi (?:unable to retrieve completion|failed to process cq)": (
            "NET/OFI Unable to retrieve completion queue entries. RC: -5"
        ),
        r"libfabric:.{0,200}(?:unresponsive receiver|unreachable remote)": (
            "libfabric:7:1::efa:cq:handle_error():7<warn> err: 5, message: Unresponsive receiver"
        ),
        r"network is unreachable": "OSError: [Errno 101] Network is unreachable",
        r"no route to host": "NCCL WARN Connect to 10.0.0.2<1> failed : No route to host",
    }),
    LogRule(Classification(Cause.COLLECTIVE_TIMEOUT, Priority.ENDING), {
        r"collective operation timeout": "[Rank 0] Watchdog caught collective operation timeout",
        r"timed out waiting \d+ms": "RuntimeError: Timed out waiting 1800000ms for recv operation",
        r"watchdog got stuck": "ProcessGroupNCCL's watchdog got stuck for 600 seconds",
        r"failed to pass monitoredbarrier": "RuntimeError: Ranks 1 failed to pass monitoredBarrier",
        r"deepep .{0,60}timeout": "RuntimeError: DeepEP error: CPU recv timeout",
    }),
    LogRule(Classification(Cause.RENDEZVOUS, Priority.ENDING), {
        r"diststoreerror": "torch.distributed.DistStoreError: wait timeout after 600000ms",
        r"rendezvous(?:timeout|connection|closed)error": "api.RendezvousTimeoutError",
        r"connectfullmesh failed": "RuntimeError: Gloo connectFullMesh failed with timeout",
        r"client socket has timed out": "DistNetworkError: The client socket has timed out after",
        r"eaddrinuse": "DistNetworkError: code: -98, name: EADDRINUSE",
        r"runtimeerror: (?:address already in use|socket timeout$)": "RuntimeError: Socket Timeout",
        r"server socket has failed to (?:listen|bind)": "The server socket has failed to bind to",
        r"store->get.{0,80}timeout": "RuntimeError: store->get('0') got error: Socket Timeout",
        r"timed out initializing process group": (
            "RuntimeError: Timed out initializing process group"
        ),
    }),
    LogRule(Classification(Cause.NETWORK, Priority.ENDING), {
        r"ncclsystemerror": "ncclSystemError: System call (e.g. socket, malloc) failed.",
        r"nccl error 2: unhandled system": "RuntimeError: NCCL Error 2: unhandled system error",
        # An earlier operation on it has met an error in the transport.
        r"use communicator before the previous operation returned": (
            "Attempt to use communicator before the previous operation returned ncclSuccess"
        ),
        r"connectionrefusederror: ": "ConnectionRefusedError: [Errno 111] Connection refused",
        r"timeouterror(?<!\wtimeouterror)$": "asyncio.exceptions.TimeoutError",
    }),
    LogRule(Classification(Cause.PEER_DIED, Priority.SECONDARY), {
        r"connection (?:closed|reset) by (?:remote )?peer": (
            "RuntimeError: Connection reset by peer"
        ),
        r"ncclremoteerror": "ncclRemoteError: A call failed possibly due to a network error",
        r"distnetworkerror": "torch.distributed.DistNetworkError: failed to recv, got 0 bytes",
        r"gloo/transport": "RuntimeError: [gloo/transport/tcp/pair.cc:1] Read error",
        r"communicator was aborted": "RuntimeError: NCCL communicator was aborted on rank 1.",
        r"remote process exited": "NCCL error: remote process exited or there was a network error",
    }),
]  # fmt: skip

_PROCESSES = [
    LogRule(Classification(Cause.NODE_FAILURE, Priority.ENDING), {
        r"ray\.exceptions\.(?:node|localraylet)diederror": (
            "ray.exceptions.NodeDiedError: Task failed"
        ),
    }),
    LogRule(Classification(Cause.UNKNOWN, Priority.ENDING), {
        r"segmentation fault": "Fatal Python error: Segmentation fault",
        r"bus error(?<!pcie bus error)": "srun: error: n1: task 2: Bus error (core dumped)",
        r"signal (?:6|7|9|11) \(sig\w+\) received": "Signal 11 (SIGSEGV) received by PID 5",
        r"task \d+: killed": "srun: error: n1: task 2: Killed",
        r"ray\.exceptions\.(?:rayactor|actordied|actorunavailable)error(?!.*creation task)": (
            "ray.exceptions.RayActorError: The actor died unexpectedly"
        ),
        r"ray\.exceptions\.(?:workercrashed|ownerdied|objectlost)error": (
            "ray.exceptions.WorkerCrashedError: The worker died unexpectedly"
        ),
    }),
    LogRule(Classification(Cause.UNKNOWN, Priority.WRAPPER), {
        r"childfailederror": "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:",
        r"distbackenderror": "terminate called after throwing 'c10::DistBackendError'",
        r"error: nccl error(?: in)?: ": (
            "RuntimeError: NCCL error in: a.cpp:9, unhandled system error"
        ),
        r"calledprocesserror": "subprocess.CalledProcessError: Command 'x' returned 1",
        r"brokenpipeerror": "BrokenPipeError: [Errno 32] Broken pipe",
        r"signalexception": "SignalException: Process 5 got signal: 15",
        r"process(?:raised|exited)exception": "torch.multiprocessing.spawn.ProcessRaisedException:",
        r"dataloader worker .*(?:killed by signal|exited unexp)": (
            "RuntimeError: DataLoader worker (pid(s) 5) exited unexpectedly"
        ),
    }),
]  # fmt: skip

RULES = [
    *(*_SLURM, *_BUGS, *_COLLECTIVE_SETUP, *_MEMORY, *_GPUS, *_STORAGE, *_NUMERICS),
    *(*_MISTAKES, *_SERVICES, *_CLUSTER, *_PROCESSES),
]
