"""The least time that a layout can take, found by arithmetic, so that few layouts have to be simulated.

A step takes no less than its busiest link, and no less than its compute with what traffic takes from that. Memory ties
the two together: what activations do not take can keep weights gathered.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from yafsdp_compile.cli.jobs import MOST_TOKENS, Job, explain_job
from yafsdp_compile.cli.models import Model
from yafsdp_compile.passes import expert_ops
from yafsdp_compile.passes.programs import INSTRUCTIONS, instruction_of
from yafsdp_compile.report import Report
from yafsdp_compile.report.explaining import find_setup
from yafsdp_compile.report.tracing import Setup
from yafsdp_compile.schedule.costs import Costs
from yafsdp_compile.schedule.hardware import Hardware
from yafsdp_compile.schedule.memory import MemoryPlan
from yafsdp_compile.schedule.planning.types import Price
from yafsdp_compile.simulation import sizes
from yafsdp_compile.simulation.network import Network

# The bytes of activations and the seconds of compute, for each choice of what to save.
Front = Sequence[tuple[float, float]]

# So many that what a kernel costs whatever the batch does not count.
_PROBE_TOKENS = 2**18
_PLENTY = 2**56


class _Transfer(NamedTuple):
    """It is made once in a step, `each` time in each microbatch, and `again` for each weight that was not kept."""

    price: Price
    nbytes: float
    once: int = 0
    each: int = 0
    again: int = 0
    all_reduce: bool = False


class Bounds:
    """They start from a very large batch with memory to spare, and tighten with each layout that is simulated."""

    def __init__(self, model: Model, job: Job, hardware: Hardware, most_tokens: float) -> None:
        self.module, self.hardware, self.optimizer_bytes = model.build().model, hardware, model.optimizer_bytes
        self.precision = job.dtypes
        self.fronts: dict[object, Front] = {}
        # The bytes for each token, by the kind of exchange and its ranks.
        self.exchanged: dict[tuple[str, int], float] = {}
        self.setup = functools.cache(self._setup)
        batch = max(1, int(min(max(most_tokens, _PROBE_TOKENS), MOST_TOKENS) // job.seq_len))
        probe = Job(job.ranks, job.seq_len, batch, job.checkpoint_layers, job.precision, peak_memory=_PLENTY)
        plans = explain_job(model, probe, replace(hardware, memory_bytes=_PLENTY)).plans
        self.token_front = [(peak / probe.rank_tokens, time / probe.rank_tokens) for peak, time in _front(plans)]

    def learn(self, job: Job, report: Report) -> None:
        self.fronts[_shape(job)] = _front(report.plans)
        if len(kinds := _exchanges(job)) == 1:
            modules = (module for region in report.regions for module in region.graphs.modules.values())
            nodes = (node for module in modules for node in module.graph.nodes if node.target in INSTRUCTIONS)
            exposed = (node for node in nodes if node.target is not expert_ops.exchange_start)
            nbytes = sum(sizes.exchanged_bytes(node) for node in exposed if instruction_of(node).kind == "exchange")
            (kind,) = kinds.items()
            self.exchanged[kind] = min(nbytes / job.rank_tokens, self.exchanged.get(kind, math.inf))

    def seconds(self, job: Job) -> float:
        """Of a step. Infinite if it cannot fit."""
        setup = self.setup(job.ranks, job.replicas, job.expert_ranks, job.offload)
        costs = Costs(self.hardware, replace(setup.target.topology, secondary_ranks=job.secondary_ranks))
        weights = [layout.nbytes for layout in setup.holdings.layouts]
        whole, transfers, network = sum(weights), [*self._transfers(setup, costs)], Network(costs)

        def least(room: float, compute: float) -> float:
            # Each weight that is not kept leaves a copy among the secondary ranks.
            copies = 1 / job.secondary_ranks if job.secondary_ranks else 0
            if (room := (room - whole * copies) / (1 - copies)) < min(max(weights), whole):
                return math.inf
            lost = max(0.0, 1 - min(room, job.memory_budget or room) / whole)
            busy, shares = defaultdict[bool, float](float), defaultdict[bool, float](float)
            taken = 0.0
            for one in transfers:
                count = one.once + job.microbatches * (one.each + one.again * lost) - one.once * one.again * lost
                link, time = network.link_of(one.price, one.all_reduce), count * one.price.per_byte * one.nbytes
                busy[link], shares[link] = busy[link] + time, max(shares[link], one.price.core_share)
                taken += time * one.price.core_share
            return max(job.microbatches * compute + taken / max(1.0, sum(shares.values())), *busy.values(), 0.0)

        room = (job.peak_memory or 0) - setup.holdings.resident
        return min(least(room - peak, time) for peak, time in self.fronts.get(_shape(job)) or self._scaled(job, costs))

    def _scaled(self, job: Job, costs: Costs) -> Front:
        exchanges = _exchanges(job).items()
        waits = sum(self._least_bytes(kind, ranks) * costs.exchange(ranks).per_byte for kind, ranks in exchanges)
        return [(peak * job.rank_tokens, (time + waits) * job.rank_tokens) for peak, time in self.token_front]

    def _least_bytes(self, kind: str, ranks: int) -> float:
        """A token reaches fewer ranks of its experts if there are fewer, but a larger share of them."""
        known = ((count, nbytes) for (other, count), nbytes in self.exchanged.items() if other == kind)
        return max(
            (nbytes * (min(ranks / count, 1) if kind == "expert_ranks" else 1) for count, nbytes in known), default=0
        )

    def _setup(self, ranks: int, replicas: int, expert_ranks: int | None, offload: bool) -> Setup:
        settings: Any = {"replicas": replicas, "expert_ranks": expert_ranks, "offload": offload}
        settings["optimizer_bytes"] = self.optimizer_bytes
        return find_setup(self.module, ranks, {"hardware": self.hardware}, self.precision, **settings)

    def _transfers(self, setup: Setup, costs: Costs) -> Iterator[_Transfer]:
        found = []
        for layout, count in Counter(setup.holdings.layouts).items():
            own = costs.for_experts(layout.expert_ranks)
            layout = costs.cheapest(layout) if layout.may_narrow else layout
            reduce, nbytes, gradients = own.reduce(layout), count * layout.nbytes, count * layout.gradient_nbytes
            found += [
                _Transfer(own.gather(), nbytes, once=1, again=1),
                _Transfer(own.gather(secondary=True), nbytes, again=1),
                *(_Transfer(price, gradients, each=1) for price in (reduce, reduce.then) if price),
                _Transfer(costs.all_reduce(), count * layout.piece_numel * 4, each=1, all_reduce=True),
            ]
        return (one for one in found if one.price.sent)


def _front(plans: Sequence[MemoryPlan]) -> Front:
    """Where graph breaks have cut the step, no one graph's front is the step's."""
    return plans[0].front if len(plans) == 1 else [(0, sum(plan.front[0][1] for plan in plans))]


def _shape(job: Job) -> object:
    """Layouts of one shape compute the same."""
    return job.batch_size, job.expert_ranks, job.context_ranks


def _exchanges(job: Job) -> dict[str, int]:
    return {kind: ranks for kind in ("expert_ranks", "context_ranks") if (ranks := getattr(job, kind) or 1) > 1}
