"""Defines `resurge run`, and turns its flags, which are torchrun's, into the launcher's options."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
import msgspec
from click.core import ParameterSource

from ckpt.launcher.main import launch
from ckpt.launcher.options import (
    MAX_WORKERS,
    CommandKind,
    Endpoint,
    LaunchOptions,
    LogOptions,
    NodeRange,
    RendezvousOptions,
)
from ckpt.launcher.reporter import Resubmitter
from ckpt.runs.job_context import RETRY_VARIABLE, retry_limits
from requeue.resubmit.dependants import ignore_exit_code
from requeue.resubmit.resume import on_interrupted
from resurge.cli.main import complete_files, config_option, parse_with
from slurm_hooks.core.config import Config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.units import parse_duration

_Decorator = Callable[[Any], Any]

RESUBMITTER = Resubmitter(on_interrupted, ignore_exit_code)
_MAX_NODES = 100_000
_NODE_RANGE = click.IntRange(0, _MAX_NODES)
_DEFAULT_PORTS = {"static": 29500, "c10d": 29400, "etcd": 2379}
_CONF_KEYS = (
    *("join_timeout", "last_call_timeout", "read_timeout", "is_host"),
    *("protocol", "cacert", "cert", "key"),
)
_OUR_FLAGS = (
    *("spares", "retry", "hang-timeout", "peer-timeout", "no-warm-start", "peak-tflops", "config"),
    *("checkpoints", "preload", "no-observe", "peer-copy-rate", "steps", "timeout", "json"),
)
# Commands that would start a launcher of their own, and the module that their workers would run
_TRAINING_MODULES = {
    "trl": "trl.scripts.{}",
    "llamafactory-cli": "llamafactory.launcher",
    "lmf": "llamafactory.launcher",
}
_LAUNCHER_FLAGS = ("accelerate_config", "num_processes", "num_machines", "nproc_per_node", "nnodes")
_UNSUPPORTED = {  # torchrun's flags, with what to do instead
    "start-method": "workers come from a fork server, or with --no-warm-start are new processes",
    "run-path": "the script already runs as `python script.py` would run it",
    "signals-to-handle": "USR1 and TERM ask for a save, and INT, HUP and QUIT end the run",
    "logs-specs": "use --log-dir, --redirects and --tee",
    "duplicate-stdout-filters": "use --tee, and grep",
    "duplicate-stderr-filters": "use --tee, and grep",
    "event-log-handler": "`resurge why --json` gives the events",
}


def _flag(name: str, *short: str, **settings: Any) -> _Decorator:
    """Make an option that, like torchrun's, can also come from a PET_ environment variable."""
    variable = f"PET_{name.replace('-', '_').upper()}"
    return click.option(f"--{name}", *short, envvar=variable, **settings)


def _seconds_flag(name: str, low: float, text: str, default: float | None = None) -> _Decorator:
    def parse(value: str) -> float:
        seconds = 0 if re.fullmatch(r"0(\.0*)?s?", value) else parse_duration(value, bare_unit="s")
        if seconds < low:
            raise ValueError(f"give {low:g} seconds or more")
        return seconds

    check = parse_with(parse)
    return _flag(name, type=str, default=default, callback=check, metavar="SECONDS", help=text)


