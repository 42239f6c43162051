"""What a collective costs. The planner, the simulator and the choice of a gradient's dtype all ask here."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from yafsdp_compile.schedule.hardware import Hardware
from yafsdp_compile.schedule.layout import Layout
from yafsdp_compile.schedule.mesh import MeshPlan
from yafsdp_compile.schedule.planning.search import natural_bucket_bytes
from yafsdp_compile.schedule.planning.types import Price, Prices

# What the host spends on a collective, in launches: Python, a cast, events and the wait. On a CPU a launch
# includes most of the Python.
_HOST_LAUNCHES, _HOST_LAUNCHES_ON_CPU = 8, 3
# Assumed by the planner, which may not look at the batch.
_EXPERTS_PER_TOKEN = 2


@dataclass(frozen=True)
class Costs:
    """Prices are for each byte of the full tensors."""

    hardware: Hardware
    topology: MeshPlan

    def for_experts(self, ranks: int) -> Costs:
        return Costs(self.hardware, self.topology.for_experts(ranks))

    def exchange(self, ranks: int) -> Price:
        """For each byte of the tokens that a rank has for so many neighbours."""
        return self.collective(ranks, direct=True)

    def gather(self, secondary: bool = False) -> Price:
        return self.collective((secondary and self.topology.secondary_ranks) or self.topology.shard_ranks)

    def reduce(self, layout: Layout) -> Price:
        """A reduce-scatter adds in the dtype that it sends. For a wider sum, ranks exchange their pieces."""
        ranks, local = self.topology.shard_ranks, self.topology.host_ranks if self.hardware.device != "cpu" else None
        if layout.wider_sum is None:
            return self.collective(ranks)
        exchange = self.collective(local or ranks, direct=True)
        if self.hardware.device != "cpu":
            # The link's stream also adds the pieces up.
            exchange = replace(exchange, per_byte=exchange.per_byte + 1 / self.hardware.memory_bandwidth)
        if local is None:
            return exchange
        hosts, share = ranks // local, layout.sum_dtype.itemsize / layout.gradient_dtype.itemsize / local
        between = self.collective(hosts, stride=local, share=share)
        exchange = replace(exchange, latency=exchange.latency * hosts, host=exchange.host * hosts)
        return replace(exchange, then=between, overlap=self.topology.concurrent)

    def all_reduce(self) -> Price:
        """For each byte of the shards."""
        return self.collective(self.topology.replicas, stride=self.topology.shard_ranks, rounds=2)

    def host_copy(self) -> Price:
        """For each byte that is copied, in either direction between the device and pinned host memory."""
        launch, on_cpu = self.hardware.launch_seconds, self.hardware.device == "cpu"
        return Price(launch, 1 / self.hardware.host_bandwidth, host=launch, core_share=float(on_cpu))

    def prices(self, layouts: Iterable[Layout] = ()) -> Prices:
        gather, layouts = self.gather(), list(layouts)
        largest = max(layouts, key=lambda layout: layout.numel, default=None)
        prices = Prices(gather, self.gather(secondary=True), self.reduce(largest) if largest else gather)
        experts = max((layout.expert_ranks for layout in layouts), default=1)
        if largest is None or (ranks := max(experts, self.topology.context_ranks)) == 1:
            return prices
        rate = self.hardware.half_flops if largest.dtype.itemsize <= 2 else self.hardware.float32_flops
        tokens = gather.per_byte * largest.dtype.itemsize * rate / 2
        return replace(prices, exchange=self.exchange(ranks), rows=tokens * (_EXPERTS_PER_TOKEN if experts > 1 else 1))

    def cheapest(self, layout: Layout) -> Layout:
        """The layout whose reduce is quickest in a bucket of the usual size, so alike for all weights of a dtype."""
        numel = natural_bucket_bytes(self.prices()) // layout.dtype.itemsize
        both = (layout, layout.narrowed())[layout.ranks == 1 :]
        return min(
            both,
            key=lambda one: self.for_experts(one.expert_ranks).reduce(one).seconds(numel * one.gradient_dtype.itemsize),
        )

    def collective(self, ranks: int, stride: int = 1, rounds: int = 1, direct: bool = False, share: float = 1) -> Price:
        """Among `ranks` ranks that lie `stride` apart, on a `share` of the bytes. An all-reduce is two rounds."""
        hardware, per_host, ranks = self.hardware, self.hardware.ranks_per_host, max(ranks, 1)
        stride *= self.topology.expert_ranks
        on_cpu, link = hardware.device == "cpu", hardware.within_host
        sent, crossing = share * rounds * (ranks - 1) / ranks, 0.0
        per_byte, latency = sent / link.bandwidth, (ranks - 1) * link.latency
        if ranks * stride > per_host:
            link, neighbours = hardware.between_hosts, max(1.0, per_host / stride)
            # On CPUs each rank sends to every other directly. A ring leaves each host once.
            direct |= on_cpu and rounds == 1
            crossing = sent * (ranks - neighbours) / (ranks - 1) if direct else sent / neighbours
            per_byte = max(per_byte * (neighbours > 1), crossing * per_host / link.bandwidth)
            # Only one step of the ring in `neighbours` passes from host to host.
            latency += (ranks / neighbours - 1) * (link.latency - hardware.within_host.latency)
        per_byte = per_byte or 1 / hardware.memory_bandwidth
        launch, latency = hardware.launch_seconds, rounds * latency
        ramp, launches = (0.0, _HOST_LAUNCHES_ON_CPU) if on_cpu else (latency, _HOST_LAUNCHES)
        return Price(launch + latency, per_byte, ramp, launches * launch, sent, crossing, link.core_share)
