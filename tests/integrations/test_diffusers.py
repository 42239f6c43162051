"""diffusers' models, folders and average, against one process."""

import copy
import functools
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import yafsdp_compile
from tests.harness import assert_same_weights, by_default, compiled, reference_step, run_cases, sgd
from tests.passes.dynamo.test_cut_at_blocks import calls_of_each_graph
from tests.scripts import forked_torchrun
from tests.tiers import tiered
from yafsdp_compile.weights import exporting

pytestmark = [pytest.mark.extras, pytest.mark.long]
diffusers = pytest.importorskip("diffusers")

from diffusers.training_utils import EMAModel  # noqa: E402

from examples.finetune_diffusers import SMALL, flow_matching_loss  # noqa: E402

Flux = diffusers.FluxTransformer2DModel


def flux(checkpointed=False):
    torch.manual_seed(0)
    model = Flux(**SMALL)
    if checkpointed:
        model.enable_gradient_checkpointing()
    return model


def step(model, rank, number):
    loss = flow_matching_loss(model, model.config, torch.Generator().manual_seed(10 * number + rank), "cpu")
    loss.backward()
    return loss


def compiles_one_of_each(checkpointed, prepare):
    counts, _ = calls_of_each_graph(functools.partial(flux, checkpointed), step, prepare, rtol=1e-3, atol=1e-4)
    # The last block's checkpoint returns less than the others'.
    assert sorted(counts) == ([1, 1, 1, 3, 3] if checkpointed else [1, 1, 3, 4]), counts


@pytest.mark.parametrize(
    ("checkpointed", "prepare"),
    [pytest.param(False, by_default, marks=pytest.mark.inductor), pytest.param(True, compiled, marks=pytest.mark.slow)],
)
def test_flux_compiles_one_block_of_each_kind(checkpointed, prepare):
    run_cases(2, functools.partial(compiles_one_of_each, checkpointed, prepare), timeout=550)


def passes_both_ways(build, folder, file_bytes):
    torch.manual_seed(0)
    original = build()
    if dist.get_rank() == 0:
        original.save_pretrained(folder, max_shard_size=file_bytes)
    dist.barrier()
    torch.manual_seed(1)
    with torch.device("meta" if isinstance(original, Flux) else "cpu"):
        model = type(original).from_config(original.config)
    yafsdp_compile.load(yafsdp_compile.shard(model), folder)
    with torch.no_grad():
        for one in (*model.parameters(), *original.parameters()):
            one.mul_(2)
    with mock.patch.object(exporting, "FILE_BYTES", 30_000 if file_bytes > 30_000 else 10**9):
        for place in (folder, folder / "new"):
            yafsdp_compile.export(model, place)
            torch.testing.assert_close(type(original).from_pretrained(place).state_dict(), original.state_dict())
    torch.testing.assert_close(dict(model.named_buffers()), dict(original.named_buffers()))
    dist.barrier()


def dit():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2, "sample_size": 8, "out_channels": 4}
    return diffusers.DiTTransformer2DModel(**sizes, num_embeds_ada_norm=8)


def unet():
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"], "block_out_channels": [8]}
    return diffusers.UNet2DModel(**blocks, norm_num_groups=4, layers_per_block=1)


def test_folders_pass_both_ways(tmp_path):
    cases = [(flux, 30_000), (flux, 10**9), (dit, 10**9), (unet, 10**9)]
    run_cases(
        2, *(functools.partial(passes_both_ways, one, tmp_path / str(n), size) for n, (one, size) in enumerate(cases))
    )


def averages(folder, foreach, is_sharded):
    model, reference = flux(), flux()
    for one in (model, reference):
        one.x_embedder.requires_grad_(False)
    if is_sharded:
        yafsdp_compile.shard(model)
    settings = {"decay": 0.7, "foreach": foreach, "model_cls": Flux, "model_config": model.config}
    sides = [(one, sgd(one.parameters()), EMAModel(one.parameters(), **settings)) for one in (model, reference)]
    run = yafsdp_compile.shard(model) if foreach else compiled(model)
    for number in range(4):
        step(run, dist.get_rank(), number)
        reference_step(reference, step, number)
        for one, optimizer, average in sides:
            optimizer.step()
            optimizer.zero_grad()
            average.step(one.parameters())
    average, expected = sides[0][2], copy.deepcopy(reference)
    assert all(isinstance(one, DTensor) == is_sharded for one in average.shadow_params)
    sides[1][2].copy_to(expected.parameters())
    if is_sharded or dist.get_rank() == 0:
        average.save_pretrained(folder)
    dist.barrier()
    assert_same_weights(Flux.from_pretrained(folder), expected, rtol=1e-3, atol=1e-4)
    average.store(model.parameters())
    average.copy_to(model.parameters())
    assert_same_weights(model, expected, rtol=1e-3, atol=1e-4)
    average.restore(model.parameters())
    assert_same_weights(model, reference, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param([(True, False), (True, True)], id="eager"),
        pytest.param([(False, False)], id="compiled", marks=pytest.mark.slow),
    ],
)
def test_the_average_follows_and_is_saved(tmp_path, cases):
    run_cases(2, *(functools.partial(averages, tmp_path / str(case), *case) for case in cases), timeout=400)


@pytest.mark.inductor
@pytest.mark.timeout(700)
@pytest.mark.parametrize("lora", tiered([False, True], slow=[True]))
def test_the_example(tmp_path, lora):
    from peft import PeftModel

    flux().save_pretrained(tmp_path / "base")
    arguments = [tmp_path / "tuned", "--model", tmp_path / "base", *["--lora"] * lora]
    forked_torchrun(Path(__file__).parents[2] / "examples/finetune_diffusers.py", *arguments)
    tuned = PeftModel.from_pretrained(flux(), tmp_path / "tuned") if lora else Flux.from_pretrained(tmp_path / "tuned")
    losses = [
        flow_matching_loss(one, flux().config, torch.Generator().manual_seed(5), "cpu") for one in (tuned, flux())
    ]
    assert losses[0] < losses[1]
