"""The runbooks are installed with the package."""

from pathlib import Path

from support import CHECKOUT, run

PAGES = sorted((CHECKOUT / "docs/runbooks").glob("*.md"))


def test_the_wheel_has_every_runbook(wheel_bin, tmp_path):
    script = "from resurge.site.files import shipped_path; print(shipped_path('docs/runbooks'))"
    directory = Path(run(wheel_bin / "python", "-c", script, cwd=tmp_path).stdout.strip())
    assert directory.is_relative_to(wheel_bin.parent)
    assert sorted(page.name for page in directory.iterdir()) == [page.name for page in PAGES]
