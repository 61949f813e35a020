"""A SIMULATION: how well the lemon score finds planted lemons, beside a plain count of failures.

The servers' faults come from a real trace, whose format replay.py gives. The scoring is Resurge's
real code. The jobs, their bugs, the lemons and the tests are invented, as the constants here say.
"""

import argparse
import heapq
import itertools
import random
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from replay import DETECTABLE_FAULTS, HOST_FAULTS, Change, read_trace

from requeue.fleet.lemons import MAX_AVOIDED, LemonScores, Symptom, Workload
from slurm_hooks.core.causes import Cause

HOUR, DAY = 3600, 86400
SERVERS, USERS, LARGE = 400, 30, 64
SIZES = {1: 40, 2: 15, 4: 15, 8: 14, 16: 8, 32: 4, 64: 3, 256: 0.3}  # with their shares of jobs
LEMONS, LEMON_DAYS = 16, (0.5, 4)  # the least and the most days of work between a lemon's failures
NEW_CODE_SHARE = 0.3  # of jobs; the others repeat one of their user's three workloads
BUGGY_SHARES = 0.4, 0.05  # of those two kinds of job
RETRY_SHARE = 0.6  # of the failures of a buggy job, after which its owner just submits it again
NAMED_SHARE = 0.3  # of failures, for which a launcher names a node; for a bug, mostly rank 0's
TEST_FINDS, TEST_HOURS, REPAIR_DAYS = 0.5, 1, 3  # a named node is tested once a day


class Job(NamedTuple):
    workload: Workload
    size: int
    seconds: float
    seconds_to_bug: float = 0  # on average, if it has one
    is_returning: bool = False


class Running(NamedTuple):
    job: Job
    hosts: list[str]
    start: float


class PlainCount:
    """Names a node once `limit` jobs on it have failed within 28 days."""

    def __init__(self, limit: int) -> None:
        self.limit, self.nodes = limit, defaultdict[str, deque[float]](deque)

    @property
    def lemons(self) -> list[str]:
        return [name for name, times in self.nodes.items() if len(times) >= self.limit]

    def add_work(self, *_: object) -> None:
        pass

    def add_symptom(self, _: Workload, hosts: Sequence[str], symptom: Symptom) -> list[str]:
        for name in hosts:
            self.nodes[name].append(symptom.time)
        return [name for name in hosts if len(self.nodes[name]) == self.limit]

    def forget(self, _: object, now: float) -> None:
        for times in self.nodes.values():
            while times and times[0] < now - 28 * DAY:
                times.popleft()


@dataclass
class Outcome:
    named: set[str] = field(default_factory=set)
    days_to_detection: dict[str, float] = field(default_factory=dict)  # of the lemons among them
    tests: int = 0
    large_jobs: int = 0
    large_failures: int = 0  # by a node's fault


