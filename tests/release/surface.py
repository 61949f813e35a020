"""Reads the public surface from the code as it is, as facts of one line each.

Each release's facts are in its surface.txt, as `section: fact`.
"""

import inspect
import json
import multiprocessing
import os
import re
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection

import click
import msgspec
from click.testing import CliRunner
from ports import free_port
from prometheus_client.parser import text_string_to_metric_families
from release.host import Host
from release.stored import copy_checkpoints

import resurge
from requeue.reports.report import Report
from resurge.cli.main import main
from resurge.sandbox.demo import DemoResult
from resurge.site.drill import DrillResult
from resurge.site.run_watcher import wait_until
from slurm_hooks.core.config import Config, load_config
from slurm_hooks.core.events import Event

_SPECIAL_METHODS = ("__init__", "__enter__", "__exit__")
_JSON_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "list"}
_WORKER = """\
import json, os, signal
from resurge import Checkpointer

with Checkpointer("runs", {"state": {}}) as checkpointer:
    checkpointer.restore()
    print(json.dumps(dict(os.environ)), flush=True)
    signal.raise_signal(signal.SIGUSR1)
    checkpointer.step()
"""


def broken(released, found):
    """Return the released facts that are gone, and what is newly required of a released caller."""
    gone = [f"gone: {fact}" for fact in released - found if " requires " not in fact]
    # The subject of any other fact is the whole fact, which was not released.
    new = [f"new: {fact}" for fact in found - released if fact.split(" requires ")[0] in released]
    return sorted(gone + new)


def api(release, folder):
    for name in resurge.__all__:
        yield f"__all__ has {name}"
        yield from _class_facts(getattr(resurge, name), name)
    batches = resurge.GlobalBatches(10, batch_size=5, micro_batch_size=3, seed=1)
    for step in (0, 3):  # a run that is resumed must go on in the same order
        for place, batch in enumerate(batches.at(step)):
            fields = f"{tuple(batch)} with indices={batch.indices}, weight={batch.weight}"
            yield f"GlobalBatches(10, 5, 3, seed=1).at({step})[{place}] is {fields}"


def callbacks(release, folder):
    """Describe the callbacks, without the hooks that only the trainer calls."""
    for name in ("LightningCallback", "HuggingFaceCallback"):
        kind = getattr(resurge, name)
        (base,) = (
            base for base in kind.__mro__ if base.__name__ in ("Callback", "TrainerCallback")
        )
        yield f"{name} is a {base.__name__}"
        yield from _class_facts(kind, name, skipped=set(dir(base)) - {"__init__"})


def _class_facts(kind, name, skipped=()):
    yield name
    if isinstance(kind, type) and issubclass(kind, Exception):
        yield f"{name} is an Exception"
    for key, member in inspect.getmembers(kind):
        if key in skipped or (key.startswith("_") and key not in _SPECIAL_METHODS):
            continue
        if isinstance(member, property):
            yield f"{name}.{key} is a property"
        elif inspect.isfunction(member):
            yield (method := f"{name}.{key}")
            for place, parameter in enumerate(inspect.signature(member).parameters.values()):
                if place and key != "__exit__":
                    yield from _parameter_facts(method, place, parameter)


def _parameter_facts(method, place, parameter):
    name = parameter.name
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        return
    if parameter.kind is not parameter.POSITIONAL_ONLY:
        yield f"{method} takes {name}="
    if parameter.kind is not parameter.KEYWORD_ONLY:
        yield f"{method} takes {name} as argument {place}"
    if parameter.default is parameter.empty:
        yield f"{method} requires {name}"
    else:
        yield f"{method} defaults to {name}={parameter.default!r}"


def commands(release, folder):
    return _command_facts(click.Context(main, info_name="resurge"))


def _command_facts(context):
    command, path = context.command, context.command_path
    yield path
    if context.ignore_unknown_options:
        yield f"{path} passes unknown flags on"
    arguments = [param for param in command.params if isinstance(param, click.Argument)]
    for param in command.get_params(context):
        names = param.opts + param.secondary_opts
        if param in arguments:
            names = [f"argument {arguments.index(param) + 1}"]
        is_flag = getattr(param, "is_flag", False)
        for name in names:
            yield f"{path} takes {name}" + (" VALUE" if name[0] == "-" and not is_flag else "")
        name = max(names, key=len)
        if param.required:
            yield f"{path} requires {name}"
        if param.nargs == -1 or param.multiple:
            yield f"{path} takes many of {name}"
        if isinstance(param.default, str | int | float) and not is_flag:
            yield f"{path} defaults to {name}={param.default}"
        if param.envvar:
            yield f"{path} reads {name} from ${param.envvar}"
        for choice in getattr(param.type, "choices", ()):
            yield f"{path} takes {name}={choice}"
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        inner = command.get_command(context, name)
        settings = inner.context_settings
        yield from _command_facts(click.Context(inner, context, name, **settings))


