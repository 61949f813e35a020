"""What a job finds on a node: NCCL's variables, the network interfaces, and its folder."""

import ipaddress
import os
import socket
import tempfile
from pathlib import Path

import psutil

from ckpt.preflight.messages import Storage
from slurm_hooks.health.probes import Measurement


def read_variables() -> dict[str, str]:
    return {k: v for k, v in os.environ.items() if k.startswith(("NCCL_", "TORCH_NCCL_"))}


def read_interfaces() -> dict[str, list[str]]:
    """As for NCCL, one counts only if it is up and has an address."""
    up = {name for name, status in psutil.net_if_stats().items() if status.isup}
    found: dict[str, list[str]] = {}
    for name, addresses in psutil.net_if_addrs().items():
        for address in addresses if name in up else ():
            if address.family in (socket.AF_INET, socket.AF_INET6):
                bits = int(ipaddress.ip_address(address.netmask or 0)).bit_count()
                found.setdefault(name, []).append(f"{address.address.partition('%')[0]}/{bits}")
    return found


def read_storage(folder: str) -> Storage:
    """`folder` has no links in it. This touches no file system, which might hang."""
    mounts = [m for m in psutil.disk_partitions(all=True) if Path(folder).is_relative_to(m[1])]
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return Storage(mount.fstype, mount.device, mount.opts) if mount else Storage()


def try_folder(folder: str) -> list[Measurement]:
    """By one node alone, so that a mount that is missing or hangs is put down to that node."""
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        file.write(b"preflight")
        os.fsync(file.fileno())
    status = os.statvfs(folder)
    return [Measurement("", {"free": status.f_bavail * status.f_frsize})]
