"""Where Slurm reaches its nodes."""

import re
from collections.abc import Iterable

from slurm_hooks.slurm.client import Slurm

# No range and no list, and no number so long that sinfo runs out of memory over it.
_PLAIN_NAME = re.compile(r"(?!.*[0-9]{19})[A-Za-z0-9][A-Za-z0-9._-]{0,252}")


def node_addresses(slurm: Slurm, names: Iterable[str]) -> dict[str, str]:
    """The NodeAddr of those `names`, which may be any text, that are Slurm's nodes."""
    if not (plain := sorted(set(filter(_PLAIN_NAME.fullmatch, names)))):
        return {}
    options = "--all", "--Node", "--noheader", "--format=%N %o", f"--nodes={','.join(plain)}"
    rows = map(str.split, slurm.run("sinfo", *options).splitlines())
    return {row[0]: row[-1] for row in rows if row and row[0] in plain}
