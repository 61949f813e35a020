"""The admin's two daemons. Both stay in the foreground and log to standard error."""

import click

from resurge.cli.main import config_option
from slurm_hooks.core.config import load_config
from slurm_hooks.core.log import log
from slurm_hooks.node.agent import Agent


@click.command()
@config_option
def agent() -> None:
    """Watch this node, drain it as soon as it fails, and return it once it is well."""
    Agent(load_config()).run()


@click.command()
@config_option
def controller() -> None:
    """Watch the cluster, and bring interrupted jobs back."""
    # Here, so that an agent need not load them.
    from requeue.controller.loop import Controller
    from requeue.reports.metrics import ReportMetrics

    config = load_config()
    controller = Controller(config)
    controller.look()  # a wrong SLURM_CONF is an error now, while an outage later is not
    if not config.controller.enabled:
        log.warning("controller.enabled is not set, so jobs also bring themselves back")
    controller.run(ReportMetrics(config, controller.sees_running))
