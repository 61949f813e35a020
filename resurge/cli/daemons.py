"""Defines `resurge agent` and `controller`."""

import click

from resurge.cli.main import config_option
from slurm_hooks.core.config import load_config
from slurm_hooks.core.log import log, log_as_daemon
from slurm_hooks.node.agent import NodeAgent


@click.command()
@config_option
def agent() -> None:
    """Monitor this node: drain it on a fault, resume it once fixed.

    Run it as root on each node. It stays in the foreground, and logs to standard error or the
    journal.
    """
    log_as_daemon()
    NodeAgent(load_config()).run()


@click.command()
@config_option
def controller() -> None:
    """Monitor the cluster, and resubmit interrupted jobs.

    Run it on a host that can submit jobs: as root for everyone's jobs, or as yourself for your own.
    It stays in the foreground, and logs to standard error or the journal.
    """
    # Imported here, so that an agent need not load them.
    from requeue.controller.loop import Controller
    from requeue.fleet.metrics import FleetMetrics
    from requeue.reports.metrics import ReportMetrics

    log_as_daemon()
    config = load_config()
    controller = Controller(config)
    controller.run_once()  # a wrong SLURM_CONF is an error now, while an outage later is not
    if not config.controller.enabled:
        log.warning("controller.enabled is not set, so jobs also resubmit themselves")
    controller.run(ReportMetrics(config, controller.sees_running), FleetMetrics(config))
