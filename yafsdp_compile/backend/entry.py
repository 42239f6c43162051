"""The function that Dynamo calls with each graph, and what happens before it traces one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule

from yafsdp_compile import _torch
from yafsdp_compile.backend.capture import capture
from yafsdp_compile.backend.lowering import Target, lower_plain
from yafsdp_compile.backend.one_liner import check_inputs, shard_if_needed, tracing_context
from yafsdp_compile.backend.options import Options, parse_options
from yafsdp_compile.backend.pieces import Piece
from yafsdp_compile.backend.progress import Progress
from yafsdp_compile.backend.region import Region
from yafsdp_compile.backend.sharing import compile_sharing
from yafsdp_compile.runtime.runtime import Runtime
from yafsdp_compile.schedule.layout import Layout
from yafsdp_compile.sharding import registry, safety_net

# What lasts while Dynamo works on one frame.
_tracing = contextlib.ExitStack()
_progress: list[Progress] = []


def yafsdp(
    module: GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    _watch_dynamo()
    parsed = parse_options(options, mode)
    if shard_if_needed():
        # `torch.compiler.reset` has kept us from doing this before the tracing.
        _torch.dynamo.restart_tracing()
    check_inputs(inputs)
    regions: list[Region] = []

    def compile_one(graph: GraphModule, examples: list[Any], like: Sequence[Piece]) -> Callable[..., Any]:
        captured = capture(graph, examples, _describe)
        if captured is None:
            return lower_plain(graph, examples, parsed) if parsed.inductor else graph
        first = registry.record_of(examples[captured.sources[0]])
        assert first is not None
        for progress in _progress:
            what = (
                f"one {like[0].name} for {len(like)}"
                if len(like) > 1 and like[0].name
                else f"the part with {first.name}"
            )
            progress.show(f"compiling {what}", 1 - 1 / (len(regions) + 1.5))
        groups = first.runtime.groups
        regions.append(region := Region(captured, parsed, parsed.settings(groups.hardware), first.runtime))
        region.compile(
            graph, captured, Target(groups.topology, region.settings.hardware, first.model_numel), bool(like)
        )
        return region.run

    compiled, note = compile_sharing(module, inputs, _describe, parsed, compile_one)
    if not regions:
        return compiled
    _torch.dynamo.allow_fallback()
    regions[-1].graph_break = _torch.dry_runs.break_reason(module), _torch.dry_runs.break_place(module)
    regions[-1].note = note
    return _as_one_call(compiled, regions[0].runtime) if isinstance(compiled, GraphModule) else lambda *a: compiled(*a)


def _as_one_call(pieces: GraphModule, runtime: Runtime) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        with runtime.without_interludes():
            return pieces.forward(*args)

    return run


def _describe(value: Any) -> Layout | None:
    record = registry.record_of(value) if isinstance(value, Tensor) else None
    return None if record is None else record.layout


def _before_tracing() -> None:
    """Wrong options fail here, and a model that is sharded here need not be traced twice."""
    backend, arguments, compiled = _torch.stack.innermost_backend()
    if backend is not yafsdp:
        return
    try:
        options: Options = parse_options(arguments.get("options"), arguments.get("mode"))
        shard_if_needed()
    except Exception as error:
        raise _torch.dynamo.backend_failure(backend, error) from None
    _tracing.enter_context(tracing_context(compiled))
    _tracing.enter_context(_torch.dynamo.quick_tracing())
    if options.progress and Progress.is_wanted():
        name = getattr(compiled, "__name__", None) or type(compiled).__name__
        _progress.append(_tracing.enter_context(Progress(f"tracing {name}")))
        _tracing.callback(_progress.clear)


def _watch_dynamo() -> None:
    _torch.dynamo.on_tracing(_before_tracing, _tracing.close)


def _on_new_submodule(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    # This is how we hear of a `torch.compile` that follows a reset.
    if isinstance(parent, _torch.stack.OptimizedModule):
        _watch_dynamo()


# `torch.compile` imports this module when it looks the backend up, even if it never calls it.
safety_net.install()
_watch_dynamo()
nn.modules.module.register_module_module_registration_hook(_on_new_submodule)
