"""Fails if a generated page of docs/reference is out of date. `make docs` sets UPDATE, which rewrites them."""

import json
import os
import re
import unittest
from pathlib import Path

from reference import errors, limits, routes

ROOT = Path(__file__).resolve().parent.parent
UPDATE = "RAMET_UPDATE_OPENAPI"


class Reference(unittest.TestCase):
    def assert_current(self, name: str, current: str) -> None:
        file = ROOT / "docs/reference" / name
        if UPDATE in os.environ:
            file.write_text(current, encoding="utf-8")
        is_current = file.read_text(encoding="utf-8") == current
        self.assertTrue(is_current, f"docs/reference/{name} is out of date; rewrite it with `make docs`")

    def test_the_routes_are_current(self) -> None:
        self.assert_current("routes.md", routes.render(ROOT))

    def test_the_errors_are_current_and_are_those_of_the_api(self) -> None:
        page = errors.render(ROOT)
        self.assert_current("errors.md", page)
        description = json.loads((ROOT / "docs/openapi.json").read_text(encoding="utf-8"))
        listed = re.findall(r"^\| \d+ \| `(\w+)`", page, re.MULTILINE)
        self.assertCountEqual(listed, description["components"]["schemas"]["Code"]["enum"])

    def test_the_limits_are_current_and_none_is_left_out(self) -> None:
        page = limits.render(ROOT)
        self.assert_current("limits.md", page)
        for file in (ROOT / limits.DIRECTORY).rglob("*.rs"):
            for name in re.findall(r"pub const ([A-Z]\w*)", file.read_text(encoding="utf-8")):
                self.assertTrue(f"| `{name}` |" in page, name)

    def test_a_limit_is_shown_in_its_unit(self) -> None:
        constants = {"MIB": "1048576", "BASE": "10"}
        for name, rust_type, expression, shown in [
            ("A", "Size", "Size(1024 * MIB)", "1 GiB"),
            ("A_BYTES", "usize", "(4 << 20) + (64 << 10)", "4,160 KiB"),
            ("A_SECONDS", "u64", "24 * 60 * 60", "1 day"),
            ("A", "Duration", "std::time::Duration::from_secs(90)", "90 s"),
            ("A", "usize", "1_000 + super::BASE / 3", "1,003"),
        ]:
            self.assertEqual(limits.show(name, rust_type, expression, constants), shown)
        with self.assertRaises(ValueError):
            limits.evaluate("BASE.pow(2)", constants)
