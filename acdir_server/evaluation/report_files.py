"""Writing reports and figures without replacing a file that ACDiR did not write, or that was edited since.

The folder's `.report_hashes.json` lists the hashes of what was written. Folders of ACDiR versions that kept no such
list are recognised by how those versions began their files.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from acdir_server.errors import UsageError
from acdir_server.metrics.files import replace_file

HASHES = ".report_hashes.json"
NEEDLE_MAP = "map.png"
_FIGURE = rb".*?Matplotlib"
_PATTERNS_WITHOUT_HASHES = {
    "report.json": rb'\{\s+"format_version": \d+,\s+"cells": \[',
    "report.md": rb"## .*\nBrackets are 95% intervals: Wilson's",
    "report.csv": rb"\xef\xbb\xbftask,setting,",
    "report.tex": rb"% Needs \\usepackage\{booktabs,graphicx\}\.",
    "report.html": rb"\s*<!doctype html>.*?: ACDiR report</title>",
    **{f"accuracy{axis}.{suffix}": _FIGURE for axis in ("", "_time") for suffix in ("png", "pdf", "svg")},
}


def check_replaceable(folder: Path, names: Iterable[str]) -> None:
    """Raise a `UsageError` if one of the files exists and ACDiR did not write its present content."""
    # Read the hash list last: a concurrent writer extends the list before it replaces a file.
    found = {name: _hash(_read(folder / name)) for name in names if os.path.lexists(folder / name)}
    written = _written_hashes(folder)
    if foreign := [name for name, digest in found.items() if digest not in written.get(name, ())]:
        command, parts = ("eval", "problems") if foreign == [NEEDLE_MAP] else ("matrix", "cells")
        raise UsageError(
            f"The report would replace {', '.join(foreign)} in {folder}, which `acdir {command}` did not write or "
            f"which changed since. Move or delete what is named, or choose another --output. Finished {parts} are kept."
        )


def replace_report_files(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Write the files, given by name. After a kill at any moment, the old and the new ones are both recognised."""
    check_replaceable(folder, contents)
    written = _written_hashes(folder)
    for name, content in contents.items():
        written[name] = [_hash(content), *([_hash(_read(folder / name))] if (folder / name).exists() else [])]
    replace_file(folder / HASHES, json.dumps(written, indent=2) + "\n")
    for name, content in contents.items():
        replace_file(folder / name, content)


def _written_hashes(folder: Path) -> dict[str, list[str]]:
    if not (folder / HASHES).exists():
        contents = {name: _read(folder / name) for name in _PATTERNS_WITHOUT_HASHES}
        own = [name for name, text in contents.items() if re.match(_PATTERNS_WITHOUT_HASHES[name], text, re.DOTALL)]
        # Users draw with Matplotlib too, so a figure counts only beside a report.
        is_report = any(name.startswith("report.") for name in own)
        written = {name: [_hash(contents[name])] for name in own if is_report}
        if b'\n  "map": [\n' in _read(folder / "summary.json") and b"Matplotlib" in (png := _read(folder / NEEDLE_MAP)):
            written[NEEDLE_MAP] = [_hash(png)]
        return written
    try:
        return {name: list(digests) for name, digests in json.loads(_read(folder / HASHES)).items()}
    except (ValueError, AttributeError, TypeError) as error:
        raise UsageError(f"{folder / HASHES} is damaged. Delete it, and run the command again.") from error


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
