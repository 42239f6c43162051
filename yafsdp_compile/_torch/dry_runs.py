"""Tracing without running, for reports."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch._dynamo
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode
from torch.fx import GraphModule
from torch.utils._python_dispatch import TorchDispatchMode

from yafsdp_compile._torch.attention import outside_operator

NEEDS_VALUES = DataDependentOutputException, DynamicOutputShapeException


def fake_mode(guesses: list[str] | None = None) -> Any:
    """A mode whose tensors have no memory. With `guesses`, reading a value gives zero and is noted there."""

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


@contextlib.contextmanager
def guessing(like: Any, guess: int) -> Iterator[None]:
    """Runs autograd's code on tensors of the fake mode of `like`. Any integer or count that it reads is the `guess`."""

    class Guessing(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is torch.ops.aten._local_scalar_dense.default and not args[0].is_floating_point():
                return guess
            if func is torch.ops.aten.repeat_interleave.Tensor and not (kwargs or {}).get("output_size"):
                return args[0].new_empty(guess)
            if torch.Tag.nondeterministic_seeded in func.tags:
                raise NotImplementedError("A second run would draw other numbers.")
            return func(*args, **kwargs or {})

    was_tracing = torch._C._autograd._saved_tensors_hooks_set_tracing(False)
    try:
        with outside_operator(), like.fake_mode, enable_python_dispatcher(), Guessing():
            yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(was_tracing)


def size_hint(size: Any) -> int:
    """The example value of a size, without adding a guard. A size that depends on data counts as 1."""
    hint = size.node.hint if isinstance(size, (torch.SymInt, torch.SymFloat, torch.SymBool)) else size
    return 1 if hint is None else hint  # type: ignore[return-value]


@contextlib.contextmanager
def scratch_dynamo() -> Iterator[Callable[[], list[tuple[str, str]]]]:
    """Afterwards Dynamo forgets what it learnt, and keeps all code that it had compiled before.

    Yields a function that lists the graph breaks so far, each as a message and a place, which may be empty.
    """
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
        found = [(reason.reason, _place(reason)) for reason in utils.graph_break_reasons[known:]]
        # A break that makes Dynamo skip a frame is only counted.
        return found + [(text, "") for key in ("graph_break", "unimplemented") for text in utils.counters[key]]

    known = len(utils.graph_break_reasons)
    forget()
    try:
        with (
            mock.patch.dict(utils.counters, clear=True),
            mock.patch.object(pgo, "_CODE_STATE", defaultdict(pgo.CodeState)),
        ):
            yield breaks
    except BackendCompilerFailed as error:
        raise error.inner_exception from None
    finally:
        forget()
        del utils.graph_break_reasons[known:]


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
    return _place(module.compile_subgraph_reason) if break_reason(module) else ""


def _place(reason: Any) -> str:
    return "".join(f"{frame.filename}:{frame.lineno}" for frame in reason.user_stack[-1:])
