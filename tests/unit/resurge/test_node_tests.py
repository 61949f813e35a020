"""How the rounds of a node test are judged, with scripted runners in the place of GPUs."""

import pytest

from requeue.fleet.node_tests import NodeTestPlan
from resurge.node_tests.run import node_test
from resurge.preflight import run
from resurge.preflight.protocol import Check, GpuAllocation, NodeEnvironment, RunnerReply
from resurge.preflight.results import PreflightOptions
from resurge.preflight.runner_pool import RunnerPool, RunnerSpec
from slurm_hooks.core.config import Config
from slurm_hooks.core.findings import Action, Finding, Verdict
from slurm_hooks.health.probes import Measurement

MODEL = "2 x H100"
TIMED = Check.MATMUL, Check.HOST_COPY, Check.LOCAL_ALL_REDUCE, Check.ALL_REDUCE
WRONG, SLOW = {"wrong": 3}, {"speed": 10}


class ScriptedPool(RunnerPool):
    """Answers for nodes with two GPUs. `faults` holds what the second does in some checks."""

    def __init__(self):
        super().__init__()
        self.faults = {}

    def start(self, specs):
        pass

    def send(self, requests, timeout):
        self.lost |= {n: "it died" for n, r in requests.items() if self._fault(n, r) == "dies"}
        return {node: self._reply(node, requests) for node in requests if node not in self.lost}

    def _fault(self, node, request):
        return self.faults.get((node, request.check), {})

    def _reply(self, node, requests):
        request = requests[node]
        group = [
            n for n, r in requests.items() if request.group and r.group.host == request.group.host
        ]
        fault = next(filter(None, (self._fault(n, request) for n in [node, *group])), {})
        if isinstance(fault, Finding):
            return RunnerReply([fault], host=node)
        if request.check is Check.TORCH:
            values = {"gpus": 2} | fault
            found = [Measurement("2.13", values, "H100" if values["gpus"] else "CPU")]
        else:
            sound = {"wrong": 0, "speed": 100}
            found = [
                Measurement("device cuda:0", sound),
                Measurement("device cuda:1", sound | fault),
            ]
        return RunnerReply([], found, NodeEnvironment(gpus=2), node)


@pytest.fixture
def judge(monkeypatch):
    """Return a function that runs a round for each dict of faults, and returns the scorecard."""
    monkeypatch.setattr(run, "RunnerPool", lambda: pool)
    pool = ScriptedPool()

    def judge(nodes, *faults, test="idle", **plan):
        runners = dict.fromkeys(nodes, RunnerSpec([], {}, GpuAllocation()))
        with node_test(Config(), runners, NodeTestPlan(test, **plan), PreflightOptions()) as rounds:
            for pool.faults in faults:
                scorecard = next(rounds)
        return scorecard

    return judge


def verdicts(scorecard, nodes):
    return [scorecard.result(node).info.verdict for node in nodes]


@pytest.mark.parametrize("fault", [WRONG, SLOW])
@pytest.mark.parametrize("check", TIMED)
def test_a_bad_result_is_a_fault_only_the_second_time(judge, check, fault):
    faults, usual = {("a", check): fault}, {MODEL: {check.trial: 100}}
    first = judge("ab", faults, like_nodes=usual)
    info = first.result("a").info
    assert (info.verdict, info.suspected, info.partner) == ("warning", check.trial, "b")
    assert bool(first.result("b").info.suspected) == (check is Check.ALL_REDUCE)
    assert not first.faults("a")

    second = judge("acd", faults, suspected={"a": [check.trial]})
    assert verdicts(second, "acd") == ["faulty", "healthy", "healthy"]
    (latched,) = second.faults("a")
    assert (latched.action, latched.retest) == (Action.DRAIN, f"{check.trial}:100")
    assert verdicts(judge("acd", {}, suspected={"a": [check.trial]}), "a") == ["healthy"]


