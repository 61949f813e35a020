"""Real Prometheus, Alertmanager and Slurm. The GPUs and their dcgm-exporter are simulated."""

import json
import re
import time
from urllib.parse import urlencode

import pytest
import yaml
from ports import is_listening
from services import kill, program
from support import CHECKOUT
from web import TOKEN, Endpoint, ask, await_metric, scrape, secret_file

from resurge.sandbox.layout import free_ports
from resurge.site.run_watcher import wait_until
from slurm_hooks.node.api import signature

CONF = CHECKOUT / "conf"
# Those that the ledger's collector serves, once there are runs
OF_THE_LEDGER = re.compile(r"resurge_(run_|mfu_|unattended_|recover)")
# These need a lemon or idle tests, which test_fleet_tracker.py has.
OF_SUSPECTS = {"resurge_lemon_score", "resurge_oldest_node_test_age_seconds"}
N2_IS_HERE = {
    "source_labels": ["__address__"],
    "regex": "n2:(.*)",
    "replacement": "127.0.0.1:$1",
    "target_label": "__address__",
}


class Monitored:
    """Runs a controller, and an agent on n2 alone, since all nodes share one address."""

    def __init__(self, site, inbox):
        self.site, self.cluster, self.inbox, ports = site, site.cluster, inbox, free_ports()
        self.agent, self.controller, self.receiver = next(ports), next(ports), next(ports)
        self.hardware, top = self.cluster.sandbox.hardware("n2"), self.cluster.top
        urls = secret_file(top / "urls", f"json://127.0.0.1:{inbox.port}")
        self.cluster.configure(
            gpus={"max_temperature": 200},  # so that only an alert can drain a hot node
            node={"check_interval": "1s"},
            metrics={"agent_port": self.agent, "controller_port": self.controller},
            alerts={
                "token_file": secret_file(top / "token", TOKEN),
                "port": self.receiver,
                "actions": {"GpuTooHot": "cap", "Fan": "drain", "GpuNewXid": "check"},
            },
            notify={"urls_file": urls, "wait": "500ms"},
        )

    def start(self):
        script = f". {self.cluster.sandbox.folder}/n2/env; exec resurge agent"
        self.agent_process = self.site.daemons.start("agent", "/bin/sh", "-c", script)
        self.site.start_controller()
        wait_until(lambda: is_listening(self.receiver), "the controller's port for alerts", 60)

    def await_check(self):
        """Wait for a health check that has begun after this call."""
        for _ in range(2):
            now, name = time.time(), "resurge_agent_last_check_timestamp_seconds"
            wait_until(lambda: scrape(self.agent).get(name, 0) > now, "a check", 60)  # noqa: B023

    def alert(self, name, status="firing", token=TOKEN, **labels):
        alerts = [{"status": status, "labels": {"alertname": name} | labels}]
        return ask(self.receiver, "/alerts", {"alerts": alerts}, token)


@pytest.fixture
def monitored(site):
    with Endpoint() as inbox:
        yield Monitored(site, inbox)


def simulated_exporter(hardware):
    return "".join(
        f'DCGM_FI_DEV_GPU_TEMP{{gpu="{index}",pci_bus_id="00000000:{gpu["bus"]:02X}:00.0",'
        f'Hostname="n2.cluster"}} {gpu["temperature"]}\n'
        for index, gpu in enumerate(hardware.gpus())
    )


def start_monitoring(monitored, exporter):
    """Start Prometheus and Alertmanager from the shipped files, with seconds for minutes."""
    top, daemons, ports = monitored.cluster.top, monitored.site.daemons, free_ports()
    prometheus, alertmanager = next(ports), next(ports)

    def adapt(name, changes):
        text = (CONF / name).read_text()
        for pattern, replacement in changes.items():
            text, count = re.subn(pattern, str(replacement), text)
            assert count, pattern
        (top / name).write_text(text)
        return f"--config.file={top / name}"

    adapt("alert-rules.yml", {"for: 2m": "for: 1s"})
    changes = {r"(wait|p_interval): \w+": r"\1: 1s", "9482": monitored.receiver}
    daemons.start(
        "alertmanager",
        program("prometheus-alertmanager"),
        adapt("alertmanager.yml", changes | {"/etc/prometheus/resurge-token": top / "token"}),
        f"--storage.path={top}/alertmanager",
        f"--web.listen-address=127.0.0.1:{alertmanager}",
        "--cluster.listen-address=",
    )
    changes = {
        "30s": "1s",
        ":9093": f":{alertmanager}",
        ":9481": f":{monitored.controller}",
        '"n1:9480", "n2:9480"': f'"n2:{monitored.agent}"',
        '"n1:9400", "n2:9400"': f'"n2:{exporter.port}"',
        "target_label: node": f"target_label: node\n      - {json.dumps(N2_IS_HERE)}",
    }
    daemons.start(
        "prometheus",
        program("prometheus"),
        adapt("prometheus.yml", changes),
        f"--storage.tsdb.path={top}/prometheus",
        f"--web.listen-address=127.0.0.1:{prometheus}",
        "--rules.alert.resend-delay=1s",
    )
    return prometheus


