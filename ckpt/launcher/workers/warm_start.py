"""The warm start: imports that all workers share, and what makes a fork like a new process."""

import atexit
import builtins
import gc
import importlib
import io
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from ckpt.diagnosis.classify import describe
from ckpt.launcher.options import LaunchOptions
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.log import log

# An optimizer's first step imports dynamo, which takes as long as torch itself.
_TORCH_MODULES = (
    *("ckpt.training.torch_internals", "torch._dynamo"),
    *("ckpt.training.checkpointer", "ckpt.training.monitor"),
)
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_THREAD_VARIABLES = ("MKL_NUM_THREADS", "OMP_NUM_THREADS")  # in torch's order of precedence
_READ_BY_TORCH = re.compile(
    r"OMP_|GOMP_|KMP_|OPENBLAS_|TORCH_LOGS|TORCH_CPP_LOG|TORCH_?(DYNAMO|INDUCTOR|COMPILE)"
    r"|PYTORCH_(JIT|(CUDA_)?ALLOC_CONF)"
)
# These packages import next to nothing until a name is asked for.
_LAZY_NAMES = {
    "transformers": ("Trainer", "AutoModelForCausalLM", "AutoTokenizer", "AutoProcessor"),
    "trl": ("SFTTrainer", "DPOTrainer", "GRPOTrainer", "TrlParser"),
}
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
# Lightning and torchmetrics keep the rank that they read at import in `rank_zero_only.rank`.
_RANK_ZERO_MODULES = {
    "lightning_utilities.core.rank_zero": "RANK",
    "torchmetrics.utilities.prints": "LOCAL_RANK",
}
_RANK_ZERO_PACKAGES = ("lightning", "lightning_fabric", "pytorch_lightning", "torchmetrics")
_FORK_SAFE_THREADS = ("jemalloc_bg_thd",)  # pyarrow's allocator, which works without it

# By the package of each module that was preloaded: the variables that had been read by then
_read_at_import: dict[str, set[str]] = {}


def preload(options: LaunchOptions) -> bool:
    """Import torch and --preload's modules for all workers. Return whether forks can use a GPU."""
    given = os.environ.get(_NVML_CHECK)
    os.environ[_NVML_CHECK] = "1"  # so that asking whether there is a GPU does not start CUDA
    gc.disable()  # imports make many objects, and little garbage
    for module in _TORCH_MODULES:
        importlib.import_module(module)
    if can_fork := not _has_started_cuda():
        with _as_in_a_worker(options), _tracing_environment() as readers:
            for module in options.preload:
                _import_for_workers(module)
                _read_at_import[module.partition(".")[0]] = set(readers)
        _warn_of_rank_readers(readers)
    del os.environ[_NVML_CHECK]
    os.environ.update({_NVML_CHECK: given} if given else {})
    gc.freeze()  # or a collection in each worker would copy every page
    if "triton" in sys.modules:  # or its bindings would list each frozen object as a leak
        atexit.register(gc.unfreeze)
    gc.enable()
    return can_fork


def _import_for_workers(name: str) -> None:
    """Import a module, and refuse it if a fork would not work afterwards."""
    threads = _threads_at_fork()
    try:
        module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise ResurgeError(
            f"--preload cannot import {name} ({describe(error)}); check the name, or leave it out"
        ) from None
    for attribute in _LAZY_NAMES.get(name, ()):
        with suppress(Exception):  # it needs a package that the script does without
            getattr(module, attribute)
    if _has_started_cuda():
        problem = "initialises CUDA when it is imported, and a forked worker could not use a GPU"
    elif started := [thread for key, thread in _threads_at_fork().items() if key not in threads]:
        problem = f"starts a thread ({started[0]}) when it is imported, which a fork would lack"
    else:
        return
    raise ResurgeError(f"{name} {problem}; leave it out of --preload")


def _has_started_cuda() -> bool:
    devices = {path.resolve().name for path in Path("/proc/self/fd").iterdir()}
    return sys.modules["torch"].cuda.is_initialized() or bool(devices & {"nvidia-uvm", "kfd"})


def _threads_at_fork() -> dict[int, str]:
    """Return the threads' names by id, after a fork has made pools such as OpenBLAS's shut down."""
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    names = {}
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # it has just ended
            names[int(task.name)] = (task / "comm").read_text().strip()
    names |= {thread.native_id: thread.name for thread in threading.enumerate() if thread.native_id}
    return {key: name for key, name in names.items() if name not in _FORK_SAFE_THREADS}


