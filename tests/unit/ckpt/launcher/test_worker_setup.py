"""How many workers a launcher starts, with which environment and on which CPUs."""

import os

import pytest

from ckpt.launcher.topology import count_workers
from ckpt.launcher.workers.gpus import choose_cpus
from ckpt.launcher.workers.group import default_environment
from slurm_hooks.core.hostlist import format_ranges


def test_no_default_overrides_the_users_own_under_any_of_its_names():
    given = {"TORCH_NCCL_TRACE_BUFFER_SIZE": "0", "TORCH_NCCL_BLOCKING_WAIT": "1"}
    given |= {"TORCH_NCCL_DUMP_ON_TIMEOUT": "0", "OMP_NUM_THREADS": "4"}
    assert default_environment(given, 8, 1) == {"TORCH_NCCL_ENABLE_MONITORING": "1"}


def test_the_number_of_workers_follows_the_flag_and_the_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,GPU-8932f937,0")
    assert [count_workers(flag, 1) for flag in (None, 2, "gpu", "auto")] == [1, 2, 3, 3]
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert (count_workers(None, 1), count_workers(8, 4)) == (3, 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert count_workers("auto", 1) == len(os.sched_getaffinity(0))


@pytest.mark.parametrize(
    ("mode", "cpus"),
    [
        ("node", ["0-3,16-19", "0-3,16-19", "8-10,24-27"]),
        ("socket", ["0-7,16-23", "0-7,16-23", "8-10,12-15,24-31"]),
        ("exclusive", ["0-1,16-17", "2-3,18-19", "8-10,24-27"]),
        ("core-complex", ["0-1,16-17", "2-3,18-19", "8-9,24-25"]),
    ],
)
def test_numa_binding_on_a_simulated_topology(tmp_path, mode, cpus):
    """Two sockets of two NUMA nodes, each with two caches of two cores. CPU 11 is not the job's."""

    def write(path, core, size):
        first = core - core % size
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(
            f"{first}-{first + size - 1},{first + 16}-{first + size + 15}\n"
        )

    lists = {"topology/thread_siblings_list": 1, "topology/core_siblings_list": 8}
    lists |= {"cache/index0/shared_cpu_list": 1, "cache/index3/shared_cpu_list": 2}
    for cpu in range(32):
        for name, size in lists.items():
            write(f"devices/system/cpu/cpu{cpu}/{name}", cpu % 16, size)
    for gpu, core in {"a": 0, "b": 0, "c": 8}.items():
        write(f"bus/pci/devices/{gpu}/local_cpulist", core, 4)
    chosen = choose_cpus(mode, "abc", frozenset(range(32)) - {11}, tmp_path)
    assert [format_ranges(sorted(each)) for each in chosen] == cpus
