"""The rendezvous: each launcher finds the coordination store, or serves it.

Under Slurm, with no endpoint given, the first task serves it and writes its address to a file.
"""

import ipaddress
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from ckpt.launcher import preemption
from ckpt.launcher.attribution import LauncherExit, signalled
from ckpt.launcher.coordination.store import Address, TCPStoreBackend, serve
from ckpt.launcher.options import Endpoint, RendezvousOptions
from ckpt.launcher.protocol import CoordinationStore, SuspendAwareClock, backoff
from ckpt.launcher.topology import Topology
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError, is_disk_full
from slurm_hooks.core.log import log

T = TypeVar("T")

_LOOPBACK = "127.0.0.1"
_LOG_WAIT_AFTER_SECONDS = 15


class RendezvousInfo(NamedTuple):
    """The result of the rendezvous."""

    connect: Callable[[], CoordinationStore]
    address: Address  # this launcher's
    endpoint: Endpoint | None = None  # the store's; None for etcd
    server: object = None  # keeps the store alive, in the launcher that serves it
    address_file: Path | None = None


def rendezvous(
    options: RendezvousOptions, topology: Topology, configured_address: str, guess: Endpoint | None
) -> RendezvousInfo:
    """Wait for the store, or serve it. `guess` is for containers, which may share no file."""
    if options.endpoints and not options.endpoints[0].host:  # a port or a rank, but no address
        local = [options.endpoints[0]._replace(host=_LOOPBACK)]
        options = replace(options, endpoints=[] if topology.srun_step else local)
    given = next(iter(options.endpoints), None)
    job = topology.srun_step or options.id
    is_etcd, timeout = options.backend == "etcd", options.join_timeout
    if is_etcd and not job:
        raise ResurgeError("--rdzv-backend=etcd needs an --rdzv-id that no other job has")
    is_local = topology.nodes == 1 or (given and _is_loopback(given.host) and not is_etcd)
    host = options.local_addr or (_LOOPBACK if is_local else configured_address)
    address = Address(host or socket.gethostname(), is_exclusive=bool(host))
    if is_etcd:
        _wait_for(lambda: any(map(_is_listening, options.endpoints)), f"etcd at {given}", timeout)
        return RendezvousInfo(_etcd_connector(options, job), address)
    if not topology.store and (listening := _listen_if_host(options, topology, address, guess)):
        store, listener = listening
        address = address._replace(host=host or store.host)
        server = serve(store, listener.detach())
        needs_file = topology.srun_step and not given
        file = _publish_address(topology, store, guess, timeout) if needs_file else None
        return RendezvousInfo(partial(TCPStoreBackend, store, job), address, store, server, file)
    what = "the first node to write its address to the job's submit directory"
    if guess:
        what = f"the first node at {guess} (or give --rdzv-endpoint)"
    store = topology.store or given or _wait_for(lambda: _look_up(topology, guess), what, timeout)
    _wait_for(partial(_is_listening, store), f"the first node at {store}", timeout)
    return RendezvousInfo(partial(TCPStoreBackend, store, job), address, store)


def _listen_if_host(
    options: RendezvousOptions, topology: Topology, address: Address, guess: Endpoint | None
) -> tuple[Endpoint, socket.socket] | None:
    """Open the store's socket, if this is the launcher that is to serve it."""
    if not options.endpoints:
        if topology.requested_rank and topology.srun_step:
            return None
        if guess:
            with suppress(ResurgeError):  # the port is taken, so peers need the address file
                return address.listen(guess.port)
        return address.listen()
    given = options.endpoints[0]
    if topology.nodes * topology.tasks_per_node == 1:
        return address.listen(given.port if options.backend == "static" else 0)
    own = address._replace(host=given.host)
    if options.backend == "static" or options.is_host is not None:
        is_host = not topology.requested_rank if options.is_host is None else options.is_host
        return own.listen(given.port) if is_host else None
    with suppress(OSError, ResurgeError):  # it is another host's, or a local launcher was quicker
        Address(given.host, is_exclusive=True).listen()[1].close()
        return own.listen(given.port)
    return None


def _etcd_connector(options: RendezvousOptions, job: str) -> Callable[[], CoordinationStore]:
    try:
        from ckpt.launcher.coordination.etcd import EtcdBackend
    except ImportError:
        raise ResurgeError("etcd needs etcd3gw; install Resurge with its [etcd] extra") from None
    return partial(EtcdBackend, options, job)


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _is_listening(endpoint: Endpoint) -> bool:
    with suppress(OSError), socket.create_connection(endpoint, timeout=1):
        return True
    return False


def _wait_for(
    poll: Callable[[], T | None],
    what: str,
    timeout: float,
    advice: str = "check that this node reaches it",
) -> T:
    clock, delays, has_logged = SuspendAwareClock(), backoff(0.02, 0.5), False
    while not (found := poll()):
        if request := preemption.received_signal():
            raise LauncherExit(signalled(request))
        if clock() > timeout:
            raise ResurgeError(f"waited {timeout:g} s for {what}; {advice}", cause=Cause.RENDEZVOUS)
        if clock() > _LOG_WAIT_AFTER_SECONDS and not has_logged:
            log.info("waiting for %s", what)
            has_logged = True
        time.sleep(next(delays))
    return found


def _publish_address(
    topology: Topology, store: Endpoint, guess: Endpoint | None, timeout: float
) -> Path | None:
    """Write the address file. On a full disk, wait for space unless the others can guess."""
    can_be_guessed = guess and guess.port == store.port

    def write(path: Path) -> Path | None:
        try:
            path.write_text(f"{store.host} {store.port}\n")
        except OSError as error:
            if can_be_guessed or not is_disk_full(error):
                raise
            return None
        return path

    for path in _address_files(topology):
        with suppress(OSError):
            what = f"disk space in {path.parent}"
            return _wait_for(partial(write, path), what, timeout, "free some, and resume the job")
    if can_be_guessed:
        return None
    raise ResurgeError(
        f"cannot write to {Path.cwd()}, through which the nodes find each other; "
        "submit the job from a shared directory that you may write to"
    )


def _look_up(topology: Topology, guess: Endpoint | None) -> Endpoint | None:
    for path in _address_files(topology):
        with suppress(OSError):
            # Opening the directory makes NFS forget that the file was missing a moment ago.
            os.close(os.open(path.parent, os.O_RDONLY))
            if (text := path.read_text()).endswith("\n"):
                host, port = text.split()
                return Endpoint(host, int(port))
    return guess if guess and _is_listening(guess) else None


def _address_files(topology: Topology) -> list[Path]:
    name = f".resurge-address-{topology.srun_step}"
    return [Path(base, name).absolute() for base in (os.environ.get("SLURM_SUBMIT_DIR", "."), ".")]
