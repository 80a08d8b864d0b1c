"""Generates code when the package is built from a checkout. An sdist holds it, and has no generator."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Generate(BuildHookInterface):  # type: ignore[type-arg]  # Its parameters vary by release.
    def dependencies(self) -> list[str]:
        file = Path(self.root, "codegen/requirements.txt")
        return file.read_text(encoding="utf-8").splitlines() if file.exists() else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if Path(self.root, "codegen").exists():
            subprocess.run(
                [sys.executable, "-c", "import codegen; codegen.generate()"], cwd=self.root, check=True
            )
