import re
import sys

import pytest
from support import assert_one_line_error, run

HOOKS = ("prolog", "epilog", "health-check")


def test_a_healthy_node_is_silent_and_calls_no_slurm_command(node):
    node.configure(mode="enforce")
    assert [node.run(hook, id=1, gpus="0,1") for hook in HOOKS] == ["", "", ""]


def test_an_xid_is_kept_while_slurm_cannot_be_reached(node):
    node.configure(mode="enforce")
    node.hardware.log_xid(0, 79)
    assert "scontrol was not found" in node.run("prolog", id=1)
    assert "scontrol was not found" in node.run()


def test_an_unreadable_kernel_log_is_reported(node):
    node.hardware.kernel_log.unlink()
    assert "kernel.log: No such file" in node.run()
    assert node.command("check").returncode == 3


def test_check_shows_readings_limits_and_verdicts_and_changes_nothing(node):
    node.hardware.set_gpu(1, temperature=60)
    healthy = node.command("check")
    assert healthy.returncode == 0
    assert re.search(r"healthy +4 GPUs +temperature +85 C +35 C to 60 C\n", healthy.stdout)

    node.hardware.set_gpu(1, temperature=90, uncorrectable=2)
    faulty = node.command("check")
    *_, hot, ecc, _, summary = (" ".join(line.split()) for line in faulty.stdout.splitlines())
    assert hot == "warning GPU 1 (0000:2a:00) temperature 85 C 90 C; a fault if it lasts 120 s"
    assert ecc == "faulty GPU 1 (0000:2a:00) uncorrectable ECC errors 0 2"
    assert (summary, faulty.returncode) == ("n1: faulty", 2)
    assert not (node.folder / "run").exists()
    assert_one_line_error(node.command("check", "--deep"), "sinfo was not found")


@pytest.mark.parametrize("python", ["/no/such/python", "/bin/false"])
def test_a_broken_install_fails_no_job(node, python):
    for hook in node.hooks:
        hook.write_text(re.sub("PYTHON=.*", f"PYTHON={python}", hook.read_text()))
    for hook in HOOKS:
        assert f"cannot run; check {python}" in node.run(hook)


def test_hooks_and_the_command_line_load_no_heavy_library():
    code = "import sys, slurm_hooks.node.hooks; print('click' in sys.modules)"
    assert run(sys.executable, "-c", code).stdout == "False\n"
    code = """
import sys, resurge.cli.main
resurge.cli.main.main(["--help"], standalone_mode=False)
sys.exit("torch" in sys.modules)"""
    assert "sandbox" in run(sys.executable, "-c", code).stdout
