"""Starts and kills the real servers that a test needs. They listen on 127.0.0.1 alone."""

import os
import pwd
import re
import shutil
import signal
import subprocess
from contextlib import suppress

import psutil
import redis
import yaml
from ports import is_listening
from processes import named, signal_all
from support import read_ledger, run, unavailable
from web import await_metric

from resurge.sandbox.layout import free_ports
from resurge.site.run_watcher import wait_until

USER = pwd.getpwuid(os.geteuid()).pw_name


def program(name):
    """Return a program's path, or skip the test."""
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    return path or unavailable(f"{name} is not installed; `make test` installs it")


class Daemons:
    """Starts processes that log to one directory, and kills them all at the end."""

    def __init__(self, folder):
        self.folder, self._started = folder, []

    def start(self, name, *argv, **options):
        """Start a process that logs to `<name>.log`."""
        with (self.folder / f"{name}.log").open("ab") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log} | options
            self._started.append(psutil.Popen([str(word) for word in argv], **options))
        return self._started[-1]

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def await_log(self, name, text):
        wait_until(lambda: text in self.log(name), f"{name} to log {text!r}", 60)

    def end_all(self):
        for process in self._started:
            kill(process)


def kill(process):
    """Kill a process and all its descendants, as when its host dies."""
    with suppress(psutil.NoSuchProcess):
        process.suspend()
        signal_all([*process.children(recursive=True), process], signal.SIGKILL)
    process.wait()


class Redis:
    """Runs Redis in memory, with a password, and with TLS and client certificates if asked."""

    def __init__(self, daemons, *, tls=False):
        self._daemons, folder, port = daemons, daemons.folder, next(free_ports())
        (folder / "password").touch(0o600)
        (folder / "password").write_text("se:cr@t/\n")
        self._options, url = ["--port", port], f"redis://127.0.0.1:{port}"
        if tls:
            cert, key = folder / "cert.pem", folder / "key.pem"
            request = ["req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=test"]
            files = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
            run(program("openssl"), *request, *files)
            self._options = ["--port", 0, "--tls-port", port, "--tls-key-file", key]
            self._options += ["--tls-cert-file", cert, "--tls-ca-cert-file", cert]
            query = f"ssl_ca_certs={cert}&ssl_certfile={cert}&ssl_keyfile={key}"
            url = f"rediss://127.0.0.1:{port}?{query}"
        self.config = {"url": url, "password_file": str(folder / "password"), "lease": "1m"}
        self.client = redis.Redis.from_url(url, password="se:cr@t/")
        self.start()

    def start(self):
        options = ["--bind", "127.0.0.1", "--requirepass", "se:cr@t/", "--save", "", *self._options]
        self.process = self._daemons.start("redis", program("redis-server"), *options)
        wait_until(self._answers, "Redis")

    def expire_lease(self):
        """Expire the leader's lease now. A short lease would flap on a busy machine."""
        key = f"resurge:{os.geteuid()}:leader"
        assert self.client.pttl(key) > 0
        self.client.pexpire(key, 1)

    def _answers(self):
        with suppress(redis.ConnectionError):
            return self.client.ping()


