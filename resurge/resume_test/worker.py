"""Runs the script in a worker of a resume test, as `worker.py KIND SCRIPT [ARGS]`.

A real run never imports this module, nor the hooks that it installs.
"""

import importlib
import os
import sys
from pathlib import Path

import msgspec

from ckpt.launcher.workers.entrypoint import run_command
from ckpt.launcher.workers.import_hooks import after_import
from resurge.resume_test.scratch import WriteGuard
from resurge.resume_test.trace import PLAN_VARIABLE, WorkerPlan


def main() -> None:
    """Guard the user's files, have the steps recorded, and run the script."""
    plan = msgspec.json.decode(os.environ[PLAN_VARIABLE], type=WorkerPlan)
    WriteGuard(Path(plan.scratch), Path(plan.real_directory)).install()
    # Not before, since the script may first set variables that torch reads.
    hooks = "resurge.resume_test.hooks"
    after_import("torch", lambda _: importlib.import_module(hooks).StepRecorder(plan).install())
    run_command(sys.argv[1], sys.argv[2:])


if __name__ == "__main__":
    main()
