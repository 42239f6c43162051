"""Says how a live run is doing, beside what the simulator expects of it.

Each rank leaves its totals in the process group's store after each step, so no rank ever waits for another here.
"""

from __future__ import annotations

import itertools
import json
import operator
import statistics
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from yafsdp_compile.backend.compiled_unit import CompiledUnit, listeners
from yafsdp_compile.distributed.process_groups import Groups
from yafsdp_compile.distributed.stopwatch import Lap, Stopwatch
from yafsdp_compile.kernels import attention
from yafsdp_compile.names import seconds, size
from yafsdp_compile.parameters.records import Record
from yafsdp_compile.progress import Progress
from yafsdp_compile.report.explaining import explain
from yafsdp_compile.report.model_work import Tally, Work
from yafsdp_compile.runtime import experts
from yafsdp_compile.schedule.hardware import peak_flops
from yafsdp_compile.sharding import registry
from yafsdp_compile.simulation import sizes

_numbers = itertools.count()


class _Totals(NamedTuple):
    steps: float = 0
    seconds: float = 0
    waited: float = 0
    tokens: float = 0
    flops: float = 0
    load: float = 0


def monitor(model: nn.Module, every: int | None = 10, peak_flops: float | None = None) -> Monitor:
    """Measures each optimizer step of a model that this backend compiles. Call it on all ranks, at any time.

    Args:
        every: rank 0 prints a line after so many steps. With `None` it prints nothing.
        peak_flops: one device's FLOP/s, against which utilization is reckoned. By default the hardware profile's.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"monitor takes an nn.Module, not {type(model).__name__}.")
    if every is not None and (type(every) is not int or every < 1):
        raise ValueError(f"every must be a positive number of steps or None, not {every!r}.")
    if peak_flops is not None and not (isinstance(peak_flops, (int, float)) and peak_flops > 0):
        raise ValueError(f"peak_flops must be a positive number such as 989e12, not {peak_flops!r}.")
    return Monitor(model, every, peak_flops)


class Monitor:
    """What `monitor` returns. It works until it is closed, or its model is deleted."""

    def __init__(self, model: nn.Module, every: int | None, peak_flops: float | None) -> None:
        self._model, self._every, self._peak_flops = weakref.ref(model), every, peak_flops
        self._key = f"monitor {next(_numbers)} of rank"
        self._groups: Groups | None = None
        self._stopwatch: Stopwatch | None = None
        self._is_ours = weakref.WeakKeyDictionary[Record, bool]()
        self._tally, self._units, self._has_compiled = Tally(), weakref.WeakSet[CompiledUnit](), False
        self._running: deque[tuple[Lap, Work]] = deque()
        self._totals, self._predicted = _Totals(), dict[str, float]()
        # For each reader and rank: the totals at the latest reading, and the mean step before that.
        self._seen = defaultdict[str, dict[int, tuple[_Totals, _Totals]]](dict)
        self._hook = register_optimizer_step_post_hook(torch.compiler.disable(self._end_step))
        self._is_training = False
        listeners.append(self._hear)
        attention.listeners.append(self._hear_attention)
        experts.listeners.append(self._hear_routing)

    def read(self) -> dict[str, float]:
        """The means since the last reading, or nothing until every rank has timed a step. Any rank may read alone."""
        return self._read("user")

    def restart(self) -> None:
        """Leaves out the time since the last step, as for an evaluation or a checkpoint."""
        if self._stopwatch is not None:
            self._stopwatch.lap()

    def close(self) -> None:
        if self._hear in listeners:
            listeners.remove(self._hear)
            attention.listeners.remove(self._hear_attention)
            experts.listeners.remove(self._hear_routing)
            self._hook.remove()
        self._let_go()

    def _let_go(self) -> None:
        if self._groups is not None and self._stopwatch is not None:
            self._groups.streams.stopwatches.remove(self._stopwatch)
        self._tally, self._groups, self._stopwatch = Tally(), None, None

    def _hear(self, unit: CompiledUnit, records: tuple[Record, ...], args: Sequence[Any]) -> None:
        self._is_training = False
        if not records or (model := self._model()) is None:
            return
        if records[0] not in self._is_ours:
            self._is_ours.update({record: True for one in model.parameters() if (record := registry.record_of(one))})
        if self._is_ours.setdefault(records[0], False) and torch.is_grad_enabled():
            self._groups = self._groups or records[0].mesh_groups
            self._has_compiled |= unit not in self._units
            self._units.add(unit)
            self._tally.note(unit, records, args)
            self._is_training = True

    def _hear_attention(self, *args: Any) -> None:
        if self._is_training and self._model() is not None:
            self._tally.note_attention(*args)

    def _hear_routing(self, load: torch.Tensor) -> None:
        if self._is_training and self._model() is not None:
            self._tally.loads.append(load)

    def _end_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if (model := self._model()) is None:
            # Hooks cannot be removed while the optimizer goes through them.
            self._let_go()
        if model is None or (groups := self._groups) is None or not any(self._tally.calls):
            return
        stepped = (registry.record_of(one) for group in optimizer.param_groups for one in group["params"])
        if not any(record is None or self._is_ours.get(record) for record in stepped):
            return
        work = self._tally.take()
        if self._stopwatch is None:
            self._stopwatch = Stopwatch(groups.device)
            groups.streams.stopwatches.append(self._stopwatch)
        if self._has_compiled:
            if groups.side.rank() == 0:
                self._predict(model, work, groups)
            self._has_compiled = False
            return self.restart()
        self._running.append((self._stopwatch.lap(), work))
        while self._running and self._running[0][0].has_ended:
            lap, work = self._running.popleft()
            step = 1, *lap.seconds(), work.tokens, work.true_flops, float(work.load)
            self._totals = _Totals(*map(operator.add, self._totals, step))
            record = json.dumps([self._totals, _peak_bytes(groups.device), self._predicted])
            groups.side.get_group_store().set(f"{self._key} {groups.side.rank()}", record)
            is_due = self._every and self._totals.steps % self._every == 0 and Progress.is_wanted()
            if is_due and (figures := self._read("printer")):
                print(f"yafsdp: {_line(figures)}", file=sys.stderr, flush=True)

    def _predict(self, model: nn.Module, work: Work, groups: Groups) -> None:
        with sizes.at_values(work.values):
            step = explain(model).accumulated(work.microbatches)
        totals = _Totals(1, step.step_seconds, step.exposed_seconds, work.tokens, work.flops)
        figures = {**self._rates([totals] * groups.side.size(), groups), "peak_bytes": step.peak_bytes}
        self._predicted = {f"predicted_{name}": value for name, value in figures.items()}

    def _read(self, reader: str) -> dict[str, float]:
        if (groups := self._groups) is None:
            return {}
        store, keys = groups.side.get_group_store(), [f"{self._key} {rank}" for rank in range(groups.side.size())]
        if not store.check(keys):
            return {}
        totals, peaks, predicted = zip(*map(json.loads, store.multi_get(keys)))
        seen = self._seen[reader]
        for rank, now in enumerate(_Totals(*one) for one in totals):
            before = seen[rank][0] if rank in seen else _Totals()
            if steps := now.steps - before.steps:
                seen[rank] = now, _Totals(*((new - old) / steps for new, old in zip(now, before)))
        means = [mean for _, mean in seen.values()]
        # The others wait for the slowest rank, and it waits for none.
        waits = [mean.waited for mean in means]
        slowest = waits.index(min(waits))
        return {
            **self._rates(means, groups),
            "peak_bytes": max(peaks),
            "slowest_rank": int(groups.mesh.mesh.flatten()[slowest]),
            "slowest_rank_lag_seconds": statistics.median_high(waits) - waits[slowest],
            **({"expert_imbalance": load} if (load := max(mean.load for mean in means)) else {}),
            **predicted[0],
        }

    def _rates(self, means: Sequence[_Totals], groups: Groups) -> dict[str, float]:
        mean = _Totals(*map(statistics.fmean, zip(*means)))
        peak = self._peak_flops or peak_flops(groups.hardware, groups.device)
        return {
            "step_seconds": mean.seconds,
            "tokens_per_second": len(means) * mean.tokens / mean.seconds,
            "flops_per_second": mean.flops / mean.seconds,
            **({"mfu": mean.flops / mean.seconds / peak} if peak else {}),
            "wait_seconds": mean.waited,
        }


def _peak_bytes(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.get_device_module(device).max_memory_allocated(device)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _line(figures: dict[str, float]) -> str:
    forms: dict[str, Any] = {
        "tokens_per_second": ("{} tokens/s", "{:,.0f}".format),
        "mfu": ("MFU {}", "{:.1%}".format),
        "wait_seconds": ("waits {}", seconds),
        "peak_bytes": ("peak {}", size),
    }
    parts = [
        f"{words.format(show(figures[key]))} (simulated: {show(figures[f'predicted_{key}'])})"
        for key, (words, show) in forms.items()
        if key in figures
    ]
    if "expert_imbalance" in figures:
        parts.append(f"busiest experts at {figures['expert_imbalance']:.2f}x")
    return (
        f"{', '.join(parts)}, slowest rank {figures['slowest_rank']} by {seconds(figures['slowest_rank_lag_seconds'])}"
    )
