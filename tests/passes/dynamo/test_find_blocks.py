"""A model's modules and its graph show the same blocks."""

import pytest
import torch
from torch import nn

from tests.harness import WIDTH, Block, Stack
from yafsdp_compile.passes.dynamo.find_blocks import find_block_modules, find_blocks
from yafsdp_compile.schedule.layout import Layout


class Other(Block):
    pass


def mixed():
    model = Stack(0)
    model.layers.extend(kind() for kind in (Block, Other) * 2)
    return model


@pytest.mark.parametrize(
    ("build", "names"),
    [
        (lambda: Stack(3), ["Block"] * 3),
        (lambda: Stack(1), []),
        (lambda: Stack(3, lambda: nn.Linear(WIDTH, WIDTH)), []),
        (mixed, ["Block", "Other"] * 2),
        (lambda: nn.Sequential(Stack(4), nn.Linear(3, WIDTH), Stack(4)), ["Block"] * 8),
    ],
)
def test_both_agree(build, names):
    model, found = build(), []

    def backend(module, inputs):
        given = zip(module.graph.find_nodes(op="placeholder"), inputs)
        weights = {node: Layout(one.shape, one.dtype, one.dtype, 1) for node, one in given if one.requires_grad}
        found.extend(block.name for block in find_blocks(module, weights))
        return module.forward

    torch.compiler.reset()
    torch.compile(model, backend=backend, fullgraph=True)(torch.ones(2, WIDTH))
    assert found == [type(block).__name__ for block in find_block_modules(model)] == names
