"""The nodes of Dynamo's graphs, and their example values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
import torch._dynamo
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.experimental.symbolic_shapes import (
    _constrain_range_for_size,
    compute_unbacked_bindings,
    free_unbacked_symbols,
    guard_float,
    statically_known_true,
)
from torch.fx.node import map_arg
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

enter_autocast, exit_autocast = torch.amp.autocast_mode._enter_autocast, torch.amp.autocast_mode._exit_autocast
KNOWN_STATE_CHANGES = enter_autocast, exit_autocast, torch._C._set_grad_enabled, torch._C._log_api_usage_once
# It adds no guard.
is_surely = statically_known_true


def keywords(node: Node) -> dict[str, Any]:
    """A node's keyword arguments. A Triton kernel and its constants are among them as places in tables."""
    given: dict[str, Any] = dict(node.kwargs)
    if "constant_args_idx" not in given:
        return given
    kernel: Any = kernel_side_table.get_kernel(given["kernel_idx"])
    # Each launch that names its warps gets a tuner of its own, which has nothing to choose.
    if len(getattr(kernel, "configs", ())) == 1:
        given["kernel_idx"] = id(kernel.fn), kernel.configs[0], kernel.restore_value, kernel.reset_to_zero
    return given | {"constant_args_idx": kernel_side_table.get_constant_args(given["constant_args_idx"])}


def is_checkpoint(node: Node) -> bool:
    """Its arguments are a subgraph, and then that graph's inputs."""
    return node.target is torch.ops.higher_order.tag_activation_checkpoint


def is_hook(node: Node) -> bool:
    """Whether it registers a hook on its first argument, which it returns."""
    return getattr(node.target, "namespace", None) == "higher_order" and node.target.name() == "register_hook"  # type: ignore[union-attr]


def chooses_attention_kernels(node: Node) -> bool:
    """Whether a node enters or leaves `sdpa_kernel`, or does the like."""
    return getattr(node.target, "__name__", "").startswith(("_sdpa_kernel", "_set_sdp_"))


def attention_kernel(operands: Sequence[Tensor], options: dict[str, Any], dtype: torch.dtype) -> Any:
    """The fused operator that `scaled_dot_product_attention` calls for these fake tensors in `dtype`, if any."""
    called = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            called.append(func)
            return func(*args, **kwargs or {})

    def cast(value: Tensor) -> Tensor:
        return value.to(dtype) if value.is_floating_point() else value

    with operands[0].fake_mode, torch.autocast(operands[0].device.type, enabled=False), torch.enable_grad():  # type: ignore[attr-defined]
        operands, options = tree_map_only(Tensor, cast, (operands, options))
        with Watching():
            torch.nn.functional.scaled_dot_product_attention(*operands, **options)
    fused = (func for func in called if func.__name__.startswith("_scaled_dot_product"))
    return next((func for func in fused if "math" not in func.__name__), None)


def maybe_written(node: Node) -> list[Tensor]:
    """Of a node's tensors, those that the graph may change in place. A Triton kernel leaves no trace of that."""
    is_kernel = "constant_args_idx" in node.kwargs
    values = tree_leaves([one.meta.get("example_value") for one in (node.all_input_nodes if is_kernel else [node])])
    plain = [value for value in values if type(value) is FakeTensor and value.layout == torch.strided]
    return [value for value in plain if is_kernel or value.is_inference() or value._version > 0]


def can_be_input(value: Any) -> bool:
    return isinstance(value, (Tensor, torch.SymInt, int)) and not free_unbacked_symbols(value)


def depends_on_data(value: Any) -> bool:
    return isinstance(value, Tensor) and bool(free_unbacked_symbols(value))


def is_surely_contiguous(value: Tensor) -> bool:
    """It adds no guard."""
    if value.layout != torch.strided or type(value) is not FakeTensor:
        return False
    expected: Any = 1
    for size, stride in zip(value.shape[::-1], value.stride()[::-1]):
        if not is_surely(size == 1) and not is_surely(stride == expected):
            return False
        expected = expected * size
    return True


def is_surely_dense(value: Tensor) -> bool:
    """Whether it is all of a contiguous tensor, in some order of dimensions. It adds no guard."""
    expected: Any = 1
    for dim in outermost_first(value)[::-1]:
        if not is_surely(value.shape[dim] == 1) and not is_surely(value.stride(dim) == expected):
            return False
        expected = expected * value.shape[dim]
    return is_surely(value.storage_offset() == 0)


