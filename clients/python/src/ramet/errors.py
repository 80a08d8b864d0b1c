"""One class for each code that the daemon answers with, and a few for what goes wrong on this side."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .replies import ExecResult


class RametError(Exception):
    """The base of all. It also stands for a code that has no class here."""

    code = "UNKNOWN"
    status: int | None = None
    """The HTTP status, if the error came as one."""

    @property
    def message(self) -> str:
        return str(self)


class ConnectionFailedError(RametError):
    """No answer came, so the request may or may not have been carried out."""

    code = "CONNECTION_FAILED"


class CertificateError(ConnectionFailedError):
    """The daemon's certificate is not trusted."""

    code = "CERTIFICATE"


class ProtocolError(RametError):
    """What answered does not speak Ramet's API."""

    code = "PROTOCOL"


class CommandFailedError(RametError):
    """A command that was run with `check=True` ended with a status other than 0."""

    code = "COMMAND_FAILED"
    result: ExecResult


class ServiceFailedError(RametError):
    """systemd could not start, stop or remove a service. The message has the end of its log."""

    code = "SERVICE_FAILED"


class BadRequestError(RametError):
    """An option has a wrong value."""

    code = "BAD_REQUEST"


class UnsupportedOptionError(BadRequestError):
    """Ramet has no such option."""

    code = "UNSUPPORTED_OPTION"


class UnauthorizedError(RametError):
    """The key or token is missing, wrong, expired or revoked."""

    code = "UNAUTHORIZED"


class ForbiddenError(RametError):
    """The token, or the guest's user, lacks the permission."""

    code = "FORBIDDEN"


class NotFoundError(RametError):
    """There is no such file, command, terminal or other thing."""

    code = "NOT_FOUND"


class VmNotFoundError(NotFoundError):
    """No VM has that id or name."""

    code = "VM_NOT_FOUND"


class SnapshotNotFoundError(NotFoundError):
    """No snapshot has that id or name."""

    code = "SNAPSHOT_NOT_FOUND"


class EvictedError(NotFoundError):
    """It was deleted to free storage."""

    code = "EVICTED"


class NameTakenError(RametError):
    """Something else has that name."""

    code = "NAME_TAKEN"


class PortInUseError(RametError):
    """The host's port is taken."""

    code = "PORT_IN_USE"


class WrongStateError(RametError):
    """The VM cannot do that as it is now."""

    code = "WRONG_STATE"


class VmGoneError(RametError):
    """The VM was suspended, rolled back or ended meanwhile. The message says which."""

    code = "VM_GONE"


class KeyConflictError(RametError):
    """The request may have been carried out, and its reply cannot be given again."""

    code = "KEY_CONFLICT"


class TooLargeError(RametError):
    """The request or the file is over a limit."""

    code = "TOO_LARGE"


class DamagedError(RametError):
    """Stored data is cut or altered."""

    code = "DAMAGED"


class GuestFailedError(RametError):
    """The guest did not come up or answer, or its disk is full."""

    code = "GUEST_FAILED"


class BucketFailedError(RametError):
    """A bucket does not answer, or refuses."""

    code = "BUCKET_FAILED"


class FetchFailedError(RametError):
    """An image or a repository could not be fetched."""

    code = "FETCH_FAILED"


class BuildFailedError(RametError):
    """A step of a spec failed. The message has the end of its output."""

    code = "BUILD_FAILED"


class BudgetExceededError(RametError):
    """A budget of the VM is used up, or has too little left for this."""

    code = "BUDGET_EXCEEDED"


class NoMemoryError(RametError):
    """The host has no memory for the VM."""

    code = "NO_MEMORY"


class NoSpaceError(RametError):
    """The host's disk is full."""

    code = "NO_SPACE"


class VmmStalledError(RametError):
    """The VM's process has stopped making progress. It is left as it is."""

    code = "VMM_STALLED"


class ShuttingDownError(RametError):
    """The daemon is ending."""

    code = "SHUTTING_DOWN"


class InternalError(RametError):
    """A fault of the daemon."""

    code = "INTERNAL"


_BY_CODE = {
    kind.code: kind
    for kind in list(globals().values())
    if isinstance(kind, type) and issubclass(kind, RametError)
}


def from_code(code: str, message: str, status: int | None = None) -> RametError:
    error = _BY_CODE.get(code, RametError)(message)
    error.code, error.status = code, status
    return error
