"""`resurge run`, with torchrun's flags."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import msgspec

from ckpt.launcher.main import launch
from ckpt.launcher.options import MAX_WORKERS, Endpoint, Logs, Options, Rendezvous, Size
from ckpt.launcher.reporter import Resubmitter
from ckpt.runs.job_context import RETRY_VARIABLE, retry_limits
from requeue.resubmit.dependants import ignore_exit_code
from requeue.resubmit.resume import on_interrupted
from resurge.cli.main import complete_files, config_option, parse_with
from slurm_hooks.core.config import Config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.units import parse_duration

_Decorator = Callable[[Any], Any]

_MAX_NODES = 100_000
_PORTS = {"static": 29500, "c10d": 29400, "etcd": 2379}
_CONF_KEYS = (
    *("join_timeout", "last_call_timeout", "read_timeout", "is_host"),
    *("protocol", "cacert", "cert", "key"),
)
_OUR_FLAGS = (
    *("spares", "retry", "hang-timeout", "peer-timeout", "no-warm-start", "peak-tflops", "config"),
)
# With what to do instead
_UNSUPPORTED = {
    "start-method": "workers are forked warm, or with --no-warm-start run as new processes",
    "run-path": "the script already runs as `python script.py` would run it",
    "signals-to-handle": "USR1 and TERM ask for a save, and INT, HUP and QUIT end the run",
    "logs-specs": "use --log-dir, --redirects and --tee",
    "duplicate-stdout-filters": "use --tee, and grep",
    "duplicate-stderr-filters": "use --tee, and grep",
    "event-log-handler": "`resurge why --json` gives the events",
}


def _flag(name: str, *short: str, **settings: Any) -> _Decorator:
    """Like torchrun's, it can come from a PET_ variable."""
    variable = f"PET_{name.replace('-', '_').upper()}"
    return click.option(f"--{name}", *short, envvar=variable, **settings)


def _seconds(name: str, least: float, text: str, default: float | None = None) -> _Decorator:
    def parse(value: str) -> float:
        seconds = 0 if re.fullmatch(r"0(\.0*)?s?", value) else parse_duration(value, bare_unit="s")
        if seconds < least:
            raise ValueError(f"give {least:g} seconds or more")
        return seconds

    read = parse_with(parse)
    return _flag(name, type=str, default=default, callback=read, metavar="SECONDS", help=text)


class _Run(click.Command):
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
        """Like torchrun, take both spellings, and any start of a name that only one flag has."""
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


@click.command(cls=_Run, context_settings={"allow_interspersed_args": False})
@_flag(
    "nproc-per-node",
    metavar="N|gpu|cpu|auto",
    help="Workers on each node. Default: one for each GPU under Slurm, else 1.",
)
@_flag("nnodes", metavar="N|MIN:MAX", help="Nodes that train. Default: srun's, less the spares.")
@_flag(
    "spares",
    metavar="N",
    type=click.IntRange(0, _MAX_NODES),
    default=0,
    help="Nodes to keep waiting.",
)
@_flag(
    "max-restarts",
    metavar="N",
    type=click.IntRange(0, 10**9),
    help="Restarts after failures, in all. Default: any number, while the run gets further.",
)
@_flag(
    "retry",
    metavar="KEY=VALUE,...",
    default="",
    help="Changes the config's `retry` section, such as give_up_after=1d.",
)
@_seconds("hang-timeout", 0, "The shortest silence that is a hang; 0 for none. Default: 60.", 60)
@_seconds("peer-timeout", 3, "The silence after which a launcher is lost. Default: 15.", 15)
@_seconds("shutdown-timeout", 0, "The longest that a last save may take. Default: Slurm's grace.")
@_flag("no-warm-start", is_flag=True, help="Let each worker import torch itself.")
@_flag(
    "peak-tflops",
    metavar="N",
    type=click.FloatRange(1e-9, 1e9),
    help="One GPU's peak, for the MFU.",
)
@_flag("module", "-m", is_flag=True, help="SCRIPT is a module, as for python -m.")
@_flag("no-python", is_flag=True, help="SCRIPT is any program.")
@_flag("standalone", is_flag=True, help="One node, on a free port.")
@_flag(
    "rdzv-backend",
    metavar="static|c10d|etcd",
    default="static",
    help="How nodes meet without srun.",
)
@_flag("rdzv-endpoint", metavar="HOST[:PORT]", default="", help="Where they meet; for etcd a list.")
@_flag("rdzv-id", metavar="ID", default="", help="The same on all nodes of one job.")
@_flag("rdzv-conf", metavar="KEY=VALUE,...", default="", help=f"{', '.join(_CONF_KEYS)}.")
@_flag(
    "node-rank",
    metavar="N",
    type=click.IntRange(0, _MAX_NODES),
    help="Node 0 serves the static store.",
)
@_flag("master-addr", metavar="HOST", help="Node 0's address.")
@_flag("master-port", metavar="PORT", type=click.IntRange(0, 65535), help="Node 0's port.")
@_flag("local-addr", metavar="HOST", default="", help="This node's address, for the others.")
@_flag("log-dir", type=click.Path(path_type=Path), help="For --redirects, --tee and @record.")
@_flag("redirects", "-r", metavar="STREAMS", default="0", help="To files: 1, 2, 3, or 0:1,1:3.")
@_flag("tee", "-t", metavar="STREAMS", default="0", help="To files and to the console.")
@_flag("local-ranks-filter", metavar="RANKS", default="", help="Show these alone, such as 0,1.")
@_flag(
    "numa-binding",
    type=click.Choice(["node", "socket", "exclusive", "core-complex"]),
    help="Bind each worker to CPUs near its GPU.",
)
@_flag("virtual-local-rank", is_flag=True, help="Show each worker its own GPU alone, as device 0.")
@_flag("role", default="default", hidden=True)
@_flag("monitor-interval", type=float, hidden=True, expose_value=False)  # exits are seen at once
@config_option
@click.argument("script", shell_complete=complete_files)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, shell_complete=complete_files)
def run(script: str, arguments: tuple[str, ...], **flags: Any) -> None:
    """Run a training script, and restart it when it fails or hangs.

    It takes the place of torchrun. Under Slurm, start it with srun; it needs no flag. It exits with
    0 when the script has finished, 75 when it was interrupted and should come back, and otherwise
    if retrying is futile.
    """
    if flags["module"] and flags["no_python"]:
        raise ResurgeError("--module and --no-python exclude each other; drop one")
    size = _size(flags["nnodes"])
    if flags["standalone"] and ((size and size.least > 1) or flags["spares"]):
        raise ResurgeError("--standalone is for one node; drop it, or --nnodes and --spares")
    same = ("spares", "max_restarts", "hang_timeout", "peer_timeout", "shutdown_timeout")
    options = Options(
        command=[script, *arguments],
        kind="module" if flags["module"] else "program" if flags["no_python"] else "script",
        nproc_per_node=_workers(flags["nproc_per_node"]),
        size=size,
        standalone=flags["standalone"],
        warm_start=not flags["no_warm_start"],
        rendezvous=Rendezvous() if flags["standalone"] else _rendezvous(flags),
        logs=_logs(flags),
        **{
            name: flags[name]
            for name in (*same, "peak_tflops", "role", "numa_binding", "virtual_local_rank")
        },
    )
    if flags["retry"]:  # through the environment, since the Checkpointer asks the policy too
        os.environ[RETRY_VARIABLE] = flags["retry"]
    retry_limits(Config())  # so that a mistake shows at once
    launch(options, Resubmitter(on_interrupted, ignore_exit_code))


