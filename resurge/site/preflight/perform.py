"""A whole preflight."""

import os

from ckpt.launcher.options import Options
from ckpt.launcher.place import find_topology
from requeue.controller.notifier import read_routes
from resurge.site.files import shipped
from resurge.site.preflight.allocation import nodes_of_job, this_machine
from resurge.site.preflight.course import Course
from resurge.site.preflight.report import Report, make_report
from resurge.site.preflight.results import Wishes
from resurge.site.preflight.settings import judge_alert_routing
from slurm_hooks.core.config import Config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.findings import Finding, Verdict
from slurm_hooks.slurm.client import SlurmError
from slurm_hooks.slurm.model import current_attempt


def is_led_by_another() -> bool:
    """Under srun the first task does it all, with steps of its own."""
    return bool(find_topology(Options(command=())).position)


def perform(wishes: Wishes, config: Config) -> Report:
    posts = this_machine(config)
    beside = [
        judge_alert_routing(config, _trouble_with_routes(config)),
        Finding(Verdict.HEALTHY, "advice", "runbooks", str(shipped("docs/runbooks"))),
    ]
    if not wishes.with_dcgm:
        advice = "Memory and PCIe were not tested. Leave out --no-dcgm to test them."
        beside.append(Finding(Verdict.WARNING, "run", "DCGM diagnosis", "skipped", advice=advice))
    try:
        posts = nodes_of_job(config) if current_attempt() else posts
    except SlurmError as error:
        advice = "Only this machine was checked. Run preflight where Slurm's commands work."
        beside.append(Finding(Verdict.COULD_NOT_CHECK, "job", "nodes", str(error), advice=advice))
    return make_report(Course(posts, wishes).run(), wishes, config, beside)


def _trouble_with_routes(config: Config) -> str:
    try:
        if os.access(config.notify.urls_file, os.R_OK):  # as with a controller of one's own
            read_routes(config.notify)
    except ResurgeError as error:
        return str(error)
    return ""
