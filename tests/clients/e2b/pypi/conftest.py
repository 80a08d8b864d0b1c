"""Each test runs on the synchronous and on the asynchronous client."""

from collections.abc import Iterator

import pytest
from e2b import AsyncSandbox, Sandbox
from support import Client


@pytest.fixture(scope="module", params=[Sandbox, AsyncSandbox], ids=["sync", "async"])
def client(request: pytest.FixtureRequest) -> Iterator[Client]:
    client = Client(request.param)
    yield client
    client.clean_up()


@pytest.fixture(scope="module")
def sandbox(client: Client) -> Sandbox | AsyncSandbox:
    return client.create(envs={"A": "sandbox"})
