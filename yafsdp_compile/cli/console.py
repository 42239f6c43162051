"""What the commands print and write. Results go to standard output, and progress to standard error."""

from __future__ import annotations

import os
import sys
from pathlib import Path


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def check_writable(path: Path) -> None:
    """Refuses a bad path before the work, not after it."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Give the name of a file.")
    if not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"Cannot write {path}: its folder is missing or read-only. Choose another path.")


def write_file(path: Path, text: str) -> None:
    """An earlier file survives if the write fails."""
    if path.is_symlink() or (path.exists() and not path.is_file()):
        path.write_text(text, encoding="utf-8")
        return
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