class Cluster:
    """Plays jobs on the servers in order of submission, each on the first nodes that are free."""

    def __init__(self, scores: LemonScores | PlainCount, seed: int) -> None:
        self.scores, self.outcome, self.now = scores, Outcome(), 0.0
        self.jobs_rng, self.rng = random.Random(f"jobs {seed}"), random.Random(f"fate {seed}")
        self.names = [f"n{number:03}" for number in range(SERVERS)]
        self.events: list[tuple[float, int, Callable[[], None]]] = []
        self.ids, self.queue = itertools.count(), deque[Job]()
        self.running, self.job_on = dict[int, Running](), dict[str, int]()
        self.out, self.to_test = Counter[str](), set[str]()
        self.lemons: dict[str, tuple[float, float]] = {}  # since when, and between failures

    def play(self, trace: list[Change], span: float) -> Outcome:
        servers = self.jobs_rng.sample(self.names, SERVERS)
        for change in trace:
            self.at(change.time, partial(self.fault, servers[change.server], change))
        for name in self.jobs_rng.sample(self.names, LEMONS):
            low, high = LEMON_DAYS
            between = low * (high / low) ** self.jobs_rng.random() * DAY
            self.lemons[name] = self.jobs_rng.uniform(0, span - 60 * DAY), between
        self.at(0, self.test_daily)
        while self.now < span:
            self.now, _, action = heapq.heappop(self.events)
            action()
            self.schedule()
        return self.outcome

    def at(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self.events, (time, next(self.ids), action))

    def new_job(self) -> Job:
        rng = self.jobs_rng
        uid, is_new = min(rng.randrange(USERS), rng.randrange(USERS)), rng.random() < NEW_CODE_SHARE
        workload = Workload(uid, str(rng.random() if is_new else rng.randrange(3)))
        (size,) = rng.choices(list(SIZES), list(SIZES.values()))
        seconds = min(rng.lognormvariate(1.6, 1.2), 72) * HOUR
        is_buggy = rng.random() < BUGGY_SHARES[not is_new]
        return Job(workload, size, seconds, is_buggy * 60 * 600 ** rng.random())  # 1 min to 10 h

    def schedule(self) -> None:
        self.test_idle_nodes()
        free = [name for name in self.names if name not in self.job_on and not self.out[name]]
        while True:
            job = self.queue.popleft() if self.queue else self.new_job()
            avoided = set(self.scores.lemons[:MAX_AVOIDED]) if job.is_returning else set()
            if len(hosts := [name for name in free if name not in avoided][: job.size]) < job.size:
                self.queue.appendleft(job)
                return
            self.start(job, hosts)
            free = [name for name in free if name not in self.job_on]

    def start(self, job: Job, hosts: list[str]) -> None:
        number, now = next(self.ids), self.now
        self.running[number] = Running(job, hosts, now)
        self.job_on.update(dict.fromkeys(hosts, number))
        self.outcome.large_jobs += job.size >= LARGE and not job.is_returning
        self.at(now + job.seconds, partial(self.end, number))
        if job.seconds_to_bug:
            self.at(now + self.rng.expovariate(1 / job.seconds_to_bug), partial(self.bug, number))
        for name in sorted(self.lemons.keys() & hosts):
            since, between = self.lemons[name]
            time = max(now, since) + self.rng.expovariate(1 / between)
            self.at(time, partial(self.interrupt, number, name, is_explained=False))

    def end(self, number: int) -> Running | None:
        if ran := self.running.pop(number, None):
            for name in ran.hosts:
                del self.job_on[name]
            hours = (self.now - ran.start) / HOUR
            self.scores.add_work(ran.job.workload, ran.hosts, hours, self.now)
        return ran

    def bug(self, number: int) -> None:
        if ran := self.end(number):
            self.report(ran, ran.hosts[0] if self.rng.random() < 0.5 else "")
            if self.rng.random() < RETRY_SHARE:
                self.queue.appendleft(ran.job._replace(is_returning=True))

    def interrupt(self, number: int, name: str, *, is_explained: bool) -> None:
        if ran := self.end(number):
            self.outcome.large_failures += ran.job.size >= LARGE
            left = ran.job.seconds - (self.now - ran.start)
            self.queue.appendleft(ran.job._replace(seconds=left, is_returning=True))
            if not is_explained:
                self.report(ran, name if self.rng.random() < 0.7 else "")

    def report(self, ran: Running, likely: str) -> None:
        is_named = self.rng.random() < NAMED_SHARE
        culprit = (likely or self.rng.choice(ran.hosts)) if is_named else ""
        symptom = Symptom(self.now, 0, Cause.UNKNOWN, culprit)
        for name in self.scores.add_symptom(ran.job.workload, ran.hosts, symptom):
            self.outcome.named.add(name)
            if self.is_lemon(name):
                days = (self.now - self.lemons[name][0]) / DAY
                self.outcome.days_to_detection.setdefault(name, days)

    def is_lemon(self, name: str) -> bool:
        return name in self.lemons and self.lemons[name][0] <= self.now

    def fault(self, name: str, change: Change) -> None:
        self.out[name] += 1 if change.is_start else -1
        if change.is_start and name in self.job_on:
            is_explained = change.kind in DETECTABLE_FAULTS + HOST_FAULTS
            self.interrupt(self.job_on[name], name, is_explained=is_explained)

    def test_daily(self) -> None:
        self.scores.forget((), self.now)
        self.to_test = set(self.scores.lemons)
        self.at(self.now + DAY, self.test_daily)

    def test_idle_nodes(self) -> None:
        for name in sorted(n for n in self.to_test if n not in self.job_on and not self.out[n]):
            self.to_test.remove(name)
            self.outcome.tests += 1
            seconds = TEST_HOURS * HOUR
            if self.is_lemon(name) and self.rng.random() < TEST_FINDS:
                seconds = REPAIR_DAYS * DAY
                del self.lemons[name]
                self.scores.nodes.pop(name, None)
            self.out[name] += 1
            self.at(self.now + seconds, partial(self.out.subtract, [name]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(1, 11))
    options = parser.parse_args()
    path = options.trace / "fault_trace.json" if options.trace.is_dir() else options.trace
    trace, span = read_trace(path, SERVERS)
    methods = {
        "no detection": partial(PlainCount, 10**9),
        **{f"{n} failures in 28 days": partial(PlainCount, n) for n in (40, 60, 80, 120)},
        "Resurge's lemon score": LemonScores,
    }
    print(f"SIMULATION: {SERVERS} servers for {span / DAY:.0f} days, with {LEMONS} planted lemons,")
    print(f"summed over {len(options.seeds)} draws. A large job has at least {LARGE} nodes.\n")
    print(f"{'':24} tests  named  precision  recall  median days  node failures a large job")
    for name, make in methods.items():
        outcomes = [Cluster(make(), seed).play(trace, span) for seed in options.seeds]
        named = sum(len(each.named) for each in outcomes)
        days = [days for each in outcomes for days in each.days_to_detection.values()]
        failures = sum(each.large_failures for each in outcomes)
        print(
            f"{name:24} {sum(each.tests for each in outcomes):5}  "
            f"{named:5}  {len(days) / max(named, 1):9.0%}  "
            f"{len(days) / LEMONS / len(outcomes):6.0%}  {statistics.median(days or [0]):11.1f}  "
            f"{failures / sum(each.large_jobs for each in outcomes):.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
