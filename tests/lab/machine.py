"""Runs one machine: systemd as PID 1, in namespaces and cgroups of its own, over an overlay."""

import os
import shlex
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from resurge.sandbox.hardware import BUSES, SimulatedHardware
from resurge.site.run_watcher import wait_until

GPUS = len(BUSES)
CONTROLLERS = {"cpuacct", "cpuset", "devices", "freezer", "memory"}  # those that Slurm uses
_DEVICES = {"null": "1 3", "zero": "1 5", "full": "1 7", "random": "1 8", "urandom": "1 9"}
_DEVICES |= {"tty": "5 0", "fuse": "10 229"} | {f"nvidia{n}": f"195 {n}" for n in range(GPUS)}
_NAMESPACES = "--pid", "--mount", "--net", "--uts", "--ipc", "--cgroup"
# The kernel is the host's, so root may not set its clock, load modules or read its log.
_CAPABILITIES = "-sys_time,-sys_module,-sys_rawio,-syslog"


def own_cgroups():
    """Return this process's cgroup in each hierarchy, by its controllers. v2's key is empty."""
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    found = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        kind, wanted = ("cgroup", controllers.split(",")) if controllers else ("cgroup2", [])
        for _, point, its_kind, options, *_ in mounts:
            if its_kind == kind and set(wanted) <= set(options.split(",")):
                found[controllers] = Path(point + path)
    return found


class Cgroup:
    """Is a new cgroup in each hierarchy, below this process's own, whose limits so still apply."""

    def __init__(self, name):
        self.folders = {key: folder / name for key, folder in own_cgroups().items()}

    def create(self):
        for folder in self.folders.values():
            folder.mkdir(exist_ok=True)
            for setting in ("cpuset.cpus", "cpuset.mems"):
                if (folder / setting).exists():
                    (folder / setting).write_text((folder.parent / setting).read_text())
        return self

    def command(self, *argv):
        """Return a command line that runs `argv` in this cgroup."""
        files = shlex.join(str(folder / "cgroup.procs") for folder in self.folders.values())
        return ["sh", "-ec", f'for file in {files}; do echo $$ >$file; done; exec "$@"', "-", *argv]

    def pids(self):
        pids = []
        for folder, _, _ in os.walk(self.folders["freezer"]):
            with suppress(OSError):
                pids += Path(folder, "cgroup.procs").read_text().split()
        return set(map(int, pids))

    def remove(self):
        """Remove it and all below it, and return whether that worked: they must be empty."""
        for top in self.folders.values():
            for folder, _, _ in os.walk(top, topdown=False):
                with suppress(OSError):
                    Path(folder).rmdir()
        return not any(folder.exists() for folder in self.folders.values())

    def thaw(self):
        """Let frozen processes run, since they cannot die until then."""
        for folder, _, _ in os.walk(self.folders["freezer"]):
            with suppress(OSError):
                Path(folder, "freezer.state").write_text("THAWED")


