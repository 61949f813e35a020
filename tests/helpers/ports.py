"""Finds ports for servers. It imports nothing of Resurge, so any release can run it."""

import os
import socket

_taken_ports = set()


def free_port():
    """Return a port below those that the kernel hands out, apart for each pytest process."""
    for port in range(10_000 + os.getpid() % 990 * 10, 20_000):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        if port not in _taken_ports:
            _taken_ports.add(port)
            return port
    raise AssertionError("no port is free")


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
