"""Runs lint-layers.py on small workspaces."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

LINT = Path(__file__).with_name("lint-layers.py")


def lint(files: dict[str, str], crate: str = "one") -> subprocess.CompletedProcess[str]:
    with tempfile.TemporaryDirectory() as root:
        for name, text in {"../Cargo.toml": "", **files}.items():
            file = Path(root, crate, "src", name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        return subprocess.run(
            [sys.executable, LINT, "--verbose", root], check=False, capture_output=True, text=True
        )


def ring(size: int) -> dict[str, str]:
    files = {f"m{n}.rs": f"use crate::m{(n + 1) % size}::*;" for n in range(size)}
    return {"lib.rs": "".join(f"mod m{n};" for n in range(size)), **files}


def a_imports_b(code: str) -> bool:
    """Whether `code` in a.rs closes a circle with outer/b.rs, which imports a.rs."""
    files = {
        "lib.rs": "mod a; mod outer; use outer::B as Renamed; pub use outer::*;",
        "a.rs": f"pub struct A; {code}",
        "outer/mod.rs": "pub mod b; pub use b::{B, make}; pub struct Other;",
        "outer/b.rs": "use crate::a::A; pub struct B; pub const fn make() {}",
    }
    return "src/a.rs -> src/outer/b.rs\n" in lint(files).stdout


class LintLayers(unittest.TestCase):
    def test_a_circle_of_16_files_fails_and_is_named(self) -> None:
        self.assertEqual(lint(ring(15)).returncode, 0)
        result = lint(ring(16))
        self.assertEqual(result.returncode, 1)
        self.assertIn("one/src/m15.rs", result.stderr)
        self.assertNotIn("lib.rs", result.stderr)

    def test_only_the_daemons_crates_are_limited_in_lines(self) -> None:
        files = {"lib.rs": "\n" * 12_000}
        self.assertEqual(lint(files, "daemon/one").returncode, 0)
        files["../tests/more.rs"] = "\n"
        self.assertIn("daemon/one has 12,001 lines", lint(files, "daemon/one").stderr)
        self.assertEqual(lint(files, "vmm").returncode, 0)

    def test_each_form_of_import_leads_to_the_defining_file(self) -> None:
        for code in [
            "use crate::outer::b::B;",
            "use crate::{outer::{b::{self as c}}};",
            "use super::outer::b::*;",
            "use crate::outer::B;",
            "use super::Renamed;",
            "use crate::make;",
            "fn f(_: &'static str, _: char) { ('\"', crate::outer::B::new(), '\"'); }",
            "mod tests { fn f() { super::super::outer::make(); } }",
        ]:
            with self.subTest(code):
                self.assertTrue(a_imports_b(code))

    def test_comments_strings_and_other_crates_are_not_imports(self) -> None:
        for code in [
            "// crate::outer::B",
            'const S: &str = r#"" crate::outer::B ""#;',
            "use other::outer::B;",
            "pub(in crate::outer::b) fn f() {}",
        ]:
            with self.subTest(code):
                self.assertFalse(a_imports_b(code))

    def test_declaring_a_module_is_not_an_import_but_naming_its_items_is(self) -> None:
        child = {"child.rs": "use super::*; pub fn f() {}"}
        self.assertNotIn("circle", lint({"lib.rs": "mod child;", **child}).stdout)
        self.assertIn("circle of 2", lint({"lib.rs": "mod child; fn g() { child::f() }", **child}).stdout)
