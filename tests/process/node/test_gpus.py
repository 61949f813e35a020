"""GPU checks through the real hooks: pynvml over the simulated NVML, and AMD's sysfs files."""

import csv
import re
import subprocess
import sys
import xml.etree.ElementTree as ElementTree
from contextlib import suppress

import psutil
import pytest
from support import reference_data, run

from resurge.sandbox.hardware import healthy_gpu
from resurge.site.run_watcher import wait_until

GPU_0, GPU_1 = "GPU 0 (0000:1b:00)", "GPU 1 (0000:2a:00)"
FAULTS = [
    ({"error": 15}, "lost", "reboot"),
    ({"error": 999}, "lost", "reboot"),
    ({"error": 16}, "needs a reset now", "reset"),
    ({"recovery_action": 2}, "needs a reboot", "reboot"),
    ({"recovery_action": 4}, "needs a reset", "reset_later"),
    ({"uncorrectable": 1}, "uncorrectable ECC errors", "reset_later"),
    ({"corrected": 1001}, "corrected ECC errors", "reset_later"),
    ({"remap_pending": 1}, "memory repair pending", "reset_later"),
    ({"retirement_pending": 1}, "memory repair pending", "reset_later"),
    ({"remap_failed": 1}, "memory repair failed", "replace"),
    ({"retired_pages": 60}, "retired pages", "replace"),
    ({"sram_exceeded": 1}, "too many SRAM errors", "replace"),
    ({"link_recoveries": 1}, "NVLink recoveries", "reset_later"),
    ({"link_crc_errors": 30_000}, "NVLink CRC errors", "reset_later"),
    ({"pcie_replays": 9000}, "PCIe replays", "reboot_later"),
]
LASTING_FAULTS = [
    ({"temperature": 86}, "temperature", "cap"),
    ({"milliwatts": 800_000}, "power", "cap"),
    ({"clock_events": 0x48}, "hardware slowdown", "cap"),
    ({"clock_events": 0x80}, "hardware slowdown", "cap"),
    ({"links_up": 17}, "NVLinks up", "reset"),
    ({"fabric_state": 2}, "fabric down", "reboot"),
    ({"fabric_state": 1, "old_driver": 1}, "fabric down", "reboot"),
    ({"generation": 1}, "PCIe generation", "reboot_later"),
    ({"lanes": 8, "most_lanes": 8}, "PCIe lanes", "reboot_later"),
    ({"used_mib": 9000}, "leftover memory", "reset_later"),
]
NO_FAULTS = [
    {"temperature": 85, "corrected": 1000, "clock_events": 0x4, "milliwatts": 720_000},
    {"performance_state": 8, "generation": 1, "lanes": 8},
    {"mig_instances": 7, "links_up": 0, "used_mib": 9000},
    {"c2c_links": 10, "used_mib": 9000},
    {"used_mib": 9000, "process": 1},
    {"temperature_error": 26, "milliwatts_error": 21, "old_driver": 1},
    {"fabric_state": 0, "recovery_action": 5},
]


def one_gpu_for_each(node, changes):
    """They start out healthy. Return their labels."""
    node.hardware.install(range(len(changes)))
    assert node.run() == ""
    node.hardware.write_gpus([healthy_gpu(n, n) | settings for n, settings in enumerate(changes)])
    return [f"GPU {n} (0000:{n:02x}:00)" for n in range(len(changes))]


@pytest.mark.parametrize(("table", "at_first"), [(FAULTS, "faulty"), (LASTING_FAULTS, "warning")])
def test_each_fault_is_caught_and_gets_its_action(node, table, at_first):
    node.configure(gpus={"patience": "1ms"})
    labels = one_gpu_for_each(node, [settings for settings, _, _ in table])
    actions = {
        f"{gpu} {check}": action for gpu, (_, check, action) in zip(labels, table, strict=True)
    }
    assert node.unhealthy() == {key: (at_first, action) for key, action in actions.items()}
    node.run()
    assert node.unhealthy() == {key: ("faulty", action) for key, action in actions.items()}


def test_harmless_readings_are_healthy(node):
    one_gpu_for_each(node, NO_FAULTS)
    assert node.unhealthy() == {}


def test_unsupported_is_not_faulty_and_is_not_shown_as_zero(node):
    node.hardware.write_gpus([{"bus": 1}, {"bus": 2, "links": 12, "links_up": 0}])
    rows = [row for row in node.rows() if row["subject"].startswith("GPU ")]
    assert {(row["check"], row["verdict"]) for row in rows} == {
        ("lost", "healthy"),
        ("NVLinks up", "healthy"),
    }


