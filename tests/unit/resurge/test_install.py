"""What install writes for each kind of site, and how the doctor judges. No Slurm runs."""

import os
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import run

from resurge.cli.main import main
from resurge.site.doctor.cluster import judge_fingerprint
from resurge.site.doctor.installation import check_files, judge_include, try_hooks
from resurge.site.doctor.settings import judge_grace, judge_settings
from resurge.site.files import hook_text
from resurge.site.install import make_changes, plan_install
from resurge.site.slurm_conf import read_site_conf
from resurge.site.target import Target
from slurm_hooks.core.config import Config, RecoveryConfig, load_config
from slurm_hooks.slurm.model import SlurmSettings
from slurm_hooks.slurm.node_fingerprint import NodeFingerprint
from slurm_hooks.slurm.settings import parse_qos

SITE = """\
ClusterName=Big  # Prolog=/commented/out
include %c.conf
prologflags = x11,\\
alloc
SlurmctldParameters=enable_configless
"""


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def image(tmp_path, monkeypatch):
    monkeypatch.setenv("RESURGE_CONFIG", "/etc/resurge/resurge.yaml")
    monkeypatch.setenv("SLURM_CONF", "/etc/slurm/slurm.conf")
    (tmp_path / "image/etc/slurm").mkdir(parents=True)
    (tmp_path / "image/etc/slurm/slurm.conf").write_text(SITE)
    (tmp_path / "image/etc/slurm/big.conf").write_text('Prolog="/site/prolog.d/*"\n')
    return tmp_path / "image"


def install(image, *options, release="22.05.8", answer=None):
    arguments = ["install", f"--root={image}", f"--slurm-version={release}", *options]
    return CliRunner().invoke(main, arguments, input=answer, catch_exceptions=False)


def test_an_image_is_staged_upgraded_and_left_as_it_was(image):
    before, config = contents(image), image / "etc/resurge/resurge.yaml"
    prolog, fragment = image / "etc/resurge/hooks/resurge-prolog", image / "etc/slurm/resurge.conf"
    declined = install(image, answer="n\n")
    assert (declined.exit_code, contents(image)) == (1, before)
    assert "+PrologFlags=x11,alloc,DeferBatch\n" in declined.output

    umask = os.umask(0o077)
    try:
        assert install(image, answer="y\n").exit_code == 0
    finally:
        os.umask(umask)
    assert {path.stat().st_mode & 0o777 for path in (prolog, prolog.parent)} == {0o755}
    assert load_config(config).mode == "observe"
    assert "SITE='/site/prolog.d/*'" in prolog.read_text()
    assert "=enable_configless,preempt_send_user_signal\n" in fragment.read_text()
    assert not any(str(image).encode() in text for text in contents(image).values() if text)

    config.write_text("mode: enforce\n")
    assert "nothing to change" in install(image).output
    assert "-SITE='/site/prolog.d/*'" in install(image, "--yes", release="24.05").output
    assert "\nPreemptParameters=send_user_signal\n" in fragment.read_text()
    assert config.read_text() == "mode: enforce\n"

    (image / "etc/slurm/slurm.conf").write_text(f"{SITE}Include resurge.conf\n")
    refused = install(image, "--undo", "--yes")
    assert (refused.exit_code, prolog.exists()) == (1, True)
    run("sh", "-c", next(line for line in refused.output.splitlines() if "sed " in line))
    assert install(image, "--undo", "--yes").exit_code == 0
    assert contents(image) == before


def test_what_cannot_be_installed_safely_changes_nothing(image, tmp_path):
    def refusal(**options):
        before, done = contents(tmp_path), install(image, "--yes", **options)
        assert (done.exit_code, contents(tmp_path)) == (1, before)
        return done.output

    assert "too old" in refusal(release="21.08")
    (image / "etc/slurm/resurge.conf").write_text("KillWait=60\n")
    assert "move it away" in refusal()
    (image / "etc/systemd").symlink_to(tmp_path)
    assert "a link leads" in refusal()
    (image / "etc/slurm/big.conf").write_text("Prolog=prolog.sh\n")
    assert "absolute path" in refusal()
    (image / "etc/slurm/big.conf").unlink()
    assert "cannot read" in refusal()


