"""`resurge report`, reading a ledger."""

import json
import os
import time

from support import assert_one_line_error, run

from requeue.ledger.ledger import Ledger
from slurm_hooks.core.events import Attempt, Event, Kind, LedgerEntry

ONE_RESUBMISSION = [
    *[(7, kind) for kind in (Kind.STARTED, Kind.TRAINING, Kind.INTERRUPTED, Kind.RESUBMITTED)],
    *[(8, kind) for kind in (Kind.STARTED, Kind.TRAINING, Kind.FINISHED)],
]


def test_the_command_reads_the_ledger(tmp_path):
    config, start = tmp_path / "resurge.yaml", time.time() - 1000
    config.write_text(f"controller: {{ledger: {tmp_path}/ledger.db}}\nslurm: {{timeout: 1s}}")

    def report(*words, **options):
        return run("resurge", "report", f"--config={config}", *words, cwd=tmp_path, **options)

    assert "No failures." in report().stdout
    recent = [
        Event(time=start + n, run="7-1", attempt=Attempt(job), kind=kind, reason="")
        for n, (job, kind) in enumerate(ONE_RESUBMISSION)
    ]
    Ledger(tmp_path / "ledger.db", write=True).add(LedgerEntry(e, os.geteuid()) for e in recent)
    counts = {(): 1, ("8",): 1, ("--user=12345",): 0, ("--since=5m",): 0}
    for words, count in counts.items():
        assert json.loads(report("--json", *words).stdout)["run_count"] == count
    assert_one_line_error(report("--user=no one", check=False), "no user", "uid")
    assert_one_line_error(report("--price=nan", check=False), "--price")
    assert_one_line_error(report("--html=/no/such.html", check=False), "cannot write")
