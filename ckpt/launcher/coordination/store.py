"""Serving torch's TCPStore, for launchers and workers, and using one as the coordination store."""

import re
import socket
from contextlib import suppress
from typing import Any, NamedTuple

import torch.distributed as dist

from ckpt.launcher.options import Endpoint
from ckpt.training.torch_internals import NO_STORE_TIMEOUT, RELEASE
from slurm_hooks.core.errors import ResurgeError


class Address(NamedTuple):
    """The address at which other nodes reach this one."""

    host: str
    is_exclusive: bool  # listen on this address alone, not on all interfaces

    def listen(self, port: int = 0) -> tuple[Endpoint, socket.socket]:
        """Open a listening socket, by default on a free port."""
        is_dual = socket.has_dualstack_ipv6() and not self.is_exclusive
        family = socket.AF_INET6 if is_dual or ":" in self.host else socket.AF_INET
        interface = self.host if self.is_exclusive else ""
        try:
            server = socket.create_server(
                (interface, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=is_dual
            )
        except OSError as error:
            raise ResurgeError(
                f"cannot listen on {Endpoint(self.host, port)}: {error.strerror}; "
                "choose another --master-port, or check --local-addr and node.address"
            ) from None
        return Endpoint(self.host, server.getsockname()[1]), server


def serve(endpoint: Endpoint, listener: int) -> dist.Store:
    """Serve a TCPStore on a listening socket, for as long as the result is kept."""
    return dist.TCPStore(
        *endpoint,
        is_master=True,
        master_listen_fd=listener,
        wait_for_workers=False,
        use_libuv=RELEASE >= (2, 8),  # before that, only the older server takes a socket
    )


class TCPStoreBackend:
    """The `StoreBackend` in a TCPStore that one of the launchers serves."""

    def __init__(self, endpoint: Endpoint, job: str) -> None:
        # Missing heartbeats reveal a dead store.
        store = dist.TCPStore(*endpoint, timeout=NO_STORE_TIMEOUT, wait_for_workers=False)
        self._store: Any = dist.PrefixStore(f"resurge/launchers/{job}", store)
        self._is_registered = False
        self._agents: set[bytes] = set()  # the names of the statuses that exist

    def put_status(self, agent_id: int, status: bytes, *, is_urgent: bool) -> None:
        self._store.set(f"agent/{agent_id}", status)
        if not self._is_registered:
            self._store.append("agents", f"agent/{agent_id} ")
            self._is_registered = True
        self._store.add("revision", int(is_urgent))  # unlike set(), it waits for the server

    def revision(self) -> object:
        return self._store.add("revision", 0)

    def get_status(self, agent_id: int) -> bytes | None:
        return self._get(f"agent/{agent_id}")

    def statuses(self) -> list[bytes]:
        listed = set(re.findall(rb"agent/\d+", self._get("agents") or b""))
        # Anyone can add a name, and multi_get would wait for it.
        self._agents |= {name for name in listed - self._agents if self._store.check([name])}
        return list(self._store.multi_get(list(self._agents)))

    def put_command(self, number: int, command: bytes) -> bool:
        stored = self._store.compare_set(f"command/{number}", "", command)
        self._store.set(f"command/{number}", stored)  # or torch's older server would wake nobody
        return bool(stored == command)

    def replace_command(self, number: int, old: bytes, new: bytes) -> None:
        self._store.compare_set(f"command/{number}", old, new)

    def get_command(self, number: int) -> bytes | None:
        return self._get(f"command/{number}")

    def wait_for_command(self, number: int) -> bytes:
        while True:
            with suppress(dist.DistStoreError):  # the timeout; a broken connection raises another
                return bytes(self._store.get(f"command/{number}"))

    def clear(self) -> None:
        pass

    def _get(self, key: str) -> bytes | None:
        return self._store.get(key) if self._store.check([key]) else None