@pytest.mark.parametrize(("key", "ours"), [("Prolog", []), ("Epilog", ["resurge"])])
def test_a_glob_runs_from_z_to_a_until_one_fails(tmp_path, key, ours):
    (folder := tmp_path / "my hooks").mkdir()
    python, hook = script(tmp_path / "python", "echo resurge"), tmp_path / "hook"
    script(hook, hook_text(key, python, tmp_path / "resurge.yaml", f"{folder}/*"))
    for name, text in {"a": "echo a", "b": "echo b; exit 7", "c": f"echo c; {hook}"}.items():
        script(folder / name, text)
    done = run(hook, env={}, check=False)
    assert (done.returncode, done.stdout.split()) == (7, ["c", "b", *ours])


def test_the_doctor_finds_a_broken_install(tmp_path):
    conf, config = tmp_path / "slurm.conf", tmp_path / "resurge.yaml"

    def target(lines, python=sys.executable):
        conf.write_text(lines)
        return Target(config, Path(python), conf, (22, 5), tmp_path, read_site_conf(conf))

    config.write_text(f"slurm: {{bin_dir: {tmp_path}, conf: {conf}}}\n")
    make_changes(plan_install(target("")))
    (tmp_path / "hooks/resurge-epilog").chmod(0o644)
    (tmp_path / "hooks/resurge-health-check").write_text(
        hook_text("HealthCheckProgram", Path("/no/python"), config)
    )
    prolog, epilog, health = try_hooks(target(""))
    assert prolog.is_fault and epilog.is_fault and health.is_fault
    assert "scontrol was not found" in prolog.reading and "bin_dir" in prolog.advice
    assert "Permission denied" in epilog.reading and epilog.advice.endswith(" install")
    assert "/no/python" in health.reading

    late = target("Include resurge.conf\nProlog=/new\n")
    assert "comes before Prolog" in judge_include(late).reading
    assert "resurge-prolog, resurge-epilog" in next(check_files(late)).reading
    run("sh", "-c", judge_include(late).advice.removesuffix("scontrol reconfigure"))
    assert conf.read_text() == "Prolog=/new\nInclude resurge.conf\n"
    by_path = target(f"SlurmctldParameters=enable_configless\nInclude {tmp_path}/resurge.conf\n")
    assert "does not ship" in judge_include(by_path).reading


def test_each_line_that_the_doctor_prints_mends_its_setting():
    values = {
        "MinJobAge": "10 sec",
        "KillWait": "5 sec",
        "JobRequeue": "0",
        "SlurmdTimeout": "0 sec",
        "RequeueExitHold": "1,75",
        "PrologEpilogTimeout": "30",
        "RebootProgram": "(null)",
        "ResumeTimeout": "60 sec",
        "PrologFlags": "Alloc,NoHold",
        "DependencyParameters": "kill_invalid_depend,max_depend_depth=5",
        "ProctrackType": "proctrack/pgid",
        "AccountingStorageType": "(null)",
    }

    def troubles(values):
        settings = SlurmSettings("".join(f"{key:24}= {value}\n" for key, value in values.items()))
        findings = judge_settings(settings, Config(recovery=RecoveryConfig(reboot=True)))
        return [found.advice.splitlines()[-1] for found in findings if found.verdict != "healthy"]

    mended = dict(line.split("=", 1) for line in troubles(values))
    assert (mended.keys(), troubles(mended)) == (values.keys(), [])
    assert mended["DependencyParameters"] == "max_depend_depth=5"

    qos = "low|cluster|00:00:00|\nlong|cancel|00:02:00|\nhigh|cluster|00:00:00|low,long\n"
    low, long = judge_grace(parse_qos(qos, "REQUEUE"))
    assert (low.advice.split()[-3:], long.verdict) == (["low", "set", "GraceTime=120"], "healthy")


def test_nodes_are_judged_by_their_marks():
    own = NodeFingerprint("1.0", "c", "h")
    marks = (
        own,
        False,
        True,
        NodeFingerprint("0.9", "x", "h"),
        NodeFingerprint("1.0", "broken", "x"),
    )
    assert [
        [(f.check, f.verdict) for f in judge_fingerprint("n1", mark, own)] for mark in marks
    ] == [
        [("agent", "healthy")],
        [("agent", "faulty")],
        [("agent", "could_not_check")],
        [("release", "warning")],
        [("config", "faulty"), ("hooks", "warning")],
    ]
