import re

import msgspec
import pytest
import yaml
from support import CHECKOUT, assert_one_line_error, run

from slurm_hooks.core import config as config_module
from slurm_hooks.core.config import Config, load_config
from slurm_hooks.core.errors import ResurgeError

SHIPPED = CHECKOUT / "conf/resurge.yaml"


def load(tmp_path, content):
    path = tmp_path / "resurge.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(path)


def test_the_shipped_file_gives_every_key_its_default():
    def keys(mapping):
        return {
            key: keys(value) if isinstance(value, dict) else None for key, value in mapping.items()
        }

    assert load_config(SHIPPED) == Config()
    assert keys(yaml.safe_load(SHIPPED.read_text())) == keys(msgspec.to_builtins(Config()))


def test_with_no_file_at_all_the_mode_is_observe(monkeypatch, tmp_path):
    monkeypatch.delenv("RESURGE_CONFIG")
    monkeypatch.setattr(config_module, "DEFAULT_PATH", tmp_path / "absent.yaml")
    assert load_config().mode == "observe"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_are_typed_however_the_file_was_saved(tmp_path, encoding):
    text = "node:\r\n  name: 010\r\n  gpus: 8\r\nbreaker: {window: 1.5H}\r\n"
    text += "controller:\r\n  enabled: True\r\nslurm:\r\n"
    config = load(tmp_path, text.encode(encoding))
    assert (config.node.name, config.node.gpus) == ("010", 8)
    assert (config.breaker.window, config.controller.enabled) == (5400, True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "\nnode:\n  kernal_log: x",
            "line 3: unknown key 'node.kernal_log'; did you mean 'kernel_log'?",
        ),
        ("lanes: 8", "unknown key 'lanes'; known keys: mode, slurm"),
        ("mode: observe\nmode: enforce", "line 2: mode is set twice"),
        ("mode: on", "mode must be enforce or observe, not 'on'"),
        ("node: {gpus: -1}", "node.gpus must be a whole number from 0 up"),
        ("breaker: {max_share: 25}", "breaker.max_share must be a number between 0 and 1"),
        ("breaker: {window: 10:00}", "breaker.window: '10:00' is not a duration"),
        ("controller: {enabled: maybe}", "must be true or false"),
        ("node: {name: [a, b]}", "node.name takes a single value"),
        ("kernel: {xids: {79: panic}}", "kernel.xids.79 must be one of ignore, warn,"),
        ("kernel: {xids: [79]}", "kernel.xids must hold `key: value` lines"),
        (
            "file_systems: {mounts: [scratch]}",
            "each of file_systems.mounts must be an absolute path",
        ),
        ('scripts: {quick: ["check \'x"]}', "scripts.quick: No closing quotation"),
        ("dcgm: {level_before_return: 5}", "must be a whole number from 0 to 4"),
        ("node: n1", "node must hold `key: value` lines"),
        ("node:\n\tgpus: 8", "indented with spaces"),
        (b"\xff\x00\x01", "is not YAML text"),
        pytest.param("#" * (2 << 20), "is over 1 MiB", id="huge"),
    ],
)
def test_a_mistake_is_named(tmp_path, content, message):
    with pytest.raises(ResurgeError, match=re.escape(message)):
        load(tmp_path, content)


@pytest.mark.parametrize("command", ["status", "agent", "controller"])
def test_commands_report_a_mistyped_key_in_one_line(tmp_path, command):
    path = tmp_path / "typo.yaml"
    path.write_text("controler:\n  enabled: true\n")
    for argv in (["--config", path, command], [command, "--config", path]):
        assert_one_line_error(run("resurge", *argv, check=False), "typo.yaml", "'controler'")


def test_a_named_file_must_exist():
    assert_one_line_error(run("resurge", "status", "--config", "no.yaml", check=False), "no.yaml")
