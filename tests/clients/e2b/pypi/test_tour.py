"""The tour that Freestyle's package and Ramet's SDKs take, as far as E2B's API goes."""

import pytest
from e2b import (
    AuthenticationException,
    SandboxException,
    SandboxNotFoundException,
    SandboxNotRunningException,
    SandboxState,
)
from support import PATIENT, do, eventually, ramet, sh


def page(sandbox):
    return sh(sandbox, "wget -qO- http://127.0.0.1:8080 || true")


def test_a_sandbox_is_set_up_snapshotted_forked_paused_shared_and_killed(client):
    first = client.create(envs={"GREETING": "hello"})
    files = {"app/install.sh": 'echo "$GREETING" >installed', "app/www/index.html": "served"}
    do(first.files.write_files([{"path": path, "data": data} for path, data in files.items()]))
    assert sh(first, "sh install.sh && pwd && cat installed", cwd="app") == "/home/user/app\nhello"
    service = do(first.commands.run("exec httpd -f -p 8080 -h app/www", background=True, timeout=0))
    do(service.disconnect())
    eventually(lambda: page(first) == "served")

    name = f"of-{first.sandbox_id}"
    snapshot = do(first.create_snapshot(name))
    assert snapshot.names == [name]
    assert do(first.list_snapshots().next_items()) == [snapshot]
    second = client.create(template=name)
    assert page(second) == "served"
    assert [process.pid for process in do(second.commands.list())] == [service.pid]

    forks = do(second.fork(count=2, **PATIENT)) + do(second.fork(**PATIENT))
    assert len(forks) == 3
    for fork in forks:
        do(fork.files.write("app/www/index.html", fork.sandbox_id))
    assert [page(each) for each in [second, *forks]] == ["served", *(fork.sandbox_id for fork in forks)]

    assert do(second.pause())
    assert do(client.kind.get_info(second.sandbox_id)).state == SandboxState.PAUSED
    with pytest.raises(SandboxNotRunningException):
        page(second)
    assert page(do(client.kind.connect(second.sandbox_id, **PATIENT))) == "served"

    token = ramet("token", "create", "--vm", second.sandbox_id, "--user", "user")
    guest = client.with_token(second.sandbox_id, token["token"])
    assert sh(guest, "whoami") == "user"
    with pytest.raises(SandboxException, match='may not act as the user "root"'):
        sh(guest, "id", user="root")
    with pytest.raises(SandboxException, match="403"):
        do(guest.kill())
    ramet("token", "revoke", token["id"])
    with pytest.raises(AuthenticationException):
        sh(guest, "id")

    assert all(do(each.kill()) for each in [first, second, *forks])
    assert not do(second.kill())
    assert not do(second.is_running())
    with pytest.raises(SandboxNotFoundException):
        do(client.kind.connect(second.sandbox_id))
    assert do(client.kind.delete_snapshot(snapshot.snapshot_id, request_timeout=PATIENT["timeout"]))


def test_no_template_gives_debian_with_a_user_who_may_sudo(client):
    sandbox = client.create(template=None, envs={"A": "own"})
    show = 'echo "$(. /etc/os-release; echo $ID) $USER $A $(sudo whoami)"'
    assert sh(sandbox, show) == "debian user own root"
    do(sandbox.kill())
