"""Makes the blocking client, `ramet._sync`, from `ramet._async`."""

import re
import shutil
from pathlib import Path

import unasync

RENAMED = {
    "_async_io": "_sync_io",
    "aclose": "close",
    "aclosing": "closing",
    "aiter_bytes": "iter_bytes",
    "aread": "read",
    "enter_async_context": "enter_context",
}


def write(package: Path) -> None:
    files = sorted((package / "_async").glob("*.py"))
    names = re.findall(r"\bAsync([A-Z]\w*)", "".join(file.read_text(encoding="utf-8") for file in files))
    renamed = {**RENAMED, **{f"Async{name}": name for name in names}}
    shutil.rmtree(package / "_sync", ignore_errors=True)
    rule = unasync.Rule(str(package / "_async"), str(package / "_sync"), renamed)
    unasync.unasync_files([str(file) for file in files], [rule])
