"""How a mount's reading is judged."""

import pytest

from slurm_hooks.core.config import FileSystemConfig
from slurm_hooks.health.file_systems import Mount, judge_mount


@pytest.mark.parametrize(("kind", "verdict"), [("xfs", "faulty"), ("lustre", "warning")])
def test_a_full_file_system_drains_only_if_it_is_the_nodes_own(kind, verdict):
    findings = judge_mount(Mount("/scratch", "", kind, 99), FileSystemConfig())
    assert [finding.verdict for finding in findings] == ["healthy", verdict]
