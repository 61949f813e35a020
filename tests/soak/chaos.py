"""Injects the soak's faults."""

import os
import re
import signal
import time
from contextlib import ExitStack, suppress
from string import digits

import psutil
from peer_copies import freeze_during_copy
from processes import those

from resurge.sandbox.faults import inject, repair
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Kind

# How often each comes up in a round of them all. Those that take long are rare.
HARMFUL = {
    "kill_worker": 4,
    "kill_launcher": 2,
    "kill_job_on_node": 1,
    "hang_worker": 2,
    "xid_79": 2,
    "other_hardware": 2,
    "preempt": 2,
    "power_off": 1,
    "power_off_during_copy": 1,
    "power_off_twice": 1,
    "corrupt_checkpoint": 2,
    "server_outage": 2,
    "mount_outage": 2,
    "oom_kill": 2,
}
# Alone, none of these may disturb the run.
HARMLESS = {
    "fill_disk": 2,
    "kill_redis": 1,
    "kill_controllers": 2,
    "restart_slurmctld": 1,
    "noisy_xid": 1,
    "buggy_job": 1,
    "cancelled_job": 1,
    "admins_drain": 1,
}
ADMINS_REASON = "the admin's own"
_HARDWARE = ("xid:94", "xid:48", "xid:119", "lost", "nvlink", "nvswitch", "ib-down", "ecc", "hot")
_MAX_NODES_OUT = 2


def job_processes(site, *names):
    """Return (node, process) pairs. `names` leave out the number that ends a worker's name."""

    def is_wanted(process):
        return process.name().rstrip(digits) in names

    on = site.sandbox.machine
    return [(node, p) for node in site.nodes for p in those(on(node).processes(), is_wanted)]


