"""Chooses for each piece of a step what it saves, so that the step is fastest within a limit on activations.

Every piece starts with its fastest variant. Then a ladder of moves frees memory, the cheapest for each byte first.
Within a kind of piece it takes the earliest first, because those hold their memory longest. So a kind has at most
two variants in use, and each variant in use is compiled once. A second ladder has the tiled variants.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Variant:
    """A piece keeps `held` bytes from its forward to its backward, and takes up to `top` while it runs.

    `moving` are the bytes that it sends to the host in place of holding them. One that is `tiled` lowers only its top.
    """

    seconds: float
    held: int
    top: int
    moving: int = 0
    tiled: bool = False


# The variants of each piece, in the order of forward. Pieces of one kind have equal lists.
Pieces = Sequence[Sequence[Variant]]


@dataclass(frozen=True)
class Choice:
    """`picks` index each piece's variants."""

    picks: tuple[int, ...]
    seconds: float
    peak: int


def choices(pieces: Pieces, repeats: float = 1, between: int = 0) -> list[Choice]:
    """From the fastest to the leanest, each with a lower peak than the one before.

    The pieces may be one part in `repeats` of the step, and the other parts are then taken to hold as much. Something
    else takes so many bytes `between` forward and backward.
    """
    found = []
    tilings = {False, any(variant.tiled for variants in pieces for variant in variants)}
    for picks in itertools.chain(*(_ladder(pieces[:-1], tiled) for tiled in sorted(tilings))):
        chosen = [variants[pick] for variants, pick in zip(pieces, picks)]
        *_, held = heights = [0, *itertools.accumulate(variant.held for variant in chosen)]
        peak = max((height + variant.top for height, variant in zip(heights, chosen)), default=0)
        # Two offloaded pieces are on the device at a time, and the output of the last may stay.
        moving, seconds = max((one.moving for one in chosen), default=0), sum(one.seconds for one in chosen)
        # The last piece holds nothing for long, so what counts is its top, and no ladder is needed.
        for pick, last in enumerate(pieces[-1]):
            others = round((repeats - 1) * (held + last.held))
            total = max(peak, held + last.top, held + last.held + between) + others + 2 * max(moving, last.moving)
            found.append(Choice((*picks, pick), seconds + last.seconds, total))
    front: list[Choice] = []
    for choice in sorted(found, key=lambda choice: (choice.seconds, choice.peak)):
        if not front or choice.peak < front[-1].peak:
            front.append(choice)
    return front


def _ladder(pieces: Pieces, tiled: bool) -> Iterator[list[int]]:
    # What is on its way to the host takes room for two pieces, however many there are.
    pieces = [
        [replace(one, held=one.held + math.ceil(2 * one.moving / len(pieces))) for one in each] for each in pieces
    ]
    hulls = {variants: _hull(variants, tiled) for variants in set(map(tuple, pieces))}
    picks, moves = [], []
    for position, variants in enumerate(pieces):
        hull = hulls[tuple(variants)]
        picks.append(hull[0])
        for step, (old, new) in enumerate(itertools.pairwise(hull)):
            moves.append((_price(variants[old], variants[new]), step, position, new))
    yield picks
    for *_, position, new in sorted(moves):
        picks[position] = new
        yield picks


def _hull(variants: Sequence[Variant], tiled: bool) -> list[int]:
    """The variants that are best at some price of memory, from the fastest on."""
    usable = [index for index, one in enumerate(variants) if one.tiled == tiled] or range(len(variants))
    hull = [min(usable, key=lambda index: (variants[index].seconds, variants[index].held))]
    while leaner := [index for index in usable if variants[index].held < variants[hull[-1]].held]:
        hull.append(min(leaner, key=lambda index: (_price(variants[hull[-1]], variants[index]), variants[index].held)))
    return hull


def _price(old: Variant, new: Variant) -> float:
    return (new.seconds - old.seconds) / (old.held - new.held)
