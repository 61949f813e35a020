"""Signs each command and status on its way into the coordination store, and verifies it after."""

import itertools
import struct
import time
from typing import Protocol

from ckpt.launcher.protocol import CoordinationStore, backoff
from ckpt.runs.job_key import JobKey

_STATUS_HEADER = struct.Struct("<QQ")  # the agent's id, and how many it has sent before


class StoreBackend(CoordinationStore, Protocol):
    """A store that others can write to as well."""

    def replace_command(self, number: int, old: bytes, new: bytes) -> None:
        """Store `new` if the log still has `old` under that number."""


class SignedStore:
    """The `CoordinationStore` that shows only what was signed with the job's key.

    A command is valid under its own number alone. A status counts only if it is its agent's
    newest, so a copy of an older one changes nothing.
    """

    def __init__(self, backend: StoreBackend, key: JobKey) -> None:
        self._backend, self._key = backend, key
        self._sent = itertools.count()
        self._newest: dict[int, tuple[int, bytes]] = {}  # by agent, with its sequence number

    def put_status(self, agent_id: int, status: bytes, *, is_urgent: bool) -> None:
        header = _STATUS_HEADER.pack(agent_id, next(self._sent))
        signed = self._key.sign("status", header + status)
        self._backend.put_status(agent_id, signed, is_urgent=is_urgent)

    def revision(self) -> object:
        return self._backend.revision()

    def get_status(self, agent_id: int) -> bytes | None:
        if signed := self._backend.get_status(agent_id):
            self._accept(signed)
        return self._newest[agent_id][1] if agent_id in self._newest else None

    def statuses(self) -> list[bytes]:
        for signed in self._backend.statuses():
            self._accept(signed)
        return [status for _, status in self._newest.values()]

    def put_command(self, number: int, command: bytes) -> bool:
        signed = self._key.sign(f"command/{number}", command)
        while not self._backend.put_command(number, signed):
            stored = self._backend.get_command(number) or b""
            if self._key.verify(f"command/{number}", stored):
                return stored == signed
            self._backend.replace_command(number, stored, signed)
        return True

    def get_command(self, number: int) -> bytes | None:
        signed = self._backend.get_command(number)
        return self._key.verify(f"command/{number}", signed) if signed else None

    def wait_for_command(self, number: int) -> bytes:
        delays = backoff(0.005, 0.25)
        while True:
            signed = self._backend.wait_for_command(number)
            if command := self._key.verify(f"command/{number}", signed):
                return command
            time.sleep(next(delays))  # until the leader has replaced it

    def clear(self) -> None:
        self._backend.clear()

    def _accept(self, signed: bytes) -> None:
        if message := self._key.verify("status", signed):
            agent_id, sequence = _STATUS_HEADER.unpack_from(message)
            if agent_id not in self._newest or sequence > self._newest[agent_id][0]:
                self._newest[agent_id] = sequence, message[_STATUS_HEADER.size :]
