"""The inventory, from a simulated sysfs and /proc."""

import os

import pytest
from support import needs_root

from resurge.sandbox.hardware import BUSES, SimulatedHardware
from slurm_hooks.health.gpus import Gpu, GpuIdentity, GpuReading
from slurm_hooks.health.inventory import Inventory, read_inventory


@pytest.fixture
def hardware(tmp_path):
    (hardware := SimulatedHardware(tmp_path)).install()
    return hardware


def read(hardware, odd=0):
    gpus = [
        Gpu(
            GpuIdentity(f"0000:{bus:02x}:00"), {"persistence mode off": n}, model="H", vbios=f"v{n}"
        )
        for bus, n in zip(BUSES, (0, 0, 0, odd), strict=True)
    ]
    return read_inventory(GpuReading(gpus, driver="580"), hardware.folder / "sys")


def test_each_setting_is_read(hardware):
    assert read(hardware) == ("H", "580", "v0", "running", "on", "loaded", "off")
    hardware.set_software(fabric_manager=False, peermem=False, acs=True)
    expected = "H", "580", "v0 and v1", "stopped", "off and on", "not loaded", "on"
    assert read(hardware, odd=1) == expected
    assert read_inventory(GpuReading(error="no driver"), hardware.folder / "sys") == Inventory()


@needs_root
def test_a_users_process_is_not_fabric_manager_though_root_owns_its_files(hardware):
    os.chown(hardware.folder / "proc/900", 1000, 1000)  # as for a process that is not dumpable
    assert read(hardware).fabric_manager == "stopped"


@pytest.mark.parametrize(
    "config", [bytes(64), b"\xff" * 4096, b"\1\0\1\x10" * 1024], ids=["not root", "gone", "a loop"]
)
def test_acs_is_unknown_where_a_bridge_cannot_be_read(hardware, config):
    next(hardware.folder.glob("sys/devices/*/*/config")).write_bytes(config)
    assert read(hardware).acs == ""
