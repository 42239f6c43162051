"""What we rely on in AOTAutograd's cache, and in the counts of a storage's users."""

import pickle

import pytest
import torch
from torch._functorch._aot_autograd import autograd_cache

from yafsdp_compile._torch import caches

HOLDERS = {
    "nothing": lambda x: None,
    "the tensor": lambda x: x,
    "a view": lambda x: x[1:],
    "an array": torch.Tensor.numpy,
    "the storage": torch.Tensor.untyped_storage,
    "another process": lambda x: x.share_memory_().ndim,
}


@pytest.mark.parametrize("name", HOLDERS)
def test_an_input_is_copied_exactly_if_something_holds_its_memory(name):
    inputs = [torch.arange(6.0).view(2, 3).t().clone()]
    held = HOLDERS[name](inputs[0])
    address = inputs[0].data_ptr()
    caches.make_own(inputs, 0)
    assert (inputs[0].data_ptr() == address) == (held is None)
    assert inputs[0].stride() == (1, 3) and inputs[0].t().flatten().tolist() == [*range(6)]


@pytest.mark.parametrize("retain", [False, True])
def test_donated_inputs_are_copied_if_the_graph_is_retained(retain):
    code = caches.Cache(None, lambda _, code: code).hold(None, lambda inputs: inputs[0].zero_())
    code.donated, saved, x = (0,), torch.ones(2), torch.ones((), requires_grad=True)
    x.register_hook(lambda _: code([saved]).sum())
    x.backward(retain_graph=retain)
    assert saved.any() == retain


@pytest.mark.parametrize("key", [None, "key"])
def test_the_cache_is_on_only_with_a_key(key):
    with torch._functorch.config.patch(enable_autograd_cache=True), caches.Cache(key, None).in_use():
        assert autograd_cache.should_use_local_autograd_cache() == (key is not None)


def test_a_damaged_entry_does_not_load():
    entry = pickle.dumps(caches.Cache("key", lambda _, code: code).hold("our value", "its code"))
    assert (pickle.loads(entry).value, pickle.loads(entry).code) == ("our value", "its code")
    with pytest.raises(pickle.UnpicklingError, match="damaged"):
        pickle.loads(entry.replace(b"our value", b"our valve"))
