"""Drives the asyncio client from plain code, so that one test serves both clients."""

import asyncio
import inspect
import threading

from ramet import AsyncRamet, Ramet

LOOP = asyncio.new_event_loop()
threading.Thread(target=LOOP.run_forever, daemon=True).start()


def awaited(*arguments, **options):
    return Blocking(AsyncRamet(*arguments, **options))


CLIENTS = {"sync": Ramet, "async": awaited}


def _settle(value):
    if inspect.isawaitable(value):

        async def wait():
            return await value

        return _settle(asyncio.run_coroutine_threadsafe(wait(), LOOP).result())
    if isinstance(value, list):
        return [_settle(item) for item in value]
    is_ours = type(value).__module__.startswith("ramet._async")
    if is_ours or inspect.ismethod(value) or hasattr(value, "__aiter__") or hasattr(value, "__aenter__"):
        return Blocking(value)
    return value


class Blocking:
    def __init__(self, inner):
        self._inner = inner

    def __getattr__(self, name):
        is_aclose = name == "close" and hasattr(self._inner, "aclose")
        return _settle(getattr(self._inner, "aclose" if is_aclose else name))

    def __call__(self, *arguments, **options):
        return _settle(self._inner(*arguments, **options))

    def __enter__(self):
        return _settle(self._inner.__aenter__())

    def __exit__(self, *error):
        return _settle(self._inner.__aexit__(*error))

    def __iter__(self):
        return Blocking(aiter(self._inner))

    def __next__(self):
        # Only a generator that first runs inside the loop is closed by it.
        async def step():
            return await anext(self._inner)

        try:
            return _settle(step())
        except StopAsyncIteration:
            raise StopIteration from None
