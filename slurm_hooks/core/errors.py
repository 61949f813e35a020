"""The exceptions that people are meant to read."""

import errno


class ResurgeError(Exception):
    """A problem whose message names the cause and the remedy, shown without a traceback."""


class FinalError(ResurgeError):
    """One after which the job is not brought back, whatever its text seems to blame."""


def is_lack_of_room(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)
