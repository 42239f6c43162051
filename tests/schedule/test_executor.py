"""Random steps, joined and executed on a model of the arena that shares no code with either."""

import pickle
from dataclasses import replace

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from yafsdp_compile.agreement.contracts import Contracts, Epoch
from yafsdp_compile.schedule.calls import Binding, Call
from yafsdp_compile.schedule.costs import Costs
from yafsdp_compile.schedule.executor import Executor
from yafsdp_compile.schedule.hardware import PROFILES
from yafsdp_compile.schedule.layout import Layout
from yafsdp_compile.schedule.mesh import MeshPlan
from yafsdp_compile.schedule.program import Instruction, Program, one_bucket
from yafsdp_compile.schedule.step import plan_step

COSTS = Costs(PROFILES["cpu"], MeshPlan(2))
CELL = 256
quick = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def layout(cells):
    return Layout((2 * cells, CELL // 4), torch.bfloat16, torch.float32, 2)


def in_turn(layouts, backward):
    """Each weight takes the room of the one before, and its gradient lies beside it."""
    instructions, room = [], max(one.nbytes for one in layouts)
    for index in range(len(layouts))[:: -1 if backward else 1]:
        instructions += [Instruction("gather_start", index, (index,), (0,)), Instruction("gather_wait", index)]
        if backward:
            instructions += [Instruction("reduce_start", index, (index,), (room,)), Instruction("reduce_wait", index)]
    return Program(layouts, tuple(instructions), backward)


def region(number, sizes, kind):
    layouts, keys = tuple(map(layout, sizes)), tuple((number, index) for index in range(len(sizes)))
    if kind == "in turn":
        return Binding(in_turn(layouts, False), keys), Binding(in_turn(layouts, True), keys)
    reduced = () if kind == "frozen" else tuple(range(len(sizes)))
    backward = one_bucket(layouts, kind != "lookup", reduced, lends=kind == "lends")
    return Binding(one_bucket(layouts, True, None, False), keys), Binding(backward, keys)


def calls_of(regions):
    forward = [Call(pair[0], False, not position) for position, pair in enumerate(regions)]
    return forward + [Call(pair[1], True, not position) for position, pair in enumerate(reversed(regions))]


@st.composite
def steps(draw):
    sizes = st.lists(st.sampled_from([1, 2, 5, 90]), min_size=1, max_size=3)
    kinds = st.sampled_from(["plain", "lends", "lookup", "frozen", "in turn"])
    regions = [region(number, draw(sizes), draw(kinds)) for number in range(draw(st.integers(1, 6)))]
    return calls_of(draw(st.lists(st.sampled_from(regions), min_size=1, max_size=9)))


class Cells:
    """Effects that say what each cell holds. A collective has its cells to itself until it is waited for."""

    def __init__(self):
        self.log, self.busy, self.delivered = [], set(), []

    def allocate(self, nbytes):
        self.cells = [None] * (nbytes // CELL)

    def places(self, part):
        for key, one, offset in zip(part.keys, part.layouts, part.instruction.offsets):
            nbytes = one.gradient_nbytes if part.instruction.gradients else one.nbytes
            yield from (
                (cell, (key, part.instruction.gradients)) for cell in range(offset // CELL, (offset + nbytes) // CELL)
            )

    def fill(self, part):
        for cell, content in self.places(part):
            assert cell not in self.busy
            self.cells[cell] = content

    def holds(self, part):
        return all(self.cells[cell] == content and cell not in self.busy for cell, content in self.places(part))

    def transfer(self, part, delivers):
        self.log.append((part.keys, part.instruction))
        cells = {cell for cell, _ in self.places(part)}
        self.busy |= cells
        wait, finish = (
            lambda _: (self.busy.difference_update(cells), cells.clear()),
            lambda _: self.delivered.extend(delivers),
        )
        return type("Transfer", (), {"wait": wait, "finish": finish})()

    def gather(self, part, from_kept, keep):
        self.fill(part)
        return self.transfer(part, ())

    def reduce(self, part, call, void):
        self.fill(part) if void else None
        assert self.holds(part)
        return self.transfer(part, () if void else part.keys)


def run(executor, call, call_plan):
    """As a graph does. It reads each weight at its wait, and again just before the room could go to another."""
    cells, starts, gathered = executor.effects, iter(call_plan.starts), {}
    executor.enter(call, call_plan)
    for instruction in call.binding.program.instructions:
        if instruction.kind == "gather_start":
            gathered = {instruction.bucket: next(starts)}
            executor.start()
        elif instruction.kind == "gather_wait":
            executor.wait_for_gather(instruction.bucket)
            assert cells.holds(gathered[instruction.bucket])
        elif instruction.kind == "reduce_start":
            cells.fill(executor.write(instruction.weights, instruction.offsets))
            next(starts), executor.start()
        elif instruction.kind == "reduce_wait":
            executor.wait_for_reduce(instruction.bucket)


def executor_for(joined):
    executor = Executor(Cells(), MeshPlan(2))
    executor.reserve(joined.arena_bytes)
    return executor


@quick
@given(steps(), st.sampled_from([None, 1, 1.3, 2, 20]))
def test_every_call_reads_its_own_weights_and_every_gradient_arrives(calls, slack):
    least = max(call.binding.program.arena_bytes for call in calls)
    budget = slack and int(slack * least)
    joined = plan_step(calls, COSTS, budget)
    executor = executor_for(joined)
    for _ in range(2):
        for call, call_plan in zip(calls, joined.call_plans):
            run(executor, call, call_plan)
        executor.drain()
    programs = [(call.binding.keys, call.binding.program) for call in calls]
    assert executor.effects.delivered == 2 * [keys[i] for keys, one in programs for i in one.members("reduce_start")]
    assert joined.arena_bytes <= (budget or 2.2 * least)


@quick
@given(steps(), st.data())
def test_a_rank_that_plays_the_step_out_runs_the_collectives_of_one_that_computes_it(calls, data):
    joined, leaves = plan_step(calls, COSTS, None), data.draw(st.integers(0, len(calls)))
    follower, leaver = executor_for(joined), executor_for(joined)
    for position, pair in enumerate(zip(calls, joined.call_plans)):
        for executor in (follower, leaver) if position < leaves else (follower,):
            run(executor, *pair)
    leaver.play_out(list(zip(calls, joined.call_plans))[leaves:])
    assert leaver.effects.log == follower.effects.log


class OffloadingCells(Cells):
    """It counts the reduced gradients that are on the device."""

    def __init__(self):
        super().__init__()
        self.uploaded, self.downloads, self.most = None, 0, 0

    def upload(self, part):
        self.fill(part)
        self.uploaded = part

    def gather(self, part, from_kept, keep):
        assert self.uploaded is (None if from_kept else part)
        self.uploaded = None
        return super().gather(part, from_kept, keep)

    def reduce(self, part, call, void):
        reducing = super().reduce(part, call, void)
        finish = reducing.finish

        def count(change):
            self.downloads += change
            self.most = max(self.most, self.downloads)

        reducing.download, reducing.finish = lambda: count(1), lambda: (count(-1), finish())
        return reducing


@quick
@given(steps(), st.sampled_from([None, 2**30]), st.booleans())
def test_offloaded_shards_are_copied_before_each_gather_and_few_gradients_stay(calls, budget, keeps_uploads):
    bindings = {}
    for binding in (call.binding for call in calls):
        layouts = tuple(replace(one, offload=True) for one in binding.program.layouts)
        bindings.setdefault(binding, Binding(replace(binding.program, layouts=layouts), binding.keys))
    calls = [call._replace(binding=bindings[call.binding]) for call in calls]
    joined, executor = plan_step(calls, COSTS, budget), Executor(cells := OffloadingCells(), MeshPlan(2))
    executor.reserve(joined.arena_bytes)
    executor.keeps_uploads = keeps_uploads
    for call, call_plan in zip(calls, joined.call_plans):
        run(executor, call, call_plan)
    executor.drain()
    assert cells.downloads == 0 and cells.most <= 5
    assert len(cells.delivered) == sum(len(call.binding.program.members("reduce_start")) for call in calls)


def test_equal_blocks_take_the_room_of_two_at_any_depth_and_each_is_gathered_ahead():
    for depth in (4, 40):
        calls = calls_of([region(number, [3, 5], "plain") for number in range(depth)])
        joined = plan_step(calls, COSTS, None)
        executor = executor_for(joined)
        for call, call_plan in zip(calls, joined.call_plans):
            assert call.opens or call_plan.starts[0] in executor.weights
            run(executor, call, call_plan)
        assert joined.arena_bytes == 2 * 3 * 8 * CELL


def meetings_of(contracts, calls):
    contracts.begin("key", Epoch(False, False, False))
    found = []
    for position, call in enumerate(calls):
        if call.opens or contracts.plan_without_meeting(call) is None:
            found.append((position, len(contracts.rest())))
            contracts.call_plan(call)
        contracts.advance(call)
    return found


def test_ranks_meet_at_every_call_until_a_step_has_repeated_and_then_only_at_the_ends():
    regions = [region(number, [1], "plain") for number in range(5)]
    usual, short = calls_of(regions), calls_of(regions[:2] + regions[3:])
    contracts = Contracts(lambda calls, *rest: plan_step(calls, COSTS, None, *rest))
    assert [len(meetings_of(contracts, usual)) for _ in range(2)] == [10, 10]
    assert meetings_of(contracts, usual) == [(0, 0), (4, 0), (5, 0), (9, 0)]
    # A forward with no backward is no breach.
    assert meetings_of(contracts, usual[:5]) == [(0, 0), (4, 0)]
    # The others run two more calls before they meet.
    assert meetings_of(contracts, short)[:3] == [(0, 0), (2, 2), (3, 0)]
    assert [len(meetings_of(contracts, short)) for _ in range(3)] == [8, 8, 4]


def test_a_program_can_be_stored():
    program = in_turn((layout(1), layout(2)), True)
    assert pickle.loads(pickle.dumps(program)) == program