def _require(pattern: str, flag: str, text: str, wanted: str) -> re.Match[str]:
    if match := re.fullmatch(pattern, text, re.ASCII):
        return match
    raise _bad(flag, text, wanted)


def _bad(flag: str, text: str, wanted: str) -> ResurgeError:
    return ResurgeError(f"--{flag}={text[:100]!r} is not understood; give {wanted}")


def _workers(text: str | None) -> int | str | None:
    if text is None or text in ("gpu", "cpu", "auto"):
        return text
    wanted = f"gpu, cpu, auto, or a number from 1 to {MAX_WORKERS}"
    count = int(_require(r"\d{1,9}", "nproc-per-node", text, wanted)[0])
    if not 1 <= count <= MAX_WORKERS:
        raise _bad("nproc-per-node", text, wanted)
    return count


def _size(text: str | None) -> Size | None:
    if text is None:
        return None
    wanted = f"N or MIN:MAX, from 1 to {_MAX_NODES}"
    least, most = _require(r"(\d{1,9})(?::(\d{1,9}))?", "nnodes", text, wanted).groups()
    size = Size(int(least), int(most or least))
    if not 1 <= size.least <= size.most <= _MAX_NODES:
        raise _bad("nnodes", text, wanted)
    return size


def _rendezvous(flags: dict[str, Any]) -> Rendezvous:
    backend = _require(
        "(static|c10d|etcd)(-v2)?", "rdzv-backend", flags["rdzv_backend"], "static, c10d or etcd"
    )[1]
    texts = [text.strip() for text in flags["rdzv_endpoint"].split(",") if text.strip()]
    endpoints = [_endpoint(text, _PORTS[backend]) for text in texts]
    host, port = flags["master_addr"], flags["master_port"]
    is_static = host or port is not None or flags["node_rank"] is not None
    if not endpoints and is_static and backend == "static":
        endpoints = [Endpoint(host or "", _PORTS[backend] if port is None else port)]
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
        return msgspec.convert(fields, Rendezvous, strict=False)
    except msgspec.ValidationError as error:
        raise ResurgeError(f"--rdzv-conf is not understood: {error}") from None


def _endpoint(text: str, default_port: int) -> Endpoint:
    pattern = r"(?:\[([\w:.%]{2,99})\]|([\w-]{1,63}(?:\.[\w-]{1,63})*\.?))(?::(\d{1,5}))?"
    ipv6, name, port = _require(pattern, "rdzv-endpoint", text, "HOST or HOST:PORT").groups()
    if int(port or 0) > 65535:
        raise _bad("rdzv-endpoint", text, "a port up to 65535")
    return Endpoint(ipv6 or name, int(port or default_port))


def _logs(flags: dict[str, Any]) -> Logs:
    def streams(flag: str) -> dict[int | None, int]:
        wanted = "0, 1 (stdout), 2 (stderr) or 3 (both), or LOCAL_RANK:STREAMS pairs"
        text = _require(r"[0-3]|\d{1,9}:[0-3](,\d{1,9}:[0-3])*", flag, flags[flag], wanted)[0]
        pairs = (pair.rpartition(":") for pair in text.split(","))
        return {int(rank) if rank else None: int(choice) for rank, _, choice in pairs}

    wanted, text = "local ranks, such as 0,1", flags["local_ranks_filter"]
    ranks = _require(r"(\d{1,9}(,\d{1,9})*)?", "local-ranks-filter", text, wanted)[0]
    return Logs(
        folder=flags["log_dir"],
        redirects=streams("redirects"),
        tee=streams("tee"),
        shown_ranks=frozenset(map(int, ranks.split(","))) if ranks else None,
    )
