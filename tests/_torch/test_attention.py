"""What we rely on in torch's attention kernels, and in calling them inside an operator."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

from yafsdp_compile._torch import attention


def test_the_cpus_kernel_gives_the_logarithms_that_its_backward_takes():
    operands = query, key, _ = [torch.randn(1, 2, 5, 4, requires_grad=True) for _ in range(3)]
    expected, upstream = F.scaled_dot_product_attention(*operands, scale=0.3), torch.randn(1, 2, 5, 4)
    result, norms = attention.cpu_forward(*operands, 0.0, False, scale=0.3)
    torch.testing.assert_close((result, norms), (expected, (query @ key.mT * 0.3).logsumexp(-1)))
    gradients = attention.cpu_backward(upstream, *operands, result, norms, 0.0, False, scale=0.3)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, operands, upstream))


@torch.library.custom_op("test_attention::slope", mutates_args=())
def slope(x: torch.Tensor) -> torch.Tensor:
    with attention.outside_operator(), torch.enable_grad():
        leaf = x.clone().requires_grad_()
        return torch.autograd.grad(leaf.sin().sum(), leaf)[0]


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_autograd_works_within_an_operator(mode):
    with mode():
        torch.testing.assert_close(slope(x := torch.randn(3)), x.cos())


def inputs_of_graphs(function, *calls):
    """The kinds of inputs that each graph takes."""
    found = []

    def backend(module, inputs):
        found.append([type(one).__name__ for one in inputs])
        return module.forward

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        for arguments in calls:
            function(*arguments)
    return found


def test_a_kernel_keeps_its_numbers_constant_past_the_usual_limit():
    calls = [(torch.ones(2), count, count / 7) for count in range(2, 12)]
    assert inputs_of_graphs(attention.compiled_kernel(lambda x, a, b: x * a + b), *calls) == [["Tensor"]] * 10


def test_a_pattern_makes_a_keyword_dynamic_from_the_start():
    function = torch.compile(lambda x, given: x * given["longest"], backend="eager")
    with attention.also_dynamic(r".*\['longest'\]$"):
        (inputs,) = inputs_of_graphs(function, *((torch.ones(2), {"longest": size}) for size in (5, 7)))
    assert "SymInt" in inputs
