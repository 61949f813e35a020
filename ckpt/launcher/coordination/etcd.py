"""The coordination store in etcd (v3 API), which survives the loss of any of the job's nodes."""

import time
from collections import deque
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import quote

from etcd3gw.client import Etcd3Client
from etcd3gw.exceptions import ConnectionFailedError, ConnectionTimeoutError, InternalServerError

from ckpt.launcher.options import RendezvousOptions
from ckpt.launcher.protocol import backoff
from ckpt.runs.job_key import JobKey

T = TypeVar("T")

_REQUEST_SECONDS = 3
_POLL_SECONDS = 0.25


class EtcdBackend:
    """The `StoreBackend` in etcd. Each call tries the endpoints in turn until one answers."""

    def __init__(self, options: RendezvousOptions, job: str, key: JobKey) -> None:
        # Launchers with different keys must not meet, as each would replace the other's commands.
        self._prefix = f"/resurge/{quote(job, safe='')}/{key.derive('etcd')[:16]}/"
        self._clients = deque(
            Etcd3Client(
                *endpoint,
                protocol=options.protocol,
                ca_cert=options.cacert,
                cert_cert=options.cert,
                cert_key=options.key,
                timeout=_REQUEST_SECONDS,
                api_path="/v3/",
            )
            for endpoint in options.endpoints
        )

    def put_status(self, agent_id: int, status: bytes, *, is_urgent: bool) -> None:
        self._call(lambda etcd: etcd.put(f"{self._prefix}agent/{agent_id}", status))

    def revision(self) -> object:
        return time.monotonic()  # asking would cost as much as reading the statuses

    def get_status(self, agent_id: int) -> bytes | None:
        return self._get(f"agent/{agent_id}")

    def statuses(self) -> list[bytes]:
        found = self._call(lambda etcd: etcd.get_prefix(f"{self._prefix}agent/"))
        return [value for value, _ in found]

    def put_command(self, number: int, command: bytes) -> bool:
        self._call(lambda etcd: etcd.create(f"{self._prefix}command/{number}", command))
        return self.get_command(number) == command  # a try that timed out may have got through

    def replace_command(self, number: int, old: bytes, new: bytes) -> None:
        self._call(lambda etcd: etcd.replace(f"{self._prefix}command/{number}", old, new))

    def get_command(self, number: int) -> bytes | None:
        return self._get(f"command/{number}")

    def wait_for_command(self, number: int) -> bytes:
        delays = backoff(0.005, _POLL_SECONDS)
        while not (command := self.get_command(number)):
            time.sleep(next(delays))
        return command

    def clear(self) -> None:
        self._call(lambda etcd: etcd.delete_prefix(self._prefix))

    def _get(self, key: str) -> bytes | None:
        return next(iter(self._call(lambda etcd: etcd.get(self._prefix + key))), None)

    def _call(self, request: Callable[[Etcd3Client], T]) -> T:
        while True:
            try:
                return request(self._clients[0])
            except (ConnectionFailedError, ConnectionTimeoutError, InternalServerError):
                self._clients.rotate()
                time.sleep(_POLL_SECONDS)
