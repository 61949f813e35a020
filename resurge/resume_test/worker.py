"""Runs the script in a worker of a resume test, as `worker.py KIND SCRIPT [ARGS]`.

A real run never imports this module, nor the hooks that it installs.
"""

import functools
import importlib
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec

from ckpt.launcher.workers.entrypoint import run_command
from ckpt.launcher.workers.import_hooks import after_import
from resurge.resume_test.scratch import WriteGuard
from resurge.resume_test.trace import PLAN_VARIABLE, WorkerPlan


def main() -> None:
    """Guard the user's files, have the steps recorded, and run the script."""
    plan = msgspec.json.decode(os.environ[PLAN_VARIABLE], type=WorkerPlan)
    guard = WriteGuard(Path(plan.scratch), Path(plan.real_directory))
    guard.install()
    # These open their files in native code, which the guard does not see.
    after_import("torch", functools.partial(_guard_writer, guard, "save", "f"))
    after_import(
        "safetensors.torch", functools.partial(_guard_writer, guard, "save_file", "filename")
    )
    # Not before, since the script may first set variables that torch reads.
    hooks = "resurge.resume_test.hooks"
    after_import("torch", lambda _: importlib.import_module(hooks).StepRecorder(plan).install())
    run_command(sys.argv[1], sys.argv[2:])


def _guard_writer(guard: WriteGuard, name: str, keyword: str, module: ModuleType) -> None:
    write = getattr(module, name)

    @functools.wraps(write)
    def guarded(*arguments: Any, **options: Any) -> Any:
        guard.before_write(arguments[1] if len(arguments) > 1 else options.get(keyword))
        return write(*arguments, **options)

    setattr(module, name, guarded)


if __name__ == "__main__":
    main()
