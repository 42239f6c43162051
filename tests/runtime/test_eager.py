"""Linear layers and embeddings that no graph covers."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import yafsdp_compile as yafsdp
from tests.harness import WIDTH, assert_matches, batch, run_cases, whole
from yafsdp_compile.runtime import operators
from yafsdp_compile.schedule.calls import Call


class Scaled(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens) * 2


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = Scaled(7, WIDTH, padding_idx=-2), nn.Embedding(3, WIDTH)
        self.frozen, self.biased = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, 7, bias=False)
        self.head.weight = self.tokens.weight
        self.frozen.weight.requires_grad_(False)

    def forward(self, x):
        x = x + self.tokens(torch.tensor([[1, 5, 1, 6], [0, 1, 5, 2]])) + self.places(torch.tensor(2))
        return self.head(self.biased(self.frozen(x).relu_())) / 9 + self.frozen(x[0, 0]).sum()


def they_match_and_copy_no_weight():
    model = assert_matches(Layers, prepare=yafsdp.shard, steps=4)
    with torch.profiler.profile(record_shapes=True) as profile:
        model(batch(0, 0)).sum().backward()
    copies = [event.input_shapes[0] for event in profile.events() if event.name == "aten::clone"]
    assert not [shape for shape in copies if shape in ([7, WIDTH], [WIDTH, WIDTH])]


def under_autocast():
    def step(model, rank, number):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(batch(rank, number)).float().square().mean()
        loss.backward()
        return loss

    assert_matches(Layers, step, yafsdp.shard, rtol=2e-2, atol=2e-2)


def a_penalty_on_the_inputs_gradient():
    def step(model, rank, number):
        x = batch(rank, number).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)
        (loss := slope.square().mean()).backward()
        return loss

    assert_matches(Layers, step, yafsdp.shard)


def equal_tokens_are_added_up_before_they_are_rounded():
    torch.manual_seed(0)
    model = nn.Embedding(4, 2)
    yafsdp.shard(model, param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    # In bfloat16, 256 + 1 is 256.
    model(torch.tensor([1] * 1000 + [3])).sum().backward()
    assert whole(model.weight.grad).tolist() == [[0, 0], [1000, 1000], [0, 0], [1, 1]]


def an_update_before_backward_is_refused():
    model = yafsdp.shard(nn.Linear(WIDTH, 2))
    loss = model(batch(0, 0).requires_grad_()).sum()
    with torch.no_grad():
        model.weight.mul_(2)
    with pytest.raises(yafsdp.ShardingError, match="weight changed between"):
        loss.backward()


def an_operator_calls_a_module_in_mid_graph():
    torch.manual_seed(0)
    inner, outer = nn.Linear(WIDTH, WIDTH).requires_grad_(False), nn.Sequential(nn.Linear(WIDTH, WIDTH))
    x = batch(dist.get_rank(), 0)
    expected = copy.deepcopy(outer)(inner(x)).detach()

    @torch.library.custom_op("tests::inner", mutates_args=())
    def call_inner(x: torch.Tensor) -> torch.Tensor:
        return inner(x)

    call_inner.register_fake(torch.empty_like)
    yafsdp.shard(inner), yafsdp.shard(outer)
    call = torch.compile(lambda x: outer(call_inner(x)), backend="yafsdp", options={"inductor": False})
    for _ in range(3):
        torch.testing.assert_close(call(x), expected)


def test_layers():
    run_cases(
        2,
        they_match_and_copy_no_weight,
        under_autocast,
        a_penalty_on_the_inputs_gradient,
        equal_tokens_are_added_up_before_they_are_rounded,
        an_update_before_backward_is_refused,
        an_operator_calls_a_module_in_mid_graph,
    )


def test_on_cuda_a_product_writes_a_wider_slot_in_one_kernel(monkeypatch):
    from torch._subclasses.fake_tensor import FakeTensorMode

    seen = []

    class Recording(FakeTensorMode):
        def dispatch(self, func, *args, **kwargs):
            if func.namespace == "aten" and not func.is_view:
                seen.append(func)
            return super().dispatch(func, *args, **kwargs) if func is not torch.ops.aten.mm.dtype_out else slot

    with Recording():
        slot, operand = torch.empty(4, 4, device="cuda"), torch.empty(4, 4, dtype=torch.bfloat16, device="cuda")
        player = SimpleNamespace(write=lambda *_: [slot], executor=SimpleNamespace(call=Call(None)))
        monkeypatch.setattr(operators, "active", [player])
        seen.clear()
        operators.write_matmul(None, [0], [0], operand, operand, False)
    assert seen == [torch.ops.aten.mm.dtype_out]
