"""`resurge plan`, by its command line."""

import json
import math
import re
import shlex

import pytest
from click.testing import CliRunner
from support import CHECKOUT

from requeue.reports.plan import poisson_bound
from resurge.cli.main import main


def invoke(flags):
    return CliRunner().invoke(main, ["plan", *shlex.split(flags)], catch_exceptions=False)


def plan(flags):
    return json.loads(invoke(f"{flags} --json").stdout)


def test_ten_thousand_gpus_fail_every_15_hours():
    assert plan("--gpus 10,000 --gpu-mtbf 150,000")["hours_between_failures"] == 15


def test_a_save_of_two_minutes_at_7_failures_in_100_hours_is_due_every_58_6_minutes():
    result = plan("--gpus 10,500 --save-time 2m")
    assert 1 / result["hours_between_failures"] == pytest.approx(0.07)
    assert round(result["interval_seconds"] / 60, 1) == 58.6
    assert result["overhead_percent"] == pytest.approx(100 * math.sqrt(2 * 0.07 * 2 / 60))


def test_4096_gpus_for_72_hours_expect_1_97_failures_and_lose_2_05_percent():
    result = plan("--gpus 4096 --hours 72 --price 2")
    assert round(result["expected_failures"], 2) == 1.97
    assert round(result["manual_loss_percent"], 2) == 2.05
    assert result["run_cost"] == 4096 * 72 * 2
    assert result["money_at_stake"] == pytest.approx(1.96608 * (45 - 5) / 60 * 4096 * 2)


@pytest.mark.parametrize("gpus", ["", "--gpus 8", "--gpus 4096"])
def test_70b_parameters_are_700_gb_and_take_140_s_however_they_are_sharded(gpus):
    result = plan(f"--params 70B --storage-speed 5GB/s {gpus}")
    assert (result["checkpoint_bytes"], result["save_seconds"]) == (700e9, 140)


def test_a_measured_save_outranks_the_one_worked_out():
    assert plan("--params 70B --storage-speed 5 --save-time 3")["save_seconds"] == 3


def test_spares_are_the_poisson_bound():
    means = 1e-12, 0.01, 0.011, 1, 1.6, 10, 100
    assert [poisson_bound(mean) for mean in means] == [0, 0, 1, 4, 5, 18, 124]
    assert poisson_bound(1e6) == pytest.approx(1e6 + 2.3263 * 1e3, abs=2)  # the normal limit
    assert plan("--gpus 10k --repair-time 150")["spare_nodes"] == 18


@pytest.mark.parametrize(
    ("flag", "spellings"),
    [
        ("--gpus", ["10000", "10,000", "10k", "1e4"]),
        ("--hours", ["72", "72h", "3d", "4,320 min"]),
        ("--gpu-mtbf", ["50000", "50,000h", "50k"]),
        ("--params", ["1.1B", "1.1b", "1100M", "1.1e9", "1,100,000,000"]),
        ("--storage-speed", ["5", "5GB/s", "5 gb/s", "5000MB/s", "40Gb/s", "40gbps", "40 Gbit/s"]),
        ("--storage-speed", ["1GiB/s", "1024MiB/s", "1073.741824MB/s"]),
        ("--save-time", ["30", "30s", ".5m"]),
        ("--manual-recovery", ["90", "1.5h"]),
    ],
)
def test_input_is_taken_as_people_type_it(flag, spellings):
    rest = "--gpus 8 --hours 1 --params 7B --storage-speed 1"
    first, *others = (invoke(f"{rest} {flag} '{text}'").stdout for text in spellings)
    assert first != invoke(rest).stdout
    assert set(others) == {first}


def test_nonsense_is_refused_in_one_line():
    flags = re.findall(r"(?m)^  (--[a-z-]+) \d", invoke("--help").stdout)
    assert len(flags) == 11
    nonsense = ["0", "-1", "nan", "inf", "1e999", "9" * 5000, "", "2,5", "5 apples", "1\n2"]
    cases = [(flag, text) for flag in flags for text in nonsense]
    for flag, text in [*cases, ("--gpus", "1.5"), ("--params", "70"), ("--params", "70GB")]:
        done = invoke(f"{flag} '{text}'")
        (line,) = done.stderr.splitlines()
        assert (done.exit_code, done.stdout) == (1, "")
        assert f"{flag} cannot be" in line
        assert "such as" in line


def test_what_is_unknown_names_the_flags_that_supply_it():
    examples = dict(re.findall(r"(?m)^  (--[a-z-]+) (\d\S*)", invoke("--help").stdout))
    result = plan("")
    assert {name for name, value in result.items() if value is None} == set(result["needs"])
    assert len(result["needs"]) == 12
    for name, flags in result["needs"].items():
        assert plan(" ".join(f"{flag} {examples[flag]}" for flag in flags))[name] > 0
    assert plan("--params 7B")["needs"]["save_seconds"] == ["--storage-speed"]
    assert re.search(r"Expected failures +unknown; give --hours\n", invoke("--gpus 8").stdout)


def test_defaults_come_from_the_config_and_are_shown_as_assumptions(tmp_path):
    (tmp_path / "empty.yaml").write_text(
        "checkpoint: {gpu_hours_between_failures: 50000}\n"
        "report: {price_per_gpu_hour: 3, currency: EUR, manual_recovery: 1h}"
    )
    result = plan("--gpus 1000 --hours 100")
    assert (result["expected_failures"], result["manual_loss_percent"]) == (2, 2)
    assert (result["run_cost"], result["currency"]) == (300_000, "EUR")
    for words in ("50,000 h", "60 min by hand", "3 EUR", "24 h", "99%"):
        assert words in " ".join(result["assumptions"])
    assert plan("--gpus 1000 --hours 100 --price 1")["run_cost"] == 100_000


def test_a_hopeless_run_loses_no_more_than_all_and_is_called_rough():
    result = plan("--gpus 1M --save-time 1h")
    assert (result["overhead_percent"], result["manual_loss_percent"]) == (100, 100)
    assert "rough" in result["assumptions"][-1]


def test_the_manual_shows_what_is_printed():
    manual = (CHECKOUT / "docs/plan.md").read_text()
    flags, table = re.search(r"(?s)\$ resurge plan (.*?)\n(.*?)```", manual).groups()
    assert invoke(flags).stdout.startswith(table)
    assert [field for field in plan(flags) if f"`{field}`" not in manual] == []
