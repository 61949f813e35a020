"""Finding the launchers' store, or serving it."""

import ipaddress
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from ckpt.launcher import preemption
from ckpt.launcher.attribution import LauncherExit, signalled
from ckpt.launcher.clock import SuspendAwareClock, backoff
from ckpt.launcher.coordination.store import Connect, TCPStoreBackend, serve
from ckpt.launcher.options import Endpoint, Rendezvous
from ckpt.launcher.topology import Topology
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError, is_disk_full
from slurm_hooks.core.log import log

T = TypeVar("T")

_LOOPBACK = "127.0.0.1"
_SECONDS_UNTIL_SAYING_SO = 15


@dataclass(frozen=True)
class Address:
    """At which the others reach this launcher."""

    host: str
    is_exclusive: bool  # it listens on no other

    def listen(self, port: int = 0) -> tuple[Endpoint, socket.socket]:
        both = socket.has_dualstack_ipv6() and not self.is_exclusive
        family = socket.AF_INET6 if both or ":" in self.host else socket.AF_INET
        where = self.host if self.is_exclusive else ""
        try:
            server = socket.create_server(
                (where, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
            )
        except OSError as error:
            raise ResurgeError(
                f"cannot listen on {Endpoint(self.host, port)}: {error.strerror}; "
                "choose another --master-port, or check --local-addr and node.address"
            ) from None
        return Endpoint(self.host, server.getsockname()[1]), server


@dataclass(frozen=True)
class RendezvousInfo:
    connect: Connect
    address: Address
    store: Endpoint | None = None  # None for etcd
    server: object = None  # keeps the store alive, in the launcher that serves it
    address_file: Path | None = None


def rendezvous(
    wish: Rendezvous, place: Topology, configured_address: str, guess: Endpoint | None
) -> RendezvousInfo:
    """Under Slurm, with no endpoint given, the first launcher leaves its address in a file.

    `guess` is for those that may not see that file.
    """
    if wish.endpoints and not wish.endpoints[0].host:  # a port or a node's rank, but no address
        alone = [wish.endpoints[0]._replace(host=_LOOPBACK)]
        wish = replace(wish, endpoints=[] if place.step else alone)
    given, job = next(iter(wish.endpoints), None), place.step or wish.id
    if wish.backend == "etcd" and not job:
        raise ResurgeError("--rdzv-backend=etcd needs an --rdzv-id that no other job has")
    chosen = wish.local_addr or configured_address
    if place.nodes == 1 or (given and _is_loopback(given.host) and wish.backend != "etcd"):
        chosen = wish.local_addr or _LOOPBACK
    address = Address(chosen or socket.gethostname(), is_exclusive=bool(chosen))
    if wish.backend == "etcd":
        _wait_for(
            lambda: any(map(_is_listening, wish.endpoints)), f"etcd at {given}", wish.join_timeout
        )
        return RendezvousInfo(_etcd_connector(wish, job), address)
    if not place.store and (listening := _listen_if_host(wish, place, address, guess)):
        store, listener = listening
        address = Address(chosen or store.host, address.is_exclusive)
        server = serve(store, listener.detach())
        needs_file = place.step and not given
        file = _publish_address(place, store, guess, wish.join_timeout) if needs_file else None
        return RendezvousInfo(partial(TCPStoreBackend, store, job), address, store, server, file)
    what = "the first node's address, which it leaves in the folder that the job came from"
    what = f"the first node at {guess} (or give --rdzv-endpoint)" if guess else what
    store = (
        place.store
        or given
        or _wait_for(partial(_look_up_address, place, guess), what, wish.join_timeout)
    )
    _wait_for(partial(_is_listening, store), f"the first node at {store}", wish.join_timeout)
    return RendezvousInfo(partial(TCPStoreBackend, store, job), address, store)


def _listen_if_host(
    wish: Rendezvous, place: Topology, address: Address, guess: Endpoint | None
) -> tuple[Endpoint, socket.socket] | None:
    if not wish.endpoints:
        if place.position and place.step:
            return None
        if guess:
            with suppress(ResurgeError):  # the port is taken, which leaves the file
                return address.listen(guess.port)
        return address.listen()
    given = wish.endpoints[0]
    if place.nodes * place.tasks_per_node == 1:
        return address.listen(given.port if wish.backend == "static" else 0)
    own = Address(given.host, is_exclusive=address.is_exclusive)
    if wish.backend == "static" or wish.is_host is not None:
        is_host = not place.position if wish.is_host is None else wish.is_host
        return own.listen(given.port) if is_host else None
    with suppress(OSError, ResurgeError):  # it is another host's, or a neighbour was quicker
        Address(given.host, is_exclusive=True).listen()[1].close()
        return own.listen(given.port)
    return None


def _etcd_connector(wish: Rendezvous, job: str) -> Connect:
    try:
        from ckpt.launcher.coordination.etcd import EtcdBackend
    except ImportError:
        raise ResurgeError("etcd needs etcd3gw; install Resurge with its [etcd] extra") from None
    return partial(EtcdBackend, wish, job)


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _is_listening(endpoint: Endpoint) -> bool:
    with suppress(OSError), socket.create_connection(endpoint, timeout=1):
        return True
    return False


def _wait_for(
    look: Callable[[], T | None],
    what: str,
    seconds: float,
    remedy: str = "check that this node reaches it",
) -> T:
    clock, delays, has_said_so = SuspendAwareClock(), backoff(0.02, 0.5), False
    while not (found := look()):
        if request := preemption.received_signal():
            raise LauncherExit(signalled(request))
        if clock() > seconds:
            raise ResurgeError(f"waited {seconds:g} s for {what}; {remedy}", cause=Cause.RENDEZVOUS)
        if clock() > _SECONDS_UNTIL_SAYING_SO and not has_said_so:
            log.info("waiting for %s", what)
            has_said_so = True
        time.sleep(next(delays))
    return found


def _publish_address(
    place: Topology, store: Endpoint, guess: Endpoint | None, seconds: float
) -> Path | None:
    can_be_guessed = guess and guess.port == store.port

    def write(path: Path) -> Path | None:
        try:
            path.write_text(f"{store.host} {store.port}\n")
        except OSError as error:
            if can_be_guessed or not is_disk_full(error):
                raise
            return None
        return path

    for path in _address_files(place):
        with suppress(OSError):
            what = f"room on the disk of {path.parent}"
            return _wait_for(partial(write, path), what, seconds, "make some, and resume")
    if can_be_guessed:
        return None
    raise ResurgeError(
        f"cannot write to {Path.cwd()}, through which the nodes find each other; "
        "submit the job from a shared folder that you may write to"
    )


def _look_up_address(place: Topology, guess: Endpoint | None) -> Endpoint | None:
    for path in _address_files(place):
        with suppress(OSError):
            # Opening the folder makes NFS forget that the file was missing a moment ago.
            os.close(os.open(path.parent, os.O_RDONLY))
            if (text := path.read_text()).endswith("\n"):
                host, port = text.split()
                return Endpoint(host, int(port))
    return guess if guess and _is_listening(guess) else None


def _address_files(place: Topology) -> list[Path]:
    folders = (os.environ.get("SLURM_SUBMIT_DIR", "."), ".")
    return [Path(folder, f".resurge-address-{place.step}").absolute() for folder in folders]
