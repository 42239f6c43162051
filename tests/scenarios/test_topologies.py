"""Hybrid sharding, secondary sharding and tensor parallelism on 4 ranks, against one unsharded process."""

import contextlib
import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from tests.harness import (
    WIDTH,
    Stack,
    Traffic,
    assert_same_gradients,
    assert_same_weights,
    batch,
    compile_blocks,
    compiled,
    make_hostile,
    plain_step,
    reference_step,
    run_cases,
    sgd,
    whole,
)
from yafsdp_compile import RankMismatchError, ShardingError, no_sync, shard, unsharded
from yafsdp_compile.passes import default_passes
from yafsdp_compile.testing import run_ranks

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


@functools.cache
def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def hybrid(model, **settings):
    return shard(model, mesh=mesh_of(replicate=2, shard=2), **settings)


def secondary(model):
    return shard(model, secondary_ranks=2)


class EvenBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


def even_stack():
    return Stack(depth=1, block=EvenBlock)


def split_blocks(model, mesh):
    """Norms, the first layer and the head stay plain parameters."""
    return parallelize_module(model, mesh, {"layers.*.up": ColwiseParallel(), "layers.*.down": RowwiseParallel()})


def tensor_parallel(model, **sizes):
    """The last dimension is the tensor-parallel one. DTensor's caches mix up equal meshes of one name."""
    mesh = mesh_of(**sizes or {"dp": 2, "tp": 2})
    *outer, inner = mesh.mesh_dim_names
    return shard(split_blocks(model, mesh[inner]), mesh=mesh[tuple(outer)])


