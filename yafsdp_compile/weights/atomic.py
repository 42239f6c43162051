"""Changes many files of a folder so that a kill, at any point, leaves the earlier ones or the new ones, whole.

They are written out of sight. A new folder then appears by one rename. In one that exists, a rename decides for the new
files, which move in: first the weights, and then the files that point to them. Only then do outdated files go. If that
is cut short, the next save finishes it. Every save goes through `staged`.
"""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from yafsdp_compile.errors import ShardingError
from yafsdp_compile.weights import ranks

_JOURNAL = ".outdated"
# Some file systems show a lock only on its own host. Another host's save counts as killed once it is this old.
_LONGEST_SAVE_SECONDS = 3600


class Contents(NamedTuple):
    """A kind of save. Its hidden names begin with `prefix`, and `files` finds what an earlier one has in a folder."""

    prefix: str
    files: Callable[[Path], Iterable[Path]]
    # Whether a file at the folder's path is an earlier save, which then gives way.
    replaces_file: bool = False

    @classmethod
    def matching(cls, prefix: str, *patterns: str, replaces_file: bool = False) -> Contents:
        return cls(prefix, lambda folder: [path for one in patterns for path in folder.glob(one)], replaces_file)

    def finish(self, folder: Path) -> None:
        """Completes a save that was decided. One rank calls it."""
        written, moving = folder / f"{self.prefix}-written", folder / f"{self.prefix}-moving"
        if written.is_dir():
            names = [str(old.relative_to(folder)) for old in self.files(folder)]
            (written / _JOURNAL).write_text(json.dumps([name for name in names if not (written / name).exists()]))
            flush(written / _JOURNAL)
            os.replace(written, moving)
        if not moving.is_dir():
            return
        arriving = (path for path in moving.iterdir() if path.name != _JOURNAL)
        for new in sorted(arriving, key=lambda path: (path.is_file() and path.suffix != ".safetensors", path)):
            if new.is_dir():
                remove(folder / new.name)
            os.replace(new, folder / new.name)
            flush(folder)
        for name in json.loads((moving / _JOURNAL).read_text()) if (moving / _JOURNAL).exists() else ():
            remove(folder / name)
        remove(moving)


@contextmanager
def staged(folder: Path, contents: Contents, beside: Path | None = None) -> Iterator[Path]:
    """Gives all ranks a place for the files of `folder`, which gets them if the block ends well on all.

    For a new folder the place lies in `beside`, by default its parent.
    """
    either = f"Could not save to {folder}, which holds either the earlier files or the new ones, whole."
    with ranks.if_rank_is_lost(before := unchanged(folder)):
        exists = ranks.from_first(ranks.is_first() and os.path.isdir(folder))
    staging, may_discard = Staging(folder, contents, None if exists else beside or folder.parent), True
    try:
        ranks.on_first(before, staging.begin)
        with ranks.if_rank_is_lost(before):
            yield staging.place
        # The barrier may fail here and succeed on rank 0, which then needs the files.
        may_discard = ranks.is_first()
        ranks.barrier(before if ranks.is_first() else either, "the end of a save")
        with ranks.together(either) as state:
            if ranks.is_first():
                staging.commit()
                state.heading = f"{folder} holds the new files."
    finally:
        if may_discard:
            staging.discard()


def unchanged(folder: Path) -> str:
    """The heading of an error in the block of `staged`."""
    return f"Could not save to {folder}, which holds what it did before."


def finish(folder: Path, contents: Contents) -> None:
    """Completes a save that was cut short as its files moved in. Call it on all ranks, before a load."""
    ranks.on_first(f"Could not complete the latest save in {folder}.", contents.finish, folder)


class Staging:
    """One save, whose files go into `place`. That lies `beside` a new folder, and else inside, on its file system."""

    def __init__(self, folder: Path, contents: Contents, beside: Path | None) -> None:
        self.folder, self._contents, self._exits = folder, contents, ExitStack()
        self._name = f"{contents.prefix}-writing"
        self.place = folder / self._name if beside is None else beside / f"{self._name}-{folder.name}"

    def begin(self) -> None:
        """Clears what killed saves have left, since a disk may have no room for more. One rank calls it."""
        if self.folder.exists() and not self.folder.is_dir() and not self._contents.replaces_file:
            raise ShardingError(f"{self.folder} is a file. Give the path of a folder.")
        self._contents.finish(self.folder)
        lock = Path(f"{self.place}.lock")
        roots, patterns = {self.place.parent, self.folder.parent}, (f"{self._name}-*.lock", f"*/{self._name}.lock")
        others = [one for root in roots for pattern in patterns for one in root.glob(pattern)]
        for old in (lock, *filter(_is_abandoned, others)):
            remove(old.with_suffix(""))
            remove(old)
        self.place.parent.mkdir(parents=True, exist_ok=True)
        self._exits.callback(remove, lock)
        file = self._exits.enter_context(lock.open("wb", buffering=0))
        # Not every file system has locks.
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(socket.gethostname().encode())
        self.place.mkdir()

    def commit(self) -> None:
        """The rank that began calls it, once all have written."""
        if not Path(f"{self.place}.lock").exists():
            raise ShardingError("Another job has cleared this save. Give each job a folder with a parent of its own.")
        for path in (*self.place.iterdir(), self.place):
            flush(path)
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        if self._contents.replaces_file and self.folder.is_file():
            self.folder.unlink()
        decided = self.folder / f"{self._contents.prefix}-written" if self.folder.exists() else self.folder
        os.replace(self.place, decided)
        flush(decided.parent)
        self._contents.finish(self.folder)
        self._exits.close()

    def discard(self) -> None:
        """Gives back the room of a save that has failed."""
        remove(self.place)
        self._exits.close()


def _is_abandoned(lock: Path) -> bool:
    """Other jobs may be saving to neighbouring folders. Each holds its lock for as long as it lives."""
    with suppress(OSError), lock.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        is_old = time.time() - lock.stat().st_mtime > _LONGEST_SAVE_SECONDS
        return is_old or file.read() == socket.gethostname().encode()
    return False


def remove(path: Path) -> None:
    """A stale file that stays harms nothing."""
    with suppress(OSError):
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() and not path.is_symlink() else path.unlink()


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        # Not every file system can flush a folder.
        with suppress(*[OSError] * path.is_dir()):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
