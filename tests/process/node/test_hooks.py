"""The hooks and `resurge check` on one node, without Slurm."""

import re
import sys

import pytest
from support import assert_one_line_error, run

HOOKS = ("prolog", "epilog", "health-check")
XID = "NVRM: Xid (PCI:0000:1b:00): "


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


def test_hooks_and_an_agent_without_metrics_load_no_server():
    code = "import sys, slurm_hooks.node.hooks, resurge.cli.daemons; print(*sys.modules)"
    loaded = set(run(sys.executable, "-c", code).stdout.split())
    assert "slurm_hooks.node.agent" in loaded
    assert loaded.isdisjoint({"prometheus_client", "http.server", "apprise"})


def test_a_flood_of_a_million_lines_is_one_event(node):
    with node.hardware.kernel_log.open("a") as file:
        file.writelines(f"[{n}.0] {XID}119, pid={n}, name=x, Timeout\n" for n in range(1_000_000))
    (logged,) = node.run().splitlines()
    assert "XID 119" in logged


def test_a_line_counts_once_and_only_in_its_own_boot(node):
    node.hardware.log_xid(3, 119)
    assert "would drain it and evict its jobs, but mode is observe: GPU 3" in node.run()
    assert node.run() == ""
    assert node.unhealthy() == {"GPU 3 (0000:4e:00) XID 119": ("faulty", "reset")}

    node.hardware.boot()
    node.hardware.log_xid(0, 48)  # before any check of the new boot
    assert node.unhealthy() == {"GPU 0 (0000:1b:00) XID 48": ("faulty", "reset_later")}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("run/state.json", '{"boot_id": "x", "tenants": ['),
        ("run/state.json", '{"boot_id": "x", "version": 2}'),
        ("state/baseline.json", '{"version": 1, "best": 7}'),
    ],
)
def test_a_file_that_cannot_be_decoded_is_reported_and_replaced(node, name, content):
    (path := node.folder / name).parent.mkdir()
    path.write_text(content)
    assert f"cannot decode {path}" in node.run("prolog", id=1)
    assert node.run() == ""
