"""Dynamo while it traces: its variables, the sources that they came from, its guards and its unfinished graph."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._dynamo import variables
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.variables.builder import VariableBuilder, handle_traced_output
from torch._dynamo.variables.nn_module import record_nn_module_stack
from torch._guards import Guard, Source
from torch.fx import GraphModule, Node, Proxy

# Takes the translator, the module's variable, the variables of `(args, kwargs)`, and what traces the call as usual.
ModuleCall = Callable[["Translator", Any, Any, Callable[[], Any]], Any]

_PLAIN = (int, float, str, type(None))


class Unknown(Exception):
    """Dynamo holds something that cannot be compared or copied."""


@contextlib.contextmanager
def around_calls(modules: set[int], handler: ModuleCall) -> Iterator[None]:
    """A context in which the handler answers calls of the modules with these ids, outside higher-order operators."""
    usual = variables.UnspecializedNNModuleVariable.call_function

    def call_function(module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if id(module.value) not in modules or module.source is None or tx.output.current_tracer.parent is not None:
            return usual(module, tx, args, kwargs)
        return handler(Translator(tx), module, (list(args), kwargs), lambda: usual(module, tx, args, kwargs))

    with mock.patch.object(variables.UnspecializedNNModuleVariable, "call_function", call_function):
        yield


def mover(old: Any, new: Any) -> Callable[[Any], Any]:
    """What gives for a source the same path from another root."""

    @functools.cache
    def move(source: Any) -> Any:
        if source == old:
            return new
        fields = {one.name: getattr(source, one.name) for one in dataclasses.fields(source) if one.init}
        moved = {name: move(one) for name, one in fields.items() if isinstance(one, Source)}
        return dataclasses.replace(source, **moved) if moved else source

    return move


def is_below(source: Any, root: Any) -> bool:
    while source is not None and source != root:
        source = getattr(source, "base", None)
    return source is not None


def source_of(node: Node) -> Any:
    return getattr(node.meta.get("grapharg"), "source", None) if node.op == "placeholder" else None


class Translator:
    """The frame that is being traced."""

    def __init__(self, tx: Any) -> None:
        self.tx, self.output, self.graph = tx, tx.output, tx.output.graph

    @property
    def attributes(self) -> Any:
        """What the graph's `get_attr` nodes read."""
        return types.SimpleNamespace(**self.output.nn_modules)

    def flatten(self, variable: Any, leaves: list[Any] | None = None, depth: int = 0) -> object:
        """A value that is equal for equal variables. With `leaves`, tensors go there, and count by their places."""
        if depth > 16:
            raise Unknown
        flatten = functools.partial(self.flatten, leaves=leaves, depth=depth + 1)
        if isinstance(variable, (tuple, list)):
            return tuple(map(flatten, variable))
        if isinstance(variable, dict):
            return tuple((key, flatten(value)) for key, value in variable.items())
        if not variable.is_realized():
            # Nothing has looked at it yet, and looking would guard it.
            return id(variable)
        variable = variable.realize()
        kind, pending = type(variable), self.output.side_effects.store_attr_mutations.get(variable, {})
        if isinstance(variable, variables.ConstantVariable):
            return type(variable.value), repr(variable.value)
        if isinstance(variable, (variables.TensorVariable, variables.SymNodeVariable)):
            node = variable.as_proxy().node
            if leaves is None:
                return node, flatten(pending)
            nodes = [leaf.as_proxy().node for leaf in leaves]
            leaves += [] if node in nodes else [variable]
            return kind, [*nodes, node].index(node), flatten(pending)
        if variable.source is not None and not self.output.side_effects.is_modified(variable):
            return id(variable)
        if kind in (variables.TupleVariable, variables.ListVariable):
            return kind, flatten(variable.items)
        if kind is variables.ConstDictVariable:
            return kind, flatten([(key.vt, value) for key, value in variable.items.items()])
        if kind in _HOLD_ONLY_ATTRIBUTES:
            return id(variable), flatten(pending)
        raise Unknown

    def state(self) -> object:
        """What a call may read or leave behind, apart from its arguments, its result and the objects as they were."""
        output, changed = self.output, self._changed()
        modes = torch.is_grad_enabled(), *map(torch.is_autocast_enabled, ("cpu", "cuda")), output.should_exit
        contexts = [id(entry.with_context) for entry in self.tx.block_stack]
        made = output.side_effects.tensor_hooks, output.backward_state, output.random_calls
        return id(self.tx), modes, contexts, [*map(len, made)], self.flatten(changed)

    def changed_objects(self) -> set[int]:
        """The ids of those that the traced code has written to. They do not show it yet."""
        changed = {*map(id, self._changed())}
        return {key for key, variable in self.output.side_effects.id_to_variable.items() if id(variable) in changed}

    def _changed(self) -> list[Any]:
        effects = self.output.side_effects
        return [one for one in effects.id_to_variable.values() if one.source is not None and effects.is_modified(one)]

    def unknown_sizes(self) -> int:
        """How many symbols there are whose values depend on data."""
        return sum(not symbol.name.startswith("s") for symbol in self.output.shape_env.var_to_range)

    def words_read(self) -> set[str]:
        """Among them is the name of each attribute that the trace depends on so far."""
        sources = {*self.output.guards.source_to_guards, *self.output.current_tracer.traced_sources}
        names = [re.sub(r"(local|global)_name='\w+", "", repr(source)) for source in sources]
        # A guard on an attribute's absence names it in a keyword.
        names += [one for guard in self.output.guards for one in _keywords(guard).values() if isinstance(one, str)]
        return {*re.findall(r"\w+", " ".join(names))}

    def inputs_below(self, root: Any) -> list[Node]:
        found = [node for node in self.graph.find_nodes(op="placeholder") if is_below(source_of(node), root)]
        if any(node.meta["grapharg"].pass_arg_as_tensor or not node.meta["grapharg"].is_tensor for node in found):
            raise Unknown
        return found

    def add_input(self, source: Any) -> Node:
        variable: Any = VariableBuilder(self.tx, source)(self._value(source)).realize()
        if not isinstance(variable, variables.TensorVariable):
            raise Unknown
        return variable.as_proxy().node

    def guards_below(self, root: Any) -> list[Any]:
        def sources(guard: Any) -> list[Any]:
            return [guard.originating_source, *(one for one in _keywords(guard).values() if isinstance(one, Source))]

        return [guard for guard in self.output.guards if any(is_below(one, root) for one in sources(guard))]

    def copy_guards(self, guards: list[Any], old: Any, move: Callable[[Any], Any]) -> None:
        """Adds these guards below `old` again, on the moved sources. Those on tensors come with `add_input`."""
        copies = []
        for guard in guards:
            source, name = move(guard.originating_source), guard.create_fn_name()
            keywords = {key: move(one) if isinstance(one, Source) else one for key, one in _keywords(guard).items()}
            alike = [one for one in self.output.guards.source_to_guards.get(source, ()) if one.create_fn_name() == name]
            function: Any = getattr(guard.create_fn, "func", guard.create_fn)
            is_plain = all(isinstance(one, (Source, *_PLAIN)) for one in keywords.values())
            if not is_plain or function != getattr(GuardBuilder, name, name):
                if not alike:
                    raise Unknown
            elif keywords not in map(_keywords, alike):
                same = keywords.get("source_b") or (guard.originating_source if name == "ID_MATCH" else None)
                if same is not None and self._value(source) is not self._value(same):
                    raise Unknown
                create = functools.partial(function, **keywords) if keywords else function
                copies.append(Guard(source, create, stack=guard.stack, user_stack=guard.user_stack))
        for guard in copies:
            self.output.guards.add(guard)
        ordered = self.output.guard_on_key_order
        ordered.update([move(source) for source in ordered if is_below(source, old)])

    def _value(self, source: Any) -> Any:
        root = self.output.root_tx
        try:
            return source.get_value({"G": root.f_globals, "L": root.f_locals}, {}, {})
        except Exception:
            raise Unknown from None

    def stack_within(self, module: Any) -> dict[str, Any]:
        """Counts a call of a module, and returns the `nn_module_stack` of its own nodes."""
        with record_nn_module_stack(str(id(module.value)), module.get_nn_module_stack_source(), self.tx, module.value):
            return dict(self.tx.nn_module_stack)

    def add_subgraph(self, module: GraphModule) -> str:
        return self.output.install_subgraph("copied_body", module)

    def rebuild(self, result: Any, tensor: Callable[[Node], Any]) -> Any:
        """A variable like `result`, with other tensors."""
        kind = type(result := result.realize())
        if kind in (variables.TupleVariable, variables.ListVariable) and result.source is None:
            new = variables.base.ValueMutationNew()
            return kind([self.rebuild(item, tensor) for item in result.items], mutation_type=new)
        if kind is variables.TensorVariable and result not in self.output.side_effects.store_attr_mutations:
            return tensor(result.as_proxy().node) or result
        if isinstance(result, variables.ConstantVariable) and result.source is None:
            return result
        raise Unknown

    def new_variable(self, node: Node, example: Tensor) -> Any:
        proxy = Proxy(node, self.output.current_tracer)
        return handle_traced_output(example, self.tx, proxy, {}, None, variables.TensorVariable)


_HOLD_ONLY_ATTRIBUTES = (
    variables.UserDefinedObjectVariable,
    variables.UnspecializedNNModuleVariable,
    variables.PythonModuleVariable,
    variables.CellVariable,
    variables.NewGlobalVariable,
    variables.DeletedVariable,
)


def _keywords(guard: Any) -> dict[str, Any]:
    return getattr(guard.create_fn, "keywords", {})


def module_of(variable: Any) -> nn.Module:
    return variable.value


def node_of(variable: Any) -> Node:
    return variable.as_proxy().node
