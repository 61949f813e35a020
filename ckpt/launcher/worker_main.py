"""What a worker runs: the user's script, as `python script.py` would, with two additions.

USR1 and TERM set a flag from the first instant, and an exception is left in the slot, with its
time, so that the launcher can tell the first failure from those that it caused.
"""

import runpy
import signal
import sys
import time
import traceback
from pathlib import Path

from ckpt.training import slot
from slurm_hooks.core.errors import FinalError, ResurgeError


def main() -> None:
    slot.listen_for_signals()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, slot.LEAVE_SIGNALS)
    del sys.argv[0]
    script = sys.argv[0]
    sys.path[0] = str(Path(script).resolve().parent)
    try:
        # Here, not in the launcher, so that all nodes learn of a script that only one lacks.
        if not Path(script).is_file():
            raise ResurgeError(f"there is no script {script!r} in {Path.cwd()}; check the path")
        runpy.run_path(script, run_name="__main__")
    except Exception as error:
        text = "".join(traceback.format_exception_only(error)).strip()
        if isinstance(error, ResurgeError):
            text = str(error)
        slot.own_slot().error = text.encode(errors="replace")[: slot.ERROR_BYTES]
        slot.own_slot().is_final = isinstance(error, FinalError)
        slot.own_slot().failed_at = time.time()
        # The launcher prints our own errors, once. The script's keep their traceback.
        if not isinstance(error, ResurgeError):
            frames = error.__traceback__
            while frames and frames.tb_frame.f_code.co_filename != script:
                frames = frames.tb_next
            sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)


if __name__ == "__main__":
    main()
