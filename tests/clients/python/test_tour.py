"""The twin of ../typescript/tour.mjs. Its specs are the same, so the two share their cached layers."""

import os
import subprocess
import uuid
from pathlib import Path

import pytest
from blocking import awaited

from ramet import Ramet, Runtime, VmSpec, errors

INSTALL_SCRIPT = r"""set -e
printf '#!/bin/sh\necho "hello, $1"\n' >/usr/local/bin/greet
chmod +x /usr/local/bin/greet
echo installed >>/var/log/greeter
"""
# Its word is made when it starts and lives only in memory, so VMs that say the same word share one start.
SERVER_SCRIPT = """word=$(cat /proc/sys/kernel/random/uuid)
mkfifo /run/word
systemd-notify --ready
while :; do echo "$word" >/run/word; sleep 0.2; done
"""
ASK_SERVER = "head -n 1 /run/word"
BASE = VmSpec(mem_size_gb=0.5, rootfs_size_gb=2, discriminator="tour").snapshot()


class Greeter(Runtime):
    """In the form of Freestyle's runtime packages: a one-shot service that runs an install script."""

    def configure(self, spec):
        service = {
            "name": "install-greeter",
            "mode": "oneshot",
            "delete_after_success": True,
            "exec": ["bash /opt/install-greeter.sh"],
            "timeout_sec": 300,
        }
        return spec.file("/opt/install-greeter.sh", INSTALL_SCRIPT).add(services=[service])

    def greet(self, vm, name):
        return vm.exec(["greet", name])


@pytest.mark.parametrize("connect", [Ramet, pytest.param(awaited, marks=pytest.mark.slow)])
def test_the_whole_tour(connect, labels):
    with connect() as ramet:
        create_with_files(ramet, BASE, labels)

        with ramet.vms.create(BASE.with_(Greeter()), labels=labels) as vm:
            assert Greeter().greet(vm, "tour").stdout == "hello, tour\n"
            assert vm.fs.read_text("/var/log/greeter") == "installed\n"

        server = {"name": "server", "exec": ["bash /srv/app/server.sh"], "ready_signal": True}
        spec = BASE.add(repos=[{"repo": repository(), "path": "/srv/app"}], services=[server])
        vm, word = create_cached(ramet, spec, labels)
        assert sh(vm, "git -C /srv/app log --format=%s") == "Add the server"
        assert vm.systemd.status("server").active_state == "active"
        live(connect, ramet, vm, word, labels)


def test_the_small_tour(small, labels):
    with awaited() as ramet:
        base = VmSpec(snapshot_id=small)
        create_with_files(ramet, base, labels)
        script = SERVER_SCRIPT.replace("systemd-notify --ready\n", "")
        start = "setsid sh /server.sh >/dev/null 2>&1 & until [ -p /run/word ]; do sleep 0.1; done"
        vm, word = create_cached(ramet, base.file("/server.sh", script).add(setup=[start]), labels)
        live(awaited, ramet, vm, word, labels)


@pytest.mark.slow
def test_a_services_life(ramet, labels):
    with ramet.vms.create(BASE, labels=labels) as vm:
        vm.systemd.create(name="talk", exec=["echo hello", "sleep 1000"])
        assert "talk" in [service.name.removesuffix(".service") for service in vm.systemd.list()]
        vm.systemd.stop("talk")
        assert vm.systemd.status("talk").active_state == "inactive"
        vm.systemd.start("talk")
        vm.systemd.restart("talk")
        assert vm.systemd.status("talk").active_state == "active"
        sh(vm, "journalctl --sync")
        assert "hello" in [entry.message for entry in vm.systemd.logs("talk", lines=50, since="1 hour ago")]
        vm.systemd.delete("talk")
        assert not vm.fs.exists("/etc/systemd/system/talk.service")
        with pytest.raises(errors.ServiceFailedError):
            vm.systemd.create(name="broken", mode="oneshot", exec=["exit 3"])


