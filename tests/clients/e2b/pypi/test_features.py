import io
import os
import uuid

import pytest
from e2b import (
    CommandExitException,
    FileNotFoundException,
    FilesystemEventType,
    FileType,
    InvalidArgumentException,
    PtySize,
    SandboxException,
    SandboxQuery,
    SandboxState,
    TimeoutException,
)
from support import LONG, PATIENT, do, eventually, ramet, sh


def start(sandbox, command, **options):
    return do(sandbox.commands.run(command, background=True, **PATIENT | options))


def test_a_command_has_its_variables_directory_user_shell_and_status(sandbox):
    show = 'echo "$A $B $(pwd) $(whoami)"'
    assert sh(sandbox, show, envs={"B": "é"}, cwd="/tmp", user="root") == "sandbox é /tmp root"
    assert sh(sandbox, "echo $0", shell=["/bin/ash", "-c"]) == "/bin/ash"
    with pytest.raises(CommandExitException) as failure:
        sh(sandbox, "echo err >&2; exit 3")
    assert (failure.value.exit_code, failure.value.stderr) == (3, "err\n")
    last = ramet("vm", "history", sandbox.sandbox_id)[-1]
    assert (last["command"], last["exitCode"], last["actor"]) == ("echo err >&2; exit 3", 3, "operator")
    with pytest.raises(TimeoutException):
        sh(sandbox, "sleep 9999", timeout=1)
    eventually(lambda: do(sandbox.commands.list()) == [])


def test_input_is_sent_and_streamed_to_a_command_that_was_connected_to(client, sandbox):
    first = start(sandbox, "cat", stdin=True)
    do(first.disconnect())
    handle = do(sandbox.commands.connect(first.pid, **PATIENT))
    do(handle.send_stdin("one "))
    if client.is_async:

        async def feed():
            async with sandbox.commands.stream_input(handle.pid, timeout=LONG) as stream:
                await stream.send("two ")
                await stream.send(b"three")

        do(feed())
    else:
        sandbox.commands.stream_input(handle.pid, ["two ", b"three"], timeout=LONG)
    do(handle.close_stdin())
    assert do(handle.wait()).stdout == "one two three"


def test_a_background_command_is_listed_and_killed(sandbox):
    handle = start(sandbox, "sleep 9999", envs={"B": "own"})
    [listed] = do(sandbox.commands.list())
    assert (listed.pid, listed.args[-1], listed.envs) == (handle.pid, "sleep 9999", {"B": "own"})
    assert do(handle.kill())
    with pytest.raises(CommandExitException):
        do(handle.wait())
    assert not do(sandbox.commands.kill(handle.pid))


def test_a_terminal_takes_input_and_a_new_size(client, sandbox):
    screen = bytearray()
    early, late = ({"on_data": screen.extend}, {}) if client.is_async else ({}, {"on_pty": screen.extend})
    handle = do(sandbox.pty.create(PtySize(rows=17, cols=91), **early, **PATIENT))
    do(sandbox.pty.resize(handle.pid, PtySize(rows=40, cols=120)))
    do(sandbox.pty.send_stdin(handle.pid, b"stty size; exit 0\n"))
    assert do(handle.wait(**late)).exit_code == 0
    assert b"40 120" in screen


def test_text_bytes_and_streams_come_back_as_they_were_written(sandbox):
    files, data = sandbox.files, os.urandom(300_000)
    names = ["a b", 'c"d', "e\\f", "é%20"]
    do(files.write_files([{"path": f"odd/{name}", "data": name} for name in names]))
    assert [do(files.read(f"odd/{name}")) for name in names] == names
    for given, options in [(data, {}), (io.BytesIO(data), {}), (data, {"gzip": True})]:
        assert do(files.write("data", given, **options)).path == "/home/user/data"
        assert do(files.read("data", format="bytes")) == data
        do(files.remove("data"))


def test_files_that_are_written_together_outlast_a_power_cut(client):
    sandbox, names = client.create(), ["one", "two", "three"]
    do(sandbox.files.write_files([{"path": f"kept/{name}", "data": name} for name in names]))
    for verb in ["kill", "start"]:
        ramet("vm", verb, sandbox.sandbox_id)
    assert [do(sandbox.files.read(f"kept/{name}")) for name in names] == names


def test_directories_are_made_listed_and_moved(sandbox):
    files = sandbox.files
    assert [do(files.make_dir("tree/a/b")) for _ in range(2)] == [True, False]
    sh(sandbox, "ln -s a tree/link")
    listed = [(entry.name, entry.type) for entry in do(files.list("tree", depth=2))]
    assert listed == [("a", FileType.DIR), ("b", FileType.DIR), ("link", FileType.SYMLINK)]
    assert do(files.rename("tree", "moved")).owner == "user"
    assert not do(files.exists("tree"))
    with pytest.raises(FileNotFoundException):
        do(files.get_info("tree"))
    with pytest.raises(InvalidArgumentException):
        do(files.read("moved"))


def test_a_watch_reports_a_write(client, sandbox):
    do(sandbox.files.make_dir("watched"))
    events = []
    options = {"on_event": events.append, "timeout": LONG} if client.is_async else {}
    watch = do(sandbox.files.watch_dir("watched", **options))
    do(sandbox.files.write("watched/a", "text"))

    def has_seen_it():
        events.extend([] if client.is_async else watch.get_new_events())
        return ("a", FilesystemEventType.WRITE) in [(event.name, event.type) for event in events]

    eventually(has_seen_it)
    do(watch.stop())


def test_a_repeated_create_makes_one_sandbox_which_pauses_at_its_timeout(client):
    key = str(uuid.uuid4())
    options = {"metadata": {"a b&c": key}, "lifecycle": {"on_timeout": "pause"}, "idempotency_key": key}
    sandbox = client.create(**options)
    assert client.create(**options).sandbox_id == sandbox.sandbox_id
    with pytest.raises(SandboxException, match="409"):
        client.create(idempotency_key=key)
    do(sandbox.set_timeout(1))
    query = SandboxQuery(metadata=options["metadata"], state=[SandboxState.PAUSED])
    eventually(lambda: do(client.kind.list(query).next_items()))
    assert do(sandbox.get_info()).lifecycle["on_timeout"] == "pause"


def test_what_is_not_supported_is_refused_by_name(client, sandbox):
    with pytest.raises(SandboxException, match="pausedRetentionSeconds"):
        client.create(lifecycle={"on_timeout": "pause", "paused_retention": 3600})
    with pytest.raises(SandboxException, match="requireHealthyGuest"):
        do(sandbox.pause(strict=True))
    with pytest.raises(SandboxException, match="501.*metrics"):
        do(sandbox.get_metrics())
