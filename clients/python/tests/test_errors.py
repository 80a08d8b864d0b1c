import pickle
from typing import get_args

import pytest
from servers import RESULT, VM, lines, refusal

from ramet import errors, replies


def test_each_code_of_the_api_has_a_class():
    known, _ = get_args(replies.Code.__value__)
    codes = set(get_args(known)) - {"METHOD_NOT_ALLOWED"}
    assert "VM_GONE" in codes
    assert {code for code in codes if type(errors.from_code(code, "")).code != code} == set()


@pytest.mark.parametrize(
    ("code", "kind"), [("VM_NOT_FOUND", errors.VmNotFoundError), ("NEW", errors.RametError)]
)
def test_an_error_has_its_code_message_and_status_also_in_another_process(server, vm, code, kind):
    server.replies += [refusal(404, code, "no such thing")]
    with pytest.raises(kind) as raised:
        vm.get_info()
    error = pickle.loads(pickle.dumps(raised.value))
    assert (type(error), error.code, error.message, error.status) == (kind, code, "no such thing", 404)


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (b"<html>", "not be Ramet"),
        (b"[]", "not be Ramet"),
        ((404, b"\xff"), "HTTP 404"),
        ({"id": "a"}, "Vm.cpus"),
    ],
)
def test_an_answer_that_is_not_ramets_says_so(server, vm, reply, words):
    server.replies += [reply]
    with pytest.raises(errors.ProtocolError, match=words):
        vm.get_info()


def test_a_newer_daemons_fields_and_values_are_taken(server, vm):
    server.replies += [{**VM, "state": "migrating", "gpus": 2, "persistence": {"type": "sticky", "until": 1}}]
    info = vm.get_info()
    assert (info.state, info.model_extra, info.memory_bytes, info.labels) == ("migrating", {"gpus": 2}, 2, {})


def test_a_failed_command_is_raised_only_on_request(server, vm):
    server.replies += [{**RESULT, "exitCode": 3, "stderr": "no luck\n"}] * 2
    assert vm.exec("x").exit_code == 3
    with pytest.raises(errors.CommandFailedError, match="status 3 in vm-1: no luck$") as raised:
        vm.exec("x", check=True)
    assert raised.value.result.stdout == "out"


def test_a_service_that_fails_is_raised(server, vm):
    results = [{"serviceId": name, "success": name == "a", "message": "its log"} for name in "ab"]
    server.replies += [{"results": results}, {"success": False, "message": "status 1", "serviceName": "c"}]
    with pytest.raises(errors.ServiceFailedError, match="^b: its log$"):
        vm.systemd.restart("a", "b")
    with pytest.raises(errors.ServiceFailedError, match="status 1"):
        vm.systemd.create(name="c", exec=["false"])


def test_a_missing_vm_is_not_a_missing_file(server, vm):
    server.replies += [refusal(404, "NOT_FOUND"), refusal(404, "VM_NOT_FOUND")]
    assert vm.fs.exists("/a") is False
    with pytest.raises(errors.VmNotFoundError):
        vm.fs.exists("/a")


@pytest.mark.parametrize(
    ("last", "kind"),
    [([], errors.ConnectionFailedError), ([{"eventType": "end", "code": "VM_GONE"}], errors.VmGoneError)],
)
def test_a_watch_that_breaks_off_does_not_look_finished(server, vm, last, kind):
    server.replies += [lines({"eventType": "create", "filename": "a"}, *last)]
    with vm.fs.watch("/") as changes:
        assert next(changes).filename == "a"
        with pytest.raises(kind):
            next(changes)


def test_a_printed_token_keeps_its_secret(server, ramet):
    server.replies += [{"id": "t", "identityId": "i", "createdAt": "", "grants": [], "token": "ramet_t_00"}]
    token = ramet.tokens.create(vms=["a"])
    assert token.token == "ramet_t_00" and token.token not in f"{token} {token!r}"
