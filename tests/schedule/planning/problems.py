"""Random planning problems, and a checker of plans that shares no code with the planners."""

import torch
from hypothesis import strategies as st

from yafsdp_compile.schedule.layout import Layout
from yafsdp_compile.schedule.planning.types import Access, Price, Prices

PRICES = Prices(*[Price(latency=1e-4, per_byte=1e-9)] * 3)


def matrix(kib):
    return Layout((kib, 256), torch.float32, torch.float32, ranks=1)


def chain(sizes):
    """A stack of linear layers, with weights of these sizes in KiB."""
    weights = [matrix(size) for size in sizes]
    forward = [Access(False, (i,), (), weight.nbytes) for i, weight in enumerate(weights)]
    backward = [Access(True, (i,), (i,), 2 * weight.nbytes) for i, weight in enumerate(weights)]
    return weights, forward + backward[::-1]


@st.composite
def problems(draw):
    """Any weights, read in any order and any number of times; some are frozen."""
    shapes = st.one_of(st.tuples(st.integers(0, 3000), st.just(256)), st.tuples(st.integers(1, 600)))
    weight = st.builds(
        Layout, shapes, st.sampled_from([torch.float32, torch.bfloat16]), st.just(torch.float32), st.just(3)
    )
    weights = draw(st.lists(weight, min_size=1, max_size=8))
    indices = st.integers(0, len(weights) - 1)
    reads = st.lists(st.lists(indices, min_size=1, max_size=2, unique=True).map(tuple), max_size=10)
    work = st.floats(0, 4e6)
    forward = [Access(False, read, (), draw(work)) for read in [(0,), *draw(reads)]]
    backward = [Access(True, read, (), draw(work)) for read in draw(reads)]
    backward += [Access(True, (), (index,), draw(work)) for index in draw(st.lists(indices, unique=True))]
    return weights, forward + draw(st.permutations(backward))


def check(plan, accesses):
    """Replays `plan`, and asserts that no range is overwritten in use and that each gradient is reduced once."""
    memory = {}  # (kind, bucket) -> [start, end, state]
    reduced = []

    def claim(key, offset, nbytes, state):
        assert 0 <= offset <= offset + nbytes <= plan.arena_bytes
        for other, (start, end, old) in list(memory.items()):
            if max(start, offset) < min(end, offset + nbytes):
                assert old == "ready", f"{key} overwrites {other}, which is {old}"
                del memory[other]
        memory[key] = [offset, offset + nbytes, state]

    for events, stage in zip(plan.events, (*plan.stages, None), strict=True):
        for event in events:
            bucket, weights, gradients = plan.buckets[event.bucket], ("w", event.bucket), ("g", event.bucket)
            if event.kind == "gather_start":
                if event.kept:
                    assert memory[weights] == [event.offset, event.offset + bucket.nbytes, "ready"]
                claim(weights, event.offset, bucket.nbytes, "gathering")
            elif event.kind == "gather_wait":
                assert memory[weights][2] == "gathering"
                memory[weights][2] = "ready"
            elif event.kind == "reduce_start":
                assert memory[gradients][2] == "written"
                memory[gradients][2] = "reducing"
                reduced += bucket.trained
            else:
                assert memory[gradients][2] == "reducing"
                memory[gradients][2] = "ready" if event.kind == "reduce_wait" else "deferred"
        for number in stage.gradients if stage else ():
            (offset,) = (e.offset for es in plan.events for e in es if (e.kind, e.bucket) == ("reduce_start", number))
            claim(("g", number), offset, plan.buckets[number].gradient_nbytes, "written")
        assert stage is None or all(memory["w", number][2] == "ready" for number in stage.reads)
    assert {state for *_, state in memory.values()} <= {"ready", "deferred"}
    assert sorted(reduced) == sorted(index for access in accesses for index in access.gradients)
    for backward in (False, True):
        stages = (stage for stage in plan.stages if stage.backward == backward)
        gathered = {index for stage in stages for number in stage.reads for index in plan.buckets[number].weights}
        assert gathered >= {index for access in accesses if access.backward == backward for index in access.reads}
