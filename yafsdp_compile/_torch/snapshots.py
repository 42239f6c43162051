"""An ATen graph as plain data, which can be pickled, and compiled later for other sizes.

torch's own pickler keeps the sizes that the graph was traced with, and Inductor would guard on those.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import sympy
import torch
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.source import ConstantSource
from torch._dynamo.utils import get_metrics_context, preserve_rng_state
from torch._guards import TracingContext, tracing
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes

from yafsdp_compile._torch.caches import bypass

# The notes that Inductor reads, apart from flags.
_NOTES = (
    "val",
    "eager_input_vals",
    "unbacked_bindings",
    "original_aten",
    "original_output_strides",
    "user_visible_output_idxs",
)
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class _Part:
    """What the method `kind` of `_Builder` makes an object of."""

    kind: str
    fields: tuple[Any, ...]


class Snapshot:
    """`inputs` take the place of the values of the graph's first placeholders."""

    def __init__(self, module: GraphModule, inputs: Sequence[Any]) -> None:
        self._module, self._inputs = _describe(module), _describe(list(inputs))
        numbers = ((place, value.node.expr) for place, value in enumerate(inputs) if isinstance(value, _NUMBERS))
        # AOTAutograd gives a backward each of its symbols as an input.
        self._symbols = {symbol: place for place, symbol in numbers if isinstance(symbol, sympy.Symbol)}

    @contextlib.contextmanager
    def restored(self, args: Sequence[Any], donated: Sequence[int]) -> Iterator[tuple[GraphModule, list[Any], Any]]:
        """A context in which to compile it as a backward. Gives the graph, its inputs for the sizes in `args`, and a
        function that makes a guard of all that has been assumed of those sizes so far.
        """
        from torch._inductor import compile_fx  # noqa: F401  (importing registers operators)

        places = list(self._symbols.values())
        builder = _Builder({symbol: args[place] for symbol, place in self._symbols.items()})
        context = TracingContext(builder.mode)
        context.fw_metadata = SimpleNamespace(bw_donated_idxs=list(donated), static_input_indices=[])  # type: ignore[assignment]

        def guard() -> Callable[[Sequence[Any]], bool]:
            env, numbers = builder.env, list(builder.bound.values())
            free = {place: one for place, one in zip(places, numbers) if isinstance(one, torch.SymInt)}
            fixed = {place: one for place, one in zip(places, numbers) if place not in free}
            code = env.produce_guards_expression(list(free.values())) or "True"
            return lambda args: (
                all(args[place] == one for place, one in fixed.items())
                and env.evaluate_guards_expression(code, [args[place] for place in free])
            )

        with compile_lock, _disable_current_modes(), torch._C._DisableAutocast(), torch.no_grad():  # noqa: SIM117
            with preserve_rng_state(), get_metrics_context(), tracing(context):
                yield builder.build(self._module), builder.build(self._inputs), guard


def _describe(value: Any) -> Any:
    if isinstance(value, Node):
        return _Part("node", (value.name,))
    if isinstance(value, FakeTensor):
        geometry = list(value.shape), list(value.stride()), value.storage_offset()
        return _Part("tensor", (*_describe(geometry), value.dtype, value.device))
    if isinstance(value, _NUMBERS):
        return _Part("number", (type(value).__name__, value.node.expr))
    if isinstance(value, OpOverload):
        return _Part("operator", (value.namespace, *value.__name__.split(".")))
    if isinstance(value, HigherOrderOperator):
        return _Part("operator", ("higher_order", value.name()))
    if isinstance(value, GraphModule):
        targets = [node.target for node in value.graph.find_nodes(op="get_attr")]
        owned = {name: _describe(functools.reduce(getattr, name.split("."), value)) for name in targets}
        return _Part("module", (owned, list(map(_describe_node, value.graph.nodes))))
    return _map(_describe, value)


def _describe_node(node: Node) -> tuple[Any, ...]:
    notes = {key: one for key, one in node.meta.items() if key in _NOTES or isinstance(one, int)}
    kwargs: dict[str, Any] = dict(node.kwargs)
    if "constant_args_idx" in kwargs:
        kernel, constants = kwargs["kernel_idx"], kwargs["constant_args_idx"]
        kwargs["kernel_idx"] = _Part("kernel", (_Kernel(kernel_side_table.get_kernel(kernel)),))
        kwargs["constant_args_idx"] = _Part("constants", (kernel_side_table.get_constant_args(constants),))
    return node.op, node.name, *_describe((node.target, node.args, kwargs, notes))


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {function(key): function(one) for key, one in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map(function, value))
    return value


