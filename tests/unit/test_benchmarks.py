"""The benchmarks are too long to run here, but must not import what is gone."""

import ast
import importlib

from support import CHECKOUT


def test_all_that_the_benchmarks_import_from_resurge_exists():
    trees = (ast.parse(path.read_text()) for path in CHECKOUT.glob("benchmarks/*.py"))
    imports = [n for tree in trees for n in ast.walk(tree) if isinstance(n, ast.ImportFrom)]
    ours = [n for n in imports if n.module.startswith(("ckpt", "requeue", "resurge", "slurm_h"))]
    assert ours
    for node in ours:
        for name in (alias.name for alias in node.names):
            if not hasattr(importlib.import_module(node.module), name):
                importlib.import_module(f"{node.module}.{name}")
