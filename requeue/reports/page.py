"""Renders a report as one HTML page, with no script and nothing to fetch."""

from pathlib import Path

import jinja2

from requeue.reports import format, loss_chart
from requeue.reports.report import Report
from requeue.reports.timeline import TimeCategory

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(report: Report) -> str:
    """Return the page's HTML."""
    return _TEMPLATES.get_template("page.html").render(
        report=report,
        tables=format.tables(report),
        format=format,
        loss_chart=loss_chart,
        TimeCategory=TimeCategory,
    )
