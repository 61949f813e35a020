"""The store through which launchers talk. Each thread has a connection of its own."""

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, Protocol

import torch.distributed as dist

from ckpt.launcher.options import Endpoint
from ckpt.training.torch_internals import RELEASE

# A dead store is noticed by its silence, elsewhere. This only has to fit into poll()'s argument.
_FOR_EVER = timedelta(days=20)


class CoordinationStore(Protocol):
    def report(self, launcher: int, status: bytes, *, is_news: bool) -> None:
        """Return once the store has it."""

    def news(self) -> object:
        """Changes whenever a launcher has reported news."""

    def status(self, launcher: int) -> bytes | None: ...

    def statuses(self) -> list[bytes]: ...

    def post(self, number: int, order: bytes) -> bool:
        """Return whether this is the order that stands."""

    def order(self, number: int) -> bytes | None: ...

    def await_order(self, number: int) -> bytes: ...

    def clear(self) -> None:
        """For a store that outlives the job."""


Connect = Callable[[], CoordinationStore]


def serve(endpoint: Endpoint, listener: int) -> dist.Store:
    """A store on a listening socket, for as long as the result is kept."""
    return dist.TCPStore(
        *endpoint,
        is_master=True,
        master_listen_fd=listener,
        wait_for_workers=False,
        use_libuv=RELEASE >= (2, 8),  # before that, only the older server takes a socket
    )


class TCPStoreBackend:
    """In torch's own store, which one of the launchers serves."""

    def __init__(self, endpoint: Endpoint, job: str) -> None:
        store = dist.TCPStore(*endpoint, timeout=_FOR_EVER, wait_for_workers=False)
        self._store: Any = dist.PrefixStore(f"resurge/launchers/{job}", store)
        self._is_enrolled = False

    def report(self, launcher: int, status: bytes, *, is_news: bool) -> None:
        self._store.set(f"status/{launcher}", status)
        if not self._is_enrolled:
            self._store.append("launchers", f"status/{launcher} ")
            self._is_enrolled = True
        self._store.add("news", int(is_news))

    def news(self) -> object:
        return self._store.add("news", 0)

    def status(self, launcher: int) -> bytes | None:
        return self._read(f"status/{launcher}")

    def statuses(self) -> list[bytes]:
        return list(self._store.multi_get((self._read("launchers") or b"").decode().split()))

    def post(self, number: int, order: bytes) -> bool:
        standing = self._store.compare_set(f"order/{number}", "", order)
        self._store.set(f"order/{number}", standing)  # or torch's older server would wake nobody
        return bool(standing == order)

    def order(self, number: int) -> bytes | None:
        return self._read(f"order/{number}")

    def await_order(self, number: int) -> bytes:
        while True:
            with suppress(dist.DistStoreError):  # the timeout; a broken connection is another
                return bytes(self._store.get(f"order/{number}"))

    def clear(self) -> None:
        pass

    def _read(self, key: str) -> bytes | None:
        return self._store.get(key) if self._store.check([key]) else None
