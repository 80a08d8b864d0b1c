"""What takes a boot, or a daemon of its own. Only `make test-all` runs these."""

import os
import tempfile
from pathlib import Path

import pytest
from e2b import Sandbox, SandboxState
from support import LONG, PATIENT, do, eventually, ramet, sh


def test_a_pause_without_memory_keeps_only_the_disk(client):
    sandbox = client.create()
    sh(sandbox, "touch disk /dev/shm/memory")
    do(sandbox.pause(keep_memory=False))
    do(sandbox.connect(**PATIENT))
    assert [do(sandbox.files.exists(path)) for path in ["disk", "/dev/shm/memory"]] == [True, False]


def test_a_sandbox_without_internet_access_has_that_policy_from_its_start(client):
    sandbox = client.create(allow_internet_access=False)
    assert ramet("vm", "inspect", sandbox.sandbox_id)["network"]["egress"]["base"] == "none"
    assert do(sandbox.get_info()).allow_internet_access is False


@pytest.fixture
def own_daemon():
    """The environment in which `ramet` starts and finds it."""
    with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp")) as home:
        Path(home, "config.toml").write_text('storageBudget = "100%"\n')
        env = {
            name: value for name, value in os.environ.items() if name not in ["RAMET_URL", "RAMET_API_KEY"]
        }
        env["RAMET_HOME"] = home
        yield env
        ramet("shutdown", env=env)


def test_timeouts_tokens_and_pauses_outlast_the_daemon(own_daemon):
    def start():
        status = ramet("status", env=own_daemon)
        url = status["url"]
        return {"api_url": url, "sandbox_url": url, "api_key": status["apiKey"], "request_timeout": LONG}

    options = start()
    lasting, paused, doomed = (Sandbox.create("default", LONG, memory_mb=128, **options) for _ in range(3))
    sh(paused, "touch /dev/shm/memory")
    paused.pause()
    doomed.set_timeout(20)
    ramet("shutdown", env=own_daemon)

    options = start()
    expected = {lasting.sandbox_id: SandboxState.RUNNING, paused.sandbox_id: SandboxState.PAUSED}
    eventually(
        lambda: {one.sandbox_id: one.state for one in Sandbox.list(**options).next_items()} == expected
    )
    assert {vm["id"] for vm in ramet("vm", "list", env=own_daemon)} == set(expected)
    assert sh(lasting, "whoami") == "user"
    assert Sandbox.connect(paused.sandbox_id, **options).files.exists("/dev/shm/memory")