class Chaos:
    """Has a method for each fault, which describes what it did, or returns None if it could not."""

    def __init__(self, site, rng):
        self.site, self.rng, self.run = site, rng, None
        self.faulty_nodes = set()  # the nodes that may be out of service
        self.corrupted = []  # (run, time, step)
        self._corrupt_manifests = set()  # since a step that is saved again is valid
        self.broken = []  # (node, time)
        self.buggy, self.cancelled = [], []  # runs
        # The repairs that the run needs in order to go on, and the others
        self._blocking_repairs, self._other_repairs = [], []

    def repair_blocking(self):
        while self._blocking_repairs:
            self._blocking_repairs.pop()()

    def repair_all(self):
        self.repair_blocking()
        while self._other_repairs:
            self._other_repairs.pop()()

    def kill_worker(self):
        return self._signal("worker-", signal.SIGKILL)

    def hang_worker(self):
        return self._signal("worker-", signal.SIGSTOP)

    def kill_launcher(self):
        return self._signal("resurge", signal.SIGKILL)

    def kill_job_on_node(self):
        """Kill all of the job on one node, as a cgroup may."""
        if not (node := self._await_process("worker-")[0]):
            return None
        for process in self.site.sandbox.machine(node).processes():
            with suppress(psutil.Error):
                if process.cwd() == self.run.work_dir and process.name() != "slurmstepd":
                    process.kill()
        return f"on {node}"

    def xid_79(self):
        return self._break_node("xid:79")

    def other_hardware(self):
        return self._break_node(self.rng.choice(_HARDWARE))

    def power_off(self):
        return self._break_node("power-off")

    def power_off_during_copy(self):
        """Power off the second node, while the first is copying its snapshot."""
        with suppress(psutil.Error, OSError):  # an earlier fault may be ending them
            if len(launchers := self._training_launchers()) == 2:
                (_, partner), (node, source) = launchers
                if freeze_during_copy(source, partner, timeout=15):
                    if description := self._break_node("power-off", node):
                        return description
                    source.resume()
        return None

    def power_off_twice(self):
        """Power off the second node, and then the spare that is taking its place."""
        if self.faulty_nodes or len(launchers := self._training_launchers()) != 2:
            return None
        began, (node, _) = time.time(), launchers[1]
        if not (first := self._break_node("power-off", node)):
            return None

        def reaction():
            last = self.run.history.last(Kind.RESTARTED, Kind.INTERRUPTED, Kind.FINISHED)
            return last if last and last.time > began else None

        self.run.wait(reaction, "the recovery")
        if not (spare := re.match(r"restarted with .*, ([\w.-]+): ", reaction().reason)):
            return first
        return f"{first}; then {self._break_node('power-off', spare[1])}"

    def preempt(self):
        if not (job := self._await_job()):
            return None
        where = [f"--nodelist={self.rng.choice(job.hosts)}", "--exclusive", "--output=/dev/null"]
        urgent = self.run.command("sbatch", "--parsable", "-purgent", *where, "--wrap=sleep 1")
        self._blocking_repairs.append(lambda: self.run.command("scancel", urgent.strip()))

        def is_settled():
            now = self.site.slurm.job(job.id)
            is_lost = self.faulty_nodes.intersection(job.hosts)
            return is_lost or now.preempted or not now.running or now.attempt != job.attempt

        self.run.wait(is_settled, "the preemption")
        return f"job {job.id}"

    def corrupt_checkpoint(self):
        """Corrupt the newest between two attempts, or a newer one would soon take its place."""
        if not (job := self._await_job()) or self._is_disk_full():
            return None
        self.site.shell(f"scancel --signal=USR1 {job.id} || true")
        self.run.wait(lambda: not job_processes(self.site, "worker-", "resurge"), "it to exit")
        manifests = self.run.folder.glob("runs/sums/step_*[0-9]/manifest.json")
        valid = [
            path.parent for path in manifests if path.read_text() not in self._corrupt_manifests
        ]
        steps = sorted(int(folder.name.removeprefix("step_")) for folder in valid)
        if len(steps) < 2 or self.run.has_finished:
            return "(it only exited, as there was no checkpoint to spare)"
        files = sorted((self.run.folder / f"runs/sums/step_{steps[-1]}").glob("*.distcp"))
        victim = self.rng.choice([path for path in files if path.stat().st_size])
        content, owner = bytearray(victim.read_bytes()), victim.stat().st_uid
        victim.unlink()  # it may be a hard link to an older checkpoint's
        if (how := self.rng.choice(["flipped", "cut", "deleted"])) != "deleted":
            content[self.rng.randrange(len(content))] ^= 1
            victim.write_bytes(content if how == "flipped" else content[: len(content) // 2])
            os.chown(victim, owner, -1)
        self._corrupt_manifests.add(victim.with_name("manifest.json").read_text())
        self.corrupted.append((self.run, time.time(), steps[-1]))
        return f"step {steps[-1]}: {victim.name} {how}"

    def server_outage(self):
        self.site.set_server_status(status := self.rng.choice([429, 500, 503]))
        self._blocking_repairs.append(lambda: self.site.set_server_status(200))
        return f"HTTP {status}, {self._sleep_through_outage()}"

    def mount_outage(self):
        if not self.site.can_lose_mounts:
            return None
        (outage := ExitStack()).enter_context(self.site.lost_data_mount())
        self._blocking_repairs.append(outage.close)
        return f"under the data, {self._sleep_through_outage()}"

    def oom_kill(self):
        """Have one worker fill its node's cgroup. Twice at one step would rightly stop the run."""
        last = self.run.history.last(Kind.SAVED, Kind.RESTARTED, Kind.INTERRUPTED, Kind.STARTED)
        if not (self.site.has_cgroups and last.kind is Kind.SAVED) or self._is_disk_full():
            return None
        (trigger := self.site.leak_trigger).touch()
        with suppress(ResurgeError):  # the run may be on its way out
            self.run.wait(lambda: not trigger.exists() or self.run.has_finished, "the leak", 20)
        with suppress(FileNotFoundError):
            trigger.unlink()
            return None
        return "by a leak"

    def fill_disk(self):
        if not self.site.has_own_disk or self._is_disk_full():
            return None
        filler = self.site.disk / "filler"
        with suppress(OSError), filler.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(1 << 16))
        self._blocking_repairs.append(filler.unlink)
        return "checkpoints, record, logs and ledgers"

    def kill_redis(self):
        if not self.site.kill_redis():
            return None
        self._other_repairs.append(self.site.start_redis)
        return "with all that it held"

    def kill_controllers(self):
        if not (alive := sorted(self.site.controllers)):
            return None
        for name in (victims := self.rng.sample(alive, self.rng.randint(1, len(alive)))):
            self.site.kill_controller(name)
        repairs = self._other_repairs if self.site.controllers else self._blocking_repairs
        repairs.append(self.site.start_controllers)
        return " and ".join(victims)

    def restart_slurmctld(self):
        self.site.restart_slurmctld()
        return "with its state"

    def noisy_xid(self):
        fault = self.rng.choice(["xid:13", "xid:31", "xid:43", "xid:45"])
        return inject(self.site.sandbox, self.rng.choice(self.site.nodes), fault)

    def buggy_job(self):
        return self._side_job(self.buggy, "exit 1")

    def cancelled_job(self):
        how = self.rng.choice(["scancel", "resurge cancel"])
        return self._side_job(self.cancelled, f"{how} $SLURM_JOB_ID; sleep 20; exit 75")

    def admins_drain(self):
        """Drain a node, then break and repair it. Neither may touch the admin's reason."""
        slurm = self.site.slurm
        idle = {n.name for n in slurm.nodes().values() if n.states == {"idle"}} - self.faulty_nodes
        if len(self.faulty_nodes) >= _MAX_NODES_OUT or not idle:
            return None
        self.faulty_nodes.add(node := self.rng.choice(sorted(idle)))
        slurm.update_node(node, State="DRAIN", Reason=ADMINS_REASON)
        inject(self.site.sandbox, node, "xid:48")

        def resume():
            repair(self.site.sandbox, node)
            assert slurm.node(node).reason == ADMINS_REASON
            slurm.update_node(node, State="RESUME")

        self._other_repairs.append(resume)
        return node

    def forget_healthy_nodes(self):
        nodes = self.site.slurm.nodes()
        self.faulty_nodes = {
            name
            for name in self.faulty_nodes
            if self._other_repairs or not nodes[name].states <= {"idle", "mixed", "allocated"}
        }

    def _sleep_through_outage(self):
        """Some outages outlast the wait in place. One in a recovery may meet no worker at all."""
        seconds = self.rng.choice([2, 5, 25])
        time.sleep(seconds)
        return f"for {seconds} s and on"

    def _side_job(self, runs, script):
        if self._is_disk_full():
            return None
        side = type(self.run)(self.site, f"side-{len(self.buggy + self.cancelled)}")
        side.sbatch(f"--wrap={script}")
        runs.append(side)
        return script

    def _training_launchers(self):
        """Return (node, launcher) for each node that trains, if the run's job has spares."""
        workers = dict(job_processes(self.site, "worker-")) if self.run.spares else {}
        with suppress(psutil.Error, AttributeError):
            return [(node, worker.parent().parent()) for node, worker in workers.items()]
        return []

    def _break_node(self, fault, node=None):
        if not (job := self._await_job()) or len(self.faulty_nodes) >= _MAX_NODES_OUT:
            return None
        if not (hosts := sorted(set(job.hosts) - self.faulty_nodes)):
            return None
        self.faulty_nodes.add(node := node or self.rng.choice(hosts))
        self.broken.append((node, time.time()))
        description = inject(self.site.sandbox, node, fault, self.rng.randrange(2))
        if fault != "power-off":
            self.run.wait(lambda: self.site.slurm.node(node).drained_by_resurge, "the drain")
        self._other_repairs.append(lambda: repair(self.site.sandbox, node))
        return description

    def _signal(self, name, number):
        node, process = self._await_process(name)
        with suppress(psutil.Error, AttributeError):
            description = f"{process.name()} on {node}"
            process.send_signal(number)
            return description
        return None

    def _await_process(self, name):
        """Pick a process of the job. During a recovery it has only just started."""
        found = self._await(lambda: job_processes(self.site, name))
        return self.rng.choice(found) if found else (None, None)

    def _await_job(self):
        def running():
            job = self.site.slurm.job(self.run.history.jobs[-1])
            has_started = self.run.history.last(Kind.STARTED, attempt=job.attempt)
            return job if job.running and has_started else None

        return self._await(running)

    def _await(self, poll):
        if not self.run.has_finished and (found := poll()):
            return found
        self.repair_blocking()
        self.run.wait(lambda: poll() or self.run.has_finished, "a target for the fault", 300)
        return None if self.run.has_finished else poll()

    def _is_disk_full(self):
        return (self.site.disk / "filler").exists()
