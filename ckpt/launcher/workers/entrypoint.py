"""What a worker runs: the user's script, as `python script.py` would, with four additions.

USR1 and TERM set a flag from the first instant. An exception is left in the slot, with its time,
so that the launcher can tell the first failure from those that it caused. A signal dumps the
stack, and a thread reads the flight recorder on request.
"""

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
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from ckpt import ipc
from ckpt.diagnosis.classify import classify, describe
from ckpt.launcher.workers import stack_dumps
from ckpt.launcher.workers.stack_dumps import DUMP_SIGNAL
from ckpt.storage.directory import is_file
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import EXIT_INTERRUPTED
from slurm_hooks.core.processes import name_process

_OUR_FILES = f"{Path(__file__).parent}/"


def run(kind: str, dump_file: int, channel: int, command: Sequence[str]) -> NoReturn:
    ipc.listen(until_a_checkpointer=True)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, ipc.PREEMPTION_SIGNALS)
    faulthandler.register(DUMP_SIGNAL, dump_file)
    faulthandler.enable()
    stack_dumps.answer_requests(channel)
    name_process(f"worker-{os.environ['LOCAL_RANK']}")
    sys.argv, pid = list(command), os.getpid()
    try:
        (_run_module if kind == "module" else _run_script)(command[0])
    except SystemExit as leaving_by:  # Hydra prints an exception, and then exits
        behind = leaving_by.__context__
        is_failure = leaving_by.code not in (None, 0, EXIT_INTERRUPTED)
        is_error = behind and not isinstance(behind, SystemExit | KeyboardInterrupt)
        if is_failure and behind and is_error and os.getpid() == pid:
            report_exception(behind)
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


def report_exception(error: BaseException) -> None:
    own, clue = ipc.own_status_block(), classify(error)
    own.classification = msgspec.json.encode(clue)
    if isinstance(error, ResurgeError):
        own.write("error", str(error))
        own.is_final = clue.is_permanent or not clue.cause.worth_retrying
    else:
        own.write("error", describe(error))
        own.write("traceback", "".join(traceback.format_exception(error))[-7000:])
        for frame in traceback.extract_tb(error.__traceback__)[-1:]:
            own.write(
                "origin", f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
            )
    own.failed_at = time.time()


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
    """Unlike runpy's, this module stays in place for exit handlers and threads."""
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    vars(main).update(names, __builtins__=sys.modules["builtins"])
    exec(code, vars(main))


def _import_first_from(folder: Path, unless: str = "") -> None:
    """The script's neighbours keep their names, even `ckpt`: our subpackages stay loaded."""
    sys.path[:1] = [str(folder)]
    for package in ("ckpt.diagnosis", "ckpt.runs", "ckpt.storage"):
        importlib.import_module(package)
    names = {name.removesuffix(".py") for name in os.listdir(folder)}  # noqa: PTH208
    for name in names & sys.modules.keys() - {unless, "__main__"}:
        theirs = importlib.machinery.PathFinder.find_spec(name, [str(folder)])
        loaded = getattr(sys.modules[name], "__file__", None)
        if loaded and theirs and theirs.origin not in (None, loaded):
            del sys.modules[name]


def _without_our_frames(entry: types.TracebackType | None) -> types.TracebackType | None:
    kept = []
    while entry:
        kept += [entry] * (not entry.tb_frame.f_code.co_filename.startswith(_OUR_FILES))
        entry = entry.tb_next
    for entry, following in zip(kept, [*kept[1:], None], strict=False):
        entry.tb_next = following
    return next(iter(kept), None)


if __name__ == "__main__":
    run(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
