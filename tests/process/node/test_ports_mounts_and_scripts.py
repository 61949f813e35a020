"""Network ports, file systems and a site's scripts, through the real hooks."""

import fcntl
import os
import re
import shutil
import tarfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from processes import living
from support import reference_data

from resurge.site.run_watcher import wait_until
from slurm_hooks.core.findings import Finding, Verdict
from slurm_hooks.health.probes import Probe, collect


@pytest.fixture
def cards(node):
    node.configure(infiniband={"patience": "1ms"})
    shutil.rmtree(node.folder / "sys/class/infiniband")
    return node.folder / "sys/class/infiniband"


def as_in_ibstat(cards, name):
    pattern = r"CA '(\w+)'.*?State: (\w+).*?Physical state: (\w+).*?Rate: (\d+)"
    text = reference_data(f"captures/ibstat_{name}.txt").read_text()
    for card, state, physical, rate in re.findall(pattern, text, re.S):
        (port := cards / card / "ports/1").mkdir(parents=True, exist_ok=True)
        (port / "state").write_text({"Active": "4: ACTIVE\n", "Down": "1: DOWN\n"}[state])
        (port / "phys_state").write_text(f"0: {physical}\n")
        (port / "rate").write_text(f"{rate} Gb/sec (4X)\n")


@pytest.mark.parametrize(
    ("name", "active"), [("h100_active", 9), ("unused_ports_down", 9), ("roce_mixed_rates", 12)]
)
def test_unused_ports_and_mixed_rates_are_healthy(node, cards, name, active):
    as_in_ibstat(cards, name)
    assert node.run() == ""
    assert [row["verdict"] for row in node.rows() if row["check"] == "rate"] == ["healthy"] * active


def test_ports_that_were_up_before_a_reboot_are_missed_after_it(node, cards):
    as_in_ibstat(cards, "roce_mixed_rates")
    node.run()
    as_in_ibstat(cards, "roce_down_polling")
    (node.folder / "boot_id").write_text("another")
    node.run()
    down = ("faulty", "evacuate")
    assert node.unhealthy() == {"port mlx5_11/1 down": down, "port mlx5_5/1 down": down}
    node.configure(node={"ignore": ["port mlx5_5/1"]})
    assert node.unhealthy() == {"port mlx5_11/1 down": down}


def set_ports(cards, **ports):
    """Give each card's link layer, or None for a card whose port is down."""
    for card, layer in ports.items():
        (port := cards / card / "ports/1").mkdir(parents=True, exist_ok=True)
        (port / "state").write_text("4: ACTIVE\n" if layer else "1: DOWN\n")
        (port / "rate").write_text("400 Gb/sec (4X)\n")
        if layer:
            (port / "link_layer").write_text(f"{layer}\n")


@pytest.mark.parametrize(("other", "action"), [("InfiniBand", "drain"), ("Ethernet", "evacuate")])
def test_an_ethernet_port_beside_infiniband_evicts_no_job(node, cards, other, action):
    set_ports(cards, mlx5_0=other, mlx5_bond_0="Ethernet")
    node.run()
    shutil.rmtree(cards / "mlx5_bond_0")
    node.run()
    assert node.unhealthy() == {"port mlx5_bond_0/1 down": ("faulty", action)}


def test_a_renamed_port_is_not_missed_but_a_lost_one_still_is(node, cards):
    set_ports(cards, mlx5_0="InfiniBand", mlx5_1="InfiniBand")
    node.run()
    shutil.rmtree(cards)
    set_ports(cards, ibp1="InfiniBand", ibp2="InfiniBand")
    assert (node.run(), node.unhealthy()) == ("", {})
    set_ports(cards, ibp1=None, mlx5_bond_0="Ethernet")
    node.run()
    assert node.unhealthy() == {"port ibp1/1 down": ("faulty", "evacuate")}


