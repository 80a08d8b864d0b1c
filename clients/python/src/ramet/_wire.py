"""Turns callers' values into routes and bodies, and the daemon's refusals into errors."""

import json
import math
import os
import ssl
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlencode

from .errors import CertificateError, ConnectionFailedError, ProtocolError, RametError, from_code
from .options import MAPS, WIRE_NAMES

USER_HEADER = "X-Freestyle-Vm-Linux-User-Id"
MAX_MESSAGE_BYTES = 4 << 20
GuestPath = str | os.PathLike[str]
# A URL's parser would drop the dots, and /v1/vms/snapshots is another route.
_DISGUISED = {".": "%2E", "..": "%2E%2E", "snapshots": "%73napshots"}


def segment(text: GuestPath, what: str) -> str:
    """Makes a user's text one segment of a route."""
    if not isinstance(text, str | os.PathLike):
        raise TypeError(f"{what} must be a string, not {type(text).__name__}")
    text = os.fspath(text)
    if not text:
        raise ValueError(f"{what} is empty")
    return _DISGUISED.get(text) or quote(text, safe="")


def with_query(route: str, **query: Any) -> str:
    values = {name: "true" if value is True else value for name, value in query.items() if value is not False}
    text = urlencode(given(**values), doseq=True, quote_via=quote)
    return f"{route}?{text}" if text else route


def label_filter(labels: Mapping[str, str] | None) -> list[str]:
    return [f"{name}={value}" for name, value in (labels or {}).items()]


def header(value: str, what: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {type(value).__name__}")
    if not (value and value.isascii() and value.isprintable() and " " not in value):
        raise ValueError(f"{what} must be one word of printable ASCII")
    return value


def given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def milliseconds(timeout: float | None) -> int | None:
    if timeout is not None and not 0 < timeout < math.inf:
        raise ValueError(f"a timeout is a number of seconds above 0, not {timeout}")
    return None if timeout is None else math.ceil(timeout * 1000)


def to_wire(value: Any, is_map: bool = False) -> Any:
    """Gives fields their camelCase names. An unknown one is sent as it is, for the daemon to refuse."""
    if isinstance(value, list | tuple):
        return [to_wire(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    if is_map:
        return {key: to_wire(item) for key, item in value.items()}
    fields = {}
    for name, item in value.items():
        name = WIRE_NAMES.get(name, name)
        if name in fields:
            raise TypeError(f"{name} is given twice, in two spellings")
        fields[name] = to_wire(item, name in MAPS)
    return fields


def json_object(text: str | bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ProtocolError(f"the answer is not a JSON object, so this may not be Ramet: {text[:80]!r}")
    return value


def failure(fields: Mapping[str, Any], status: int | None = None) -> RametError:
    return from_code(str(fields.get("code")), str(fields.get("message")), status)


def refusal(status: int, body: bytes) -> RametError:
    try:
        if (fields := json_object(body)).keys() >= {"code", "message"}:
            return failure(fields, status)
    except ProtocolError:
        pass
    text = body[:200].decode(errors="replace")
    return from_code(ProtocolError.code, f"the server answered HTTP {status}: {text!r}", status)


def no_answer(error: BaseException, place: str) -> ConnectionFailedError:
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLCertVerificationError):
        cause = cause.__cause__ or cause.__context__
    if cause:
        return CertificateError(f"cannot trust {place}; give its certificate in RAMET_CA_FILE: {cause}")
    return ConnectionFailedError(
        f"no answer from the daemon at {place}: {str(error) or type(error).__name__}"
    )