def test_a_hot_gpu_fires_an_alert_that_drains_its_node_and_is_notified(monitored):
    cluster, posts = monitored.cluster, monitored.inbox.posts
    with Endpoint(lambda: simulated_exporter(monitored.hardware)) as exporter:
        prometheus = start_monitoring(monitored, exporter)
        monitored.start()
        monitored.hardware.log_xid(1, 13)
        monitored.hardware.set_gpu(2, temperature=92)
        reason = "GPU 2 (0000:3c:00) alert GpuTooHot: firing"
        assert cluster.await_drain("n2") == f"resurge: {reason}"
        wait_until(lambda: posts, "a notification")
        await_metric(monitored.controller, "resurge_nodes drained_by_resurge", 1)
        cluster.await_node_event("n2", "noted", "GPU 2")  # what it waits for
        metrics = scrape(monitored.agent)
        assert metrics["resurge_node_drained"] == metrics["resurge_node_drains_total"] == 1
        assert metrics["resurge_node_checks faulty"] == metrics["resurge_node_xids_total 13"] == 1

        cluster.configure(recovery={"cap": True})  # the simulated cap cools it
        cluster.await_node_event("n2", "returned")
        assert monitored.hardware.gpus()[2]["temperature"] == 70
        await_metric(monitored.controller, "resurge_nodes on_probation", 1)
        assert_that_prometheus_answers_the_dashboard(prometheus)

    assert [(post["title"], post["message"]) for post in posts] == [
        ("Resurge: n2 drained", f"n2: drained: {reason}")
    ]
    metrics = scrape(monitored.controller)
    assert metrics["resurge_events_total gpu_fault drained"] == 1
    assert metrics["resurge_controller_leader"] == 1
    assert time.time() - 60 < metrics["resurge_controller_last_pass_timestamp_seconds"]
    assert not any(value for name, value in metrics.items() if "resurge_trouble" in name)


def assert_that_prometheus_answers_the_dashboard(port):
    def query(expression):
        expression = expression.replace("$node", ".*").replace("$__range", "1m")
        span = {"start": time.time() - 60, "end": time.time(), "step": 1}
        status, text = ask(port, f"/api/v1/query_range?{urlencode({'query': expression} | span)}")
        assert status == 200, text
        return json.loads(text)["data"]["result"]

    panels = json.loads((CONF / "grafana-dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    answers = {expression: query(expression) for expression in queries}
    assert len(next(rows for text, rows in answers.items() if "GPU_TEMP" in text)) == 4
    rules = yaml.safe_load((CONF / "alert-rules.yml").read_text())["groups"]
    queries += [rule["expr"] for group in rules for rule in group["rules"]]
    names = set(re.findall(r"resurge_\w+", " ".join(queries))) - OF_SUSPECTS
    assert [name for name in names if not (OF_THE_LEDGER.match(name) or query(name))] == []


def test_the_controller_passes_on_only_chosen_alerts_and_only_to_slurms_nodes(monitored):
    with Endpoint(port=monitored.agent) as impostor:
        monitored.start()
        monitored.site.daemons.await_log("agent", f"{monitored.agent}")  # it cannot listen there
        long_numbers = ("n" + "9" * digits for digits in (18, 99))
        for host in ("127.0.0.1", "localhost", "n[1-4]", "n1,n2", "--help", "", *long_numbers):
            assert monitored.alert("Fan", node=host) == (200, "passed on to: no node\n")
        assert monitored.alert("NotChosen", node="n2") == (200, "passed on to: no node\n")
        assert monitored.alert("Fan", node="n2", token="a wrong token")[0] == 401
        assert ask(monitored.receiver, "/alerts", "[1")[0] == 400
        many = [
            {"status": "firing", "labels": {"alertname": "Fan", "node": f"n{n}"}} for n in range(65)
        ]
        assert ask(monitored.receiver, "/alerts", {"alerts": many})[0] == 413
        assert impostor.posts == []
        assert monitored.alert("GpuNewXid", Hostname="n2.cluster") == (200, "passed on to: n2\n")
        assert TOKEN not in str(impostor.posts[0])
    wait_until(lambda: is_listening(monitored.agent), "the agent to take its port", 60)


def test_the_agent_takes_only_fresh_signed_alerts_for_its_own_node(monitored):
    monitored.start()
    monitored.await_check()
    stale = json.dumps({"node": "n2", "time": time.time() - 3600, "alerts": []})
    assert ask(monitored.agent, "/alerts", stale)[0] == 401
    signed = signature(TOKEN.encode(), stale.encode()).decode()
    assert ask(monitored.agent, "/alerts", stale, signed)[0] == 403
    status, text = monitored.alert("Fan", node="n3")
    assert (status, "n2" in text) == (503, True)
    assert monitored.alert("GpuNewXid", node="n2")[0] == 200
    monitored.site.daemons.await_log("agent", "a check was asked for")
    monitored.await_check()
    assert monitored.cluster.drained() == []

    kill(monitored.agent_process)
    assert monitored.alert("Fan", node="n2")[0] == 503


def test_a_pause_the_breaker_and_an_admin_each_overrule_an_alert(monitored):
    cluster = monitored.cluster
    monitored.start()
    monitored.await_check()
    cluster.shell("resurge pause")
    assert monitored.alert("Fan", hostname="n2")[0] == 200
    cluster.await_node_event("n2", "observed", "paused", "node alert Fan: firing")
    cluster.slurm.update_node("n3,n4", State="DRAIN", Reason="resurge: by the test")
    cluster.shell("resurge unpause")
    await_metric(monitored.agent, "resurge_node_breaker_tripped", 1)
    monitored.alert("Fan", "resolved", node="n2")
    await_metric(monitored.agent, "resurge_node_breaker_tripped", 0)
    assert scrape(monitored.agent)["resurge_node_breaker_refusals_total"] == 1
    assert cluster.drained() == ["n3", "n4"]

    cluster.slurm.update_node("n3,n4", State="RESUME")
    monitored.alert("Fan", node="n2")
    assert cluster.await_drain("n2") == "resurge: node alert Fan: firing"
    await_metric(monitored.agent, "resurge_node_drained", 1)
    cluster.slurm.update_node("n2", State="RESUME")
    monitored.alert("Fan", node="n2")
    monitored.await_check()
    assert cluster.drained() == []