def config(release, folder):
    (folder / "empty.yaml").touch()
    for name, value in msgspec.to_builtins(load_config(folder / "empty.yaml")).items():
        for key, default in value.items() if isinstance(value, dict) else [("", value)]:
            yield f"{name}.{key}".rstrip(".") + f" defaults to {json.dumps(default)}"
    yield from (fact for fact in _type_facts(Config) if " can be " in fact)


def events(release, folder):
    return _type_facts(Event)


def _type_facts(kind, path=""):
    """Describe the fields of a struct, and the values of its enumerations."""
    kind = kind if path else msgspec.inspect.type_info(kind)
    match kind:
        case msgspec.inspect.StructType():
            for field in kind.fields:
                yield (inner := f"{path}.{field.encode_name}".lstrip("."))
                yield from _type_facts(field.type, inner)
        case msgspec.inspect.UnionType():
            for member in kind.types:
                yield from _type_facts(member, path)
        case msgspec.inspect.ListType():
            yield from _type_facts(kind.item_type, f"{path}[]")
        case msgspec.inspect.DictType():
            yield from _type_facts(kind.value_type, f"{path}.*")
        case msgspec.inspect.EnumType():
            yield from (f"{path} can be {member.value}" for member in kind.cls)
        case msgspec.inspect.LiteralType():
            yield from (f"{path} can be {value}" for value in kind.values)


def json_fields(release, folder):
    host = Host(release, folder)
    steps, _ = copy_checkpoints(release, "steps", folder)
    (folder / "job.log").write_text("[rank3]: torch.OutOfMemoryError: CUDA out of memory.\n")
    (folder / "urls").write_text("json://localhost\n")  # only listed
    (folder / "urls").chmod(0o600)
    host.configure({"notify.urls_file": f"{folder}/urls"})
    sizes = ["--gpus=4096", "--hours=72", "--params=70B", "--storage-speed=5", "--price=2"]
    printed = [
        ("status", host.json("status")),
        ("why", host.json("why", "1")),
        ("why", host.json("why", "n1")),
        ("report", host.json("report", "--since=7000d", "--price=2")),
        ("plan", host.json("plan", *sizes)),
        ("plan", host.json("plan")),
        ("check", host.json("check")),
        ("doctor", host.json("doctor")),
        ("notify", host.json("notify")),
        ("explain", host.json("explain", folder / "job.log")),
        ("ckpt ls", host.json("ckpt", "ls", steps)),
        ("ckpt verify", host.json("ckpt", "verify", steps)),
        ("ckpt export", host.json("ckpt", "export", steps, folder / "weights.pt")),
        ("resume", host.json("resume", "1")),
        ("cancel", host.json("cancel", "1")),
    ]
    (host.image / "etc/resurge/hooks/resurge-prolog").unlink()
    printed.append(("install", host.install("--yes")))
    for command, value in printed:
        yield from (f"{command} {fact}" for fact in _value_facts(value))
    # The first two need a cluster, and the report has lists that one run does not fill.
    for command, kind in {"demo": DemoResult, "drill": DrillResult, "report": Report}.items():
        yield from (f"{command} {fact}" for fact in _type_facts(kind))


def preflight(release, folder):
    """Describe its --json fields, which takes a preflight of this machine."""
    env = os.environ | {"RESURGE_CONFIG": str(Host(release, folder).config)}
    done = _resurge("preflight", "--no-dcgm", "--json", cwd=folder, env=env)
    return _value_facts(json.loads(done.stdout))


def _value_facts(value, path=""):
    if path and not path.endswith("[]"):
        yield path
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _value_facts(inner, f"{path}.{key}".lstrip("."))
    elif value is not None:
        yield f"{path} is a {_JSON_TYPES[type(value)]}"
        for inner in value if isinstance(value, list) else ():
            yield from _value_facts(inner, f"{path}[]")


