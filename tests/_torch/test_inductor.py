"""What we rely on in AOTAutograd's and Inductor's settings and notes."""

import pytest
import torch
from torch._inductor import pattern_matcher
from torch.fx.experimental.proxy_tensor import make_fx

from yafsdp_compile._torch import inductor
from yafsdp_compile._torch.caches import Cache

aten = torch.ops.aten


def traced(function, *inputs, partition=inductor.min_cut_partition, patches=None, generate=None):
    """The function's result, and the code of its graphs. Without `generate`, they are interpreted."""
    cache, codes = Cache(None, lambda _, code: code), []

    def compile_graph(module, examples, **kwargs):
        code = generate(module, examples, **kwargs) if generate else lambda args: module(*args)
        codes.append(cache.hold(module, code))
        return codes[-1]

    def backend(module, examples):
        return inductor.trace_autograd(module, examples, partition, compile_graph, patches, cache)

    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True)(*inputs), codes


def two_products(x):
    return (x @ x).tanh() @ x


def test_backward_is_compiled_at_once_and_we_take_over_its_donations():
    result, (_, backward) = traced(two_products, torch.ones(3, 3, requires_grad=True))
    assert backward.donated
    result.sum().backward(retain_graph=True)


def test_backward_is_traced_outside_the_autocast_of_forward():
    def function(x):
        with torch.autocast("cpu", enabled=False):
            return x @ x

    with torch.autocast("cpu"):
        _, (_, backward) = traced(function, torch.ones(3, 3, requires_grad=True))
    products = backward.value.graph.find_nodes(op="call_function", target=aten.mm.default)
    assert {node.meta["val"].dtype for node in products} == {torch.float32}


def test_the_partitioner_recomputes_by_our_costs():
    priced = []

    def partition(joint, inputs, **kwargs):
        with inductor.saving_at_most(0.5, lambda node: priced.append(node.target) or 1.0):
            return inductor.min_cut_partition(joint, inputs, **kwargs)

    traced(lambda x: two_products(two_products(x)), torch.ones(8, 8, requires_grad=True), partition=partition)
    assert aten.mm.default in priced


def test_patterns_note_the_regions_between_mutations():
    graph = make_fx(lambda x: x.sin())(torch.ones(1)).graph
    pattern_matcher.compute_mutation_region_ids(graph)
    assert all("mutation_region_id" in node.meta for node in graph.nodes)


@torch.library.custom_op("test_inductor::clear", mutates_args=["tensors"])
def clear(tensors: list[torch.Tensor]) -> None:
    tensors[0].zero_()


@pytest.mark.inductor
def test_our_checks_see_that_a_lazy_read_comes_before_a_mutation():
    operator, seen = torch.ops.test_inductor.clear.default, {}

    def function(x):
        y = x * 2
        clear([x])
        return y + 1

    def note_kernels(graph, kernels):
        seen["kernels"] = [(kernel.operator, len(kernel.reads)) for kernel in kernels]

    patches = {"fx_graph_cache": False}
    for kind, check in (
        (inductor.GraphCheck, lambda one: seen.update(graph=one)),
        (inductor.KernelCheck, note_kernels),
    ):
        patches[kind.option] = kind(check, [__file__], None)
    inductor.finish_reads_before((operator,))

    def generate(module, inputs, **kwargs):
        return inductor.generate_code(module, inputs, patches, **kwargs)

    result, _ = traced(function, torch.ones(2), patches={}, generate=generate)
    assert result.tolist() == [3, 3] and seen["graph"].find_nodes(op="call_function", target=operator)
    assert seen["kernels"].index((operator, 1)) > 0
