"""What the config file accepts, and how its errors are reported."""

import re
from operator import attrgetter
from unittest.mock import Mock

import msgspec
import pytest
import yaml
from click.testing import CliRunner
from support import CHECKOUT

from resurge.cli.main import main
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
    expected = keys(msgspec.to_builtins(Config())) | {"nodes": None}
    assert keys(yaml.safe_load(SHIPPED.read_text())) == expected


def test_with_no_file_at_all_the_mode_is_observe(monkeypatch, tmp_path):
    monkeypatch.delenv("RESURGE_CONFIG")
    monkeypatch.setattr(config_module, "DEFAULT_PATH", tmp_path / "absent.yaml")
    assert load_config().mode == "observe"


def test_an_empty_file_is_warned_of_once_but_one_with_a_comment_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(config_module.log, "error", error := Mock())
    assert load(tmp_path, "# all defaults\n") == load_config("/dev/null") == Config()
    assert not error.called
    assert load(tmp_path, "\n") == load_config(tmp_path / "resurge.yaml") == Config()
    (call,) = error.call_args_list
    assert ("EMPTY" in call.args[0], call.args[1]) == (True, tmp_path / "resurge.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_are_typed_however_the_file_was_saved(tmp_path, encoding):
    text = "node:\r\n  name: 010\r\n  gpus: 8\r\nbreaker: {window: 1.5H}\r\n"
    text += "controller:\r\n  enabled: True\r\nslurm:\r\n"
    config = load(tmp_path, text.encode(encoding))
    assert (config.node.name, config.node.gpus) == ("010", 8)
    assert (config.breaker.window, config.controller.enabled) == (5400, True)


@pytest.mark.parametrize(
    ("key", "value", "spellings"),
    [
        ("breaker.window", 5400, ["90m", "1H30M", "1 hour, 30 mins", "90:00", "1:30:00", "0-1:30"]),
        ("controller.max_run_time", 129_600, ["1.5 days", "1-12", "1-12:00", "1-12:00:00"]),
        ("controller.max_run_time", None, ["", "UNLIMITED", "null", "~"]),
        ("gpus.max_leftover_mib", 2048, ["2048", "2,048 MiB", "2G", "2gb", "2Gi", "2097152K"]),
        ("controller.max_events", 5000, ["5,000", "5_000", "5k", "5e3", "'5000'", "\t5000\t# x"]),
        ("gpus.max_temperature", 80, ["80C", "80 °C"]),
        ("breaker.max_share", 0.1, ["10%", ".1"]),
        ("recovery.enabled", False, ["No", "OFF", "0"]),
        ("mode", "observe", ["Observe"]),
        ("controller.partitions", ("a", "B"), ["[a, B]", "a,B", "\n- a\n- B"]),
        ("scripts.quick", ("check --on=a,b",), ["check --on=a,b", "['check --on=a,b']"]),
    ],
)
def test_a_value_is_taken_as_people_type_it(tmp_path, key, value, spellings):
    for text in spellings:
        for typed in (key, key.title().replace("_", "")):
            assert attrgetter(key)(load(tmp_path, f"{typed}: {text}\n")) == value, text


def test_a_node_gets_the_settings_of_the_host_lists_that_name_it(tmp_path, monkeypatch):
    text = """
        nodes:
          GPU[01-16], login: &big
            node: {gpus: 8}
          gpu07: {<<: *big, mode: observe}
          gpu[07-08]: {node.gpus: 7}
        node: {gpus: 4, boot_grace: 1s}
    """
    expected = {"gpu01": (8, "enforce"), "gpu07": (7, "observe"), "gpu1": (4, "enforce")}
    for name, settings in expected.items():
        monkeypatch.setenv("SLURMD_NODENAME", name)
        config = load(tmp_path, text)
        assert (config.node.gpus, config.mode, config.node.boot_grace) == (*settings, 1)


def test_flags_take_the_same_durations():
    def invoke(*words):
        return CliRunner().invoke(main, words, catch_exceptions=False)

    plans = {invoke("plan", "--gpus=8", f"--hours={t}").stdout for t in ("36", "1-12", "1d12h")}
    assert len(plans) == 1
    assert "--since: '7' has no unit" in invoke("report", "--since=7").stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "\nnode:\n  kernal_log: x",
            "line 3: unknown key 'node.kernal_log'; did you mean 'kernel_log'?",
        ),
        ("lanes: 8", "unknown key 'lanes'; known keys: mode, slurm"),
        ("mode: observe\nmode: enforce", "line 2: mode is set on line 1 too"),
        ("mode: on", "mode must be enforce or observe, not 'on'"),
        ("node: {gpus: -1}", "node.gpus must be a whole number from 0 up"),
        ("breaker: {max_share: 25}", "breaker.max_share must be between 0 and 1"),
        ("breaker: {window: soon}", "breaker.window: 'soon' is not a duration"),
        ("breaker.window: 10", "'10' has no unit; write 10s for seconds or 10m for minutes"),
        ("breaker.window: 0:00", "the shortest time is 1ms"),
        ("breaker.window: 1,5h", "is not a duration"),
        ("breaker.window: UNLIMITED", "this one needs a limit"),
        ("breaker.window: 99y", "the longest is 50y"),
        ("controller.retention: 6M", "could be minutes or months"),
        ("controller.max_events: 100.000", "must be a whole number"),
        ("gpus.max_leftover_mib: 2 apples", "must be a size, such as"),
        ("node:\n  gpus: 8\nNode.GPUs: 4", "line 3: node.gpus is set on line 2 too"),
        (
            "node:\ngpus: 8",
            "indented and without dashes; did you mean 'node.gpus'?",
        ),
        ("node:\n  mode: observe", "it belongs at the top level"),
        ("max_temperature: 80", "did you mean 'gpus.max_temperature'?"),
        ("node:\n  gpus:", "line 2: node.gpus has no value"),
        ("node:\n  gpus=8\n  name: a", "line 2: write `gpus: 8`, with a colon and a space"),
        ("# x\nmode:observe", "line 2: write `mode: observe`"),
        ("[node]\ngpus: 8", "line 1: write `node:`"),
        ("node:\n  gpus: 8\n name: a", "line 3: this is not YAML"),
        ("node.name: \u201cn1\u201d", "has curly quotes"),
        ("node.run_dir: /run/%n", "variables are not expanded"),
        ("scripts.quick: check | grep x", "no shell runs this"),
        ("nodes:\n  gpu[9-1]: {}", "line 2: 9-1 runs backwards"),
        ("nodes:\n  gpu[1-4: {}", "is not a host list"),
        ("nodes:\n  gpu01-gpu04: {}", "as gpu[01-04]"),
        ("nodes:\n  elsewhere:\n    mood: observe", "line 3: unknown key 'mood'"),
        ("nodes:\n  n1: {node.name: n2}", "cannot set it"),
        ("nodes:\n  gpus: 8", "did you mean 'node.gpus'?"),
        ("node: &a {<<: *a}", "nests without end"),
        pytest.param("- " * 200_000, "nests without end", id="deep"),
        ("controller: {enabled: maybe}", "must be true or false"),
        ("node: {name: [a, b]}", "node.name takes a single value"),
        ("kernel: {xids: {79: panic}}", "kernel.xids.79 must be ignore, warn,"),
        ("kernel: {xids: [79]}", "kernel.xids must hold `key: value` lines"),
        (
            "file_systems: {mounts: [scratch]}",
            "each of file_systems.mounts must be an absolute path",
        ),
        ('scripts: {quick: ["check \'x"]}', "scripts.quick: no closing quotation"),
        ("dcgm: {level_before_return: 5}", "must be a whole number from 0 to 4"),
        ("node: n1", "node must hold `key: value` lines"),
        ("node:\n\tgpus: 8", "line 2: YAML takes no tabs before a key; indent with spaces"),
        (b"\xff\x00\x01", "is not YAML text"),
        pytest.param("#" * (2 << 20), "is over 1 MiB", id="huge"),
    ],
)
def test_an_error_names_the_line_and_the_remedy(tmp_path, content, message):
    with pytest.raises(ResurgeError, match=re.escape(message)):
        load(tmp_path, content)


def test_aliases_that_expand_without_bound_are_refused(tmp_path):
    levels = (f"  h{n}: &a{n} {{<<: [{','.join([f'*a{n - 1}'] * 9)}]}}\n" for n in range(1, 30))
    (tmp_path / "nested.yaml").write_text("nodes:\n  h0: &a0 {node.gpus: 2}\n" + "".join(levels))
    with pytest.raises(ResurgeError, match="aliases expand to over"):
        load_config(tmp_path / "nested.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_typo_gets_the_same_advice_in_each_encoding(encoding, tmp_path):
    (tmp_path / "resurge.yaml").write_text("mode: observe\n[gpus]\npatience: 1s\n", encoding)
    with pytest.raises(ResurgeError, match="line 2: write `gpus:`"):
        load_config(tmp_path / "resurge.yaml")
