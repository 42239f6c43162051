"""Schedules written out step by step, so that they owe nothing to the passes that the verifier checks."""

import operator

import pytest
import torch
from torch.fx import Graph

from yafsdp_compile.passes import ScheduleError, ops
from yafsdp_compile.passes.verify import verify
from yafsdp_compile.schedule.layout import Layout

aten = torch.ops.aten
SLOT = 256
# `c` takes two slots, and `d` has a gradient of two.
WEIGHTS = (
    Layout((8, 8), torch.float32, torch.float32, 2, "a"),
    Layout((8, 8), torch.float32, torch.float32, 2, "b"),
    Layout((16, 8), torch.float32, torch.float32, 2, "c"),
    Layout((8, 8), torch.float32, torch.float64, 2, "d"),
)


class Script:
    """Builds a graph from steps such as "gather a 0; wait a; view a 0; read a". Numbers are slots of the arena."""

    def __init__(self, steps):
        self.graph, self.views, self.outputs = Graph(), {}, []
        self.x = self.graph.placeholder("x")
        self.arena = [self.graph.placeholder(name) for name in ("floats", "bytes")]
        for node, dtype in zip(self.arena, (torch.float32, torch.uint8)):
            node.meta.update(val=torch.empty(4 * SLOT // dtype.itemsize, dtype=dtype), yafsdp_arena=True)
        for step in steps.split(";"):
            action, name, *slots = step.split()
            getattr(self, action)("abcd".index(name), *(int(float(slot) * SLOT) for slot in slots))
        self.graph.output(self.outputs)

    def call(self, target, *args, **kwargs):
        return self.graph.call_function(target, args, kwargs)

    def gather(self, weight, offset):
        self.call(ops.gather_start, self.arena, weight, [weight], [offset], False)

    def wait(self, weight):
        self.call(ops.gather_wait, self.arena, weight)

    def view(self, weight, offset):
        self.untagged_view(weight, offset)
        self.views[weight].meta["yafsdp_weight"] = weight

    def untagged_view(self, weight, offset):
        shape = list(WEIGHTS[weight].shape)
        self.views[weight] = self.call(aten.as_strided.default, self.arena[0], shape, [8, 1], offset // 4)

    def transpose(self, weight):
        self.views[weight] = self.call(aten.t.default, self.views[weight])

    def split(self, weight):
        self.views[weight] = self.call(operator.getitem, self.call(aten.split.Tensor, self.views[weight], 4), 0)

    def unsafe_view(self, weight):
        self.views[weight] = self.call(aten._unsafe_view.default, self.views[weight], [64])

    def widen(self, weight):
        self.views[weight] = self.call(aten.as_strided.default, self.views[weight], [16, 8], [8, 1])

    def read(self, weight):
        self.call(aten.mm.default, self.x, self.views[weight])

    def size(self, weight):
        self.call(aten.sym_size.int, self.views[weight], 0)

    def copy(self, weight):
        self.views[weight] = self.call(ops.copy_out, self.views[weight])

    def output(self, weight):
        self.outputs.append(self.views[weight])

    def scale(self, weight):
        self.call(aten.mul_.Tensor, self.views[weight], 2)

    def scale_many(self, weight):
        self.call(aten._foreach_mul_.Scalar, [self.views[weight]], 2)

    def store(self, weight):
        self.call(aten.mm.out, self.x, self.x, out=self.views[weight])

    def write(self, weight, offset):
        self.call(ops.write_gradients, self.arena, [weight], [offset], [self.x])

    def add_rows(self, weight, offset):
        self.call(ops.write_rows, self.arena, [weight], [offset], self.x, self.x, True)

    def write_product(self, weight, offset):
        self.call(ops.write_matmul, self.arena, [weight], [offset], self.x, self.views[0], False)

    def reduce(self, weight, offset):
        self.call(ops.reduce_start, self.arena, weight, [weight], [offset])

    def finish(self, weight):
        self.call(ops.reduce_wait, self.arena, weight)

    def defer(self, weight):
        self.call(ops.reduce_defer, self.arena, weight)

    def unshard(self, weight):
        self.call(ops.unshard, self.x, self.x, weight, [8, 8], torch.float32)

    def reduce_grad(self, weight):
        self.call(ops.reduce_grad, self.x, self.x, weight)

    def wait_on_part(self, weight):
        self.call(ops.gather_wait, self.arena[:1], weight)

    def slice_arena(self, weight):
        self.call(aten.slice.Tensor, self.arena[0], 0, 0, 64)


A = "gather a 0; wait a; view a 0"

SAFE = {
    "a read after its wait": (f"{A}; transpose a; read a", ""),
    "a prefetch beside a read": (f"{A}; gather b 1; read a; wait b; view b 1; read b", ""),
    "a buffer reused after its last read": (f"{A}; read a; gather b 0; wait b; view b 0; read b", ""),
    "a view made before the wait": ("gather a 0; view a 0; size a; wait a; read a", ""),
    "a copy that outlives its buffer": (f"{A}; copy a; gather b 0; wait b; read a; scale a; output a", ""),
    "a gradient in a weight's old place": (f"{A}; read a; write a 0; reduce a 0; finish a", "a"),
    "a buffer reused after its reduce": ("write a 0; reduce a 0; finish a; write b 0; reduce b 0; defer b", "ab"),
    "a product of a weight into other memory": (f"{A}; write_product b 1; reduce b 1; finish b", "b"),
}

BROKEN = {
    "unshard left": ("unshard a", "", "a marker is left"),
    "reduce_grad left": ("reduce_grad a", "a", "a marker is left"),
    "read before wait": ("gather a 0; view a 0; read a; wait a", "", "a is read before its gather_wait"),
    "read never gathered": ("view a 0; read a", "", "a is read at offset 0, but was never gathered"),
    "read at the wrong offset": ("gather a 0; wait a; view a 1", "", "a is read at offset 256"),
    "read of another weight": ("gather b 0; wait b; view a 0", "", "a is read at offset 0"),
    "read past the end": ("gather a 0; wait a; untagged_view c 0", "", "a weight is read at offset 0"),
    "read past the end through a view": (f"{A}; widen a; read a", "", "a is restrided"),
    "read of a gradient": ("write a 0; untagged_view a 0", "a", "a weight is read at offset 0"),
    "view after reuse": ("gather a 0; wait a; gather b 0; wait b; view a 0", "", "has been overwritten"),
    "read after a gather's reuse": (f"{A}; gather b 0; wait b; read a", "", "a is read after gather_start"),
    "read after a gradient's reuse": (f"{A}; write b 0; read a", "b", "a is read after write_gradients"),
    "read after partial reuse": ("gather c 0; wait c; view c 0; gather b 1; read c", "", "c is read after"),
    "transpose read after reuse": (f"{A}; transpose a; gather b 0; read a", "", "a is read after"),
    "chunk read after reuse": (f"{A}; split a; gather b 0; read a", "", "a is read after"),
    "undeclared view read after reuse": (f"{A}; unsafe_view a; gather b 0; read a", "", "a is read after"),
    "product over its own operand": (f"{A}; write_product b 0", "b", "a is read after write_matmul"),
    "weight returned": (f"{A}; output a", "", "a leaves the graph"),
    "view returned": (f"{A}; transpose a; output a", "", "a leaves the graph"),
    "weight written to": (f"{A}; transpose a; scale a", "", "a is written to"),
    "weight written to in a list": (f"{A}; scale_many a", "", "a is written to"),
    "weight written to as out": (f"{A}; store a", "", "a is written to"),
    "arena sliced": ("slice_arena a", "", "only be read through as_strided"),
    "arena listed in part": ("gather a 0; wait_on_part a", "", "must list every arena input"),
    "misaligned": ("gather a 0.5", "", "a at offset 128 is misaligned or outside"),
    "before the arena": ("gather a -1", "", "a at offset -256 is misaligned or outside"),
    "past the arena": ("gather c 3", "", "c at offset 768 is misaligned or outside"),
    "wide gradient past the arena": ("write d 3", "d", "d at offset 768 is misaligned or outside"),
    "gather over a gather": ("gather c 0; gather a 1", "", "a overlaps c, which is still gathering"),
    "gradient over a gather": ("gather a 0; write b 0", "b", "b overlaps a, which is still gathering"),
    "gather over a gradient": ("write d 0; gather a 1", "d", "a overlaps d, which is still written"),
    "gather over a reduce": ("write a 0; reduce a 0; gather b 0", "a", "b overlaps a, which is still reducing"),
    "gather over a deferred reduce": ("write a 0; reduce a 0; defer a; gather b 0", "a", "still reducing"),
    "gather started twice": ("gather a 0; gather a 1", "", "gather of bucket 0 starts again"),
    "reduce started twice": ("write a 0; write a 1; reduce a 0; reduce a 1", "a", "reduce of bucket 0 starts again"),
    "gather waited for twice": (f"{A}; wait a", "", "gather of bucket 0 is waited for, but has not started"),
    "reduce_wait alone": ("finish a", "", "reduce of bucket 0 is waited for"),
    "reduce_defer alone": ("defer a", "", "reduce of bucket 0 is waited for"),
    "gather with no wait": ("gather a 0", "", "gather of bucket 0 starts but has no wait"),
    "reduce with no wait": ("write a 0; reduce a 0", "a", "reduce of bucket 0 starts but has no wait"),
    "rows added to nothing": ("write b 0; add_rows a 0", "ab", "gradient of a is added to before it is written"),
    "reduce before its write": ("reduce a 0; write a 0", "a", "gradient of a is reduced before it is written"),
    "reduce at the wrong offset": ("write a 0; reduce a 1", "a", "gradient of a is reduced before"),
    "reduce of another gradient": ("write b 0; reduce a 0", "ab", "gradient of a is reduced before"),
    "gradient lost": ("write a 0", "a", "gradient of a is reduced 0 times instead of 1"),
    "gradient reduced twice": ("write a 0; reduce a 0; finish a; " * 2 + "gather b 0; wait b", "a", "2 times"),
    "frozen weight reduced": ("write a 0; reduce a 0; finish a", "", "reduced 1 times instead of 0"),
}


def check(steps, trained):
    verify(Script(steps).graph, WEIGHTS, ["abcd".index(name) for name in trained])


@pytest.mark.parametrize("name", SAFE)
def test_a_safe_schedule_passes_until_it_loses_a_wait(name):
    steps, trained = SAFE[name]
    check(steps, trained)
    steps = steps.split("; ")
    for place in (place for place, step in enumerate(steps) if step.startswith(("wait", "finish", "defer"))):
        with pytest.raises(ScheduleError):
            check("; ".join(steps[:place] + steps[place + 1 :]), trained)


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_schedule_is_rejected(name):
    steps, trained, message = BROKEN[name]
    with pytest.raises(ScheduleError, match=message):
        check(steps, trained)
