"""Says of each kernel in a log of `observing` how many FLOPs and bytes it has."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks.hollow.log import Call, Log

# Fused attention computes whole blocks of so many queries by so many keys.
_BLOCK = 128
# These touch only as much of their largest tensor as the others hold.
_INDEXED = re.compile(r"aten::_?(embedding|index|gather|scatter|masked_scatter|nll_loss_forward)")
_OVERWRITES = re.compile(r"aten::_?(foreach_)?(copy_|fill_|zero_|.*[^_])$")


class Kernel(NamedTuple):
    stream: int
    flops: float
    moved: float
    half: bool = True
    attention: bool = False
    casts: bool = False


@dataclass
class _Operator:
    name: str
    extents: dict[str, list[int]] = field(default_factory=lambda: {"reads": [], "writes": [], "allocates": []})
    given: dict[str, list[int]] = field(default_factory=dict)
    moves: int | None = None
    # The places of its own kernels among all work, and their calls.
    kernels: dict[int, Call] = field(default_factory=dict)

    @property
    def moved(self) -> int:
        if self.moves is not None:
            return self.moves
        reads, writes, allocates = map(sum, self.extents.values())
        total = reads + allocates + writes * (1 if _OVERWRITES.match(self.name) else 2)
        largest = max(self.extents["reads"] + [2 * one for one in self.extents["writes"]], default=0)
        return min(total, 2 * max(total - largest, 0)) if _INDEXED.match(self.name) else total

    def priced(self) -> Iterator[tuple[int, Kernel]]:
        """Its kernels share its work."""
        reads, writes, _ = map(sum, self.extents.values())
        casts = self.name.endswith(("chunk_cat", "copy_")) and max(reads, writes) > 1.5 * min(reads, writes)
        products = [call for call in self.kernels.values() if call.kind == "gemm"]
        flops = _attention_flops(self.given) if "query" in self.given else sum(map(self._product_flops, products))
        half = all(self._is_half(call) for call in products)
        for place, call in self.kernels.items():
            shares = flops / len(self.kernels), self.moved / len(self.kernels)
            yield place, Kernel(call.stream, *shares, half, "query" in self.given, casts)

    def _product_flops(self, call: Call) -> int:
        if call.details[0].isdigit():
            return 2 * math.prod(map(int, call.details[:3]))
        left, right = (self.given.get(a) or self.given[b] for a, b in (("mat1", "self"), ("mat2", "batch2")))
        return 2 * math.prod(self.given.get("batch1", left)[1:]) * right[-1]

    def _is_half(self, call: Call) -> bool:
        return "float32" not in call.details and (self.given.get("mat2") or [2])[0] <= 2


def work_of(log: Log) -> list[Kernel | Call]:
    """Kernels take the places of their calls, and the observer's lines go."""
    work, operators = [], [_Operator("")]
    for call in log.calls:
        kind, _, details = call
        last = operators[-1]
        if kind == "enter":
            operators.append(_Operator(details[1]))
        elif kind in ("holds", "allocates"):
            last.extents[details[0] if kind == "holds" else kind].append(int(details[1]))
        elif kind == "given":
            last.given[details[0]] = [*map(int, details[1:])]
        elif kind == "moves":
            last.moves = int(details[0])
        elif kind == "leave" and len(operators) > 1:
            for place, kernel in operators.pop().priced():
                work[place] = kernel
            # An operator that launches nothing has allocated for its caller.
            operators[-1].extents["allocates"] += [] if last.kernels else last.extents["allocates"]
        elif kind not in ("reads", "writes"):
            last.kernels.update({len(work): call} if kind in ("kernel", "gemm") else {})
            work.append(call)
    return work


def _attention_flops(given: dict[str, list[int]]) -> float:
    """Its tensors have heads after tokens."""
    query, key, value = (given[name][1:] for name in ("query", "key", "value"))
    edges = [next(filter(None, map(given.get, (f"cum_seq_{side}", f"cu_seqlens_{side}"))), None) for side in "qk"]
    if len(query) == 4:
        lengths = [(query[1], key[1])] * query[0]
    else:
        lengths = [*zip(*([b - a for a, b in itertools.pairwise(one)] for one in edges))]
        # Edges that a kernel should have computed are not there.
        if any(min(pair) < 0 for pair in lengths) or sum(pair[0] for pair in lengths) != query[0]:
            lengths = [(query[0], key[0])]
    is_causal = any(given.get("is_causal", []) + given.get("custom_mask_type", []))
    before, after = (next(iter(given.get(f"window_size_{side}", [])), -1) for side in ("left", "right"))
    blocks = sum(count_blocks(*pair, before, 0 if is_causal else after) for pair in lengths)
    # Backward computes the scores again, and then two products for each one in forward.
    with_keys, with_values = (3, 2) if any(name.startswith("grad_out") for name in given) else (1, 1)
    return 2 * blocks * _BLOCK**2 * query[-2] * (with_keys * query[-1] + with_values * value[-1])


def count_blocks(queries: int, keys: int, before: int, after: int) -> int:
    """Those in which a query sees a key. It sees so many `before` and `after` its own, or all for a negative number."""
    count = 0
    for first in range(keys - queries, keys, _BLOCK):
        low = 0 if before < 0 else max(first - before, 0)
        high = keys - 1 if after < 0 else min(min(first + _BLOCK, keys) - 1 + after, keys - 1)
        count += max(high // _BLOCK - low // _BLOCK + 1, 0)
    return count
