"""Which kernel a model's attention gets on GPUs, alone and with other features, and that its numbers are right."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import yafsdp_compile as yafsdp
from tests.harness import compiled, reference_step, run_cases, whole
from tests.scenarios.test_long_context import batch, build
from yafsdp_compile.collectives import activation_offload
from yafsdp_compile.kernels.attention import flex, sequences, tapes
from yafsdp_compile.passes.attention_ops import AttentionOperands

pytestmark = [pytest.mark.extras, pytest.mark.long, pytest.mark.inductor]
pytest.importorskip("transformers")


def inputs(form, seed, length=29):
    given = batch(seed, length, "packed" if form == "lengths" else form)
    if form == "lengths":
        starts = (given["position_ids"].flatten() == 0).nonzero()[:, 0]
        edges = torch.nn.functional.pad(starts, (0, 16 - len(starts)), value=2 * length).int()
        longest = int(edges.diff().max())
        given |= {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "max_length_q": longest, "max_length_k": longest}
    return {name: one.cuda() if isinstance(one, torch.Tensor) else one for name, one in given.items()}


def matches(kind, form, kernel, context_ranks=1, around=torch.enable_grad, **config):
    def step(model, rank, number):
        with torch.autocast("cuda", torch.bfloat16), around():
            loss = model(**inputs(form, rank // context_ranks + 10 * number)).loss
        loss.backward()
        return loss

    torch.manual_seed(0)
    reference = build(kind, head_dim=16, **config).cuda()
    torch.manual_seed(0)
    model = compiled(
        yafsdp.shard(build(kind, head_dim=16, **config).cuda(), context_ranks=context_ranks), fullgraph=True
    )
    graphs = torch._dynamo.utils.counters["stats"]
    graphs.clear()
    for number in range(2):
        with (
            mock.patch.object(flex if kernel == "sequences" else sequences, "attend", None),
            mock.patch.object(tapes._Tape, "record", autospec=True, side_effect=tapes._Tape.record) as record,
        ):
            loss = step(model, dist.get_rank(), number)
        assert record.call_count == model.config.num_hidden_layers
        torch.testing.assert_close(loss, reference_step(reference, step, number), rtol=1e-3, atol=0)
        for (name, theirs), ours in zip(reference.named_parameters(), model.parameters()):
            assert (whole(ours.grad) - theirs.grad).norm() < 0.03 * theirs.grad.norm(), name
            ours.grad = theirs.grad = None
    assert graphs["unique_graphs"] == 1 + (kernel == "flex")
    return model


def a_wrong_bound_is_refused():
    model = matches("llama", "lengths", "sequences")
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(yafsdp.ShardingError, match="at most 15 documents of at most 3 tokens"):
        with torch.autocast("cuda", torch.bfloat16):
            model(**inputs("lengths", 0) | {"max_length_q": 3, "max_length_k": 3}).loss.backward()
        optimizer.step()


def test_each_batch_gets_its_kernel():
    cases = [
        functools.partial(matches, "mistral", "plain", "sequences"),
        functools.partial(matches, "mistral", "lengths", "sequences", around=activation_offload.saved_to_host),
        functools.partial(matches, "mistral", "lengths", "sequences", 2),
        # With one head, the ranks of a group divide the queries.
        functools.partial(matches, "mistral", "lengths", "flex", 2, num_attention_heads=1),
        functools.partial(matches, "llama", "left", "flex", 2),
        a_wrong_bound_is_refused,
    ]
    run_cases(2, *cases, device="cuda", timeout=500)


def options_after_activating_flash_attention_4():
    """Its kernels cannot run here, so this shows only what is asked for."""
    ranges, found = torch.zeros(2, 1, 300, dtype=torch.int32, device="cuda"), []
    with (
        mock.patch.object(torch.nn.attention, "current_flash_attention_impl", lambda: "FA4"),
        mock.patch.object(flex, "_compiled", lambda: lambda *args: found.append(args[-1]["BACKEND"])),
    ):
        for dtype, width in ((torch.bfloat16, 128), (torch.float32, 128), (torch.bfloat16, 80)):
            operands = [torch.empty(1, 300, 1, width, dtype=dtype, device="cuda")] * 3
            flex.attend(AttentionOperands(*operands, ranges=ranges, scale=1.0), *operands)
    assert found == ["FLASH" if torch.cuda.get_device_capability()[0] in (9, 10) else "TRITON", "TRITON", "TRITON"]


def test_flash_attention_4_is_asked_for_where_it_serves():
    run_cases(1, options_after_activating_flash_attention_4, device="cuda")
