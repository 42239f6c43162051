"""What we rely on in Dynamo. tests/backend/test_recompile_limit.py has the limit on recompiles."""

import contextlib
import gc
import logging

import pytest
import torch
from torch import nn
from torch._dynamo import convert_frame
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from yafsdp_compile._torch import dynamo

X = torch.ones(2)


class Backend:
    def __init__(self, look=lambda module: module):
        self.look, self.seen = look, []

    def __call__(self, module, inputs, **arguments):
        self.seen.append(self.look(module))
        return module.forward


@pytest.fixture(autouse=True)
def reset(monkeypatch):
    monkeypatch.setattr(convert_frame, "_compile", convert_frame._compile)
    torch.compiler.reset()


def test_a_context_surrounds_the_work_on_each_frame_of_one_backend():
    events = []
    ours, other = Backend(lambda _: events.append("backend")), Backend()

    @contextlib.contextmanager
    def context(variables, **arguments):
        events.append(([*variables], arguments, dynamo.dynamo_is_running()))
        yield
        events.append("end")

    run = torch.compile(lambda x: x + 1, backend=ours, options={"key": 1})
    dynamo.around_tracing(ours, context)
    torch.compiler.reset()
    run(X), run(X), torch.compile(lambda x: x + 2, backend=other)(X)
    assert events == [(["x"], {"options": {"key": 1}}, True), "backend", "end"]
    assert other.seen and not dynamo.dynamo_is_running()


def test_an_error_in_that_context_is_the_backends():
    dynamo.around_tracing(backend := Backend(), lambda _: {}["key"])
    with pytest.raises(BackendCompilerFailed, match="KeyError") as raised:
        torch.compile(lambda x: x + 1, backend=backend)(X)
    assert isinstance(raised.value.inner_exception, KeyError) and not backend.seen


def test_a_forward_like_torchs_own_is_traced_only_as_part_of_a_module():
    class Layer(nn.Module):
        @dynamo.like_torchs_own
        def forward(self, x):
            return x.sin()

    layer, backend = Layer(), Backend()

    def skipped(x):
        return layer(x)

    dynamo.skip_code(skipped.__code__)
    torch.compile(skipped, backend=backend)(X)
    assert not backend.seen
    torch.compile(layer, backend=backend)(X)
    assert len(backend.seen) == 1


def test_nothing_is_traced_below_a_function_that_is_never_traced():
    def inner(x):
        return x.sin()

    def hook(gradient):
        return inner(gradient)

    def traces():
        (x := torch.ones((), requires_grad=True)).register_hook(hook)
        torch.compile(lambda: x.backward(), backend=(backend := Backend()))()
        return any("sin" in module.code for module in backend.seen)

    assert traces()
    torch.compiler.reset()
    dynamo.never_traced(hook)
    assert not traces()


propagating = []


@torch.compiler.allow_in_graph
def weight_of(parameter):
    propagating.append(dynamo.dynamo_is_propagating())
    return parameter * 1


def test_a_marker_knows_when_dynamo_calls_it():
    propagating.clear()
    torch.compile(lambda x: weight_of(x), backend=Backend())(X)
    assert propagating == [True, False]


def weights_as_parameters():
    return dynamo.weights_as_parameters(lambda node: node.args[0] if node.target is weight_of else None)


def test_a_weight_has_its_parameters_attributes_with_their_guards():
    def read(parameter):
        weight = weight_of(parameter)
        weight.was_read = True
        return weight * getattr(weight, "gain", 1) + 10 * hasattr(weight, "flag")

    parameter, run = nn.Parameter(torch.ones(())), torch.compile(read, backend=Backend(), fullgraph=True)
    with weights_as_parameters():
        for attributes, expected in [({}, 1), ({"gain": 2}, 2), ({"gain": 3, "flag": None}, 13)]:
            vars(parameter).update(attributes)
            assert run(parameter) == expected
    assert parameter.was_read


def test_the_graph_breaks_at_a_weights_gradient_and_at_no_other():
    parameter = nn.Parameter(torch.ones(()))
    parameter.grad = torch.tensor(2.0)
    with weights_as_parameters():
        assert torch.compile(lambda p: weight_of(p) * p.grad, backend=Backend(), fullgraph=True)(parameter) == 2
        with pytest.raises(torch._dynamo.exc.Unsupported, match=r"A weight's \.grad is read"):
            torch.compile(lambda p: weight_of(p).grad is None, backend=Backend(), fullgraph=True)(parameter)


