"""Where a daemon logs, and with which priorities."""

import os
import syslog

import pytest

from slurm_hooks.core.log import log, log_as_daemon


@pytest.mark.parametrize("is_journal", [True, False])
def test_a_daemon_logs_with_priorities_if_its_output_goes_to_the_journal(monkeypatch, is_journal):
    sent, stderr = [], os.fstat(2)
    monkeypatch.setattr(syslog, "openlog", lambda tag, facility: sent.append(tag))
    monkeypatch.setattr(syslog, "syslog", lambda *message: sent.append(message))
    monkeypatch.setattr(log, "handlers", list(log.handlers))
    monkeypatch.setenv("JOURNAL_STREAM", f"{stderr.st_dev}:{stderr.st_ino + (not is_journal)}")
    log_as_daemon()
    log.info("a")
    log.warning("b\0")
    log.error("c")
    expected = [
        "resurge",
        (syslog.LOG_INFO, "a"),
        (syslog.LOG_WARNING, "b "),
        (syslog.LOG_ERR, "c"),
    ]
    assert sent == (expected if is_journal else [])
