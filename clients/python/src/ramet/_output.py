"""Keeping one's place in the output of a command or a terminal, which the daemon replays to each newcomer."""

import codecs
import time
from dataclasses import dataclass, field
from typing import Literal

Stream = Literal["stdout", "stderr"]
TIME_IS_UP = "the time to wait is up; the program in the guest runs on"


@dataclass(frozen=True)
class Output:
    """A piece of a command's output."""

    stream: Stream
    data: bytes
    text: str
    """`data` as UTF-8. A character that is cut in two comes whole with the next piece."""


@dataclass
class Cursor:
    position: int = 0
    """How much of the output has been given to the caller, or missed."""
    missed_bytes: int = 0
    _decoders: dict[Stream, codecs.IncrementalDecoder] = field(default_factory=dict)

    def output(self, stream: Stream, data: bytes) -> Output:
        decoder = self._decoders.setdefault(stream, codecs.getincrementaldecoder("utf-8")("replace"))
        return Output(stream, data, decoder.decode(data))


class Replay:
    """The output as one connection carries it, which is from `dropped_bytes` on."""

    def __init__(self, cursor: Cursor, dropped_bytes: int) -> None:
        self.cursor = cursor
        self._position = dropped_bytes
        if dropped_bytes > cursor.position:
            cursor.missed_bytes += dropped_bytes - cursor.position
            cursor.position = dropped_bytes

    def unseen(self, data: bytes) -> bytes:
        seen = self.cursor.position - self._position
        self._position += len(data)
        self.cursor.position = max(self.cursor.position, self._position)
        return data[seen:]


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        self._end = None if timeout is None else time.monotonic() + timeout

    def left(self) -> float | None:
        if self._end is None:
            return None
        if (left := self._end - time.monotonic()) <= 0:
            raise TimeoutError(TIME_IS_UP)
        return left

    def within(self, seconds: float) -> float:
        return min(seconds, self.left() or seconds)
