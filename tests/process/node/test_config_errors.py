"""How the commands report a config that they cannot use."""

import pytest
from support import assert_one_line_error, run


@pytest.mark.parametrize("command", ["status", "agent", "controller"])
def test_commands_report_a_mistyped_key_in_one_line(tmp_path, command):
    path = tmp_path / "typo.yaml"
    path.write_text("controler:\n  enabled: true\n")
    for argv in (["--config", path, command], [command, "--config", path]):
        assert_one_line_error(run("resurge", *argv, check=False), "typo.yaml", "'controler'")


def test_a_named_file_must_exist():
    assert_one_line_error(run("resurge", "status", "--config", "no.yaml", check=False), "no.yaml")
