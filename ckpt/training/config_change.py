"""Saying which value is in force when a run goes on with another config.

A restore overwrites the settings that optimizers and schedulers keep in their state, so a new
learning rate in the config does not by itself reach them.
"""

from collections.abc import Mapping
from typing import Any

import torch

from ckpt.runs.identity import config_difference
from ckpt.training.optimizers import groups_in
from ckpt.training.state import TrainingState
from ckpt.training.tree import key_of, whole_leaves_of

_SHOWN = 3


def settings_in(tree: Mapping[str, Any], state: TrainingState) -> dict[str, tuple[str, bool]]:
    """Each plain value as text, and whether it is surely a setting and not the run's progress."""
    others = {n: tree[n] for n in state.objects if n not in {*state.modules, *state.optimizers}}
    found = {
        key_of(route): (repr(value), False)
        for route, value in whole_leaves_of(others).values
        if isinstance(value, int | float | str)
    }
    for name in (name for name in state.optimizers if groups_in(tree[name])):
        for number, group in enumerate(tree[name]["param_groups"]):
            # A scheduler keeps the learning rate that it was given as initial_lr.
            progress = {"params", "param_names", *(["lr"] if "initial_lr" in group else [])}
            for field in (field for field in group if field not in progress):
                value = group[field].tolist() if torch.is_tensor(group[field]) else group[field]
                found[f"{name}.param_groups[{number}][{field!r}]"] = repr(value), True
    return found


def describe_change(
    old: Mapping[str, str],
    new: Mapping[str, str],
    restored: Mapping[str, tuple[str, bool]],
    built: Mapping[str, tuple[str, bool]],
) -> str:
    """`old` and `new` are the configs, and `built` has the settings from before the restore."""
    changes = {(old[key], new[key]) for key in old.keys() & new.keys()}
    overridden = [
        f"{key} = {value} (not {built[key][0]})"
        for key, (value, is_setting) in restored.items()
        if key in built
        and value != built[key][0]
        and (is_setting or (value, built[key][0]) in changes)
    ]
    text = f"the config has changed ({config_difference(old, new)})"
    if not overridden:
        return f"{text}; the new values are in force, except where the restored state holds them"
    more = f", and {len(overridden) - _SHOWN} more" if len(overridden) > _SHOWN else ""
    shown = ", ".join(overridden[:_SHOWN]) + more
    return (
        f"{text}, but the checkpoint's values stay in force: {shown}; "
        "to change one, set it after restore(), and a scheduler's base_lrs with it"
    )
