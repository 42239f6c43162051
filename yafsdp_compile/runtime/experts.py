"""The ranks among which a layer's experts are divided, and the kernels that send tokens between them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from yafsdp_compile import _torch
from yafsdp_compile.collectives.tokens import TokenExchange
from yafsdp_compile.distributed.process_groups import Groups
from yafsdp_compile.distributed.watchdog import labelled
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.kernels.rows import sum_rows
from yafsdp_compile.passes import ops
from yafsdp_compile.passes.expert_ops import ROOM_SHARE, SPARE_ROWS
from yafsdp_compile.passes.verify import ScheduleError
from yafsdp_compile.runtime.runtime import Runtime

expert_groups: list[ExpertGroup] = []
# For each call of a layer, they hear how many times its even share of the rows this rank has. That is on the device.
listeners: list[Callable[[Tensor], None]] = []


class ExpertGroup:
    """Each `ranks` neighbours hold all experts between them, and exchange tokens over `mesh`.

    The ranks that hold the same experts shard them, and are the `groups`.
    """

    def __init__(self, runtime: Runtime, ranks: int) -> None:
        self.runtime, self.ranks, self.number, whole = runtime, ranks, len(expert_groups), runtime.groups.mesh
        if whole.size() != dist.get_world_size():
            raise ShardingError("expert_ranks needs a mesh of all ranks, and so cannot join tensor parallelism.")
        groups, names = runtime.groups, (*("experts_replicate", "experts_shard")[-whole.ndim :], "experts")
        made = [*whole.get_all_groups()[:-1], groups.neighbours(ranks, counterparts=True), groups.token_group(ranks)]
        places = whole.mesh.view(*whole.shape[:-1], -1, ranks)
        root = DeviceMesh.from_group(made, whole.device_type, places, mesh_dim_names=names)
        self.mesh, self.groups = root[names[-1]], Groups(root[names[:-1]], None)
        # On one stream, the collectives of all communicators run in the order in which every rank starts them.
        self.groups.streams = groups.streams
        # The exchange that has started: the address of its rows, and what gives its result.
        self.pending: tuple[int, Callable[[], Tensor]] | None = None
        if groups.device.type != "cpu":
            groups.host_group(ranks)
        expert_groups.append(self)

    @classmethod
    def of(cls, runtime: Runtime, ranks: int) -> ExpertGroup:
        return next((one for one in expert_groups if (one.runtime, one.ranks) == (runtime, ranks)), None) or cls(
            runtime, ranks
        )


# After a graph break in a layer of experts, these are called where Dynamo would trace them.
@ops.kernel
@_torch.dynamo.never_traced
def route(chosen: Tensor, own: int, row_bytes: int, ranks: int, group: int) -> tuple[Tensor, ...]:
    """The sizes are the tokens that go to each rank, those that come from each, and each one's number of choices.

    If every token goes to every rank, each is padded to the most that any has, and the first sizes are negative.
    """
    runtime, (tokens, each) = expert_groups[group].runtime, chosen.shape

    def lengths(*counts: int) -> list[Tensor]:
        return [chosen.new_empty(count + SPARE_ROWS, dtype=torch.uint8) for count in counts]

    if row_bytes:
        counts = torch.zeros(ranks, dtype=torch.int64, device="cpu")
        counts[expert_groups[group].mesh.get_local_rank()] = tokens
        most = int(runtime.exchange(TokenExchange("among_hosts", ranks, counts, counts)).max())
        if 0 < (room := int(counts.sum()) * min(each, own)) * row_bytes <= ROOM_SHARE * runtime.groups.capacity:
            sizes = torch.stack([torch.full_like(counts, -1), torch.full_like(counts, most), counts * each])
            return sizes, chosen.new_empty(tokens, ranks, dtype=torch.int32), *lengths(ranks * most, room)
    choices = chosen.new_zeros(tokens, ranks).scatter_add_(1, chosen // own, torch.ones_like(chosen))
    goes = (choices > 0).T.contiguous()
    places = torch.where(goes, goes.view(-1).cumsum(0).view(ranks, tokens) - 1, -1).T.contiguous().int()
    sent = torch.stack([goes.sum(1), choices.sum(0), chosen.new_full((ranks,), tokens * each)], 1)
    received = runtime.exchange(TokenExchange("all_to_all", ranks, torch.empty_like(sent), sent))
    # The host waits here for the device.
    going, _, _, coming, rows, totals = torch.cat([sent, received], 1).T.cpu()
    return torch.stack([going, coming, totals]), places, *lengths(int(coming.sum()), int(rows.sum()))


@ops.kernel
@_torch.dynamo.never_traced
def sort_choices(chosen: Tensor, sizes: Tensor, rows: int, own: int, group: int) -> tuple[Tensor, ...]:
    experts = expert_groups[group]
    keys = chosen.flatten() - (1 + own * experts.mesh.get_local_rank())
    # Narrow keys take fewer passes to sort.
    keys, order = keys.masked_fill_(keys < 0, own).clamp_(max=own).to(torch.int16).sort(stable=True)
    ends = torch.searchsorted(keys, torch.arange(own, dtype=keys.dtype, device=keys.device), right=True, out_int32=True)
    numbers = torch.arange(len(keys), dtype=torch.int32, device=keys.device).masked_fill_(keys == own, -1)
    for listener in listeners:
        listener(ends[-1] * (experts.ranks / max(int(sizes[2].sum()), 1)))
    return order[:rows].int(), torch.empty_like(numbers).scatter_(0, order, numbers).view(chosen.shape), ends


def _start(
    rows: Tensor, sizes: Tensor | None, places: Tensor | None, count: int, ranks: int, group: int, back: bool
) -> Callable[[], Tensor]:
    """Gives a function that waits for the result."""
    going, coming = [[count // ranks] * ranks] * 2 if sizes is None else sizes[:2].tolist()
    is_to_all, shape = going[0] < 0, rows.shape[1:]
    going = coming[:1] if is_to_all else going
    if back:
        source, result = rows[: sum(coming)], rows.new_empty(sum(going), *shape)
    else:
        source, result = _outgoing(rows, None if is_to_all else places, sum(going)), rows.new_empty(count, *shape)
        result[sum(coming) :].zero_()
    tokens = TokenExchange(
        "all_to_all", ranks, result if back else result[: sum(coming)], source.contiguous(), tasks=[]
    )
    if is_to_all:
        tokens = tokens._replace(collective="reduce_scatter" if back else "all_gather")
    else:
        received, sent = ([shape.numel() * one for one in each] for each in (coming, going)[:: -1 if back else 1])
        tokens = tokens._replace(splits=(received, sent))
    expert_groups[group].runtime.exchange(tokens)

    def finish() -> Tensor:
        # This function holds what is sent until then, so that the compute cannot reuse its memory.
        labelled("token_exchange", (), (tokens.tasks or [])[0].wait)
        if is_to_all or places is None or not back:
            return result[:count]
        return sum_rows(result, None, places, None, False)

    return finish


def _outgoing(rows: Tensor, places: Tensor | None, count: int) -> Tensor:
    """So many rows: each at its `places`, or else in their order, and then zeros."""
    if places is None:
        return rows if len(rows) == count else torch.cat([rows, rows.new_zeros(count - len(rows), *rows.shape[1:])])
    tokens = torch.arange(len(rows), device=rows.device)[:, None].expand_as(places)
    # Those that go nowhere land in a last place, which is dropped.
    sources = tokens.new_empty(count + 1).index_put_((places,), tokens)
    return rows.index_select(0, sources[:count])


@ops.kernel
@_torch.dynamo.never_traced
def exchange(*args: Any) -> Tensor:
    return _start(*args)()


@ops.kernel
def exchange_start(rows: Tensor, *rest: Any) -> Tensor:
    if (experts := expert_groups[rest[-2]]).pending is not None:
        # A step that raised has left it.
        experts.pending[1]()
    experts.pending = rows.data_ptr(), _start(rows, *rest)
    return torch.tensor([float(experts.number)], device="cpu")


@ops.kernel
def exchange_wait(handle: Tensor, rows: Tensor, count: int) -> Tensor:
    experts = expert_groups[int(handle)]
    pending, experts.pending = experts.pending, None
    if pending is None or pending[0] != rows.data_ptr():
        raise ScheduleError("The rows of an exchange have moved since it started. Leave out `overlap_exchanges`.")
    return pending[1]()
