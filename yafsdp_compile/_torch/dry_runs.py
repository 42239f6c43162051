"""Tracing without running, for reports."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._dynamo
from torch.fx import GraphModule


def fake_mode(guesses: list[str] | None = None) -> Any:
    """A mode whose tensors have no memory. With `guesses`, reading a value gives zero and is noted there."""
    from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode

    class Guessing(FakeTensorMode):
        def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            try:
                return super().dispatch(func, types, args, kwargs or {})
            except DataDependentOutputException:
                if guesses is None or func is not torch.ops.aten._local_scalar_dense.default:
                    raise
                guesses.append(str(func))
                return 0.0 if args[0].is_floating_point() else False if args[0].dtype == torch.bool else 0

    return Guessing(allow_non_fake_inputs=True)


def size_hint(size: Any) -> int:
    """The example value of a size, without adding a guard. A size that depends on data counts as 1."""
    hint = size.node.hint if isinstance(size, (torch.SymInt, torch.SymFloat, torch.SymBool)) else size
    return 1 if hint is None else hint  # type: ignore[return-value]


@contextlib.contextmanager
def scratch_dynamo() -> Iterator[Callable[[], list[tuple[str, str]]]]:
    """Afterwards Dynamo forgets what it learnt, and keeps all code that it had compiled before.

    Yields a function that lists the graph breaks so far, each as a message and a place, which may be empty.
    """
    from collections import defaultdict

    from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code
    from torch._dynamo import pgo, utils
    from torch._dynamo.convert_frame import input_codes
    from torch._dynamo.exc import BackendCompilerFailed

    def seen() -> dict[int, Any]:
        return {id(code): code for reference in input_codes.seen if (code := reference()) is not None}

    count = getattr(torch._C._dynamo.eval_frame, "_get_total_cache_entry_count", _debug_get_cache_entry_list)
    in_use = {key: code for key, code in seen().items() if count(code)}

    def forget() -> None:
        for key, code in seen().items():
            if key not in in_use:
                reset_code(code)

    def breaks() -> list[tuple[str, str]]:
        found = []
        for reason in utils.graph_break_reasons[known:]:
            frames = reason.user_stack[-1:]
            found.append((reason.reason, "".join(f"{frame.filename}:{frame.lineno}" for frame in frames)))
        # A break that makes Dynamo skip a frame is only counted.
        return found + [(text, "") for key in ("graph_break", "unimplemented") for text in utils.counters[key]]

    known, counters, shapes = len(utils.graph_break_reasons), dict(utils.counters), pgo._CODE_STATE
    forget()
    utils.counters.clear()
    pgo._CODE_STATE = defaultdict(pgo.CodeState)
    try:
        yield breaks
    except BackendCompilerFailed as error:
        raise error.inner_exception from None
    finally:
        forget()
        del utils.graph_break_reasons[known:]
        utils.counters.clear()
        utils.counters.update(counters)
        pgo._CODE_STATE = shapes


def break_reason(module: GraphModule) -> str:
    """Dynamo's message about the graph break that ends its graph, or nothing."""
    reason = getattr(module, "compile_subgraph_reason", None)
    return reason.reason if reason is not None and reason.graph_break else ""


def patient_dynamo(recompiles: int) -> Any:
    """Lets Dynamo recompile often, and trace a checkpointed region that has side effects, as transformers' have."""
    return torch._dynamo.config.patch(
        recompile_limit=recompiles,
        accumulated_recompile_limit=recompiles,
        skip_fwd_side_effects_in_bwd_under_checkpoint=True,
    )


def break_place(module: GraphModule) -> str:
    """The file and line of the graph break that ends Dynamo's graph, or nothing."""
    reason = getattr(module, "compile_subgraph_reason", None)
    frames = reason.user_stack[-1:] if reason is not None and reason.graph_break else []
    return "".join(f"{frame.filename}:{frame.lineno}" for frame in frames)


NEEDS_VALUES = (
    torch._subclasses.fake_tensor.DataDependentOutputException,
    torch._subclasses.fake_tensor.DynamicOutputShapeException,
)
