"""Finds the script's live objects, by the names that it knows them by, and describes each.

It starts from the variables of the script's own frames and modules, and follows attributes,
items and closures. It calls none of the script's own `state_dict` methods.
"""

import functools
import inspect
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from types import FrameType, FunctionType, GeneratorType, ModuleType, SimpleNamespace
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader

from ckpt.training.state.objects import get_rng_state
from resurge.resume_test.digests import CONTAINERS, SCALARS, Digester, optimizer_state
from resurge.resume_test.trace import Kind, Variable, Variables

_PLAIN = (*SCALARS, torch.Tensor, numpy.ndarray)
_MAX_DEPTH, _MAX_CHILDREN, _MAX_VARIABLES = 6, 200, 5000
_OUR_PACKAGES = ("ckpt", "requeue", "resurge", "slurm_hooks")
# The attributes under which a library's object holds the script's objects
_HOLDERS = (
    *("dataset", "sampler", "batch_sampler", "generator", "collate_fn"),
    *("model", "train_dataset", "data_collator", "callback_handler", "callbacks"),
    *("strategy", "_lightning_module", "datamodule"),
)
_RNG_NAMES = {"python": "random", "numpy": "numpy.random", "torch": "torch", "cuda": "torch.cuda"}


def live_variables(digester: Digester, entries: Sequence[object]) -> Variables:
    """Describe the global RNGs and the script's objects. `entries` are a Checkpointer's."""
    found, rngs = {}, get_rng_state()
    for key in filter(rngs.__contains__, _RNG_NAMES):
        state = rngs[key] if key != "python" else random.getstate()
        found[f"{_RNG_NAMES[key]} RNG"] = Variable(Kind.GLOBAL_RNG, digester.digest(state).text)
    saved, seen = _saved_ids(entries), set[int]()
    pending = deque((name, item, 0, False) for name, item in _roots().items())
    while pending and len(found) < _MAX_VARIABLES:
        name, item, depth, is_in_library = pending.popleft()
        if id(item) in seen or isinstance(item, type | ModuleType):
            continue
        if not isinstance(item, _PLAIN):
            seen.add(id(item))
        with suppress(Exception):  # an object that cannot be read is not compared
            is_own = _is_scripts(type(item).__module__)
            is_in_library &= not is_own
            variable = _describe(item, digester, saved)
            if variable and (not is_in_library or variable.kind is Kind.GENERATOR):
                found[name] = variable
            is_open = is_own or isinstance(item, SimpleNamespace)
            if is_open or not isinstance(item, (*CONTAINERS, FunctionType, GeneratorType)):
                is_in_library |= not (is_open or isinstance(item, torch.nn.Module))
            if depth < _MAX_DEPTH:
                children = _children(item, is_open)
                pending += ((name + key, x, depth + 1, is_in_library) for key, x in children)
    return found


def _roots() -> dict[str, object]:
    """Return the variables of the script's frames, innermost first, and then of its modules."""
    roots: dict[str, object] = {}
    frame: FrameType | None = sys._getframe()
    while frame:
        if _is_scripts_frame(frame):
            roots |= {k: v for k, v in sorted(frame.f_locals.items()) if k not in roots}
        frame = frame.f_back
    for name, module in list(sys.modules.items()):
        if name != "__mp_main__" and _is_scripts(name):
            prefix = "" if name == "__main__" else f"{name}."
            roots |= {prefix + k: v for k, v in vars(module).items() if prefix + k not in roots}
    return {name: item for name, item in roots.items() if "__" not in name}


def _is_scripts_frame(frame: FrameType | None) -> bool:
    names = frame.f_globals if frame else {}
    # The worker's own module has been `__main__` too.
    return _is_scripts(names.get("__name__")) and names.get("__package__") != __package__


@functools.cache
def _is_scripts(module: str | None) -> bool:
    """Return whether a module is the script, or other code that is not installed."""
    if module == "__main__":
        return True
    if not module or module.partition(".")[0] in _OUR_PACKAGES:
        return False
    file = inspect.getattr_static(sys.modules.get(module), "__file__", None)
    if not (isinstance(file, str) and file.startswith("/")):
        return False
    return "-packages/" not in file and not file.startswith(sysconfig.get_path("stdlib"))


