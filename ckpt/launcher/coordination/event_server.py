"""Takes the workers' events, and adds them to the leader's own.

So they are written in order, and outlive a worker. A worker that wrote to a hung file system could
also be impossible to kill, as it would be waiting for a kernel lock that its launcher holds.
"""

import socket
from contextlib import suppress

import msgspec

from ckpt import transfer
from ckpt.launcher.coordination.rendezvous import RendezvousInfo
from ckpt.runs.job_context import EVENTS_PREFIX, job_variable
from ckpt.runs.recorder import Recorder


class EventServer:
    """Answers `transfer.Record`, with a thread for each connection."""

    def __init__(self, rendezvous: RendezvousInfo, recorder: Recorder) -> None:
        self._key, self._recorder = rendezvous.key, recorder
        self._secret = self._key.for_workers(0)  # which no worker has
        self._endpoint, listener = rendezvous.address.listen()
        transfer.accept_in_background(listener, self._serve, "resurge-events")

    def admit(self, command_number: int) -> dict[str, bytes]:
        """Serve only the workers that this command starts, and return their variables."""
        self._secret = self._key.for_workers(command_number)
        return {job_variable(EVENTS_PREFIX): msgspec.json.encode(self._endpoint)}

    def _serve(self, stream: socket.socket) -> None:
        with stream, suppress(OSError):
            connection = transfer.Connection(stream, self._secret, is_client=False)
            if isinstance(request := connection.next_request(), transfer.Record):
                self._recorder.add(request.event)
                self._recorder.flush(is_brief=True)  # the worker may read the record next
                connection.send(transfer.Reply())
