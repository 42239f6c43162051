"""Says in words what was planned for `peak_memory`."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import replace

from yafsdp_compile.names import size
from yafsdp_compile.schedule.memory_plan import MemoryPlan, Treatment

_HEADS = {
    "whole": "the loss takes all logits at once",
    "early": "the loss is chunked, with its gradients made in forward",
    "late": "the loss is chunked, and backward computes the logits again",
}


def planned(plan: MemoryPlan) -> list[str]:
    """The parts of the peak, then what happens to each run of equal pieces."""
    lines = [f"{size(nbytes)} for {name}" for name, nbytes in plan.parts.items() if nbytes]
    lines.append(f"Weights may stay gathered in {size(plan.room)}")
    if not plan.may_defer:
        lines.append("There is no room for full gradients, so no_sync reduces as usual")
    for treatment, run in itertools.groupby(plan.treatments, lambda one: replace(one, first_weight="")):
        first, *rest = run
        what = f"{1 + len(rest)} x {first.name}" if first.name else f"The part with {first.first_weight or 'no weight'}"
        if changes := _changes(treatment):
            lines.append(f"{what}: {changes}")
    return lines


def _changes(treatment: Treatment) -> str:
    counts = Counter(treatment.recomputed)
    again = [name if count == 1 else f"{count} {name}" for name, count in counts.items()]
    if treatment.saved < treatment.usual and treatment.head is None:
        again.append("elementwise results")
    facts = [f"{'offloads' if treatment.offloaded else 'saves'} {size(treatment.saved)}"] * bool(
        treatment.name or again
    )
    facts += [f"recomputes {', '.join(again)}"] * bool(again)
    return "; ".join(facts + ([_HEADS[treatment.head]] if treatment.head else []))
