"""Spares Dynamo the tracing of a block that is like an earlier one: its nodes and guards are copied.

The graph is the one that Dynamo would have traced. A block is copied only if
- two other blocks have been traced to the same nodes, and the later one has left nothing behind but its result;
- it is alike with that one in each attribute that Dynamo has read, and so are its arguments and the modes around it.

torch's `nested_compile_region` guards only the block that it traces, so it would miss a later change to another.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from yafsdp_compile._torch import tensors, translator
from yafsdp_compile._torch.translator import Translator, Unknown
from yafsdp_compile.backend.twins import twin_objects
from yafsdp_compile.passes.dynamo.structural_keys import describe, structural_key
from yafsdp_compile.passes.graphs import copy_module
from yafsdp_compile.passes.markers import parameter_behind
from yafsdp_compile.passes.nodes import example

_FEWEST_BLOCKS = 4
# For each class. Blocks of several kinds take turns, as those with and without a window do.
_MOST_KEPT = 8


@contextlib.contextmanager
def repeating_blocks(modules: Iterable[nn.Module]) -> Iterator[None]:
    blocks = set()
    for module in modules:
        counts = Counter(map(type, module.children()))
        blocks |= {id(one) for one in module.children() if counts[type(one)] >= _FEWEST_BLOCKS and [*one.children()]}
    with translator.around_calls(blocks, _Repeater()):
        yield


@dataclass(eq=False)
class _Call:
    """`given` are the nodes of the tensors among its arguments. Calls with equal `conditions` are traced alike."""

    frame: Translator
    block: Any
    given: list[Any]
    conditions: object

    @classmethod
    def of(cls, frame: Translator, block: Any, arguments: Any) -> _Call:
        given: list[Any] = []
        shape = frame.flatten(arguments, given)
        described = [describe(example(translator.node_of(one))) for one in given]
        return cls(frame, block, given, (shape, described, frame.state()))

    @property
    def nodes(self) -> list[Node]:
        return list(map(translator.node_of, self.given))


class _Traced:
    """A call that Dynamo has traced to the nodes of `body`. Raises `Unknown` if they do not tell all that it did."""

    def __init__(self, call: _Call, body: list[Node], result: Any, written: Callable[[Tensor], bool]) -> None:
        self.call, self.body, self.result, self.is_confirmed = call, body, result, False
        own, frame, root = set(body), call.frame, call.block.source
        inputs = list(dict.fromkeys(arg for node in body for arg in node.all_input_nodes if arg not in own))
        outside = [value for value in map(example, inputs) if isinstance(value, Tensor)]
        returned: dict[Node, None] = {}
        frame.rebuild(result, returned.setdefault)
        # Copies share their examples with the original, apart from those of results, which then must be no aliases.
        self.examples = {node: _fresh(example(node)) for node in returned if node in own}
        weights = [example(node) for node in body if parameter_behind(node) is not None]
        made = [*map(example, self.examples)]
        storages = Counter(tensors.storage_id(one) for one in (*outside, *weights, *made) if tensors.has_storage(one))
        if any(map(written, outside)) or any(storages[tensors.storage_id(one)] > 1 for one in made):
            raise Unknown
        if not {*returned} <= {*own, *call.nodes}:
            raise Unknown

        def origin(node: Node) -> object:
            if translator.is_below(source := translator.source_of(node), root):
                return source.name.replace(root.name, "")
            return call.nodes.index(node) if node in call.nodes else node

        places = [body.index(node) if node in own else origin(node) for node in returned]
        self.key = structural_key(frame.attributes, inputs, body, {}), [*map(origin, inputs)], places

    @cached_property
    def reads(self) -> tuple[list[Node], list[Any], set[str]]:
        frame, root = self.call.frame, self.call.block.source
        return frame.inputs_below(root), frame.guards_below(root), frame.words_read()

    def repeat(self, call: _Call) -> Any:
        """Raises `Unknown` before it has added anything but inputs."""
        frame, old, new = call.frame, self.call.block, call.block
        inputs, guards, words = self.reads
        objects = twin_objects(translator.module_of(old), translator.module_of(new), words)
        if objects is None or objects & frame.changed_objects():
            raise Unknown
        move = translator.mover(old.source, new.source)
        copies = {node: frame.add_input(move(translator.source_of(node))) for node in inputs}
        if any(describe(example(node)) != describe(example(copy)) for node, copy in copies.items()):
            raise Unknown
        # A tensor of the block's that is also an argument must be both again.
        if any(copies.setdefault(node, other) is not other for node, other in zip(self.call.nodes, call.nodes)):
            raise Unknown
        frame.copy_guards(guards, old.source, move)

        rename = _renaming(frame.stack_within(new))
        for node in self.body:
            copies[node] = copy = frame.graph.node_copy(node, lambda arg: copies.get(arg, arg))
            rename(copy)
            if node.op == "get_attr" and isinstance(inner := getattr(frame.attributes, str(node.target)), GraphModule):
                copy.target = frame.add_subgraph(inner := copy_module(inner))
                for part in inner.modules():
                    for each in part.graph.nodes if isinstance(part, GraphModule) else ():
                        rename(each)
        results = dict(zip(self.call.nodes, call.given))
        results |= {node: frame.new_variable(copies[node], _fresh(value)) for node, value in self.examples.items()}
        return frame.rebuild(self.result, results.get)


class _Repeater:
    def __init__(self) -> None:
        self.graph: object = None
        self.known: dict[type, deque[_Traced]] = defaultdict(lambda: deque(maxlen=_MOST_KEPT))
        self.is_inside = False

    def __call__(self, frame: Translator, block: Any, arguments: Any, trace: Callable[[], Any]) -> Any:
        if frame.graph is not self.graph:
            self.graph = frame.graph
            self.known.clear()
        try:
            call = None if self.is_inside else _Call.of(frame, block, arguments)
        except Unknown:
            call = None
        if call is None:
            return trace()
        known = self.known[type(translator.module_of(block))]
        for earlier in known:
            if earlier.is_confirmed and earlier.call.conditions == call.conditions:
                with contextlib.suppress(Unknown):
                    return earlier.repeat(call)

        last, sizes = next(reversed(frame.graph.nodes), None), frame.unknown_sizes()
        versions = {
            id(value): tensors.version(value) for value in map(example, call.nodes) if isinstance(value, Tensor)
        }
        self.is_inside = True
        try:
            result = trace()
        finally:
            self.is_inside = False
        with contextlib.suppress(Unknown):
            after = _Call.of(frame, block, arguments)
            traced = _Traced(
                call, _after(frame.graph, last), result, lambda one: tensors.version(one) != versions.get(id(one), 0)
            )
            others = (one for one in known if translator.module_of(one.call.block) is not translator.module_of(block))
            is_pure = (after.conditions, after.nodes, frame.unknown_sizes()) == (call.conditions, call.nodes, sizes)
            traced.is_confirmed = is_pure and any(one.key == traced.key for one in others)
            known.appendleft(traced)
        return result


def _after(graph: Graph, last: Node | None) -> list[Node]:
    """Dynamo puts new inputs in front."""
    nodes = [*itertools.takewhile(lambda node: node is not last, reversed(graph.nodes))]
    if last is not None and len(nodes) == len(graph.nodes):
        raise Unknown
    return [node for node in reversed(nodes) if node.op != "placeholder"]


def _fresh(value: Tensor) -> Tensor:
    if not tensors.has_storage(value) or describe(new := value.clone()) != describe(value):
        raise Unknown
    return new


def _renaming(stack: dict[str, Any]) -> Callable[[Node], None]:
    """Gives a copied node the names of its own modules, by which blocks are found."""
    path, depth = [*stack.values()][-1][0], len(stack)

    def rename(node: Node) -> None:
        if len(entries := [*node.meta.get("nn_module_stack", {}).items()]) >= depth:
            old = entries[depth - 1][1][0]
            inner = {f"{path}/{key}": (name.replace(old, path, 1), kind) for key, (name, kind) in entries[depth:]}
            node.meta["nn_module_stack"] = {**stack, **inner}

    return rename
