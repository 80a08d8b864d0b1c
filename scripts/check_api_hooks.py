"""For check-api.sh: leads generated requests to a real VM, and clears away what they make.

A generated id names nothing, and a generated key or user is seldom valid, so without this nearly
every request would be refused by its first check. One in five is still sent as it was generated.
"""

import os
import random

import requests
import schemathesis

TARGET = "target"
KEY = "Idempotency-Key"
choices = random.Random(1)
api = requests.Session()
api.headers["Authorization"] = f"Bearer {os.environ['CHECK_KEY']}"
schemathesis.serializer.alias("application/x-tar", "application/octet-stream")


def call(method, route, body=None):
    return api.request(method, os.environ["CHECK_URL"] + route, json=body, timeout=300)


def mend_target():
    """Earlier requests stop it, delete it and throttle it. Its snapshot brings it back sooner than a boot."""
    vm = call("GET", f"/v1/vms/{TARGET}").json()
    if vm.get("state") != "running" or any(vm["network"]["rateLimits"].values()):
        call("DELETE", f"/v1/vms/{TARGET}?forget=true")
        call("POST", "/v1/vms", {"name": TARGET, "snapshotId": TARGET}).raise_for_status()


@schemathesis.hook
def before_call(context, case, kwargs):
    route, parameters = case.operation.path, case.path_parameters
    is_led = choices.random() < 0.8
    if route.startswith("/v1/vms/snapshots/{id}") and (is_led or case.method == "DELETE"):
        mend_target()
        parameters["id"] = call("POST", f"/v1/vms/{TARGET}/snapshot", {}).json()["id"]
    elif route.endswith("/await"):
        # It answers only once the VM has ended.
        call("POST", f"/v1/vms/{TARGET}/kill", {})
    elif route.startswith("/v1/vms/{id}") and is_led:
        mend_target()
    if not is_led:
        return
    if route.startswith("/v1/vms/{id}"):
        parameters["id"] = TARGET
    if KEY in case.headers:
        case.headers[KEY] = f"key-{choices.random()}"
    case.headers.pop("X-Freestyle-Vm-Linux-User-Id", None)
    if isinstance(case.body, dict) and route in ("/v1/vms", "/v1/vms/snapshots"):
        # Of dozens of generated fields, one is always wrong.
        fields = [field for field in case.body.items() if field[0] not in ("spec", "snapshot", "template")]
        case.body = {**dict(choices.sample(fields, min(len(fields), 2))), "snapshotId": TARGET}
    elif isinstance(case.body, dict) and route.endswith("/rollback"):
        case.body["snapshotId"] = TARGET


@schemathesis.hook
def after_call(context, case, response):
    if case.method == "GET" or response.status_code != 200:
        return
    for route, field in [("/v1/vms", "vms"), ("/v1/vms/snapshots", "snapshots")]:
        for made in call("GET", route).json()[field]:
            if made["name"] != TARGET:
                call("DELETE", f"{route}/{made['id']}").raise_for_status()
