"""sbatch's command line, split into options, the script and the script's arguments."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

# The options that never take the next word as their value. All others do.
_LONG_FLAGS = (
    *("consolidate-segments", "contiguous", "exclusive", "get-user-env", "help", "hold"),
    *("ignore-pbs", "nice", "no-kill", "no-requeue", "oom-kill-step", "overcommit"),
    *("oversubscribe", "parsable", "propagate", "quiet", "reboot", "requeue", "spread-job"),
    *("spread-segments", "stepmgr", "test-only", "usage", "use-min-nodes", "verbose"),
    *("version", "wait"),
)
_SHORT_FLAGS = {
    "h": "help",
    "H": "hold",
    "O": "overcommit",
    "Q": "quiet",
    "s": "oversubscribe",
    "v": "verbose",
    "V": "version",
    "W": "wait",
}


class CommandLine(NamedTuple):
    options: list[str]  # one word each, such as "--time=5" or "-N2"
    script: str | None
    arguments: list[str]

    def value(self, name: str) -> str | None:
        """What the last `--name` was set to: empty for a flag, None if it was not given."""
        given = (option.partition("=") for option in reversed(self.options))
        return next((value for key, _, value in given if key == f"--{name}"), None)

    def without(self, *names: str) -> list[str]:
        return [option for option in self.options if option.partition("=")[0][2:] not in names]


def split_command_line(words: Sequence[str]) -> CommandLine:
    options: list[str] = []
    rest = list(words)
    while rest and re.match(r"-.|:$", rest[0]):
        word = rest.pop(0)
        if word == "--":
            break
        if word == ":":  # between the parts of a heterogeneous job
            options.append(word)
        else:
            options += [_long_option(word, rest)] if word[1] == "-" else _short_options(word, rest)
    return CommandLine(options, rest[0] if rest else None, rest[1:])


def directive(script: str, name: str) -> str | None:
    """What the last #SBATCH line sets `--name` to. sbatch reads them up to the first command."""
    value = None
    for line in script.splitlines():
        if line.strip() and not line.lstrip().startswith("#"):
            break
        if match := re.match(rf"#SBATCH[^#]*\s--{name}\b[=\s]*(\S*)", line):
            value = match[1].strip("\"'")
    return value


def _long_option(word: str, rest: list[str]) -> str:
    name = word[2:]
    if "=" in name or name in _LONG_FLAGS or not rest:
        return word
    # A flag that is abbreviated, or a plugin's, shows by what follows it.
    if rest[0].startswith("--") or (name not in ("job-name", "wrap") and _is_script(rest[0])):
        return word
    return f"{word}={rest.pop(0)}"


def _short_options(word: str, rest: list[str]) -> Iterator[str]:
    for index, letter in enumerate(word[1:], 2):
        if letter not in _SHORT_FLAGS:
            attached = word[index:] or letter == "k" or not rest
            yield f"-{letter}{word[index:] if attached else rest.pop(0)}"
            return
        yield f"--{_SHORT_FLAGS[letter]}"


def _is_script(word: str) -> bool:
    try:
        if not Path(word).is_file():
            return False
        with Path(word).open("rb") as file:
            return file.read(2) == b"#!"
    except OSError:
        return False
