"""Sandboxes for the tests on Slurm. tests/conftest.py has `cluster` and `start_cluster`."""

import pytest
from services import Site
from support import Cluster


@pytest.fixture(scope="session")
def shared_cluster():
    with Cluster(bare=True) as cluster:
        yield cluster


@pytest.fixture
def bare(shared_cluster):
    """Return this worker's sandbox with Slurm alone, after a reset.

    Job ids go on from test to test. A test that changes a config or kills a daemon needs its own.
    """
    shared_cluster.reset()
    yield shared_cluster
    shared_cluster.print_logs()


@pytest.fixture
def start_site(start_cluster):
    """Return a function that starts a sandbox, bare by default, and returns its `Site`."""
    sites = []

    def start(**options):
        sites.append(Site(start_cluster(**{"bare": True} | options)))
        return sites[-1]

    yield start
    for site in sites:
        site.daemons.end_all()


@pytest.fixture
def site(start_site):
    return start_site()
