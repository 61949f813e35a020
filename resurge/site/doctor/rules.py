"""The table of the site's settings that bear on recovery. Each rule is a pure function."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from resurge.site.doctor.verdicts import finding
from resurge.site.slurm_conf import SiteConf
from slurm_hooks.core.config import Config
from slurm_hooks.core.events import EXIT_INTERRUPTED
from slurm_hooks.core.findings import Finding, Verdict
from slurm_hooks.core.hostlist import expand, expand_ranges, format_host_list
from slurm_hooks.node.hooks import HOOK_TIMEOUTS
from slurm_hooks.slurm.model import Node, SlurmSettings, is_json_object
from slurm_hooks.slurm.settings import parse_version

MIN_SAVE_SECONDS = 30  # a large state needs more
_MIN_REBOOT_SECONDS = 600
_MAX_SLURMD_TIMEOUT = 300
_DEFAULT_MAX_BATCH_REQUEUE = 5
_SUSPEND_EXC_STATES_VERSION = (23, 2)
_OLDEST_REDIS = (6, 2)


@dataclass(frozen=True)
class Site:
    """Holds what the rules judge."""

    settings: SlurmSettings
    config: Config
    partitions: Sequence[Mapping[str, str]] = ()
    nodes: Collection[Node] = ()
    controller_host: str = ""  # this host's short name, if a controller runs here
    cgroup_conf: SiteConf = field(default_factory=SiteConf)  # scontrol prints only part of it

    def has(self, key: str, flag: str) -> bool:
        """Return whether a key lists this flag."""
        return flag.lower() in self.settings.flags(key)


Rule = Callable[[Site], Iterator[Finding]]
Condition = Callable[[Site], object]


def judge_site(site: Site) -> Iterator[Finding]:
    """Apply every rule."""
    for rule in _RULES:
        yield from rule(site)


def judge_redis_version(version: str) -> Finding:
    """Check that Redis is of a supported release, if it tells its own."""
    release = tuple(map(int, re.findall(r"\d+", version)))
    is_ok = not release or release >= _OLDEST_REDIS
    advice = "Upgrade it to {}.{} or later.".format(*_OLDEST_REDIS)
    return finding("Redis", "version", version or "unknown", is_ok, advice, Verdict.WARNING)


def _judge(
    site: Site, key: str, is_ok: bool, why: str, value: object, verdict: Verdict = Verdict.WARNING
) -> Finding:
    """Return the finding on a key, whose remedy is to give it `value`, or to remove it."""
    advice = f"{why} In slurm.conf:\n{key}={value}" if value else f"{why} Remove {key}."
    return finding("Slurm", key, site.settings[key] or "not set", is_ok, advice, verdict)


def _when(condition: Condition, rule: Rule) -> Rule:
    return lambda site: rule(site) if condition(site) else iter(())


def _value(
    key: str, is_ok: Callable[[str], bool], value: str, why: str, verdict: Verdict = Verdict.WARNING
) -> Rule:
    return lambda site: iter([_judge(site, key, is_ok(site.settings[key]), why, value, verdict)])


def _at_least(key: str, least: int, why: str) -> Rule:
    """Require a number of at least `least`, if this release has the key."""

    def rule(site: Site) -> Iterator[Finding]:
        if site.settings.all(key):
            number = site.settings.number(key)
            yield _judge(site, key, number is None or number >= least, why, least)

    return rule


def _with(key: str, flag: str, why: str) -> Rule:
    def rule(site: Site) -> Iterator[Finding]:
        flags = ",".join([*site.settings.all(key), flag])
        yield _judge(site, key, site.has(key, flag), why, flags)

    return rule


def _without(key: str, flag: str, why: str) -> Rule:
    def rule(site: Site) -> Iterator[Finding]:
        if site.has(key, flag):
            rest = [
                other for other in site.settings[key].split(",") if other.lower() != flag.lower()
            ]
            yield _judge(site, key, False, why, ",".join(rest))

    return rule


def _tolerated(key: str, flag: str, how: str) -> Rule:
    """Say, in a healthy finding, how Resurge copes with a flag."""

    def rule(site: Site) -> Iterator[Finding]:
        if site.has(key, flag):
            yield finding("Slurm", f"{key}={flag}", how, True, "")

    return rule


def _min_job_age(site: Site) -> Iterator[Finding]:
    controller, age = site.config.controller, site.settings.number("MinJobAge")
    least = math.ceil(max(controller.late_fault_window, 10 * controller.poll_interval))
    why = "Slurm forgets a job before a late fault on its node can get it resubmitted."
    yield _judge(site, "MinJobAge", not age or age >= least, why, least)  # 0 is endless


def _slurmd_timeout(site: Site) -> Iterator[Finding]:
    timeout = site.settings.number("SlurmdTimeout") or 0
    why = "A job with a dead node waits this long to be resubmitted, and with 0 for ever."
    verdict = Verdict.WARNING if timeout else Verdict.FAULTY
    yield _judge(site, "SlurmdTimeout", 0 < timeout <= _MAX_SLURMD_TIMEOUT, why, 120, verdict)


def _requeue_exit_hold(site: Site) -> Iterator[Finding]:
    held = []
    with suppress(ValueError):
        held = list(map(int, expand_ranges(site.settings["RequeueExitHold"])))
    why = f"Slurm would hold each interrupted job, which exits with {EXIT_INTERRUPTED}."
    others = ",".join(str(code) for code in held if code != EXIT_INTERRUPTED)
    yield _judge(site, "RequeueExitHold", EXIT_INTERRUPTED not in held, why, others, Verdict.FAULTY)


def _signal_children(site: Site) -> Iterator[Finding]:
    """Neither value saves a wrapper script: it dies of the signal, and Slurm kills the rest."""
    key = "SignalChildrenProcesses"
    how = "a script that srun starts must `exec` its launcher, which warns if it does not"
    yield finding("Slurm", key, f"{site.cgroup_conf.last(key) or 'no'}; {how}", True, "")


def _alloc_nodes(site: Site) -> Iterator[Finding]:
    host, managed = site.controller_host, site.config.controller.partitions
    for partition in site.partitions:
        name, hosts = partition["PartitionName"], partition.get("AllocNodes", "ALL")
        if hosts == "ALL":
            continue
        is_ok = not host or host in expand(hosts) or bool(managed and name not in managed)
        reading = f"{hosts}; a job that other hosts cannot resubmit is requeued"
        advice = (
            f"Slurm refuses sbatch from the controller's host. On the line PartitionName={name} "
            f"in slurm.conf:\nAllocNodes={hosts},{host}"
        )
        yield finding("Slurm", f"AllocNodes of {name}", reading, is_ok, advice, Verdict.WARNING)


def _rate_limit(site: Site) -> Iterator[Finding]:
    if site.has("SlurmctldParameters", "rl_enable"):
        is_ok = site.config.controller.enabled
        reading = (
            "the controller retries for a day" if is_ok else "is set, and no controller is enabled"
        )
        advice = (
            "Many jobs of one user that are preempted at once may be killed before they can "
            "resubmit themselves. Run a controller, and set controller.enabled."
        )
        name = "SlurmctldParameters=rl_enable"
        yield finding("Slurm", name, reading, is_ok, advice, Verdict.WARNING)


def _json_comments(site: Site) -> Iterator[Finding]:
    """Another program owns such a Comment, so the node alone keeps its drain record."""
    if names := [node.name for node in site.nodes if is_json_object(node.comment)]:
        reading = "is JSON and is left alone, so node.state_dir must outlive a reboot"
        yield finding(format_host_list(names), "Comment", reading, True, "")


def _suspends_idle_nodes(site: Site) -> bool:
    times = [site.settings["SuspendTime"], *(p.get("SuspendTime", "") for p in site.partitions)]
    return bool(site.settings["SuspendProgram"]) and any(time[:1].isdigit() for time in times)


def _can_exclude_states(site: Site) -> bool:
    return (parse_version(site.settings["SLURM_VERSION"]) or (0, 0)) >= _SUSPEND_EXC_STATES_VERSION


def _suspend_exc_states(site: Site) -> Iterator[Finding]:
    why = "Slurm powers down a drained node, and so the agent that would return it to service."
    if _can_exclude_states(site):
        yield from _with("SuspendExcStates", "DRAIN", why)(site)
    else:
        advice = f"{why} Power such a node up by hand, or upgrade Slurm to 23.02 and exclude DRAIN."
        reading = "not in this release"
        yield finding("Slurm", "SuspendExcStates", reading, False, advice, Verdict.WARNING)


def _suspends_drained_nodes(site: Site) -> bool:
    return _suspends_idle_nodes(site) and not site.has("SuspendExcStates", "DRAIN")


def _reboots(site: Site) -> bool:
    return site.config.recovery.reboot


def _has_accounting(site: Site) -> bool:
    return "slurmdbd" in site.settings["AccountingStorageType"]


_SLOW_HOOK = "Slurm may kill a hook that waits for a slow driver, and then drains the node."
_LOST_DEPENDANTS = "Slurm may remove the jobs that wait for an interrupted run."

_RULES: tuple[Rule, ...] = (
    # Resubmission
    _min_job_age,
    _slurmd_timeout,
    _requeue_exit_hold,
    _alloc_nodes,
    _value(
        "JobRequeue",
        lambda value: value != "0",
        "1",
        "Arrays, and jobs from plain sbatch, cannot be requeued without --requeue.",
    ),
    _at_least(
        "MaxBatchRequeue",
        _DEFAULT_MAX_BATCH_REQUEUE,
        "Slurm holds a job after this many failed launches, and only an admin can release it.",
    ),
    _without("DependencyParameters", "kill_invalid_depend", _LOST_DEPENDANTS),
    _without("SchedulerParameters", "kill_invalid_depend", _LOST_DEPENDANTS),
    _rate_limit,
    _tolerated("SlurmctldParameters", "enable_configless", "each host uses its own slurm.conf"),
    _tolerated("PrivateData", "nodes", "users' reports and controllers leave out the nodes"),
    _value(
        "AccountingStorageType",
        lambda value: "slurmdbd" in value,
        "accounting_storage/slurmdbd",
        "Without slurmdbd, a job that ends while no controller runs needs `resurge resume`.",
    ),
    _when(
        _has_accounting,
        _with(
            "AccountingStoreFlags",
            "job_comment",
            "A job with --comment=resurge that ends while no controller runs is not resubmitted.",
        ),
    ),
    # Jobs' processes
    _at_least("KillWait", MIN_SAVE_SECONDS, "A job that gets TERM has little time to save."),
    _value(
        "ProctrackType",
        lambda value: "cgroup" in value,
        "proctrack/cgroup",
        "A job's processes can outlive it, and keep their GPUs.",
    ),
    _when(lambda site: "cgroup" in site.settings["ProctrackType"], _signal_children),
    _without(
        "TaskPluginParam",
        "OOMKillStep",
        "One worker's OOM kill also ends its launchers and their snapshots, unless the job has "
        "--oom-kill-step=0.",
    ),
    _tolerated("LaunchParameters", "use_interactive_step", "a launcher tells a shell from a task"),
    # Hooks
    _at_least("PrologTimeout", math.ceil(HOOK_TIMEOUTS["prolog"]) + 5, _SLOW_HOOK),
    _at_least("EpilogTimeout", math.ceil(HOOK_TIMEOUTS["epilog"]) + 5, _SLOW_HOOK),
    _at_least("PrologEpilogTimeout", math.ceil(HOOK_TIMEOUTS["epilog"]) + 5, _SLOW_HOOK),
    _without(
        "PrologFlags", "NoHold", "A script may start while another node's prolog rejects its job."
    ),
    _when(
        lambda site: site.settings["ConstrainDevices"] == "yes",
        _tolerated("PrologFlags", "RunInJob", "the agent counts the GPUs; no DCGM after a failure"),
    ),
    # Drained nodes
    _when(
        _reboots,
        _value("RebootProgram", bool, "/usr/sbin/reboot", "recovery.reboot is on.", Verdict.FAULTY),
    ),
    _when(
        _reboots,
        _at_least(
            "ResumeTimeout",
            _MIN_REBOOT_SECONDS,
            "Slurm gives up on a node that takes longer to reboot.",
        ),
    ),
    _when(_suspends_idle_nodes, _suspend_exc_states),
    _when(
        _suspends_drained_nodes,
        _without(
            "SlurmctldParameters",
            "idle_on_node_suspend",
            "Slurm clears the drain of a node that it powers down, which then returns untested.",
        ),
    ),
    _json_comments,
)
