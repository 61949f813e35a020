"""The files that ship beside the code, and the hooks written from them."""

import re
import shlex
import sys
from pathlib import Path

HOOKS = ("prolog/resurge-prolog", "prolog/resurge-health-check", "epilog/resurge-epilog")


def shipped(name: str) -> Path:
    """A file from conf/, prolog/, epilog/, examples/ or docs/runbooks/. A wheel has them too."""
    package = Path(__file__).parents[1]
    in_wheel = package / "shipped" / name
    return in_wheel if in_wheel.exists() else package.parent / name


def write_hooks(folder: Path, config: Path) -> list[Path]:
    """Write the hooks with absolute paths in them, since Slurm gives them no PATH."""
    values = {"PYTHON": shlex.quote(sys.executable), "CONFIG": shlex.quote(str(config))}
    folder.mkdir(parents=True, exist_ok=True)
    written = []
    for hook in HOOKS:
        text = shipped(hook).read_text()
        text = re.sub(r"(?m)^(PYTHON|CONFIG)=.*", lambda m: f"{m[1]}={values[m[1]]}", text)
        path = folder / Path(hook).name
        path.write_text(text)
        path.chmod(0o755)
        written.append(path)
    return written
