import os

import pytest

from tests.sites.fleet import NAMES, Fleet


@pytest.fixture(autouse=True)
def _without_the_machines_proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def new_fleet():
    """Makes a federation of the first few sites, and ends its processes after the test."""
    made = []

    def make(sites):
        made.append(Fleet(NAMES[:sites]))
        return made[-1]

    yield make
    for fleet in made:
        fleet.close()


@pytest.fixture
def simulate(fit):
    """The run of the same flags in one process, with a client for each site's file."""
    return lambda **options: fit(**{"data": "rows", "partition": "files", "label": "y", **options})
