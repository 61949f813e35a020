"""What `resurge install` writes for each kind of site. No Slurm runs."""

import os

import pytest
from click.testing import CliRunner
from support import run

from resurge.cli.main import main
from resurge.site.files import hook_text
from slurm_hooks.core.config import load_config

SITE = """\
ClusterName=Big  # Prolog=/commented/out
include %c.conf
prologflags = x11,\\
alloc
SlurmctldParameters=enable_configless
"""


def contents(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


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
def test_a_chained_glob_runs_from_z_to_a_until_one_fails(tmp_path, key, ours):
    (directory := tmp_path / "my hooks").mkdir()
    python, hook = script(tmp_path / "python", "echo resurge"), tmp_path / "hook"
    script(hook, hook_text(key, python, tmp_path / "resurge.yaml", f"{directory}/*"))
    for name, text in {"a": "echo a", "b": "echo b; exit 7", "c": f"echo c; {hook}"}.items():
        script(directory / name, text)
    done = run(hook, env={}, check=False)
    assert (done.returncode, done.stdout.split()) == (7, ["c", "b", *ours])
