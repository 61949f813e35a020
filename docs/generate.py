"""Rewrites the lower parts of config.md and commands.md from the code: python docs/generate.py"""

import inspect
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args, get_origin

import click

from resurge.cli.main import main
from slurm_hooks.core.config import Config
from slurm_hooks.core.config_parser import describe, fields_of

DOCS = Path(__file__).parent
MARKER = "<!-- `python docs/generate.py` writes all that follows, from {}. -->"


def pages() -> dict[Path, str]:
    """Return each page's text. The part above its marker is written by hand."""
    return dict(
        [
            _page("config.md", "conf/resurge.yaml", _sections()),
            _page("commands.md", "the commands' help", _commands()),
        ]
    )


def _page(name: str, source: str, blocks: Iterator[str]) -> tuple[Path, str]:
    marker = MARKER.format(source)
    by_hand, _ = (DOCS / name).read_text().split(marker)
    return DOCS / name, by_hand + "\n\n".join([marker, *filter(None, blocks)]) + "\n"


def _sections() -> Iterator[str]:
    """Document conf/resurge.yaml, where a comment explains the keys up to the next comment."""
    fields = fields_of(Config())
    for block in (DOCS.parent / "conf/resurge.yaml").read_text().split("\n\n"):
        (about, section, value), *keys = _entries(block) or [("", "", "")]
        if section not in fields:
            continue
        yield f"### `{section}`"
        yield _prose(about) if keys else ""
        rows: list[tuple[str, list[str], list[str]]] = []
        for comment, key, default in keys or [(about, section, value)]:
            if comment or not rows:
                rows.append((comment, [], []))
            rows[-1][1].append(f"`{key}: {default}`".replace(" `", "`"))
            rows[-1][2].append(_describe_type(fields[f"{section}.{key}" if keys else key].type))
        yield _table(
            ["Key and default", "Takes", "Meaning"],
            [
                (
                    "<br>".join(names),
                    "<br>".join(kinds) if len(set(kinds)) > 1 else kinds[0],
                    _prose(comment),
                )
                for comment, names, kinds in rows
            ],
        )


def _entries(block: str) -> list[tuple[str, str, str]]:
    """Return the comment, the name and the value of each key in a block of YAML."""
    found = re.findall(r"(?m)((?:^ *#.*\n)*)^ *(\w+): ?(.*)", block)
    return [(re.sub(r"(?m)^ *# ?", "", comment), key, value) for comment, key, value in found]


def _describe_type(kind: Any) -> str:
    parts = get_args(kind)
    if get_origin(kind) is tuple:
        return f"a list ({describe(parts[0])})"
    if get_origin(kind) is dict:
        return f"a table ({describe(parts[1])})"
    return describe(parts[0] if type(None) in parts else kind)


def _commands() -> Iterator[str]:
    contexts = list(commands_under(click.Context(main, info_name="resurge")))
    yield _table(
        ["Command", "What it does"],
        [
            (
                f"[`{c.command_path}`](#{c.command_path.replace(' ', '-')})",
                _prose(c.command.get_short_help_str(limit=200)),
            )
            for c in contexts
            if c.parent and not c.parent.parent
        ],
    )
    for context in contexts:
        command, depth = context.command, len(context.command_path.split())
        yield f"{'#' * depth} `{context.command_path}`"
        yield f"```\n{context.command_path} {' '.join(command.collect_usage_pieces(context))}\n```"
        for text in (command.help, command.epilog):
            yield from map(_prose, inspect.cleandoc(text or "").split("\n\n"))
        options = (option for option in command.params if isinstance(option, click.Option))
        records = filter(None, (option.get_help_record(context) for option in options))
        if rows := [(f"`{flag}`", _prose(text)) for flag, text in records if "--help" not in flag]:
            yield _table(["Option", "Meaning"], rows)


def commands_under(context: click.Context) -> Iterator[click.Context]:
    """Yield the context of each subcommand, at any depth."""
    if isinstance(group := context.command, click.Group):
        for name in group.list_commands(context):
            inner = click.Context(group.commands[name], parent=context, info_name=name)
            yield inner
            yield from commands_under(inner)


def _prose(text: str) -> str:
    """Convert plain text to Markdown, with flags and variables as code, and pages as links."""
    parts = " ".join(text.replace("\b", "").split()).split("`")
    for index in range(0, len(parts), 2):
        part = re.sub(r"[<*]", lambda match: f"\\{match[0]}", parts[index])
        part = re.sub(r"(?<!\S)(--[\w=@-]+|[$@]\w+|\w+://\S*[^\s,])", r"`\1`", part)
        parts[index] = re.sub(r"docs/([\w/-]+\.md)", r"[\1](\1)", part)
    return "`".join(parts)


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in (columns, *rows)]
    head, *body = (f"| {line} |" for line in lines)
    return "\n".join([head, "|---" * len(columns) + "|", *body])


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
