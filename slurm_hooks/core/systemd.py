"""Sends messages to systemd, as sd_notify(3) does."""

import os
import socket
from contextlib import suppress


def notify_systemd(message: str) -> None:
    """Send a message such as "WATCHDOG=1", if systemd expects any. It never blocks or fails."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            address = f"\0{address[1:]}" if address.startswith("@") else address
            channel.sendto(message.encode(), socket.MSG_DONTWAIT, address)
