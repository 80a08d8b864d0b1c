from pathlib import PurePosixPath

import pytest
from servers import RESULT, VM, refusal

from ramet import VmSpec
from ramet.errors import BudgetExceededError


@pytest.mark.parametrize(
    ("text", "escaped"),
    [
        ("/a b/../ü?#%2F\r\n'", "%2Fa%20b%2F..%2F%C3%BC%3F%23%252F%0D%0A%27"),
        ("..", "%2E%2E"),
        (".", "%2E"),
        ("snapshots", "%73napshots"),
    ],
)
def test_a_users_text_cannot_change_the_route(server, ramet, text, escaped):
    server.replies += [{}]
    ramet.vms.ref(text).fs.remove(text, recursive=True)
    mark = "" if text.startswith("/") else ".%2F"
    assert server.requests[0].target == f"/v1/vms/{escaped}/files/{mark}{escaped}?recursive=true"


@pytest.mark.parametrize(("path", "sent"), [("notes.txt", ".%2Fnotes.txt"), ("~/x", "~%2Fx"), ("/x", "%2Fx")])
def test_a_relative_path_is_not_sent_as_one_from_the_root(server, ramet, path, sent):
    server.replies += [{}]
    ramet.vms.ref("a").fs.write_text(path, "")
    assert server.requests[0].target == f"/v1/vms/a/files/{sent}"


def test_a_list_has_all_pages_and_its_filter_stays_text(server, ramet):
    counts = {f"{kind}Count": 0 for kind in ("running", "starting", "stopped", "suspended", "total")}
    server.replies += [
        {**counts, "vms": [VM], "nextCursor": "a&b"},
        {**counts, "vms": [{**VM, "id": "vm-2"}]},
    ]
    assert [vm.id for vm in ramet.vms.list(labels={"a": "1&x=+ ", "b": ""})] == ["vm-1", "vm-2"]
    assert server.requests[1].target == "/v1/vms?limit=1000&cursor=a%26b&label=a%3D1%26x%3D%2B%20&label=b%3D"


@pytest.mark.parametrize(
    ("use", "kind", "words"),
    [
        (lambda ramet: ramet.vms.delete(""), ValueError, "VM is empty"),
        (lambda ramet: ramet.vms.ref(None), TypeError, "NoneType"),
        (lambda ramet: ramet.vms.create("debian"), TypeError, "VmSpec"),
        (lambda ramet: ramet.vms.create(idempotency_key=""), ValueError, "idempotency key"),
        (lambda ramet: ramet.vms.ref("a").user("root\r\nX: y"), ValueError, "a user"),
        (lambda ramet: ramet.vms.ref("a").user(""), ValueError, "a user"),
        (lambda ramet: ramet.vms.ref("a").user(None), TypeError, "a user"),
        (lambda ramet: ramet.vms.ref("a").exec("x", timeout=0), ValueError, "timeout"),
        (lambda ramet: ramet.vms.ref("a").fs.write_text("/a", "", mode="644"), ValueError, "0o644"),
    ],
)
def test_bad_input_is_refused_before_any_request(server, ramet, use, kind, words):
    with pytest.raises(kind, match=words):
        use(ramet)
    assert server.requests == []


def test_fields_get_their_wire_names_and_a_users_keys_are_left_alone(server, ramet):
    server.replies += [VM]
    own = {"ready_port": "1"}
    ramet.vms.create(VmSpec(services=[{"name": "a", "ready_port": 1, "env": own}]), labels=own, no_such=1)
    spec = {"services": [{"name": "a", "readyPort": 1, "env": own}]}
    assert server.requests[0].body == {"spec": spec, "labels": own, "no_such": 1}


def test_none_is_sent_since_it_can_mean_never(server, vm):
    server.replies += [VM]
    vm.update(idle_timeout_seconds=None)
    assert (server.requests[0].method, server.requests[0].body) == ("PATCH", {"idleTimeoutSeconds": None})


def test_an_empty_list_of_users_does_not_become_all_users(server, ramet):
    server.replies += [{"id": "g", "identityId": "i", "vmId": "a", "grantedAt": "", "grantedBy": ""}]
    ramet.identities.ref("i").permissions.vms.grant("a", allowed_users=[])
    assert server.requests[0].body == {"allowedUsers": []}


def test_a_user_holds_for_one_handle_and_its_forks(server, vm):
    server.replies += [{"vmId": "vm-1", "forks": [{**VM, "id": "vm-2"}]}, RESULT, RESULT]
    vm.user("app:staff").fork().exec(["id"], timeout=0.0001)
    vm.exec("id")
    _, forked, plain = server.requests
    assert (forked.target, forked.body) == ("/v1/vms/vm-2/exec-await", {"command": ["id"], "timeoutMs": 1})
    assert [each.headers["X-Freestyle-Vm-Linux-User-Id"] for each in (forked, plain)] == ["app:staff", None]


def test_bytes_and_modes_are_encoded(server, vm):
    server.replies += [{}, {"content": "AP8=", "encoding": "base64"}, {"content": "ü", "encoding": "utf8"}]
    vm.fs.write_bytes(PurePosixPath("/a"), b"\x00\xff", mode=0o40)
    assert server.requests[0].body == {"content": "AP8=", "encoding": "base64", "mode": "040"}
    assert [vm.fs.read_bytes("/a"), vm.fs.read_bytes("/b")] == [b"\x00\xff", b"\xc3\xbc"]


def test_a_block_deletes_its_vm_and_keeps_its_own_error(server, vm):
    server.replies += [refusal(404, "VM_NOT_FOUND")]
    with pytest.raises(KeyError), vm:
        raise KeyError
    assert [(each.method, each.target) for each in server.requests] == [("DELETE", "/v1/vms/vm-1")]


def test_a_signal_is_one_keyed_request(server, ramet):
    server.replies += [{"vmId": "vm-1", "name": "go", "state": "running", "awaited": True}]
    assert ramet.vms.ref("a").signal("go", "yes\n").awaited is True
    [request] = server.requests
    assert (request.target, request.body) == ("/v1/vms/a/signal", {"name": "go", "data": "yes\n"})
    assert request.headers["Idempotency-Key"]


def test_guards_races_checkpoints_and_budgets_reach_their_routes(server, vm):
    calls = [
        lambda: vm.exec("make", rollback_on_failure=True, retries=2, backoff=0),
        lambda: vm.user("me").race("a", ["b", "c"], timeout=1),
        lambda: vm.checkpoint("good"),
        lambda: vm.set_budget(cost="5.00", time=None),
    ]
    for call in calls:
        server.replies += [refusal(402, "BUDGET_EXCEEDED")]
        with pytest.raises(BudgetExceededError):
            call()
    assert [(each.target.rpartition("/")[2], each.body) for each in server.requests] == [
        ("exec-await", {"command": "make", "rollbackOnFailure": True, "retries": 2, "backoffMs": 0}),
        ("race", {"commands": ["a", ["b", "c"]], "user": "me", "timeoutMs": 1000}),
        ("checkpoint", {"label": "good"}),
        ("budget", {"cost": "5.00", "time": None}),
    ]
