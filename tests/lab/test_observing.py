"""A week in observe mode, reviewed as docs/admins.md says. Six days of it are simulated."""

import json

import pytest
from observing import past_week, would_be_drains

from resurge.sandbox.faults import inject
from resurge.site.run_watcher import wait_until

pytestmark = pytest.mark.lab

REDIS = "redis-server --bind 10.77.0.10 --requirepass lab --save '' --dir /tmp"


@pytest.mark.parametrize("has_redis", [False, True], ids=["without Redis", "with Redis"])
def test_a_week_of_would_be_drains_shows_on_the_head(boot, has_redis):
    lab = boot().install(mode="observe")
    if has_redis:
        lab.head.run(f"systemd-run --unit=lab-redis {REDIS}")
        lab.on_each("umask 077; echo lab >/etc/resurge/redis-password")
        password_file = "/etc/resurge/redis-password"
        lab.configure(redis={"url": "redis://head:6379", "password_file": password_file})
        lab.on_each("systemctl try-restart resurge-agent resurge-controller")
    gpu2 = lab.machine("gpu2")
    (lab.scratch / "week").write_bytes(past_week("gpu2"))
    gpu2.run("cd /var/lib; mkdir -p resurge/gpu2; cat /scratch/week >>resurge/gpu2/events.jsonl")
    for node in ("gpu2", "gpu3"):
        inject(lab, node, "xid:48")

    def shows_the_week(machine, *user):
        report = json.loads(machine.run("resurge nodes --json", *user).stdout)
        return would_be_drains(report) == {"gpu2": [1, 6], "gpu3": [1]}

    wait_until(lambda: shows_the_week(lab.head), "the week on the head")
    assert "8 would-be drains in the last 7 days: gpu[2-3]" in lab.head.run("resurge nodes").stdout
    assert shows_the_week(lab.login, "bob")
    assert "faulty: GPU 0" in lab.head.run("resurge why gpu2").stdout
    if has_redis:
        wait_until(lambda: " observed " in lab.head.run("resurge why gpu2").stdout, "its events")
    lab.await_idle()

    warnings = gpu2.run("journalctl -t resurge -p warning").stdout
    assert "would drain it" in warnings and "the agent of gpu2" not in warnings
    assert "the agent of gpu2" in gpu2.run("journalctl -t resurge -u resurge-agent").stdout
    assert "the controller is watching" in lab.head.run("journalctl -t resurge").stdout