@dataclass
class _Kernel:
    """A Triton kernel, which is pickled by its name."""

    kernel: Any

    def __reduce__(self) -> Any:
        function = self.kernel
        while hasattr(function, "fn"):
            function = function.fn
        if getattr(sys.modules.get(function.__module__), function.__name__, None) is not self.kernel:
            bypass(f"The Triton kernel {function.__name__} cannot be found by its name.")
        return _find_kernel, (function.__module__, function.__name__)


def _find_kernel(module: str, name: str) -> _Kernel:
    return _Kernel(getattr(sys.modules[module], name))


class _Builder:
    """Makes the objects again in a fake mode of its own, where each of the old symbols has one of these `values`."""

    def __init__(self, values: dict[Any, Any]) -> None:
        self.env = ShapeEnv()
        self.mode = FakeTensorMode(shape_env=self.env, allow_non_fake_inputs=True)
        self.values, self.bound, self.nodes = values, dict(values), dict[str, Node]()
        self.renamed = {symbol: sympy.sympify(value) for symbol, value in values.items()}
        for symbol, value in values.items():
            if type(value) is int and value > 1:
                source = ConstantSource(symbol.name)
                new = self.renamed[symbol] = self.env.create_symbol(value, source, DimDynamic.DYNAMIC)
                self.bound[symbol] = self.env.create_symintnode(new, hint=value, source=source)

    def build(self, value: Any) -> Any:
        if isinstance(value, _Part):
            return getattr(self, value.kind)(*value.fields)
        return self._rename(value) if isinstance(value, sympy.Basic) else _map(self.build, value)

    def _rename(self, expression: Any) -> Any:
        # The others are sizes that depend on data which the graph itself computes.
        for symbol in expression.free_symbols - self.renamed.keys():
            with self.env.ignore_fresh_unbacked_symbols():
                new = self.env.create_unbacked_symint() if symbol.is_integer else self.env.create_unbacked_symfloat()
            self.renamed[symbol] = new.node.expr
        return expression.xreplace(self.renamed)

    def node(self, name: str) -> Node:
        return self.nodes[name]

    def number(self, kind: str, expression: Any) -> Any:
        new, hint = self._rename(expression), sympy.sympify(expression.xreplace(self.values))
        plain = {"SymInt": int, "SymFloat": float, "SymBool": bool}[kind]
        if not getattr(new, "free_symbols", None):
            return plain(new)
        if kind == "SymBool":
            return self.env.create_symboolnode(new)
        create: Any = self.env.create_symintnode if kind == "SymInt" else self.env.create_symfloatnode
        return create(new, hint=None if hint.free_symbols else plain(hint))

    def tensor(self, shape: Any, strides: Any, offset: Any, dtype: torch.dtype, device: torch.device) -> Any:
        shape, strides, offset = self.build((shape, strides, offset))
        with self.mode:
            if isinstance(offset, int) and not offset:
                return torch.empty_strided(shape, strides, dtype=dtype, device=device)
            length = offset + 1 + sum(size * stride for size, stride in zip(shape, strides))
            return torch.empty(length, dtype=dtype, device=device).as_strided(shape, strides, offset)

    def operator(self, *path: str) -> Any:
        return functools.reduce(getattr, path, torch.ops)

    def kernel(self, held: _Kernel) -> int:
        return kernel_side_table.add_kernel(held.kernel)

    def constants(self, values: dict[str, Any]) -> int:
        return kernel_side_table.add_constant_args(values)

    def module(self, owned: dict[str, Any], nodes: list[tuple[Any, ...]]) -> GraphModule:
        owned, graph = self.build(owned), Graph()
        for op, name, *rest in nodes:
            target, args, kwargs, notes = self.build(rest)
            self.nodes[name] = graph.create_node(op, target, args, kwargs, name)
            self.nodes[name].meta.update(notes)
        return GraphModule(owned, graph)