def process(release, folder):
    """Describe what a script and the command read from the environment, and the exit code."""

    def train(number):
        os.environ["RESURGE_RUN_ID"] = number.name
        with resurge.Checkpointer(folder / "{run}", {"state": {}}) as checkpointer:
            checkpointer.restore()
            signal.raise_signal(number)
            checkpointer.step()

    for number in (signal.SIGUSR1, signal.SIGTERM):
        # Forked, since a process that has been asked to exit stays so.
        script = multiprocessing.get_context("fork").Process(target=train, args=(number,))
        script.start()
        script.join(60)
        yield f"a script exits with {script.exitcode} after {number.name}"
        script.kill()
    for path in folder.glob("*/step_1"):
        yield f"RESURGE_RUN_ID={path.parent.name} takes the place of {{run}}"
    for shell in ("zsh", "fish"):
        env = {"_RESURGE_COMPLETE": f"{shell}_source"}
        if "_RESURGE_COMPLETE" in CliRunner().invoke(main, env=env, prog_name="resurge").stdout:
            yield f"_RESURGE_COMPLETE={shell}_source prints a script"


def launcher(release, folder):
    """Describe the variables that `resurge run` gives to a worker, and its exit code."""
    (folder / "train.py").write_text(_WORKER)
    env = os.environ | {"PET_ROLE": "trainer"}
    done = _resurge("run", "--nproc_per_node=1", "train.py", cwd=folder, env=env)
    yield f"it exits with {done.returncode} after SIGUSR1"
    variables = json.loads(done.stdout)
    for name in variables:
        if re.match(r"TORCH(ELASTIC|_NCCL|_FR)_|MASTER_|ROLE_|.*(RANK|WORLD_SIZE)$", name):
            is_fixed = not re.search("MASTER_|RUN_ID|FILE|MAX_RESTARTS", name)
            yield f"a worker gets {name}" + (f"={variables[name]}" if is_fixed else "")


def _resurge(*arguments, **options):
    argv = [sys.executable, "-m", "resurge", *arguments]
    return subprocess.run(argv, stdout=subprocess.PIPE, text=True, timeout=200, **options)


def http(release, folder):
    """Describe the routes and metrics of the daemons, started by the released units."""
    host, token = Host(release, folder), "0123456789abcdef"
    (folder / "token").write_text(token)
    (folder / "token").chmod(0o600)
    (folder / "kernel.log").write_text("4,1,1,-;NVRM: Xid (PCI:0000:1b:00): 13, simulated\n")
    with closing(sqlite3.connect(folder / "ledger.db")) as ledger, ledger:  # metrics cover a week
        (age,) = ledger.execute("SELECT ? - max(time) FROM events", (time.time(),)).fetchone()
        moved = "time = time + :age, event = json_set(event, '$.time', time + :age)"
        ledger.execute(f"UPDATE events SET {moved}", {"age": age})
    keys = ("metrics.agent_port", "metrics.controller_port", "alerts.port")
    agent, controller, alerts = ports = [free_port() for _ in keys]
    host.configure(dict(zip(keys, ports, strict=True)) | {"alerts.token_file": f"{folder}/token"})

    def ask(port, method, path, body=None):
        with suppress(ConnectionError), closing(HTTPConnection("127.0.0.1", port, 30)) as server:
            server.request(method, path, body, {"Authorization": f"Bearer {token}"})
            answer = server.getresponse()
            return answer.status, answer.read().decode()
        return None, ""

    with ExitStack() as stack:
        for name in ("agent", "controller"):
            stack.enter_context(daemon := host.start_unit(f"resurge-{name}.service"))
            stack.callback(daemon.kill)
        for name, port, last in (("agent", agent, "xid="), ("controller", controller, "run=")):
            wait_until(lambda p=port, s=last: s in ask(p, "GET", "/metrics")[1], f"the {name}", 60)
            status, page = ask(port, "GET", "/metrics")
            yield f"{name} GET /metrics answers {status}"
            yield from (f"{name} {fact}" for fact in _metric_facts(page))
        wait_until(lambda: ask(alerts, "GET", "/")[0], "the controller's port for alerts", 60)
        for name, port in (("agent", agent), ("controller", alerts)):
            status, _ = ask(port, "POST", "/alerts", '{"alerts": []}')
            yield f"{name} POST /alerts with the token answers {status}"


def _metric_facts(page):
    for family in text_string_to_metric_families(page):
        yield f"{family.name} is a {family.type}"
        for sample in family.samples:
            yield sample.name
            for label, value in sample.labels.items():
                is_fixed = label not in ("run", "user", "xid")
                yield f"{sample.name} has the label {label}" + (f"={value}" if is_fixed else "")


FAST = (api, commands, config, events, json_fields, process, http)
SLOW = (callbacks, launcher, preflight)


def assert_kept(release, section, folder):
    lines = (line.partition(": ") for line in (release / "surface.txt").read_text().splitlines())
    released = {fact for name, _, fact in lines if name == section.__name__}
    assert released
    problems = broken(released, set(section(release, folder)))
    assert not problems, "\n".join(problems)
