"""Describing a machine."""

from __future__ import annotations

import base64
import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from typing_extensions import Unpack

from . import options
from ._wire import GuestPath, given, to_wire

# Their parts add up. Any other table, such as `persistence`, only makes sense whole.
_MERGED = ("git", "network", "systemd")


class Runtime(ABC):
    """Something to install in a VM, which `VmSpec.with_` takes."""

    @abstractmethod
    def configure(self, spec: VmSpec) -> VmSpec:
        """Returns the spec, with what this runtime needs added."""


class VmSpec(Mapping[str, Any]):
    """A spec, which reads as its JSON. Each method returns a new one, so a spec can be the base of many."""

    def __init__(self, **fields: Unpack[options.Spec]) -> None:
        self._fields: dict[str, Any] = to_wire(fields)

    def add(self, **fields: Unpack[options.Spec]) -> VmSpec:
        """Lists grow, `env`, `files` and `labels` gain entries, and other fields are replaced."""
        spec = VmSpec()
        spec._fields = _merge(self._fields, to_wire(fields))
        return spec

    def file(
        self, path: GuestPath, content: str | bytes, *, mode: int | None = None, owner: str | None = None
    ) -> VmSpec:
        return self.add(files={os.fspath(path): file_fields(content, mode, owner)})

    def with_(self, *runtimes: Runtime) -> VmSpec:
        spec = self
        for runtime in runtimes:
            if not isinstance(runtime, Runtime):
                raise TypeError(f"with_ takes runtimes, such as ramet.Node(), not {runtime!r}")
            spec = runtime.configure(spec)
            if not isinstance(spec, VmSpec):
                raise TypeError(f"{type(runtime).__name__}.configure must return the new VmSpec")
        return spec

    def snapshot(self) -> VmSpec:
        """A spec that is built on this one: what is added to it leaves these layers cached."""
        spec = VmSpec()
        spec._fields = {"spec": self._fields}
        return spec

    def __getitem__(self, name: str) -> Any:
        return copy.deepcopy(self._fields[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        # The values may hold passwords.
        return f"<VmSpec of {', '.join(self) or 'nothing'}>"


def file_fields(content: str | bytes, mode: int | None, owner: str | None) -> Any:
    if mode is not None and not (isinstance(mode, int) and 0 <= mode <= 0o7777):
        raise ValueError(f"a mode is a number like 0o644, not {mode!r}")
    fields = given(mode=None if mode is None else f"{mode:03o}", owner=owner)
    if isinstance(content, str):
        return {"content": content, **fields}
    return {"content": base64.b64encode(content).decode(), "encoding": "base64", **fields}


def create_body(spec: VmSpec | None, fields: Mapping[str, Any]) -> Mapping[str, Any]:
    if spec is None:
        return fields
    if not isinstance(spec, Mapping):
        raise TypeError(f"the first argument is a VmSpec, not {spec!r}; give other options by name")
    if "spec" in fields:
        raise TypeError("spec is given twice")
    return {"spec": spec, **fields}


def _merge(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    fields = {**old, **new}
    for name in old.keys() & new.keys():
        before, added = old[name], new[name]
        if isinstance(before, list) and isinstance(added, list):
            fields[name] = before + added
        elif isinstance(before, dict) and isinstance(added, dict):
            if name in options.MAPS:
                fields[name] = {**before, **added}
            elif name in _MERGED:
                fields[name] = _merge(before, added)
    return fields