def from_csv(path):
    names, cells = csv.reader(path.read_text().splitlines(), skipinitialspace=True)
    fields = {name.partition(" ")[0]: cell for name, cell in zip(names, cells, strict=True)}
    return {setting: fields[column] for setting, (column, _) in CAPTURED.items()}


def from_xml(path):
    gpu = ElementTree.parse(path).find("gpu")
    return {setting: gpu.findtext(f".//{tag}") for setting, (_, tag) in CAPTURED.items()}


CAPTURED = {
    "temperature": ("temperature.gpu", "gpu_temp"),
    "milliwatts": ("power.draw", "gpu_power_readings/instant_power_draw"),
    "milliwatts_allowed": ("enforced.power.limit", "gpu_power_readings/current_power_limit"),
    "clock_events": ("clocks_event_reasons.active", "clocks_event_reason_gpu_idle"),
    "performance_state": ("pstate", "performance_state"),
    "lanes": ("pcie.link.width.current", "current_link_width"),
    "most_lanes": ("pcie.link.width.max", "max_link_width"),
    "generation": ("pcie.link.gen.current", "current_link_gen"),
    "fabric_state": ("fabric.state", "fabric/state"),
    "corrected": ("ecc.errors.corrected.volatile.total", "volatile/dram_correctable"),
    "uncorrectable": ("ecc.errors.uncorrected.volatile.total", "volatile/dram_uncorrectable"),
    "sram_exceeded": (
        "ecc.errors.uncorrected.aggregate.sram.thresholdExceeded",
        "sram_threshold_exceeded",
    ),
    "remap_pending": ("remapped_rows.pending", "remapped_row_pending"),
    "remap_failed": ("remapped_rows.failure", "remapped_row_failure"),
    "retirement_pending": ("retired_pages.pending", "pending_retirement"),
    "recovery_action": ("gpu_recovery_action", "gpu_recovery_action"),
    "mig_instances": ("mig.mode.current", "current_mig"),
}
ENUM_VALUES = {"No": 0, "None": 0, "Disabled": 0, "Enabled": 1, "Active": 1, "Completed": 3}


def as_number(cell):
    if cell in ENUM_VALUES:
        return ENUM_VALUES[cell]
    if cell.startswith("0x"):
        return int(cell, 16)
    return int(float(re.search(r"[\d.]+", cell)[0]) * (1000 if cell.endswith("W") else 1))


def test_the_captured_gpus_are_healthy(node):
    folder, gpus = reference_data("captures"), []
    captures = [
        *map(from_csv, folder.glob("nvidia_smi_*.csv")),
        *map(from_xml, folder.glob("*.xml")),
    ]
    for cells in captures:
        gpus.append(
            {setting: as_number(cell) for setting, cell in cells.items() if "N/A" not in cell}
        )
    for text in map(lambda path: path.read_text(), folder.glob("nvidia_smi_nvlink_*")):  # noqa: C417
        for links in text.split("UUID")[1:]:
            gpus.append({"links": links.count("Link "), "links_up": links.count("GB/s")})
    node.hardware.write_gpus([gpu | {"bus": bus} for bus, gpu in enumerate(gpus)])
    assert node.run() == ""
    rows = node.rows()
    assert {row["verdict"] for row in rows} == {"healthy"}
    assert {row["reading"] for row in rows if row["check"] == "NVLinks up"} == {"12", "18"}
    assert sum(row["check"] == "temperature" for row in rows) == 4


def test_after_a_boot_links_and_mounts_get_time_to_come_up(node):
    node.configure(
        node={"boot_grace": "9999d"}, gpus={"patience": "1ms"}, file_systems={"mounts": ["/no"]}
    )
    node.hardware.set_gpu(0, fabric_state=2)
    node.hardware.set_gpu(1, error=15)
    node.run()
    assert [verdict for verdict, _ in node.unhealthy().values()] == ["warning", "faulty", "warning"]


def test_a_gpu_that_is_gone_is_named(node):
    node.run()
    node.hardware.set_gpu(1, missing=1)
    assert f"GPUs count: 3 of 4, {GPU_1} is gone" in node.run()


def test_the_prolog_compares_the_gpu_count_with_slurms_without_calling_it(node):
    node.hardware.set_gpu(0, mig_instances=3)
    assert node.run("prolog", id=1, gpus="5") == ""
    assert "6 of the 7 that Slurm hands out" in node.run("prolog", id=2, gpus="0,6")


