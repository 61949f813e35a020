"""The daemons' HTTP server. No client can hold it for long, and its errors stop no daemon."""

import socket
import socketserver
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple

from prometheus_client import generate_latest
from prometheus_client.registry import Collector

from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import one_line
from slurm_hooks.core.log import log

MAX_BYTES = 1 << 20
MAX_CLIENTS = 32
REQUEST_TIMEOUT_SECONDS = 5  # for a whole request, however it trickles in
_BIND_RETRY_SECONDS = 5


class HttpRequest(NamedTuple):
    """What a route is given."""

    bearer: bytes  # from the Authorization header
    body: bytes


class HttpError(ResurgeError):
    """Raised by a route, to answer with this status."""

    def __init__(self, status: HTTPStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status


Routes = Mapping[str, Callable[[HttpRequest], str]]  # by method and path, such as "GET /metrics"


def serve(host: str, port: int, routes: Routes) -> None:
    """Serve in a background thread, which keeps trying if the port is taken."""
    threading.Thread(target=_listen, args=(host, port, routes), daemon=True).start()


def metrics_route(collectors: Sequence[Collector]) -> Routes:
    """Return the route for /metrics. A collector that fails is logged and left out."""

    def page(collector: Collector) -> str:
        try:
            return generate_latest(collector).decode()
        except Exception as error:  # the others' metrics matter all the more now
            log.error("some metrics are left out: %r", error)
            return ""

    return {"GET /metrics": lambda _: "".join(map(page, collectors))}


def _listen(host: str, port: int, routes: Routes) -> None:
    last_error = ""
    while True:
        try:
            with _Server(host, port, routes) as server:
                log.info("serving %s on %s:%s", " and ".join(routes), host, port)
                server.serve_forever(poll_interval=60)
        except (OSError, TypeError) as error:  # the latter: a host name that cannot be encoded
            if str(error) != last_error:
                log.error("cannot listen on %s:%s, and will keep trying: %s", host, port, error)
            last_error = str(error)
        time.sleep(_BIND_RETRY_SECONDS)


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = MAX_CLIENTS

    def __init__(self, host: str, port: int, routes: Routes) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.routes, self._clients = routes, set[object]()
        super().__init__((host, port), _Handler)

    def verify_request(self, request: Any, _: Any) -> bool:
        self._clients.add(request)
        return len(self._clients) <= MAX_CLIENTS

    def close_request(self, request: Any) -> None:
        self._clients.discard(request)
        super().close_request(request)

    def handle_error(self, *_: Any) -> None:
        if not isinstance(error := sys.exc_info()[1], OSError):  # else the client has gone
            log.error("a request failed: %r", error)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 2 * REQUEST_TIMEOUT_SECONDS  # for a client that does not read its answer

    def handle(self) -> None:
        deadline = threading.Timer(REQUEST_TIMEOUT_SECONDS, self._stop_reading)
        deadline.daemon = True
        deadline.start()
        try:
            super().handle()
        finally:
            deadline.cancel()

    def do_GET(self) -> None:
        try:
            status, text = HTTPStatus.OK, self._answer()
        except HttpError as error:
            status, text = error.status, f"{error}\n"
        except (ResurgeError, OSError) as error:
            log.error("cannot answer %s: %s", one_line(self.path), error)
            status, text = HTTPStatus.SERVICE_UNAVAILABLE, f"{error}\n"
        body = text.encode(errors="replace")
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_: Any) -> None:
        """Log no requests, or anyone could fill the log."""

    def _answer(self) -> str:
        routes, length = self.server.routes, self.headers.get("Content-Length", "0")
        if not (route := routes.get(f"{self.command} {self.path.partition('?')[0]}")):
            raise HttpError(HTTPStatus.NOT_FOUND, f"this port serves {' and '.join(routes)}")
        if not length.isdecimal() or "Transfer-Encoding" in self.headers:
            raise HttpError(HTTPStatus.LENGTH_REQUIRED, "give a Content-Length")
        if float(length) > MAX_BYTES:
            raise HttpError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "send at most 1 MiB")
        body = b""
        with suppress(OSError):
            body = self.rfile.read(int(length))
        if len(body) < int(length):
            raise HttpError(
                HTTPStatus.REQUEST_TIMEOUT, f"send it all within {REQUEST_TIMEOUT_SECONDS} s"
            )
        bearer = self.headers.get("Authorization", "").removeprefix("Bearer ").strip()
        return route(HttpRequest(bearer.encode("latin-1"), body))

    def _stop_reading(self) -> None:
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RD)
