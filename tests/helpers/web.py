"""An HTTP client and server for the tests, both on 127.0.0.1."""

import json
import threading
from contextlib import closing, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client.parser import text_string_to_metric_families

from resurge.site.run_watcher import wait_until

TOKEN = "a token of the tests' own"


def secret_file(path, text):
    path.touch(0o600)
    path.write_text(f"{text}\n")
    return str(path)


def ask(port, path, body=None, token=TOKEN, **headers):
    """Send a GET, or a POST of `body`. Return the status, 0 if nothing listens, and the text."""
    body = json.dumps(body) if isinstance(body, dict) else body
    headers["Authorization"] = f"Bearer {token}"
    with suppress(ConnectionError), closing(HTTPConnection("127.0.0.1", port, 60)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers)
        answer = connection.getresponse()
        return answer.status, answer.read().decode()
    return 0, ""


def scrape(port):
    """Return the metrics by name and label values, such as "resurge_nodes down"."""
    families = text_string_to_metric_families(ask(port, "/metrics")[1])
    samples = (sample for family in families for sample in family.samples)
    return {" ".join([s.name, *s.labels.values()]): s.value for s in samples}


def await_metric(port, name, value):
    wait_until(lambda: scrape(port).get(name) == value, f"{name} to be {value}", 60)


class Endpoint(ThreadingHTTPServer):
    """A server that keeps what is posted to it, and answers a GET with `page()`."""

    def __init__(self, page=str, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.page, self.port, self.status, self.posts = page, self.server_port, 200, []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(self.server.status, self.server.page())

    def do_POST(self):
        status, body = self.server.status, self.rfile.read(int(self.headers["Content-Length"]))
        self.server.posts.append(json.loads(body) | {"headers": str(self.headers)})
        self._answer(status, "")

    def _answer(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
