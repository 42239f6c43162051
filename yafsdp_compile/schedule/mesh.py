"""Which ranks shard, replicate, hold experts, split a sequence and share a host."""

from __future__ import annotations

from dataclasses import dataclass, replace

from yafsdp_compile.errors import SettingError


@dataclass(frozen=True)
class MeshPlan:
    """Weights are sharded over `shard_ranks` ranks, in `replicas` copies.

    With `secondary_ranks`, backward gathers within groups of that many ranks. `host_ranks` of a weight's ranks
    share each host, if it spans several evenly. Collectives within and between hosts may be `concurrent`.
    In the plan of experts, `expert_ranks` neighbours hold different ones, so a weight's ranks lie that far apart.
    Each `context_ranks` neighbours divide the tokens of one batch.
    """

    shard_ranks: int
    replicas: int = 1
    secondary_ranks: int | None = None
    host_ranks: int | None = None
    concurrent: bool = True
    expert_ranks: int = 1
    context_ranks: int = 1

    @classmethod
    def of(
        cls, world_size: int, replicas: int = 1, secondary_ranks: int | None = None, context_ranks: int | None = None
    ) -> MeshPlan:
        counts = {"world_size": world_size, "replicas": replicas, "secondary_ranks": secondary_ranks}
        for name, count in {**counts, "context_ranks": context_ranks}.items():
            if count is not None and (type(count) is not int or count < 1):
                raise SettingError(f"{name} must be a positive whole number, not {count!r}.")
        ranks, rest = divmod(world_size, replicas)
        if rest:
            raise SettingError(f"replicas={replicas} does not divide world_size={world_size}.")
        if secondary_ranks is not None and ranks % secondary_ranks:
            raise SettingError(
                f"secondary_ranks={secondary_ranks} does not divide the {ranks} ranks that a weight is sharded over. "
                f"Pass the number of ranks on one host."
            )
        if world_size % (context_ranks or 1):
            raise SettingError(f"context_ranks={context_ranks} does not divide the {world_size} ranks.")
        secondary_ranks = None if secondary_ranks == ranks else secondary_ranks
        return cls(ranks, replicas, secondary_ranks, context_ranks=context_ranks or 1)

    @property
    def world_size(self) -> int:
        return self.shard_ranks * self.replicas * self.expert_ranks

    def on_hosts(self, ranks: int | None, concurrent: bool = True) -> MeshPlan:
        """With so many of a weight's ranks on each host."""
        spans_hosts = ranks is not None and 1 < ranks < self.shard_ranks and not self.shard_ranks % ranks
        return replace(self, host_ranks=ranks if spans_hosts else None, concurrent=concurrent)

    def for_experts(self, ranks: int) -> MeshPlan:
        """That of a weight which holds one of so many shares of a layer's experts."""
        if ranks == 1:
            return self
        return MeshPlan(self.shard_ranks // ranks, self.replicas, concurrent=self.concurrent, expert_ranks=ranks)

    def neighbours(self, count: int) -> list[list[int]]:
        """The groups of so many neighbours, by their places in the mesh."""
        return [[*range(first, first + count)] for first in range(0, self.world_size, count)]

    def counterparts(self, count: int) -> list[list[int]]:
        """The groups of a weight's ranks that have the same place among so many neighbours."""
        rows = range(0, self.world_size, self.shard_ranks)
        return [[*range(row + place, row + self.shard_ranks, count)] for row in rows for place in range(count)]
