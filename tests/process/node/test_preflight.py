"""`resurge preflight` on one machine, its scouts, and its judges."""

import os
import subprocess

import psutil
import pytest
from processes import living
from support import assert_one_line_error

from resurge.preflight import evaluate
from resurge.preflight.protocol import (
    Check,
    GpuAllocation,
    MountInfo,
    NodeEnvironment,
    RunnerReply,
    RunnerRequest,
)
from resurge.preflight.report import make_report
from resurge.preflight.results import GroupResult, PreflightOptions, Results, group_result
from resurge.preflight.runner_pool import RunnerPool, allocated_gpus, local_runner
from resurge.preflight.settings import chosen_interfaces, judge_alert_routing
from slurm_hooks.core.config import Config, NotifyConfig
from slurm_hooks.core.findings import Finding, Verdict
from slurm_hooks.core.hostlist import expand, host_list
from slurm_hooks.health.probes import Measurement

INTERFACES = {"lo": ["127.0.0.1/8"], "eth0": ["10.0.0.2/24"], "eth01": ["10.1.0.2/16"]}


def test_one_machine_passes_without_slurm_whatever_the_advice(node, tmp_path):
    node.hardware.write_gpus([])
    node.configure(node={"address": "127.0.0.1"})
    (folder := tmp_path / "runs").mkdir()

    done = node.command("preflight", folder / "gpt", "--state-size=2 MiB", "--every=10m")

    assert done.returncode == 0, done.stdout + done.stderr
    for words in ("written and restored", "a save of 2.1 MB", "no controller", "docs/runbooks"):
        assert words in done.stdout
    assert done.stdout.endswith("n1: warning\n")
    assert not list(folder.iterdir())

    (folder / "file").touch()
    assert_one_line_error(node.command("preflight", folder / "file"), "cannot write in", "file")
    assert "such as 700GB" in node.command("preflight", "--state-size=700").stderr


def test_a_preflight_that_is_broken_off_leaves_nothing(node, tmp_path):
    os.mkfifo(started := tmp_path / "started")
    node.configure(dcgm={"command": node.script("slow", f"echo $$ >{started}; exec sleep 600")})
    (folder := tmp_path / "runs").mkdir()
    argv = ["resurge", "preflight", folder, f"--config={node.folder}/resurge.yaml"]
    with subprocess.Popen(argv, env=os.environ | node.environment) as preflight:
        diagnosis = psutil.Process(int(started.read_text()))
        assert list(folder.iterdir())
        preflight.terminate()
    assert not list(folder.iterdir())
    assert not living([diagnosis])


def test_a_scout_that_hangs_or_dies_is_named_and_the_others_go_on(node, tmp_path):
    node.hardware.write_gpus(node.hardware.gpus()[2:])  # as a cgroup shows a half of the node
    node.configure(node={"gpus": 4})
    (post,) = local_runner(Config()).values()
    settings = {"RESURGE_CONFIG": f"{node.folder}/resurge.yaml", "SLURM_JOB_ID": "7"}
    post = post._replace(environment=post.environment | node.environment | settings)
    broken = post._replace(environment=post.environment | {"RESURGE_CONFIG": f"{tmp_path}/none"})
    stopped = post._replace(argv=["sh", "-c", 'kill -STOP $$; exec "$@"', "-", *post.argv])

    def ask(trial, *nodes, seconds=300):
        return crew.request(
            dict.fromkeys(nodes, RunnerRequest(trial, 60, GpuAllocation(2, 4), str(tmp_path))),
            seconds,
        )

    crew, before = RunnerPool(), set(psutil.Process().children())
    crew.start({"well": post, "broken": broken, "stopped": stopped})
    scouts = set(psutil.Process().children()) - before
    try:
        assert not ask(Check.HARDWARE, "stopped", seconds=0.1)
        replies = ask(Check.HARDWARE, "well", "broken", "stopped")
        (diagnosis,) = ask(Check.DCGM, "well")["well"].findings
    finally:
        crew.close()

    assert list(replies) == ["well"]
    assert {found.verdict for found in replies["well"].findings} == {Verdict.HEALTHY}
    assert "which of its GPUs are the job's" in diagnosis.reading  # and so it loads no other's
    assert crew.lost["stopped"] == "no answer in 0.1 s, during the hardware check"
    assert "cannot read the config file" in crew.lost["broken"]
    assert not psutil.wait_procs(scouts, timeout=60)[1]


