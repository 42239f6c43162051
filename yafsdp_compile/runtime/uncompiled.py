"""Tells the user, once, that most of a model runs outside graphs, and why."""

from __future__ import annotations

import logging
import os

import torch

from yafsdp_compile.parameters.records import Record

log = logging.getLogger("yafsdp_compile")
# The reason and the user's line of what Dynamo could not trace, for each frame that had any.
breaks: list[tuple[str, str]] = []
_MOST_BREAKS = 100
_LIBRARIES = tuple(folder + os.sep for folder in (torch.__path__[0], os.path.dirname(os.path.dirname(__file__))))


def note_break(message: str, lines: list[str]) -> None:
    own = [line for line in lines if not line.startswith(_LIBRARIES)]
    if own and len(breaks) < _MOST_BREAKS:
        breaks.append((message.strip().partition("\n")[0], own[-1]))


class EagerReads:
    """`latest` are the weights that the latest forward with gradients has read outside graphs."""

    def __init__(self, tells: bool) -> None:
        self.latest, self._current, self._tells = set[Record](), set[Record](), tells

    def note(self, records: tuple[Record, ...]) -> None:
        self._current.update(records)

    def end_forward(self) -> None:
        self.latest, self._current = self._current, set()
        if not self._tells or not breaks or not self.latest:
            return
        numel = sum(record.layout.numel * record.layout.expert_ranks for record in self.latest)
        # A head outside the graph is most of a shallow model, and costs nothing.
        inside = sum(record.block is not None for record in self.latest)
        if inside and (share := numel / max(record.model_numel for record in self.latest)) > 0.5:
            self._tells = False
            log.warning(
                "yafsdp: %.0f%% of the weights are read outside compiled graphs, because Dynamo stops at %s (%s). "
                "They are gathered by blocks, as under FSDP2. But their code is not fused, keeps any mask of tokens x "
                "tokens, and is left out of peak_memory's plan. torch.compile(..., fullgraph=True) tells more.",
                100 * min(share, 1),
                *breaks[0][::-1],
            )
