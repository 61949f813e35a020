"""A worker's entry point: it runs the user's script as `python script.py` would, with additions.

Preemption signals set a flag from the first instant. An exception is stored in the status block
with its time, so that the leader can tell the first failure from those that it caused. On the
launcher's request, a signal dumps the stack and a thread reads torch's flight recorder. The script
is observed for steps and signs of life, and under --checkpoints its trainers get a callback.
"""

import _thread
import faulthandler
import importlib
import importlib.machinery
import importlib.util
import os
import signal
import sys
import time
import traceback
import types
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from ckpt import ipc
from ckpt.diagnosis.classify import classify, describe
from ckpt.diagnosis.hangs import summarize_dumps
from ckpt.launcher.workers.compile_cache import watch_for_compilation
from ckpt.launcher.workers.import_hooks import after_import
from ckpt.launcher.workers.observer import MainThreadSampler
from ckpt.storage.directory import is_file
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import EXIT_INTERRUPTED
from slurm_hooks.core.processes import set_process_name

DUMP_SIGNAL = signal.SIGRTMIN + 11  # nobody else uses one from the middle of the range
MAX_DUMP_BYTES = 1 << 17
# A torch that lacks them has no flight recorder for that backend; gloo's came with 2.8.
_DUMPERS = ("_dump_nccl_trace_json", "_dump_fr_trace_json")
_OUR_FILES = f"{Path(__file__).parent}/"


def run(kind: str, dump_file: int, channel: int, command: Sequence[str]) -> NoReturn:
    """Run a script or module. The stack goes to `dump_file`, the flight recorder to `channel`."""
    ipc.install_signal_handlers(before_checkpointer=True)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, ipc.PREEMPTION_SIGNALS)
    faulthandler.register(DUMP_SIGNAL, dump_file)
    faulthandler.enable()
    _start_hidden_thread(partial(_serve_flight_recorder, channel))
    if ipc.own_status_block().is_observed:
        _start_hidden_thread(MainThreadSampler().run)
        after_import("torch", _observe_steps)
    watch_for_compilation()
    if root := os.environ.pop(ipc.CHECKPOINTS_VARIABLE, None):
        _add_callbacks(Path(root))
    set_process_name(f"worker-{os.environ['LOCAL_RANK']}")
    pid = os.getpid()
    try:
        run_command(kind, command)
    except SystemExit as exiting:  # Hydra prints an exception, and then exits
        handled = exiting.__context__
        is_failure = exiting.code not in (None, 0, EXIT_INTERRUPTED)
        is_error = handled and not isinstance(handled, SystemExit | KeyboardInterrupt)
        if is_failure and handled and is_error and os.getpid() == pid:
            report_exception(handled)
        raise
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BaseException as error:  # DCP's CheckpointException is no Exception
        error.with_traceback(_without_our_frames(error.__traceback__))
        if os.getpid() == pid:  # not a child that the script has forked
            report_exception(error)
        # The launcher prints our own errors, once. The script's keep their traceback.
        if not isinstance(error, ResurgeError):
            sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)
    sys.exit(0)


def run_command(kind: str, command: Sequence[str]) -> None:
    """Run a script or module as `__main__`, with its arguments."""
    sys.argv = list(command)
    (_run_module if kind == "module" else _run_script)(command[0])


def report_exception(error: BaseException) -> None:
    """Store an exception in this worker's status block, for its launcher."""
    own, classification = ipc.own_status_block(), classify(error)
    own.classification = msgspec.json.encode(classification)
    if isinstance(error, ResurgeError):
        own.write("error", str(error))
        own.is_final = classification.is_permanent or not classification.cause.worth_retrying
    else:
        own.write("error", describe(error))
        own.write("traceback", "".join(traceback.format_exception(error))[-7000:])
        for frame in traceback.extract_tb(error.__traceback__)[-1:]:
            line = f"{Path(frame.filename).name}:{frame.lineno}"
            own.write("origin", f"{type(error).__name__} at {line}")
    own.failed_at = time.time()


