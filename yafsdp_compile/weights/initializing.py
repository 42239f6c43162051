"""Gives a sharded meta-device model the values that building it on a real device would."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from yafsdp_compile.errors import ShardingError
from yafsdp_compile.names import listing
from yafsdp_compile.sharding import registry
from yafsdp_compile.weights import adapters, module_tree, pretrained, random_states, ranks, shards
from yafsdp_compile.weights.init_tensors import Draft

Init = Callable[[nn.Module], object]


def initialize(model: nn.Module, init: Init | None = None) -> None:
    """Gives storage and initial values to a model that was built on the meta device and then sharded.

    Call it on all ranks. It runs each module's `reset_parameters`, then transformers' `_init_weights`, then
    `init` as `model.apply(init)` would. They see whole tensors, one at a time, and each rank keeps its
    shard. The values follow rank 0's seed and do not depend on the number of ranks. Tensors that are not on
    the meta device keep their values.

    Raises `ShardingError` on all ranks, and changes nothing, if any element is left without a value, or if a
    constructor has written to a parameter in a way that these steps do not repeat.
    """
    if init is not None and not callable(init):
        raise TypeError(f"init must be a function that takes a module, not {type(init).__name__}.")
    unchanged = "Nothing was initialised."
    with module_tree.unwrapped(model) as model, ranks.if_rank_is_lost(unchanged):
        tensors = module_tree.distinct_tensors(model)
        ranks.require_same("initialize", tensors)
        if not any(parameter.is_meta for parameter in model.parameters()):
            raise ShardingError(
                "initialize() fills parameters on the meta device, and this model has none. Build it under "
                '`with torch.device("meta"):`, shard it, and do not call to_empty().'
            )
        empty = [tensor for tensor in tensors.values() if tensor.is_meta]
        remedy = "Set them in their module's reset_parameters(), or in a function passed as `init`."
        for tensor, shard in initial_shards(model, empty, unchanged, remedy, init, checks_writes=True):
            shards.install(tensor, shard)


@torch.no_grad()
def initial_shards(
    model: nn.Module,
    wanted: Sequence[Tensor],
    heading: str,
    remedy: str,
    init: Init | None = None,
    checks_writes: bool = False,
) -> list[tuple[Tensor, Tensor]]:
    """This rank's initial shard of each wanted tensor. The model is left as it was.

    A tensor that initialisation does not fill is an error if it is on the meta device, and else left out.
    """
    if not wanted:
        return []
    if packed := [record.name for one in wanted if shards.packing_of(one) and (record := registry.record_of(one))]:
        raise ShardingError(f"{heading} {listing(packed)} are quantized, and so must be loaded from a checkpoint.")
    device = shards.device_of(model)
    with _shared_seed(device), ranks.together(heading):
        bench = _Workbench(model, wanted, device)
        with bench.standing_in():
            changed = _initialise(model, bench, init)
        holes = [draft.name for draft in bench.wanted if draft.target.is_meta and not draft.complete]
        if holes:
            raise ShardingError(
                f"No initialisation gives a value to every element of {listing(holes)}. "
                f"What a constructor computes is lost on the meta device. {remedy}"
            )
        if changed and checks_writes:
            raise ShardingError(
                f"A constructor gave {listing(changed)} other values than the default ones, and those are lost on the "
                f"meta device. {remedy}"
            )
    filled = [(draft.target, draft.shard) for draft in bench.wanted if draft.complete]
    for tensor, shard in filled:
        shards.equalize_replicas(shard, tensor)
    return filled


def _initialise(model: nn.Module, bench: _Workbench, init: Init | None) -> list[str]:
    """Repeats, in order, the steps that give a model on a real device its values.

    Returns the parameters that their constructors wrote to more often than these steps do, unless `init` sees to them.
    """
    modules = module_tree.children_first(model)
    adapter_parts = adapters.adapter_modules(model)
    base = [module for module in modules if module not in adapter_parts]
    # Tying throws the borrower's own tensor away, and with it whatever was written there.
    for module in base:
        if (reset := _reset_method(module)) is not None:
            bench.run(module, reset, discard=[slot for slot in bench.borrowed if slot.module is module])
    init_weights = pretrained.weight_initialisers(model)
    for module in base:
        if module in init_weights:
            bench.run(module, init_weights[module], discard=bench.borrowed)
    for module, reset in adapters.initialisers(model).items():
        bench.run(module, reset)
    # transformers may have written to a tied weight under each of its names.
    repeated = {slot.tensor for slot in bench.borrowed if slot.module in init_weights}
    written = [one for one in bench.wanted if registry.constructors_writes.get(one.target, 0) > one.writes]
    changed = {one: one.visits for one in written if one.target not in repeated}
    if init is None and (hiding := [type(one).__name__ for one in base if one not in init_weights and _uses_data(one)]):
        return [f"the parameters of {hiding[0]}, through `.data`,"]
    if init is not None:
        for module in modules:
            bench.run(module, init)
    return [one.name for one, visits in changed.items() if one.visits == visits]


def _uses_data(module: nn.Module) -> bool:
    """Whether its constructor, or a method that this names, may write through `.data`. Only the code shows that."""
    names = ["__init__"]
    for name in names:
        for kind in (kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch.")):
            if inspect.isfunction(method := getattr(kind, name, None)) and name in vars(kind):
                used = inspect.unwrap(method).__code__.co_names
                if "data" in used and any(one.endswith("_") and one[0] != "_" and hasattr(Tensor, one) for one in used):
                    return True
                names += [one for one in used if one not in names and not one.endswith("reset_parameters")]
    return False


def _reset_method(module: nn.Module) -> Init | None:
    # MultiheadAttention and Transformer spell it with an underscore.
    method = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    if method is None:
        return None
    try:
        inspect.signature(method).bind()
    except TypeError:
        return None
    return lambda _: method()


class _Workbench:
    """Runs initialisers on a model whose tensors are stand-ins."""

    def __init__(self, model: nn.Module, wanted: Sequence[Tensor], device: torch.device) -> None:
        self._open: list[Draft] = []
        self._device = device
        self._slots = module_tree.slots(model)
        self._slots_of: dict[nn.Module, list[module_tree.Slot]] = {module: [] for module in model.modules()}
        self._drafts: dict[int, Draft] = {}
        self.borrowed: list[module_tree.Slot] = []
        wanted_ids = {id(tensor) for tensor in wanted}
        # A tied tensor belongs to its first module, unless transformers says otherwise.
        borrowers = pretrained.borrowed_names(model)
        for slot in sorted(self._slots, key=lambda slot: slot.name in borrowers):
            self._slots_of[slot.module].append(slot)
            if id(slot.tensor) in self._drafts:
                self.borrowed.append(slot)
            else:
                self._drafts[id(slot.tensor)] = self._draft(slot, id(slot.tensor) in wanted_ids)
        self._stand_ins = {key: draft.stand_in() for key, draft in self._drafts.items()}
        self.wanted = [draft for draft in self._drafts.values() if draft.wanted]

    def _draft(self, slot: module_tree.Slot, wanted: bool) -> Draft:
        return Draft(slot.name, slot.tensor, self._device, self._open, wanted)

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        try:
            for slot in self._slots:
                slot.table[slot.key] = self._stand_ins[id(slot.tensor)]
            yield
        finally:
            for slot in self._slots:
                slot.table[slot.key] = slot.tensor

    def run(self, module: nn.Module, init: Init, discard: Iterable[module_tree.Slot] = ()) -> None:
        """Calls `init(module)`, dropping what it writes to the slots in `discard`."""
        below = [slot for child in module.modules() for slot in self._slots_of.get(child, ())]
        if not any(self._drafts[id(slot.tensor)].wanted for slot in below):
            return
        discarded = set(discard).intersection(below)
        for slot in discarded:
            slot.table[slot.key] = self._draft(slot, wanted=False).stand_in()
        init(module)
        for slot in below:
            value, stand_in = slot.table.get(slot.key), self._stand_ins[id(slot.tensor)]
            slot.table[slot.key] = stand_in
            # The initialiser assigned a new tensor, rather than writing into the old one.
            if value is not stand_in and value is not None and slot not in discarded:
                self._drafts[id(slot.tensor)].assign(value)
        while self._open:
            self._open[0].close()


@contextmanager
def _shared_seed(device: torch.device) -> Iterator[None]:
    """Seeds all ranks alike from rank 0's generator, then gives each its own back, for dropout."""
    seed = ranks.from_each(int(torch.randint(2**62, (), device="cpu")))[0]
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        random_states.seed_torch(device, seed)
        yield
