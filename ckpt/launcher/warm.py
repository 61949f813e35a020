"""Importing torch once for all workers, and making each fork like a process that is new."""

import atexit
import builtins
import gc
import importlib
import io
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from slurm_hooks.core.log import log

# An optimizer's first step imports dynamo, which takes as long as torch itself.
_MODULES = ("ckpt.training.torch_internals", "torch._dynamo", "ckpt.training.checkpointer")
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_THREADS = ("MKL_NUM_THREADS", "OMP_NUM_THREADS")  # in torch's order of precedence
_READ_AT_IMPORT = re.compile(
    r"OMP_|GOMP_|KMP_|OPENBLAS_|TORCH_LOGS|TORCH_CPP_LOG|TORCH_?(DYNAMO|INDUCTOR|COMPILE)"
    r"|PYTORCH_(JIT|(CUDA_)?ALLOC_CONF)"
)


def preload() -> bool:
    """Return whether forks of this process can still use a GPU."""
    given = os.environ.get(_NVML_CHECK)
    os.environ[_NVML_CHECK] = "1"  # so that asking whether there is a GPU does not start CUDA
    gc.disable()  # imports make many objects, and little garbage
    for module in _MODULES:
        importlib.import_module(module)
    del os.environ[_NVML_CHECK]
    os.environ.update({_NVML_CHECK: given} if given else {})
    gc.freeze()  # or a collection in each worker would copy every page
    gc.enable()
    devices = {path.resolve().name for path in Path("/proc/self/fd").iterdir()}
    return devices.isdisjoint({"nvidia-uvm", "kfd"})


def reinit_after_fork(start_cold: Callable[[], NoReturn]) -> None:
    """`start_cold` replaces this process, if the script turns out to need an import of its own."""
    import numpy
    import torch

    numpy.random.seed()  # Python's own generator does this by itself
    torch.default_generator.seed()
    if "triton" in sys.modules:  # or its bindings would list each frozen object as a leak
        atexit.register(gc.unfreeze)
    for number, name in ((1, "stdout"), (2, "stderr")):  # as with python -u
        old, raw = getattr(sys, name), io.FileIO(number, "w", closefd=False)
        raw.name = f"<{name}>"
        new = io.TextIOWrapper(raw, old.encoding, old.errors, write_through=True)
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)
    _await_import_of_torch(start_cold)


def _await_import_of_torch(start_cold: Callable[[], NoReturn]) -> None:
    """A script may set variables before it imports torch, in the belief that torch reads them."""
    real_import, before, folder, pid = (
        builtins.__import__,
        dict(os.environ),
        Path.cwd(),
        os.getpid(),
    )

    def watchful_import(name: str, *arguments: Any, **options: Any) -> Any:
        if name.partition(".")[0] == "torch" and builtins.__import__ is watchful_import:
            builtins.__import__ = real_import
            changed = {key: value for key, value in os.environ.items() if before.get(key) != value}
            late = [key for key in changed if _READ_AT_IMPORT.match(key) and key not in _THREADS]
            if late and os.getpid() == pid:
                if before["RANK"] == "0":
                    log.info(
                        "the script sets %s, which torch reads when it is imported, so the workers "
                        "start again, cold; export it in the shell to keep their warm start",
                        ", ".join(late),
                    )
                os.chdir(folder)
                os.environ.clear()
                os.environ.update(before)
                start_cold()
            _apply_threads(changed)
        return real_import(name, *arguments, **options)

    builtins.__import__ = watchful_import


def _apply_threads(changed: Mapping[str, str]) -> None:
    import torch

    threads = next((os.environ[name] for name in _THREADS if name in os.environ), "")
    if not changed.keys().isdisjoint(_THREADS) and threads.isdecimal() and int(threads):
        torch.set_num_threads(int(threads))
