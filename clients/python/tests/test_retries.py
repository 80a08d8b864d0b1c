import pytest
from servers import CUT, RESULT, VM, lines, refusal

from ramet import errors


def keys(server):
    return [request.headers["Idempotency-Key"] for request in server.requests]


def test_all_tries_have_one_key_and_the_next_request_another(server, vm):
    server.replies += [
        CUT,
        refusal(503, "SHUTTING_DOWN"),
        refusal(429, "NO_MEMORY"),
        (502, b"<p>"),
        RESULT,
        RESULT,
    ]
    assert vm.exec("date").stdout == vm.exec("date").stdout == "out"
    *first, second = keys(server)
    assert first == first[:1] * 5 and first[0] and second != first[0]
    assert all(request.body == {"command": "date"} for request in server.requests)


def test_the_wait_doubles_up_to_a_limit_and_then_the_last_error_is_raised(server, connect, delays):
    server.replies += [CUT] * 8 + [refusal(429, "NO_MEMORY")]
    with pytest.raises(errors.NoMemoryError):
        connect(server.url, max_retries=8).vms.create()
    for delay, longest in zip(delays, [0.25, 0.5, 1, 2, 4, 8, 8, 8], strict=True):
        assert longest / 2 <= delay <= longest


@pytest.mark.parametrize(("status", "code"), [(401, "UNAUTHORIZED"), (409, "VM_GONE"), (500, "INTERNAL")])
def test_a_lasting_error_gets_one_try(server, vm, status, code):
    server.replies += [refusal(status, code), RESULT]
    with pytest.raises(errors.RametError):
        vm.exec("date")
    assert len(server.requests) == 1


def test_a_daemon_that_never_answers_is_named(server, connect):
    server.replies += [CUT]
    with pytest.raises(errors.ConnectionFailedError, match=server.url):
        connect(server.url, max_retries=0).status()


def test_a_callers_own_key_is_sent_and_a_read_has_none(server, ramet):
    server.replies += [VM, CUT, VM]
    assert ramet.vms.create(idempotency_key="mine").get_info().state == "running"
    assert keys(server) == ["mine", None, None]


def test_a_build_that_is_cut_is_asked_for_again(server, ramet):
    said = {"type": "output", "text": "one\u2028line"}
    server.replies += [lines(said, {"type": "fromTheFuture"}), lines({"type": "done", "result": VM})]
    updates = []
    assert ramet.vms.create(on_update=updates.append).id == "vm-1"
    assert [update.model_dump() for update in updates] == [said]
    assert len(set(keys(server))) == 1 and server.requests[1].headers["Accept"] == "application/x-ndjson"


def test_a_build_that_fails_raises_its_error(server, ramet):
    server.replies += [lines({"type": "failed", "code": "BUILD_FAILED", "message": "make: no"})]
    with pytest.raises(errors.BuildFailedError, match="make: no"):
        ramet.vms.create(on_update=print)