class Machine:
    """Keeps its disk and its simulated GPUs in `folder`. It dies with the thread that boots it."""

    def __init__(self, folder, address, layers, mounts, switch, cgroup):
        self.name, self.folder, self.address = folder.name, folder, address
        self._layers, self._switch, self._cgroup_name = layers, switch, f"{cgroup}/{folder.name}"
        self._cgroup, self._unshare = Cgroup(self._cgroup_name), None
        for name in ("disk", "work", "root"):
            (folder / name).mkdir(parents=True)
        self.hardware = SimulatedHardware(folder / "hardware")
        self._mounts = mounts | {"hardware": self.hardware.folder}

    @property
    def is_on(self):
        return bool(self._unshare) and self._unshare.poll() is None

    def power_on(self):
        """Begin to boot, with healthy hardware and an empty kernel log."""
        self.hardware.kernel_log.unlink(missing_ok=True)
        self.hardware.install()
        self._cgroup.create()
        unshare = "setpriv", "--pdeathsig=KILL", "unshare", *_NAMESPACES, "--kill-child"
        with (self.folder / "console.log").open("a") as console:
            self._unshare = subprocess.Popen(
                self._cgroup.command(*unshare, "sh", "-ec", self._boot_script()),
                stdin=subprocess.PIPE,
                stdout=console,
                stderr=console,
                start_new_session=True,
            )
        (self._init,) = wait_until(psutil.Process(self._unshare.pid).children, "PID 1")
        (self.folder / "live").unlink(missing_ok=True)
        (self.folder / "live").symlink_to(f"/proc/{self._init.pid}/root")
        self._switch.connect(self.name, self._init.pid)
        self._unshare.stdin.close()

    def await_boot(self):
        def is_up():
            assert self.is_on, (self.folder / "console.log").read_text()
            if self._init.name() != "systemd":
                return False
            state = self.run("systemctl is-system-running --wait", check=False).stdout
            return state.strip() in ("running", "degraded")

        wait_until(is_up, f"{self.name} to boot")

    def power_off(self):
        """Cut the power: its peers hear nothing more from it, not even that a socket has closed."""
        if self.is_on:
            self._switch.disconnect(self.name)
            self._init.kill()
            self._cgroup.thaw()
            self._unshare.wait()
        wait_until(self._cgroup.remove, f"the cgroups of {self.name} to empty")

    def reboot(self):
        self.power_off()
        self.power_on()
        self.await_boot()

    def command(self, *argv):
        """Return a command line that runs `argv` on this machine, as root."""
        return self._cgroup.command("nsenter", f"--target={self._init.pid}", "--all", *argv)

    def run(self, script, user="root", check=True):
        """Run a shell script as a user who has just logged in."""
        home, venv = ("/root", "resurge") if user == "root" else (f"/shared/{user}", "train")
        become = "setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups"
        variables = f"HOME={home}", f"USER={user}", f"PATH=/opt/{venv}/bin:/usr/sbin:/usr/bin"
        shell = "/usr/bin/env", "-i", "LANG=C.UTF-8", *variables, "bash", "-ec", f"cd\n{script}"
        done = subprocess.run(
            self.command(*become, *shell),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert not (check and done.returncode), f"{self.name}: {script}\n{done.stdout}{done.stderr}"
        return done

    def path(self, name):
        """Return where the host finds a file of the running machine."""
        return Path(f"{self.folder}/live{name}")

    def processes(self):
        found = []
        for pid in self._cgroup.pids():
            with suppress(psutil.Error):
                found.append(psutil.Process(pid))
        return found

    def _boot_script(self):
        layers = ":".join(map(str, self._layers))
        lines = [
            "cat",  # until the network is there
            f"ip link set lo up; ip address add {self.address}/24 dev eth0; ip link set eth0 up",
            f"cd {self.folder}",
            f"mount -t overlay -o lowerdir={layers},upperdir=disk,workdir=work overlay root",
            "cd root",
            *(f"mount --mkdir --bind {source} {name}" for name, source in self._mounts.items()),
            "mount -t proc proc proc; mount --bind -o ro proc/sys proc/sys",
            "mount --bind hardware/boot_id proc/sys/kernel/random/boot_id",
            "mount -t sysfs -o ro sysfs sys",
            *(f"mount -t tmpfs -o mode=755 tmpfs {name}" for name in ("dev", "sys/fs/cgroup")),
            *(f"mknod -m 666 dev/{name} c {numbers}" for name, numbers in _DEVICES.items()),
            "mount --mkdir -t devpts -o newinstance,ptmxmode=666 devpts dev/pts",
            "ln -s pts/ptmx dev/ptmx",
        ]
        for controllers in self._cgroup.folders:
            point = "sys/fs/cgroup/" + (controllers.removeprefix("name=") or "unified")
            options = f"none,{controllers}" if "=" in controllers else controllers
            kind = f"cgroup -o {options}" if controllers else "cgroup2"
            lines.append(f"mount --mkdir -t {kind} cgroup {point}")
        lines += [
            "pivot_root . mnt; cd /; umount --lazy /mnt; mount --make-rshared /",
            f"exec setpriv --bounding-set={_CAPABILITIES} env -i container=lab /sbin/init",
        ]
        return "\n".join(lines)


class Switch:
    """Holds the machines' bridge in a network namespace of its own, which has no other link."""

    def __init__(self):
        script = "ip link add bridge0 up type bridge && echo up && cat"
        self._holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._holder.stdout.readline(), "the kernel has no bridges"

    def connect(self, port, pid):
        self._ip(f"link add {port} up master bridge0 type veth peer name eth0 netns {pid}")

    def disconnect(self, port):
        self._ip(f"link delete {port}")

    def close(self):
        self._holder.communicate()

    def _ip(self, words):
        enter = "nsenter", f"--target={self._holder.pid}", "--net"
        subprocess.run([*enter, "ip", *words.split()], check=True)