def try_pairs(nodes, outcome):
    outcomes = []
    for number in range(evaluate.ROUNDS):
        chosen = evaluate.choose_pairs(number, nodes, outcomes)
        busy = [node for pair in chosen for node in pair]
        assert len(busy) == len(set(busy))
        outcomes += [outcome(tuple(pair)) for pair in chosen]
    return outcomes


def fleet(count=4, speeds=(), outcome=lambda pair: GroupResult(pair, 100e9), **surroundings):
    """The results of nodes with one GPU each, all well unless the arguments say otherwise."""
    nodes, speeds = [f"n{number}" for number in range(1, count + 1)], dict(speeds)
    usual = {"interfaces": INTERFACES, "ports": [400], "gpus": 1, "storage": MountInfo("ext4")}

    def product(node):
        return Measurement("device cuda:0", {"wrong": 0, "speed": speeds.get(node, 6e14)})

    replies = {
        Check.HARDWARE: lambda _: RunnerReply(environment=NodeEnvironment(**usual | surroundings)),
        Check.DIRECTORY: lambda _: RunnerReply([], [Measurement("", {"free": 1e13})]),
        Check.TORCH: lambda _: RunnerReply([], [Measurement("2.13", {"gpus": 1}, "H100")]),
        Check.MATMUL: lambda node: RunnerReply([], [product(node)]),
    }
    alone = {trial: {node: reply(node) for node in nodes} for trial, reply in replies.items()}
    whole = GroupResult(tuple(nodes), 1e9)
    return Results(nodes, "/runs", {}, alone, try_pairs(nodes, outcome), whole, whole)


def troubles(results, **wishes):
    """Apart from the standby controller, which the default config lacks."""
    wishes = PreflightOptions(**{"state_bytes": 1e10, "duration": 3600} | wishes)
    report = make_report(results, wishes, Config())
    found = [f for f in report.findings if f.verdict is not Verdict.HEALTHY]
    assert all(f.advice for f in found)
    assert {f.verdict for f in found if f.subject == "advice"} == {Verdict.WARNING}
    shown = (f for f in found if f.check not in ("standby controller", "to leave out"))
    return {f.key: f.verdict.value for f in shown}, report.exclude


@pytest.mark.parametrize("harm", [{"speed": 30e9}, {"speed": 100e9, "wrong": 1}, {"error": "hung"}])
def test_pairs_name_just_the_nodes_that_spoil_an_all_reduce(harm):
    for count in (3, 4, 5, 6, 9):
        nodes = [f"n{number}" for number in range(1, count + 1)]
        for bad in ({a, b} for a in nodes for b in nodes if a == b or (a < b and count > 3)):
            results = fleet(
                count,
                (),
                lambda p, bad=bad: GroupResult(p, **harm if bad & {*p} else {"speed": 100e9}),
            )
            assert set(expand(troubles(results)[1])) == bad


def test_a_failure_that_is_no_single_nodes_excludes_none_and_never_passes():
    def bad_path(pair):
        return GroupResult(pair, 100e9, wrong=set(pair) == {"n1", "n4"})

    assert troubles(fleet(outcome=bad_path)) == ({"nodes n[1,4] all-reduce in pairs": "faulty"}, "")
    for count in (2, 5):
        found, exclude = troubles(
            fleet(count, outcome=lambda pair: GroupResult(pair, error="hung"))
        )
        assert (list(found.values()), exclude) == (["faulty"], "")
    assert troubles(fleet(2)) == ({"nodes n[1-2] all-reduce in pairs": "warning"}, "")

    def failure(how):
        return RunnerReply([Finding(Verdict.COULD_NOT_CHECK, "device cuda:0", "all-reduce", how)])

    replies = {"n1": failure("no answer in 9 s"), "n2": failure("ibv_reg_mr failed")}
    assert group_result(replies).error == "on n2, ibv_reg_mr failed"

    silent = Results(["n1", "n2"], lost=dict.fromkeys(["n1", "n2"], "it died"))
    found, exclude = troubles(silent)
    assert (found.pop("nodes n[1-2] answer"), exclude) == ("faulty", "")
    assert set(found.values()) == {"could_not_check"}