class Site:
    """Lets a test run a sandbox's controllers itself, and restart its slurmctld."""

    def __init__(self, cluster):
        self.cluster, self.daemons = cluster, Daemons(cluster.top)
        self.metrics_ports = {}  # by the controller's name
        head = cluster.sandbox.machine("head").processes()
        self.slurmctld = named(head, "slurmctld")[0]
        self._environment = self.slurmctld.environ()
        cluster.configure(controller={"enabled": True, "poll_interval": "300ms"})

    def start_controller(self, name="controller", *, wait=True, **sections):
        """Start a controller with its own ledger and metrics port, and wait for its first pass."""
        config = yaml.safe_load((self.cluster.sandbox.folder / "resurge.yaml").read_text())
        config["controller"]["ledger"] = str(self.cluster.top / f"{name}.db")
        config.setdefault("metrics", {}).setdefault("controller_port", next(free_ports()))
        config |= {key: config.get(key, {}) | keys for key, keys in sections.items()}
        self.metrics_ports[name] = config["metrics"]["controller_port"]
        path = self.cluster.top / f"{name}.yaml"
        path.write_text(yaml.safe_dump(config))
        argv = [f"{self.cluster.bin}/resurge", "controller", f"--config={path}"]
        process = self.daemons.start(name, *argv, env=self.cluster.sandbox.environment)
        if wait:  # it serves its metrics only after that pass
            wait_until(lambda: is_listening(self.metrics_ports[name]), f"the controller {name}", 60)
        return process

    def await_metric(self, name, metric, value):
        """Wait until a metric of the controller `name` has a value."""
        await_metric(self.metrics_ports[name], metric, value)

    def await_role(self, name, *, leads):
        self.await_metric(name, "resurge_controller_leader", leads)

    def ledger(self, *kinds, name="controller", job=None):
        """Return the events in a controller's ledger, or those of some kinds and of one job."""
        events = read_ledger(self.cluster.top / f"{name}.db", *kinds)
        return [event for event in events if job is None or event["attempt"] == [job, 0]]

    def await_ledger(self, kind, **filters):
        """Wait until `ledger` finds events of a kind, and return them."""
        return wait_until(lambda: self.ledger(kind, **filters), f"a {kind} event of {filters}", 60)

    def stop_slurmctld(self):
        self.slurmctld.send_signal(signal.SIGTERM)
        self.slurmctld.wait(60)

    def start_slurmctld(self, **settings):
        path = self.cluster.sandbox.folder / "slurm.conf"
        text = path.read_text()
        for key, value in settings.items():
            text = re.sub(rf"(?m)^{key}=.*\n", "", text) + f"\n{key}={value}\n"
        path.write_text(text)
        argv = [program("slurmctld"), "-D", "-i"]
        self.slurmctld = self.daemons.start("slurmctld", *argv, env=self._environment)
        wait_until(lambda: self.cluster.shell("squeue", check=False).returncode == 0, "slurmctld")

    def start_accounting(self):
        """Start MariaDB and slurmdbd, and return the settings with which slurmctld uses them."""
        top, ports = self.cluster.top, free_ports()
        database, dbd = next(ports), next(ports)
        options = ["--no-defaults", f"--datadir={top}/mariadb", f"--user={USER}"]
        options += ["--innodb-log-file-size=8M", "--innodb-flush-log-at-trx-commit=0"]
        run(program("mariadb-install-db"), *options, "--skip-test-db")
        listen = ["--bind-address=127.0.0.1", f"--port={database}", f"--socket={top}/mariadb.sock"]
        self.daemons.start("mariadb", program("mariadbd"), *options, *listen, "--skip-grant-tables")
        self.daemons.await_log("mariadb", "ready for connections")
        munge = re.search(r"socket=(\S+)", (self.cluster.sandbox.folder / "slurm.conf").read_text())
        conf = self.cluster.sandbox.folder / "slurmdbd.conf"
        conf.touch(0o600)
        conf.write_text(
            f"AuthType=auth/munge\nAuthInfo={munge[0]}\nDbdHost=localhost\nDbdAddr=127.0.0.1\n"
            f"DbdPort={dbd}\nSlurmUser={USER}\nPidFile={top}/slurmdbd.pid\nStorageUser=slurm\n"
            f"StorageType=accounting_storage/mysql\nStorageHost=127.0.0.1\nStoragePort={database}\n"
        )
        self.daemons.start("slurmdbd", program("slurmdbd"), "-D", env=self._environment)
        self.daemons.await_log("slurmdbd", "started")
        return {
            "AccountingStorageType": "accounting_storage/slurmdbd",
            "AccountingStorageHost": "127.0.0.1",
            "AccountingStoragePort": dbd,
            "AccountingStoragePass": munge[1],
        }
