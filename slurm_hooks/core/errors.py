"""The exceptions that people are meant to read."""


class ResurgeError(Exception):
    """A problem whose message names the cause and the remedy, shown without a traceback."""


class FinalError(ResurgeError):
    """One after which the job is not brought back, whatever its text seems to blame."""
