"""The daemons' HTTP server, and its limits on clients."""

import socket
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from prometheus_client import Gauge
from web import ask, scrape

from resurge.sandbox.layout import free_ports
from resurge.site.run_watcher import wait_until
from slurm_hooks.core import http


@pytest.fixture(scope="module")
def port():
    broken, sound = SimpleNamespace(collect=lambda: 1 / 0), Gauge("sound", "", registry=None)
    routes = {"POST /size": lambda request: str(len(request.body))}
    http.serve(
        "127.0.0.1", port := next(free_ports()), routes | http.metrics_route([broken, sound])
    )
    wait_until(lambda: ask(port, "/")[0] == 404, "the server")
    return port


def test_a_broken_collector_hides_no_other(port):
    assert scrape(port) == {"sound": 0}


def test_the_size_of_a_request_is_limited(port):
    assert ask(port, "/size", "x" * http.MAX_BYTES) == (200, str(http.MAX_BYTES))
    for length, status in ((http.MAX_BYTES + 1, 413), ("9" * 5000, 413), (-1, 411), ("x", 411)):
        assert ask(port, "/size", "", **{"Content-Length": length})[0] == status


def test_a_client_that_trickles_is_cut_off(port, monkeypatch):
    monkeypatch.setattr(http, "REQUEST_TIMEOUT_SECONDS", 0.3)
    with socket.create_connection(("127.0.0.1", port)) as client:
        client.sendall(b"POST /size HTTP/1.1\r\nContent-Length: 600\r\n\r\n")
        with pytest.raises(ConnectionError):
            for _ in range(600):
                client.sendall(b"x")
                time.sleep(0.05)


def test_clients_past_the_limit_are_turned_away_until_others_leave(port):
    with ExitStack() as idle:
        for _ in range(http.MAX_CLIENTS):
            idle.enter_context(socket.create_connection(("127.0.0.1", port)))
        assert ask(port, "/metrics")[0] == 0
    wait_until(lambda: scrape(port), "a free place")
