"""Generation and evaluation on a sharded model, with ranks that stop at different times."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import yafsdp_compile as yafsdp
from benchmarks import memory
from tests.harness import Stack, Traffic, batch, compiled, new_mesh, plain_step, run_cases, start_collectives_on_time
from yafsdp_compile.agreement.turns import Turns


def counting_turns():
    turns, choose = [], Turns.choose
    Turns.choose = lambda *args: turns.append(1) or choose(*args)
    return turns


def ranks_evaluate_different_numbers_of_batches():
    turns = counting_turns()
    for prepare in (compiled, lambda model: model):
        torch.manual_seed(0)
        plain = Stack(3)
        model = prepare(yafsdp.shard(copy.deepcopy(plain), mesh=new_mesh()))
        for counts in ((2, 7), (5, 0), (0, 0)):
            plain_step(model, dist.get_rank(), 0)
            turns.clear()
            with yafsdp.uneven(model), torch.no_grad():
                for number in range(counts[dist.get_rank()]):
                    x = batch(dist.get_rank(), number)
                    torch.testing.assert_close(model(x), plain(x))
            dist.barrier()
            # Only a rank that has seen no forward must be told its calls, and only once.
            assert len(turns) <= (20 if 0 in counts else 0), (counts, len(turns))


def training_inside_is_refused():
    model = compiled(yafsdp.shard(Stack(), mesh=new_mesh()))
    with pytest.raises(yafsdp.RankMismatchError, match="uneven"), yafsdp.uneven(model):
        for number in range(1 + dist.get_rank()):
            plain_step(model, 0, number)


class Sampler(Stack):
    def generate(self, x, count):
        return sum(self(x + number) for number in range(count))


def a_generate_of_ones_own_keeps_its_gradients():
    torch.manual_seed(0)
    plain, x, traffic = Sampler(), batch(0, 0), Traffic()
    model = torch.compile(yafsdp.shard(copy.deepcopy(plain)), backend="yafsdp", options={"memory_budget": "1GiB"})
    for each in (plain, model):
        each.generate(x, 2).sum().backward()
    torch.testing.assert_close(model.head.weight.grad.full_tensor(), plain.head.weight.grad)
    traffic.clear()
    with torch.no_grad():
        torch.testing.assert_close(
            model.generate(x, 1 + 3 * dist.get_rank()), plain.generate(x, 1 + 3 * dist.get_rank())
        )
    assert len(traffic.gathers) == 1


def descriptions_cost_no_gather():
    class Forwarding(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base = base

        @property
        def weight(self):
            return self.base.weight

    class Curious(Stack):
        def forward(self, x):
            head = self.head
            return head.weight.shape, head.weight.dtype, head.weight.device, head.weight.size(0), self.outer.weight.ndim

    model, traffic = Curious(), Traffic()
    model.outer = Forwarding(model.first)
    yafsdp.shard(model, param_dtype=torch.bfloat16)
    for each in (model, compiled(model)):
        assert each(batch(0, 0)) == ((3, 6), torch.bfloat16, torch.device("cpu"), 3, 2)
    assert not traffic.gathers


def test_plain_models():
    cases = ranks_evaluate_different_numbers_of_batches, training_inside_is_refused
    cases += a_generate_of_ones_own_keeps_its_gradients, descriptions_cost_no_gather
    run_cases(2, *cases, setup=start_collectives_on_time)


def language_model(kind="llama", width=32, layers=3):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": layers, "vocab_size": 64}
    config = transformers.AutoConfig.for_model(kind, num_attention_heads=2, num_key_value_heads=2, **sizes)
    config.eos_token_id, config.pad_token_id = None, 0
    return transformers.AutoModelForCausalLM.from_config(config)


def written(model):
    prompt = torch.arange(1, 4 + dist.get_rank()).unsqueeze(0)
    return model.generate(prompt, max_new_tokens=(2, 7)[dist.get_rank()], do_sample=False)


def tokens_are_the_plain_models():
    import peft

    def adapted():
        return peft.get_peft_model(language_model(), peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM"))

    traffic, turns, counts = Traffic(), counting_turns(), torch._dynamo.utils.counters["stats"]
    experts = functools.partial(language_model, "mixtral", layers=1)
    for build, settings in ((language_model, {}), (adapted, {}), (experts, {"expert_ranks": 2})):
        expected, size = written(build()), sum(parameter.nbytes for parameter in build().parameters())
        for options in ({}, {"memory_budget": "1MiB"}, {"peak_memory": "1GiB"}, {"memory_budget": size // 2}):
            model = yafsdp.shard(build(), mesh=new_mesh(), **settings)
            model = torch.compile(model, backend="yafsdp", options={"inductor": False, **options})
            traffic.clear()
            graphs = counts["unique_graphs"]
            assert torch.equal(written(model), expected)
            assert (sum(traffic.gathers) <= size) == ("1MiB" in options.values() or "peak_memory" in options)
            assert counts["unique_graphs"] == graphs and not turns
            assert all(hasattr(parameter, "placements") for parameter in model.parameters())


def no_rank_holds_the_whole_model_and_training_goes_on():
    # Two blocks are gathered at a time. Smaller matrices than these travel packed, which takes a second copy.
    counters, plain = memory.counters("cpu"), language_model(width=256, layers=8)
    model, tokens = compiled(yafsdp.shard(copy.deepcopy(plain), mesh=new_mesh())), torch.arange(8).unsqueeze(0)
    before = counters.memory_allocated()
    counters.reset_peak_memory_stats()
    written(model)
    assert counters.max_memory_allocated() - before < sum(parameter.nbytes for parameter in plain.parameters()) / 3
    for each in (model, plain):
        each(input_ids=tokens, labels=tokens).loss.backward()
    torch.testing.assert_close(model.lm_head.weight.grad.full_tensor(), plain.lm_head.weight.grad)


@pytest.mark.extras
def test_hugging_face():
    pytest.importorskip("transformers.models.llama.modeling_llama")
    pytest.importorskip("peft")
    cases = tokens_are_the_plain_models, no_rank_holds_the_whole_model_and_training_goes_on
    run_cases(2, *cases, setup=start_collectives_on_time)
