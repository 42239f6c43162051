"""transformers' models with `flash_attention_2` compile whole, and give what their own code gives.

flash-attn has no build for CPUs or emulated GPUs. Plain attention on one sequence at a time stands in for its two
functions.
"""

import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import yafsdp_compile
from tests.harness import assert_matches, compiled, device, run_cases
from tests.scenarios.test_long_context import batch, build
from yafsdp_compile.kernels.attention import flex, sequences

pytestmark = pytest.mark.extras
flash = pytest.importorskip("transformers.modeling_flash_attention_utils")
# Of each call with several sequences: their number, and the bound on their length.
calls = []


def one_length(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
    mask = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool, device=q.device)
    mask = mask.tril() if causal else mask
    mask = mask if window_size[0] < 0 else mask.triu(-window_size[0]).tril(window_size[1])
    operands = (one.transpose(1, 2) for one in (q, k, v))
    return F.scaled_dot_product_attention(*operands, mask, scale=softmax_scale, enable_gqa=True).transpose(1, 2)


def any_lengths(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
):
    calls.append((len(cu_seqlens_q) - 1, int(max_seqlen_q)))
    assert cu_seqlens_q.diff().max() <= max_seqlen_q and torch.equal(cu_seqlens_q, cu_seqlens_k)
    spans = [slice(a, b) for a, b in itertools.pairwise(cu_seqlens_q.tolist()) if b > a]
    return torch.cat(
        [one_length(q[None, s], k[None, s], v[None, s], 0.0, softmax_scale, causal, window_size)[0] for s in spans]
    )


def with_flash(kind, layers):
    flash._lazy_imports = lambda *args, **kwargs: (one_length, any_lengths, None, flash._pad_input, flash._unpad_input)
    model = build(kind, num_hidden_layers=layers, head_dim=16)
    model.config._attn_implementation_internal = "flash_attention_2"
    return model


def inputs(form, seed):
    given = batch(
        seed, 13, form if form in ("left", "right") else "packed", rows=2 if form in ("left", "lengths") else 1
    )
    if form == "lengths":
        edges = F.pad((given["position_ids"].flatten() == 0).nonzero()[:, 0], (0, 8), value=26)[:8].int()
        given |= {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges.clone(), "max_length_q": 13, "max_length_k": 13}
    if form == "full mask":
        given["attention_mask"] = torch.ones(1, 13, dtype=torch.int64)
    if form == "left":
        given["attention_mask"][:, -3] = 0
    if form == "plain":
        del given["position_ids"]
    return {name: one.to(device()) if isinstance(one, torch.Tensor) else one for name, one in given.items()}


def matches(form, kind="mistral", layers=1, ranks=1):
    def step(model, rank, number):
        loss = model(**inputs(form, rank // ranks + 10 * number)).loss
        loss.backward()
        return loss

    def prepare(model):
        return compiled(yafsdp_compile.shard(model, context_ranks=ranks), fullgraph=True)

    return yafsdp_compile.explain(assert_matches(lambda: with_flash(kind, layers), step, prepare, steps=2))


def each_form():
    for form in ("packed", "left", "lengths", "full mask", "plain"):
        torch.compiler.reset()
        matches(form)


def blocks_are_shared_and_tokens_divided():
    report = matches("lengths", "llama", layers=3, ranks=2)
    assert len(report.regions) == 5 and len({region.graphs.forward for region in report.regions}) == 3


def test_it_matches_their_code():
    run_cases(2, each_form, blocks_are_shared_and_tokens_divided)


def an_unknown_keyword_is_left_to_their_code():
    model = compiled(yafsdp_compile.shard(with_flash("llama", 1)))
    for more, is_ours in (({}, True), ({"new_kind_of_mask": 1}, False)):
        calls.clear()
        model(**inputs("lengths", 0), **more)
        assert bool(calls) != is_ours


def test_keywords():
    run_cases(1, an_unknown_keyword_is_left_to_their_code)


def their_kernel_runs(form, reads):
    """The layers share their code and their sequences. The host `reads` them only from positions that it is given."""
    spy = mock.patch.object(sequences, "_edges_of", wraps=sequences._edges_of)
    with spy as finding, mock.patch.object(flex, "attend", None):
        report = matches(form, layers=3)
    assert finding.call_count == 2 * reads and len({region.graphs.forward for region in report.regions}) == 3
    assert calls and (form != "lengths" or set(calls) == {(7, 13)})
    calls.clear()


@pytest.mark.long
def test_on_a_gpu_their_kernel_runs_in_one_graph():
    forms = {"lengths": 0, "left": 0, "plain": 0, "packed": 1, "full mask": 1}
    run_cases(1, *(functools.partial(their_kernel_runs, *pair) for pair in forms.items()), device="cuda", timeout=400)