class TorchrunCommand(click.Command):
    """Accepts flags as torchrun does, and explains those of torchrun that are not supported."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.token_normalize_func = self._full_name
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            name = error.option_name.lstrip("-").replace("_", "-")
            if name in _UNSUPPORTED:
                raise ResurgeError(f"--{name} is not supported: {_UNSUPPORTED[name]}") from None
            raise

    def _full_name(self, typed: str) -> str:
        """Expand a flag that is spelt with underscores, or shortened to an unambiguous prefix."""
        name = typed.replace("_", "-")
        flags = [flag[2:] for param in self.params for flag in param.opts if flag.startswith("--")]
        known = [flag for flag in (*flags, *_UNSUPPORTED, "help") if flag.startswith(name)]
        if len(name) == 1 or name in known or not known:  # a short flag, or nothing to complete
            return name
        # A flag of our own must not spoil an abbreviation that works with torchrun.
        first, *others = [flag for flag in known if flag not in _OUR_FLAGS] or known
        if others:
            raise ResurgeError(f"--{name} could be --{first} or --{others[0]}; write it out")
        return first


@click.command(cls=TorchrunCommand, context_settings={"allow_interspersed_args": False})
@_flag(
    "nproc-per-node",
    metavar="N|gpu|cpu|auto",
    help="Workers on each node. Default: one for each GPU under Slurm, else 1.",
)
@_flag("nnodes", metavar="N|MIN:MAX", help="Nodes that train. Default: srun's, less the spares.")
@_flag("spares", metavar="N", type=_NODE_RANGE, default=0, help="Nodes that replace failed ones.")
@_flag(
    "max-restarts",
    metavar="N",
    type=click.IntRange(0, 10**9),
    help="The most restarts in place per job, after a worker fails or hangs. "
    "Default: no limit while the run makes progress.",
)
@_flag(
    "retry",
    metavar="KEY=VALUE,...",
    default="",
    help="Override keys of the config's `retry` section, such as give_up_after=1d.",
)
@_flag(
    "checkpoints",
    metavar="DIR",
    shell_complete=complete_files,
    help="Where the script saves. New checkpoints count as progress, torn ones are quarantined, "
    "and a Hugging Face or Lightning trainer saves before a preemption and resumes.",
)
@_flag(
    "preload",
    metavar="MODULES",
    default="",
    help="Import these once, such as transformers,trl, so that restarts need not.",
)
@_seconds_flag(
    "hang-timeout",
    0,
    "The least time without progress that is a hang; 0 is off. Default: 60, after which a script "
    "without a Checkpointer, a callback or a Monitor gets only a warning.",
    60,
)
@_flag("no-observe", is_flag=True, help="Do not watch an unchanged script for steps and hangs.")
@_seconds_flag("peer-timeout", 3, "When a node with no heartbeat counts as lost. Default: 15.", 15)
@_flag(
    "peer-copy-rate",
    metavar="GB/S",
    type=click.FloatRange(0, 1e6),
    default=2,
    help="The rate at which snapshots are copied to another node, or 0 for no copies. Default: 2.",
)
@_seconds_flag("shutdown-timeout", 0, "Time for the last save. Default: Slurm's grace time.")
@_flag("no-warm-start", is_flag=True, help="Import torch in each worker, with no fork server.")
@_flag(
    "peak-tflops",
    metavar="N",
    type=click.FloatRange(1e-9, 1e9),
    help="One GPU's peak TFLOP/s, from which MFU is computed.",
)
@_flag("module", "-m", is_flag=True, help="SCRIPT is a module, as for python -m.")
@_flag("no-python", is_flag=True, help="SCRIPT is an executable, to be run without Python.")
@_flag("standalone", is_flag=True, help="Run on this node alone, with a free port.")
@_flag(
    "rdzv-backend",
    metavar="static|c10d|etcd",
    default="static",
    help="The rendezvous backend, for launchers that srun has not started.",
)
@_flag("rdzv-endpoint", metavar="HOST[:PORT]", default="", help="Its address, or a list for etcd.")
@_flag("rdzv-id", metavar="ID", default="", help="An id that all nodes of one job share.")
@_flag("rdzv-conf", metavar="KEY=VALUE,...", default="", help=f"Keys: {', '.join(_CONF_KEYS)}.")
@_flag("node-rank", metavar="N", type=_NODE_RANGE, help="This node's rank, for the static backend.")
@_flag("master-addr", metavar="HOST", help="Node 0's address.")
@_flag("master-port", metavar="PORT", type=click.IntRange(0, 65535), help="Node 0's port.")
@_flag("local-addr", metavar="HOST", default="", help="This node's address, for its peers.")
@_flag("log-dir", type=click.Path(path_type=Path), help="For log files and @record's error files.")
@_flag(
    "redirects",
    "-r",
    metavar="STREAMS",
    default="0",
    help="Send output to log files: 1 is stdout, 2 stderr, 3 both. By local rank: 0:1,1:3.",
)
@_flag("tee", "-t", metavar="STREAMS", default="0", help="As --redirects, but also print it.")
@_flag("local-ranks-filter", metavar="RANKS", default="", help="Print only these, such as 0,1.")
@_flag(
    "numa-binding",
    metavar="node|socket|exclusive|core-complex",  # or click would expand "node" as a flag
    type=click.Choice(["node", "socket", "exclusive", "core-complex"]),
    help="Bind each worker to CPUs near its GPU.",
)
@_flag("virtual-local-rank", is_flag=True, help="Let a worker see only its own GPU, as cuda:0.")
@_flag("role", default="default", hidden=True)
@_flag("monitor-interval", type=float, hidden=True, expose_value=False)  # exits are seen at once
@config_option
@click.argument("script", shell_complete=complete_files)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, shell_complete=complete_files)
def run(script: str, arguments: tuple[str, ...], **flags: Any) -> None:
    """Run a training script, and restart it when it fails or hangs.

    It replaces torchrun. Under Slurm, start it with srun, and it needs no flags. It exits with 0
    when the script has finished, with 75 when it was interrupted and should be resubmitted, and
    with another code when a retry would not help.
    """
    launch(parse_options(script, arguments, flags), RESUBMITTER)


def parse_options(script: str, arguments: Sequence[str], flags: dict[str, Any]) -> LaunchOptions:
    """Check the flags of `resurge run`, and return them as the launcher's options."""
    if flags["module"] and flags["no_python"]:
        raise ResurgeError("--module and --no-python exclude each other; drop one")
    size = _parse_nnodes(flags["nnodes"])
    if flags["standalone"] and ((size and size.min_nodes > 1) or flags["spares"]):
        raise ResurgeError("--standalone is for one node; drop it, or --nnodes and --spares")
    kind, command = _parse_command(script, arguments, flags)
    if flags["preload"] and (flags["no_warm_start"] or kind == "program"):
        raise ResurgeError(
            "--preload needs the warm start; drop it, --no-warm-start or --no-python"
        )
    unchanged = ("spares", "max_restarts", "hang_timeout", "peer_timeout", "shutdown_timeout")
    hang_timeout_source = click.get_current_context().get_parameter_source("hang_timeout")
    options = LaunchOptions(
        command=command,
        kind=kind,
        preload=_parse_modules(flags["preload"]),
        observe=not flags["no_observe"],
        peer_copy_rate=flags["peer_copy_rate"] * 1e9,
        checkpoints=_parse_checkpoints(flags["checkpoints"]),
        is_hang_timeout_given=hang_timeout_source is not ParameterSource.DEFAULT,
        nproc_per_node=_parse_nproc(flags["nproc_per_node"]),
        size=size,
        standalone=flags["standalone"],
        warm_start=not flags["no_warm_start"],
        rendezvous=RendezvousOptions() if flags["standalone"] else _parse_rendezvous(flags),
        logs=_parse_logs(flags),
        **{
            name: flags[name]
            for name in (*unchanged, "peak_tflops", "role", "numa_binding", "virtual_local_rank")
        },
    )
    if flags["retry"]:  # through the environment, since the Checkpointer asks the policy too
        os.environ[RETRY_VARIABLE] = flags["retry"]
    retry_limits(Config())  # so that a mistake shows at once
    return options


