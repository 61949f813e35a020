"""The job's key, which authenticates what launchers and ranks send each other through a store.

A store has no authentication of its own, and every user of a cluster can reach its port.
"""

import hmac
import os
import secrets

from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.log import log

KEY_VARIABLE = "RESURGE_JOB_KEY"
HOW_TO_SET = f"give every node the same new key, as from `export {KEY_VARIABLE}=$(mcookie)`"

_MIN_LENGTH = 16
_MAC_BYTES = 32


def new_secret() -> str:
    """Return a random value for `KEY_VARIABLE`."""
    return secrets.token_hex(_MAC_BYTES)


def given_secret() -> str:
    """Return the value of `KEY_VARIABLE`, which is empty if it is not set."""
    secret = os.environ.get(KEY_VARIABLE, "")
    if 0 < len(secret) < _MIN_LENGTH:
        raise ResurgeError(f"{KEY_VARIABLE} needs at least {_MIN_LENGTH} characters; {HOW_TO_SET}")
    return secret


class JobKey:
    """Signs and verifies messages with HMAC-SHA256. Anyone can forge those of an empty secret.

    A signature covers the scope and the message's name, so it is valid nowhere else.
    """

    def __init__(self, secret: str, scope: str) -> None:
        self.secret = secret
        self._key = hmac.digest(os.fsencode(secret), os.fsencode(scope), "sha256")
        self._has_logged = False

    def derive(self, purpose: str) -> str:
        """Return a secret that reveals nothing of this key."""
        return self._mac("derive", purpose.encode()).hex()

    def for_workers(self, command_number: int) -> str:
        """Return the secret of the workers that the leader starts with that command."""
        return self.derive(f"workers/{command_number}")

    def sign(self, name: str, message: bytes) -> bytes:
        """Return the message with its signature."""
        return self._mac(name, message) + message

    def verify(self, name: str, signed: bytes) -> bytes | None:
        """Return the message if it was signed under that name. Else return None, and log once."""
        mac, message = signed[:_MAC_BYTES], signed[_MAC_BYTES:]
        if hmac.compare_digest(mac, self._mac(name, message)):
            return message
        if not self._has_logged:
            self._has_logged = True
            log.warning(
                "ignoring a message without the job's key (%s), and any more; another program "
                "is writing to the job's store, or the nodes differ in %s",
                name,
                KEY_VARIABLE,
            )
        return None

    def _mac(self, name: str, message: bytes) -> bytes:
        return hmac.digest(self._key, name.encode() + b"\0" + message, "sha256")
