"""What `resurge install` tells the admin: what it has found, and what is left to do."""

import shlex
from collections.abc import Iterator

import msgspec

from resurge.site.daemons import agent_pids, controller_pids, start_command
from resurge.site.files import HOOKS
from resurge.site.slurm_conf import FRAGMENT, chained, include_command
from resurge.site.target import THIS_HOST, Target, in_words, locate, resurge_command
from slurm_hooks.core.config import DEFAULT_PATH, Config


class Step(msgspec.Struct):
    what: str
    commands: list[str] = []


def notes(target: Target, config: Config) -> Iterator[str]:
    site, conf = target.site, target.slurm_conf
    yield f"For Slurm {in_words(target.version)}, with {conf} and {target.python}."
    if not site.values:
        yield "No slurm.conf was found: if you have a prolog, epilog or NHC, set SLURM_CONF first."
    if target.is_served:
        yield f"Slurm is configless, so {FRAGMENT} comes from the install on slurmctld's host."
    for key in HOOKS:
        if own := chained(key, site, target.version, conf):
            yield f"Your {key} goes on running, from Resurge's hook: {own}"
    if locate(target.root, target.config).exists():
        yield f"{target.config} stays as it is. Its mode is {config.mode}."
    else:
        yield "The mode will be observe, in which no node is drained."


def next_steps(target: Target, config: Config) -> Iterator[Step]:
    yield from (_on_this_host if target.root == THIS_HOST else _in_an_image)(target, config)
    if target.config != DEFAULT_PATH:
        line = f"export RESURGE_CONFIG={shlex.quote(str(target.config))}"
        yield Step("Jobs must find the config, so put this in every user's profile:", [line])
    if not (target.site.includer or target.is_served):
        where = "slurmctld's slurm.conf" if target.site.is_configless else "each copy of slurm.conf"
        yield Step(
            f"Once EVERY node has the hooks, or Slurm will drain it, add one line to {where}:",
            [include_command(target.slurm_conf), "scontrol reconfigure"],
        )
    else:
        yield Step(f"If {FRAGMENT} has changed, let Slurm read it:", ["scontrol reconfigure"])
    yield Step("Check it all:", [resurge_command("doctor")])


def _on_this_host(target: Target, config: Config) -> Iterator[Step]:
    yield Step("Run this install on every other node, and on the hosts that submit jobs.")
    if agent_pids(config, target.nodes) or controller_pids(config):
        yield Step("After an upgrade, restart the daemons.")
        return
    several = target.nodes if len(target.nodes) > 1 else []
    yield Step("Start the agent on each node:", [start_command("agent", several)])
    yield Step(
        "Start the controller on one submit host, and then set controller.enabled to true in the "
        "config of all hosts:",
        [start_command("controller"), enable_controller_command(str(target.config))],
    )


def _in_an_image(target: Target, _: Config) -> Iterator[Step]:
    if not (target.root / target.python.relative_to("/")).parent.exists():
        yield Step(f"The nodes need Resurge's Python at {target.python}; copy or mount it there.")
    enable = shlex.join(["systemctl", f"--root={target.root}", "enable", "resurge-agent"])
    yield Step("Have the agent start at boot, and then deploy the image:", [enable])


def enable_controller_command(config: str) -> str:
    edit = "/^controller:/,/^[a-z]/s/^  enabled:.*/  enabled: true/"
    return shlex.join(["sed", "-i", edit, config])
