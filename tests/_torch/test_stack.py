"""What we rely on in `torch.compile`'s wrappers, in a module's call, and in Python's frames and bytecode."""

import copy
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.utils.checkpoint import checkpoint

from yafsdp_compile._torch import stack

X = torch.ones(2)


@pytest.fixture(autouse=True)
def scopes():
    stack.scope_compiled_calls()
    torch.compiler.reset()


def as_it_is(module, inputs, **arguments):
    return module.forward


class Probe(nn.Module):
    """It notes what `look` returns in its forward, outside any graph."""

    def __init__(self, look):
        super().__init__()
        self.seen = []
        self.note = torch.compiler.disable(lambda seen=self.seen: seen.append(look()))

    def forward(self, x):
        self.note()
        return x.sin()


class Twice(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(self.inner(x))


def wrapped(module, **settings):
    return torch.compile(module, backend=as_it_is, **settings)


def in_place(module, **settings):
    module.compile(backend=as_it_is, **settings)
    return module


def in_place_by_us(module, **settings):
    stack.compile_in_place(module, backend=as_it_is, **settings)
    return module


def as_wrapped(module, **settings):
    stack.compile_as_wrapped(wrapped(module, **settings))
    return module


WAYS = [wrapped, in_place, in_place_by_us, as_wrapped]


@pytest.mark.parametrize("is_torchs", [False, True])
@pytest.mark.parametrize("prepare", [*WAYS, lambda module: wrapped(module.forward)])
def test_a_compiled_call_knows_its_module_and_its_callers(prepare, is_torchs):
    probe = Probe(stack.compiled_calls)
    module = nn.Sequential(probe) if is_torchs else probe
    outer = Twice(prepare(module))
    outer(X)
    assert [(target, callers[0]) for ((target, callers),) in probe.seen] == [(module, outer)] * 2
    assert stack.compiled_calls() == []


def test_a_copy_of_a_wrapper_has_a_scope_too():
    clone = copy.deepcopy(wrapped(nn.Linear(2, 2)))
    assert stack.unwrap(clone) in stack.compiled_modules()


def test_another_thread_is_in_no_call():
    def elsewhere():
        found = []
        thread = threading.Thread(target=lambda: found.extend([stack.compiled_calls(), stack.module_calls()]))
        thread.start(), thread.join()
        return found

    wrapped(probe := Probe(elsewhere))(X)
    assert probe.seen == [[[], []]]


@pytest.mark.parametrize("prepare", [*WAYS, lambda module: wrapped(lambda x: module(x))])
def test_the_outermost_compiled_call_runs_a_callback_as_it_returns(prepare):
    events = []
    probe = Probe(lambda: events.append(stack.after_outermost_call(lambda: events.append("returns"))))
    prepare(Twice(probe))(X)
    assert events == [None, None, "returns", "returns"]


def test_an_exception_closes_the_scope_and_runs_no_callback():
    events = []
    with pytest.raises(KeyError):
        wrapped(Probe(lambda: (stack.after_outermost_call(lambda: events.append("returns")), {}["key"])))(X)
    assert not events and not stack.compiled_calls()


@pytest.mark.parametrize("prepare", [wrapped, in_place, lambda module: module])
def test_an_outermost_module_is_given_instead(prepare):
    probe = Probe(lambda: stack.after_outermost_call(pytest.fail))
    (outer := Twice(prepare(probe)))(X)
    assert probe.seen == [outer, outer]


@pytest.mark.parametrize("outer", [lambda inner: inner, lambda inner: lambda x: inner(x) + 1])
def test_dynamo_still_takes_a_scoped_function_for_a_compiled_one(outer):
    graphs = []
    inner = torch.compile(lambda x: x.sin(), backend=lambda *_: pytest.fail("It was not inlined."))
    torch.compile(outer(inner), backend=lambda module, _: graphs.append(module) or module, fullgraph=True)(X)
    assert len(graphs) == 1


def test_inductors_calls_are_left_alone():
    module = nn.Linear(2, 2)
    module.compile()
    assert module not in stack.compiled_modules()
    assert isinstance(stack.backend_of(module), torch._TorchCompileInductorWrapper)


@pytest.mark.parametrize("prepare", WAYS)
def test_a_module_tells_how_it_was_compiled(prepare):
    module = nn.Linear(2, 2)
    assert stack.backend_of(module) is None and stack.options_of(module) is None
    given = prepare(module, options={"key": 1})
    assert stack.backend_of(given) is as_it_is and stack.unwrap(given) is module
    assert stack.options_of(given) == stack.options_of(Twice(module)) == {"key": 1}
    assert [stack.plain_name(name) for name, _ in given.named_parameters()] == ["weight", "bias"]


def test_a_wrapper_that_is_gone_counts_no_longer():
    module = nn.Linear(2, 2)
    wrapper = wrapped(module)
    assert stack.compiled_modules()[module] == (as_it_is, {})
    del wrapper
    assert module not in stack.compiled_modules()


def test_torchs_own_modules_are_traced_in_place():
    graphs = []
    stack.compile_in_place(model := nn.Sequential(nn.ReLU()), backend=lambda module, _: graphs.append(module) or module)
    model(X)
    assert len(graphs) == 1


@pytest.mark.parametrize("prepare", [wrapped, in_place, lambda module: module])
def test_a_callback_comes_before_one_call(prepare):
    model, due, seen = prepare(Twice(nn.ReLU())), iter([False, True]), []
    backend = stack.backend_of(model)
    stack.before_one_call(model, due.__next__, seen.append)
    assert stack.backend_of(model) is backend
    for number in range(3):
        assert model(X * number).tolist() == [number] * 2
    assert [x.tolist() for x in seen] == [[1, 1]]


@pytest.mark.parametrize("prepare", [wrapped, in_place, lambda module: module])
def test_one_object_stands_for_each_outermost_call(prepare):
    model = prepare(Twice(probe := Probe(stack.outermost_call)))
    model(X), model(X)
    first, second, third, fourth = probe.seen
    assert first is second and third is fourth and first is not third
    assert stack.outermost_call() is not stack.outermost_call()


def test_a_call_that_was_looked_at_does_not_keep_its_batch():
    x = torch.ones(2)
    Twice(Probe(lambda: bool(stack.outermost_call() and stack.module_calls())))(x)
    batch, x = weakref.ref(x), None
    assert batch() is None


def state():
    return stack.model_is_running(), stack.watches_backward()


def test_forward_and_backward_are_told_from_other_code():
    probe, x = Probe(state), torch.ones(2, requires_grad=True)
    x.register_hook(lambda _: probe.note())
    probe.note()
    probe.forward(x)
    checkpoint(probe, x, use_reentrant=False).sum().backward()
    outside, forward, hook = (False, False), (True, False), (True, True)
    assert probe.seen == [outside, forward, forward, forward, hook]


class Layer:
    @property
    def passed_on(self):
        return self.weight

    def get(self):
        self.taken = stack.attribute_taken_next("get")
        return X

    weight = property(get)


@pytest.mark.parametrize(
    ("read", "taken"),
    [
        (lambda layer: layer.weight.shape, "shape"),
        (lambda layer: layer.weight.size(0), "size"),
        (lambda layer: layer.passed_on.dtype, "dtype"),
        (lambda layer: layer.weight * 2, None),
        (lambda layer: (weight := layer.weight).shape and weight, None),
        (lambda layer: layer.weight, None),
    ],
)
def test_the_bytecode_tells_which_attribute_is_taken(read, taken):
    layer = Layer()
    # Python specializes code that has run often.
    for _ in range(100):
        read(layer)
        assert layer.taken == taken


def test_hooks_are_found():
    module = nn.Linear(2, 2)
    handle = module.register_forward_hook(print)
    assert stack.forward_hooks(module) == {handle.id: print}
    assert not stack.has_composable_checkpoint(module)
    assert stack.has_composable_checkpoint(composable_checkpoint(module))
