"""Subclasses that say how they travel. The float8 ones are compared with FSDP2 under the same recipe."""

import copy
import dataclasses
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils._pytree import tree_map_only

import yafsdp_compile as yafsdp
from tests.harness import Stack, Traffic, compiled, new_mesh, run_cases, whole

float8 = pytest.importorskip("torchao.float8")
pytestmark = pytest.mark.extras


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        # gloo has no float8. Beside a bias, FSDP2 gathers bytes.
        self.up, self.down = nn.Linear(64, 128, bias=False), nn.Linear(128, 64)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Sequential):
    def forward(self, x):
        return super().forward(x)


def converted(recipe, gathers=False):
    torch.manual_seed(0)
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    config = dataclasses.replace(config, emulate=True, enable_fsdp_float8_all_gather=gathers)
    return float8.convert_to_float8_training(Net(*(Residual() for _ in range(3))), config=config)


def losses(model, steps=20, dtype=torch.float32):
    optimizer, found = None, []
    for step in range(steps):
        x = torch.randn(16, 64, generator=torch.Generator().manual_seed(dist.get_rank() * 100 + step % 2)).to(dtype)
        (loss := (model(x) - x.roll(1, 1)).float().square().mean()).backward()
        optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.5, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        float8.precompute_float8_dynamic_scale_for_fsdp(model)
        found.append(loss.detach())
    return torch.stack(found)


def fsdp2(model, **settings):
    for module in (*model, model):
        fully_shard(module, **settings)
    return model


def follows_fsdp2(recipe, gathers, prepare=compiled, steps=20, rtol=1e-4):
    expected = losses(fsdp2(converted(recipe, gathers)), steps)
    assert steps < 20 or expected[-1] < 0.8 * expected[0]
    torch.testing.assert_close(losses(model := prepare(converted(recipe, gathers)), steps), expected, rtol=rtol, atol=0)
    return model


def both_kinds_of_scale_under_the_one_liner():
    for recipe in ("tensorwise", "rowwise"):
        model = follows_fsdp2(recipe, False)
        saved = yafsdp.explain(model).regions[0].graphs.backward.graph.find_nodes(op="placeholder")
        assert all(node.meta["val"].numel() != 64 * 128 for node in saved if not node.meta.get("yafsdp_arena"))


def weights_travel_as_float8_and_scales_in_one_collective():
    traffic, calls, all_reduce = Traffic(), [], dist.all_reduce
    model = follows_fsdp2("tensorwise", True)
    traffic.clear()
    dist.all_reduce = lambda tensor, *args, **kwargs: calls.append(len(tensor)) or all_reduce(tensor, *args, **kwargs)
    with torch.no_grad():
        model(torch.ones(16, 64))
    dist.all_reduce = all_reduce
    assert calls == [6] and sum(traffic.gathers) <= 0.52 * 2 * 6 * 64 * 128


def eagerly_offloaded_and_with_weights_kept():
    follows_fsdp2("tensorwise", True, yafsdp.shard, 4)
    follows_fsdp2("tensorwise", True, lambda model: compiled(yafsdp.shard(model, offload=True, mesh=new_mesh())), 4)
    kept = {"inductor": False, "memory_budget": "1GiB"}
    follows_fsdp2("tensorwise", True, functools.partial(torch.compile, backend="yafsdp", options=kept), 5)


def in_bfloat16():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    expected = losses(fsdp2(converted("tensorwise", True), mp_policy=policy), 5, torch.bfloat16)
    model = yafsdp.shard(converted("tensorwise", True), param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    torch.testing.assert_close(losses(compiled(model), 5, torch.bfloat16), expected, rtol=2e-3, atol=0)


def a_write_between_two_calls_gets_new_scales():
    class Twice(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            self.inner(x)
            next(self.inner.parameters()).mul_(4)
            return self.inner(x)

    x, model = torch.ones(16, 64), yafsdp.shard(converted("tensorwise", True))
    plain, ours = Twice(converted("tensorwise")), Twice(compiled(model))
    with torch.no_grad():
        for _ in range(4):
            torch.testing.assert_close(ours(x), plain(x))
        with yafsdp.unsharded(model):
            assert hasattr(model[0].up.weight, "fsdp_pre_all_gather")
            torch.testing.assert_close(model(x), plain.inner(x))
    torch.testing.assert_close([*map(whole, model.parameters())], [*plain.parameters()])


class Doubled(torch.Tensor):
    """Travels in float64, with a tensor and a text in its metadata, by the protocol's longer signature."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)

    def __init__(self, inner):
        self.inner = inner

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Doubled(inner["inner"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        result = func(*tree_map_only(cls, lambda one: one.inner, args), **(kwargs or {}))
        return cls(result) if func is torch.ops.aten.detach.default else result

    def fsdp_pre_all_gather(self, mesh, outer_size, outer_stride, module, mp_policy):
        assert mesh.size() == dist.get_world_size() and outer_size == (module.out_features, module.in_features)
        return (self.inner.double() * 2,), {"factor": self.inner.new_full((), 2), "name": "doubled"}

    def fsdp_post_all_gather(self, outputs, metadata, param_dtype, *, out=None):
        assert metadata["name"] == "doubled"
        return (outputs[0] / metadata["factor"]).to(param_dtype), outputs


def a_subclass_of_ones_own_with_uneven_rows():
    def prepare(model):
        for layer in model.layers:
            layer.up.weight = nn.Parameter(Doubled(layer.up.weight.detach()))
        return compiled(yafsdp.shard(model))

    torch.manual_seed(0)
    plain = Stack()
    model = prepare(copy.deepcopy(plain))
    x = torch.randn(4, 6)
    for each in (model, plain):
        each(x).square().sum().backward()
    torch.testing.assert_close(
        [whole(one.grad) for one in model.parameters()], [one.grad for one in plain.parameters()]
    )


def test_float8():
    run_cases(
        2,
        both_kinds_of_scale_under_the_one_liner,
        weights_travel_as_float8_and_scales_in_one_collective,
        eagerly_offloaded_and_with_weights_kept,
        in_bfloat16,
        a_write_between_two_calls_gets_new_scales,
        a_subclass_of_ones_own_with_uneven_rows,
    )


def through_inductor():
    # Fused kernels round differently, and a value on the edge between two float8 numbers then takes the other.
    follows_fsdp2("tensorwise", True, functools.partial(compiled, inductor=True), rtol=5e-3)


@pytest.mark.inductor
def test_with_inductor():
    run_cases(2, through_inductor)


def test_explain_counts_the_narrow_gathers():
    sizes = []
    for gathers in (False, True):
        report = yafsdp.explain(converted("tensorwise", gathers), torch.ones(16, 64), param_dtype=torch.bfloat16)
        sizes.append(
            sum(weight.nbytes for region in report.regions for weight in region.graphs.weights if weight.numel > 64)
        )
    assert sizes[1] <= 0.52 * sizes[0]
