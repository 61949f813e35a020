"""Resurge's own messages: on standard error, so that a script's output stays its own."""

import logging

log = logging.getLogger("resurge")
log.setLevel(logging.INFO)
log.propagate = False
_handler = logging.StreamHandler()
_handler.setFormatter(logging.Formatter("resurge: %(message)s"))
log.addHandler(_handler)