def test_a_node_is_judged_beside_others_of_its_model():
    results = fleet(5, {"n2": 4.8e14, "n3": 2e14, "n5": 2e14})
    results.node_replies[Check.TORCH]["n5"] = RunnerReply(
        [], [Measurement("2.13", {"gpus": 1}, "A100")]
    )
    assert troubles(results) == (
        {
            "device cuda:0 on n2 matrix speed": "warning",
            "device cuda:0 on n3 matrix speed": "faulty",
            "device cuda:0 on n5 matrix speed": "warning",  # it has nobody to be compared with
        },
        "n3",
    )

    results, gone = (
        fleet(),
        RunnerReply([Finding(Verdict.COULD_NOT_CHECK, "", Check.DIRECTORY.value, "no")]),
    )
    results.node_replies[Check.DIRECTORY]["n2"] = gone
    assert troubles(results) == ({"node n2 checkpoint folder": "faulty"}, "n2")
    results.node_replies[Check.DIRECTORY] |= {
        "n3": gone,
        "n4": gone,
    }  # so it is n1's own disk
    assert troubles(results) == ({"nodes n[2-4] checkpoint folder": "faulty"}, "")


LUSTRE, NFS = MountInfo("lustre", "10.9.0.1@o2ib:/fs"), MountInfo("nfs4", "nas:/", "addr=10.1.7.7")
UNKNOWN = {"run storage speed": "could_not_check", "run watchdog": "could_not_check"}
BAD_INTERFACE = {"nodes n[1-4] NCCL_SOCKET_IFNAME": "faulty"}
SHARED_NETWORK = {"advice checkpoint network": "warning"}


@pytest.mark.parametrize(
    ("surroundings", "wishes", "expected"),
    [
        ({}, {}, {}),
        ({}, {"state_bytes": None}, UNKNOWN),
        ({}, {"state_bytes": 2e11}, {"run storage speed": "warning"}),
        ({}, {"state_bytes": 1e11, "every": 90}, {"run storage speed": "faulty"}),
        ({}, {"state_bytes": 6e12}, {"run storage speed": "warning", "run storage room": "faulty"}),
        ({}, {"every": 600, "watchdog": 600}, {"run watchdog": "faulty"}),
        ({}, {"duration": 8 * 86400}, {"advice spares": "warning"}),
        ({"variables": {"NCCL_TIMEOUT": "9"}}, {}, {"nodes n[1-4] NCCL timeouts": "warning"}),
        ({"variables": {"NCCL_SOCKET_IFNAME": "ib"}}, {}, BAD_INTERFACE),
        ({"variables": {"NCCL_SOCKET_IFNAME": "^eth"}}, {}, BAD_INTERFACE),
        ({"storage": LUSTRE}, {}, SHARED_NETWORK),
        ({"storage": MountInfo("gpfs", "scratch")}, {}, SHARED_NETWORK),
        ({"storage": NFS}, {}, {}),
        (
            {"storage": NFS, "ports": []},
            {},
            SHARED_NETWORK | {"nodes n[1-4] InfiniBand": "warning"},
        ),
    ],
)
def test_the_runs_settings_are_judged_and_exclude_no_node(surroundings, wishes, expected):
    assert troubles(fleet(**surroundings), **wishes) == (expected, "")


def test_the_small_readers():
    def chosen(text):
        return chosen_interfaces(NodeEnvironment({"NCCL_SOCKET_IFNAME": text}, INTERFACES))

    assert chosen("eth0") == chosen("^lo,docker") == ["eth0", "eth01"]
    assert chosen("=eth0,ib0") == chosen("^=lo,eth01") == ["eth0"]

    names = ["gpu08", "gpu09", "gpu10", "gpu12", "a9", "a10", "login", "r1n2"]
    assert sorted(expand(host_list(names))) == sorted(names)
    assert "gpu[08-10,12]" in host_list(names)

    line = "     Nodes={} CPU_IDs=0-3 Mem=0 GRES={}\n".format
    details = line("a[1-2]", "gpu:h100:2(IDX:0-1),gpu:a100:1(IDX:4)") + line("b", "")
    assert allocated_gpus(details) == {"a1": 3, "a2": 3, "b": 0}

    routed = Config(notify=NotifyConfig(urls_file="/urls"))
    cases = (routed, ""), (routed, "/urls is empty"), (Config(), "")
    verdicts = [judge_alert_routing(*case).verdict.value for case in cases]
    assert verdicts == ["healthy", "warning", "warning"]
