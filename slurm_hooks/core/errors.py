"""The exceptions that people are meant to read."""

import errno

from slurm_hooks.core.causes import Cause


class ResurgeError(Exception):
    """A problem whose message names the cause and the remedy, shown without a traceback.

    `cause` tells the retry policy what kind of failure it is. Without one, the exception that was
    being handled tells, and without that the run stops.
    """

    def __init__(self, *args: object, cause: Cause | None = None) -> None:
        super().__init__(*args)
        self.cause = cause


def is_disk_full(error: OSError) -> bool:
    """Return whether the error means no space left, or a quota exceeded."""
    return error.errno in (errno.ENOSPC, errno.EDQUOT)