def test_a_marker_turns_the_fallback_off_and_we_turn_it_on():
    def look(_):
        output = InstructionTranslator.current_tx().output
        before = output.has_user_defined_allowed_in_graph
        dynamo.allow_fallback()
        return before, output.has_user_defined_allowed_in_graph

    torch.compile(lambda x: weight_of(x), backend=(backend := Backend(look)))(X)
    assert backend.seen == [(True, False)]


@pytest.mark.parametrize("dynamic", [None, False, True])
def test_a_backend_can_tell_that_sizes_start_dynamic(dynamic):
    backend = Backend(lambda _: dynamo.sizes_start_dynamic())
    torch.compile(lambda x: x + 1, backend=backend, dynamic=dynamic)(X)
    assert backend.seen == [bool(dynamic)]


def test_graphs_are_forgotten_but_not_which_sizes_vary():
    backend = Backend(lambda module: len(module.graph.find_nodes(op="placeholder")))
    run = torch.compile(lambda x: x + 1, backend=backend)
    run(torch.ones(2)), run(torch.ones(3)), run(torch.ones(4))
    dynamo.forget_graphs()
    run(torch.ones(2))
    assert backend.seen == [1, 2, 2]


def test_a_backend_may_change_the_inputs_of_a_detached_graph():
    def backend(module, inputs):
        graph = dynamo.detach_dynamo_graph(module)
        (old,) = graph.find_nodes(op="placeholder")
        old.replace_all_uses_with(new := dynamo.add_dynamo_input(module, "other", old.meta["example_value"]))
        assert old._dynamo_source is not None and new._dynamo_source is None
        graph.erase_node(old)
        module.recompile()
        return lambda x: module(x * 5)

    assert torch.compile(lambda x: x + 1, backend=backend)(X).tolist() == [6, 6]


def test_a_first_hook_is_noticed():
    model = nn.Sequential(nn.ReLU())
    run = torch.compile(model, backend=Backend())
    with dynamo.tracing_modules(side_effects=False):
        run(X)
    model[0].register_forward_hook(lambda module, args, output: output * 2)
    assert run(X).tolist() == [2, 2]


def test_a_checkpoint_with_side_effects_is_traced_if_asked():
    calls, x = [], torch.ones(2, requires_grad=True)

    def region(x):
        calls.append(1)
        return x.sin()

    run = torch.compile(lambda x: checkpoint(region, x, use_reentrant=False), backend=Backend(), fullgraph=True)
    with dynamo.tracing_modules(side_effects=False), pytest.raises(torch._dynamo.exc.TorchDynamoException):
        run(x)
    with dynamo.tracing_modules(side_effects=True):
        run(x).sum().backward()
    assert calls == [1]


def test_hooks_for_saved_tensors_can_be_left_out():
    saved, x = [], torch.ones(2, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, print):
        with dynamo.without_saving_hooks():
            x.sin()
        assert not saved
        x.sin()
    assert saved


def test_quick_tracing_leaves_nothing_behind():
    before = gc.get_threshold()
    with dynamo.quick_tracing():
        assert torch.compile(lambda a, b: a + b, backend=Backend())(X, X).tolist() == [2, 2]
    assert gc.get_threshold() == before


def test_real_tensors_can_be_made_while_tracing():
    with FakeTensorMode(), torch.inference_mode(), dynamo.real_tensors():
        made = torch.ones(1)
    assert type(made) is torch.Tensor and not made.is_inference()


def test_a_later_trace_has_the_same_fake_mode():
    backend = Backend(lambda _: (dynamo.later_tracing(), TracingContext.get().fake_mode))
    torch.compile(lambda x: x + 1, backend=backend)(X)
    ((later, mode),) = backend.seen
    with later():
        assert dynamo.detect_fake_mode() is mode


def test_an_artifact_reaches_the_trace_log(monkeypatch):
    records, handler = [], logging.Handler()
    handler.emit = records.append
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [handler])
    dynamo.log_artifact("ours", lambda: "text")
    assert (records[-1].metadata["artifact"]["name"], records[-1].payload) == ("ours", "text")
