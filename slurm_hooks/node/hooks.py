"""What the prolog, the epilog and the health check run: `python -m` this module HOOK CONFIG."""

import logging
import sys
import syslog

from slurm_hooks.core.config import load_config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.log import log
from slurm_hooks.node.check import check_node
from slurm_hooks.node.refusal import send_elsewhere
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.model import current_attempt

# Not 1, which a crash of Python gives too. prolog/resurge-prolog refuses a job on this code alone.
EXIT_REFUSED = 10


class _Syslog(logging.Handler):
    """Slurm discards what a hook prints."""

    def emit(self, record: logging.LogRecord) -> None:
        level = syslog.LOG_ERR if record.levelno >= logging.ERROR else syslog.LOG_WARNING
        syslog.syslog(level, self.format(record))


def main(hook: str, config_path: str) -> int:
    syslog.openlog("resurge", facility=syslog.LOG_DAEMON)
    log.addHandler(_Syslog())
    exit_code = 0
    try:
        config = load_config(config_path)
        fault = check_node(config)
        if fault and hook == "prolog" and (attempt := current_attempt()):
            exit_code = EXIT_REFUSED
            slurm, node = Slurm(config.slurm), config.node.slurm_name
            job = slurm.job(attempt.job)
            if not (job and job.running):
                return 0  # it is ending anyway, and a failed prolog would revive a cancelled job
            log.warning("refused job %s on %s: %s", job.handle, node, fault)
            send_elsewhere(slurm, job, node)
    except (ResurgeError, OSError) as error:
        log.error("the %s could not do its work: %s", hook, error)
    return exit_code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