def test_a_failure_in_dcgm_keeps_its_remedy(judge):
    failure = Finding(Verdict.FAULTY, "GPU 1", "DCGM memory", "bad", action=Action.RESET_LATER)
    assert judge("ab", {("a", Check.DCGM): failure}).result("a").info.suspected == "dcgm"
    (fault,) = judge("ac", {("a", Check.DCGM): failure}, suspected={"a": ["dcgm"]}).faults("a")
    assert (fault.action, fault.retest) == (Action.RESET_LATER, "dcgm:0")


@pytest.mark.parametrize("fault", [WRONG, SLOW])
def test_what_the_partner_shares_is_no_fault_and_ends_the_suspicion(judge, fault):
    faults = {(node, Check.MATMUL): fault for node in "ac"}
    scorecard = judge("ac", faults, suspected={"a": ["matmul"]})
    assert verdicts(scorecard, "ac") == ["could_not_check"] * 2
    assert not any(scorecard.faults(n) or scorecard.result(n).info.suspected for n in "ac")


def test_a_slow_partner_does_not_excuse_wrong_values(judge):
    faults = {("a", Check.MATMUL): WRONG, ("c", Check.MATMUL): SLOW}
    scorecard = judge("ac", faults, suspected={"a": ["matmul"]})
    assert scorecard.faults("a")
    assert scorecard.result("c").info.suspected == "matmul"


def test_a_node_is_judged_against_its_own_past(judge):
    result = judge("a", {}, own_past={"a": {MODEL: {"host_copy": 300}}}).result("a")
    assert result.info.suspected == "host_copy"
    assert "3.0 times slower than usual" in result.reason


@pytest.mark.parametrize(
    ("check", "fault", "words"),
    [
        (Check.TORCH, Finding(Verdict.COULD_NOT_CHECK, "", "PyTorch", "none"), "node_tests.python"),
        (Check.TORCH, {"gpus": 0}, "sees 0 of the job's 2 GPUs"),
        (Check.HOST_COPY, "dies", "it died"),
        *((c, Finding(Verdict.COULD_NOT_CHECK, "", c.value, "no answer"), "answer") for c in TIMED),
    ],
)
def test_a_trial_that_cannot_run_is_never_a_fault(judge, check, fault, words):
    faults = {("a", check): fault}
    scorecard = judge("acd", faults, faults, suspected={"a": [check.trial]})
    assert verdicts(scorecard, "acd") == ["could_not_check", "healthy", "healthy"]
    assert words in scorecard.result("a").reason
    assert not scorecard.faults("a")


def test_a_burn_in_forgives_a_slow_round_but_not_a_wrong_one(judge):
    def verdict(*faults):
        rounds = ({("a", Check.MATMUL): fault} for fault in faults)
        return judge("ab", *rounds, test="burn-in").result("a").info.verdict

    assert verdict(SLOW, {}, SLOW, {}) == "healthy"
    assert verdict({}, SLOW) == "warning"
    assert verdict(SLOW, SLOW, {}) == verdict(WRONG, {}, WRONG) == "faulty"
    assert verdict(WRONG, SLOW, {}) != "healthy"
    assert verdict(WRONG, {}, {}) == "could_not_check"


def test_a_node_passes_only_a_test_that_could_see_its_fault(judge):
    plan = {"test": "burn-in", "required": {"a": {"all_reduce": 100}}}
    assert "needs a partner" in judge("a", {}, **plan).result("a").reason
    assert verdicts(judge("ab", {}, **plan), "a") == ["healthy"]
    alone = judge("a", {}, {}, test="retest", required={"a": {"matmul": 500}})
    assert verdicts(alone, "a") == ["faulty"]


def test_the_copy_to_a_device_arrives_whole():
    import torch

    from resurge.preflight.device_checks import check_host_copy

    values = check_host_copy(torch.device("cpu"), count=1000)
    assert values["wrong"] == 0 < values["speed"]
