"""What watching a call's ATen operators relies on."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from yafsdp_compile._torch import operators


def watched(function):
    with (mode := FakeTensorMode(shape_env=ShapeEnv())):
        x = torch.empty(3, 3)
    return operators.watch(function, [x], mode)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_composite_operator_is_taken_apart(mode):
    with mode():
        (x,), operations, result = watched(lambda x: F.linear(x, x).relu_())
    assert [one.name for one in operations] == ["t", "mm", "relu"]
    assert operations[1].operands[0] is x and operations[-1].results[0] is result


class Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2


def test_an_autograd_function_is_not_looked_into():
    assert watched(Custom.apply) is None


def test_the_schema_of_attention_has_the_names_and_defaults_that_passes_use():
    given = operators.by_name(torch.ops.aten.scaled_dot_product_attention.default, "qkv", {"scale": 2.0})
    assert list(given.items()) == [
        *(("query", "q"), ("key", "k"), ("value", "v"), ("attn_mask", None)),
        *(("dropout_p", 0.0), ("is_causal", False), ("scale", 2.0), ("enable_gqa", False)),
    ]
