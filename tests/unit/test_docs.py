"""Checks that the generated references, the links and the completion line are up to date."""

import re
import runpy
from itertools import pairwise

import click
from markdown_it import MarkdownIt
from support import CHECKOUT, run

from resurge.cli.main import main

GENERATE = runpy.run_path(str(CHECKOUT / "docs/generate.py"))


def test_the_generated_references_match_the_code():
    for path, text in GENERATE["pages"]().items():
        assert path.read_text() == text, "run: python docs/generate.py"


def test_every_command_has_a_summary_that_fits_and_help_for_each_flag():
    for context in GENERATE["commands_under"](click.Context(main, info_name="resurge")):
        command = context.command
        assert re.fullmatch(r".*[^.]\.", command.get_short_help_str(limit=62)), command.name
        options = [p for p in command.params if isinstance(p, click.Option) and not p.hidden]
        assert [option.name for option in options if not option.help] == []


def read_page(path):
    """Return a page's anchors, as GitHub generates them, and its links."""
    anchors, links = [], []
    tokens = MarkdownIt().enable("table").parse(path.read_text())
    for before, token in pairwise(tokens):
        inside = token.children or []
        links += filter(None, (part.attrGet("href") or part.attrGet("src") for part in inside))
        if before.type == "heading_open":
            title = "".join(part.content for part in inside).lower()
            anchors.append(re.sub(r"[^\w -]", "", title).replace(" ", "-"))
    return anchors, links


def test_every_relative_link_and_anchor_resolves():
    paths = [*CHECKOUT.glob("*.md"), *(CHECKOUT / "docs").rglob("*.md")]
    pages = {path.resolve(): read_page(path) for path in paths}
    relative = [(p, link) for p, (_, links) in pages.items() for link in links if ":" not in link]
    assert len(relative) > 100
    broken = []
    for page, link in relative:
        name, _, anchor = link.partition("#")
        target = (page.parent / name).resolve() if name else page
        if not target.exists() or (anchor and anchor not in pages.get(target, [[]])[0]):
            broken.append(f"{page.name}: {link}")
    assert broken == []


def test_the_readme_links_to_every_page():
    _, links = read_page(CHECKOUT / "README.md")
    pages = {f"docs/{path.name}" for path in (CHECKOUT / "docs").glob("*.md")}
    assert pages - set(links) == set()


def test_bash_completes_with_the_line_from_the_docs():
    (setup,) = re.findall(r"`(eval .*bash_source.*)`", (CHECKOUT / "docs/commands.md").read_text())
    expected = {
        "sa": "sandbox",
        "sandbox in": "inject",
        "report --since nonsense --pr": "--price",
        "explain ": "files",
        "sbatch --nodes=2 jo": "files",
    }
    script = f"""{setup}
        compopt() {{ COMPREPLY=(files); }}  # the real one makes readline complete file names
        for line; do
            read -ra COMP_WORDS <<<"resurge $line"; COMPREPLY=(); spaces=${{line//[^ ]}}
            COMP_CWORD=$((${{#spaces}} + 1)) _resurge_completion resurge; echo "${{COMPREPLY[*]}}"
        done"""
    assert run("bash", "-c", script, "-", *expected).stdout.splitlines() == [*expected.values()]
