"""How `resurge preflight` judges the results that it has collected."""

import pytest
from click.testing import CliRunner

from resurge.cli.main import main
from resurge.preflight import pairs
from resurge.preflight.evaluate import make_report
from resurge.preflight.protocol import Check, MountInfo, NodeEnvironment, RunnerReply
from resurge.preflight.results import GroupResult, PreflightOptions, Results, group_result
from resurge.preflight.runner_pool import allocated_gpus
from resurge.preflight.settings import judge_alert_routing, nccl_interfaces
from slurm_hooks.core.config import Config, NotifyConfig
from slurm_hooks.core.findings import Finding, Verdict
from slurm_hooks.core.hostlist import expand, format_host_list
from slurm_hooks.health.probes import Measurement

INTERFACES = {"lo": ["127.0.0.1/8"], "eth0": ["10.0.0.2/24"], "eth01": ["10.1.0.2/16"]}


def run_pairs(nodes, result_of):
    results = []
    for number in range(pairs.ROUNDS):
        chosen = pairs.choose_pairs(number, nodes, results)
        busy = [node for pair in chosen for node in pair]
        assert len(busy) == len(set(busy))
        results += [result_of(tuple(pair)) for pair in chosen]
    return results


def collected(count=4, speeds=(), result_of=lambda pair: GroupResult(pair, 100e9), **environment):
    """The results of nodes with one GPU each, all healthy unless the arguments say otherwise."""
    nodes, speeds = [f"n{number}" for number in range(1, count + 1)], dict(speeds)
    usual = {"interfaces": INTERFACES, "ib_rates": [400], "gpus": 1, "mount": MountInfo("ext4")}

    def matmul(node):
        return Measurement("device cuda:0", {"wrong": 0, "speed": speeds.get(node, 6e14)})

    replies = {
        Check.HARDWARE: lambda _: RunnerReply(environment=NodeEnvironment(**usual | environment)),
        Check.DIRECTORY: lambda _: RunnerReply([], [Measurement("", {"free": 1e13})]),
        Check.TORCH: lambda _: RunnerReply([], [Measurement("2.13", {"gpus": 1}, "H100")]),
        Check.MATMUL: lambda node: RunnerReply([], [matmul(node)]),
    }
    node_replies = {
        check: {node: reply(node) for node in nodes} for check, reply in replies.items()
    }
    passed = GroupResult(tuple(nodes), 1e9)
    return Results(nodes, "/runs", {}, node_replies, run_pairs(nodes, result_of), passed, passed)


def problems(results, **options):
    """Apart from the standby controller, which the default config lacks."""
    options = PreflightOptions(**{"state_bytes": 1e10, "duration": 3600} | options)
    report = make_report(results, options, Config())
    found = [f for f in report.findings if f.verdict is not Verdict.HEALTHY]
    assert all(f.advice for f in found)
    assert {f.verdict for f in found if f.subject == "advice"} == {Verdict.WARNING}
    shown = (f for f in found if f.check not in ("standby controller", "to leave out"))
    return {f.key: f.verdict.value for f in shown}, report.exclude


@pytest.mark.parametrize(("has_efa", "excluded"), [(False, "n[4-6]"), (True, "n[5-6]")])
def test_ports_are_compared_by_their_rate_but_efa_devices_by_their_number(has_efa, excluded):
    results = collected(7, ib_rates=[400, 400], has_efa=has_efa)
    for node, rates in {"n4": [100, 100], "n5": [400], "n6": []}.items():
        environment = NodeEnvironment({}, INTERFACES, rates, has_efa=has_efa and bool(rates))
        results.node_replies[Check.HARDWARE][node] = RunnerReply(environment=environment)
    assert problems(results)[1] == excluded


@pytest.mark.parametrize("harm", [{"speed": 30e9}, {"speed": 100e9, "wrong": 1}, {"error": "hung"}])
def test_pairs_find_exactly_the_nodes_that_spoil_an_all_reduce(harm):
    for count in (3, 4, 5, 6, 9):
        nodes = [f"n{number}" for number in range(1, count + 1)]
        for bad in ({a, b} for a in nodes for b in nodes if a == b or (a < b and count > 3)):
            results = collected(
                count,
                (),
                lambda p, bad=bad: GroupResult(p, **harm if bad & {*p} else {"speed": 100e9}),
            )
            assert set(expand(problems(results)[1])) == bad


def test_a_bad_path_between_good_nodes_is_faulty_and_excludes_neither():
    def bad_path(pair):
        return GroupResult(pair, 100e9, wrong=set(pair) == {"n1", "n4"})

    assert problems(collected(result_of=bad_path)) == (
        {"nodes n[1,4] all-reduce in pairs": "faulty"},
        "",
    )


def test_all_pairs_failing_is_faulty_and_excludes_no_node():
    for count in (2, 5):
        found, exclude = problems(
            collected(count, result_of=lambda pair: GroupResult(pair, error="hung"))
        )
        assert (list(found.values()), exclude) == (["faulty"], "")


