"""The node's daemon: it acts on a fault as it happens, not at the next hook."""

import time
from typing import NoReturn

from slurm_hooks.core.config import Config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.findings import Verdict
from slurm_hooks.core.log import log
from slurm_hooks.health.kernel_log import KernelLog
from slurm_hooks.health.xids import judge_kernel_line
from slurm_hooks.node.check import check_node
from slurm_hooks.node.requests import Requests

_POLL_SECONDS = 0.1
_RETRY_SECONDS = 5
_SECONDS_BETWEEN_REQUESTS = 5  # anyone on the node can make one


def run_agent(config: Config) -> NoReturn:
    node = config.node
    path = node.path(node.kernel_log)
    try:
        kernel_log = KernelLog(path)
    except OSError as error:
        raise ResurgeError(
            f"cannot read {path}: {error.strerror}; run as root, or set node.kernel_log"
        ) from None
    log.info("the agent of %s follows %s; mode is %s", node.slurm_name, path, config.mode)
    requests, next_probe, next_request = Requests(node), 0.0, 0.0
    while True:
        try:
            if time.monotonic() >= next_request and requests.take():
                log.info("a job has asked for a check of %s", node.slurm_name)
                next_probe, next_request = 0.0, time.monotonic() + _SECONDS_BETWEEN_REQUESTS
            if time.monotonic() >= next_probe:
                check_node(config)
                next_probe = time.monotonic() + node.check_interval
            # The line only wakes us. The check reads it again, by the cursor that hooks share.
            if _has_fatal_line(kernel_log):
                check_node(config, probe_gpus=False)
            time.sleep(_POLL_SECONDS)
        except (ResurgeError, OSError) as error:
            log.error("the check of %s failed and will be repeated: %s", node.slurm_name, error)
            next_probe = 0.0
            time.sleep(_RETRY_SECONDS)


def _has_fatal_line(kernel_log: KernelLog) -> bool:
    findings = (judge_kernel_line(line, ()) for line in kernel_log.new_lines())
    return Verdict.FAULTY in {finding.verdict for finding in findings if finding}
