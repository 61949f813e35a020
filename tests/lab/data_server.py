"""Answers each GET on the lab's head machine with the status that /scratch/status holds."""

from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response_only(int(Path("/scratch/status").read_text()))
        self.end_headers()


ThreadingHTTPServer(("head", 8000), Handler).serve_forever()
