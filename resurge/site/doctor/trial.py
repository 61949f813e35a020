"""Dry-runs a hook. Installed hooks run `python -m resurge.site.doctor.trial CONFIG` on --trial.

It does what the hook does, in the hook's environment, but changes nothing. It prints findings about
the installation only, and none about faulty hardware.
"""

import os
import sys
from collections.abc import Iterator

import msgspec

import slurm_hooks.node.hooks  # noqa: F401  (tests all of a hook's imports)
from resurge.site.doctor.verdicts import finding
from slurm_hooks.core.config import Config, load_config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.findings import Finding, Verdict
from slurm_hooks.health.probes import collect
from slurm_hooks.node.evaluate import evaluate
from slurm_hooks.node.probe_sets import routine_probes
from slurm_hooks.node.state import read_state
from slurm_hooks.slurm.client import Slurm

_ADVICE = {
    "GPUs": "Install the driver's libnvidia-ml.so.1, and run `ldconfig`.",
    "kernel": "Run this as root, or set node.kernel_log.",
    "script": "Install it, and give its absolute path under `scripts`.",
}


def _failed_probes(config: Config, gpus_in_slurm: int) -> Iterator[Finding]:
    state = read_state(config.node)
    state.gpus_in_slurm = gpus_in_slurm
    lock_dir = config.node.path(config.node.run_dir)
    readings = collect(routine_probes(config, is_quick=False), lock_dir)
    for found in evaluate(config, state, readings):
        if found.verdict is Verdict.COULD_NOT_CHECK:
            fix = _ADVICE.get(found.subject, "See `resurge check`.")
            advice = f'{fix} Or set, under `node` in the config:\nignore: ["{found.key}"]'
            reading = f"cannot be checked: {found.reading}"
            yield finding("hooks", found.key, reading, False, advice, Verdict.WARNING)


def main(config_path: str) -> list[Finding]:
    """Check that Slurm answers, and for the health check that every probe works too."""
    config = load_config(config_path)
    slurm = Slurm(config.slurm)
    if "SLURMD_NODENAME" not in os.environ:
        slurm.settings()
        return []
    return list(_failed_probes(config, slurm.node(config.node.slurm_name).gpus))


if __name__ == "__main__":
    try:
        print(msgspec.json.encode(main(sys.argv[1])).decode())
    except ResurgeError as error:
        sys.exit(str(error))
