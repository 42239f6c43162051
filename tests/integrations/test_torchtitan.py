"""torchtitan's own trainer with this backend, against its FSDP2. Run it with `make test-torchtitan`.

torchtitan needs a GPU. So these tests tell it that the CPU is one, and give it an attention that runs there.
"""

import contextlib
import functools
import os
import shutil
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.fsdp import FSDPModule

from yafsdp_compile.testing import run_ranks

pytestmark = [pytest.mark.extras, pytest.mark.timeout(1200)]

STEPS = 6


@functools.cache
def on_the_cpu():
    from torchtitan.tools import utils

    module = mock.MagicMock(
        **{"current_device.return_value": 0, "device_count.return_value": 1, "memory_stats.return_value": {}}
    )
    module.get_device_name.return_value, module.get_device_properties.return_value.total_memory = "CPU", 2**34
    utils.device_type, utils.device_module, utils.get_local_device = "cpu", module, lambda: torch.device("cpu")

    from torchtitan.models.common.attention import InnerAttention

    class Causal(InnerAttention):
        @dataclass(kw_only=True, slots=True)
        class Config(InnerAttention.Config):
            pass

        def __init__(self, config):
            super().__init__()

        def forward(self, q, k, v, *, attention_metadata, **settings):
            heads = (one.transpose(0, 1)[None] for one in (q, k, v))
            return F.scaled_dot_product_attention(*heads, is_causal=True, **settings)[0].transpose(0, 1)

    return Causal


def recipe(name, folder, replicas=1, **checkpoints):
    attention = on_the_cpu()
    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan.models.common.attention import Attention
    from torchtitan_recipes.tests.models import llama3, qwen3

    config = {"llama": llama3.llama3_debugmodel, "experts": qwen3.qwen3_moe_debug}[name](seq_len=16)
    config.model.layers, config.model.local_compile_regions = config.model.layers[:4], []
    for _, one, *_ in config.model.traverse(Attention.Config):
        one.inner_attention = attention.Config()
    config.training.steps, config.training.mixed_precision_param = STEPS, "float32"
    config.training.num_tokens_per_train_step = 4 * config.training.num_tokens_per_microbatch_per_dp_rank
    config.training.disable_cuda_graphs, config.parallelism.data_parallel_replicate_degree = True, replicas
    config.debug.seed, config.dump_folder = 0, str(folder)
    config.checkpointer = CheckpointManager.Config(interval=STEPS // 2, **checkpoints)
    return config


def curve(config):
    trainer, logged = config.build(), []
    for module in trainer.engine.model_parts[0].modules():
        if isinstance(module, FSDPModule):
            # gloo has no sum with a factor.
            module.set_force_sum_reduction_for_comms(True)
    trainer.metrics_processor.logger.log = lambda values, step: logged.append(
        [values["loss_metrics/global_avg_loss"], values["grad_norm"]]
    )
    with contextlib.closing(trainer):
        trainer.train()
    return torch.tensor(logged)


def seed(name, folder):
    os.chdir(folder)
    config = recipe(name, folder / "seed")
    config.create_seed_checkpoint = True
    config.build().engine.save_checkpoint(last_step=True)


def train(is_ours, name, folder, place, replicas, recomputes):
    os.chdir(folder)
    config = recipe(name, folder / place, replicas, initial_load_path=str(folder / "seed/checkpoint/step-0"))
    from torchtitan.distributed.activation_remat import FullActivationRematConfig

    from yafsdp_compile.backend.compiled_unit import compiled_units
    from yafsdp_compile.integrations import torchtitan_config

    config.activation_remat = FullActivationRematConfig() if recomputes else config.activation_remat
    found = curve(torchtitan_config(config, compile_kwargs={"options": {"inductor": False}}) if is_ours else config)
    assert not is_ours or max(len(unit.bindings) for unit in compiled_units) == 4
    return found


@pytest.mark.parametrize(
    ("name", "replicas", "recomputes"), [("llama", 1, False), ("experts", 1, False), ("llama", 2, True)]
)
def test_the_curve_is_fsdp2s_and_checkpoints_pass_both_ways(tmp_path, name, replicas, recomputes):
    from benchmarks.titan_assets import write_assets

    write_assets(tmp_path)
    run_ranks(seed, 1, name, tmp_path, timeout=200)

    def run(is_ours, place):
        return run_ranks(train, 2 * replicas, is_ours, name, tmp_path, place, replicas, recomputes, timeout=400)[0]

    expected = run(False, "theirs")
    assert len(expected) == STEPS
    torch.testing.assert_close(run(True, "ours"), expected, rtol=2e-3, atol=0)
    for is_ours, place in ((False, "ours"), (True, "theirs")):
        shutil.rmtree(tmp_path / place / f"checkpoint/step-{STEPS}")
        torch.testing.assert_close(run(is_ours, place), expected[STEPS // 2 :], rtol=2e-3, atol=0)
