"""What a hook runs when it is called with --trial: `python -m` this module CONFIG.

It goes the hook's way, in the hook's environment, but changes nothing. It prints findings about the
installation alone: a faulty GPU is none of them.
"""

import os
import sys
from collections.abc import Iterator

import msgspec

import slurm_hooks.node.hooks  # noqa: F401  (and so all that a hook needs)
from resurge.site.doctor.verdicts import finding
from slurm_hooks.core.config import Config, load_config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.findings import Finding, Verdict
from slurm_hooks.health.probes import collect
from slurm_hooks.node.evaluate import evaluate
from slurm_hooks.node.probe_sets import routine_probes
from slurm_hooks.node.state import read_state
from slurm_hooks.slurm.client import Slurm

_REMEDIES = {
    "GPUs": "Install the driver's libnvidia-ml.so.1, and run `ldconfig`.",
    "kernel": "Run this as root, or set node.kernel_log.",
    "script": "Install it, and give its absolute path under `scripts`.",
}


def blind_spots(config: Config, gpus_in_slurm: int) -> Iterator[Finding]:
    state = read_state(config.node)
    state.gpus_in_slurm = gpus_in_slurm
    readings = collect(
        routine_probes(config, is_quick=False), config.node.path(config.node.run_dir)
    )
    for found in evaluate(config, state, readings):
        if found.verdict is Verdict.COULD_NOT_CHECK:
            remedy = _REMEDIES.get(found.subject, "See `resurge check`.")
            advice = f'{remedy} Or set, under `node` in the config:\nignore: ["{found.key}"]'
            reading = f"blind: {found.reading}"
            yield finding("hooks", found.key, reading, False, advice, Verdict.WARNING)


def main(config_path: str) -> list[Finding]:
    config = load_config(config_path)
    slurm = Slurm(config.slurm)
    if "SLURMD_NODENAME" not in os.environ:
        slurm.settings()
        return []
    return list(blind_spots(config, slurm.node(config.node.slurm_name).gpus))


if __name__ == "__main__":
    try:
        print(msgspec.json.encode(main(sys.argv[1])).decode())
    except ResurgeError as error:
        sys.exit(str(error))
