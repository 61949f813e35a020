"""Runs example.py, and has each of its steps read from a server and from a file.

The worker that finds a file called `leak` above the data's directory then fills all memory.
"""

import os
import runpy
import urllib.request
from contextlib import suppress
from pathlib import Path

from resurge import Checkpointer

data, step = Path(os.environ["DATA_FILE"]), Checkpointer.step
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def step_with_input(*arguments, **options):
    step(*arguments, **options)
    direct.open(os.environ["DATA_URL"]).close()
    data.read_bytes()
    with suppress(FileNotFoundError):
        (data.parents[1] / "leak").unlink()
        bytearray(2 << 30)


Checkpointer.step = step_with_input
runpy.run_path("example.py", run_name="__main__")
