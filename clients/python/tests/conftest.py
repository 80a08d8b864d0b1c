import os
from contextlib import ExitStack

import pytest
from blocking import CLIENTS
from servers import http_server, socket_server

from ramet import _async_io, _sync_io


@pytest.fixture(autouse=True)
def alone(monkeypatch, tmp_path):
    """No test can reach a real daemon or a real proxy."""
    for name in list(os.environ):
        if name.startswith("RAMET_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("RAMET_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.fixture(autouse=True)
def delays(monkeypatch):
    """The waits between tries, which take no time."""
    waits = []

    async def sleep(seconds):
        waits.append(seconds)

    monkeypatch.setattr(_async_io, "sleep", sleep)
    monkeypatch.setattr(_sync_io, "sleep", waits.append)
    return waits


@pytest.fixture(params=CLIENTS)
def connect(request):
    with ExitStack() as clients:
        yield lambda *arguments, **options: clients.enter_context(
            CLIENTS[request.param](*arguments, **options)
        )


@pytest.fixture
def server():
    with http_server() as server:
        yield server


@pytest.fixture
def sockets():
    with socket_server() as server:
        yield server


@pytest.fixture
def ramet(connect, server):
    return connect(server.url, api_key="key")


@pytest.fixture
def vm(ramet):
    return ramet.vms.ref("vm-1")
