"""The report's numbers, against the times that the script reads before and after each step()."""

import json
import time
from itertools import pairwise
from typing import NamedTuple
from urllib.request import urlopen

import pytest

from resurge.sandbox.layout import free_ports
from resurge.site.run_watcher import wait_until

SCRIPT = """
import os, time
from resurge import Checkpointer

with Checkpointer("run", {"state": {}}, every=10, flops_per_step=1e11) as checkpointer:
    for step in range(checkpointer.restore() + 1, 10**6):
        time.sleep(0.2)
        entered = time.time()
        try:
            checkpointer.step()
        finally:
            with open("times", "a") as times:
                print(os.getpid(), step, entered, time.time(), file=times)
        if step == 17 and not os.path.exists("crashed"):
            open("crashed", "w")
            time.sleep(2)
            os.kill(os.getpid(), 9)
        if os.path.exists("finish"):
            break
"""


class Step(NamedTuple):
    """Resurge reads the clock inside step(), so between these two times, whatever the load."""

    number: int
    entered: float
    returned: float


def bounds(first, last):
    """Return the least and the most seconds that Resurge can have measured between two steps."""
    return last.entered - first.returned, last.returned - first.entered


@pytest.mark.long
def test_the_report_matches_the_clock(start_site):
    site = start_site(bare=False)
    cluster, port = site.cluster, next(free_ports())
    site.start_controller(controller={"follow_interval": "2s"}, metrics={"controller_port": port})
    (cluster.work / "timed.py").write_text(SCRIPT)

    def starts():
        """Return the steps of each worker that has run."""
        path, found = cluster.work / "times", {}
        for pid, step, *times in map(str.split, path.read_text().split("\n")[:-1]):
            found.setdefault(pid, []).append(Step(int(step), *map(float, times)))
        return list(found.values())

    (cluster.work / "times").touch()
    job = cluster.submit("srun resurge run --peak-tflops=1 timed.py", "--gpus=1 -J '<b>'")
    wait_until(lambda: len(starts()) > 1 and len(starts()[1]) > 12, "a restart", 150)

    def scrape():
        text = urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
        return text if "resurge_run_mfu_ratio{" in text and "resurge_recoveries{" in text else ""

    age = wait_until(scrape, "the run's metrics").split("resurge_run_checkpoint_age_seconds{")[1]
    assert 0 <= float(age.split()[1]) < time.time() - starts()[0][0].entered

    cluster.inject(cluster.nodes_of(job)[0], "ib-down")
    successor = cluster.await_events("resubmitted")["figures"]["successor"]
    wait_until(lambda: len(starts()) > 2 and len(starts()[2]) > 2, "the successor", 150)
    cluster.finish()

    def report(words):
        return json.loads(cluster.shell(f"resurge report --json {words}").stdout)

    own = report(job)
    (run,), steps = own["runs"], starts()
    crash, fault = run["interruptions"]
    assert (run["name"], run["jobs"], fault["kind"]) == ("<b>", [job, successor], "network")
    for found, (before, after) in zip((crash, fault), pairwise(steps), strict=True):
        gap = found["detection"] + found["queue"] + found["restart"]
        least, most = bounds(before[-1], after[0])
        assert least <= gap <= most
        redone = before[-1].number - after[0].number + 1
        least, most = zip(*(bounds(*pair) for pair in pairwise(before)), strict=True)
        assert redone * min(least) <= found["lost_work"] <= redone * max(most)
    assert crash["detection"] >= 2
    assert crash["queue"] == fault["lost_work"] == 0
    jobs = [cluster.slurm.job(number) for number in (job, successor)]
    assert 0 < fault["queue"] <= jobs[1].start_time - steps[1][-1].entered

    seconds = {use: hours * 3600 for use, hours in own["gpu_hours"].items()}
    least, most = map(sum, zip(*(bounds(start[0], start[-1]) for start in steps), strict=True))
    measured = seconds["training"] + seconds["saving"] + seconds["lost_work"]
    assert least <= measured <= most
    assert seconds["unknown"] == 0
    assert sum(seconds.values()) <= sum(job.end_time + 1 - job.start_time for job in jobs)
    mean_step = (least + most) / 2 / sum(len(start) - 1 for start in steps)
    assert own["objectives"]["mfu"]["value"] == pytest.approx(0.1 / mean_step, rel=0.2)

    wait_until(lambda: report("")["runs"][0]["state"] == "finished", "the ledger")
    everyone = report("")
    assert everyone["runs"][0]["interruptions"] == run["interruptions"]
    assert [(node["drains"], node["failures"]) for node in everyone["worst_nodes"]] == [(1, 2)]
