"""Runs a node test, for an idle node's job, a burn-in or the agent, and tells the nodes of it."""

import subprocess
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import msgspec

from requeue.fleet.node_tests import NodeTestPlan
from resurge.node_tests.scorecard import Scorecard
from resurge.preflight.results import PreflightOptions
from resurge.preflight.run import CheckSequence
from resurge.preflight.runner_pool import RunnerSpec
from slurm_hooks.core.config import Config
from slurm_hooks.core.events import one_line
from slurm_hooks.core.findings import Finding
from slurm_hooks.core.log import log
from slurm_hooks.node.remediation.node_tests import node_test_command

_CONCLUSION_SECONDS, _CONCLUSIONS_AT_ONCE = 120, 16


class Conclusion(msgspec.Struct, frozen=True):
    """Tells a node what follows from its test."""

    faults: list[Finding] = []
    resume_from: str | None = None  # return it to service, if this is still its Reason


@contextmanager
def node_test(
    config: Config, runners: Mapping[str, RunnerSpec], plan: NodeTestPlan, options: PreflightOptions
) -> Iterator[Iterator[Scorecard]]:
    """Yield the scorecard after each round, for as long as there is a node left to test."""
    scorecard = Scorecard(list(runners), plan, accept_cpu=config.node_tests.accept_cpu)

    def scored() -> Iterator[Scorecard]:
        for results in rounds:
            scorecard.add(results)
            yield scorecard
            if not set(results.compatible_nodes()) - results.lost.keys():
                return

    with closing(CheckSequence(runners, options).rounds()) as rounds:
        yield scored()


def conclude(runners: Mapping[str, RunnerSpec], conclusions: Mapping[str, Conclusion]) -> None:
    """Have each node act on its conclusion, in a step like its runner's. Failures are logged."""

    def tell(node: str) -> None:
        step = runners[node].step
        assert step
        argv = step._replace(runner=node_test_command("conclude", conclusions[node])).argv([node])
        try:
            subprocess.run(
                argv,
                env=step.env,
                cwd="/",
                input="",
                capture_output=True,
                text=True,
                timeout=_CONCLUSION_SECONDS,
                check=True,
            )
        except subprocess.SubprocessError as error:
            printed = getattr(error, "stderr", None) or "it did not answer"
            log.error("%s could not act on its test: %s", node, one_line(str(printed)))

    with ThreadPoolExecutor(_CONCLUSIONS_AT_ONCE) as pool:
        list(pool.map(tell, conclusions))


def fault_conclusions(scorecard: Scorecard, nodes: Sequence[str]) -> dict[str, Conclusion]:
    """Return a conclusion for each node with a confirmed fault."""
    return {node: Conclusion(faults) for node in nodes if (faults := scorecard.faults(node))}
