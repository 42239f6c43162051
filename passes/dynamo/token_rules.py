"""Proves that a node of Dynamo's graph treats tokens one by one, from the ATen operators that it calls.

A rule gives the ways in which an operator can be cut. Each names, for every operand and then every result, the
dimension that is cut, or `None` for a tensor that stays whole. An operator without a rule cannot be cut.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile._torch.operators import Operation, tensors_in
from yafsdp_compile.passes.tokens import Tokens

Cut = Sequence[int | None]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Elementwise, though not tagged so.
_ELEMENTWISE = _names(
    """_conj _prelu_kernel _to_copy alias bernoulli binary_cross_entropy binary_cross_entropy_with_logits celu clone
    complex copy detach elu empty_like expand exponential fill floor_divide full_like gelu hardsigmoid hardswish
    hardtanh huber_loss leaky_relu lift_fresh log_sigmoid_forward masked_fill mish mse_loss native_dropout normal
    ones_like polar rand_like randn_like relu rsub silu smooth_l1_loss softplus uniform zero zeros_like __and__
    __or__ __iand__ __ior__"""
)
_FILLED = _names("""empty empty_strided full new_empty new_full new_ones new_zeros ones zeros""")
_RESHAPES = frozenset(["_reshape_alias", "_unsafe_view", "squeeze", "unsqueeze", "view"])
# These work along the dimensions that their argument `dim` names, and may drop or add those.
_ALONG = _names(
    """_log_softmax _safe_softmax _softmax all amax amin any argmax argmin cat cumprod cumsum flip gather glu
    linalg_vector_norm logcumsumexp logsumexp max mean min prod roll scatter scatter_add select slice
    sort split split_with_sizes stack std sum topk unbind unsafe_split var var_mean"""
)
# These work on the last two dimensions.
_ON_MATRICES = _names("""linalg_solve_triangular tril triu""")
_PRODUCTS: dict[str, list[Cut]] = {
    "mm": [(0, None, 0), (None, 1, 1)],
    "bmm": [(0, 0, 0), (1, None, 1), (None, 2, 2)],
    "nll_loss_forward": [(0, 0, 0)],
    "nll_loss2d_forward": [(0, 0, 0), (2, 1, 1), (3, 2, 2)],
}


@dataclass(frozen=True, eq=False)
class Recording:
    """What a node did with new tensors like its `inputs`."""

    inputs: Sequence[Tensor]
    operations: Sequence[Operation]
    result: Any

    @property
    def written(self) -> frozenset[int]:
        return frozenset(place for place, one in enumerate(self.inputs) if _torch.tensors.was_written(one))

    @functools.cached_property
    def read(self) -> frozenset[int]:
        """The inputs that give more than a dtype or a device."""
        operands = (one for step in self.operations if step.name not in _FILLED for one in step.operands)
        used = {*map(id, (*operands, *tensors_in(self.result)))}
        return frozenset(place for place, one in enumerate(self.inputs) if id(one) in used)

    @property
    def draws(self) -> list[Operation]:
        seeded = (one for one in self.operations if torch.Tag.nondeterministic_seeded in one.operator.tags)
        return [one for one in seeded if one.arguments.get("dropout_p") != 0]

    def follow(self, given: Mapping[int, Tokens]) -> list[Tokens | None] | None:
        """From the tokens of some inputs or results, by their places among both, finds those of all. Or nothing."""
        ends = [*self.inputs, *tensors_in(self.result)]
        found: dict[int, Tokens | None] = {}
        pending: list[tuple[Tensor, Tokens | None]] = [(ends[place], tokens) for place, tokens in given.items()]
        for tensor, tokens in pending:
            if id(tensor) in found:
                if found[id(tensor)] != tokens:
                    return None
                continue
            found[id(tensor)] = tokens
            if tokens is not None and not tokens.fits(tensor.shape):
                return None
            for operation in self.operations if tokens is not None else ():
                if (linked := _linked(operation, tensor, tokens)) is None:  # type: ignore[arg-type]
                    return None
                pending += linked
        # Each rank would make its own of a draw that several tokens share.
        if any(not found.get(id(one.results[0])) for one in self.draws):
            return None
        return [found.get(id(tensor)) for tensor in ends]


def _linked(operation: Operation, tensor: Tensor, tokens: Tokens) -> list[tuple[Tensor, Tokens | None]] | None:
    """What the operation's other tensors must then be."""
    name = operation.name
    # The first operand of `new_zeros` gives only a dtype, and `cat` skips an empty vector.
    operands = [] if name in _FILLED else [one for one in operation.operands if one.shape != (0,) or name != "cat"]
    tensors = [*operands, *operation.results]
    if (place := next((place for place, one in enumerate(tensors) if one is tensor), None)) is None:
        return []
    if name in _RESHAPES and tensors[0].itemsize == tensors[1].itemsize:
        other = tensors[1 - place]
        return [(other, new)] if (new := tokens.reshaped(tensor.shape, other.shape)) else None
    if name == "repeat" and (dim := tokens.dim + (1 - 2 * place) * (tensors[1].ndim - tensors[0].ndim)) >= 0:
        # Each copy along the tokens' own dimension is one more run of them.
        times = _torch.graphs.expression(operation.arguments["repeats"][tokens.dim if place else dim])
        outer = tokens.outer / times if place else tokens.outer * times
        return [(tensors[1 - place], replace(tokens, dim=dim, outer=outer))] if outer.is_integer else None
    cut = next((cut for cut in _cuts(operation, operands) if cut[place] == tokens.dim), None)
    if cut is None or (operands and all(dim is None for dim in cut[: len(operands)])):
        return None
    return [(one, None if dim is None else tokens.at(dim)) for one, dim in zip(tensors, cut)]


