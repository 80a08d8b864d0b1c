import ssl

import pytest
import trustme
from servers import VM, http_server, socket_server

from ramet import errors

EXITED = [{"type": "started", "droppedBytes": 0}, b"\x01a", {"type": "exited", "exitCode": 0}]


def uses(ramet):
    vm = ramet.vms.ref("a")
    return vm.get_info, lambda: list(vm.commands.ref("c").follow())


def test_the_environment_names_the_daemon_and_arguments_win(server, connect, monkeypatch):
    monkeypatch.setenv("RAMET_URL", f"{server.url}/\n")
    monkeypatch.setenv("RAMET_API_KEY", "key\n")
    server.replies += [VM, VM]
    connect().vms.get("a")
    connect(f"{server.url}/under", api_key="token").vms.get("a")
    asked = [(each.target, each.headers["Authorization"]) for each in server.requests]
    assert asked == [("/v1/vms/a", "Bearer key"), ("/under/v1/vms/a", "Bearer token")]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *[
            ({"url": url}, "RAMET_URL")
            for url in ("", "localhost:1", "http://", "http://a:b@localhost", "http://localhost:x")
        ],
        *[({"api_key": key}, "API key") for key in ("", "a\nb", "ü")],
        ({"url": "https://localhost", "ca_file": "/no/such"}, "/no/such"),
        ({"max_retries": -1}, "retries"),
    ],
)
def test_a_bad_setting_is_named_at_once(connect, options, words):
    with pytest.raises(ValueError, match=words):
        connect(**options)


@pytest.mark.parametrize("name", ["a b", "long" * 50])
def test_the_local_daemon_is_found_by_its_socket(connect, monkeypatch, tmp_path, name):
    home = tmp_path / name / "ramet"
    home.mkdir(parents=True)
    monkeypatch.delenv("RAMET_HOME")
    monkeypatch.setenv("XDG_DATA_HOME", str(home.parent))
    monkeypatch.chdir(home)
    with http_server("ramet.sock") as server:
        monkeypatch.chdir(tmp_path)
        server.replies += [VM]
        assert connect().vms.get("a").id == "vm-1"


def test_with_no_daemon_the_error_says_what_to_do(connect, tmp_path, delays):
    with pytest.raises(errors.ConnectionFailedError, match="no `ramet` on the PATH"):
        connect().status()
    (tmp_path / "ramet").write_text('#!/bin/sh\necho "$1 failed in $RAMET_HOME" >&2; exit 1')
    (tmp_path / "ramet").chmod(0o755)
    with pytest.raises(errors.ConnectionFailedError) as raised:
        connect().status()
    assert raised.value.message.endswith(f"status failed in {tmp_path}") and delays == []


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_proxy_never_gets_loopback(server, sockets, connect, monkeypatch, host):
    server.replies += [VM]
    sockets.scripts += [EXITED]
    with http_server() as proxy:
        for name in ("http", "https", "all", "ws", "wss"):
            monkeypatch.setenv(f"{name}_proxy", proxy.url)
        for index, daemon in enumerate([server, sockets]):
            assert uses(connect(daemon.url.replace("127.0.0.1", host)))[index]()
        assert proxy.requests == []


def test_a_proxy_gets_other_hosts(server, connect, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", server.url.removeprefix("http://"))
    server.replies += [VM]
    connect("http://ramet.invalid:7000").vms.get("a")
    assert server.requests[0].target == "http://ramet.invalid:7000/v1/vms/a"


def test_a_certificate_is_trusted_only_through_the_ca_file(connect, monkeypatch, tmp_path, delays):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    tls.num_tickets = 0  # As the daemon has it.
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with http_server(tls=tls) as server, socket_server(tls) as sockets:
        server.replies += [VM]
        sockets.scripts += [EXITED]
        for index, daemon in enumerate([server, sockets]):
            monkeypatch.setenv("RAMET_CA_FILE", "")
            with pytest.raises(errors.CertificateError, match="RAMET_CA_FILE"):
                uses(connect(daemon.url))[index]()
            monkeypatch.setenv("RAMET_CA_FILE", str(tmp_path / "ca.pem"))
            assert uses(connect(daemon.url))[index]()
    assert delays == []
