"""What we rely on in autograd's engine, and in the nodes and graphs that AOTAutograd makes."""

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.autograd.graph import get_gradient_edge
from torch.testing._internal.two_tensor import TwoTensor

from yafsdp_compile._torch import autograd


def leaf():
    return nn.Parameter(torch.ones(2))


def watched(x, look, seen):
    """A function of `x`, in whose backward `look` runs."""
    y = x * 2
    y.register_hook(lambda _: seen.append(look()))
    return y.sum()


def test_each_backward_has_a_number_and_callbacks_at_its_end():
    x, seen = leaf(), []
    x.register_post_accumulate_grad_hook(lambda _: seen.append("accumulated"))

    def look():
        autograd.after_backward(lambda: seen.append("end"))
        return autograd.backward_id()

    for _ in range(2):
        watched(x, look, seen).backward()
    assert seen[1:3] == seen[4:] == ["accumulated", "end"]
    assert len({seen[0], seen[3], None}) == 3 and autograd.backward_id() is None


def test_a_backward_tells_where_its_gradients_go():
    x, other, seen = leaf(), leaf(), []
    branch = other * 2

    def loss():
        def look():
            return autograd.backward_fills_grads(), autograd.is_returned(x), autograd.will_run(branch.grad_fn)

        return watched(x, look, seen) + branch.sum()

    loss().backward(retain_graph=True)
    loss().backward(inputs=[x])
    torch.autograd.grad(loss(), [x])
    assert seen == [(True, False, True), (False, False, False), (False, True, False)]


def test_hooks_of_modules_and_parameters_are_told_from_others():
    layer, seen = nn.Linear(2, 2), []
    layer.register_full_backward_hook(lambda *_: seen.append(autograd.runs_parameter_hook()))
    layer.weight.register_post_accumulate_grad_hook(lambda _: seen.append(autograd.runs_parameter_hook()))
    watched(layer(leaf()), autograd.runs_parameter_hook, seen).backward()
    assert seen == [False, True, True]


@pytest.mark.parametrize("register", ["register_hook", "register_prehook"])
def test_hooks_on_accumulators_are_found(register):
    first, second = leaf(), leaf()
    node = (first * second).grad_fn
    assert autograd.hooked_successors(node) == autograd.hooked_successors(node) == []
    getattr(node.next_functions[1][0], register)(print)
    assert autograd.hooked_successors(node) == [1]


def test_every_kind_of_hook_is_copied():
    old, new, seen = leaf(), leaf(), []
    node = get_gradient_edge(old).node
    registers = old.register_hook, node.register_prehook, old.register_post_accumulate_grad_hook, node.register_hook
    for number, register in enumerate(registers):
        register(lambda *_, number=number: seen.append(number))
    autograd.copy_hooks(old, new)
    new.sum().backward()
    assert seen == [0, 1, 2, 3]


def test_a_node_can_be_made_to_run_last():
    order = []
    early, late = leaf() * 2, leaf() * 2
    early.register_hook(lambda _: order.append("early")), late.register_hook(lambda _: order.append("late"))
    autograd.run_as_number(late.grad_fn, 0)
    (early + late).sum().backward()
    assert order == ["early", "late"]


def compiled(function, *args, in_backward=lambda results: None):
    """Its outputs, its node, and a list that gets its backward graph."""
    graphs = []

    def backward(module, inputs):
        graphs.append(module.graph)
        return make_boxed_func(lambda *args: (in_backward(results := module(*args)), results)[1])

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=lambda module, _: make_boxed_func(module), bw_compiler=backward)
    first = autograd.next_node_number()
    outputs = torch.compile(function, backend=backend)(*args)
    return outputs, autograd.compiled_node(outputs, first), graphs


def test_the_compiled_node_and_its_gradients_are_found():
    def function(x):
        base = x.exp()
        return x.argmax(), x.sin(), x.view(-1), base[:1], base[1:]

    outputs, node, graphs = compiled(function, leaf())
    assert node is outputs[1].grad_fn is autograd.compiled_node(outputs[3:], 0)
    assert autograd.compiled_node(outputs, autograd.next_node_number()) is None
    assert autograd.tangent_positions(node) == [1, 5] and not autograd.has_subclass_tangents(node)
    outputs[1].sum().backward()
    (graph,) = graphs
    tangents, inputs = autograd.tangent_inputs(graph), graph.find_nodes(op="placeholder")
    assert [*map(autograd.output_place, tangents)] == [1, 3]
    assert [inputs[place].name for (place,) in tangents.values()] == ["tangents_1", "tangents_2"]
    assert autograd.subclass_parts(graph) == []


def test_a_subclass_may_lack_its_gradient_and_be_given_none():
    def withhold(results):
        autograd.withhold_gradients(results[2:])

    used, unused = (TwoTensor(torch.ones(2), torch.ones(2)).requires_grad_() for _ in range(2))
    outputs, node, graphs = compiled(lambda a, b: (a * 2, b * 3), used, unused, in_backward=withhold)
    assert autograd.has_subclass_tangents(node)
    missing = []
    node.set_materialize_grads(False)
    autograd.fill_subclass_gradients(node, outputs, lambda gradients: missing.extend(one is None for one in gradients))
    outputs[0].backward(TwoTensor(torch.ones(2), torch.ones(2)))
    assert missing == [False, True] and used.grad.a.tolist() == [2, 2] and unused.grad is None
    assert [*map(len, autograd.tangent_inputs(graphs[0]).values())] == [2, 2]
    assert autograd.subclass_parts(graphs[0]) == [0, 1, 2, 3]


def test_a_hook_comes_before_torch_refuses_a_double_backward():
    x = leaf()
    (y,), *_ = compiled(lambda x: (x.sin(),), x, in_backward=lambda _: autograd.before_double_backward({}.pop))
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    with pytest.raises(KeyError):
        slope.sum().backward()


def test_transforms_are_noticed():
    seen = []

    def function(x):
        seen.append((autograd.is_transformed(), autograd.may_hook_saved_tensors()))
        return x.sum()

    function(torch.ones(2))
    torch.func.grad(function)(torch.ones(2))
    with torch.autograd.forward_ad.dual_level():
        function(torch.ones(2))
    with torch.autograd.graph.save_on_cpu():
        function(torch.ones(2))
    assert seen == [(False, True), (True, False), (True, True), (False, False)]


def test_the_profiler_is_noticed():
    with torch.autograd.profiler.profile():
        assert autograd.profiler_enabled()
    assert not autograd.profiler_enabled()


def test_dynamos_graph_names_the_change_of_gradient_mode():
    def function(x):
        with torch.no_grad():
            return x + 1

    graphs = []
    torch.compile(function, backend=lambda module, _: graphs.append(module.graph) or module)(leaf())
    assert [node.args for node in graphs[0].nodes if node.target is autograd.set_grad_enabled] == [(False,), (True,)]
