"""Frozen quantized weights under adapters, against one process with the same recipe."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import yafsdp_compile as yafsdp
from tests.harness import Traffic, compiled, new_mesh, reference_step, run_cases, whole
from yafsdp_compile.testing import run_ranks

quantization = pytest.importorskip("torchao.quantization")
bnb = pytest.importorskip("bitsandbytes")
safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.extras
SIZE = 128


def nf4(layer):
    layer.weight = nn.Parameter(quantization.to_nf4(layer.weight.detach()), requires_grad=False)
    return layer


def int8(layer):
    quantization.quantize_(layer, quantization.Int8WeightOnlyConfig(version=2, set_inductor_config=False))
    return layer


def four_bits(layer, nested=True):
    with torch.random.fork_rng():
        new = bnb.nn.Linear4bit(SIZE, SIZE, compress_statistics=nested, quant_type="nf4", device=layer.weight.device)
    new.weight.data, new.bias = layer.weight.data, layer.bias
    return new.to(layer.weight.device)


KINDS = nf4, int8, four_bits


class Adapted(nn.Module):
    def __init__(self, quantize):
        super().__init__()
        self.base = quantize(nn.Linear(SIZE, SIZE).requires_grad_(False))
        self.down, self.up = nn.Linear(SIZE, 3, bias=False), nn.Linear(3, SIZE, bias=False)

    def forward(self, x):
        return (self.base(x) + self.up(self.down(x))).tanh()


class Net(nn.Module):
    def __init__(self, quantize):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(Adapted(quantize) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def step(model, rank, number):
    x = torch.randn(8, SIZE, generator=torch.Generator().manual_seed(rank * 100 + number % 2))
    (loss := (model(x) - x.sin()).square().mean()).backward()
    return loss.detach()


def follows_one_process(quantize, prepare=compiled, steps=20):
    plain, model = Net(quantize), Net(quantize)
    trained = [[one for one in each.parameters() if one.requires_grad] for each in (plain, model)]
    optimizers, model = [torch.optim.SGD(each, lr=1.0) for each in trained], prepare(model)
    for number in range(steps):
        torch.testing.assert_close(step(model, dist.get_rank(), number), reference_step(plain, step, number))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close([whole(one) for one in model.parameters() if one.requires_grad], trained[0])
    return model


def they_travel_quantized_and_backward_dequantizes_again():
    traffic = Traffic()
    for quantize, share in zip((*KINDS, functools.partial(four_bits, nested=False)), (0.31, 0.54, 0.33, 0.3)):
        torch.compiler.reset()
        model = follows_one_process(quantize)
        held = whole(model.layers[0].base.weight).nbytes
        assert held <= share * 2 * SIZE**2 and model.layers[0].base.weight.to_local().nbytes < held / 2
        saved = yafsdp.explain(model).regions[-1].graphs.backward.graph.find_nodes(op="placeholder")
        assert all(node.meta["val"].numel() < SIZE**2 / 4 for node in saved if not node.meta.get("yafsdp_arena"))
        traffic.clear()
        with torch.no_grad():
            model(torch.ones(8, SIZE))
        assert sum(traffic.gathers) < 3 * (held + 4 * 8 * SIZE)


def eagerly_and_offloaded():
    for quantize in KINDS:
        follows_one_process(quantize, yafsdp.shard, 2)
    follows_one_process(nf4, lambda model: compiled(yafsdp.shard(model, offload=True, mesh=new_mesh())), 2)


def unsharded_gives_the_librarys_own_tensors():
    for quantize in KINDS:
        plain, model, x = Net(quantize), yafsdp.shard(Net(quantize)), torch.ones(8, SIZE)
        shard = model.layers[0].base.weight
        with yafsdp.unsharded(model):
            assert type(model.layers[0].base.weight) is type(plain.layers[0].base.weight)
            torch.testing.assert_close(model(x), plain(x))
        assert model.layers[0].base.weight is shard
        torch.testing.assert_close(model(x), plain(x))


def one_error_lists_what_cannot_be_sharded():
    model = Net(lambda layer: layer)
    for layer in model.layers[:2]:
        layer.up.weight = nn.Parameter(TwoTensor(layer.up.weight.detach(), layer.up.weight.detach().clone()))
    model.layers[2].base = bnb.nn.Linear8bitLt(SIZE, SIZE, has_fp16_weights=False)
    names = r"layers.0.up.weight, layers.1.up.weight \(TwoTensor.*layers.2.base.weight \(Int8Params.*replicate="
    with pytest.raises(yafsdp.ShardingError, match=names):
        yafsdp.shard(model)
    assert not any(hasattr(parameter, "placements") for parameter in model.parameters())


def test_on_three_ranks():
    run_cases(
        3,
        they_travel_quantized_and_backward_dequantizes_again,
        eagerly_and_offloaded,
        unsharded_gives_the_librarys_own_tensors,
        one_error_lists_what_cannot_be_sharded,
    )


def through_inductor():
    for quantize in KINDS:
        torch.compiler.reset()
        follows_one_process(quantize, functools.partial(compiled, inductor=True), 4)


@pytest.mark.inductor
def test_with_inductor():
    run_cases(2, through_inductor, timeout=400)


def load_onto_meta(folder):
    x = torch.ones(8, SIZE)
    for quantize in (nf4, four_bits):
        with torch.device("meta"):
            model = Net(quantize)
        yafsdp.shard(model)
        with pytest.raises(yafsdp.ShardingError, match="quantized, and so must be loaded"):
            yafsdp.initialize(model)
        yafsdp.load(model, folder / "model.safetensors")
        torch.testing.assert_close(model(x), Net(quantize)(x))
        dcp.save(model.state_dict(), checkpoint_id=folder / quantize.__name__)
        with pytest.raises(yafsdp.ShardingError, match="quantised"):
            yafsdp.export(model, folder / "export")


def resume(folder):
    for quantize in (nf4, four_bits):
        model = yafsdp.shard(Net(lambda layer: quantize(nn.Linear(SIZE, SIZE))))  # noqa: B023
        dcp.load(model.state_dict(), checkpoint_id=folder / quantize.__name__)
        torch.testing.assert_close(model(torch.ones(8, SIZE)), Net(quantize)(torch.ones(8, SIZE)))


def test_a_plain_checkpoint_is_quantized_as_it_loads_and_resumes_on_other_ranks(tmp_path):
    safetensors.save_file(Net(lambda layer: layer).state_dict(), tmp_path / "model.safetensors")
    run_ranks(load_onto_meta, 2, tmp_path)
    run_ranks(resume, 3, tmp_path)


@pytest.mark.parametrize("quantize", KINDS)
def test_explain_counts_the_packed_bytes(quantize):
    report = yafsdp.explain(Net(quantize), torch.ones(8, SIZE), world_size=2)
    bases = [one for region in report.regions for one in region.graphs.weights if one.name.endswith("base.weight")]
    assert len(bases) == 3 and all(one.nbytes < 1.1 * SIZE**2 for one in bases)
