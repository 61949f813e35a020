"""Runs the real `resurge` command in a fork of a server that has imported torch.

That spares each launch seconds of imports. Tests of how a launcher starts, or of how Python exits,
use the plain command. All of pytest's workers share one server for each Python and user.

Each request gets two processes: the command, and a parent that reports its pid and exit code.
A fork cannot be a child of slurmstepd, so under Slurm a proxy runs as the task. It passes on every
signal and the exit code, and the command dies with it.

This file is also the server's and the proxy's script, so at its top it imports only Python's own.
"""

import atexit
import fcntl
import importlib
import json
import os
import select
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import zlib
from contextlib import suppress
from pathlib import Path

RESURGE = "resurge (forked)"

_ENVIRONMENT = dict(os.environ)  # from before any test has changed it
_FORWARDED_SIGNALS = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "URG")
_OWN_PID = "the command's own pid"  # a launcher checks whether it is itself the task
_MAX_MESSAGE = 1 << 17
_servers = []  # they outlive this process, so nothing waits for them


class Process:
    """Starts a forked command, and offers as much of Popen as the tests need."""

    def __init__(self, argv, *, stdout, stderr, env=None, server=None, is_task=False):
        self.argv, self.returncode = list(map(str, argv)), None
        self._connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._connection.connect(f"{server or start_server()}/socket")
        request = json.dumps([is_task, self.argv[1:], str(Path.cwd()), dict(env or os.environ)])
        socket.send_fds(self._connection, [request.encode()], [stdout.fileno(), stderr.fileno()])
        self.pid = int(self._connection.recv(99))

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._connection], [], [], timeout)[0]:
            self.returncode = int(self._connection.recv(99))
            self._connection.close()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.argv, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def signal_task(self, number):
        """Signal the command and all its descendants, as Slurm would."""
        with suppress(OSError):
            self._connection.send(b"%d" % number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def run(argv, timeout, env=None):
    """Run a forked command to its end, and capture its output."""
    with tempfile.TemporaryFile("a+") as stdout, tempfile.TemporaryFile("a+") as stderr:
        process = Process(argv, stdout=stdout, stderr=stderr, env=env)
        try:
            process.wait(timeout)
        finally:
            process.kill()
        printed = ((file.seek(0), file.read())[1] for file in (stdout, stderr))
        return subprocess.CompletedProcess(argv, process.returncode, *printed)


def start_server(bin_folder=None, **ids):
    """Start the server of an installation, unless it runs already, and return its directory.

    `ids` are Popen's arguments for another user. Only that user can enter the directory. On PATH,
    it makes `resurge run` a proxy, and leaves the other commands as they are.
    """
    bin_folder, uid = Path(bin_folder or Path(sys.executable).parent), ids.get("user", os.geteuid())
    session = Path(os.environ["TEST_SESSION_DIR"])
    folder = session / f"forked-{uid}-{zlib.crc32(bytes(bin_folder)):x}"
    with (session / "forked.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            folder.mkdir(0o700)
            _start_server(folder, bin_folder, uid, ids)
    return folder


def _start_server(folder, bin_folder, uid, ids):
    python = str(bin_folder / "python")
    script = shutil.copy(__file__, folder)  # another user may be unable to read the checkout
    proxy = shlex.join([python, "-IS", script, "proxy", str(folder)])
    plain = shlex.quote(str(bin_folder / "resurge"))
    (folder / "resurge").write_text(
        f'#!/bin/sh\n[ "$1" = run ] && exec {proxy} "$@"\nexec {plain} "$@"\n'
    )
    (folder / "resurge").chmod(0o755)
    env = ({"PATH": os.defpath} if ids else _ENVIRONMENT) | {"OMP_NUM_THREADS": "1"}
    argv = [python, script, "serve", os.environ["TEST_SESSION_PID"]]
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"{folder}/socket")
        listener.listen(100)
        with (folder / "log").open("w") as log:
            for path in (*folder.iterdir(), folder):
                os.chown(path, uid, -1)
            streams = {"stdin": listener, "stdout": log, "stderr": log}
            _servers.append(subprocess.Popen(argv, cwd="/", env=env, **streams, **ids))


def _proxy(server, *arguments):
    streams = {"stdout": sys.stdout, "stderr": sys.stderr}
    if os.environ.get("SLURM_TASK_PID") == str(os.getpid()):
        os.environ["SLURM_TASK_PID"] = _OWN_PID
    process = Process([RESURGE, *arguments], **streams, server=server, is_task=True)
    for name in _FORWARDED_SIGNALS:
        signal.signal(signal.Signals[f"SIG{name}"], lambda number, _: process.signal_task(number))
    if (code := process.wait()) < 0:
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    os._exit(code)


def _serve(pytest_pid):
    """Serve until pytest exits. Return only in a new command, with its arguments."""
    listener, is_warm = socket.socket(fileno=os.dup(0)), False
    while Path("/proc", pytest_pid).exists():
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if not select.select([listener], [], [], 0.5)[0]:
            continue
        if not is_warm:  # only now, since many runs of pytest start no launcher
            _preload()
            is_warm = True
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                listener.close()
                return _start_command(connection)
    os._exit(0)


def _preload():
    import psutil  # noqa: F401

    import resurge.cli.run  # noqa: F401
    from ckpt.launcher.options import LaunchOptions
    from ckpt.launcher.workers import warm_start

    warm_start.preload(LaunchOptions(command=[], kind="module"))
    importlib.import_module("ckpt.launcher.agent")


def _start_command(connection):
    request, streams, _, _ = socket.recv_fds(connection, _MAX_MESSAGE, 2)
    is_task, arguments, folder, environment = json.loads(request)
    if pid := os.fork():
        for stream in streams:
            os.close(stream)
        if is_task:
            threading.Thread(target=_obey_proxy, args=(connection,)).start()
        with suppress(OSError):
            connection.send(b"%d" % pid)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with suppress(OSError):
            connection.send(b"%d" % code)
        os._exit(0)
    for target, source in enumerate((os.open(os.devnull, os.O_RDONLY), *streams)):
        os.dup2(source, target)
        os.close(source)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    if environment.get("SLURM_TASK_PID") == _OWN_PID:
        os.environ["SLURM_TASK_PID"] = str(os.getpid())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.orig_argv = [sys.executable, "-m", "resurge", *arguments]  # a leader respawns with this
    return arguments


def _obey_proxy(connection):
    import psutil

    def signal_descendants(*numbers):
        descendants = psutil.Process().children(recursive=True)
        for number in numbers:
            for process in reversed(descendants):
                with suppress(psutil.Error):
                    process.send_signal(number)

    with suppress(ConnectionError):
        while message := connection.recv(99):
            signal_descendants(int(message))
    signal_descendants(signal.SIGSTOP, signal.SIGKILL)  # so that none sees another die


def _exit_quickly(code):
    """Exit as Python does, but spare the half second that tearing down torch's modules takes."""
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(code)


if __name__ == "__main__":
    if sys.argv[1] == "proxy":
        _proxy(*sys.argv[2:])
    command_line = _serve(sys.argv[2])
    from resurge.cli.main import main

    try:
        main(command_line, "resurge")
    except SystemExit as end:  # a worker's too, since it is a fork of the launcher
        if isinstance(end.code, int | None):
            _exit_quickly(end.code or 0)
        raise