@contextmanager
def _as_in_a_worker(options: LaunchOptions) -> Iterator[None]:
    """Show imports the script's arguments and its directory, and keep our signal handlers."""
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    argv, first = sys.argv, sys.path[:1]
    sys.argv, sys.path[:1] = list(options.command), [str(options.import_directory)]
    try:
        yield
    finally:
        sys.argv, sys.path[:1] = argv, first
        for number, handler in handlers.items():
            if signal.getsignal(number) != handler:
                signal.signal(number, handler)


@contextmanager
def _tracing_environment() -> Iterator[dict[str, set[str]]]:
    """Yield the variables that are read in the block, each with the packages that read it."""
    kind, readers = type(os.environ), dict[str, set[str]]()
    get = kind.__getitem__

    def get_traced(environment: Any, name: str) -> Any:
        frame = sys._getframe(1)
        while frame.f_globals.get("__name__") in ("os", "collections.abc") and frame.f_back:
            frame = frame.f_back
        readers.setdefault(name, set()).add(str(frame.f_globals.get("__name__")).partition(".")[0])
        return get(environment, name)

    setattr(kind, "__getitem__", get_traced)  # noqa: B010
    try:
        yield readers
    finally:
        setattr(kind, "__getitem__", get)  # noqa: B010


def _warn_of_rank_readers(readers: Mapping[str, set[str]]) -> None:
    for variable in _RANK_VARIABLES:
        for package in sorted(readers.get(variable, set()).difference(_RANK_ZERO_PACKAGES)):
            log.warning(
                "%s reads %s when it is imported, and with --preload that is before there is one; "
                "leave it out if its ranks then misbehave",
                package,
                variable,
            )


def reinit_after_fork(start_cold: Callable[[], NoReturn]) -> None:
    """Make a forked worker like a new process. `start_cold` replaces it with one that is."""
    import numpy
    import torch

    numpy.random.seed()  # Python's own generator does this by itself
    torch.default_generator.seed()
    for name in _RANK_ZERO_MODULES.keys() & sys.modules.keys():
        sys.modules[name].rank_zero_only.rank = int(os.environ[_RANK_ZERO_MODULES[name]])
    for number, name in ((1, "stdout"), (2, "stderr")):  # as with python -u
        old, raw = getattr(sys, name), io.FileIO(number, "w", closefd=False)
        raw.name = f"<{name}>"
        new = io.TextIOWrapper(raw, old.encoding, old.errors, write_through=True)
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)
    _check_environment_at_imports(start_cold)


def _check_environment_at_imports(start_cold: Callable[[], NoReturn]) -> None:
    """Start cold if, before it imports a preloaded package, the script sets what that has read."""
    real_import, unchecked = builtins.__import__, {"torch", *_read_at_import}
    before, cwd, pid = dict(os.environ), Path.cwd(), os.getpid()

    def check(package: str) -> None:
        changed = {key for key, value in os.environ.items() if before.get(key) != value}
        late = changed & _read_at_import.get(package, set())
        if "torch" in unchecked:  # any of the others would import it
            late |= set(filter(_READ_BY_TORCH.match, changed))
            _apply_threads(changed)
        unchecked.difference_update((package, "torch"))
        if not (late := late.difference(_THREAD_VARIABLES)) or os.getpid() != pid:
            return
        is_too_late = sys.modules["torch"].distributed.is_initialized()
        if before["RANK"] == "0":
            log.warning(
                "the script sets %s, which %s reads when it is imported, so %s",
                ", ".join(sorted(late)),
                package,
                "that has no effect; export it in the shell"
                if is_too_late
                else "the workers start again as new processes; export it in the shell to keep "
                "warm starts",
            )
        if not is_too_late:
            os.chdir(cwd)
            os.environ.clear()
            os.environ.update(before)
            start_cold()

    def checking_import(name: str, *arguments: Any, **options: Any) -> Any:
        if (package := name.partition(".")[0]) in unchecked:
            check(package)
            if not unchecked and builtins.__import__ is checking_import:
                builtins.__import__ = real_import
        return real_import(name, *arguments, **options)

    builtins.__import__ = checking_import


def _apply_threads(changed: set[str]) -> None:
    threads = next((os.environ[name] for name in _THREAD_VARIABLES if name in os.environ), "")
    if not changed.isdisjoint(_THREAD_VARIABLES) and threads.isdecimal() and int(threads):
        sys.modules["torch"].set_num_threads(int(threads))
