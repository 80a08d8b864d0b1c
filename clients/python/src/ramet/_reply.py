"""The base of the generated replies."""

from collections.abc import Iterator
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from .errors import ProtocolError

R = TypeVar("R", bound="Reply")


class Reply(BaseModel):
    """Fields that only a newer daemon knows are in `model_extra`."""

    model_config = ConfigDict(extra="allow", defer_build=True)

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        """A reply that is printed or logged gives no credential away."""
        for name, value in super().__repr_args__():
            yield name, "..." if name in ("token", "api_key") else value


def parse(kind: type[R], value: Any) -> R:
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        # pydantic's own text quotes the value, which may hold a token.
        fault = error.errors()[0]
        place = ".".join(map(str, (kind.__name__, *fault["loc"])))
        raise ProtocolError(f"cannot read the daemon's answer: {place}: {fault['msg']}") from None
