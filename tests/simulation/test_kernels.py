import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from yafsdp_compile import explain
from yafsdp_compile.llama import Llama, LlamaShape
from yafsdp_compile.simulation.kernels import find_kernels


def kernels_of(function, *inputs, mode="fake"):
    return find_kernels(make_fx(function, tracing_mode=mode)(*inputs).graph, backward=False).kernels


def counted(function, *inputs):
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        function(*inputs)
    return counter.get_total_flops()


def test_flops_of_a_training_step_agree_with_torchs_counter():
    shape = LlamaShape(width=32, layers=1, heads=4, kv_heads=2, mlp=48, vocabulary=64)
    model, tokens = Llama(shape), torch.zeros(2, 8, dtype=torch.int64)
    graphs = explain(model, tokens, tokens, world_size=2, options={"inductor": False}).regions[0].graphs
    kernels = [k for name, part in graphs.modules.items() for k in find_kernels(part.graph, name == "backward").kernels]
    # torch counts 6 full products of scores. A fused kernel does 7, and the causal mask skips half of each.
    product = 2 * 2 * 8 * 8 * shape.width
    assert sum(kernel.flops for kernel in kernels if kernel.attention) == 7 * product / 2
    expected = counted(lambda: model(tokens, tokens).backward()) - 6 * product
    assert sum(kernel.flops for kernel in kernels if not kernel.attention) == expected


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.conv2d, [(2, 3, 9, 9), (4, 3, 3, 3)]),
        (torch.bmm, [(2, 3, 5), (2, 5, 7)]),
        (F.scaled_dot_product_attention, [(1, 2, 4, 8), (1, 2, 6, 8), (1, 2, 6, 8)]),
    ],
)
def test_flops_of_one_operator_agree_with_torchs_counter(function, shapes):
    inputs = [torch.ones(shape) for shape in shapes]
    assert sum(kernel.flops for kernel in kernels_of(lambda *x: function(*x), *inputs)) == counted(function, *inputs)


def test_each_token_meets_one_expert():
    tokens, experts = torch.ones(32, 16, dtype=torch.bfloat16), torch.ones(4, 16, 8, dtype=torch.bfloat16)
    ends = torch.tensor([8, 16, 24, 32], dtype=torch.int32)
    kernels = kernels_of(lambda a, b, offs: F.grouped_mm(a, b, offs=offs), tokens, experts, ends)
    assert sum(kernel.flops for kernel in kernels) == counted(torch.mm, tokens, experts[0])


def test_dynamic_sizes_are_evaluated_without_a_guard():
    module = make_fx(lambda x, w: torch.cat([x, x]) @ w, tracing_mode="symbolic")(torch.ones(5, 3), torch.ones(3, 7))
    shape_env = next(iter(module.graph.nodes)).meta["val"].fake_mode.shape_env
    guards = len(shape_env.guards)
    product = find_kernels(module.graph, backward=False).kernels[-1]
    assert (product.flops, product.moved) == (2 * 10 * 3 * 7, 4 * (10 * 3 + 3 * 7 + 10 * 7))
    assert len(shape_env.guards) == guards


def test_a_chain_of_elementwise_operators_is_one_kernel_that_stores_only_its_result():
    (kernel,) = kernels_of(lambda x, y: (x.sin() * y + x).relu(), torch.ones(100), torch.ones(100))
    assert (kernel.moved, kernel.allocated) == (3 * 400, 400)


def test_a_lookup_reads_only_its_rows():
    (kernel,) = kernels_of(
        lambda i, table: F.embedding(i, table), torch.zeros(3, dtype=torch.int64), torch.ones(999, 8)
    )
    assert kernel.moved == 3 * 8 + 2 * (3 * 8 * 4)
