"""Resurge's own messages: on standard error, so that a script's output stays its own."""

import logging
import os
import syslog

log = logging.getLogger("resurge")
log.setLevel(logging.INFO)
log.propagate = False
_handler = logging.StreamHandler()
_handler.setFormatter(logging.Formatter("resurge: %(message)s"))
log.addHandler(_handler)

_PRIORITIES = {
    logging.DEBUG: syslog.LOG_DEBUG,
    logging.INFO: syslog.LOG_INFO,
    logging.WARNING: syslog.LOG_WARNING,
    logging.ERROR: syslog.LOG_ERR,
    logging.CRITICAL: syslog.LOG_CRIT,
}


class _SyslogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # syslog() refuses a NUL, and the surrogates of a name that is not UTF-8.
        text = self.format(record).replace("\0", " ").encode(errors="backslashreplace").decode()
        syslog.syslog(_PRIORITIES[record.levelno], text)


def log_to_syslog() -> None:
    """Send each message to syslog too, with its priority and the tag `resurge`."""
    syslog.openlog("resurge", facility=syslog.LOG_DAEMON)
    log.addHandler(_SyslogHandler())


def log_as_daemon() -> None:
    """Use syslog instead of a standard error that goes to journald, which keeps no priorities."""
    stderr = os.fstat(2)
    if os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}":
        log.removeHandler(_handler)
        log_to_syslog()