def run_in_a_jobs_cgroup(node, hook, **job):
    """Run a hook with the /proc/self/cgroup that PrologFlags=RunInJob gives it (simulated)."""
    cgroup = "0::/system.slice/slurmstepd.scope/job_1/step_extern/slurm"
    (node.folder / "cgroup").write_text(cgroup)
    code = f"""
from slurm_hooks.node import hooks
hooks._CGROUPS = hooks.Path("{node.folder}/cgroup")
raise SystemExit(hooks.main("{hook}", "{node.folder}/resurge.yaml"))"""
    job = {f"SLURM_JOB_{name.upper()}": str(value) for name, value in job.items()}
    return run(sys.executable, "-c", code, env=node.environment | job).stderr


def test_a_hook_in_a_jobs_cgroup_judges_the_gpus_that_it_sees_but_not_their_count(node):
    node.configure(node={"gpus": 4}, gpus={"patience": "1ms"})
    node.hardware.set_gpu(0, temperature=90)
    node.run()
    hot, *others = node.hardware.gpus()
    for visible in (others[1:], [], [{"bus": 1, "init_error": 9}], [{"bus": 1, "error": 999}]):
        node.hardware.write_gpus(visible)
        for hook in ("prolog", "epilog"):
            assert run_in_a_jobs_cgroup(node, hook, id=1, gpus="2,3") == ""

    node.hardware.write_gpus([hot, *others])  # whose heat has lasted through those hooks
    assert node.unhealthy() == {f"{GPU_0} temperature": ("faulty", "cap")}
    node.hardware.write_gpus([others[0] | {"uncorrectable": 1}])
    assert f"{GPU_1} uncorrectable ECC" in run_in_a_jobs_cgroup(node, "prolog", id=2, gpus="1")


def test_gpus_without_persistence_mode_get_time_to_start_and_a_warning(node):
    node.configure(node={"probe_timeout": "1s", "ignore": ["ports"]})
    for bus in range(8):
        (node.folder / f"sys/bus/pci/drivers/nvidia/0000:0{bus}:00.0").mkdir(parents=True)
    slow = {"persistence": 0, "start_ms": 200}
    node.hardware.write_gpus([healthy_gpu(bus, bus) | slow for bus in range(8)])
    keys = (f"GPU {n} (0000:0{n}:00) persistence mode off" for n in range(8))
    assert node.unhealthy() == dict.fromkeys(keys, ("warning", "warn"))


def test_only_a_query_that_fails_for_the_hardwares_sake_drains(node):
    node.configure(gpus={"patience": "1ms"})
    node.hardware.set_gpu(0, temperature_error=10)  # a timeout
    node.hardware.set_gpu(1, temperature_error=29)  # an invalid state
    node.run()
    assert node.unhealthy() == {
        f"{GPU_0} query": ("faulty", "reset_later"),
        f"{GPU_1} query": ("warning", "warn"),
    }


def test_a_library_that_was_upgraded_under_its_driver_evicts_no_job(node):
    node.configure(node={"gpus": 4}, gpus={"patience": "1ms"})
    node.hardware.set_gpu(0, init_error=18)
    node.run()
    assert node.unhealthy() == {"GPUs driver": ("faulty", "reboot_later")}


def test_a_hung_driver_is_abandoned_and_becomes_a_fault(node):
    node.configure(node={"probe_timeout": "2s"}, gpus={"patience": "1s"})
    node.hardware.set_gpu(0, hung=1)
    assert node.run() == "resurge: n1: GPUs driver: no answer in 2 s\n"
    assert "would drain it and evict its jobs" in node.run()


@pytest.mark.parametrize(
    ("gpus", "without", "expected"),
    [
        (0, "LD_LIBRARY_PATH", {}),
        (0, "RESURGE_SIMULATED_GPUS", {}),
        (8, "LD_LIBRARY_PATH", {"GPUs driver": ("could_not_check", "warn")}),
        (8, "RESURGE_SIMULATED_GPUS", {"GPUs driver": ("faulty", "reboot")}),
    ],
)
def test_no_driver_is_a_fault_only_where_gpus_are_expected(node, gpus, without, expected):
    if without == "LD_LIBRARY_PATH" and has_real_nvml():
        pytest.skip("this machine has a real NVML")
    node.configure(node={"gpus": gpus}, gpus={"patience": "1ms"})
    del node.environment[without]
    node.run()
    assert node.unhealthy() == expected


def has_real_nvml():
    return b"libnvidia-ml" in subprocess.check_output(["/sbin/ldconfig", "-p"])


def test_a_real_gpu_reads_as_healthy(node):
    if not has_real_nvml():
        pytest.skip("needs a GPU")
    del node.environment["LD_LIBRARY_PATH"]
    rows = [row for row in node.rows() if row["subject"].startswith("GPU")]
    assert {row["verdict"] for row in rows if "persistence" not in row["check"]} == {"healthy"}
    assert "temperature" in {row["check"] for row in rows}


