import pytest
from services import Site


@pytest.fixture
def start_site(start_cluster):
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
