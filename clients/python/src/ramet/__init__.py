"""Create, fork, suspend and use Ramet's VMs. Start with `Ramet` or `AsyncRamet`."""

from . import errors, options, replies
from ._async.access import AsyncIdentity
from ._async.client import AsyncRamet
from ._async.commands import AsyncAttachment, AsyncCommand
from ._async.pty import AsyncPtySession
from ._async.vm import AsyncVm
from ._output import Output
from ._sync.access import Identity
from ._sync.client import Ramet
from ._sync.commands import Attachment, Command
from ._sync.pty import PtySession
from ._sync.vm import Vm
from .errors import RametError
from .runtimes import Executor, Node, Python
from .spec import Runtime, VmSpec

__all__ = [
    "AsyncAttachment",
    "AsyncCommand",
    "AsyncIdentity",
    "AsyncPtySession",
    "AsyncRamet",
    "AsyncVm",
    "Attachment",
    "Command",
    "Executor",
    "Identity",
    "Node",
    "Output",
    "PtySession",
    "Python",
    "Ramet",
    "RametError",
    "Runtime",
    "Vm",
    "VmSpec",
    "errors",
    "options",
    "replies",
]