def create_with_files(ramet, base, labels):
    files = {
        "/work/note.txt": {"content": "grüße\n"},
        "/work/bytes": {"content": "AP8=", "encoding": "base64"},
    }
    with ramet.vms.create(base, workdir="/work", files=files, labels=labels) as vm:
        assert sh(vm, "pwd; cat note.txt") == "/work\ngrüße"
        assert vm.fs.read_bytes("/work/bytes") == b"\x00\xff"


def create_cached(ramet, spec, labels):
    with ramet.vms.create(spec, labels=labels) as first:
        word = str(uuid.UUID(sh(first, ASK_SERVER)))
    updates = []
    vm = ramet.vms.create(spec, labels=labels, on_update=updates.append)
    assert {update.state for update in updates if update.type == "layer"} == {"cached"}
    assert sh(vm, ASK_SERVER) == word
    return vm, word


def live(connect, ramet, vm, word, labels):
    def stage(vm):
        said, stage = sh(vm, f"{ASK_SERVER}; cat /root/stage").split("\n")
        assert said == word
        return stage

    failed = vm.exec("echo out; echo err >&2; exit 3")
    assert (failed.stdout, failed.stderr, failed.exit_code) == ("out\n", "err\n", 3)

    vm.fs.write_text("/root/stage", "before")
    snapshot = vm.snapshot(labels=labels)
    assert ramet.snapshots.get(snapshot.id).source_vm_id == vm.id
    vm.fs.write_text("/root/stage", "after")
    with ramet.vms.create(snapshot_id=snapshot.id, labels=labels) as restored:
        assert stage(restored) == "before"
    ramet.snapshots.delete(snapshot.id)

    one, two = vm.fork(count=2)
    with one, two:
        assert len({vm.id, one.id, two.id}) == 3
        one.fs.write_text("/root/stage", "first fork")
        assert (stage(one), stage(two)) == ("first fork", "after")
    child = vm.fork()
    assert (stage(child), child.get_info().parent_id) == ("after", vm.id)

    vm.suspend()
    found = ramet.vms.get(vm.id)
    assert found.get_info().state == "suspended"
    assert found.start().state == "running"
    assert stage(found) == "after"

    identity = ramet.identities.create()
    identity.permissions.vms.grant(vm.id, allowed_users=["nobody"])
    token = identity.tokens.create()
    with connect(api_key=token.token) as guest:
        scoped = guest.vms.ref(vm.id)
        assert sh(scoped.user("nobody"), "id -un") == "nobody"
        for refused in (scoped.user("root"), guest.vms.ref(child.id)):
            with pytest.raises(errors.ForbiddenError):
                refused.exec("true")
        with pytest.raises(errors.ForbiddenError):
            scoped.fork()
        identity.tokens.revoke(token.id)
        with pytest.raises(errors.UnauthorizedError):
            scoped.exec("true")
    ramet.identities.delete(identity.id)

    vm.kill()
    assert vm.get_info().state == "stopped"
    ramet.vms.delete(vm.id)
    child.delete()
    with pytest.raises(errors.VmNotFoundError):
        vm.get_info()
    assert not {vm.id, child.id} & {listed.id for listed in ramet.vms.list()}


def sh(vm, command):
    return vm.exec(command, check=True).stdout.rstrip("\n")


def repository():
    """One that the daemon can clone. It stays for the other tours, whose layers are then cached."""
    path = Path(os.environ["RAMET_HOME"], "tour-repo")
    if not path.exists():
        path.mkdir()
        (path / "server.sh").write_text(SERVER_SCRIPT)
        git = ["git", "-c", "user.name=Tour", "-c", "user.email=tour@example.com"]
        environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_GLOBAL": "/dev/null"}
        for command in (
            ["init", "-q", "--initial-branch=main"],
            ["add", "."],
            ["commit", "-qm", "Add the server"],
        ):
            subprocess.run([*git, *command], cwd=path, env=environment, check=True)
    return str(path)