def _match(pattern: str, flag: str, text: str, expected: str) -> re.Match[str]:
    if match := re.fullmatch(pattern, text, re.ASCII):
        return match
    raise _bad_value(flag, text, expected)


def _bad_value(flag: str, text: str, expected: str) -> ResurgeError:
    return ResurgeError(f"--{flag}={text[:100]!r} is not understood; give {expected}")


def _parse_command(
    script: str, arguments: Sequence[str], flags: dict[str, Any]
) -> tuple[CommandKind, list[str]]:
    """Return what the workers run. A framework's own launcher gives way to its training module."""
    kind: CommandKind = (
        "module" if flags["module"] else "program" if flags["no_python"] else "script"
    )
    template = _TRAINING_MODULES.get(Path(script).name) if arguments else None
    runs_as_given = kind != "script" or Path(script).is_file()
    if not template or (runs_as_given and not flags["checkpoints"]):
        return kind, [script, *arguments]
    action, *rest = arguments
    if "{}" not in template and action != "train":
        raise ResurgeError(f"only `{script} train` can run under Resurge, not {action!r}")
    names = (word.partition("=")[0].replace("-", "_").lstrip("_") for word in rest)
    if flag := next((name for name in names if name in _LAUNCHER_FLAGS), None):
        raise ResurgeError(
            f"--{flag} is for the launcher that `resurge run` replaces; drop it, and use "
            "--nproc-per-node before the command, or the trainer's --deepspeed or --fsdp"
        )
    return "module", [template.format(action), *rest]


def _parse_modules(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",") if name.strip()]
    if not all(part.isidentifier() for name in names for part in name.split(".")):
        raise _bad_value("preload", text, "names of modules, such as transformers,trl")
    return names


