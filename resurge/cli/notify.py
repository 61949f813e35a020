"""`resurge notify`."""

import socket
import sys

import click

from requeue.controller.digest import Message
from requeue.controller.notifier import read_routes
from resurge.cli.main import config_option, json_option
from resurge.cli.output import print_json, print_table
from slurm_hooks.core.config import load_config

_WORDS = {None: "not tried; add --test", True: "sent", False: "FAILED; check its URL"}


@click.command()
@click.option("--test", is_flag=True, help="Send each a message, which pages whoever is on call.")
@json_option
@config_option
def notify(test: bool, as_json: bool) -> None:
    """List the services that the controller notifies. It exits with 1 if a test fails."""
    message = Message("Resurge: a test", f"Notifications from {socket.gethostname()} arrive here.")
    routes = read_routes(load_config().notify)
    results = {route.name: route.send(message) if test else None for route in routes}
    if as_json:
        print_json({"routes": [{"name": name, "sent": sent} for name, sent in results.items()]})
    else:
        print_table(["SERVICE", "TEST"], ((name, _WORDS[sent]) for name, sent in results.items()))
    sys.exit(int(False in results.values()))
