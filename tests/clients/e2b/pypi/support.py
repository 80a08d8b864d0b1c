import asyncio
import inspect
import json
import os
import subprocess
import time
import uuid
from collections.abc import Callable
from typing import Any

from e2b import AsyncSandbox, ConnectionConfig, Sandbox, SandboxQuery
from packaging.version import Version

assert os.environ.get("E2B_API_URL") and os.environ.get("E2B_SANDBOX_URL"), "run this through run.sh"

TEMPLATE = os.environ["TEMPLATE"]
# In seconds. An emulated host on a crowded machine is this slow.
LONG = 1200
PATIENT = {"timeout": LONG, "request_timeout": LONG}
LOOP = asyncio.new_event_loop()


def do(result: Any) -> Any:
    """The result of a call to either client."""
    return LOOP.run_until_complete(result) if inspect.isawaitable(result) else result


def sh(sandbox: Any, command: str, **options: Any) -> str:
    return do(sandbox.commands.run(command, **PATIENT | options)).stdout.strip()


def eventually(condition: Callable[[], object]) -> None:
    end = time.monotonic() + LONG / 4
    while not condition():
        assert time.monotonic() < end, "it never came true"
        do(asyncio.sleep(0.1))


def ramet(*arguments: str, env: dict[str, str] | None = None) -> Any:
    return json.loads(subprocess.check_output(["ramet", "--json", *arguments], env=env))


class Client:
    def __init__(self, kind: type[Sandbox] | type[AsyncSandbox]) -> None:
        self.kind: Any = kind
        self.is_async = kind is AsyncSandbox
        self.metadata = {"run": str(uuid.uuid4())}

    def create(self, **options: Any) -> Any:
        metadata = self.metadata | options.pop("metadata", {})
        return do(self.kind.create(**{"template": TEMPLATE, **PATIENT, **options}, metadata=metadata))

    def with_token(self, sandbox_id: str, token: str) -> Any:
        """The sandbox as seen by a client that has only a token."""
        headers = {"E2b-Sandbox-Id": sandbox_id, "X-Access-Token": token}
        return self.kind(
            sandbox_id=sandbox_id,
            sandbox_domain=None,
            envd_version=Version("0.5.7"),
            envd_access_token=token,
            traffic_access_token=None,
            connection_config=ConnectionConfig(
                api_key=token, extra_sandbox_headers=headers, request_timeout=LONG
            ),
        )

    def clean_up(self) -> None:
        for left in Sandbox.list(SandboxQuery(metadata=self.metadata)).next_items():
            Sandbox.kill(left.sandbox_id, request_timeout=LONG)