def _parse_checkpoints(text: str | None) -> str | None:
    if text is not None and (not text or "://" in text or os.path.isfile(text)):  # noqa: PTH113
        raise _bad_value("checkpoints", text, "a directory that all nodes have mounted")
    return text


def _parse_nproc(text: str | None) -> int | str | None:
    if text is None or text in ("gpu", "cpu", "auto"):
        return text
    expected = f"gpu, cpu, auto, or a number from 1 to {MAX_WORKERS}"
    count = int(_match(r"\d{1,9}", "nproc-per-node", text, expected)[0])
    if not 1 <= count <= MAX_WORKERS:
        raise _bad_value("nproc-per-node", text, expected)
    return count


def _parse_nnodes(text: str | None) -> NodeRange | None:
    if text is None:
        return None
    expected = f"N or MIN:MAX, from 1 to {_MAX_NODES}"
    low, high = _match(r"(\d{1,9})(?::(\d{1,9}))?", "nnodes", text, expected).groups()
    size = NodeRange(int(low), int(high or low))
    if not 1 <= size.min_nodes <= size.max_nodes <= _MAX_NODES:
        raise _bad_value("nnodes", text, expected)
    return size


def _parse_rendezvous(flags: dict[str, Any]) -> RendezvousOptions:
    backend = _match(
        "(static|c10d|etcd)(-v2)?", "rdzv-backend", flags["rdzv_backend"], "static, c10d or etcd"
    )[1]
    texts = [text.strip() for text in flags["rdzv_endpoint"].split(",") if text.strip()]
    endpoints = [_parse_endpoint(text, _DEFAULT_PORTS[backend]) for text in texts]
    host, port = flags["master_addr"], flags["master_port"]
    is_static = host or port is not None or flags["node_rank"] is not None
    if not endpoints and is_static and backend == "static":
        endpoints = [Endpoint(host or "", _DEFAULT_PORTS[backend] if port is None else port)]
    if backend == "etcd" and not endpoints:
        raise ResurgeError("--rdzv-backend=etcd needs --rdzv-endpoint=HOST:PORT")
    conf = dict(item.strip().partition("=")[::2] for item in flags["rdzv_conf"].split(",") if item)
    if "timeout" in conf:  # the static backend's name for it
        conf["join_timeout"] = conf.pop("timeout")
    if unknown := conf.keys() - set(_CONF_KEYS):
        raise ResurgeError(
            f"--rdzv-conf {min(unknown)!r} is not supported; the keys are {', '.join(_CONF_KEYS)}"
        )
    given = {"id": flags["rdzv_id"], **{k: flags[k] for k in ("node_rank", "local_addr")}}
    try:
        fields = {**conf, **given, "backend": backend, "endpoints": endpoints}
        return msgspec.convert(fields, RendezvousOptions, strict=False)
    except msgspec.ValidationError as error:
        raise ResurgeError(f"--rdzv-conf is not understood: {error}") from None


def _parse_endpoint(text: str, default_port: int) -> Endpoint:
    pattern = r"(?:\[([\w:.%]{2,99})\]|([\w-]{1,63}(?:\.[\w-]{1,63})*\.?))(?::(\d{1,5}))?"
    ipv6, name, port = _match(pattern, "rdzv-endpoint", text, "HOST or HOST:PORT").groups()
    if int(port or 0) > 65535:
        raise _bad_value("rdzv-endpoint", text, "a port up to 65535")
    return Endpoint(ipv6 or name, int(port or default_port))


def _parse_logs(flags: dict[str, Any]) -> LogOptions:
    def streams(flag: str) -> dict[int | None, int]:
        expected = "0, 1 (stdout), 2 (stderr) or 3 (both), or LOCAL_RANK:STREAMS pairs"
        text = _match(r"[0-3]|\d{1,9}:[0-3](,\d{1,9}:[0-3])*", flag, flags[flag], expected)[0]
        pairs = (pair.rpartition(":") for pair in text.split(","))
        return {int(rank) if rank else None: int(choice) for rank, _, choice in pairs}

    expected, text = "local ranks, such as 0,1", flags["local_ranks_filter"]
    ranks = _match(r"(\d{1,9}(,\d{1,9})*)?", "local-ranks-filter", text, expected)[0]
    return LogOptions(
        log_dir=flags["log_dir"],
        redirects=streams("redirects"),
        tee=streams("tee"),
        shown_ranks=frozenset(map(int, ranks.split(","))) if ranks else None,
    )
