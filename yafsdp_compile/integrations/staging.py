"""Makes a trainer's checkpoint, which is many files by several writers, appear in its folder all at once.

A new folder appears by one rename. In one that exists, a rename decides for the new files, which then replace the old
ones. If that is cut short, whoever saves or loads there next finishes it.
"""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from yafsdp_compile.weights import ranks
from yafsdp_compile.weights.folders import flush

_WRITING, _WRITTEN, _MOVING = ".yafsdp-writing", ".yafsdp-written", ".yafsdp-moving"
# What an earlier run may have stored in another form, which a reader would prefer.
_OUTDATED = ("model*.safetensors", "model.safetensors.index.json", "optimizer.pt", "optimizer.bin", "optimizer_*.bin")


@contextlib.contextmanager
def staged(folder: Path, beside: Path) -> Iterator[Path]:
    """Gives all ranks a place for the files. It lies in `folder` if that exists, and else in `beside`."""
    heading = f"Could not save to {folder}, which holds what it did before."
    finish(folder)
    with ranks.if_rank_is_lost(heading):
        exists = ranks.from_each(folder.exists())[0]
    place = (folder if exists else beside) / (_WRITING if exists else f"{_WRITING}-{folder.name}")
    with ranks.together(heading):
        if ranks.is_first():
            shutil.rmtree(place, ignore_errors=True)
            place.mkdir(parents=True)
    try:
        yield place
        ranks.barrier(heading)
    except Exception:
        # A full disk needs the room back.
        shutil.rmtree(place, ignore_errors=True)
        raise
    with ranks.together(f"Could not save to {folder}, which holds the earlier checkpoint or the new one, whole."):
        if ranks.is_first():
            for path in (*place.iterdir(), place):
                flush(path)
            folder.parent.mkdir(parents=True, exist_ok=True)
            flush(place.rename(folder / _WRITTEN if folder.exists() else folder).parent)
    finish(folder)


def finish(folder: Path) -> None:
    """Puts the files of a save that was decided in their places. Call it on all ranks."""
    written, moving = folder / _WRITTEN, folder / _MOVING
    with ranks.together(f"Could not complete the latest save in {folder}."):
        if ranks.is_first() and written.is_dir():
            replaced = [folder / new.name for new in written.iterdir()]
            for old in (*replaced, *(path for pattern in _OUTDATED for path in folder.glob(pattern))):
                shutil.rmtree(old) if old.is_dir() else old.unlink(missing_ok=True)
            written.rename(moving)
        if ranks.is_first() and moving.is_dir():
            for new in moving.iterdir():
                new.rename(folder / new.name)
            moving.rmdir()
