import os
import uuid

import pytest
from blocking import CLIENTS

from ramet import Ramet


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: only under RAMET_TEST_ALL")


def pytest_collection_modifyitems(items):
    if not os.environ.get("RAMET_TEST_ALL"):
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="session")
def labels():
    """They mark all that these tests make, which is deleted however they end."""
    labels = {"python-sdk": uuid.uuid4().hex}
    yield labels
    with Ramet() as ramet:
        for vm in ramet.vms.list(labels=labels):
            ramet.vms.delete(vm.id)
        for snapshot in ramet.snapshots.list(labels=labels):
            ramet.snapshots.delete(snapshot.id)


@pytest.fixture(scope="session")
def small(labels):
    """The id of a snapshot of the default image."""
    with Ramet() as ramet, ramet.vms.create(image="default", memory="128M", disk="64M", labels=labels) as vm:
        return vm.snapshot(labels=labels).id


@pytest.fixture(scope="module", params=CLIENTS)
def ramet(request):
    with CLIENTS[request.param]() as client:
        yield client


@pytest.fixture(scope="module")
def vm(ramet, small, labels):
    with ramet.vms.create(snapshot_id=small, labels=labels) as vm:
        yield vm