def sequence_parallel(model):
    """Each rank's norm sees half of the tokens, so its gradient is a sum over both mesh dimensions."""
    mesh = mesh_of(dp=2, tp=2)
    plan = {
        "first": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(0)),
        "layers.*.norm": SequenceParallel(sequence_dim=0),
        "layers.*.up": ColwiseParallel(input_layouts=Shard(0)),
        "layers.*.down": RowwiseParallel(output_layouts=Shard(0)),
        "head": ColwiseParallel(input_layouts=Shard(0), output_layouts=Replicate()),
    }
    return shard(parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"])


def wide_head():
    model = even_stack()
    model.head = nn.Linear(WIDTH, 4)
    return model


def paired_step(model, rank, step):
    """The ranks of a tensor-parallel pair see the same data."""
    return plain_step(model, rank // 2, step)


def accumulating_step(model, rank, step, pairs=False):
    """A reduced microbatch, two deferred ones, and the one that reduces them."""
    for micro in range(4):
        defers = micro in (1, 2) and not getattr(model, "is_reference", False)
        with no_sync(model) if defers else contextlib.nullcontext():
            loss = model(batch(rank // 2 if pairs else rank, step, micro=micro)).square().mean()
            loss.backward()
    return loss


def blockwise(model, **options):
    compile_blocks(model.layers, **options)
    return model


def eager(model):
    return model


def train(model, optimizer, reference, reference_optimizer, step, numbers):
    for number in numbers:
        expected = reference_step(reference, step, number)
        torch.testing.assert_close(step(model, dist.get_rank(), number), expected, **CLOSE)
        assert_same_gradients(model, reference, **CLOSE)
        norms = [nn.utils.clip_grad_norm_(one.parameters(), 0.1) for one in (model, reference)]
        assert norms[1] > 0.1
        torch.testing.assert_close(whole(norms[0]), norms[1], **CLOSE)
        for one in (optimizer, reference_optimizer):
            one.step()
            one.zero_grad()
    assert_same_weights(model, reference, **CLOSE)


def odd_stack():
    return Stack(depth=1)


def check(split, build=odd_stack, step=plain_step, prepare=compiled, folder=None):
    """Ranks start from different seeds. With `folder`, it saves, and resumes both alike and fully sharded."""
    make_hostile()
    torch.compiler.reset()
    torch.manual_seed(0)
    reference = build()
    reference.is_reference = True
    reference_optimizer = sgd(reference.parameters())
    torch.manual_seed(dist.get_rank())
    model = prepare(split(build()))
    optimizer = sgd(model.parameters())
    train(model, optimizer, reference, reference_optimizer, step, range(3))
    if folder is None:
        return model
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer))), checkpoint_id=folder)
    for resplit in (split, shard):
        resumed = resplit(build())
        optimizer = sgd(resumed.parameters())
        state = dict(zip(("model", "optimizer"), get_state_dict(resumed, optimizer)))
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(resumed, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        train(resumed, optimizer, *copy.deepcopy((reference, reference_optimizer)), step, [3])
    return model


def hybrid_matches(folder):
    model = check(hybrid, folder=folder)
    assert model.first.weight.placements == (Replicate(), Shard(0))


def secondary_matches(folder):
    check(secondary, folder=folder)


def tensor_parallel_matches(folder):
    model = check(tensor_parallel, even_stack, paired_step, folder=folder)
    assert model.layers[0].up.weight.to_local().shape == (2 * WIDTH // 4, WIDTH)


def sequence_parallel_matches(folder):
    check(sequence_parallel, wide_head, paired_step, folder=folder)


@pytest.mark.long
def test_matches_clips_saves_and_resumes(tmp_path):
    cases = hybrid_matches, secondary_matches, sequence_parallel_matches, tensor_parallel_matches
    run_cases(4, *(functools.partial(case, tmp_path / case.__name__) for case in cases), timeout=400)


def on_other_ranks(model):
    return shard(model, mesh=DeviceMesh("cpu", [[0, 2], [1, 3]]))


def only_replicas(model):
    return shard(model, mesh=mesh_of(replicate=4, shard=1))


def only_split(model):
    """The one-liner finds the mesh by itself."""
    return split_blocks(model, mesh_of(dp=2, tp=2)["tp"])


def split_with_whole_secondary_shards(model):
    return shard(only_split(model), secondary_ranks=1)


by_collectives = functools.partial(compiled, options={"transport": "collective"})
accumulating_in_pairs = functools.partial(accumulating_step, pairs=True)
# The arguments of `check`.
VARIANTS = {
    "hybrid": [
        (hybrid, odd_stack, accumulating_step),
        (hybrid, odd_stack, accumulating_step, blockwise),
        (hybrid, odd_stack, plain_step, by_collectives),
        (only_replicas,),
        (on_other_ranks, odd_stack, plain_step, eager),
    ],
    "secondary": [
        (secondary, odd_stack, accumulating_step),
        (secondary, Stack, accumulating_step, blockwise),
        (secondary, odd_stack, plain_step, by_collectives),
        (functools.partial(shard, secondary_ranks=1),),
        (functools.partial(hybrid, secondary_ranks=1), odd_stack, plain_step, blockwise),
    ],
    "tensor parallel": [
        (sequence_parallel, wide_head, accumulating_in_pairs),
        (tensor_parallel, functools.partial(Stack, block=EvenBlock), accumulating_in_pairs, blockwise),
        (functools.partial(tensor_parallel, replicate=2, dp=1, pair=2), even_stack, paired_step, eager),
        (functools.partial(tensor_parallel, replicate=1, dp=2, couple=2), even_stack, paired_step, eager),
        (split_with_whole_secondary_shards, even_stack, paired_step),
        (only_split, even_stack, paired_step),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_variants_match(name):
    run_cases(4, *(functools.partial(check, *arguments) for arguments in VARIANTS[name]), timeout=300)


def another_forward_in_between():
    """The secondary parts are then those of an earlier call, and the gradients must be right all the same."""
    other = secondary(odd_stack())

    def step(model, rank, number):
        loss = model(batch(rank, number)).square().mean()
        if not getattr(model, "is_reference", False):
            other(batch(rank, number))
        loss.backward()
        return loss

    check(secondary, step=step)


def evaluates_unsharded():
    for split in (hybrid, secondary, tensor_parallel):
        torch.manual_seed(0)
        reference = even_stack()
        model = split(copy.deepcopy(reference))
        with unsharded(model), torch.no_grad():
            x = batch(dist.get_rank() // 2, 0)
            for one in (model, reference):
                one.layers[0].up.weight.mul_(2)
            assert_same_weights(model, reference)
            torch.testing.assert_close(model(x), reference(x))
            torch.testing.assert_close(compiled(model)(x), reference(x))
        assert_same_weights(model, reference)


@pytest.mark.slow
def test_other_calls_between_steps():
    run_cases(4, another_forward_in_between, evaluates_unsharded, timeout=300)


def all_reduce_overlaps(prepare, depth):
    model = prepare(hybrid(Stack(depth)))
    group, traffic = mesh_of(replicate=2, shard=2).get_group("replicate"), Traffic()
    started = []

    def all_reduce(tensor, **kwargs):
        assert kwargs["group"] is group
        started.append((len(traffic.reduces), tensor.numel()))
        return real(tensor, **kwargs)

    real = dist.all_reduce
    with mock.patch.object(dist, "all_reduce", all_reduce):
        for number in range(2):
            started.clear()
            traffic.clear()
            for micro in range(2):
                with no_sync(model):
                    plain_step(model, dist.get_rank(), micro)
            assert not started and not traffic.reduces
            plain_step(model, dist.get_rank(), number)
            model.zero_grad()
    # Every shard travels once, padded to the size of rank 0's.
    assert sum(numel for _, numel in started) == sum(-(-len(p) // 2) * p.shape[1:].numel() for p in model.parameters())
    # The nth all-reduce starts before many more than n reduces have, so nearly all start within backward.
    assert len(started) > 6
    assert max(reduces - position for position, (reduces, _) in enumerate(started)) <= 4, started


def all_reduces_overlap():
    all_reduce_overlaps(compiled, 2)
    # With memory to spare, no reuse of a buffer forces a reduce to finish.
    all_reduce_overlaps(functools.partial(blockwise, passes=default_passes(), memory_budget="1GiB"), 8)


def backward_stays_in_the_secondary_group():
    traffic = Traffic()
    for prepare in (compiled, blockwise):
        model = prepare(secondary(Stack(depth=2)))
        optimizer = sgd(model.parameters())
        for number in range(4):
            traffic.clear()
            loss = model(batch(dist.get_rank(), number)).sum()
            assert set(traffic.groups) == {4}
            traffic.clear()
            loss.backward()
            assert traffic.gathers
            assert sorted(traffic.groups) == [2] * len(traffic.gathers) + [4] * len(traffic.reduces)
            if number % 2:
                optimizer.step()


@pytest.mark.long
def test_traffic():
    run_cases(4, all_reduces_overlap, backward_stays_in_the_secondary_group)


def bad_meshes():
    rank, model = dist.get_rank(), even_stack()

    def refused(message, model=model, error=ShardingError, **settings):
        before = list(model.parameters())
        with pytest.raises(error, match=message):
            shard(model, **settings)
        assert all(new is old and old.numel() for new, old in zip(model.parameters(), before))

    refused("must be a DeviceMesh", error=TypeError, mesh=(2, 2))
    refused("3 data-parallel dimensions", mesh=mesh_of(a=1, b=2, c=2))
    refused("increasing order", mesh=DeviceMesh("cpu", [[1, 0], [2, 3]]))
    for wrong in (3, 8, 0, -2, 2.0, True, "2"):
        refused("secondary_ranks", error=(ShardingError, TypeError), secondary_ranks=wrong)
    refused("does not divide the 2 ranks", mesh=mesh_of(replicate=2, shard=2), secondary_ranks=4)
    refused("secondary_ranks=2", error=RankMismatchError, secondary_ranks=2 if rank else None)
    refused("replicas=2", error=RankMismatchError, mesh=mesh_of(replicate=2, shard=2) if rank else None)

    mesh = mesh_of(dp=2, tp=2)
    split = split_blocks(even_stack(), mesh["tp"])
    refused("named dimensions of one mesh", split, mesh=mesh["tp"])
    refused("named dimensions of one mesh", split, mesh=mesh_of(world=4))
    refused("named dimensions of one mesh", split_blocks(even_stack(), mesh_of(tp=4)))
    refused("13 rows of layers.0.up.bias", split_blocks(Stack(), mesh["tp"]), mesh=mesh["dp"])
    parallelize_module(split, mesh["dp"], {"head": RowwiseParallel()})
    refused("several meshes", split)

    # From here on, ranks 0 and 1 belong to more groups than the others.
    pair = DeviceMesh("cpu", [0, 1])
    if rank < 2:
        shard(even_stack(), mesh=pair)
    else:
        refused(f"Rank {rank} is not in the mesh", mesh=pair)
    check(secondary, prepare=eager)
    check(functools.partial(tensor_parallel, data=2, duo=2), even_stack, paired_step, eager)


def test_meshes_that_do_not_fit_are_refused_and_lose_nothing():
    run_ranks(bad_meshes, 4, timeout=60)


def buffers_under_tensor_parallelism():
    model = even_stack()
    model.register_buffer("slopes", torch.tensor([dist.get_rank()]))
    return tensor_parallel(model).slopes.item()


def test_tensor_parallel_ranks_keep_their_own_buffers():
    assert run_ranks(buffers_under_tensor_parallelism, 4) == [0, 1, 0, 1]


class Forked(nn.Module):
    """After the break, `side` is behind a graph that takes and returns `DTensor`s."""

    def __init__(self):
        super().__init__()
        self.main, self.side, self.head = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        main, side = self.main(x), self.side(x)
        torch._dynamo.graph_break()
        return self.head(main.tanh()) * (1.0 if self.head.weight.grad is None else 0.5), side.tanh()


def an_unused_dtensor_output():
    mesh, split = mesh_of(dp=1, tp=2), ColwiseParallel(use_local_output=False)
    plain = (torch.manual_seed(0), Forked())[1]
    model = parallelize_module(
        copy.deepcopy(plain), mesh["tp"], {"main": split, "side": split, "head": RowwiseParallel()}
    )
    model = compiled(shard(model, mesh=mesh["dp"]))
    for one in (model, plain) * 2:
        one(batch(0, 0))[0].sum().backward()
    assert model.side.weight.grad is None
    assert_same_gradients(model, plain)


def a_norm_that_sees_a_part_of_the_tokens():
    mesh, plan = mesh_of(dp=1, tp=2), {"0": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(0))}
    plan["2"] = ColwiseParallel(input_layouts=Shard(0), output_layouts=Replicate())
    plain = (torch.manual_seed(0), nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4)))[1]

    def trained(plan):
        model = shard(parallelize_module(copy.deepcopy(plain), mesh["tp"], plan), mesh=mesh["dp"])
        plain_step(model, 0, 0)
        sgd(model.parameters()).step()
        return model

    with pytest.raises(ShardingError, match=r"different gradients for 1\.weight.*SequenceParallel"):
        trained(plan)
    model = trained({**plan, "1": SequenceParallel(sequence_dim=0, use_local_output=True)})
    plain_step(plain, 0, 0)
    assert_same_gradients(model, plain, **CLOSE)


def test_tensor_parallelism_leaves_nothing_silently_different():
    run_cases(2, an_unused_dtensor_output, a_norm_that_sees_a_part_of_the_tokens, timeout=100)