def _start_hidden_thread(work: Callable[[], None]) -> None:
    """Start a thread that is unknown to `threading`, and takes none of the signals."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    _thread.start_new_thread(work, ())
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _observe_steps(_torch: types.ModuleType) -> None:
    importlib.import_module("ckpt.training.step_observer").StepObserver()


def _add_callbacks(root: Path) -> None:
    from ckpt.training.frameworks import automatic

    after_import("transformers.trainer", partial(automatic.patch_huggingface, root))
    for package in ("lightning.pytorch", "pytorch_lightning"):
        after_import(f"{package}.trainer.trainer", partial(automatic.patch_lightning, root))


def _serve_flight_recorder(channel: int) -> None:
    with suppress(OSError):  # the script has closed it
        while os.read(channel, 1):
            c10d, calls = sys.modules.get("torch._C._distributed_c10d"), []
            with suppress(Exception):  # the dumps' format is torch's to change
                calls = summarize_dumps(getattr(c10d, n)() for n in _DUMPERS if hasattr(c10d, n))
            answer = msgspec.json.encode(calls)
            os.write(channel, answer if len(answer) <= MAX_DUMP_BYTES else b"[]")


def _run_script(script: str) -> None:
    # Here, not in the launcher, so that all nodes learn of a script that only one lacks.
    if not is_file(Path(script)):
        raise ResurgeError(f"there is no script {script!r} in {Path.cwd()}; check the path")
    path = Path(script).absolute()
    _import_first_from(path.resolve().parent, unless=path.stem)
    loader = importlib.machinery.SourceFileLoader("__main__", str(path))
    _run_as_main(
        loader.source_to_code(path.read_bytes(), path), __file__=str(path), __loader__=loader
    )


def _run_module(name: str) -> None:
    _import_first_from(Path.cwd())
    spec: Any = None
    if name.replace(".", "_").isidentifier() and importlib.util.find_spec(name.partition(".")[0]):
        spec = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(f"{name}.__main__")
    if not spec:
        raise ResurgeError(
            f"there is no module {name!r}; check the name, and the working directory"
        )
    sys.argv[0] = spec.origin
    names = {"__file__": spec.origin, "__loader__": spec.loader, "__package__": spec.parent}
    _run_as_main(spec.loader.get_code(spec.name), __spec__=spec, **names)


def _run_as_main(code: types.CodeType, **names: object) -> None:
    """Run code as `__main__`, which, unlike runpy's, stays for exit handlers and threads."""
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    vars(main).update(names, __builtins__=sys.modules["builtins"])
    exec(code, vars(main))


def _import_first_from(directory: Path, unless: str = "") -> None:
    """Let the modules beside the script win, even a `ckpt`: our subpackages stay loaded."""
    sys.path[:1] = [str(directory)]
    for child in ("diagnosis", "runs", "storage", "training", "transfer"):
        importlib.import_module(f"ckpt.{child}")
    names = {name.removesuffix(".py") for name in os.listdir(directory)}  # noqa: PTH208
    for name in names & sys.modules.keys() - {unless, "__main__"}:
        theirs = importlib.machinery.PathFinder.find_spec(name, [str(directory)])
        loaded = getattr(sys.modules[name], "__file__", None)
        if loaded and theirs and theirs.origin not in (None, loaded):
            del sys.modules[name]


def _without_our_frames(entry: types.TracebackType | None) -> types.TracebackType | None:
    kept = []
    while entry:
        if not entry.tb_frame.f_code.co_filename.startswith(_OUR_FILES):
            kept.append(entry)
        entry = entry.tb_next
    for entry, following in zip(kept, [*kept[1:], None], strict=False):
        entry.tb_next = following
    return next(iter(kept), None)


if __name__ == "__main__":
    run(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
