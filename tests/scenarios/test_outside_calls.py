"""Code around the model's calls matches one process, or is refused with a remedy that does."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize

import yafsdp_compile as yafsdp
from tests.backend.test_peak_memory import fitted
from tests.harness import (
    WIDTH,
    Stack,
    assert_matches,
    assert_same_weights,
    batch,
    compiled,
    plain_step,
    run_cases,
    whole,
)
from tests.passes.dynamo import test_chunk_loss
from tests.sharding.test_experts import divided, moe
from tests.sharding.test_sharded_tensor import needs_operators, trained_pair

pytestmark = needs_operators


def with_penalty(penalty):
    def step(model, rank, number):
        loss = model(batch(rank, number)).square().mean()
        loss = loss + penalty(model, rank, loss.detach())
        loss.backward()
        return loss

    return step


def a_mean_over_uneven_shards():
    def drift(model, *_):
        return sum(F.mse_loss(p, p.detach() * 0.5) for p in model.parameters())

    assert_matches(step=with_penalty(drift))


def a_factor_of_each_rank():
    model = compiled(Stack())
    for penalty in (lambda w, factor: w.square().sum() * factor, lambda w, factor: (w * factor).square().sum()):
        with pytest.raises(yafsdp.ShardingError, match=r"torch\.tensor\(factor\)"):
            with_penalty(lambda m, rank, _, f=penalty: f(m.head.weight, rank + 1.0))(model, dist.get_rank(), 0)
    assert_matches(
        step=with_penalty(lambda model, rank, _: model.head.weight.square().sum() * torch.tensor(rank + 1.0))
    )


class Tempered(Stack):
    def __init__(self):
        super().__init__()
        self.log_alpha = nn.Parameter(torch.tensor(0.5))


def a_scalar_parameter():
    step = with_penalty(lambda model, _, loss: -(model.log_alpha * loss))
    with pytest.raises(yafsdp.ShardingError, match="replicate="):
        step(compiled(Tempered()), dist.get_rank(), 0)
    assert_matches(Tempered, step, lambda model: compiled(yafsdp.shard(model, replicate=["log_alpha"])))
    assert_matches(Tempered, with_penalty(lambda model, _, loss: -model.log_alpha * loss))


def a_penalty_over_divided_experts():
    step = with_penalty(lambda model, *_: 0.01 * sum(p.square().sum() for p in model.parameters()))
    assert_matches(moe(1), step, divided())


def views_follow_their_weights():
    views = {}

    def read(model):
        kept = views.setdefault(model, [view for p in model.parameters() for view in (p.data.view(-1), p.detach()[0])])
        return [whole(view).clone() for view in kept[::2]] + [whole(view * 2) for view in kept[1::2]]

    assert_matches(between=read)


def a_write_before_backward_is_refused():
    model = compiled(Stack())
    writes = (
        lambda p: p.data.clamp_(-0.1, 0.1),
        lambda p: torch._foreach_mul_([p.data], 0.5),
        lambda p: setattr(p, "data", p.data * 2),
    )
    for write in writes:
        loss = model(batch(0, 0)).sum()
        write(model.head.weight)
        with pytest.raises(yafsdp.ShardingError, match="changed between a forward and its backward"):
            loss.backward()


def changes_survive_an_exception():
    model, reference = trained_pair()
    with pytest.raises(KeyError), yafsdp.unsharded(model), torch.no_grad():
        model.head.weight.zero_()
        raise KeyError
    reference.head.weight.data.zero_()
    assert_same_weights(model, reference)


def a_rank_with_no_row():
    def build():
        return nn.Sequential(nn.Linear(WIDTH, 7), nn.Linear(7, 1))

    def log(model):
        return [
            [p.grad.abs().max().item(), p.grad.mean().item(), p.grad.norm(torch.inf).item()] for p in model.parameters()
        ]

    assert_matches(build, between=log)


def an_average_is_copied_back():
    def swap(model):
        parameters = [p.data for p in model.parameters()]
        torch._foreach_copy_(parameters, [p * 0.5 for p in parameters])

    assert_matches(between=swap)


def an_operator_on_one_rank_is_refused():
    model, _ = trained_pair()
    with pytest.raises(yafsdp.RankMismatchError, match="every rank must ask"):
        model.head.weight.detach().median() if dist.get_rank() == 0 else model.head.weight.detach().std()


def indices_of_each_rank():
    gradient, rows = trained_pair()[0].head.weight.grad, torch.tensor([0, dist.get_rank()])
    with pytest.raises(yafsdp.ShardingError, match=r"module\.weight"):
        gradient[rows]
    with pytest.raises(yafsdp.RankMismatchError, match="indices that differ"):
        gradient[rows] = 0


@pytest.mark.long
def test_shards_outside_a_call():
    run_cases(
        2,
        a_mean_over_uneven_shards,
        a_factor_of_each_rank,
        a_scalar_parameter,
        a_penalty_over_divided_experts,
        views_follow_their_weights,
        a_write_before_backward_is_refused,
        changes_survive_an_exception,
        a_rank_with_no_row,
        an_average_is_copied_back,
        an_operator_on_one_rank_is_refused,
        indices_of_each_rank,
        timeout=100,
    )


class Zeroed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        nn.init.zeros_(self.last.weight)


def a_constructors_values():
    with torch.device("meta"):
        model = Zeroed()
    yafsdp.shard(model)
    with pytest.raises(yafsdp.ShardingError, match=r"constructor gave last\.weight other values.*`init`"):
        yafsdp.initialize(model)
    yafsdp.initialize(model, lambda module: isinstance(module, Zeroed) and nn.init.zeros_(module.last.weight))
    assert whole(model.first.weight).any() and not whole(model.last.weight).any()


class Hidden(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = nn.Linear(WIDTH, WIDTH)
        self.apply(self.start)

    def start(self, module):
        if isinstance(module, nn.Linear):
            module.weight.data.zero_()


class Tied(Zeroed):
    def __init__(self):
        super().__init__()
        self.first.weight = self.last.weight


def a_constructors_values_that_leave_little_trace():
    for kind, message in ((Hidden, r"Hidden, through `\.data`"), (Tied, r"first\.weight")):
        with torch.device("meta"):
            model = yafsdp.shard(kind())
        with pytest.raises(yafsdp.ShardingError, match=message):
            yafsdp.initialize(model)
        yafsdp.initialize(model, functools.partial(Hidden.start, model))
        assert not whole(model.last.weight).any()


def late_logits():
    torch.manual_seed(0)
    plain = test_chunk_loss.Model(test_chunk_loss.plain)
    model, tokens = fitted(copy.deepcopy(plain), peak="1GiB"), test_chunk_loss.batch(0, 0)

    @torch.compile(backend="aot_eager")
    @torch.no_grad()
    def update(parameters):
        torch._foreach_mul_(parameters, 0.5)

    logits = model(tokens)[1]
    update([*model.parameters()])
    torch.testing.assert_close(logits + 0, plain(tokens)[1])
    logits = model(tokens)[1]
    update([*model.parameters()])
    with pytest.raises(yafsdp.RankMismatchError, match="a read of logits after an update"):
        logits.sum().item() if dist.get_rank() == 0 else model(tokens)[0].backward()


class Halving(Stack):
    def generate(self, x):
        for parameter in self.parameters():
            parameter.data.mul_(0.5)
        return self(x)


def a_write_inside_generate():
    model = compiled(yafsdp.shard(Halving()), options={"memory_budget": "1MiB"})
    with torch.no_grad(), pytest.raises(yafsdp.ShardingError, match="the write would be lost"):
        model.generate(batch(0, 0))


def buffers_keep_their_digits():
    model = Stack()
    model.register_buffer("bias", torch.tensor([5.001, 5.005, 5.01]))
    sent = dict(yafsdp.full_weights(yafsdp.shard(model), dtype=torch.bfloat16))
    assert torch.equal(sent["bias"], model.bias) and sent["head.weight"].dtype == torch.bfloat16


class Doubling(nn.Module):
    def forward(self, weight):
        return 2 * weight


class Reparametrizing(Stack):
    """As PEFT does for adapters of experts."""

    def __init__(self, removes=True):
        super().__init__(1)
        self.removes = removes

    def forward(self, x):
        parametrize.register_parametrization(self.head, "weight", Doubling())
        y = super().forward(x)
        if self.removes:
            parametrize.remove_parametrizations(self.head, "weight", leave_parametrized=False)
        return y


def a_parametrization_in_each_forward():
    model = assert_matches(Reparametrizing)
    assert [name for name, _ in model.head.named_parameters()] == ["weight", "bias"] and not [*model.buffers()]
    model = yafsdp.shard(Reparametrizing(removes=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    plain_step(model, 0, 0)
    with pytest.raises(yafsdp.ShardingError, match="for good"):
        optimizer.step()


def another_librarys_folder(folder):
    with pytest.raises(yafsdp.ShardingError, match=r"diffusion_pytorch_model.safetensors.*another folder"):
        yafsdp.export(yafsdp.shard(Stack()), folder)
    assert [path.name for path in folder.iterdir()] == ["diffusion_pytorch_model.safetensors"]


def test_options_and_other_libraries(tmp_path):
    (tmp_path / "diffusion_pytorch_model.safetensors").touch()
    cases = (
        a_constructors_values,
        a_constructors_values_that_leave_little_trace,
        late_logits,
        a_write_inside_generate,
        buffers_keep_their_digits,
    )
    run_cases(
        2, *cases, functools.partial(another_librarys_folder, tmp_path), a_parametrization_in_each_forward, timeout=100
    )


def lora_on_experts():
    import peft
    import transformers

    def build():
        sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "num_experts": 4, "num_experts_per_tok": 2}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1, "vocab_size": 32}
        model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes, **heads, use_cache=False))
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))

    def step(model, rank, number):
        tokens = torch.randint(32, (2, 8), generator=torch.Generator().manual_seed(10 * rank + number))
        (loss := model(input_ids=tokens, labels=tokens).loss).backward()
        return loss

    model = assert_matches(build, step)
    assert any("experts" in name and "lora" in name for name, _ in model.named_parameters())
    assert not [name for name, _ in model.named_buffers() if "experts" in name]


@pytest.mark.slow
@pytest.mark.extras
def test_lora_on_experts():
    pytest.importorskip("peft")
    run_cases(2, lora_on_experts)
