"""The launcher's entry: the quick checks, before the seconds that importing torch takes."""

import importlib.util
from collections.abc import Sequence

from ckpt.launcher import signals
from ckpt.launcher.clerk import BringBack
from ckpt.launcher.rendezvous import Place
from ckpt.runs.current import config_or_defaults
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.log import log
from slurm_hooks.slurm.model import current_attempt


def launch(
    command: Sequence[str], nproc_per_node: int, shutdown_timeout: float, bring_back: BringBack
) -> int:
    """Run `command`, a script and its arguments, and return 0, 75 or a code of failure."""
    signals.listen()
    if not importlib.util.find_spec("torch"):
        raise ResurgeError("`resurge run` needs PyTorch; install Resurge with its [torch] extra")
    place = Place.from_environment()
    if current_attempt() and not place.step:
        log.warning("started without srun: one node only, and --signal will not reach this process")

    from ckpt.launcher.attempt import Launch, run_attempt

    config = config_or_defaults()
    try:
        return run_attempt(
            Launch(command, nproc_per_node, shutdown_timeout, place, config, bring_back)
        )
    finally:
        signals.ignore()
