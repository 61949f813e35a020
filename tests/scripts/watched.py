"""Runs the script that its first argument names, and lets a test watch it and hold it back.

Every read of a checkpoint's files adds a line to `disk-reads`. A worker does not begin while there
is a file called `hold-<rank>`.
"""

import os
import runpy
import sys
import time
from pathlib import Path


def note_reads(event, arguments):
    is_data = event == "open" and str(arguments[0]).endswith((".distcp", ".pickle", ".metadata"))
    if is_data and arguments[2] & os.O_ACCMODE == os.O_RDONLY:
        with Path("disk-reads").open("a") as file:
            file.write(f"{arguments[0]}\n")


sys.addaudithook(note_reads)
while Path(f"hold-{os.environ['RANK']}").exists():
    time.sleep(0.01)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
