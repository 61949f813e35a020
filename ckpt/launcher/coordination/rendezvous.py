"""The rendezvous: each launcher finds the coordination store, or serves it.

Under Slurm, with no endpoint given, the first task serves it, and writes its address and the job's
key to a file that only the user can read.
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
from ckpt.launcher.coordination.signed_store import SignedStore, StoreBackend
from ckpt.launcher.coordination.store import Address, TCPStoreBackend, serve
from ckpt.launcher.options import Endpoint, RendezvousOptions
from ckpt.launcher.protocol import CoordinationStore, SuspendAwareClock, backoff
from ckpt.launcher.topology import Topology
from ckpt.runs.job_key import HOW_TO_SET, JobKey, given_secret, new_secret
from ckpt.storage.directory import revalidate
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError, is_disk_full
from slurm_hooks.core.log import log
from slurm_hooks.slurm.model import current_attempt

T = TypeVar("T")

_LOOPBACK = "127.0.0.1"
_LOG_WAIT_AFTER_SECONDS = 15
_NOBODY = 65534


class RendezvousInfo(NamedTuple):
    """The result of the rendezvous."""

    backend: Callable[[], StoreBackend]
    key: JobKey
    address: Address  # this launcher's
    endpoint: Endpoint | None = None  # the store's; None for etcd
    server: object = None  # keeps the store alive, in the launcher that serves it
    address_file: Path | None = None

    @property
    def transfer_secret(self) -> str:
        """The secret for connections to the launchers' snapshots, which workers get too."""
        return self.key.derive("transfer")

    def connect(self) -> CoordinationStore:
        """Open a connection to the store, for one thread."""
        return SignedStore(self.backend(), self.key)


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
    address = Address(host or _own_host(), is_exclusive=bool(host))
    secret = given_secret()
    if is_etcd:
        _wait_for(lambda: any(map(_is_listening, options.endpoints)), f"etcd at {given}", timeout)
        key = _job_key(secret, job, is_reporter=not topology.requested_rank)
        return RendezvousInfo(_etcd_connector(options, job, key), key, address)
    if not topology.store and (listening := _listen_if_host(options, topology, address, guess)):
        store, listener = listening
        address = address._replace(host=host or store.host)
        server = serve(store, listener.detach())
        needs_file = topology.srun_step and not given
        shared = new_secret() if needs_file and not (secret or guess) else ""
        file = _publish_address(topology, store, shared, guess, timeout) if needs_file else None
        is_alone = topology.nodes * topology.tasks_per_node == 1
        key = _job_key(secret or (new_secret() if is_alone else shared), job, is_reporter=True)
        backend = partial(TCPStoreBackend, store, job)
        return RendezvousInfo(backend, key, address, store, server, file)
    what = "the first node to write its address to the job's submit directory"
    if guess:
        what = f"the first node at {guess} (or give --rdzv-endpoint)"
    if known := topology.store or given:
        store, shared = known, ""
    else:
        store, shared = _wait_for(lambda: _look_up(topology, guess), what, timeout)
    _wait_for(partial(_is_listening, store), f"the first node at {store}", timeout)
    key = JobKey(secret or shared, job)
    return RendezvousInfo(partial(TCPStoreBackend, store, job), key, address, store)


def _job_key(secret: str, job: str, *, is_reporter: bool) -> JobKey:
    if is_reporter and not secret:
        how = "use `resurge sbatch` or `resurge srun`, or " if current_attempt() else ""
        log.warning(
            "this job has no key, so anyone who reaches its ports can run code as you; %s%s",
            how,
            HOW_TO_SET,
        )
    return JobKey(secret, job)


def _own_host() -> str:
    """Return the address that reaches srun, since only Slurm may know where a host name leads."""
    if srun := os.environ.get("SLURM_LAUNCH_NODE_IPADDR"):
        family = socket.AF_INET6 if ":" in srun else socket.AF_INET
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((srun, 1))  # which chooses a route, and sends nothing
            if not _is_loopback(routed := str(probe.getsockname()[0])):
                return routed
    return socket.gethostname()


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


def _etcd_connector(
    options: RendezvousOptions, job: str, key: JobKey
) -> Callable[[], StoreBackend]:
    try:
        from ckpt.launcher.coordination.etcd import EtcdBackend
    except ImportError:
        raise ResurgeError("etcd needs etcd3gw; install Resurge with its [etcd] extra") from None
    return partial(EtcdBackend, options, job, key)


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
    topology: Topology, store: Endpoint, secret: str, guess: Endpoint | None, timeout: float
) -> Path | None:
    """Write the address file. On a full disk, wait for space unless the others can guess."""
    can_be_guessed = guess and guess.port == store.port

    def write(path: Path) -> Path | None:
        try:
            path.unlink(missing_ok=True)  # so that no other user can have it open
            with open(path, "x", opener=partial(os.open, mode=0o600)) as file:
                file.write(f"{store.host} {store.port} {secret}\n")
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


def _look_up(topology: Topology, guess: Endpoint | None) -> tuple[Endpoint, str] | None:
    """Return the store's endpoint, and the secret in the address file if it has one."""
    for path in _address_files(topology):
        with suppress(OSError):
            revalidate(path.parent)
            with path.open(errors="replace") as file:
                if _is_ours(path, os.fstat(file.fileno())) and (text := file.read()).endswith("\n"):
                    host, port, *secret = text.split()
                    return Endpoint(host, int(port)), "".join(secret)
    return (guess, "") if guess and _is_listening(guess) else None


def _is_ours(path: Path, status: os.stat_result) -> bool:
    """Return whether this user may have written the file. Some mounts show one owner for all."""
    user = os.geteuid()
    is_squashed_root = (user, status.st_uid) == (0, _NOBODY)
    return status.st_uid in (user, path.parent.stat().st_uid) or is_squashed_root


def _address_files(topology: Topology) -> list[Path]:
    name = f".resurge-address-{topology.srun_step}"
    return [Path(base, name).absolute() for base in (os.environ.get("SLURM_SUBMIT_DIR", "."), ".")]
