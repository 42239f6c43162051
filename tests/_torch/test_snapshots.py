import inspect
import pickle
from pathlib import Path

import pytest
import torch
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table, triton_kernel_wrapper_mutation
from torch.fx import Graph, GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from yafsdp_compile._torch import snapshots


def stored(function, *inputs):
    module = make_fx(function, tracing_mode="symbolic")(*inputs)
    values = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    # As AOTAutograd does for a backward, the size is an input too.
    with module.graph.inserting_after(module.graph.find_nodes(op="placeholder")[-1]):
        module.graph.placeholder("rows").meta["val"] = rows = values[0].shape[0]
    return pickle.loads(pickle.dumps(snapshots.Snapshot(module, [*values, rows])))


def test_a_graph_comes_back_for_other_sizes_with_guards_of_its_own():
    def function(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (torch.cat([x, x])[1:] * 1,))

    x = torch.rand(9)
    with stored(function, torch.ones(5)).restored([x, 9], ()) as (module, (fake, rows), guard):
        (sliced,) = module.graph.find_nodes(op="call_function", target=torch.ops.aten.slice.Tensor)
        assert (sliced.meta["val"].shape[0].node.hint, sliced.meta["val"].storage_offset()) == (17, 1)
        assert fake.shape[0].node.expr == rows.node.expr and guard()([None, 100])
        assert rows < 20
        suits = guard()
    assert suits([None, 19]) and not suits([None, 20])
    torch.testing.assert_close(module(x, 9), function(x))


def test_a_size_that_depends_on_data_is_bound_again():
    with stored(lambda x: x.nonzero(), torch.ones(5)).restored([None, 9], ()) as (module, _, _):
        (node,) = module.graph.find_nodes(op="call_function", target=torch.ops.aten.nonzero.default)
        assert [*node.meta["unbacked_bindings"]] == [node.meta["val"].shape[0].node.expr]


def test_inductor_finds_the_donated_and_the_static_inputs():
    with stored(lambda x: x.sin(), torch.ones(5)).restored([None, 9], [0]):
        assert torch._inductor.utils.get_donated_idxs() == [0]
        assert torch._inductor.compile_fx.get_static_input_idxs(0) == []


@pytest.mark.parametrize("name", snapshots._NOTES)
def test_inductor_still_reads_each_note(name):
    files = (Path(torch.__file__).parent / "_inductor").glob("*.py")
    assert any(f'"{name}"' in file.read_text("utf-8") for file in files)


def kernel():
    """torch's table takes any object for a Triton kernel."""


def test_a_triton_kernel_is_found_by_its_name_and_not_its_number():
    numbers = {
        "kernel_idx": kernel_side_table.add_kernel(kernel),
        "constant_args_idx": kernel_side_table.add_constant_args({"BLOCK": 8}),
    }
    assert numbers.keys() <= inspect.signature(triton_kernel_wrapper_mutation.__call__).parameters.keys()
    graph = Graph()
    graph.output(graph.call_function(triton_kernel_wrapper_mutation, (), numbers))
    data = pickle.dumps(snapshots.Snapshot(GraphModule({}, graph), []))
    with pickle.loads(data).restored([], ()) as (module, _, _):
        node = next(iter(module.graph.nodes))
    assert (
        node.target is triton_kernel_wrapper_mutation
        and kernel_side_table.get_kernel(node.kwargs["kernel_idx"]) is kernel
    )
    assert node.kwargs["constant_args_idx"] != numbers["constant_args_idx"]
    assert kernel_side_table.get_constant_args(node.kwargs["constant_args_idx"]) == {"BLOCK": 8}
