"""Fixtures for the lab. Each test's logs stay in the cache, under logs/."""

import re
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from lab import image
from lab.cluster import Lab, build_software, obstacle


@pytest.fixture(scope="session")
def build(pytestconfig):
    """Return a function that builds the layer with Resurge: the checkout's, or a commit's."""
    if pytestconfig.option.markexpr != "lab":
        pytest.skip("only `make test-lab` boots the lab")
    if why := obstacle():
        pytest.exit(f"this machine cannot host the lab: {why}", returncode=1)
    image.CACHE.mkdir(parents=True, exist_ok=True)
    top = tempfile.mkdtemp(prefix="software-", dir=image.CACHE)
    yield lambda commit=None: build_software(Path(tempfile.mkdtemp(dir=top)), commit)
    shutil.rmtree(top)


@pytest.fixture(scope="session")
def software(build):
    return build()


@pytest.fixture
def boot(request, software):
    """Return a function that boots a lab for this test alone, with `Lab`'s options."""
    with ExitStack() as stack:

        def boot(software=software, **options):
            lab = stack.enter_context(Lab(software, **options))
            stack.callback(
                lab.keep_logs, image.CACHE / "logs" / re.sub(r"\W+", "_", request.node.name)
            )
            return lab

        yield boot


@pytest.fixture
def lab(boot):
    """Return a new lab on which Resurge is installed and enforces."""
    return boot().install()
