"""Writes the modules of the package that git does not hold. Every build from a checkout runs it."""

from pathlib import Path

from . import sync, wire

ROOT = Path(__file__).resolve().parent.parent


def generate() -> None:
    wire.write(ROOT / "../../docs/openapi.json", ROOT / "src/ramet")
    sync.write(ROOT / "src/ramet")
