"""Which failures are worth another try, and how long to wait for it."""

import random

from ._endpoint import NoDaemonError
from .errors import CertificateError, ConnectionFailedError, NoMemoryError, RametError, ShuttingDownError

FIRST_DELAY_SECONDS = 0.25
MAX_DELAY_SECONDS = 8.0
_GATEWAY_STATUSES = (502, 503, 504)


class Backoff:
    def __init__(self, retries: int) -> None:
        self._retries = retries
        self._failures = 0

    def after(self, error: RametError) -> float:
        """The seconds to wait. It raises the error if there is to be no other try."""
        if self._failures >= self._retries or not _may_pass(error):
            raise error
        longest = min(MAX_DELAY_SECONDS, FIRST_DELAY_SECONDS * (1 << self._failures))
        self._failures += 1
        return random.uniform(longest / 2, longest)

    def reset(self) -> None:
        self._failures = 0


def _may_pass(error: RametError) -> bool:
    if isinstance(error, CertificateError | NoDaemonError):
        return False
    passing = ConnectionFailedError | NoMemoryError | ShuttingDownError
    return isinstance(error, passing) or error.status in _GATEWAY_STATUSES