def test_without_a_baseline_a_polling_port_warns_and_the_configured_count_decides(node, cards):
    as_in_ibstat(cards, "roce_down_polling")
    assert node.unhealthy() == {"port mlx5_11/1 state": ("warning", "warn")}
    node.configure(infiniband={"ports": 12})
    node.run()
    assert node.unhealthy()["ports count"] == ("faulty", "drain")


def test_the_counters_of_a_captured_h100_node_count_from_their_first_reading(node, cards, tmp_path):
    with tarfile.open(reference_data("captures/sys_class_infiniband_h100.tar.gz")) as capture:
        for member in filter(tarfile.TarInfo.isfile, capture):
            path = cards / member.name[member.name.index("mlx5_") :]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(capture.extractfile(member).read())
    assert node.run() == ""
    assert node.unhealthy() == {}
    for name, more in (("link_downed", 3), ("symbol_error", 2000)):
        counter = cards / "mlx5_0/ports/1/counters" / name
        counter.write_text(str(int(counter.read_text()) + more))
    assert node.unhealthy().keys() == {"port mlx5_0/1 link drops", "port mlx5_0/1 link errors"}


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(f"{text}\n")


def test_an_efa_device_is_faulty_only_when_it_is_gone_or_takes_no_commands(node, cards):
    def set_efa(card, rate, noise):
        port = {"state": "4: ACTIVE", "phys_state": "5: LinkUp", "link_layer": "Unknown"}
        noisy = ("rx_drops", "retrans_pkts", "unresponsive_remote_events", "rdma_read_wr_err")
        port |= {f"hw_counters/{name}": noise for name in noisy} | {"rate": rate}
        write_files(cards / card / "ports/1", port)
        errors = {"no_completion_cmds": 0, "cmds_err": noise, "reg_mr_err": noise}
        write_files(cards / card / "hw_counters", errors)

    for card in ("rdmap79s0", "rdmap80s0"):
        set_efa(card, "400 Gb/sec (8X HDR)", 0)
        (cards / card / "device").mkdir()
        (cards / card / "device/driver").symlink_to("../../../bus/pci/drivers/efa")
    assert node.run() == ""
    set_efa("rdmap79s0", "100 Gb/sec (4X EDR)", 10**9)  # an older driver, and a busy network
    assert (node.run(), node.unhealthy()) == ("", {})

    write_files(cards, {"rdmap79s0/hw_counters/no_completion_cmds": 1})
    shutil.rmtree(cards / "rdmap80s0")
    node.run()
    assert node.unhealthy() == {
        "port rdmap79s0/1 command timeouts": ("faulty", "reboot_later"),
        "port rdmap80s0/1 down": ("faulty", "evacuate"),
    }


def test_slingshot_ports_follow_the_same_rules(node, cards):
    def set_cxi(number, files):
        write_files(cards.with_name("cxi") / f"cxi{number}/device", files)

    errors = "telemetry/hni_pcs_uncorrected_cw"
    up = {"properties/link": 1, "properties/speed": 200000, errors: "90049@1766000000.000000001"}
    for number in range(3):
        set_cxi(number, up | {"port/speed": "BS_200G", f"net/hsn{number}/carrier_down_count": 4})
    set_cxi(3, up | {"port/0/link/speed": "ck400G"})
    set_cxi(4, up | {"properties/link": 0})  # which has no cable
    set_cxi(5, up | {"physfn": ""})
    node.configure(infiniband={"ports": 4})
    assert node.run() == ""
    rates = {row["subject"]: row["reading"] for row in node.rows() if row["check"] == "rate"}
    assert rates == {f"port cxi{n}": f"{400 if n == 3 else 200} Gb/s" for n in range(4)}

    set_cxi(0, {"properties/link": 0})
    set_cxi(1, {"port/speed": "CD_50G", "net/hsn1/carrier_down_count": 7})
    set_cxi(2, {errors: "92049@1766000030.000000001"})
    set_cxi(3, {"port/0/link/speed": "bs200G"})
    node.run()
    drains = ("port cxi1 rate", "port cxi1 link drops", "port cxi2 link errors", "port cxi3 rate")
    expected = dict.fromkeys([*drains, "ports count"], ("faulty", "drain"))
    assert node.unhealthy() == expected | {"port cxi0 down": ("faulty", "evacuate")}


