"""The real `resurge` command, forked from a process that has imported torch.

That spares each launch seconds of imports. Tests of how a launcher starts use the plain command.
"""

import functools
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress

RESURGE = "resurge (forked)"


class Process:
    """As much of Popen as the tests need."""

    def __init__(self, argv, *, stdout, stderr, env=None):
        self.argv, self.returncode = list(map(str, argv)), None
        self._line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        request = json.dumps([self.argv[1:], os.getcwd(), dict(env or os.environ)])  # noqa: PTH109
        with theirs:
            descriptors = [stdout.fileno(), stderr.fileno(), theirs.fileno()]
            socket.send_fds(_server()[0], [request.encode()], descriptors)
        self.pid = int(self._line.recv(99))

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._line], [], [], timeout)[0]:
            self.returncode = int(self._line.recv(99))
            self._line.close()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.argv, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def run(argv, timeout, env=None):
    with tempfile.TemporaryFile("a+") as stdout, tempfile.TemporaryFile("a+") as stderr:
        process = Process(argv, stdout=stdout, stderr=stderr, env=env)
        try:
            process.wait(timeout)
        finally:
            process.kill()
        printed = ((file.seek(0), file.read())[1] for file in (stdout, stderr))
        return subprocess.CompletedProcess(argv, process.returncode, *printed)


@functools.cache
def _server():
    """It ends when we do."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        return ours, subprocess.Popen([sys.executable, __file__], stdin=theirs, env=environment)


def _serve():
    """Returns only in a process that is to be the command, with its arguments."""
    requests = socket.socket(fileno=os.dup(0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        request, descriptors, _, _ = socket.recv_fds(requests, 1 << 17, 3)
        if not request:
            os._exit(0)
        if os.fork() == 0:
            requests.close()
            return _become(*json.loads(request), *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _become(arguments, folder, environment, stdout, stderr, line):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := os.fork():
        os.write(line, b"%d" % pid)
        os.write(line, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    for target, source in enumerate((os.open(os.devnull, os.O_RDONLY), stdout, stderr)):
        os.dup2(source, target)
        os.close(source)
    os.close(line)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return arguments


if __name__ == "__main__":
    import resurge.cli.run
    from ckpt.launcher.workers import forkserver

    forkserver.preload()
    resurge.cli.main.main(_serve(), "resurge")
