"""The one exception that people are meant to read."""


class ResurgeError(Exception):
    """A problem whose message names the cause and the remedy, shown without a traceback."""