def test_a_file_system_must_be_mounted(node, tmp_path):
    mounts = ["/dev/shm", str(tmp_path), "/no/such"]
    node.configure(file_systems={"mounts": mounts, "max_used_percent": 100})
    rows = {row["subject"]: row["reading"] for row in node.rows() if row["check"] == "mount"}
    assert list(rows.values()) == ["tmpfs", "not mounted", "No such file or directory"]
    assert node.unhealthy() == {f"{path} mount": ("faulty", "drain") for path in mounts[1:]}


def test_no_second_probe_runs_while_one_is_stuck_on_a_mount(node):
    node.configure(
        file_systems={"mounts": ["/dev/shm"], "patience": "1ms", "max_used_percent": 100}
    )
    node.run()
    node.configure(node={"probe_timeout": "2s", "ignore": ["GPUs", "ports"]})
    locks = [path.open() for path in node.folder.glob("run/probe-*")]
    for lock in locks:  # as a probe does that no signal reaches
        fcntl.flock(lock, fcntl.LOCK_EX)
    assert node.run() == "resurge: n1: /dev/shm mount: no answer in 2 s\n"
    assert node.unhealthy() == {"/dev/shm mount": ("faulty", "drain")}
    for lock in locks:
        lock.close()
    assert node.unhealthy() == {}


def test_a_state_directory_that_hangs_blocks_no_hook(node):
    (node.folder / "state").mkdir()
    os.mkfifo(node.folder / "state/events.jsonl")  # opening it blocks
    node.hardware.log_xid(0, 48)
    assert "would drain" in node.run("prolog", id=1)


def test_a_journal_that_cannot_be_written_is_reported(node):
    (node.folder / "state/events.jsonl").mkdir(parents=True)
    node.hardware.log_xid(0, 48)
    assert f"cannot write {node.folder}/state/events.jsonl: Is a directory" in node.run()


def test_a_probe_closes_its_parents_files_without_trying_every_number(monkeypatch, tmp_path):
    def read():
        return [Finding(Verdict.HEALTHY, "", "", str(Path(f"/proc/self/fd/{high}").exists()))]

    monkeypatch.delattr(os, "closerange")
    with (tmp_path / "file").open("w") as file:
        high = fcntl.fcntl(file, fcntl.F_DUPFD, 500)
    try:
        assert [found.reading for found in collect([Probe("", "", read, 60)], None)] == ["False"]
    finally:
        os.close(high)


def test_a_sites_scripts_are_judged_by_nagios_exit_codes(node):
    script = node.script("say", 'echo "$2 on $SLURMD_NODENAME | load=3"; echo more; exit $1')
    commands = [f"{script} {code} '$HOME; id'" for code in range(4)]
    node.configure(scripts={"quick": commands[:2], "periodic": [*commands[2:], "/no/such"]})
    rows = [row for row in node.rows() if row["subject"] == "script"]
    assert [row["verdict"] for row in rows] == [
        "healthy",
        "warning",
        "faulty",
        *["could_not_check"] * 2,
    ]
    assert {row["reading"] for row in rows[:4]} == {"$HOME; id on n1"}
    assert "would drain" not in node.run("prolog", id=1)
    assert "would drain" in node.run("health-check")


def test_a_script_that_never_returns_is_ended_with_its_children(node):
    script = node.script("hang", f"sleep 600 & echo $! >{node.folder}/pid; wait")
    node.configure(scripts={"quick": [script], "timeout": "2s"})
    assert node.unhealthy() == {"script hang": ("could_not_check", "warn")}
    with suppress(psutil.NoSuchProcess):  # it has ended already
        child = psutil.Process(int((node.folder / "pid").read_text()))
        wait_until(lambda: not living([child]), "its end")
