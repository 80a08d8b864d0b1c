"""What the tour leaves out, with each client."""

import os
import signal

import pytest

from ramet import Ramet, errors

TIMEOUT = 300


def read_until(terminal, wanted):
    seen = b""
    while wanted not in seen:
        data = terminal.read(TIMEOUT)
        assert data, f"it ended after {seen!r}"
        seen += data
    return seen


def test_odd_names_and_all_bytes_come_back(vm):
    data = bytes(range(256))
    names = ["-a b", "%2F?#&'\"", "ü\u2028", "snapshots"]
    for name in names:
        vm.fs.write_bytes(f"/odd/{name}", data, mode=0o640, owner="nobody")
    assert {entry.name for entry in vm.fs.read_dir("/odd")} == set(names)
    assert [vm.fs.read_bytes(f"/odd/../odd/{name}") for name in names] == [data] * 4
    status = vm.fs.stat("/odd/-a b")
    assert (status.size, status.is_file, status.owner) == (256, True, "nobody")
    assert "odd" in [entry.name for entry in vm.fs.read_dir("/")]
    with pytest.raises(errors.BadRequestError, match="directory"):
        vm.fs.read_text("/odd")
    with pytest.raises(errors.ForbiddenError):
        vm.user("nobody").fs.mkdir("/mine")
    vm.fs.remove("/odd", recursive=True)
    assert not vm.fs.exists("/odd")
    assert not vm.fs.exists("/etc/passwd/x")


def test_a_path_is_where_a_command_looks_for_it(vm):
    vm.fs.write_text("notes.txt", "one")
    vm.fs.write_text("~/x", "two")
    assert vm.exec("cat notes.txt ~/x").stdout == "onetwo"


def test_a_command_takes_options_a_timeout_and_a_signal(vm):
    result = vm.user("nobody").exec('echo "$(id -un) $PWD $a_b"', workdir="/tmp", env={"a_b": "$c"})
    assert result.stdout == "nobody /tmp $c\n"
    with pytest.raises(errors.CommandFailedError, match="timed out"):
        vm.exec(["sleep", "1000"], timeout=0.2, check=True)
    sleeper = vm.commands.start(["sleep", "1000"])
    assert sleeper.output().exit_code is None and sleeper.id in [each.id for each in vm.commands.list()]
    sleeper.kill()
    assert sleeper.wait(timeout=TIMEOUT).exit_code == 128 + signal.SIGTERM


def test_a_repeated_key_runs_nothing_twice(vm):
    key = f"once-{vm.id}"
    assert [vm.exec("echo x >>/once; cat /once", idempotency_key=key).stdout for _ in range(2)] == ["x\n"] * 2


def test_streams_go_on_after_a_suspend_without_repeats(vm):
    job = vm.commands.start("echo one; until [ -e /go ]; do sleep 0.2; done; echo two >&2")
    following = job.follow(timeout=TIMEOUT)
    assert next(following).data == b"one\n"
    terminal = vm.pty.open(cols=90, rows=20)
    terminal.write("kept=memory; stty size\n")
    read_until(terminal, b"20 90")
    with vm.fs.watch("/tmp") as changes:
        vm.suspend()
        for stream in (following, terminal, changes):
            with pytest.raises(errors.VmGoneError, match="suspended"):
                list(stream)

    terminal.reconnect()
    terminal.resize(cols=70, rows=10)
    terminal.write("touch /go; echo $kept $(stty size)\n")
    assert b"20 90" not in read_until(terminal, b"memory 10 70")
    assert [(each.stream, each.data) for each in job.follow(timeout=TIMEOUT)] == [("stderr", b"two\n")]
    assert [(each.session_id, each.running) for each in vm.pty.list()] == [(terminal.session_id, True)]
    assert vm.user("nobody").pty.list() == []
    vm.pty.close(terminal.session_id)
    list(terminal)
    assert terminal.exit_code is not None


def test_output_that_is_no_longer_kept_is_counted(vm):
    job = vm.commands.start(["head", "-c", "1500000", "/dev/zero"])
    assert job.wait(timeout=TIMEOUT).dropped_bytes > 0
    assert sum(len(each.data) for each in job.follow()) + job.missed_bytes == job.position == 1500000


def test_a_grant_can_change_and_revoking_ends_a_terminal(ramet, vm):
    identity = ramet.identities.create()
    identity.permissions.vms.grant(vm.id)
    identity.permissions.vms.update(vm.id, allowed_users=["nobody"])
    token = identity.tokens.create(expires_in_seconds=3600)
    assert [(grant.vm_id, grant.allowed_users) for grant in identity.permissions.vms.list()] == [
        (vm.id, ["nobody"])
    ]
    assert [each.id for each in identity.tokens.list()] == [token.id]
    assert identity.id in [each.id for each in ramet.identities.list()]
    with (
        Ramet(api_key=token.token) as guest,
        guest.vms.ref(vm.id).pty.open(exec="id -un; sleep 1000") as terminal,
    ):
        read_until(terminal, b"nobody")
        ramet.tokens.revoke(token.id)
        with pytest.raises(errors.UnauthorizedError):
            list(terminal)
    assert token.id not in [each.id for each in ramet.tokens.list()]
    identity.permissions.vms.revoke(vm.id)
    assert identity.permissions.vms.list() == []
    identity.delete()


def test_settings_change_and_an_unknown_one_is_refused_by_name(ramet, vm):
    changed = vm.update(labels={"my_key": vm.id}, idle_timeout_seconds=None)
    assert (changed.labels["my_key"], changed.idle_timeout_seconds) == (vm.id, None)
    assert [each.id for each in ramet.vms.list(labels={"my_key": vm.id}, state="running")] == [vm.id]
    assert vm.publish(80).url == vm.get_info().ports[0].url
    vm.unpublish(80)
    assert vm.get_info().ports == [] and ramet.status().url == os.environ["RAMET_URL"]
    with pytest.raises(errors.BadRequestError, match="gpu_count"):
        ramet.vms.create(gpu_count=1)
    with pytest.raises(errors.VmNotFoundError):
        ramet.vms.get("snapshots")


@pytest.mark.slow
def test_a_snapshot_from_a_spec_stops_grows_and_boots(ramet, small, labels):
    snapshot = ramet.snapshots.create(snapshot_id=small, setup=["echo built >/mark"], labels=labels)
    with ramet.vms.create(snapshot_id=snapshot.id, labels=labels) as vm:
        assert vm.stop().state == "stopped" and vm.wait_for_exit().id == vm.id
        assert vm.resize(disk="80M").disk_bytes == 80 << 20
        vm.start()
        assert vm.fs.read_text("/mark") == "built\n"
        vm.exec("cat /mark >/dev/console", check=True)
        vm.stop()
        assert "built" in vm.logs()
