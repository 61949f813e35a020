"""Reading the memory limit from cgroups."""

import pytest

from ckpt.storage import memory_limit


@pytest.mark.parametrize(
    ("line", "job", "contents"),
    [
        (
            "0::/job_7/step_0/task_0",
            "job_7",
            {"memory.max": 900, "memory.current": 500, "memory.stat": "inactive_file 100"},
        ),
        (
            "4:memory:/job_7/step_0\n3:cpu:/other",
            "memory/job_7",
            {
                "memory.limit_in_bytes": 900,
                "memory.usage_in_bytes": 500,
                "memory.stat": "total_inactive_file 100",
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_the_limit_of_a_cgroup_above_ours_counts(tmp_path, line, job, contents):
    (tmp_path / "cgroup").write_text(line)
    (tmp_path / job / "step_0").mkdir(parents=True)
    for name, text in contents.items():
        (tmp_path / job / name).write_text(f"{text}\n")
        (tmp_path / job / "step_0" / name).write_text("max\n")
    events, peak = ("events", "peak") if line[0] == "0" else ("oom_control", "max_usage_in_bytes")
    (tmp_path / job / f"step_0/memory.{events}").write_text("oom 3\noom_kill 2\n")
    (tmp_path / job / f"memory.{peak}").write_text("899\n")
    cgroup, none = (
        memory_limit.Cgroup(tmp_path / "cgroup", tmp_path),
        memory_limit.Cgroup(tmp_path / "absent"),
    )
    assert memory_limit.snapshot_budget(30, cgroup) == 530
    assert (cgroup.limit(), cgroup.oom_kills()) == ((900, 899), 2)
    assert memory_limit.snapshot_budget(0, none) > 1 << 20
    assert (none.limit(), none.oom_kills()) == (None, 0)
