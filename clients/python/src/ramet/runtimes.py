"""The runtimes that the daemon installs itself, in the versions that the image's apt has."""

from typing import Protocol, TypeVar

from . import options
from .spec import Runtime, VmSpec

R_co = TypeVar("R_co", covariant=True)


class Executor(Protocol[R_co]):
    """A `Vm` or an `AsyncVm`. A helper that returns what `exec` does serves both."""

    def exec(self, command: options.Program, /) -> R_co: ...


class Node(Runtime):
    """Node.js and npm."""

    def configure(self, spec: VmSpec) -> VmSpec:
        return _with(spec, "node")

    def run_code(self, vm: Executor[R_co], code: str) -> R_co:
        # As an argument of its own, code that starts with a dash would be read as an option.
        return vm.exec(["node", f"--eval={code}"])


class Python(Runtime):
    """Python, pip and venv."""

    def configure(self, spec: VmSpec) -> VmSpec:
        return _with(spec, "python")

    def run_code(self, vm: Executor[R_co], code: str) -> R_co:
        return vm.exec(["python3", "-c", code])


def _with(spec: VmSpec, name: options.Runtime) -> VmSpec:
    return spec if name in spec.get("with", []) else spec.add(with_=[name])
