"""How `resurge doctor` judges Slurm's settings. The values are as `scontrol show` prints them."""

import pytest

from resurge.site.doctor.rules import Site, judge_redis_version, judge_site
from resurge.site.slurm_conf import SiteConf
from slurm_hooks.core.config import Config, ControllerConfig, RecoveryConfig
from slurm_hooks.slurm.model import Node, SlurmSettings

SOUND = {
    "SLURM_VERSION": "26.05.3",
    "AccountingStorageType": "accounting_storage/slurmdbd",
    "AccountingStoreFlags": "job_comment",
    "MaxBatchRequeue": "5",
    "ProctrackType": "proctrack/cgroup",
    "SlurmdTimeout": "300 sec",
    "SuspendExcStates": "(null)",
    "SuspendTime": "INFINITE",
}
POWER_SAVING = {"SuspendProgram": "/sbin/off", "SuspendTime": "600 sec"}


def judge(values, config=None, **facts):
    text = "".join(f"{key:24}= {value}\n" for key, value in (SOUND | values).items())
    site = Site(SlurmSettings(text), config or Config(), **facts)
    return {found.check: found for found in judge_site(site)}


def problems(values, config=None, **facts):
    """Return the last line of the advice for each check that is not healthy."""
    findings = judge(values, config, **facts).values()
    return {f.check: f.advice.splitlines()[-1] for f in findings if f.verdict != "healthy"}


def test_each_line_that_the_doctor_prints_fixes_its_setting():
    values = {
        "MinJobAge": "10 sec",
        "KillWait": "5 sec",
        "JobRequeue": "0",
        "MaxBatchRequeue": "1",
        "SlurmdTimeout": "0 sec",
        "RequeueExitHold": "1,75",
        "PrologEpilogTimeout": "30",
        "RebootProgram": "(null)",
        "ResumeTimeout": "60 sec",
        "PrologFlags": "Alloc,NoHold",
        "DependencyParameters": "kill_invalid_depend,max_depend_depth=5",
        "ProctrackType": "proctrack/pgid",
        "TaskPluginParam": "OOMKillStep,cores",
        "AccountingStorageType": "(null)",
        "SuspendExcStates": "DOWN",
        "SlurmctldParameters": "idle_on_node_suspend,cloud_dns",
    }
    config = Config(recovery=RecoveryConfig(reboot=True))
    fixed = dict(line.split("=", 1) for line in problems(POWER_SAVING | values, config).values())
    assert (fixed.keys(), problems(POWER_SAVING | fixed, config)) == (values.keys(), {})
    assert fixed["DependencyParameters"] == "max_depend_depth=5"
    assert (fixed["SuspendExcStates"], fixed["TaskPluginParam"]) == ("DOWN,DRAIN", "cores")


@pytest.mark.parametrize(
    ("key", "flag"),
    [
        ("PrologFlags", "RunInJob"),
        ("SlurmctldParameters", "enable_configless"),
        ("LaunchParameters", "use_interactive_step"),
        ("PrivateData", "nodes"),
    ],
)
def test_a_setting_that_resurge_copes_with_is_named_and_raises_no_warning(key, flag):
    values = {key: f"other,{flag}", "ConstrainDevices": "yes"}
    assert judge(values).keys() - judge({}).keys() == {f"{key}={flag}"}
    assert problems(values) == {}


def test_rate_limits_call_for_a_controller():
    values = {"SlurmctldParameters": "rl_enable,rl_bucket_size=30"}
    assert "controller.enabled" in problems(values)["SlurmctldParameters=rl_enable"]
    assert problems(values, Config(controller=ControllerConfig(enabled=True))) == {}


def test_hooks_in_the_job_matter_only_where_devices_are_constrained():
    assert judge({"PrologFlags": "RunInJob", "ConstrainDevices": "no"}) == judge({})


def test_who_gets_signals_is_read_from_cgroup_conf():
    key, conf = "SignalChildrenProcesses", SiteConf({"signalchildrenprocesses": ["yes"]})
    assert judge({})[key].reading.startswith("no;")
    assert judge({}, cgroup_conf=conf)[key].reading.startswith("yes;")
    assert key not in judge({"ProctrackType": "proctrack/linuxproc"})


def test_accounting_must_keep_comments():
    key = "AccountingStoreFlags"
    assert problems({key: "(null)"}) == {key: f"{key}=job_comment"}
    assert problems({key: "job_env"}) == {key: f"{key}=job_env,job_comment"}
    assert key not in judge({key: "(null)", "AccountingStorageType": "(null)"})


def test_power_saving_must_leave_drained_nodes_on():
    clears = {"SuspendProgram": "/sbin/off", "SlurmctldParameters": "idle_on_node_suspend"}
    partitions = [{"PartitionName": "cloud", "SuspendTime": "600"}]
    assert problems(clears) == {}
    assert problems(clears, partitions=partitions).keys() == {
        "SuspendExcStates",
        "SlurmctldParameters",
    }
    assert problems(clears | POWER_SAVING | {"SuspendExcStates": "drain"}) == {}
    assert "23.02" in problems(POWER_SAVING | {"SLURM_VERSION": "22.05.8"})["SuspendExcStates"]


@pytest.mark.parametrize(
    ("host", "managed", "expected"),
    [
        ("", [], []),
        ("login2", [], []),
        ("head", ["other"], []),
        ("head", [], ["AllocNodes=login[1-2],head"]),
    ],
)
def test_the_controllers_host_must_be_allowed_to_submit(host, managed, expected):
    partitions = [
        {"PartitionName": "main", "AllocNodes": "login[1-2]"},
        {"PartitionName": "other", "AllocNodes": "ALL"},
    ]
    config = Config(controller=ControllerConfig(partitions=managed))
    assert [*problems({}, config, partitions=partitions, controller_host=host).values()] == expected


@pytest.mark.parametrize(
    ("version", "verdict"),
    [("6.0.16", "warning"), ("6.2.0", "healthy"), ("10.0.1", "healthy"), ("", "healthy")],
)
def test_an_old_redis_gets_a_warning(version, verdict):
    assert judge_redis_version(version).verdict == verdict


def test_nodes_whose_comment_is_json_are_named():
    comments = {"n1": '{"podName": "a"}', "n2": '{"podName": "b"}', "n3": "rack 4"}
    nodes = [Node(name, frozenset(), comment=comment) for name, comment in comments.items()]
    found = judge({}, nodes=nodes)["Comment"]
    assert (found.subject, found.verdict) == ("n[1-2]", "healthy")
