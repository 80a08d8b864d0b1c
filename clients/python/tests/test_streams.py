from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import CUT, refusal

from ramet import Output, errors

EXITED = {"type": "exited", "exitCode": 7}
SUSPENDED = {"type": "error", "code": "VM_GONE", "message": "a was suspended"}
TIMEOUT = 120


def started(dropped=0):
    return {"type": "started", "droppedBytes": dropped}


def joined(dropped=0):
    return {"type": "sessionInfo", "droppedBytes": dropped}


@pytest.fixture
def vm(connect, sockets):
    return connect(sockets.url, api_key="key", max_retries=2).vms.ref("a")


def test_a_command_is_followed_across_cuts_without_repeats(sockets, vm):
    sockets.scripts += [
        [started(), b"\x01ab", b"\x02c", CUT],
        refusal(503, "SHUTTING_DOWN"),
        [started(), b"\x01a", CUT],
        [started(1), b"\x01b", b"\x02cd", b"\x01e", EXITED],
    ]
    command = vm.commands.ref("c/1")
    expected = [("stdout", b"ab"), ("stderr", b"c"), ("stderr", b"d"), ("stdout", b"e")]
    assert list(command.follow()) == [Output(stream, data, data.decode()) for stream, data in expected]
    assert (command.position, command.missed_bytes) == (5, 0)
    assert sockets.requests[3].target == "/v1/vms/a/commands/c%2F1/attach"
    assert sockets.requests[3].headers["Authorization"] == "Bearer key"


def test_output_that_was_dropped_meanwhile_is_counted(sockets, vm):
    sockets.scripts += [[started(10), b"\x01k", EXITED]]
    command = vm.commands.ref("c", position=4)
    assert [each.data for each in command.follow()] == [b"k"]
    assert (command.position, command.missed_bytes) == (11, 6)


def test_a_suspend_is_raised_and_not_undone(sockets, vm):
    sockets.scripts += [[started(), b"\x01a", SUSPENDED], [started(), b"\x01ab", EXITED]]
    command = vm.commands.ref("c")
    with pytest.raises(errors.VmGoneError, match="was suspended"):
        list(command.follow())
    assert len(sockets.requests) == 1
    assert [each.data for each in command.follow()] == [b"b"]


def test_wake_goes_on_after_a_suspend_but_not_after_a_rollback(sockets, vm):
    rolled_back = {**SUSPENDED, "message": "a was rolled back"}
    sockets.scripts += [[started(), b"\x01a\xc3", SUSPENDED], [started(), b"\x01a\xc3\xbc", rolled_back]]
    following = vm.commands.ref("c").follow(wake=True)
    assert [next(following).text, next(following).text] == ["a", "ü"]
    with pytest.raises(errors.VmGoneError, match="rolled back"):
        next(following)


def test_following_gives_up_on_a_daemon_that_stays_away(sockets, vm):
    sockets.scripts += [[CUT]] * 4
    with pytest.raises(errors.ConnectionFailedError):
        list(vm.commands.ref("c").follow())
    assert len(sockets.requests) == 3


def test_a_refused_socket_is_a_typed_error(sockets, vm):
    sockets.scripts += [refusal(403, "FORBIDDEN", "not yours")]
    with pytest.raises(errors.ForbiddenError, match="not yours"):
        vm.pty.attach("t")


def test_leaving_the_loop_lets_go_of_the_command(sockets, vm):
    sockets.scripts += [[started(), b"\x01a"]]
    for _ in vm.commands.ref("c").follow():
        break
    assert sockets.left.wait(TIMEOUT)


def test_a_silent_command_times_the_wait_out(sockets, vm):
    sockets.scripts += [[started()]]
    with pytest.raises(TimeoutError, match="runs on"):
        vm.commands.ref("c").wait(timeout=0.05)


def test_large_input_goes_in_pieces_that_the_daemon_takes(sockets, vm):
    sockets.scripts += [[started()]]
    with vm.commands.ref("c").attach() as attachment:
        attachment.write(bytes((4 << 20) + 1))
        attachment.end_input()
    assert sockets.left.wait(TIMEOUT)
    assert sockets.received == [bytes(4 << 20), bytes(1), {"type": "end"}]


def test_a_terminal_joins_again_after_a_cut_and_on_request_after_a_suspend(sockets, vm):
    sockets.scripts += [[joined(), b"ab", CUT], [joined(), b"abc", SUSPENDED], [joined(1), b"bcd", EXITED]]
    terminal = vm.pty.open("t", cols=9, exec="a&b c")
    assert [terminal.read(), terminal.read()] == [b"ab", b"c"]
    with pytest.raises(errors.VmGoneError):
        terminal.read()
    with pytest.raises(errors.ConnectionFailedError, match="call reconnect"):
        terminal.write("lost")
    terminal.reconnect()
    assert (list(terminal), terminal.exit_code) == ([b"d"], 7)
    targets = [each.target.removeprefix("/v1/vms/a/") for each in sockets.requests]
    assert targets == ["pty?sessionId=t&cols=9&exec=a%26b%20c", "pty/sessions/t", "pty/sessions/t"]


def test_a_second_try_opens_no_second_shell_and_runs_no_command_twice(sockets, vm):
    sockets.scripts += [[CUT], [joined()], [CUT]]
    with vm.pty.open() as terminal:
        assert [each.target for each in sockets.requests] == [
            f"/v1/vms/a/pty?sessionId={terminal.session_id}"
        ] * 2
    with pytest.raises(errors.ConnectionFailedError):
        vm.pty.open(exec="launch")
    assert len(sockets.requests) == 3


def test_a_terminal_outlasts_a_timeout_and_its_reader_ends_when_it_detaches(sockets, vm):
    sockets.scripts += [[joined()]]
    with ThreadPoolExecutor() as threads, vm.pty.attach("t") as terminal:
        with pytest.raises(TimeoutError):
            terminal.read(timeout=0.01)
        reading = threads.submit(terminal.read)
        terminal.write("ü")
        terminal.resize(cols=1, rows=2)
        terminal.signal("SIGINT")
    assert reading.result() == b"" and sockets.left.wait(TIMEOUT) and len(sockets.requests) == 1
    events = [{"type": "resize", "cols": 1, "rows": 2}, {"type": "signal", "signal": "SIGINT"}]
    assert sockets.received == [b"\xc3\xbc", *events]
