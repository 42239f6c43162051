"""How Dynamo spells what our passes look for."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops import triton_kernel_wrap
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from yafsdp_compile._torch import graphs


def examined(function, examine, *inputs, **compiling):
    """What `examine` says of the graph, while it is being compiled."""
    found = []

    def backend(module, _):
        found.append(examine(module))
        module.recompile()
        return module.forward

    torch.compiler.reset()
    inputs = inputs or [torch.ones(1, 1, 3, 4, requires_grad=True)]
    torch.compile(function, backend=backend, fullgraph=True, **compiling)(*inputs)
    return found[0]


def nodes(function, is_wanted=lambda node: node.op.startswith("call")):
    return examined(function, lambda module: list(filter(is_wanted, module.graph.nodes)))


def test_modes_are_nodes():
    def function(x):
        with torch.autocast("cpu"), torch.no_grad():
            return x.sin()

    enter, off, _, on, leave = nodes(function)
    assert (enter.target, leave.target, leave.args) == (graphs.enter_autocast, graphs.exit_autocast, (enter,))
    assert off.target is on.target in graphs.KNOWN_STATE_CHANGES and (off.args, on.args) == ((False,), (True,))
    with torch.autocast(*enter.args):
        assert torch.is_autocast_enabled("cpu")


def test_a_checkpoint_takes_its_body_and_then_its_inputs():
    (node,) = nodes(lambda x: checkpoint(torch.sin, x, use_reentrant=False), graphs.is_checkpoint)
    assert [arg.op for arg in node.args] == ["get_attr", "placeholder"]


@pytest.mark.skipif(torch.__version__ < "2.16.0a0", reason="earlier releases may break the graph at a hook")
def test_a_hook_is_a_node_on_its_tensor():
    def function(x):
        (y := x.sin()).register_hook(lambda gradient: gradient * 2)
        return y.cos()

    (node,) = nodes(function, graphs.is_hook)
    assert node.args[0].target == "sin"


def test_a_choice_of_attention_kernels_shows():
    def function(x):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(x, x, x)

    assert nodes(function, graphs.chooses_attention_kernels)


def test_the_fused_attention_kernel_is_told_from_the_plain_one():
    with FakeTensorMode():
        x, narrow = torch.empty(1, 2, 3, 8), torch.empty(1, 2, 3, 4)
    assert "flash" in graphs.attention_kernel((x, x, x), {}, torch.float32).__name__
    assert graphs.attention_kernel((x, x, narrow), {}, torch.float32) is None


def test_a_write_shows_in_every_alias():
    def function(x):
        y = x.sin()
        y.view(-1).zero_()
        return y.cos()

    assert [node.target for node in nodes(function, graphs.maybe_written)] == ["sin", "view", "zero_"]


def test_a_triton_kernel_and_its_constants_are_places_in_tables():
    operator, table = triton_kernel_wrap.triton_kernel_wrapper_mutation, triton_kernel_wrap.kernel_side_table
    assert {"kernel_idx", "constant_args_idx"} <= {*inspect.signature(operator.__call__).parameters}

    class Tuner:
        fn, restore_value, reset_to_zero = print, [], []

        def __init__(self, *configs):
            self.configs = configs

    def keywords(tuner, block=8):
        places = {"kernel_idx": table.add_kernel(tuner), "constant_args_idx": table.add_constant_args({"BLOCK": block})}
        return graphs.keywords(torch.fx.Graph().call_function(operator, (), places))

    assert keywords(Tuner("a")) == keywords(Tuner("a")) != keywords(Tuner("b"))
    assert keywords(Tuner("a", "b")) != keywords(Tuner("a", "b")) and keywords(Tuner("a")) != keywords(Tuner("a"), 4)


def test_a_dynamic_float_can_be_fixed():
    def fix(module):
        (product,) = (node for node in module.graph.nodes if node.target == "mul")
        was_node = isinstance(product.args[1], torch.fx.Node)
        graphs.fix_floats(module, lambda node: True)
        return was_node, product.args[1]

    assert examined(lambda x, scale: x.mul(scale), fix, torch.ones(2), 0.25, dynamic=True) == (True, 0.25)


def test_a_node_that_runs_again_binds_its_new_size():
    def again(module):
        (node,) = (node for node in module.graph.nodes if node.target == "nonzero")
        source = node.args[0].meta["example_value"]
        result = graphs.run_fake(node, [source.clone()], {}, source.fake_mode)
        return [*node.meta["unbacked_bindings"]] == [graphs.expression(result.shape[0])], graphs.can_be_input(result)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert examined(lambda x: x.nonzero(), again, torch.ones(3)) == (True, False)