def test_two_nodes_are_too_few_to_compare():
    assert problems(collected(2)) == ({"nodes n[1-2] all-reduce in pairs": "warning"}, "")


def test_a_ranks_own_error_is_preferred_to_the_others_timeouts():
    def failure(how):
        return RunnerReply([Finding(Verdict.COULD_NOT_CHECK, "device cuda:0", "all-reduce", how)])

    replies = {"n1": failure("no answer in 9 s"), "n2": failure("ibv_reg_mr failed")}
    assert group_result(replies).error == "on n2, ibv_reg_mr failed"


def test_losing_every_node_excludes_none_and_never_passes():
    silent = Results(["n1", "n2"], lost=dict.fromkeys(["n1", "n2"], "it died"))
    found, exclude = problems(silent)
    assert (found.pop("nodes n[1-2] answer"), exclude) == ("faulty", "")
    assert set(found.values()) == {"could_not_check"}


def test_a_gpu_is_compared_with_others_of_its_model():
    results = collected(5, {"n2": 4.8e14, "n3": 2e14, "n5": 2e14})
    results.node_replies[Check.TORCH]["n5"] = RunnerReply(
        [], [Measurement("2.13", {"gpus": 1}, "A100")]
    )
    assert problems(results) == (
        {
            "device cuda:0 on n2 matrix speed": "warning",
            "device cuda:0 on n3 matrix speed": "faulty",
            "device cuda:0 on n5 matrix speed": "warning",  # it has nobody to be compared with
        },
        "n3",
    )


def test_an_unwritable_directory_excludes_a_node_unless_most_share_it():
    results = collected()
    gone = RunnerReply([Finding(Verdict.COULD_NOT_CHECK, "", Check.DIRECTORY.value, "no")])
    results.node_replies[Check.DIRECTORY]["n2"] = gone
    assert problems(results) == ({"node n2 checkpoint folder": "faulty"}, "n2")
    results.node_replies[Check.DIRECTORY] |= {
        "n3": gone,
        "n4": gone,
    }  # so it is n1's own disk
    assert problems(results) == ({"nodes n[2-4] checkpoint folder": "faulty"}, "")


LUSTRE, NFS = MountInfo("lustre", "10.9.0.1@o2ib:/fs"), MountInfo("nfs4", "nas:/", "addr=10.1.7.7")
UNKNOWN = {"run storage speed": "could_not_check", "run watchdog": "could_not_check"}
BAD_INTERFACE = {"nodes n[1-4] NCCL_SOCKET_IFNAME": "faulty"}
SHARED_NETWORK = {"advice checkpoint network": "warning"}


@pytest.mark.parametrize(
    ("environment", "options", "expected"),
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
        ({"mount": LUSTRE}, {}, SHARED_NETWORK),
        ({"mount": MountInfo("gpfs", "scratch")}, {}, SHARED_NETWORK),
        ({"mount": NFS}, {}, {}),
        (
            {"mount": NFS, "ib_rates": []},
            {},
            SHARED_NETWORK | {"nodes n[1-4] InfiniBand": "warning"},
        ),
    ],
)
def test_the_runs_settings_are_judged_and_exclude_no_node(environment, options, expected):
    assert problems(collected(**environment), **options) == (expected, "")


def test_socket_ifname_is_read_as_nccl_reads_it():
    def chosen(text):
        return nccl_interfaces(NodeEnvironment({"NCCL_SOCKET_IFNAME": text}, INTERFACES))

    assert chosen("eth0") == chosen("^lo,docker") == ["eth0", "eth01"]
    assert chosen("=eth0,ib0") == chosen("^=lo,eth01") == ["eth0"]


def test_a_host_list_expands_to_its_names():
    names = ["gpu08", "gpu09", "gpu10", "gpu12", "a9", "a10", "login", "r1n2"]
    assert sorted(expand(format_host_list(names))) == sorted(names)
    assert "gpu[08-10,12]" in format_host_list(names)


def test_a_jobs_gpus_are_counted_by_node():
    line = "     Nodes={} CPU_IDs=0-3 Mem=0 GRES={}\n".format
    details = line("a[1-2]", "gpu:h100:2(IDX:0-1),gpu:a100:1(IDX:4)") + line("b", "")
    assert allocated_gpus(details) == {"a1": 3, "a2": 3, "b": 0}


def test_alert_routing_needs_a_usable_urls_file():
    routed = Config(notify=NotifyConfig(urls_file="/urls"))
    cases = (routed, ""), (routed, "/urls is empty"), (Config(), "")
    verdicts = [judge_alert_routing(*case).verdict.value for case in cases]
    assert verdicts == ["healthy", "warning", "warning"]


def test_a_state_size_needs_a_unit():
    done = CliRunner().invoke(main, ["preflight", "--state-size=700"])
    assert "such as 700GB" in done.stderr
