"""Checks that the generated references, links, diagrams and completion line are up to date."""

import re
import runpy
from itertools import pairwise

import click
import pytest
from markdown_it import MarkdownIt
from support import CHECKOUT, run

from ckpt.launcher import leader
from ckpt.training import runtime
from requeue.controller import loop
from resurge.cli.main import main
from slurm_hooks.node import state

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


def diagram_edges(heading):
    """Return the source, target and label of each edge in the diagram under a heading."""
    page = (CHECKOUT / "docs/architecture.md").read_text()
    section = page.partition(f"### {heading}\n")[2].partition("\n#")[0]
    return re.findall(r"^ +(\w+) --> (\w+)(?:: (.*))?$", section, re.MULTILINE)


@pytest.mark.parametrize(
    ("heading", "table"),
    [
        ("Leader states", leader.TRANSITIONS),
        ("Rank states", runtime._TRANSITIONS),
        ("Controller states", loop._TRANSITIONS),
    ],
)
def test_a_state_diagram_has_the_edges_of_its_table(heading, table):
    edges = [(source.name, target.name) for source in table for target in table[source]]
    assert sorted(edge[:2] for edge in diagram_edges(heading)) == sorted(edges)


def test_the_node_diagram_has_the_edges_and_triggers_of_its_table():
    edges = [(old.name, new.name, why.name) for (old, why), new in state.TRANSITIONS.items()]
    assert sorted(diagram_edges("Node states")) == sorted(edges)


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
