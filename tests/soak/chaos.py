"""Every kind of fault. Each says what it did, or returns None if it found nothing to strike."""

import os
import signal
import time
from contextlib import ExitStack, suppress

import psutil
from outages import can_lose_mounts, lost_mount
from services import kill

from resurge.sandbox.faults import inject, repair
from resurge.sandbox.layout import NODES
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
    "damage_checkpoint": 2,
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
_MOST_NODES_OUT = 2


class Mischief:
    def __init__(self, stage, dice):
        self.stage, self.dice, self.run = stage, dice, None
        self.sick = set()  # the nodes that may be out of service
        self.damaged = []  # (run, time, step)
        self._spoilt = set()  # their manifests, since a step that is saved again is whole
        self.broken = []  # (node, time)
        self.buggy, self.cancelled = [], []  # runs
        # What the run cannot go on without, and what it can
        self._mend_first, self._mend_later = [], []

    def mend_what_blocks(self):
        while self._mend_first:
            self._mend_first.pop()()

    def mend_all(self):
        self.mend_what_blocks()
        while self._mend_later:
            self._mend_later.pop()()

    def kill_worker(self):
        return self._signal("worker-", signal.SIGKILL)

    def hang_worker(self):
        return self._signal("worker-", signal.SIGSTOP)

    def kill_launcher(self):
        return self._signal("resurge", signal.SIGKILL)

    def kill_job_on_node(self):
        """As a cgroup does that kills all its processes together."""
        if not (node := self._await_process("worker-")[0]):
            return None
        for process in self.stage.sandbox.machine(node).processes():
            with suppress(psutil.Error):
                if process.cwd() == str(self.run.folder) and process.name() != "slurmstepd":
                    process.kill()
        return f"on {node}"

    def xid_79(self):
        return self._break_node("xid:79")

    def other_hardware(self):
        return self._break_node(self.dice.choice(_HARDWARE))

    def power_off(self):
        return self._break_node("power-off")

    def preempt(self):
        if not (job := self._await_job()):
            return None
        where = [f"--nodelist={self.dice.choice(job.hosts)}", "--exclusive", "--output=/dev/null"]
        urgent = self.run.command("sbatch", "--parsable", "-purgent", *where, "--wrap=sleep 1")
        self._mend_first.append(lambda: self.run.command("scancel", urgent.strip()))

        def is_settled():
            now = self.stage.slurm.job(job.id)
            is_lost = self.sick.intersection(job.hosts)
            return is_lost or now.preempted or not now.running or now.attempt != job.attempt

        self.run.wait(is_settled, "the preemption")
        return f"job {job.id}"

    def damage_checkpoint(self):
        """Between two attempts, or a newer one would soon take its place."""
        if not (job := self._await_job()) or self._is_disk_full():
            return None
        self.stage.cluster.shell(f"scancel --signal=USR1 {job.id}", check=False)
        self.run.wait(lambda: not self.stage.job_processes("worker-", "resurge"), "it to leave")
        manifests = self.run.folder.glob("runs/sums/step_*[0-9]/manifest.json")
        whole = [path.parent for path in manifests if path.read_text() not in self._spoilt]
        steps = sorted(int(folder.name.removeprefix("step_")) for folder in whole)
        if len(steps) < 2 or self.run.has_finished:
            return "(it only left, as there was no checkpoint to spare)"
        files = sorted((self.run.folder / f"runs/sums/step_{steps[-1]}").glob("*.distcp"))
        victim = self.dice.choice([path for path in files if path.stat().st_size])
        content, owner = bytearray(victim.read_bytes()), victim.stat().st_uid
        victim.unlink()  # it may be a hard link to an older checkpoint's
        if (how := self.dice.choice(["flipped", "cut", "deleted"])) != "deleted":
            content[self.dice.randrange(len(content))] ^= 1
            victim.write_bytes(content if how == "flipped" else content[: len(content) // 2])
            os.chown(victim, owner, -1)
        self._spoilt.add(victim.with_name("manifest.json").read_text())
        self.damaged.append((self.run, time.time(), steps[-1]))
        return f"step {steps[-1]}: {victim.name} {how}"

    def server_outage(self):
        server = self.stage.data_server
        server.status = self.dice.choice([429, 500, 503])
        self._mend_first.append(lambda: setattr(server, "status", 200))
        return f"HTTP {server.status}, {self._let_it_last()}"

    def mount_outage(self):
        if not can_lose_mounts():
            return None
        (outage := ExitStack()).enter_context(lost_mount(self.stage.data_file.parent))
        self._mend_first.append(outage.close)
        return f"under the data, {self._let_it_last()}"

    def oom_kill(self):
        """One worker fills its node's cgroup. Twice at one step would rightly stop the run."""
        last = self.run.history.last(Kind.SAVED, Kind.RESTARTED, Kind.INTERRUPTED, Kind.STARTED)
        if not (self.stage.has_cgroups and last.kind is Kind.SAVED) or self._is_disk_full():
            return None
        (order := self.stage.data_file.parents[1] / "leak").touch()
        with suppress(ResurgeError):  # the run may be on its way out
            self.run.wait(lambda: not order.exists() or self.run.has_finished, "the leak", 20)
        with suppress(FileNotFoundError):
            order.unlink()
            return None
        return "by a leak"

    def fill_disk(self):
        if not self.stage.has_own_disk or self._is_disk_full():
            return None
        ballast = self.stage.disk / "ballast"
        with suppress(OSError), ballast.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(1 << 16))
        self._mend_first.append(ballast.unlink)
        return "checkpoints, record, logs and ledgers"

    def kill_redis(self):
        if self.stage.redis.process.poll() is not None:
            return None
        kill(self.stage.redis.process)
        self._mend_later.append(self.stage.redis.start)
        return "with all that it held"

    def kill_controllers(self):
        if not (alive := sorted(self.stage.controllers)):
            return None
        for name in (victims := self.dice.sample(alive, self.dice.randint(1, len(alive)))):
            self.stage.kill_controller(name)
        mending = self._mend_later if self.stage.controllers else self._mend_first
        mending.append(self.stage.start_controllers)
        return " and ".join(victims)

    def restart_slurmctld(self):
        self.stage.stop_slurmctld()
        self.stage.start_slurmctld()
        return "with its state"

    def noisy_xid(self):
        fault = self.dice.choice(["xid:13", "xid:31", "xid:43", "xid:45"])
        return inject(self.stage.sandbox, self.dice.choice(NODES), fault)

    def buggy_job(self):
        return self._side_job(self.buggy, "exit 1")

    def cancelled_job(self):
        how = self.dice.choice(["scancel", "resurge cancel"])
        return self._side_job(self.cancelled, f"{how} $SLURM_JOB_ID; sleep 20; exit 75")

    def admins_drain(self):
        """A fault follows, and then a repair. Neither may touch the admin's reason."""
        slurm = self.stage.slurm
        idle = [n.name for n in slurm.nodes().values() if n.states == {"idle"}]
        if len(self.sick) >= _MOST_NODES_OUT or not (idle := sorted(set(idle) - self.sick)):
            return None
        self.sick.add(node := self.dice.choice(idle))
        slurm.update_node(node, State="DRAIN", Reason=ADMINS_REASON)
        inject(self.stage.sandbox, node, "xid:48")

        def resume():
            repair(self.stage.sandbox, node)
            assert slurm.node(node).reason == ADMINS_REASON
            slurm.update_node(node, State="RESUME")

        self._mend_later.append(resume)
        return node

    def forget_the_healed(self):
        nodes = self.stage.slurm.nodes()
        self.sick = {
            name
            for name in self.sick
            if self._mend_later or not nodes[name].states <= {"idle", "mixed", "allocated"}
        }

    def _let_it_last(self):
        """Some outages outlast the wait in place. One in a recovery may meet no worker at all."""
        seconds = self.dice.choice([2, 5, 25])
        time.sleep(seconds)
        return f"for {seconds} s and on"

    def _side_job(self, its_kind, script):
        if self._is_disk_full():
            return None
        side = type(self.run)(self.stage, f"side-{len(self.buggy + self.cancelled)}")
        side.sbatch(f"--wrap={script}")
        its_kind.append(side)
        return script

    def _break_node(self, fault):
        if not (job := self._await_job()) or len(self.sick) >= _MOST_NODES_OUT:
            return None
        if not (hosts := sorted(set(job.hosts) - self.sick)):
            return None
        self.sick.add(node := self.dice.choice(hosts))
        self.broken.append((node, time.time()))
        said = inject(self.stage.sandbox, node, fault, self.dice.randrange(2))
        if fault != "power-off":
            self.run.wait(lambda: self.stage.slurm.node(node).drained_by_resurge, "the drain")
        self._mend_later.append(lambda: repair(self.stage.sandbox, node))
        return said

    def _signal(self, name, number):
        node, process = self._await_process(name)
        with suppress(psutil.Error, AttributeError):
            said = f"{process.name()} on {node}"
            process.send_signal(number)
            return said
        return None

    def _await_process(self, name):
        """During a recovery this is one that has only just started."""
        found = self._await(lambda: self.stage.job_processes(name))
        return self.dice.choice(found) if found else (None, None)

    def _await_job(self):
        def running():
            job = self.stage.slurm.job(self.run.history.jobs[-1])
            has_started = self.run.history.last(Kind.STARTED, attempt=job.attempt)
            return job if job.running and has_started else None

        return self._await(running)

    def _await(self, look):
        if not self.run.has_finished and (found := look()):
            return found
        self.mend_what_blocks()
        self.run.wait(lambda: look() or self.run.has_finished, "something to strike", 300)
        return None if self.run.has_finished else look()

    def _is_disk_full(self):
        return (self.stage.disk / "ballast").exists()