def _children(item: Any, is_open: bool) -> Iterator[tuple[str, object]]:
    """Yield what an object refers to, each with the text that leads from its name to that."""
    if isinstance(item, CONTAINERS) and len(item) <= _MAX_CHILDREN:
        pairs = item.items() if isinstance(item, dict) else enumerate(item)
        # Its plain values are in its own digest.
        yield from (
            (f"[{key!r}]", child)
            for key, child in pairs
            if isinstance(key, str | int) and not _is_plain(child)
        )
    elif isinstance(item, FunctionType) and _is_scripts(item.__module__):
        yield from ((f".{k}", v) for k, v in inspect.getclosurevars(item).nonlocals.items())
    elif isinstance(item, GeneratorType) and _is_scripts_frame(item.gi_frame):
        yield from ((f".{k}", v) for k, v in inspect.getgeneratorlocals(item).items())
    attributes = getattr(item, "__dict__", {})
    if isinstance(item, torch.nn.Module):
        yield from _module_attributes(item)
    else:
        yield from ((f".{k}", v) for k, v in attributes.items() if is_open or k in _HOLDERS)


def _module_attributes(root: torch.nn.Module) -> Iterator[tuple[str, object]]:
    """Yield what a model keeps beside its parameters and buffers, and so does not save."""
    yield ".training", root.training
    for path, module in root.named_modules():
        if _is_scripts(type(module).__module__):
            public = ((k, v) for k, v in vars(module).items() if k not in _module_fields())
            yield from ((f".{path}.{k}" if path else f".{k}", v) for k, v in public)


@functools.cache
def _module_fields() -> frozenset[str]:
    return frozenset(vars(torch.nn.Module()))


def _is_plain(item: object) -> bool:
    if isinstance(item, list | tuple) and len(item) <= _MAX_CHILDREN:
        return all(isinstance(child, _PLAIN) for child in item)
    return isinstance(item, _PLAIN)


def _describe(item: Any, digester: Digester, saved: set[int]) -> Variable | None:
    is_saved, can_be_entry = id(item) in saved, isinstance(item, dict | torch.Generator)
    if isinstance(item, (*_PLAIN, *CONTAINERS)):
        text, tensors = digester.digest(item)
        kind = Kind.TENSORS if tensors else Kind.VALUE
        return Variable(kind, text, type(item).__name__, is_saved, can_be_entry, tensors)
    if (state := _generator_state(item)) is not None:
        kind = Kind.GENERATOR
    elif isinstance(item, DataLoader | Iterator) and not hasattr(item, "write"):
        kind = Kind.LOADER
    elif (state := _library_state(item)) is not None:
        kind, can_be_entry = Kind.STATEFUL, True
        if isinstance(item, torch.nn.Module):  # it may be wrapped, or a part of one that is saved
            is_saved = saved.issuperset(map(id, state))
    else:
        return None
    text = digester.digest(state, is_whole=True).text
    return Variable(kind, text, type(item).__name__, is_saved, can_be_entry)


def _generator_state(item: object) -> object:
    if isinstance(item, torch.Generator):
        return item.get_state()
    if isinstance(item, numpy.random.Generator):
        return item.bit_generator.state
    if isinstance(item, numpy.random.RandomState):
        return item.get_state(legacy=False)
    return item.getstate() if isinstance(item, random.Random) else None


def _library_state(item: Any) -> Any:
    if isinstance(item, torch.nn.Module):
        return [*item.parameters(), *item.buffers()]
    if isinstance(item, torch.optim.Optimizer):
        return optimizer_state(item)
    # The script's own `state_dict` may gather shards, or take an optimizer step as DCP's does.
    method = getattr(type(item), "state_dict", None)
    return item.state_dict() if method and not _is_scripts(method.__module__) else None


def _saved_ids(entries: Sequence[object]) -> set[int]:
    ids = set(map(id, entries))
    for entry in entries:
        if isinstance(entry, torch.nn.Module):
            ids.update(map(id, _library_state(entry)))
        elif isinstance(entry, Mapping):
            ids.update(id(item) for item in entry.values() if not isinstance(item, SCALARS))
    return ids