def test_amd_gpus_are_read_from_their_ras_counters(node):
    del node.environment["RESURGE_SIMULATED_GPUS"]
    cards = [
        {"umc_err_count": "ue: 0\nce: 14\nde: 0\n", "gpu_vram_bad_pages": "0x01 : 0x1000 : R\n"},
        {"umc_err_count": "ue: 0\nce: 0\n", "gfx_err_count": "ue: 2\nce: 0\n"},
        {"umc_err_count": "Query currently inaccessible\n"},
        {"gpu_vram_bad_pages": "0x01 : 0x1000 : P\n0x02 : 0x1000 : F\n"},
        {"aca_umc": "ue: 0\nce: 3\nde: 1\n"},
    ]
    for n, files in enumerate(cards):
        device = node.folder / f"sys/devices/0000:0{n}:00.0"
        (device / "ras").mkdir(parents=True)
        (device / "vendor").write_text("0x1002\n")
        for name, text in files.items():
            (device / "ras" / name).write_text(text)
        for name in (f"card{9 - n}", f"card{9 - n}-DP-1"):
            (node.folder / "sys/class/drm" / name).mkdir(parents=True)
            (node.folder / "sys/class/drm" / name / "device").symlink_to(device)
    assert node.unhealthy() == {
        "GPU 1 (0000:01:00) uncorrectable ECC errors": ("faulty", "reset_later"),
        "GPU 2 (0000:02:00) query": ("could_not_check", "reset_later"),
        "GPU 3 (0000:03:00) memory repair pending": ("faulty", "reset_later"),
        "GPU 3 (0000:03:00) memory repair failed": ("faulty", "replace"),
        "GPU 4 (0000:04:00) uncorrectable ECC errors": ("faulty", "reset_later"),
    }


def test_an_applications_xid_counts_only_across_users_on_one_gpu(node):
    def fail(job, uid, gpu):
        node.run("prolog", id=job, uid=uid, gpus=gpu)
        node.hardware.log_xid(gpu, 31)
        return node.run("epilog", id=job, uid=uid, gpus=gpu)

    for job, (uid, gpu) in enumerate([(1, 0), (1, 0), (1, 0), (2, 0), (3, 1)]):
        assert "would drain" not in fail(job, uid, gpu)
    assert f"{GPU_0} XID 31: memory page fault, in the jobs of 3 users" in fail(9, 3, 0)


def test_the_epilog_diagnoses_only_the_gpus_of_a_job_that_has_failed(node):
    node.run()
    node.hardware.set_gpu(1, broken=1)
    assert node.run("epilog", id=1, gpus="0,1", exit_code=0) == ""
    assert node.run("epilog", id=1, gpus="0,1", exit_code=75 << 8) == ""
    assert node.run("epilog", id=1, gpus="0,2", exit_code=1 << 8) == ""
    assert f"{GPU_1} DCGM memory: bad memory" in node.run("epilog", id=1, gpus="1", derived_ec=9)


def test_the_epilog_kills_its_own_jobs_orphans_and_no_others(node):
    node.script("scontrol", "")
    node.configure(mode="enforce", gpus={"leftover_patience": "1s"})
    own, other = (psutil.Popen(["sleep", "600"], env={"SLURM_JOB_ID": job}) for job in ("7", "77"))
    try:
        wait_until(lambda: own.environ() and other.environ(), "them to start")
        node.hardware.set_gpu(0, process=own.pid)
        node.hardware.set_gpu(1, process=other.pid)
        uid = own.uids().real
        assert node.run("epilog", id=7, uid=uid + 1, gpus=0) == ""
        assert f"left on the GPUs: process {own.pid}\n" in node.run("epilog", id=7, uid=uid, gpus=0)
        assert (own.wait(60), other.poll(), node.unhealthy()) == (-9, None, {})
    finally:
        other.kill()
        other.wait()


def test_an_orphan_that_is_stuck_in_the_driver_is_a_fault(node):
    node.script("scontrol", "")
    node.configure(mode="enforce", gpus={"leftover_patience": "500ms"})
    start = "env -i SLURM_JOB_ID=7 /bin/sleep 600 >/dev/null & echo $!; wait; exec cat"
    with subprocess.Popen(
        start, shell=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as shell:
        process = psutil.Process(int(shell.stdout.readline()))
        wait_until(lambda: process.environ() == {"SLURM_JOB_ID": "7"}, "it to start")
        node.hardware.set_gpu(0, process=process.pid, stuck=1)
        try:
            node.run("epilog", id=7, uid=process.uids().real, gpus=0)
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    assert node.unhealthy() == {f"{GPU_0} leftover processes": ("faulty", "reboot_later")}
    node.hardware.set_gpu(0, stuck=0)
    assert node.unhealthy() == {}