def _cuts(operation: Operation, operands: Sequence[Tensor]) -> Iterator[Cut]:
    name, given, results = operation.name, operation.arguments, operation.results
    tensors, first, result = [*operands, *results], [*operands, *results][0], results[0]
    if name in ("nll_loss_forward", "nll_loss2d_forward"):
        for scores, target, loss in _PRODUCTS[name] if given["reduction"] == 0 else ():
            yield scores, target, *[None] * (len(operands) - 2), loss, None
    elif name in _PRODUCTS:
        yield from _PRODUCTS[name]
    elif name in ("addmm", "baddbmm"):
        for cut in _PRODUCTS["mm" if name == "addmm" else "bmm"]:
            yield _broadcast(first, result, cut[-1]), *cut  # type: ignore[arg-type]
    elif name in ("permute", "transpose", "t"):
        swapped = {
            given.get("dim0", 0) % first.ndim: given.get("dim1", -1),
            given.get("dim1", -1) % first.ndim: given.get("dim0", 0),
        }
        order = given.get("dims") or [swapped.get(dim, dim) for dim in range(first.ndim)]
        yield from ((old % first.ndim, new) for new, old in enumerate(order))
    elif name == "embedding":
        is_plain = not given["scale_grad_by_freq"]
        yield from ((None, dim, dim) for dim in range(result.ndim - 1) if is_plain)
    elif name in ("index", "index_select") and len(operands) == 2 and operands[1].dtype in (torch.int32, torch.int64):
        along = given["dim"] % first.ndim if "dim" in given else [one is None for one in given["indices"]].index(False)
        yield from ((None, dim, along + dim) for dim in range(operands[1].ndim))
        yield from (
            (dim, None, dim + (dim > along) * (operands[1].ndim - 1)) for dim in range(first.ndim) if dim != along
        )
    elif name in ("native_layer_norm", "_fused_rms_norm"):
        for dim in range(first.ndim - len(given["normalized_shape"])):
            yield dim, *[None] * (len(operands) - 1), *[dim] * len(results)
    elif name == "constant_pad_nd":
        yield from ((dim, dim) for dim in range(first.ndim) if not any(given["pad"][2 * (first.ndim - 1 - dim) :][:2]))
    elif name in ("view_as_complex", "view_as_real"):
        yield from ((dim, dim) for dim in range(min(first.ndim, result.ndim)))
    elif name in _ON_MATRICES:
        yield from ([_broadcast(one, result, dim) for one in tensors] for dim in range(result.ndim - 2))
    elif name in _ALONG and (dims := given.get("dim", given.get("dims"))) not in (None, [], ()):
        count = max(one.ndim for one in tensors)
        along = {dim % count for dim in (dims if isinstance(dims, (list, tuple)) else [dims])}
        # These leave a dimension as it is, if it has the same size afterwards.
        along = set() if name == "slice" or (name == "cat" and len(operands) == 1) else along
        for dim in sorted({*range(count)} - along):
            yield [dim if one.ndim == count else dim - sum(other < dim for other in along) for one in tensors]
    elif name in _ELEMENTWISE | _FILLED or torch.Tag.pointwise in operation.operator.tags:
        yield from ([_broadcast(one, result, dim) for one in tensors] for dim in range(result.ndim))


def _broadcast(operand: Tensor, result: Tensor, dim: int) -> int | None:
    own = dim - result.ndim + operand.ndim
    return None if own < 0 or _torch.graphs.is_surely(operand.shape[own] == 1) else own
