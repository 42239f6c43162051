"""What we rely on in the private parts of tensors, modules and operators."""

import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing._internal.two_tensor import TwoTensor

from yafsdp_compile._torch import tensors

aten = torch.ops.aten


def test_a_modules_tables_are_its_own_and_can_be_changed():
    model = nn.Sequential(norm := nn.BatchNorm1d(2))
    norm.register_buffer("scratch", torch.ones(1), persistent=False)
    assert vars(model)[tensors.CHILDREN] is tensors.children(model) == {"0": norm}
    assert vars(norm)[tensors.PARAMETERS] is tensors.own_parameters(norm)
    tensors.own_parameters(norm)["weight"] = weight = nn.Parameter(torch.zeros(2))
    tensors.own_buffers(norm)["scratch"] = buffer = torch.zeros(1)
    assert norm.weight is weight and norm.scratch is buffer
    assert tensors.is_persistent(norm, "running_mean") and not tensors.is_persistent(norm, "scratch")


def test_wrappers_keep_their_modules_under_these_names():
    wrappers = torch.compile(nn.ReLU(), backend="eager"), checkpoint_wrapper(nn.ReLU())
    assert tuple(name for one in wrappers for name, _ in one.named_children()) == tensors.WRAPPED_MODULE_NAMES


def test_an_rnn_lets_go_of_its_old_weights():
    rnn = nn.LSTM(2, 2)
    old = weakref.ref(rnn.weight_ih_l0)
    tensors.own_parameters(rnn)["weight_ih_l0"] = new = nn.Parameter(torch.zeros(8, 2))
    assert old() is not None
    tensors.refresh_rnn(rnn)
    assert old() is None and rnn._flat_weights[0] is new


def test_torchs_notes_on_a_parameter_are_not_the_users():
    pair = TwoTensor(torch.ones(2), torch.ones(2))
    parameter = nn.Parameter(pair)
    assert tensors.is_marked_parameter(parameter) and not tensors.is_marked_parameter(pair)
    assert tensors.wraps_others(pair) and not tensors.wraps_others(pair.a)
    torch._dynamo.mark_dynamic(parameter, 0)
    torch._dynamo.mark_static_address(parameter)
    parameter.gain = 2
    added = vars(parameter).keys() - vars(pair).keys()
    assert [name for name in added if tensors.is_users_attribute(TwoTensor, name)] == ["gain"]


def test_a_version_counts_writes_through_views_but_not_through_data():
    x = torch.zeros(4)
    counter = tensors.version_counter(x)
    x.data.add_(1)
    assert not tensors.was_written(x) and not tensors.has_aliases(x)
    x[:2].add_(1)
    assert tensors.was_written(x) and tensors.versions([x, counter, None]) == [1, 1, -1]
    with torch.inference_mode():
        assert tensors.version(torch.ones(1).add_(1)) == 0


@pytest.mark.parametrize("alias", [torch.Tensor.detach, lambda x: x.data, lambda x: x[1:]])
def test_each_alias_is_one_more_user_of_the_storage(alias):
    x = torch.zeros(4)
    alone, view = tensors.storage_users(x), alias(x)
    assert tensors.storage_users(x) == alone + 1 and tensors.has_aliases(x)
    assert tensors.storage_id(view) == tensors.storage_id(x) != tensors.storage_id(x.clone())
    del view
    assert not tensors.has_aliases(x)


def test_a_sparse_tensor_has_no_storage():
    assert tensors.has_storage(torch.ones(1)) and not tensors.has_storage(torch.ones(1).to_sparse())


def test_an_operator_tells_what_it_writes_to():
    a, b, c = torch.ones(3).unbind()
    assert tensors.is_operator(aten.add.Tensor) and not tensors.is_operator(torch.add)
    assert tensors.schema(aten.add_.Tensor).is_mutable
    for operator, args, kwargs, written in [
        (aten.add.Tensor, (a, b), {}, []),
        (aten.add_.Tensor, (a, b), {}, [a]),
        (aten.add.out, (a, b), {"out": c}, [c]),
        (aten._foreach_mul_.Scalar, ([a, b], 2), {}, [a, b]),
        (aten.unsqueeze_.default, (a, 0), {}, []),
    ]:
        assert [*map(id, tensors.written_by(operator, args, kwargs))] == [*map(id, written)]


def test_unflattened_tensors_are_views():
    parts = [torch.ones(2, 3), torch.zeros(1)]
    flat = tensors.flatten(parts)
    views = tensors.unflatten(flat, parts)
    flat.add_(1)
    torch.testing.assert_close(list(views), [part + 1 for part in parts])


def test_hooks_on_parameters_are_seen_and_can_be_muted():
    plain, before, after, seen = *(nn.Parameter(torch.ones(1)) for _ in range(3)), []
    before.register_hook(print)
    hooks = [lambda _: seen.append("muted"), lambda _: seen.append("kept")]
    for hook in hooks:
        after.register_post_accumulate_grad_hook(hook)
    assert tensors.are_watched([plain, before, after, plain * 2]) == [False, True, True, True]
    with tensors.only_accumulation_hooks(after, lambda hook: hook is hooks[1]):
        after.sum().backward()
    assert seen == ["kept"] and [*tensors.accumulation_hooks(after)] == hooks


def test_a_meta_parameter_gets_data_and_keeps_its_attributes_references_and_hooks():
    parameter, value, seen = nn.Parameter(torch.empty(2, device="meta")), nn.Parameter(torch.ones(2)), []
    parameter.gain, reference = 2, weakref.ref(parameter)
    parameter.register_hook(lambda _: seen.append("before"))
    parameter.register_post_accumulate_grad_hook(lambda _: seen.append("after"))
    assert not tensors.can_set_data(parameter, value) and tensors.can_set_data(value, value.double())
    tensors.become(parameter, value)
    parameter.sum().backward()
    assert parameter.tolist() == parameter.grad.tolist() == [1, 1]
    assert parameter.gain == 2 and reference() is parameter and seen == ["before", "after"]


def test_a_tensor_without_storage_describes_itself_with_no_dispatch():
    class Empty(torch.Tensor):
        __torch_function__ = tensors.no_torch_function

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            raise KeyError(func)

    empty = tensors.without_storage(Empty, (2, 3), torch.bfloat16, torch.device("cpu"))
    assert (empty.shape, empty.dtype, empty.is_cpu, empty.numel()) == ((2, 3), torch.bfloat16, True, 6)
    with pytest.raises(KeyError):
        empty + 1


def test_a_subclass_can_call_the_plain_methods():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            raise KeyError(func.__self__.__name__)

    x = torch.ones(2).as_subclass(Refusing)
    with pytest.raises(KeyError, match="shape"):
        len(x.shape)
    with tensors.plain_tensor_methods():
        assert x.shape == (2,)


def test_we_know_when_only_a_holder_refers_to_a_tensor():
    holder = SimpleNamespace(tensor=torch.ones(3))
    assert not tensors.is_held_elsewhere(holder)
    for refer in (lambda one: one, lambda one: one[1:], lambda one: one.data):
        other = refer(holder.tensor)
        assert tensors.is_held_elsewhere(holder)
        del other
        assert not tensors.is_held_elsewhere(holder)
