"""Operators on uneven and empty shards against plain tensors, on torch's own samples. Optimizers, in all forms."""

import copy
import functools
import inspect
import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import yafsdp_compile as yafsdp
from tests.harness import new_mesh, whole
from tests.sharding.test_sharded_tensor import needs_operators
from yafsdp_compile.sharding.sharded_tensor import adopt
from yafsdp_compile.testing import run_ranks

pytestmark = needs_operators

# Those that code outside a forward is likely to apply to weights and gradients. The slow test takes all.
_USUAL = """
abs add addcdiv all amax any argmax cat clamp clone count_nonzero cumsum diagonal div dot eq flatten full_like
index_select isnan kthvalue lerp linalg.norm linalg.vector_norm logsumexp masked_fill max mean median min mm mul
narrow nn.functional.cosine_similarity nn.functional.l1_loss nn.functional.mse_loss nn.functional.normalize norm pow
prod reshape roll select softmax sort split squeeze stack std sub sum t topk trace tril unsqueeze var view where
zeros_like
"""
USUAL = _USUAL.split()
# They draw random numbers, leave memory as it was, ask about strides and storage, or take no tensor.
UNLIKE = ("empty", "rand", "dropout", "as_strided", "resize", "sparse", "bernoulli", "multinomial", "normal", "uniform")
UNLIKE += ("cauchy", "exponential", "geometric", "rrelu", "lowrank", "fractional", "attention", "jiterator", "item")


def outcome(function, arguments):
    first, args, kwargs = arguments
    try:
        result = function(first, *args, **kwargs)
        return [whole(one) if isinstance(one, torch.Tensor) else one for one in tree_leaves((result, first))]
    except Exception as error:
        return error


def wrong_samples(names, most):
    """A refusal is never silently wrong, but none of the usual operators may raise."""
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    mesh, wrong, compared = new_mesh(), [], 0

    def cut(dim, tensor):
        placements = [Shard(dim % tensor.ndim)] if tensor.ndim else None
        return adopt(distribute_tensor(tensor.clone(), mesh, placements, src_data_rank=None))

    for info in op_db:
        if not names(info.name) or not info.supports_dtype(torch.float32, "cpu"):
            continue
        torch.manual_seed(0)
        samples = [(one.input, one.args, one.kwargs) for one in info.sample_inputs("cpu", torch.float32)]
        samples = [
            one for one in samples if any(torch.is_tensor(t) and t.ndim and t.numel() for t in tree_leaves(one[0]))
        ]
        forms = filter(None, [info.op, info.inplace_variant])
        for (number, sample), function in itertools.product(enumerate(samples[:: len(samples) // most + 1]), forms):
            expected = outcome(function, tree_map_only(torch.Tensor, torch.clone, sample))
            if isinstance(expected, Exception):
                continue
            actual = outcome(function, tree_map_only(torch.Tensor, functools.partial(cut, -(number % 2)), sample))
            compared += 1
            try:
                if not isinstance(actual, Exception):
                    torch.testing.assert_close(actual, expected, equal_nan=True, rtol=1e-4, atol=1e-4)
                elif info.name in USUAL and function is info.op:
                    raise AssertionError(repr(actual))
            except AssertionError as error:
                wrong.append(f"{info.name} {info.variant_test_name}, sample {number}: {str(error)[:200]}")
    return compared, wrong


def is_comparable(name):
    return not any(part in name for part in UNLIKE)


@pytest.mark.parametrize(
    ("names", "most", "least"),
    [(USUAL.__contains__, 6, 300), pytest.param(is_comparable, 3, 1500, marks=pytest.mark.slow)],
    ids=["usual", "all"],
)
def test_operators_mean_what_they_do_on_whole_tensors(names, most, least):
    # The samples' usual sizes are 5, which 4 ranks divide unevenly, leaving the last with nothing, and 10 and 20.
    for compared, wrong in run_ranks(wrong_samples, 4, names, most, timeout=560):
        assert not wrong, "\n".join(wrong)
        assert compared > least


def chains_over_terms():
    """A sum or a norm has a term on each rank until something needs its value."""
    torch.manual_seed(0)
    model = nn.Linear(7, 3)
    plain, sharded = model.weight.detach().clone(), yafsdp.shard(model).weight.detach()
    firsts = torch.sum, torch.norm, lambda t: t.norm(1), lambda t: t.norm(torch.inf), torch.max, torch.mean
    seconds = [lambda x: x + 1, lambda x: 1 - x, lambda x: -2 * x, lambda x: 3 / x, lambda x: x * x, lambda x: x + x]
    seconds += [
        torch.neg,
        torch.abs,
        torch.Tensor.long,
        lambda x: x.add_(1),
        lambda x: x.mul_(-2),
        lambda x: x.clamp_(max=0),
    ]
    seconds += [
        lambda x: x.add_(x.clone()),
        lambda x: torch.stack([x, 2 * x]).sum(),
        lambda x: torch.stack([x, x]).norm(3),
    ]
    for first, second, rows in itertools.product(firsts, seconds, (3, 2)):
        ours = adopt(distribute_tensor(plain[:rows], sharded.device_mesh, [Shard(0)], src_data_rank=None))
        source = inspect.getsource(second) if inspect.isfunction(second) else second
        assert second(first(ours)).item() == pytest.approx(second(first(plain[:rows])).item(), abs=1e-5), (
            first,
            source,
        )


def test_chains_over_terms():
    run_ranks(chains_over_terms, 2)


def forms_of(kind):
    known = inspect.signature(kind).parameters
    forms = [{"foreach": False}, {"foreach": True}] if "foreach" in known else [{}]
    forms += [{"foreach": True, "amsgrad": True}] * ("amsgrad" in known)
    return forms + [{"fused": True}] * ("fused" in known)


def every_optimizer():
    """One weight is uneven, and one leaves a rank with nothing."""
    kinds = [kind for kind in vars(torch.optim).values() if inspect.isclass(kind) and kind is not torch.optim.Optimizer]
    wrong = []
    for kind, form in ((one, form) for one in kinds if one is not torch.optim.SparseAdam for form in forms_of(one)):
        torch.manual_seed(0)
        has_vectors = kind.__name__ != "Muon"
        plain = nn.Sequential(nn.Linear(7, 7, has_vectors), nn.Tanh(), nn.Linear(7, 1, has_vectors))
        model, x = yafsdp.shard(copy.deepcopy(plain), placement=lambda p: Shard(0)), torch.randn(5, 7)
        settings = {"lr": 0.02, **form} | {"SGD": {"momentum": 0.5}, "LBFGS": {"max_iter": 3}}.get(kind.__name__, {})
        try:
            for one in (plain, model):
                optimizer = kind(one.parameters(), **settings)

                def closure(one=one, optimizer=optimizer, x=x):
                    optimizer.zero_grad()
                    (loss := one(x).square().mean()).backward()
                    return loss

                for _ in range(3):
                    optimizer.step(closure)
            assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
            torch.testing.assert_close([*map(whole, model.parameters())], [*plain.parameters()], rtol=1e-4, atol=1e-6)
        except Exception as error:
            wrong.append(f"{kind.__name__} {form} on rank {dist.get_rank()}: {error!r:.300}")
    return len(kinds), wrong


def test_every_optimizer_of_torch_matches_one_process():
    for count, wrong in run_ranks(every_optimizer, 2):
        assert not wrong, "\n".join(wrong)
        assert count >= 15
