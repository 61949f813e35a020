"""The launchers' store in etcd, through its v3 API, so that it depends on none of their nodes."""

import time
from collections import deque
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import quote

from etcd3gw.client import Etcd3Client
from etcd3gw.exceptions import ConnectionFailedError, ConnectionTimeoutError, InternalServerError

from ckpt.launcher.clock import backoff
from ckpt.launcher.options import Rendezvous

T = TypeVar("T")

_REQUEST_SECONDS = 3
_POLL_SECONDS = 0.25


class EtcdBackend:
    """A call goes round the endpoints until one answers."""

    def __init__(self, rendezvous: Rendezvous, job: str) -> None:
        self._prefix = f"/resurge/{quote(job, safe='')}/"
        self._clients = deque(
            Etcd3Client(
                *endpoint,
                protocol=rendezvous.protocol,
                ca_cert=rendezvous.cacert,
                cert_cert=rendezvous.cert,
                cert_key=rendezvous.key,
                timeout=_REQUEST_SECONDS,
                api_path="/v3/",
            )
            for endpoint in rendezvous.endpoints
        )

    def report(self, launcher: int, status: bytes, *, is_news: bool) -> None:
        self._call(lambda etcd: etcd.put(f"{self._prefix}status/{launcher}", status))

    def news(self) -> object:
        return time.monotonic()  # asking would cost as much as reading the statuses

    def status(self, launcher: int) -> bytes | None:
        return self._read(f"status/{launcher}")

    def statuses(self) -> list[bytes]:
        found = self._call(lambda etcd: etcd.get_prefix(f"{self._prefix}status/"))
        return [value for value, _ in found]

    def post(self, number: int, order: bytes) -> bool:
        self._call(lambda etcd: etcd.create(f"{self._prefix}order/{number}", order))
        return self.order(number) == order  # a try that timed out may have got through

    def order(self, number: int) -> bytes | None:
        return self._read(f"order/{number}")

    def await_order(self, number: int) -> bytes:
        delays = backoff(0.005, _POLL_SECONDS)
        while not (order := self.order(number)):
            time.sleep(next(delays))
        return order

    def clear(self) -> None:
        self._call(lambda etcd: etcd.delete_prefix(self._prefix))

    def _read(self, key: str) -> bytes | None:
        return next(iter(self._call(lambda etcd: etcd.get(self._prefix + key))), None)

    def _call(self, request: Callable[[Etcd3Client], T]) -> T:
        while True:
            try:
                return request(self._clients[0])
            except (ConnectionFailedError, ConnectionTimeoutError, InternalServerError):
                self._clients.rotate()
                time.sleep(_POLL_SECONDS)