def lie_alike(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors surely have the same device, sizes and strides. It adds no guard."""
    if (a.device, a.ndim) != (b.device, b.ndim):
        return False
    sizes = zip(a.shape, b.shape, a.stride(), b.stride())
    return all(is_surely(m == n) and (is_surely(m == 1) or is_surely(s == t)) for m, n, s, t in sizes)


def outermost_first(value: Tensor) -> list[int]:
    """The dimensions in the order of their strides. It adds no guard."""

    def guess(stride: Any) -> int:
        if isinstance(stride, int):
            return stride
        return int(stride.node.expr.xreplace(dict.fromkeys(stride.node.expr.free_symbols, 1 << 10)))

    return sorted(range(value.ndim), key=lambda dim: -guess(value.stride(dim)))


def expression(size: Any) -> Any:
    """A size as sympy's."""
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.sympify(size)


class SizeNodes:
    """Computes sizes at a graph's insertion point, from its inputs and other nodes that it is told of, by `key`."""

    def __init__(self, graph: Graph, key: str = "val") -> None:
        self._tracer, self._key, self._known = GraphAppendingTracer(graph), key, dict[Any, Node]()
        for node in graph.find_nodes(op="placeholder"):
            self.note(node)

    def note(self, node: Node) -> None:
        if isinstance(value := node.meta.get(self._key), torch.SymInt):
            self._known.setdefault(value.node.expr, node)

    def knows(self, size: Any) -> bool:
        return expression(size).free_symbols <= self._known.keys()

    def get(self, size: Any) -> Any:
        if not (formula := expression(size)).free_symbols:
            return int(formula)
        if formula not in self._known:
            symbols: Any = {symbol: Proxy(self._known[symbol], self._tracer) for symbol in formula.free_symbols}
            self._evaluate(node := sympy_interp(PythonReferenceAnalysis, symbols, formula).node)
            self._known[formula] = node
        return self._known[formula]

    def _evaluate(self, node: Any) -> Any:
        if self._key not in node.meta:
            node.meta[self._key] = node.target(*map_arg(node.args, self._evaluate))
        return node.meta[self._key]


def divided_up(size: Any, parts: int) -> Any:
    """The expression that `(size + parts - 1) // parts` has."""
    return FloorDiv(size + parts - 1, parts)


def is_or_becomes(size: Any, formula: Any) -> bool:
    """Whether a size equals an expression. If only the traced batch says so, a guard is added."""
    formula = expression(formula)
    if not isinstance(size, torch.SymInt) and not formula.free_symbols:
        return bool(size == formula)
    owner: Any = size.node if isinstance(size, torch.SymInt) else detect_fake_mode()
    return bool(owner.shape_env.evaluate_expr(sympy.Eq(expression(size), formula)))


def is_free(size: Any) -> bool:
    """Whether it is a symbol, and what has been traced holds for all of its values."""
    if not isinstance(size, torch.SymInt) or not (symbol := size.node.expr).is_Symbol:
        return False
    env: Any = size.node.shape_env
    asked = [one for one in (env.replace(guard.expr) for guard in env.guards) if symbol in one.free_symbols]
    # A guard that has narrowed a range is true within it, so they are checked against the widest.
    widest = {one: ValueRanges(2, int_oo) for guard in asked for one in guard.free_symbols}
    return all(bound_sympy(one, widest).lower == sympy.true for one in asked)


def unknown_size(like: Tensor, least: int = 2) -> Any:
    """A size of which only its `least` value is known, for a fake result.

    torch's `new_dynamic_size` needs a setting under which Dynamo would trace all such operators of the user's too.
    """
    size = like.fake_mode.shape_env.create_unbacked_symint()  # type: ignore[attr-defined]
    _constrain_range_for_size(size, min=least)
    return size


def callee(node: Node, args: Any) -> Any:
    return getattr(type(args[0]), str(node.target)) if node.op == "call_method" else node.target


def run_fake(node: Node, args: Any, kwargs: Any, mode: Any) -> Any:
    """Runs a node of Dynamo's on fake values. Sizes that depend on data get new symbols, which the node then binds."""
    with mode, enable_python_dispatcher():
        result = callee(node, args)(*args, **kwargs)
    if "unbacked_bindings" in node.meta:
        node.meta["unbacked_bindings"] = compute_unbacked_bindings(mode.shape_env, result)
    return result


def new_example(value: Any) -> Any:
    """For a value inside Dynamo's graph, one that a backend can take as an input."""
    if not isinstance(value, Tensor):
        return value
    mode = detect_fake_mode([value])
    assert mode is not None
    if type(value) is not FakeTensor or value.layout != torch.strided:
        return mode.from_tensor(value)
    with mode, torch.enable_grad():
        new = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
        # Autograd forbids writing to a leaf.
        return _Computed.apply(new, new.new_empty((), requires_grad=True)) if value.requires_grad else new


class _Computed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, leaf: Tensor) -> Tensor:
        ctx.mark_dirty(value)
        return value


def fixed_number(value: Any) -> int | float | None:
    """A number that `dynamic=True` has made a symbol of is guarded on."""
    if isinstance(value, (torch.SymInt, torch.SymFloat)) and value.node.hint is not None:
        return int(value) if isinstance(value, torch.SymInt) else guard_float(value)
    return value if type(value) in (int, float) else None


def free_sizes(module: GraphModule) -> list[torch.SymInt]:
    """The symbols among the graph's inputs that the size of any tensor depends on."""
    values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    sizes: Any = (size for value in values if isinstance(value, Tensor) for size in value.shape)
    symbols = {symbol for size in sizes if isinstance(size, torch.SymInt) for symbol in size.node.expr.free_symbols}
    given = (node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder"))
    found = {value.node.expr: value for value in given if isinstance(value, torch.SymInt) and value.node.hint}
    return [value for symbol, value in found.items() if symbol in symbols]


def fix_floats(module: GraphModule, wanted: Callable[[Node], bool]) -> None:
    """Makes constants of these floats among the graph's inputs, which `dynamic=True` has made symbols of."""
    for node in module.graph.find_nodes(op="call_method", target="item"):
        value = node.meta.get("example_value")
        if isinstance(value, torch.SymFloat) and value.node.hint is not None and wanted(node):
            number = guard_float(value)
            for user in list(node.users):
                user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda arg: number if arg is node else arg)  # noqa: B023
            module.graph.erase_node(node)
