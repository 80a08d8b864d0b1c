"""Where the daemon is, and how it is reached."""

import ipaddress
import os
import shutil
import socket
import ssl
import subprocess
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

from ._wire import header
from .errors import ConnectionFailedError

CONNECT_SECONDS = 10
_MAX_SOCKET_PATH_BYTES = 100


class NoDaemonError(ConnectionFailedError):
    """The local daemon does not run and cannot be started, so another try is of no use."""


@dataclass(frozen=True)
class Endpoint:
    url: str
    api_key: str | None = field(default=None, repr=False)
    tls: ssl.SSLContext | None = None
    proxy: str | None = field(default=None, repr=False)
    home: Path | None = None
    """The data directory, if the way is the Unix socket in it."""

    def __str__(self) -> str:
        return str(self.home / "ramet.sock") if self.home else self.url

    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}


def find(url: str | None, api_key: str | None, ca_file: str | os.PathLike[str] | None) -> Endpoint:
    # An empty token must not fall back to the operator's key.
    api_key = _variable("RAMET_API_KEY") if api_key is None else api_key
    api_key = None if api_key is None else header(api_key, "the API key")
    url = _variable("RAMET_URL") if url is None else url
    if url is None:
        return Endpoint("http://localhost", api_key, home=_home())
    parts = _split(url)
    tls = _trust(ca_file or _variable("RAMET_CA_FILE")) if parts.scheme == "https" else None
    proxy = None
    if not _is_loopback(parts.hostname or "") and not urllib.request.proxy_bypass(parts.netloc):
        proxies = urllib.request.getproxies()
        proxy = proxies.get(parts.scheme) or proxies.get("all")
    return Endpoint(parts.geturl().rstrip("/"), api_key, tls, proxy and _with_scheme(proxy))


@contextmanager
def socket_path(home: Path) -> Iterator[str]:
    """A name for the daemon's socket that fits in a socket address, however long the directory's is."""
    if len(os.fsencode(home / "ramet.sock")) <= _MAX_SOCKET_PATH_BYTES:
        yield str(home / "ramet.sock")
        return
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    directory = os.open(home, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{directory}/ramet.sock"
    finally:
        os.close(directory)


def start_daemon(home: Path, path: str) -> None:
    """Has the `ramet` command start the local daemon, unless one listens."""
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(path) == 0:
            return
    program = shutil.which("ramet")
    if not program:
        raise NoDaemonError(
            f"no daemon runs in {home}, and there is no `ramet` on the PATH to start one; "
            "run `ramet status`, or set RAMET_URL"
        )
    environment = {**os.environ, "RAMET_HOME": str(home), "RAMET_URL": ""}
    ended = subprocess.run(
        [program, "status"], env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=False
    )
    if ended.returncode != 0:
        raise NoDaemonError(f"cannot start the daemon: {ended.stderr.decode(errors='replace').strip()}")


def _split(url: str) -> SplitResult:
    with suppress(ValueError):
        parts = urlsplit(url)
        is_plain = url.isprintable() and not any(mark in url for mark in "@?# ")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and is_plain:
            return parts
    raise ValueError("the daemon's URL (RAMET_URL) must look like http://HOST:PORT or https://HOST:PORT")


def _variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _home() -> Path:
    if home := os.environ.get("RAMET_HOME"):
        return Path(home).absolute()
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share", "ramet").absolute()


def _trust(ca_file: str | os.PathLike[str] | None) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise ValueError(f"cannot read certificates from {ca_file} (RAMET_CA_FILE): {error}") from None
    if ca_file:
        # The file is usually the daemon's own certificate, which lacks what an authority's has.
        context.verify_flags = context.verify_flags & ~ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def _with_scheme(proxy: str) -> str:
    return proxy if "://" in proxy else f"http://{proxy}"
