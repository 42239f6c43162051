"""Names, sizes and times as users write and read them."""

from __future__ import annotations

import difflib
import re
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


_LONGEST_SIZE = 64


_UNITS = {
    "b": 1,
    **{f"{p}b": 1000**n for n, p in enumerate("kmgt", 1)},
    **{f"{p}ib": 1024**n for n, p in enumerate("kmgt", 1)},
}


def parse_bytes(value: object, name: str = "memory_budget") -> int:
    """Reads a positive size such as 1048576, "512MiB" or "1.5 GB"."""
    if len(text := str(value)) > _LONGEST_SIZE:
        raise ValueError(f"{name} has {len(text)} characters, and the limit is {_LONGEST_SIZE}. Write such as '2GiB'.")
    match = re.fullmatch(r"\s*(\d+\.?\d*(?:e\+?\d{1,2})?)\s*([a-z]*)\s*", text.lower())
    if match and match[2] and match[2] not in _UNITS:
        unit = nearest(match[2], _UNITS).upper().replace("I", "i")
        raise ValueError(f"{name} {value!r} has an unknown unit. Did you mean '{match[1]}{unit}'?")
    if match is None or (size := int(float(match[1]) * _UNITS[match[2] or "b"])) <= 0:
        other = "'auto', 'spare', " if name == "peak_memory" else ""
        raise ValueError(f"{name} must be {other}a positive number of bytes or a size such as '2GiB', not {value!r}.")
    if size > 2**60:
        raise ValueError(f"{name} is {text}, and the limit is 2**60 bytes. Write such as '2GiB'.")
    return size


def seconds(value: float) -> str:
    return f"{value:.2f} s" if value >= 1 else f"{value * 1e3:.{1 if value >= 0.01 else 2}f} ms"
