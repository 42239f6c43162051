"""Short ways to mention parameters in messages."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence


def listing(names: Iterable[str], limit: int = 6) -> str:
    names = list(names)
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest or "nothing"


def bucket_label(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} .. {names[-1]} ({len(names)})"


def nearest(word: object, choices: Iterable[str]) -> str:
    return difflib.get_close_matches(str(word), list(choices), n=1, cutoff=0)[0]


def size(nbytes: float) -> str:
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes:.0f} B"
