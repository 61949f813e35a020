"""The report's figures, against times that the script and the test take for themselves."""

import json
import time
from itertools import pairwise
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
        with open("times", "a") as times:
            print(os.getpid(), step, time.time(), file=times)
        checkpointer.step()
        if step == 17 and not os.path.exists("crashed"):
            open("crashed", "w")
            time.sleep(2)
            os.kill(os.getpid(), 9)
        if os.path.exists("finish"):
            break
"""
SLACK = 0.7  # between the script's reading of the clock and Resurge's, on a busy machine


@pytest.mark.long
def test_the_report_matches_the_clock(start_site):
    site = start_site(bare=False)
    cluster, port = site.cluster, next(free_ports())
    site.start_controller(controller={"follow_interval": "2s"}, metrics={"controller_port": port})
    (cluster.work / "timed.py").write_text(SCRIPT)

    def starts():
        path, found = cluster.work / "times", {}
        for pid, step, when in map(str.split, path.read_text().splitlines()):
            found.setdefault(pid, []).append((int(step), float(when)))
        return list(found.values())

    (cluster.work / "times").touch()
    job = cluster.submit("srun resurge run --peak-tflops=1 timed.py", "--gpus=1 -J '<b>'")
    wait_until(lambda: len(starts()) > 1 and len(starts()[1]) > 12, "a restart", 150)

    def scrape():
        text = urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
        return text if "resurge_run_mfu_ratio{" in text and "resurge_recoveries{" in text else ""

    age = wait_until(scrape, "the run's metrics").split("resurge_run_checkpoint_age_seconds{")[1]
    assert 0 <= float(age.split()[1]) < time.time() - starts()[0][0][1]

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
        assert gap == pytest.approx(after[0][1] - before[-1][1], abs=SLACK)
        step = (before[-1][1] - before[0][1]) / (len(before) - 1)
        redone = before[-1][0] - after[0][0] + 1
        assert found["lost_work"] == pytest.approx(redone * step, abs=SLACK)
    assert crash["detection"] >= 2
    assert crash["queue"] == fault["lost_work"] == 0
    jobs = [cluster.slurm.job(number) for number in (job, successor)]
    assert 0 < fault["queue"] <= jobs[1].start_time - steps[1][-1][1]

    seconds = {use: hours * 3600 for use, hours in own["gpu_hours"].items()}
    stepping = sum(start[-1][1] - start[0][1] for start in steps)
    measured = seconds["training"] + seconds["saving"] + seconds["lost_work"]
    assert measured == pytest.approx(stepping, abs=3 * SLACK)
    assert seconds["unknown"] == 0
    assert sum(seconds.values()) <= sum(job.end_time + 1 - job.start_time for job in jobs)
    mean_step = stepping / sum(len(start) - 1 for start in steps)
    assert own["objectives"]["mfu"]["value"] == pytest.approx(0.1 / mean_step, rel=0.2)

    wait_until(lambda: report("")["runs"][0]["state"] == "finished", "the ledger")
    everyone = report("")
    assert everyone["runs"][0]["interruptions"] == run["interruptions"]
    assert [(node["drains"], node["failures"]) for node in everyone["worst_nodes"]] == [(1, 2)]
