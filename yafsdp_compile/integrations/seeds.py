"""A context group is one device, so it has one random state."""

from __future__ import annotations

import torch

from yafsdp_compile.weights import random_states, ranks


def share_random_state(context_ranks: int, device: torch.device) -> None:
    """Gives each rank the generators of its group's first, so that they shuffle, mask and sample alike.

    Call it on all ranks.
    """
    if context_ranks > 1:
        first = ranks.rank() - ranks.rank() % context_ranks
        random_states.put(device, ranks.from_each(random_states.get(device) if ranks.rank() == first else {})[first])
