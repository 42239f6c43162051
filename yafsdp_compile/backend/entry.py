"""The function that Dynamo calls with each graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from yafsdp_compile import _torch
from yafsdp_compile.backend.capture import capture
from yafsdp_compile.backend.lowering import Target, lower, lower_plain
from yafsdp_compile.backend.one_liner import shard_if_needed
from yafsdp_compile.backend.options import parse_options
from yafsdp_compile.backend.region import Region
from yafsdp_compile.schedule.layout import Layout
from yafsdp_compile.sharding import registry, safety_net

# `torch.compile` imports this module when it looks the backend up, even if it never calls it.
safety_net.install()


def yafsdp(
    module: GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    parsed = parse_options(options, mode)
    shard_if_needed(inputs)
    captured = capture(module, inputs, _describe)
    if captured is None:
        return lower_plain(module, inputs, parsed) if parsed.inductor else module
    _torch.dynamo.allow_fallback()
    first = registry.record_of(inputs[captured.sources[0]])
    assert first is not None
    groups = first.runtime.groups
    region = Region(captured, parsed, parsed.settings(groups.hardware))
    region.graph_break = _torch.dry_runs.break_reason(module), _torch.dry_runs.break_place(module)
    target = Target(groups.topology, region.settings.hardware, first.model_numel)
    compiled = lower(module, captured, target, parsed, region.finish, region.observe)
    return lambda *args: region.run(compiled, args)


def _describe(value: Any) -> Layout | None:
    record = registry.record_of(value) if isinstance(value, Tensor) else None
    return None if record is None else record.layout
