"""Finds the fixtures of each release, and compares values with those that were stored."""

import hashlib
import json
import shutil
from collections import deque
from collections.abc import Mapping
from pathlib import Path

import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.txt"))

for_each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def copy_checkpoints(release, name, folder):
    """Return a copy of a run's directory, and the values that were stored in it."""
    copy = shutil.copytree(release / "checkpoints" / name, folder / name)
    return copy, json.loads((release / f"checkpoints/{name}.json").read_text())


def describe(value, key=""):
    """Map the path of each leaf to a text that depends on no version of Python, NumPy or torch."""
    if hasattr(value, "state_dict"):
        return describe(value.state_dict(), key)
    if hasattr(value, "to_local"):
        return describe(value.to_local(), key)
    if hasattr(value, "get_state"):
        return describe(value.get_state(), key)
    if isinstance(value, Mapping):
        children, leaves = value.items(), {}
    elif isinstance(value, list | tuple | deque):
        children, leaves = enumerate(value), {key: f"{type(value).__name__} of {len(value)}"}
    elif hasattr(value, "dtype"):
        # tolist() is exact, and also covers bfloat16, which NumPy lacks.
        digest = hashlib.sha256(repr(value.tolist()).encode()).hexdigest()[:16]
        return {key: f"{value.dtype} {list(value.shape)} {digest}"}
    else:
        return {key: repr(value)}
    for name, child in children:
        leaves |= describe(child, f"{key}/{name}" if key else str(name))
    return leaves


def assert_holds(found, stored):
    """Assert that all of `stored` is in `found`, which may have more keys."""
    assert stored
    assert {key: found.get(key, "missing") for key in stored} == stored
