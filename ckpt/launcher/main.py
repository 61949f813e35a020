"""The launcher's entry point: it checks the setup, starts the fork server, and runs the agent."""

import importlib.util
import logging
import os
import resource
import sys
from contextlib import nullcontext
from typing import NoReturn

from ckpt.diagnosis.classify import classify
from ckpt.ipc import WARNING_SIGNAL
from ckpt.launcher import preemption
from ckpt.launcher.attribution import LauncherExit, interrupted
from ckpt.launcher.options import LaunchOptions
from ckpt.launcher.reporter import Resubmitter, log_result
from ckpt.launcher.topology import (
    Topology,
    count_workers,
    find_topology,
    guess_store,
    resource_warnings,
    sees_only_its_own_gpus,
)
from ckpt.launcher.workers import compile_cache, group, warm_start
from ckpt.launcher.workers.forkserver import ForkServerDied
from ckpt.launcher.workers.group import WorkerGroup
from ckpt.runs import slurm_task
from ckpt.runs.job_context import config_or_defaults, has_slurm_commands, host_record_path
from ckpt.runs.retry import FailureClass, class_of
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import EXIT_INTERRUPTED
from slurm_hooks.core.log import log
from slurm_hooks.core.processes import raise_open_file_limit
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.model import current_attempt

_DESCRIPTORS, _DESCRIPTORS_PER_WORKER = 64, 16


def launch(options: LaunchOptions, resubmitter: Resubmitter) -> NoReturn:
    """Run the job, and exit with 0, with 75 if it was interrupted, or with a failure's code."""
    preemption.install_handlers()
    _open_closed_streams()
    if not importlib.util.find_spec("torch"):
        raise ResurgeError("`resurge run` needs PyTorch; install Resurge with its [torch] extra")
    topology = find_topology(options)
    count = count_workers(options.nproc_per_node, topology.tasks_per_node)
    _warn_about_task(topology, count)
    _require_descriptors(_DESCRIPTORS + count * _DESCRIPTORS_PER_WORKER)
    os.environ.update(group.default_environment(os.environ, count, topology.tasks_per_node))
    compile_cache.secure_node_cache()
    is_warm = options.warm_start and options.kind != "program"
    if is_warm and not (is_warm := warm_start.preload(options)):
        log.warning("importing torch has initialised the GPU driver, so workers start cold")
    if options.is_hang_timeout_given and options.hang_timeout and not options.is_observed:
        log.warning(
            "with --no-python or --no-observe, --hang-timeout needs a Checkpointer or a Monitor"
        )
    has_own_gpus = sees_only_its_own_gpus(count, topology.tasks_per_node)
    workers = WorkerGroup(options, count, is_warm=is_warm, has_own_gpus=has_own_gpus)

    _prepare_to_serve()
    config = config_or_defaults()
    try:
        # After the fork, so that cold workers have not imported torch
        importlib.import_module("ckpt.training.torch_internals")
        from ckpt.launcher.agent import LauncherAgent
        from ckpt.launcher.coordination.rendezvous import rendezvous

        is_in_container = host_record_path() or not has_slurm_commands(Slurm(config.slurm))
        guess = guess_store(topology) if is_in_container else None
        seems_alone = topology.nodes == 1 and not options.standalone
        task = slurm_task.find_hidden_task() if seems_alone else None
        with slurm_task.as_only_task(task) if task else nullcontext():
            info = rendezvous(options.rendezvous, topology, config.node.address, guess)
            exit_code = LauncherAgent(options, topology, info, workers, config, resubmitter).run()
    except (LauncherExit, ForkServerDied) as end:
        lost = interrupted(Cause.UNKNOWN, "the fork server (the workers' parent) was killed")
        result = end.result if isinstance(end, LauncherExit) else lost
        log_result(result.kind.value, result)
        exit_code = result.exit_code
    except (ResurgeError, OSError) as error:
        log.error("error: %s", error)
        is_transient = class_of(classify(error).cause) is FailureClass.TRANSIENT
        exit_code = EXIT_INTERRUPTED if is_transient and topology.srun_step else 1
    finally:
        workers.close()
    os._exit(exit_code)  # a thread may be stuck in a call to a store that is gone


def _warn_about_task(topology: Topology, workers: int) -> None:
    """Warn, from the first task alone, about how the job script has started the launchers."""
    if topology.requested_rank or topology.store:
        return
    if current_attempt() and "SLURM_STEP_NUM_TASKS" not in os.environ:
        log.warning("started without srun, so Slurm's --signal will not reach this process")
    lost_signal = slurm_task.lost_signal_warning(
        slurm_task.wrappers(WARNING_SIGNAL), WARNING_SIGNAL
    )
    for warning in filter(
        None, [lost_signal, *resource_warnings(workers, topology.tasks_per_node)]
    ):
        log.warning("%s", warning)


def _open_closed_streams() -> None:
    """Reopen closed standard streams, or our next files would get the workers' output."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), number)
            os.set_inheritable(number, True)
            setattr(sys, name, os.fdopen(number, "w" if number else "r", closefd=False))
    _log_to_stderr()


def _require_descriptors(needed: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < needed:
        raise ResurgeError(
            f"the launcher needs {needed} open files, but the hard limit is {hard}; "
            "raise it with `ulimit -n`, or start fewer workers"
        )
    if soft < needed:  # otherwise the workers keep the limit that they were meant to have
        raise_open_file_limit()


def _prepare_to_serve() -> None:
    """Prepare to serve TCPStores. The fork server exists already, so workers inherit none of it."""
    raise_open_file_limit()  # a connection for each rank
    # torch's C++ prints a page of frames for each broken connection, so discard descriptor 2.
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    _log_to_stderr()


def _log_to_stderr() -> None:
    for handler in log.handlers:
        if isinstance(handler, logging.StreamHandler):
            handler.setStream(sys.stderr)
