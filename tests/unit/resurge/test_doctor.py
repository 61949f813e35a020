"""How `resurge doctor` judges an installation, Slurm's settings and the nodes. No Slurm runs."""

import sys
from pathlib import Path

import pytest
from support import CHECKOUT, run

from resurge.site.doctor.cluster import judge_fingerprint
from resurge.site.doctor.installation import (
    check_files,
    check_test_python,
    judge_include,
    try_hooks,
)
from resurge.site.doctor.settings import judge_grace
from resurge.site.files import UNITS, hook_text
from resurge.site.install import apply_changes, plan_install
from resurge.site.slurm_conf import read_site_conf
from resurge.site.target import InstallTarget, locate
from slurm_hooks.core.config import Config, NodeTestConfig
from slurm_hooks.slurm.node_extra import NodeFingerprint
from slurm_hooks.slurm.settings import parse_qos


@pytest.fixture
def target(tmp_path):
    """Install into tmp_path, and give a function that describes that with another slurm.conf."""
    conf, config = tmp_path / "slurm.conf", tmp_path / "resurge.yaml"

    def with_slurm_conf(lines):
        conf.write_text(lines)
        return InstallTarget(
            config, Path(sys.executable), conf, (22, 5), tmp_path, read_site_conf(conf)
        )

    config.write_text(f"slurm: {{bin_dir: {tmp_path}, conf: {conf}}}\n")
    apply_changes(plan_install(with_slurm_conf("")))
    return with_slurm_conf


def test_each_broken_hook_is_reported_with_its_cause(target, tmp_path):
    (tmp_path / "hooks/resurge-epilog").chmod(0o644)
    (tmp_path / "hooks/resurge-health-check").write_text(
        hook_text("HealthCheckProgram", Path("/no/python"), tmp_path / "resurge.yaml")
    )
    prolog, epilog, health = try_hooks(target(""))
    assert prolog.is_fault and epilog.is_fault and health.is_fault
    assert "scontrol was not found" in prolog.reading and "bin_dir" in prolog.advice
    assert "Permission denied" in epilog.reading and epilog.advice.endswith(" install")
    assert "/no/python" in health.reading


def test_hooks_with_the_wrong_text_or_mode_are_out_of_date(target, tmp_path):
    (tmp_path / "hooks/resurge-epilog").chmod(0o644)
    (found,) = check_files(target("Include resurge.conf\nProlog=/new\n"))
    assert "resurge-prolog, resurge-epilog" in found.reading


def test_of_the_files_that_a_release_installed_only_the_units_are_out_of_date():
    """Even a reworded comment in a hook, a unit or conf/slurm.conf is a fault at every site."""
    root, conf = CHECKOUT / "tests/release/61d87ba/install/image", Path("/etc/slurm/slurm.conf")
    config, python = Path("/etc/resurge/resurge.yaml"), Path("/opt/resurge/bin/python")
    site = read_site_conf(locate(root, conf))
    target = InstallTarget(config, python, conf, (22, 5), Path("/etc/systemd/system"), site, root)
    assert tuple(change.path.name for change in plan_install(target) if change.diff) == UNITS


def test_the_advice_for_an_overridden_include_line_moves_it_to_the_end(target, tmp_path):
    found = judge_include(target("Include resurge.conf\nProlog=/new\n"))
    assert "comes before Prolog" in found.reading
    run("sh", "-c", found.advice.removesuffix("scontrol reconfigure"))
    assert (tmp_path / "slurm.conf").read_text() == "Prolog=/new\nInclude resurge.conf\n"


def test_configless_slurm_needs_an_include_line_without_a_path(target, tmp_path):
    by_path = target(f"SlurmctldParameters=enable_configless\nInclude {tmp_path}/resurge.conf\n")
    assert "does not ship" in judge_include(by_path).reading


def test_a_preemptible_qos_needs_a_grace_time():
    qos = "low|cluster|00:00:00|\nlong|cancel|00:02:00|\nhigh|cluster|00:00:00|low,long\n"
    low, long = judge_grace(parse_qos(qos, "REQUEUE"))
    assert (low.advice.split()[-3:], long.verdict) == (["low", "set", "GraceTime=120"], "healthy")


@pytest.mark.parametrize(
    ("theirs", "has_extra", "expected"),
    [
        (("1.0", "c", "h"), True, [("agent", "healthy")]),
        (None, False, [("agent", "faulty")]),
        (None, True, [("agent", "could_not_check")]),
        (("0.9", "x", "h"), True, [("release", "warning")]),
        (("1.0", "broken", "x"), True, [("config", "faulty"), ("hooks", "warning")]),
    ],
)
def test_nodes_are_judged_by_their_fingerprints(theirs, has_extra, expected):
    own = NodeFingerprint("1.0", "c", "h")
    findings = judge_fingerprint("n1", theirs and NodeFingerprint(*theirs), own, has_extra)
    assert [(found.check, found.verdict) for found in findings] == expected


@pytest.mark.parametrize(
    ("body", "mode", "verdict", "words"),
    [
        ("true", 0o755, "healthy", "has PyTorch"),
        ("echo No module named torch >&2; exit 1", 0o755, "faulty", "No module named torch"),
        ("true", 0o644, "faulty", "Permission denied"),
        ("touch $0.ran", 0o777, "faulty", "others can write"),
    ],
)
def test_the_python_of_node_tests_is_tried_unless_users_could_change_it(
    tmp_path, body, mode, verdict, words
):
    (python := tmp_path / "python").write_text(f"#!/bin/sh\n{body}\n")
    python.chmod(mode)
    (found,) = check_test_python(Config(node_tests=NodeTestConfig(python=str(python))))
    assert found.verdict == verdict and words in found.reading
    assert not python.with_suffix(".ran").exists()
