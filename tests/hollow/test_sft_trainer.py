"""TRL's `SFTTrainer(bf16=True)`, otherwise at its defaults: its costs on the hollow GPU, and its numbers on CPUs."""

import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

from benchmarks import hollow
from benchmarks.hollow import world
from benchmarks.hollow.fine_tunings import FineTuning
from benchmarks.hollow.jobs import hugging_face_llama
from benchmarks.hollow.real_run import draw_lengths
from tests.harness import whole
from tests.hollow.test_transport import of_weights
from tests.integrations.common import on_ranks
from yafsdp_compile import explain, full_weights
from yafsdp_compile.backend.compiled_unit import compiled_units
from yafsdp_compile.llama import LlamaShape

pytestmark = pytest.mark.extras
trl = pytest.importorskip("trl")

from benchmarks.hollow import sft  # noqa: E402
from yafsdp_compile.integrations import SFTTrainer, real_tokens  # noqa: E402

_ONE_ROW_AT_A_TIME = {"max_length": 4096, "per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}
_ONE_ROW_AT_A_TIME |= {"train_sampling_strategy": "sequential"}


@pytest.mark.inductor
@pytest.mark.parametrize("layers", [3, pytest.param(32, marks=pytest.mark.slow)])
def test_llama_3_8b_takes_the_tuned_path(layers):
    figures, log = hollow.run(sft.count, FineTuning("llama3-8b", layers, rows=2))
    # The model is one graph, and the kernels of attention are one more.
    assert (figures["graphs"], figures["graph_breaks"], figures["calls_of_each_piece"]) == (2, [], [1, 1, layers])
    # A layer's launches are those with 7 matrices and 2 norms.
    launches = [launch for launch in of_weights(log) if len(launch) == 9]
    gathers, reduces = ([each for each in launches if each[0].name == name] for name in ("gather", "alltoall"))
    assert len(reduces) == layers <= len(gathers) <= 2 * layers
    matrices = 2 * 4096 * (4096 + 1024) + 3 * 4096 * 14336
    assert {sum(one.sent_bytes for one in launch) for launch in launches} == {(2 * matrices + 4 * 2 * 4096) * 7 / 8}


def _least_target_and_its_peak(job):
    with pytest.raises(hollow.HollowFailure, match="needs at least") as caught:
        hollow.run(sft.count, replace(job, options={"peak_memory": 1, "inductor": False}))
    least = int(re.findall(r"at least (\d+) bytes", str(caught.value))[-1]) + 2**20
    return least, hollow.run(sft.count, replace(job, options={"peak_memory": least}))[0]["peak_gib"] * 2**30


@pytest.mark.long
@pytest.mark.inductor
def test_peak_memory_counts_a_tile_of_the_logits():
    least, peak = _least_target_and_its_peak(FineTuning("llama3-8b", 3, rows=2))
    assert peak <= least < 1.25 * peak


def _compiles_of_the_model(lengths):
    world.compute_indices()
    trainer = sft.train(SFTTrainer, FineTuning("llama3-8b", 3).build(), lengths, _ONE_ROW_AT_A_TIME)
    counts = [len(compiled_units)]
    trainer.evaluate(trainer.train_dataset)
    return [*counts, len(compiled_units)]


@pytest.mark.long
@pytest.mark.inductor
def test_any_lengths_compile_once_for_training_and_once_for_evaluation():
    # Inductor has had a limit between each two of these. The model's three kinds of piece each count.
    lengths = [length for length in (1500, 300, 4096, 77) for _ in range(8)]
    assert hollow.run(_compiles_of_the_model, lengths) == [3, 6]


def _beside_an_engine(gibibytes):
    """The card has only so much left. The allocator would refuse what does not fit."""
    engine = torch.empty(torch.cuda.mem_get_info()[0] - gibibytes * 2**30, dtype=torch.uint8, device="cuda")
    world.compute_indices()
    model = hugging_face_llama(LlamaShape(1024, 8, 8, 3584, 32_000, kv_heads=2))
    lengths = draw_lengths(12, 4096).flatten().tolist()
    # There is nobody to exchange rows with.
    with mock.patch.object(real_tokens, "_can_travel", lambda _: False):
        trainer = sft.train(SFTTrainer, model, lengths, {"max_length": 4096})
    (plan,) = explain(model).plans
    peak = torch.cuda.max_memory_allocated() - len(engine)
    trainer.evaluate(trainer.train_dataset.select(range(128)))
    model.generate(torch.ones(8, 2048, dtype=torch.int64, device="cuda"), max_new_tokens=2, use_cache=True)
    assert sum(1 for _ in full_weights(model)) == len([*model.parameters()])
    return [bool(one.recomputed) for one in plan.treatments[1:-1]], peak, plan.peak - len(engine)


@pytest.mark.long
@pytest.mark.inductor
def test_spare_memory_is_spent_and_leaves_room_for_all_else():
    recomputes, peak, planned = hollow.run(_beside_an_engine, 17, timeout=400)
    assert any(recomputes) and not all(recomputes)
    assert peak <= planned


def _train(stock):
    torch.manual_seed(0)
    model = hugging_face_llama(LlamaShape(32, 3, 4, 48, 30_001, kv_heads=2))
    settings, lengths = {"use_cpu": True, "logging_steps": 1}, [2 + n % 3 for n in range(48)]
    ours = {"compile_kwargs": {"options": {"inductor": False}}}
    trainer = sft.train(trl.SFTTrainer if stock else SFTTrainer, model, lengths, settings, **({} if stock else ours))
    curve = [[log["loss"], log["grad_norm"]] for log in trainer.state.log_history if "loss" in log]
    # Adam's update would magnify the rounding of a gradient near zero. Its first moment does not.
    moments = {name: whole(trainer.optimizer.state[one]["exp_avg"]) for name, one in model.named_parameters()}
    return torch.tensor(curve), moments


def _train_both():
    return _train(stock=False), _train(stock=True)


def test_the_same_script_matches_the_stock_trainer_under_ddp():
    (curve, moments), (expected_curve, expected) = on_ranks(_train_both, 2)[1]
    assert len(curve) == 3
    torch.testing.assert_close(curve, expected_curve, rtol=1e-3, atol=0)
    for name, moment in moments.items():
        assert (moment - expected[name]).norm() < 0.01 * expected[name].norm(), name
